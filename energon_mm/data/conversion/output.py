"""The output of `convert`, which opens only once it is complete, and keeps finished shards for the next run."""

import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from energon_mm.core.errors import DataError
from energon_mm.core.splits import SPLITS
from energon_mm.core.staging import STAGING_NAME, create_staging_directory, make_not_empty_error
from energon_mm.data.conversion.storage import LocalStorage, Ownership, RemoteStorage, Storage
from energon_mm.formats.shared_files import ARCHIVE_PATTERN

REJECTS_FILE_NAME, METADATA_DIRECTORY_NAME = "rejects.jsonl", ".nv-meta"
_SHARD_PATTERNS = [f"{split}-{'[0-9]' * 6}-{'[0-9]' * 3}.tar" for split in SPLITS]
_DATA_PATTERNS = [*_SHARD_PATTERNS, *(f"{pattern}.idx" for pattern in _SHARD_PATTERNS), ARCHIVE_PATTERN]
_PROGRESS_NAME = "progress"
# Energon opens a directory as a dataset if it has either file.
_INFO_NAMES = [f"{METADATA_DIRECTORY_NAME}/.info.json", f"{METADATA_DIRECTORY_NAME}/.info.yaml"]
_OWNER_NAME, _IN_PLACE_NAME = f"{STAGING_NAME}/owner", f"{STAGING_NAME}/in-place"
_COPY_THREAD_COUNT = 16


@dataclass
class Output:
    #: The path by which a loader opens the finished dataset.
    location: str
    #: For the shards and the archives of shared media.
    data: Storage
    #: For the records of completed tasks. It is deleted on success.
    progress: Storage
    #: For rejects.jsonl and `.nv-meta`.
    local_directory: Path
    #: The size of each file of `data` that belongs to the dataset. The others are left from an interrupted run.
    data_sizes: dict[str, int] = field(default_factory=dict)


def open_output(location: Path | str, overwrite: bool) -> AbstractContextManager[Output]:
    """Return a context that publishes its `Output` at the path or URL `location`, if it exits without an exception."""
    if isinstance(location, str) and "://" in location:
        return _open_remote_output(RemoteStorage(location.rstrip("/")), overwrite)
    return _open_local_output(Path(location), overwrite)


@contextmanager
def _open_local_output(directory: Path, overwrite: bool) -> Iterator[Output]:
    with create_staging_directory(
        directory, overwrite, METADATA_DIRECTORY_NAME, _DATA_PATTERNS, _PROGRESS_NAME
    ) as staging_directory:
        data = LocalStorage(staging_directory.absolute())
        output = Output(str(directory), data, LocalStorage(data.directory / _PROGRESS_NAME), data.directory)
        yield output
        _require_files(data, output.data_sizes)
        data.delete_files(list(data.list_files().keys() - output.data_sizes.keys() - {REJECTS_FILE_NAME}))


@contextmanager
def _open_remote_output(root: RemoteStorage, overwrite: bool) -> Iterator[Output]:
    """An object store cannot rename. So a new dataset is written in place, and only a replacement is staged."""
    is_in_place = _prepare_remote_output(root, overwrite)
    # An object store has no lock that a kill releases, so the latest command takes over from any earlier one.
    root.write_file(_OWNER_NAME, owner := uuid.uuid4().hex.encode())
    root = replace(root, ownership=Ownership(RemoteStorage(root.url), _OWNER_NAME, owner))
    staging = root.get_subdirectory(STAGING_NAME)
    with TemporaryDirectory() as local_directory:
        data, progress = root if is_in_place else staging, staging.get_subdirectory(_PROGRESS_NAME)
        output = Output(root.get_profile_url(), data, progress, Path(local_directory))
        try:
            yield output
        except Exception:
            with suppress(OSError):  # The first error is the one to report.
                if root.read_file(_OWNER_NAME) == owner and not progress.list_files():
                    data.delete_files(_list_data_files(data))
                    root.delete_subdirectory(STAGING_NAME)
            raise
        root.require_ownership()
        _require_files(data, output.data_sizes)
        _publish_remote_output(root, output)
    root.delete_subdirectory(STAGING_NAME)


def _prepare_remote_output(root: RemoteStorage, overwrite: bool) -> bool:
    """Return whether `root` has nothing to preserve until the new dataset is complete."""
    was_in_place = root.get_size(_IN_PLACE_NAME) is not None
    names = root.list_entries().keys() - {STAGING_NAME}
    has_only_own_files = names <= {*_list_data_files(root), REJECTS_FILE_NAME, METADATA_DIRECTORY_NAME}
    if was_in_place and has_only_own_files and all(root.get_size(name) is None for name in _INFO_NAMES):
        return True
    if not names:
        root.write_file(_IN_PLACE_NAME, b"\n")
        return True
    if not overwrite:
        raise make_not_empty_error(root.url)
    if was_in_place:  # That run published its dataset, or other files have been added since.
        root.delete_subdirectory(STAGING_NAME)
    return False


def _publish_remote_output(root: RemoteStorage, output: Output) -> None:
    """Remove the old info file first and upload the new one last, so an incomplete dataset cannot be opened."""
    root.delete_files(_INFO_NAMES)
    root.delete_subdirectory(METADATA_DIRECTORY_NAME)
    root.delete_files([name for name in _list_data_files(root) if name not in output.data_sizes])
    if output.data != root:
        with ThreadPoolExecutor(_COPY_THREAD_COUNT) as pool:
            list(pool.map(lambda name: root.copy_file(f"{STAGING_NAME}/{name}", name), output.data_sizes))
    directory = output.local_directory
    names = [str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()]
    for name in sorted(names, key=_INFO_NAMES.__contains__):
        root.import_file(name, directory / name)


def _list_data_files(storage: Storage) -> list[str]:
    return [name for name in storage.list_files() if any(fnmatchcase(name, pattern) for pattern in _DATA_PATTERNS)]


def _require_files(storage: Storage, expected_sizes: Mapping[str, int]) -> None:
    sizes = storage.list_files()
    for name, expected_size in expected_sizes.items():
        if sizes.get(name) != expected_size:
            raise DataError(f"{name} was changed or removed after `convert` wrote it; run the command again")
