"""Which media files `convert` stores once, outside the shards: those that several rows use, large ones, and clips."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypedDict, get_args

from energon_mm.core.conversation import Media, MediaKind
from energon_mm.data.conversion.chunks import Chunk, ConversationReader, ReadOptions

# A shared file costs each of its samples a random read, so it must save at least this much storage or reading.
_MIN_SAVED_BYTES = 16 << 10
# A tar member is read whole, and stays in memory while its sample waits in the shuffle and packing buffers.
_LARGE_FILE_BYTES = 32 << 20
_SAMPLED_BYTE_COUNT = 1024
_KINDS: tuple[MediaKind, ...] = get_args(MediaKind.__value__)
_CLIP_BIT = 1 << len(_KINDS)


class FileUsage(NamedTuple):
    """How some rows use one file."""

    size: int
    #: The bytes of its copies after the first, and of the first too if it is large or is used as a clip.
    saved_bytes: int
    #: The index of the first row among all rows of the sources.
    first_row: int
    #: Bit N is set if a row uses all of it as `_KINDS[N]`, and `_CLIP_BIT` if one uses a time range of it.
    kind_mask: int

    @property
    def has_clips(self) -> bool:
        return bool(self.kind_mask & _CLIP_BIT)

    def list_kinds(self) -> list[MediaKind]:
        """Return the kinds as which rows use the whole file. A video may serve as audio too."""
        return [kind for index, kind in enumerate(_KINDS) if self.kind_mask >> index & 1]


class StoredFile(TypedDict):
    #: The name by which a record reads it. It is None if no row can use the file.
    reference: str | None
    #: The message and the reason of the `BadSample` for each kind as which it is invalid.
    errors: dict[str, tuple[str, str]]


class SharedMediaFound(Exception):
    """A conversion that assumed that no file is shared must start again with a survey."""


def compute_file_key(media: Media, is_exact: bool = True) -> str:
    """Return a key that is equal for uses of one file, or of equal embedded bytes. No file is read.

    Unless `is_exact` is set, only a sample of embedded bytes is hashed, so different content may have an equal key.
    """
    if not isinstance(content := media.content, bytes):
        content = ascii(content.identity).encode()
    elif not is_exact:
        content = b"%d:%b" % (len(content), content[:: len(content) // _SAMPLED_BYTE_COUNT | 1])
    return hashlib.sha256(content).hexdigest()[:32]


class UsageCounter:
    """The files of one chunk, by key."""

    def __init__(self, is_exact: bool) -> None:
        self._is_exact = is_exact
        self.usages: dict[str, FileUsage] = {}
        self.has_shared_file = False

    def add_row(self, row_index: int, files: Iterable[Media]) -> None:
        uses_by_key: dict[str, list[Media]] = {}
        for file in files:
            uses_by_key.setdefault(compute_file_key(file, self._is_exact), []).append(file)
        for key, uses in uses_by_key.items():
            size = len(uses[0].content)
            kind_mask = sum({_CLIP_BIT if use.options.has_time_range else 1 << _KINDS.index(use.kind) for use in uses})
            usage = FileUsage(size, size * any(map(_is_read_in_ranges, uses)), row_index, kind_mask)
            if earlier := self.usages.get(key):
                saved_bytes = earlier.saved_bytes + usage.saved_bytes + size
                usage = FileUsage(size, saved_bytes, earlier.first_row, earlier.kind_mask | kind_mask)
            self.usages[key] = usage
            self.has_shared_file |= usage.saved_bytes >= _MIN_SAVED_BYTES


def _is_read_in_ranges(media: Media) -> bool:
    return media.kind in ("audio", "video") and (
        media.options.has_time_range or len(media.content) >= _LARGE_FILE_BYTES
    )


def survey_chunk(chunk: Chunk, options: ReadOptions) -> dict[str, FileUsage]:
    reader, counter = ConversationReader(options), UsageCounter(is_exact=True)
    for row_index, source in enumerate(chunk.rows, chunk.offset):
        counter.add_row(row_index, reader.iter_files(source))
    return counter.usages


class MediaCatalog:
    """The files of all chunks, in a temporary database on disk, so that memory does not grow with their number."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript(
            f"""
            PRAGMA journal_mode = OFF;
            BEGIN;
            CREATE TABLE files (key PRIMARY KEY, size, saved_bytes, first_row, kind_mask) WITHOUT ROWID;
            CREATE INDEX shared_files ON files (first_row) WHERE saved_bytes >= {_MIN_SAVED_BYTES};
            CREATE TABLE chunk_files (chunk, key, PRIMARY KEY (chunk, key)) WITHOUT ROWID;
            CREATE TABLE stored_files (key PRIMARY KEY, stored) WITHOUT ROWID;
            """
        )

    def add_usages(self, usages: Mapping[str, Iterable[int]]) -> None:
        """Add the `FileUsage`s of the next chunk."""
        self._database.executemany(
            "INSERT INTO files VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
            "saved_bytes = saved_bytes + excluded.saved_bytes + size, kind_mask = kind_mask | excluded.kind_mask",
            ((key, *usage) for key, usage in sorted(usages.items())),
        )

    def add_chunk_keys(self, chunk_number: int, keys: Iterable[str]) -> None:
        self._database.executemany("INSERT INTO chunk_files VALUES (?, ?)", ((chunk_number, key) for key in keys))

    def iter_shared_files(self) -> Iterator[tuple[str, FileUsage]]:
        """Yield the key and the usage of each file to share, in the order of their first rows."""
        query = f"SELECT * FROM files WHERE saved_bytes >= {_MIN_SAVED_BYTES} ORDER BY first_row"
        return ((key, FileUsage(*values)) for key, *values in self._database.execute(query))

    def has_shared_file(self) -> bool:
        return next(self.iter_shared_files(), None) is not None

    def add_stored_files(self, files: Mapping[str, StoredFile]) -> None:
        rows = ((key, json.dumps(file)) for key, file in files.items())
        self._database.executemany("INSERT INTO stored_files VALUES (?, ?)", rows)

    def get_stored_files(self, chunk_number: int) -> dict[str, StoredFile]:
        """Return the shared files that a chunk uses, by key."""
        query = "SELECT key, stored FROM chunk_files JOIN stored_files USING (key) WHERE chunk = ? ORDER BY key"
        return {key: json.loads(stored) for key, stored in self._database.execute(query, (chunk_number,))}

    def close(self) -> None:
        self._database.close()
