"""Writing one chunk of rows as tar shards. This runs in `convert`'s worker processes."""

import hashlib
import json
import random
import tarfile
import zlib
from array import array
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import BinaryIO, NamedTuple, Self, TypedDict

from energon_mm.core.conversation import Conversation, Media
from energon_mm.core.errors import BadSample, add_error_context
from energon_mm.data.conversion.chunks import Chunk, ConversationReader, ReadOptions, list_files
from energon_mm.data.conversion.media_usage import (
    FileUsage,
    SharedMediaFound,
    StoredFile,
    UsageCounter,
    compute_file_key,
)
from energon_mm.data.conversion.progress import TaskFiles, TaskOutcome, TaskRunner
from energon_mm.data.conversion.storage import Storage
from energon_mm.formats.stored import serialize_conversation
from energon_mm.media.validation import require_sample_bytes, validate_media

_MAX_SHARD_BYTES = 1 << 30


class ShardTask(NamedTuple):
    chunk: Chunk
    #: The chunk's shared files by key, or None if the sources are assumed to have none.
    shared_files: Mapping[str, StoredFile] | None


class ShardOptions(NamedTuple):
    read_options: ReadOptions
    ratios: Mapping[str, float]
    seed: int


class WrittenShard(TypedDict):
    name: str
    split: str
    #: Each sample's key, byte offset and size, and the name, offset and size of each of its parts.
    samples: list[tuple[str, int, int, list[tuple[str, int, int]]]]


class RejectedRow(TypedDict):
    """One line of rejects.jsonl."""

    file: str
    row: int
    reason: str
    message: str


class WrittenChunk(TypedDict):
    shards: list[WrittenShard]
    rejects: list[RejectedRow]
    unused_keys: dict[str, int]
    #: The sources of `--field` that at least one row has.
    found_sources: list[str]
    #: By approximate key. They show whether this chunk shares a file with another.
    file_usages: dict[str, FileUsage]
    checksum: str


def write_chunk(task: ShardTask, runner: TaskRunner, options: ShardOptions) -> TaskOutcome[WrittenChunk]:
    """Write the valid rows of a chunk to shards.

    Raises:
        SharedMediaFound: `task.shared_files` is None, and the chunk has a file to share.
    """
    chunk = task.chunk
    return runner.run_once(
        f"chunk-{chunk.number:06d}",
        [chunk.offset, len(chunk.rows), task.shared_files or {}],
        lambda files: _ChunkWriter(task, runner.data, options, files).write_shards(),
    )


class _ChunkWriter:
    def __init__(self, task: ShardTask, storage: Storage, options: ShardOptions, files: TaskFiles) -> None:
        self._chunk, self._shared_files = task
        self._storage, self._options, self._files = storage, options, files
        self._reader = ConversationReader(options.read_options, files.inputs)
        self._usage_counter, self._digest = UsageCounter(is_exact=False), hashlib.sha256()
        self._rejects: list[RejectedRow] = []
        self._unused_keys: Counter[str] = Counter()

    def write_shards(self) -> WrittenChunk:
        """Divide the chunk's training rows randomly by the split ratios, and write each split."""
        chunk, shards = self._chunk, []
        unassigned_indices = chunk.get_indices("train")
        random.Random(f"{self._options.seed}/{chunk.number}").shuffle(unassigned_indices)
        # The first chunk with training rows reserves its indices up to the first valid row for the largest split.
        valid_counts = (count for count, index in enumerate(unassigned_indices, 1) if self._is_valid_row(index))
        reserved_count = 0 if chunk.train_offset else next(valid_counts, 0)
        quotas = _compute_quotas(chunk, len(unassigned_indices), self._options.ratios)
        for split, quota in quotas:
            min_remaining = 0 if split == quotas[-1][0] else reserved_count
            with _ShardWriter(self._storage, split, chunk.number) as writer:
                self._write_rows([] if split == "train" else chunk.get_indices(split), writer)
                # A rejected row is replaced by another, so rejections do not leave a small split empty.
                while (row_count := min(len(unassigned_indices) - min_remaining, quota - writer.sample_count)) > 0:
                    self._write_rows([unassigned_indices.pop() for _ in range(row_count)], writer)
            shards += writer.shards
            self._files.output_sizes |= writer.file_sizes
        return {
            "shards": shards,
            "rejects": sorted(self._rejects, key=lambda reject: (reject["file"], reject["row"])),
            "unused_keys": self._unused_keys,
            "found_sources": sorted(self._reader.found_sources),
            "file_usages": self._usage_counter.usages,
            "checksum": self._digest.hexdigest(),
        }

    def _is_valid_row(self, index: int) -> bool:
        try:
            conversation = self._reader.read_row(self._chunk.rows[index])
            self._validate_media(conversation, list_files(conversation))
        except BadSample:
            return False
        return True

    def _write_rows(self, indices: list[int], writer: _ShardWriter) -> None:
        for index in sorted(indices):
            source = self._chunk.rows[index]
            name, row_number, row_index = source.file_name, source.row.number, self._chunk.offset + index
            try:
                conversation = self._reader.read_row(source)
                self._usage_counter.add_row(row_index, files := list_files(conversation))
                if self._shared_files is None and self._usage_counter.has_shared_file:
                    raise SharedMediaFound
                references = self._validate_media(conversation, files)
                record, parts = serialize_conversation(conversation, f"{name} row {row_number}", references.get)
            except BadSample as error:
                self._rejects.append({"file": name, "row": row_number, "reason": error.reason, "message": str(error)})
                continue
            self._unused_keys.update(conversation.unused_keys)
            parts = {"json": json.dumps(record, ensure_ascii=False).encode(errors="replace"), **parts}
            writer.add_sample(f"{row_index:09d}", parts)
            self._digest.update(repr((writer.split, [zlib.crc32(data) for data in parts.values()])).encode())

    def _validate_media(self, conversation: Conversation, files: list[Media]) -> dict[Media, str | None]:
        """Raise `BadSample` if a file is invalid. Return the references of the shared ones among `files`."""
        require_sample_bytes(conversation.iter_all_media())
        references = {}
        if self._shared_files:
            for file in files:
                if stored := self._shared_files.get(compute_file_key(file)):
                    if not file.options.has_time_range and (error := stored["errors"].get(file.kind)):
                        with add_error_context(file.name):
                            raise BadSample(*error)
                    references[file] = stored["reference"]
        # Shared files were checked when they were stored, except for their clips.
        # A frame list is checked by its first image, and a stream by the frames that its turns consume.
        stream = set(conversation.stream)
        checked_files = {
            (file.kind, id(file.content), file.options) for file in references if not file.options.has_time_range
        }
        other_media = (media for media in conversation.iter_all_media() if media not in stream)
        for media in (*conversation.list_input_media(), *other_media):
            file = media.frames[0] if media.frames else media
            if (file_id := (file.kind, id(file.content), media.options)) not in checked_files:
                checked_files.add(file_id)
                with add_error_context(media.name):
                    validate_media(media)
        return references


