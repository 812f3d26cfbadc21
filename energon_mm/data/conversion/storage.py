"""The directory that `convert` writes to, on a file system or in an object store. Instances can be pickled."""

import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from energon_mm.core.errors import ConfigError, get_first_line

if TYPE_CHECKING:
    from multistorageclient import StorageClient


class Storage(ABC):
    """Names are relative to the directory. Every failure is an `OSError`."""

    @abstractmethod
    def create_file(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Return a context with a file that atomically becomes `name` if the context exits without an exception."""

    @abstractmethod
    def read_file(self, name: str) -> bytes | None:
        """Return None if the file does not exist."""

    @abstractmethod
    def get_size(self, name: str) -> int | None:
        """Return None if the file does not exist."""

    @abstractmethod
    def list_files(self) -> dict[str, int]:
        """Return the size of each file that is directly in the directory."""

    @abstractmethod
    def delete_files(self, names: Sequence[str]) -> None: ...

    def write_file(self, name: str, data: bytes) -> None:
        with self.create_file(name) as file:
            file.write(data)

    def import_file(self, name: str, source: Path) -> None:
        with self.create_file(name) as file, source.open("rb") as source_file:
            shutil.copyfileobj(source_file, file)


@dataclass(frozen=True)
class LocalStorage(Storage):
    directory: Path

    @contextmanager
    def create_file(self, name: str) -> Iterator[BinaryIO]:
        # The name is unique, because a worker that Ray considers dead may still be writing the same file.
        temporary_path = self.directory / f"{name}.{uuid.uuid4().hex}.tmp"
        try:
            with temporary_path.open("wb") as file:
                yield file
            temporary_path.replace(self.directory / name)
        finally:
            temporary_path.unlink(missing_ok=True)

    def read_file(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.directory / name).read_bytes()
        return None

    def get_size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self.directory / name).stat().st_size
        return None

    def list_files(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self.directory.iterdir() if path.is_file()}

    def delete_files(self, names: Sequence[str]) -> None:
        for name in names:
            (self.directory / name).unlink(missing_ok=True)


class Ownership(NamedTuple):
    """A command may write to `directory` while the file `name` in it has the command's `token`."""

    directory: RemoteStorage
    name: str
    token: bytes


@dataclass(frozen=True)
class RemoteStorage(Storage):
    """It uses the Multi-Storage Client directly, because importing Energon's `EPath` takes seconds in each worker."""

    url: str
    #: If set, it is checked before each upload and copy.
    ownership: Ownership | None = None

    def require_ownership(self) -> None:
        if self.ownership and self.ownership.directory.read_file(self.ownership.name) != self.ownership.token:
            raise ConfigError(
                f"another command is writing {self.ownership.directory.url}; wait, or choose another directory"
            )

    def get_subdirectory(self, name: str) -> RemoteStorage:
        return RemoteStorage(f"{self.url}/{name}", self.ownership)

    def get_profile_url(self) -> str:
        """Return the `msc://` form of `url`, which is the only one that Energon reads."""
        with self._connect() as (client, prefix):
            return f"msc://{client.profile}/{prefix}".rstrip("/")

    @contextmanager
    def create_file(self, name: str) -> Iterator[BinaryIO]:
        with tempfile.TemporaryFile() as file:
            yield file
            file.flush()
            # The client reopens a path for each retry. This one needs no cleanup if the process is killed.
            self.import_file(name, Path(f"/proc/self/fd/{file.fileno()}"))

    def import_file(self, name: str, source: Path) -> None:
        self._write(name, lambda client, prefix: client.upload_file(prefix + name, str(source)))

    def read_file(self, name: str) -> bytes | None:
        with self._connect() as (client, prefix), suppress(FileNotFoundError):
            return bytes(client.read(prefix + name))
        return None

    def get_size(self, name: str) -> int | None:
        with self._connect() as (client, prefix), suppress(FileNotFoundError):
            return int(client.info(prefix + name).content_length)
        return None

    def list_files(self) -> dict[str, int]:
        return {name: size for name, size in self.list_entries().items() if size is not None}

    def list_entries(self) -> dict[str, int | None]:
        """Return the size of each file that is directly in the directory, and None for each subdirectory."""
        with self._connect() as (client, prefix):
            return {
                entry.key.rstrip("/").rpartition("/")[2]: entry.content_length if entry.type == "file" else None
                for entry in client.list(prefix, include_directories=True)
                if entry.key.strip("/") != prefix.strip("/")
            }

    def delete_files(self, names: Sequence[str]) -> None:
        with self._connect() as (client, prefix):
            client.delete_many([prefix + name for name in names])

    def delete_subdirectory(self, name: str) -> None:
        with self._connect() as (client, prefix):
            client.delete_many([entry.key for entry in client.list(f"{prefix}{name}/")])

    def copy_file(self, source_name: str, target_name: str) -> None:
        """Copy within the object store, without a download."""
        self._write(target_name, lambda client, prefix: client.copy(prefix + source_name, prefix + target_name))

    def _write(self, name: str, request: Callable[[StorageClient, str], object]) -> None:
        from energon_mm.data.storage_retries import install_storage_retries, run_with_retries

        install_storage_retries()
        self.require_ownership()
        with self._connect() as (client, prefix):
            run_with_retries(lambda: request(client, prefix), lambda: f"{self.url}/{name}", lambda: None)

    @contextmanager
    def _connect(self) -> Iterator[tuple[StorageClient, str]]:
        """Yield this process's cached client, and the prefix of the directory's keys."""
        import multistorageclient

        try:
            client, path = multistorageclient.resolve_storage_client(self.url)
            yield client, f"{path.rstrip('/')}/" if path else ""
        except ImportError as error:
            raise OSError(f"{get_first_line(error)}; install energon-mm[s3]") from None
        except Exception as error:  # The client raises RuntimeError, ValueError and types of its own.
            raise OSError(get_first_line(error)) from None
