"""The frame structure of MP3 and ADTS streams, which have no container."""

import re
import struct
from collections.abc import Callable
from functools import cache

from energon_mm.media.containers.structure import (
    StructureError,
    require_available,
    require_no_second_file,
    skip_id3_tags,
)

# In kbit/s, for bit rate indices 1 to 14, by (is MPEG-1, layer).
_BIT_RATES = {
    (True, 1): range(32, 449, 32),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_ADTS_SAMPLE_RATES = (
    96_000,
    88_200,
    64_000,
    48_000,
    44_100,
    32_000,
    24_000,
    22_050,
    16_000,
    12_000,
    11_025,
    8000,
    7350,
)
_FRAME_SYNC = re.compile(rb"\xff(?=[\xe2-\xff])")
# The number of consecutive frame headers that distinguishes audio from a false match in a tag's cover art.
_MIN_CONSECUTIVE_FRAMES = 4


@cache
def build_mp3_frame_table() -> dict[bytes, tuple[int, float]]:
    """Map the first three bytes of each valid frame header to the frame's size and its duration in seconds."""
    table = {}
    for bits in range(0xE000, 0x10000):
        version, layer, bit_rate_index, sample_rate_index = (
            bits >> 11 & 3,
            4 - (bits >> 9 & 3),
            bits >> 4 & 15,
            bits >> 2 & 3,
        )
        if version == 1 or layer == 4 or bit_rate_index in (0, 15) or sample_rate_index == 3:
            continue
        sample_rate = (44_100, 48_000, 32_000)[sample_rate_index] >> (2, 0, 1, 0)[version]
        sample_count = 384 if layer == 1 else 1152 if layer == 2 or version == 3 else 576
        slot_size = 4 if layer == 1 else 1
        slot_count = (
            125 * _BIT_RATES[version == 3, layer][bit_rate_index - 1] * sample_count // (sample_rate * slot_size)
        )
        table[b"\xff" + bits.to_bytes(2)] = (slot_count + (bits >> 1 & 1)) * slot_size, sample_count / sample_rate
    return table


def _parse_adts_header(header: bytes) -> tuple[int, float] | None:
    """Return the frame's size in bytes and its duration in seconds, or None if `header` is invalid."""
    if (
        len(header) < 7
        or header[0] != 0xFF
        or header[1] & 0xF6 != 0xF0
        or (sample_rate_index := header[2] >> 2 & 15) > 12
    ):
        return None
    size = int.from_bytes(header[3:6]) >> 5 & 0x1FFF
    return (size, 1024 * (1 + (header[6] & 3)) / _ADTS_SAMPLE_RATES[sample_rate_index]) if size >= 7 else None


def find_audio_frames_end(data: bytes, byte_range: slice, is_adts: bool, max_seconds: float) -> tuple[int, float]:
    """Return the offset after the last MP3 or ADTS frame in `data[byte_range]`, and the duration in seconds.

    Reading stops once the duration exceeds `max_seconds`; it is then extrapolated to the end of the range.
    """
    parse_header: Callable[[bytes], tuple[int, float] | None]
    parse_header, header_size = (_parse_adts_header, 7) if is_adts else (build_mp3_frame_table().get, 3)
    range_start, range_end, _ = byte_range.indices(len(data))

    def find_first_frame(search_start: int) -> int | None:
        for match in _FRAME_SYNC.finditer(data, search_start, range_end):
            offset, consecutive_count = match.start(), 0
            while consecutive_count < _MIN_CONSECUTIVE_FRAMES and (
                frame := parse_header(data[offset : offset + header_size])
            ):
                offset, consecutive_count = offset + frame[0], consecutive_count + 1
            is_short_clip = consecutive_count and (match.start() == range_start or offset == range_end)
            if consecutive_count == _MIN_CONSECUTIVE_FRAMES or is_short_clip:
                return match.start()
        return None

    range_start = skip_id3_tags(data, range_start)
    if (start := find_first_frame(range_start)) is None:
        raise StructureError("damaged", "there are no consecutive MPEG audio frames")
    offset, frame_count, seconds = start, 0, 0.0
    while offset < range_end and (frame := parse_header(data[offset : offset + header_size])):
        offset, frame_count, seconds = offset + frame[0], frame_count + 1, seconds + frame[1]
        if seconds > max_seconds:
            return offset, seconds * max(1, (range_end - start) / (offset - start))
    if data[offset : offset + 1] == b"\xff" and range_end - offset < header_size:
        offset += header_size
    require_available(data, offset)
    if (resume_offset := find_first_frame(skip_id3_tags(data, offset))) is not None:
        if data.startswith((b"ID3", b"TAG", b"APETAGEX"), offset):
            raise StructureError("concatenated", f"more frames follow the tag at byte {offset:,}")
        raise StructureError("damaged", f"bytes {offset:,} to {resume_offset:,} are not audio frames")
    require_no_second_file(data, offset)
    unchecked_frames: tuple[int, int] | None = None if is_adts else (start, frame_count)
    while unchecked_frames:
        unchecked_frames = _check_vbr_header(data, *unchecked_frames, offset)
    return offset, seconds


def parse_vbr_header(frame: bytes) -> tuple[int | None, int | None] | None:
    """Return the frame count and the size in bytes that a Xing, Info or VBRI header in `frame` states."""
    if not (match := re.search(rb"(?:Xing|Info)\0\0\0.{9}|VBRI.{14}", frame, re.DOTALL)):
        return None
    if match[0].startswith(b"VBRI"):
        stated_size, stated_count = struct.unpack_from(">II", match[0], 10)
        return stated_count, stated_size
    flags, first_field, second_field = struct.unpack_from(">III", match[0], 4)
    stated_count, stated_size = (first_field, second_field) if flags & 1 else (None, first_field)
    return stated_count, stated_size if flags & 2 else None


def _check_vbr_header(data: bytes, start: int, frame_count: int, end: int) -> tuple[int, int] | None:
    """Compare the frames in `data[start:end]` with the counts in a Xing, Info or VBRI header at `start`.

    Returns:
        The offset and the count of any further frames, which may have their own header, or None.
    """
    if (stated_lengths := parse_vbr_header(data[start : start + 56])) is None:
        return None
    stated_count, stated_size = stated_lengths
    # Either count alone can be incorrect. The header's own frame is in `frame_count` and not in `stated_count`.
    stated_and_actual = ((stated_count, frame_count - 1), (stated_size, end - start))
    shortfalls = [stated > actual for stated, actual in stated_and_actual if stated is not None]
    if shortfalls and all(shortfalls):
        stated_length = f"{stated_size:,} bytes" if stated_count is None else f"{stated_count:,} frames"
        detail = f"the MP3 has {frame_count - 1:,} frames and its header states {stated_length}"
        raise StructureError("truncated", detail)
    if stated_size and stated_count and start + stated_size < end:
        return start + stated_size, frame_count - 1 - stated_count
    return None