def _compute_quotas(chunk: Chunk, train_count: int, ratios: Mapping[str, float]) -> list[tuple[str, int]]:
    """Return each split's row count in `chunk`. The largest split is last, and receives all remaining rows."""
    largest_split, *other_splits = sorted(ratios, key=lambda split: -ratios[split])
    total, offset = sum(ratios.values()), chunk.train_offset
    quotas = []
    for split in other_splits:
        start, stop = (round(row_count * ratios[split] / total) for row_count in (offset, offset + train_count))
        quotas.append((split, max(stop - start, int(offset == 0 and ratios[split] > 0))))
    return [*quotas, (largest_split, len(chunk.rows))]


class _ShardWriter:
    """Writes the shards of one split and chunk. `TarFile` would retain every member, and add a PAX header to each."""

    def __init__(self, storage: Storage, split: str, chunk_number: int) -> None:
        self._storage, self._chunk_number, self.split = storage, chunk_number, split
        self._file: BinaryIO | None = None
        self._file_context, self._offset = ExitStack(), 0
        self.shards: list[WrittenShard] = []
        self.file_sizes: dict[str, int] = {}
        self.sample_count = 0

    def add_sample(self, key: str, parts: Mapping[str, bytes]) -> None:
        if self._file is None or self._offset > _MAX_SHARD_BYTES:
            self._close_shard()
            name = f"{self.split}-{self._chunk_number:06d}-{len(self.shards):03d}.tar"
            self.shards.append({"name": name, "split": self.split, "samples": []})
            self._file, self._offset = self._file_context.enter_context(self._storage.create_file(name)), 0
        start, members = self._offset, []
        for part_name, data in parts.items():
            member = tarfile.TarInfo(f"{key}.{part_name}")
            member.size = len(data)
            blocks = [member.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
            self._file.writelines(blocks)
            members.append((part_name, self._offset + tarfile.BLOCKSIZE, len(data)))
            self._offset += sum(map(len, blocks))
        self.shards[-1]["samples"].append((key, start, self._offset - start, members))
        self.sample_count += 1

    def _close_shard(self) -> None:
        if (file := self._file) is None:
            return
        self._file, name, samples = None, self.shards[-1]["name"], self.shards[-1]["samples"]
        with self._file_context:
            file.write(bytes(2 * tarfile.BLOCKSIZE))
            self.file_sizes[name] = file.tell()
        # Energon's index of a tar: where each sample starts, and where the last one ends.
        offsets = array("Q", [*(offset for _, offset, _, _ in samples), self._offset]).tobytes()
        self._storage.write_file(f"{name}.idx", offsets)
        self.file_sizes[f"{name}.idx"] = len(offsets)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self._close_shard()
        else:
            self._file_context.__exit__(error_type, error, traceback)
