"""Media files that a converted dataset stores once, in archives beside its shards. docs/data.md describes the format.

An archive is a sequence of entries. An entry is a file's bytes, followed by the little-endian CRC-32 of each block of
them. A record names the entry as `ARCHIVE#bytes=OFFSET:SIZE#checksum=HEX`, where HEX is a hash of those CRCs, so any
range of the file is verified without reading the rest.
"""

import hashlib
import re
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO, Protocol

from energon_mm.core.errors import DataError
from energon_mm.core.media_file import MediaFile

_BLOCK_BYTES, _CRC_BYTES = 1 << 16, 4
_COPY_BYTES = 128 * _BLOCK_BYTES
_REFERENCE = re.compile(r"(media-\d+\.bin)#bytes=(\d+):(\d+)#checksum=([0-9a-f]+)")

#: The archives' names, as a glob.
ARCHIVE_PATTERN = f"media-{'[0-9]' * 6}.bin"


def get_archive_name(number: int) -> str:
    return f"media-{number:06d}.bin"


def append_shared_file(archive: BinaryIO, archive_name: str, content: bytes | MediaFile) -> str:
    """Write `content` as the next entry of `archive`, and return the reference to it."""
    if isinstance(content, MediaFile) and content.resident_byte_count:
        content = content.data
    offset, crcs = archive.tell(), bytearray()
    for start in range(0, len(content), _COPY_BYTES):
        if isinstance(content, MediaFile):
            data = content.read_range(start, _COPY_BYTES)
        else:
            data = content[start : start + _COPY_BYTES]
        archive.write(data)
        crcs += _compute_crcs(data)
    if (size := archive.tell() - offset) != len(content):
        raise DataError(f"a media file changed from {len(content):,} to {size:,} bytes while it was read; run again")
    archive.write(crcs)
    return f"{archive_name}#bytes={offset}:{size}#checksum={_hash_crcs(bytes(crcs))}"


class FileDirectory(Protocol):
    """A local or remote directory. It is hashable, and its `str` is its path."""

    def read_file_range(self, name: str, offset: int, size: int) -> bytes:
        """Return `size` bytes of the file `name`, or fewer at its end. Raise `FileNotFoundError` if it is absent."""


def open_shared_file(reference: str, directory: FileDirectory) -> SharedFile | None:
    """Return the file that `reference` names, without reading it, or None if it is not a reference to an entry."""
    if not (match := _REFERENCE.fullmatch(reference)):
        return None
    return SharedFile(_Entry(directory, match[1], int(match[2]), int(match[3]), match[4]))


@dataclass(frozen=True)
class _Entry:
    directory: FileDirectory
    archive_name: str
    offset: int
    size: int
    checksum: str

    def read_exactly(self, start: int, size: int) -> bytes:
        try:
            data = self.directory.read_file_range(self.archive_name, self.offset + start, size)
        except FileNotFoundError:
            raise self.make_error("is missing") from None
        if len(data) != size:
            raise self.make_error(f"ends before byte {self.offset + start + size:,}")
        return data

    def make_error(self, problem: str) -> DataError:
        return DataError(
            f"{self.directory}/{self.archive_name}, which holds shared media of its dataset, {problem}; "
            "copy the whole dataset again, or convert it again"
        )


@dataclass(eq=False)
class SharedFile(MediaFile):
    """An entry of an archive. A read raises `DataError` unless it returns the bytes that were converted."""

    entry: _Entry

    @property
    def identity(self) -> _Entry:
        return self.entry

    def __len__(self) -> int:
        return self.entry.size

    def read_range(self, offset: int, size: int) -> bytes:
        entry, stop = self.entry, min(offset + size, self.entry.size)
        if stop <= offset:
            return b""
        first_block, block_stop = offset // _BLOCK_BYTES, _count_blocks(stop)
        start = first_block * _BLOCK_BYTES
        data = entry.read_exactly(start, min(block_stop * _BLOCK_BYTES, entry.size) - start)
        if len(data) == entry.size:  # A whole file needs no second read for its CRCs.
            is_intact = _hash_crcs(_compute_crcs(data)) == entry.checksum
        else:
            is_intact = _compute_crcs(data) == _read_crcs(entry)[first_block * _CRC_BYTES : block_stop * _CRC_BYTES]
        if not is_intact:
            raise entry.make_error(f"changed in the {len(data):,} bytes from byte {entry.offset + start:,}")
        return data[offset - start : stop - start]


# The CRCs of a gigabyte take 64 KiB.
@lru_cache(maxsize=256)
def _read_crcs(entry: _Entry) -> bytes:
    crcs = entry.read_exactly(entry.size, _count_blocks(entry.size) * _CRC_BYTES)
    if _hash_crcs(crcs) != entry.checksum:
        raise entry.make_error(f"changed in the {len(crcs):,} bytes from byte {entry.offset + entry.size:,}")
    return crcs


def _count_blocks(byte_count: int) -> int:
    return -(-byte_count // _BLOCK_BYTES)


def _compute_crcs(data: bytes) -> bytes:
    view = memoryview(data)
    blocks = (view[start : start + _BLOCK_BYTES] for start in range(0, len(view), _BLOCK_BYTES))
    return b"".join(zlib.crc32(block).to_bytes(_CRC_BYTES, "little") for block in blocks)


def _hash_crcs(crcs: bytes) -> str:
    return hashlib.sha256(crcs).hexdigest()[:16]
