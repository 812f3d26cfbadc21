"""The offsets of the frames of an MP3 file, which has no exact index of its own."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from energon_mm.media.containers.mpeg_audio import build_mp3_frame_table, parse_vbr_header
from energon_mm.media.containers.structure import skip_id3_tags
from energon_mm.media.decoding import make_media_error
from energon_mm.media.range_reader import RangeReader

# The index has the offset of one frame in this many.
_INDEX_STRIDE = 64
_CHUNK_BYTES = 1 << 16
# The side information includes the header and the checksum. The bit reservoir is in the rest of earlier frames.
_MAX_SIDE_INFO_BYTES, _MAX_RESERVOIR_BYTES = 38, 511
# More bytes after the last frame may be audio that follows damage or a second file's tags.
_MAX_TRAILER_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Mp3Index:
    frame_count: int
    has_stated_length: bool
    #: The offset of every `_INDEX_STRIDE`th frame. For a constant bit rate, only that of the first frame.
    offsets: Sequence[int]
    #: The mean size of a frame in bytes, if the bit rate is constant.
    frame_size: float | None = None

    def iter_frames(self, reader: RangeReader, number: int) -> Iterator[bytes]:
        """Yield the frames from `number` on."""
        if self.frame_size is None:
            frames = _iter_frames(reader, self.offsets[number // _INDEX_STRIDE])
            return islice(frames, number % _INDEX_STRIDE, None)
        if (offset := _find_constant_rate_frame(reader, self.offsets[0], self.frame_size, number)) is None:
            raise make_media_error(f"damaged audio: MP3 frame {number:,} is not at the offset that the bit rate gives")
        return _iter_frames(reader, offset)

    def find_reservoir_start(self, reader: RangeReader, number: int) -> int:
        """Return the number of a frame at or before the first one that can hold data of frame `number`."""
        frame_count = 8
        while frame_count < number:
            frames = islice(self.iter_frames(reader, number - frame_count), frame_count)
            if sum(max(1, len(frame) - _MAX_SIDE_INFO_BYTES) for frame in frames) >= _MAX_RESERVOIR_BYTES:
                return number - frame_count
            frame_count *= 4
        return 0


def is_mp3(reader: RangeReader) -> bool:
    return reader.read_range(_skip_tags(reader), 3) in build_mp3_frame_table()


def build_mp3_index(reader: RangeReader, first_offset: int) -> Mp3Index | None:
    """Return the index of the frames from `first_offset` on, or None if they are not one complete stream.

    All frames are read, unless an Info frame states their count and a constant bit rate.
    """
    tag_offset = _skip_tags(reader)
    tag = reader.read_range(tag_offset, first_offset - tag_offset)[:56]
    stated_count = (parse_vbr_header(tag) or (None, None))[0]
    if stated_count and b"Info" in tag and (frame_size := _compute_mean_size(reader.read_range(first_offset, 3))):
        last_offset = _find_constant_rate_frame(reader, first_offset, frame_size, stated_count - 1)
        is_near_end = last_offset is not None and reader.size - last_offset <= _MAX_TRAILER_BYTES
        if is_near_end and len(list(_iter_frames(reader, last_offset or 0))) == 1:
            return Mp3Index(stated_count, True, [first_offset], frame_size)
    offsets, offset, frame_count = array("q"), first_offset, 0
    for frame in _iter_frames(reader, first_offset):
        if not frame_count % _INDEX_STRIDE:
            offsets.append(offset)
        offset, frame_count = offset + len(frame), frame_count + 1
    trailer = reader.read_range(offset, 3)
    if reader.size - offset > _MAX_TRAILER_BYTES or trailer[:1] == b"\xff" or stated_count not in (None, frame_count):
        return None
    return Mp3Index(frame_count, stated_count is not None, offsets)


def _skip_tags(reader: RangeReader) -> int:
    offset = 0
    while tag_size := skip_id3_tags(reader.read_range(offset, 10), 0):
        offset += tag_size
    return offset


def _compute_mean_size(header: bytes) -> float | None:
    """Return the mean size of frames with the bit rate in `header`. Some frames are padded to reach that rate."""
    if (frame := build_mp3_frame_table().get(header)) is None:
        return None
    size, seconds = frame
    return round(size / seconds / 1000) * 1000 * seconds  # Each bit rate is a multiple of 1,000 bytes a second.


def _find_constant_rate_frame(reader: RangeReader, first_offset: int, frame_size: float, number: int) -> int | None:
    first_header, offset = reader.read_range(first_offset, 3), first_offset + round(number * frame_size)
    for candidate in (offset, offset - 1, offset + 1):
        header = reader.read_range(candidate, 3)
        if header[:2] == first_header[:2] and _compute_mean_size(header) == frame_size:
            return candidate
    return None


def _iter_frames(reader: RangeReader, offset: int) -> Iterator[bytes]:
    """Yield the consecutive, complete frames from `offset` on."""
    table = build_mp3_frame_table()
    while True:
        chunk, start = reader.read_range(offset, _CHUNK_BYTES), 0
        while (frame := table.get(chunk[start : start + 3])) and (end := start + frame[0]) <= len(chunk):
            yield chunk[start:end]
            start = end
        if not start:
            return
        offset += start
