"""`StructureError`, and the parsing functions that the container checks share."""

import re
from typing import Literal

from energon_mm.core.errors import BadSample
from energon_mm.media.decoding import make_media_error

MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
ASF_SIGNATURE = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
W64_SIGNATURE = bytes.fromhex("726966662e91cf11a5d628db04c10000")
#: An encoder that writes to a pipe cannot seek back to fill in a size, and leaves 0 or a number at least this large.
MIN_PLACEHOLDER_SIZE = 0x7F000000
#: The start of a file in any supported container.
FILE_SIGNATURE = re.compile(
    rb"(?:RIF[FX]|RF64|BW64)....(?:WAVE|AVI )|FORM....AIF[FC]|....ftyp|fLaC[\0\x80]\0\0\x22|OggS\0|caff\0\x01"
    rb"|\.snd\0|FLV\x01|GIF8[79]a|NIST_1A|#!AMR|\0\0\x01\xba|"
    + b"|".join(map(re.escape, (MATROSKA_SIGNATURE, ASF_SIGNATURE, W64_SIGNATURE))),
    re.DOTALL,
)
# Sync words of MPEG audio, ADTS, AC-3 and MPEG-TS. They are too short to search for.
_STREAM_SYNC_WORD = re.compile(rb"\xff[\xe2-\xfd]|\x0b\x77|G.{187}G", re.DOTALL)
_PADDING = re.compile(rb"\0*")
#: A printable four-character code, which names a chunk or a box.
FOURCC = re.compile(rb"[ -~]{4}")
# Enough for pad bytes, an ID3v1 tag or a line break, and too few to hold a significant duration of audio.
_MAX_TRAILING_BYTES = 256


type ByteOrder = Literal["little", "big"]


class StructureError(Exception):
    """A container check found that the file is `truncated`, `concatenated` or `damaged`."""

    def __init__(self, fault: Literal["truncated", "concatenated", "damaged"], detail: str) -> None:
        super().__init__(fault, detail)

    def to_bad_sample(self, media_kind: str) -> BadSample:
        """Return the equivalent `BadSample`. `media_kind` is "audio" or "video"."""
        fault, detail = self.args
        if fault == "concatenated":
            remedy = "split the file, or re-encode its parts into one stream"
            return BadSample(f"concatenated {media_kind}: {detail}; {remedy}", "broken media")
        return make_media_error(f"{fault} {media_kind}: {detail}")


def skip_id3_tags(data: bytes, offset: int) -> int:
    """Return the offset after any ID3v2 tags at `offset`."""
    while data.startswith(b"ID3", offset) and len(header := data[offset : offset + 10]) == 10:
        size = sum((byte & 0x7F) << shift for byte, shift in zip(header[6:], (21, 14, 7, 0), strict=True))
        offset += size + (20 if header[5] & 0x10 else 10)
    return offset


def require_available(data: bytes, end: int) -> None:
    """Raise `StructureError` if `data` is shorter than `end` bytes."""
    if end > len(data):
        raise make_truncation_error(len(data), end)


def make_truncation_error(file_size: int, end: int) -> StructureError:
    return StructureError("truncated", f"the file has {file_size:,} bytes and its structure requires {end:,}")


def require_no_second_file(data: bytes, end: int) -> None:
    """Raise `StructureError` if other media follows offset `end`. Tags, padding and vendor trailers are allowed."""
    require_available(data, end)
    if end == len(data):
        return
    for offset in (end, end + 1, end + 128 if data.startswith(b"TAG", end) else end):
        if _STREAM_SYNC_WORD.match(data, offset := skip_id3_tags(data, offset)):
            raise make_second_file_error(offset)
    for offset in (end, skip_id3_tags(data, end), skip_padding(data, end)):
        if match := FILE_SIGNATURE.search(data, max(end, offset - 4), offset + _MAX_TRAILING_BYTES):
            raise make_second_file_error(match.start())


def make_second_file_error(offset: int) -> StructureError:
    return StructureError("concatenated", f"a second file starts at byte {offset:,}")


def skip_padding(data: bytes, offset: int) -> int:
    """Return the offset after any zero bytes at `offset`."""
    match = _PADDING.match(data, offset)
    return match.end() if match else offset


def read_integer(data: bytes, offset: int, width: int, byteorder: ByteOrder = "big") -> int:
    """Return the unsigned integer of `width` bytes at `offset`, or raise `StructureError` if `data` is too short."""
    require_available(data, offset + width)
    return int.from_bytes(data[offset : offset + width], byteorder)


def require_single_header(data: bytes, header: bytes, start: int) -> None:
    """Raise `StructureError` if `header` occurs again at or after `start`. For files that do not state their size."""
    if (offset := data.find(header, start)) >= 0:
        raise make_second_file_error(offset)


def require_no_media_in_trailer(data: bytes, end: int, header: bytes) -> None:
    """Raise `StructureError` if a second file starts at `end`, or if `end` is inside one.

    When a complete file follows a truncated one, the stated `end` of the first lies after the `header` of the second.
    """
    require_no_second_file(data, end)
    if end < len(data):
        require_single_header(data, header, 16)


def require_no_trailing_samples(data: bytes, end: int) -> None:
    """Raise `StructureError` unless only tags and padding follow `end`. Raw samples have no signature to search for."""
    require_no_second_file(data, end)
    offset = skip_id3_tags(data, skip_padding(data, end))
    if len(data) - skip_padding(data, offset) > _MAX_TRAILING_BYTES and b"APETAGEX" not in data[-160:]:
        raise StructureError(
            "damaged", f"{len(data) - end:,} bytes follow the end of the samples that the header states"
        )
