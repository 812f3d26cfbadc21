"""A media file that is read on demand, so that a clip does not cost the whole file."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property

from energon_mm.core.limits import MAX_FILE_BYTES, require_within

_COMPARED_BLOCK_BYTES = 16 << 20


class MediaFile(ABC):
    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """A value that is equal only for files with the same content. It is known without reading the file."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the size in bytes."""

    @abstractmethod
    def read_range(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the file."""

    def read_all(self) -> bytes:
        """Return the whole file, or raise `BadSample` if it is over `MAX_FILE_BYTES`."""
        remedy = "split or compress the file, or select a time range of an MP4, Matroska, WAV, FLAC, Ogg or MP3 file"
        require_within(len(self), MAX_FILE_BYTES, "bytes in one file", remedy)
        return self.read_range(0, len(self))

    @cached_property
    def data(self) -> bytes:
        """The whole file, which stays in memory after the first access."""
        return self.read_all()

    @property
    def resident_byte_count(self) -> int:
        return len(vars(self).get("data", b""))


def has_equal_content(first: bytes | MediaFile, second: bytes | MediaFile) -> bool:
    """Return whether two files hold the same bytes. Neither is read whole unless their sizes are equal."""
    if isinstance(first, MediaFile) and isinstance(second, MediaFile) and first.identity == second.identity:
        return True

    def read_block(content: bytes | MediaFile, offset: int) -> bytes:
        if isinstance(content, bytes):
            return content[offset : offset + _COMPARED_BLOCK_BYTES]
        return content.read_range(offset, _COMPARED_BLOCK_BYTES)

    offsets = range(0, len(first), _COMPARED_BLOCK_BYTES)
    return len(first) == len(second) and all(
        read_block(first, offset) == read_block(second, offset) for offset in offsets
    )
