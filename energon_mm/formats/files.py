"""Resolves the file paths in a record, which must be inside the media root."""

import errno
import os
import posixpath
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from energon_mm.core.errors import BadSample
from energon_mm.core.media_file import MediaFile

_INVALID_PATH_ERRNOS = (errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES)
_WINDOWS_DRIVE = re.compile(r"/?[a-zA-Z]:/")


@dataclass(eq=False)
class LocalFile(MediaFile):
    """A file of `size` bytes. It is read lazily, after the sample's size limits are checked."""

    path: str
    size: int
    modified_ns: int

    @property
    def identity(self) -> tuple[str, int, int]:
        return self.path, self.size, self.modified_ns

    def __len__(self) -> int:
        return self.size

    def read_range(self, offset: int, size: int) -> bytes:
        with open(self.path, "rb") as file:  # noqa: PTH123 - building a Path is slower than reading a small file.
            file.seek(offset)
            return file.read(size)


#: Takes a path as written in a record. Returns the file, or raises `BadSample`.
type FileReader = Callable[[str], bytes | MediaFile]


def make_missing_file_error(path: str, detail: str) -> BadSample:
    return BadSample(f"{path}: {detail}; fix the path, convert's --media-root, or a blend's aux", "missing file")


class DirectoryPathError(BadSample):
    """A path names a directory, which is valid only for the frames of a video."""

    def __init__(self, path: str, directory: str = "") -> None:
        """`path` is as the record writes it, and `directory` is its location on the local file system."""
        super().__init__(f"{path}: a directory, not a readable file; fix the path", "missing file")
        self.path, self.directory = path, directory


def resolve_inside_root(path: str, root: str) -> str:
    """Return `path` relative to `root`. The check is lexical, so a symlink inside `root` may point anywhere."""
    normalized = posixpath.normpath(path.replace("\\", "/"))
    if normalized.startswith("/") and root:
        for base in (root, os.path.realpath(root)):
            if PurePath(normalized).is_relative_to(base):
                return posixpath.relpath(normalized, base)
    if normalized.startswith("/") or normalized.partition("/")[0] == ".." or _WINDOWS_DRIVE.match(normalized):
        raise BadSample(
            f"{path} is outside the media root {root}; use a path inside it, or pass a --media-root that contains it",
            "outside the media root",
        )
    return normalized


def build_directory_reader(directory: str | os.PathLike[str]) -> FileReader:
    """Return a `FileReader` whose media root is `directory`."""
    root = os.path.abspath(directory)  # noqa: PTH100 - resolve() would follow symlinks.

    def locate_file(path: str) -> LocalFile:
        file_path = f"{root}/{resolve_inside_root(path, root)}"
        try:
            file_stat = os.stat(file_path)  # noqa: PTH116 - building a Path is slower than reading a small file.
        except FileNotFoundError, NotADirectoryError, ValueError:
            raise make_missing_file_error(path, f"no such file in {root}") from None
        except OSError as error:
            if error.errno not in _INVALID_PATH_ERRNOS:  # A storage failure does not make the record invalid.
                raise
            raise make_missing_file_error(path[:200], str(error.strerror)) from None
        if stat.S_ISDIR(file_stat.st_mode) and os.access(file_path, os.R_OK):
            raise DirectoryPathError(path, file_path)
        if not stat.S_ISREG(file_stat.st_mode) or not os.access(file_path, os.R_OK):
            raise make_missing_file_error(path, "not a readable file")
        return LocalFile(file_path, file_stat.st_size, file_stat.st_mtime_ns)

    return locate_file
