"""Random access to a media file in few, large reads, for decoders that read through callbacks."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager

from energon_mm.core.media_file import MediaFile
from energon_mm.media.cache import LruCache
from energon_mm.media.decoding import translate_decoder_errors

_BLOCK_BYTES = 1 << 18
_MAX_READ_AHEAD_BLOCKS = 16
# Keeps a file's index between its clips, and a clip's bytes between planning and decoding.
_BLOCK_CACHE = LruCache[bytes](32 << 20, len)


class RangeReader:
    """A file object for PyAV and soundfile. Create it with `open_range_reader`."""

    def __init__(self, content: bytes | MediaFile) -> None:
        self._content, self.size = content, len(content)
        self._offset = self._next_block_index = self._sequential_block_count = 0
        #: Bytes that `read` returns in place of the file's own, by offset.
        self.overrides: dict[int, bytes] = {}
        self.storage_error: BaseException | None = None

    def read_range(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the file."""
        if (end := min(offset + size, self.size)) <= offset:
            return b""
        if isinstance(content := self._content, bytes):
            return content[offset:end]
        last_index = (end - 1) // _BLOCK_BYTES
        chunks = []
        for index in range(offset // _BLOCK_BYTES, last_index + 1):
            block = _BLOCK_CACHE.get((content.identity, index)) or self._fetch_blocks(content, index, last_index)
            chunks.append(block[max(0, offset - index * _BLOCK_BYTES) : end - index * _BLOCK_BYTES])
        return b"".join(chunks)

    def _fetch_blocks(self, file: MediaFile, index: int, last_index: int) -> bytes:
        """Cache the blocks from `index` on with one read, and return the first. Sequential reads grow in size."""
        sequential_count = self._sequential_block_count if index == self._next_block_index else 0
        count = min(max(last_index + 1 - index, sequential_count), _MAX_READ_AHEAD_BLOCKS)
        count = next((step for step in range(1, count) if (file.identity, index + step) in _BLOCK_CACHE), count)
        self._next_block_index, self._sequential_block_count = index + count, sequential_count + count
        offset = index * _BLOCK_BYTES
        size = min(count * _BLOCK_BYTES, self.size - offset)
        try:
            if len(data := file.read_range(offset, size)) != size:
                raise OSError(errno.EIO, f"read {len(data):,} of {size:,} bytes at offset {offset:,} of {file}")
        except BaseException as error:
            self.storage_error = error
            raise
        blocks = [data[start : start + _BLOCK_BYTES] for start in range(0, size, _BLOCK_BYTES)]
        for block_index, block in enumerate(blocks, index):
            _BLOCK_CACHE.put((file.identity, block_index), block)
        return blocks[0]

    def read(self, size: int = -1, /) -> bytes:
        """Read at the current offset. A callback cannot raise, so a storage error reads as the end of the file."""
        start = self._offset
        try:
            data = b"" if self.storage_error else self.read_range(start, self.size if size < 0 else size)
        except BaseException as error:
            data, self.storage_error = b"", error
        self._offset += len(data)
        for offset, override in self.overrides.items():
            if (first := max(start, offset)) < (end := min(self._offset, offset + len(override))):
                data = data[: first - start] + override[first - offset : end - offset] + data[end - start :]
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if (new_offset := (0, self._offset, self.size)[whence] + offset) < 0:
            return -1  # FFmpeg's error convention. A corrupt offset must not raise from the callback.
        self._offset = new_offset
        return new_offset

    def tell(self) -> int:
        return self._offset


@contextmanager
def open_range_reader(content: bytes | MediaFile, media_kind: str) -> Iterator[RangeReader]:
    """Yield a reader under `translate_decoder_errors`. A storage error replaces the block's result or exception."""
    reader = RangeReader(content)
    try:
        with translate_decoder_errors(media_kind):
            yield reader
    except Exception:
        if reader.storage_error is None:
            raise
    if reader.storage_error is not None:
        raise reader.storage_error


def read_without_retaining(content: bytes | MediaFile) -> bytes:
    """Return the whole file. Unlike `Media.data`, it does not stay in memory with the sample."""
    return content if isinstance(content, bytes) else content.read_all()
