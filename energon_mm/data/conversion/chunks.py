"""The rows that one task of `convert` receives, and how it reads them."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from energon_mm.core.conversation import Conversation, Media
from energon_mm.core.errors import BadSample, ConfigError
from energon_mm.core.media_file import MediaFile
from energon_mm.data.conversion.progress import InputFiles
from energon_mm.formats.containers import Row
from energon_mm.formats.field_map import FieldMapping, apply_field_mappings
from energon_mm.formats.files import FileReader, build_directory_reader, resolve_inside_root
from energon_mm.formats.records import read_record


class SourceRow(NamedTuple):
    file_name: str
    #: An absolute path, because a Ray worker has its own working directory.
    media_root: str
    row: Row
    #: The split that the source assigns. Rows of "train" are divided by the split ratios.
    split: str


@dataclass
class Chunk:
    number: int = 0
    #: The counts of all rows, and of training rows, in the preceding chunks.
    offset: int = 0
    train_offset: int = 0
    rows: list[SourceRow] = field(default_factory=list)

    def get_indices(self, split: str) -> list[int]:
        return [index for index, row in enumerate(self.rows) if row.split == split]

    def make_next(self) -> Chunk:
        return Chunk(self.number + 1, self.offset + len(self.rows), self.train_offset + len(self.get_indices("train")))


class ReadOptions(NamedTuple):
    ignored_keys: Set[str]
    field_mappings: Sequence[FieldMapping]


class ConversationReader:
    def __init__(self, options: ReadOptions, inputs: InputFiles | None = None) -> None:
        """Each media path that a row names is added to `inputs`."""
        self._options, self._inputs = options, inputs
        self._file_readers: dict[str, FileReader] = {}
        #: The sources of `--field` that at least one row has.
        self.found_sources: set[str] = set()

    def read_row(self, source: SourceRow) -> Conversation:
        """Raise `BadSample` if the row is invalid. Media headers are not checked."""
        if (root := source.media_root) not in self._file_readers:
            self._file_readers[root] = self._build_file_reader(root)
        record = source.row.parse_record()
        if self._options.field_mappings and isinstance(record, Mapping):
            record = apply_field_mappings(record, self._options.field_mappings, self.found_sources)
        return read_record(record, self._file_readers[root], ignored_keys=self._options.ignored_keys)

    def iter_files(self, source: SourceRow) -> Iterator[Media]:
        """Yield the files of a row, or none if it is invalid."""
        with suppress(BadSample):
            yield from list_files(self.read_row(source))

    def _build_file_reader(self, root: str) -> FileReader:
        if not Path(root).is_dir():  # Every row with media would be rejected on this machine alone.
            raise ConfigError(f"the media root {root} does not exist on a worker's machine; mount it on every Ray node")
        locate_file = build_directory_reader(root)
        if (inputs := self._inputs) is None:
            return locate_file

        def track_and_locate_file(path: str) -> bytes | MediaFile:
            inputs.add_path(f"{root}/{resolve_inside_root(path, root)}")
            return locate_file(path)

        return track_and_locate_file


def list_files(conversation: Conversation) -> list[Media]:
    """Return the media of `conversation`, with each frame list replaced by its images."""
    return [file for media in conversation.iter_all_media() for file in media.frames or (media,)]
