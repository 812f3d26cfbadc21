"""The media files of an Energon sample: its own parts, then its auxiliary stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from megatron.energon import FileStore, SourceInfo, SystemFileStore
from megatron.energon.epathlib import EPath
from multistorageclient.types import Range

from energon_mm.core.errors import BadSample, DataError
from energon_mm.core.media_file import MediaFile
from energon_mm.formats.files import (
    DirectoryPathError,
    FileReader,
    build_directory_reader,
    make_missing_file_error,
    resolve_inside_root,
)
from energon_mm.formats.shared_files import open_shared_file


class SharedFileStore(FileStore[bytes]):
    """The media that a converted dataset stores outside its shards. A key is the `stored` value in a record."""

    def __init__(self, root: EPath) -> None:
        self._root = root
        self._local_directory = str(root.local_path()) if root.is_local() else None

    def __getitem__(self, key: str) -> tuple[bytes, SourceInfo]:
        if (file := open_shared_file(key, self)) is None:
            raise KeyError(key)
        archive_name = file.entry.archive_name
        return file.data, SourceInfo(dataset_path=self._root, index=key, shard_name=archive_name, file_names=(key,))

    def get_path(self) -> str:
        return str(self._root)

    def __str__(self) -> str:
        return self.get_path()

    def read_file_range(self, name: str, offset: int, size: int) -> bytes:
        if self._local_directory is None:
            return _read_remote_range(self._root / name, offset, size)
        with open(f"{self._local_directory}/{name}", "rb") as file:  # noqa: PTH123 - building a Path is slower.
            file.seek(offset)
            return file.read(size)


@dataclass(eq=False)
class RemoteFile(MediaFile):
    """An object in an auxiliary store."""

    path: EPath
    size: int
    #: Its ETag or modification time.
    version: str

    @property
    def identity(self) -> tuple[str, int, str]:
        return str(self.path), self.size, self.version

    def __len__(self) -> int:
        return self.size

    def read_range(self, offset: int, size: int) -> bytes:
        if (size := min(size, self.size - offset)) <= 0:
            return b""
        if len(data := _read_remote_range(self.path, offset, size)) != size:
            raise DataError(f"{self.path} had {self.size:,} bytes and became shorter; do not change media during a run")
        return data


def _read_remote_range(path: EPath, offset: int, size: int) -> bytes:
    """Make one request, where `EPath.open` would make a second one for the object's size."""
    return bytes(path.fs.read(str(path.internal_path), Range(offset, size)))


def build_sample_reader(parts: Mapping[str, bytes], stores: Sequence[FileStore]) -> FileReader:
    claimed: dict[str, str] = {}

    def read(path: str) -> bytes | MediaFile:
        if path in parts:
            return parts[path]
        # WebDataset names a part by what follows the key, so "photos/17.jpg" is the part "jpg".
        name = PurePosixPath(path.replace("\\", "/")).name
        part = max((part for part in parts if name.endswith(f".{part}")), key=len, default=None)
        if part is not None and claimed.setdefault(part, path) == path:
            return parts[part]
        failure = make_missing_file_error(path, "not among the sample's files")
        for store in stores:
            try:
                return _read_store(store, path)
            except DirectoryPathError:  # The caller lists the frames of a video.
                raise
            except BadSample as error:
                failure = error
        raise failure

    return read


def _read_store(store: FileStore, path: str) -> bytes | MediaFile:
    if isinstance(store, SharedFileStore) and (shared_file := open_shared_file(path, store)) is not None:
        return shared_file
    directory = store.base_dir if isinstance(store, SystemFileStore) else None
    if directory is not None and directory.is_local():
        return build_directory_reader(directory.local_path())(path)
    key = resolve_inside_root(path, store.get_path())
    try:
        return store[key][0] if directory is None else _locate_remote_file(directory / key)
    except (KeyError, FileNotFoundError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not isinstance(store, SystemFileStore):
            raise  # The store's index has the key, so a whole shard is missing.
        raise make_missing_file_error(path, f"not in {store.get_path()}") from None


def _locate_remote_file(path: EPath) -> RemoteFile:
    if (status := path.stat()).type != "file":
        raise FileNotFoundError(path)
    return RemoteFile(path, status.content_length, status.etag or str(status.last_modified))
