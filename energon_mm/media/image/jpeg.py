"""Detection of JPEG files that were truncated and then terminated by an end marker or by another file.

libjpeg fills the missing blocks with gray and only warns. Neither Pillow nor imagecodecs reports the warning.
"""

import re
from collections.abc import Iterator

import imagecodecs
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from energon_mm.core.errors import BadSample
from energon_mm.media.decoding import make_media_error

_END_MARKER = b"\xff\xd9"
_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN = 0xD8, 0xD9, 0xDA
_SEQUENTIAL_SOF_MARKERS, _PROGRESSIVE_SOF_MARKERS = (0xC0, 0xC1, 0xC3, 0xC9, 0xCB), (0xC2, 0xCA)
# Any marker but a restart marker, which belongs to a scan's data.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_COEFFICIENT_COUNT = 64
_FILL_LEVEL = 128
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# Arbitrary scan data, before and after each restart marker that the decoder may expect.
_EXTRA_SCAN_DATA = b"".join(bytes(range(1, 255)) + bytes([0xFF, 0xD0 + index % 8]) for index in range(9))


def has_jpeg_end_marker(image: JpegImageFile, data: bytes) -> bool:
    """Return whether an end marker follows the last scan.

    `image` must be newly opened from `data`. Pillow stops after the first scan's header, past any thumbnail's marker.
    """
    assert image.fp is not None
    first_scan_offset = image.fp.tell()
    has_all_components = data.startswith(b"\xff\xda", first_scan_offset - 8 - 2 * image.layers)
    is_only_scan = has_all_components and "progressive" not in image.info
    if data.rfind(_END_MARKER) >= (first_scan_offset if is_only_scan else _find_last_scan(data)):
        return True
    if data.endswith(bytes(16)):  # An interrupted download into a preallocated file. Zeros decode as scan data.
        raise _make_truncation_error()
    return False


def _find_last_scan(data: bytes) -> int:
    """Return the data offset of the scan that completes the image. In most files, that is the first scan."""
    # For each component, a bit for each DCT coefficient whose least significant bit has not been read.
    pending_coefficients: dict[int, int] = {}
    is_progressive = False
    for marker, payload, end in _iter_segments(data):
        if marker in _SEQUENTIAL_SOF_MARKERS + _PROGRESSIVE_SOF_MARKERS:
            pending_coefficients = dict.fromkeys(payload[6::3], (1 << _COEFFICIENT_COUNT) - 1)
            is_progressive = marker in _PROGRESSIVE_SOF_MARKERS
        elif marker == _START_OF_SCAN and len(payload) > 3:
            spectral_start, spectral_end, approximation_bits = (
                payload[-3:] if is_progressive else (0, _COEFFICIENT_COUNT - 1, 0)
            )
            if not approximation_bits & 0x0F:
                for component in pending_coefficients.keys() & set(payload[1:-3:2]):
                    pending_coefficients[component] &= ~((2 << spectral_end) - (1 << spectral_start))
            if not any(pending_coefficients.values()):
                return end
    raise _make_truncation_error()


def ends_in_gray_fill(pixels: np.ndarray, is_scaled: bool) -> bool:
    """Return whether the last of uint8 [H,W,3] `pixels` has the gray of missing blocks. A complete image may too."""
    last_pixel = pixels[-1, -1].tolist()
    if not is_scaled and pixels.shape[0] % 16 != 1 and pixels.shape[1] % 16 != 1:
        return last_pixel == [_FILL_LEVEL] * 3
    # The first row and column of a block take some chroma from its neighbors.
    return abs(np.dot(last_pixel, _LUMA_WEIGHTS) - _FILL_LEVEL) < 2


def require_complete_scan(data: bytes) -> None:
    """Raise `BadSample` if the last scan is truncated, in which case data appended to it changes the pixels."""
    terminator = _MARKER.search(data, _find_last_scan(data))
    scans = data[: terminator.start() if terminator else None].rstrip(b"\xff")
    stored_pixels, extended_pixels = (
        imagecodecs.jpeg_decode(scans + suffix + _END_MARKER, scale=8) for suffix in (b"", _EXTRA_SCAN_DATA)
    )
    if not np.array_equal(stored_pixels, extended_pixels):
        raise _make_truncation_error()


def _iter_segments(data: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yield the marker, payload and end offset of each segment of the first image."""
    offset = 2
    while (match := _MARKER.search(data, offset)) and (marker := match[0][1]) not in (_START_OF_IMAGE, _END_OF_IMAGE):
        start = match.end()
        offset = start + int.from_bytes(data[start : start + 2])
        yield marker, data[start + 2 : offset], offset


def _make_truncation_error() -> BadSample:
    return make_media_error("the JPEG is truncated: its scan data ends before the image does")
