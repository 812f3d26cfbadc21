"""Writing shared media files to archives. Each file is validated, read and hashed once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import BinaryIO

from energon_mm.core.conversation import Media
from energon_mm.core.errors import BadSample
from energon_mm.data.conversion.chunks import Chunk, ConversationReader, ReadOptions, SourceRow
from energon_mm.data.conversion.media_usage import FileUsage, StoredFile, compute_file_key
from energon_mm.data.conversion.progress import TaskFiles, TaskOutcome, TaskRunner
from energon_mm.formats.shared_files import append_shared_file, get_archive_name
from energon_mm.media.validation import validate_media

# An archive is complete once it reaches any of these. The last two bound the memory of a task's arguments.
_ARCHIVE_BYTES, _MAX_FILE_COUNT, _MAX_ROW_BYTES = 256 << 20, 10_000, 32 << 20


@dataclass
class ArchiveTask:
    number: int = 0
    #: The first row that uses each file. A worker finds the file, or its embedded bytes, by reading that row.
    rows: list[SourceRow] = field(default_factory=list)
    usages: dict[str, FileUsage] = field(default_factory=dict)


def iter_archive_tasks(shared_files: Iterable[tuple[str, FileUsage]], chunks: Iterable[Chunk]) -> Iterator[ArchiveTask]:
    """Divide `shared_files`, which are ordered by their first rows, among archives."""
    rows = enumerate(row for chunk in chunks for row in chunk.rows)
    task, file_bytes, row_bytes = ArchiveTask(), 0, 0
    for first_row, files in groupby(shared_files, lambda file: file[1].first_row):
        if (source := next((row for index, row in rows if index == first_row), None)) is None:
            break
        usages = dict(files)
        task.rows.append(source)
        task.usages |= usages
        file_bytes += sum(usage.size for usage in usages.values())
        row_bytes += source.row.size
        if file_bytes >= _ARCHIVE_BYTES or len(task.usages) >= _MAX_FILE_COUNT or row_bytes >= _MAX_ROW_BYTES:
            yield task
            task, file_bytes, row_bytes = ArchiveTask(task.number + 1), 0, 0
    if task.rows:
        yield task


def write_archive(task: ArchiveTask, runner: TaskRunner, options: ReadOptions) -> TaskOutcome[dict[str, StoredFile]]:
    """Write one archive. The result has its files by key."""
    name = get_archive_name(task.number)

    def write(files: TaskFiles) -> dict[str, StoredFile]:
        reader = ConversationReader(options, files.inputs)
        stored_files: dict[str, StoredFile] = {}
        with runner.data.create_file(name) as archive:
            for source in task.rows:
                for media in reader.iter_files(source):
                    if (key := compute_file_key(media)) in task.usages and key not in stored_files:
                        stored_files[key] = _store_file(media, task.usages[key], archive, name)
            files.output_sizes[name] = archive.tell()
        return stored_files

    return runner.run_once(name, task.usages, write)


def _store_file(media: Media, usage: FileUsage, archive: BinaryIO, archive_name: str) -> StoredFile:
    kinds, errors = usage.list_kinds(), {}
    for kind in kinds:
        try:
            validate_media(Media(kind, media.name, media.content))
        except BadSample as error:
            errors[str(kind)] = str(error), error.reason
    is_valid = usage.has_clips or len(errors) < len(kinds)  # Each row validates its own clip.
    return {
        "reference": append_shared_file(archive, archive_name, media.content) if is_valid else None,
        "errors": errors,
    }
