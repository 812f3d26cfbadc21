"""Structure checks for containers of mostly uncompressed audio: WAV, AIFF, Wave64, AU, CAF and NIST SPHERE."""

import re

from energon_mm.media.containers.structure import (
    FILE_SIGNATURE,
    FOURCC,
    MIN_PLACEHOLDER_SIZE,
    W64_SIGNATURE,
    ByteOrder,
    read_integer,
    require_available,
    require_no_trailing_samples,
    require_single_header,
)


def check_wav(data: bytes) -> None:
    start, end = find_wav_bounds(data, len(data))
    if end is None:
        require_single_header(data, data[8:16], start)
    else:
        _require_only_metadata_after(data, end, _get_wav_byteorder(data))


def find_wav_bounds(file_start: bytes, file_size: int) -> tuple[int, int | None]:
    """Return the offsets at which the samples start and end. The end is None if the header does not state it."""
    byteorder = _get_wav_byteorder(file_start)
    start, size = _find_chunk(file_start, b"data", byteorder)
    riff_end = 8 + read_integer(file_start, 4, 4, byteorder)
    if file_start.startswith(b"ds64", 12):
        riff_end, size = 8 + read_integer(file_start, 20, 8, "little"), read_integer(file_start, 28, 8, "little")
        is_size_unknown = size == 0 or size >= 1 << 62
    else:
        is_size_unknown = size == 0 or size >= MIN_PLACEHOLDER_SIZE
    # Some encoders write the file's size as the data size. In a truncated file, both sizes agree on a later end.
    sizes_agree = start + size <= riff_end < MIN_PLACEHOLDER_SIZE
    is_file_size = file_size - 8 <= size <= file_size < start + size and not sizes_agree
    return start, None if is_size_unknown or is_file_size else start + size


def _get_wav_byteorder(data: bytes) -> ByteOrder:
    return "big" if data.startswith(b"RIFX") else "little"


def find_wav_samples(data: bytes) -> slice:
    """Return the byte range of the data chunk of a RIFF WAVE file."""
    offset, size = _find_chunk(data, b"data", "little")
    return slice(offset, offset + size if size else None)


def check_aiff(data: bytes) -> None:
    start, size = _find_chunk(data, b"SSND", "big")
    if size <= 8 or size >= MIN_PLACEHOLDER_SIZE:
        require_single_header(data, data[8:16], start)
    else:
        _require_only_metadata_after(data, start + size, "big")


def check_w64(data: bytes) -> None:
    size = read_integer(data, 16, 8, "little")
    if 0 < size < 1 << 62:
        require_no_trailing_samples(data, size)
    else:
        require_single_header(data, W64_SIGNATURE, 16)


def check_au(data: bytes) -> None:
    byteorder: ByteOrder = "big" if data.startswith(b".snd") else "little"
    start, size = read_integer(data, 4, 4, byteorder), read_integer(data, 8, 4, byteorder)
    if 0 < size < MIN_PLACEHOLDER_SIZE:
        require_no_trailing_samples(data, start + size)
    else:
        require_single_header(data, data[:8], 8)


def check_caf(data: bytes) -> None:
    offset = 8
    while FOURCC.match(data, offset) and not FILE_SIGNATURE.match(data, offset):
        size = read_integer(data, offset + 4, 8)
        if size == (1 << 64) - 1:
            return require_single_header(data, data[:12], 12)
        offset += 12 + size
        require_available(data, offset)
    require_no_trailing_samples(data, offset)


def check_nist(data: bytes) -> None:
    header = data[:1024]
    fields = dict(re.findall(rb"(sample_count|sample_n_bytes|channel_count) -\w+ (\d+)", header))
    if len(fields) == 3 and b"embedded" not in header and (header_size := header[8:15].strip()).isdigit():
        size = int(fields[b"sample_count"]) * int(fields[b"sample_n_bytes"]) * int(fields[b"channel_count"])
        require_no_trailing_samples(data, int(header_size) + size)


def _find_chunk(data: bytes, name: bytes, byteorder: ByteOrder) -> tuple[int, int]:
    """Return the payload offset and the stated size of a chunk of a RIFF or IFF file."""
    offset = 12
    while True:
        size = read_integer(data, offset + 4, 4, byteorder)
        if data.startswith(name, offset):
            return offset + 8, size
        offset += 8 + size
        if size % 2 and not FOURCC.match(data, offset):  # Some encoders omit the pad byte.
            offset += 1


def _require_only_metadata_after(data: bytes, end: int, byteorder: ByteOrder) -> None:
    require_available(data, end)
    require_no_trailing_samples(data, _skip_metadata_chunks(data, end, byteorder))


def _skip_metadata_chunks(data: bytes, offset: int, byteorder: ByteOrder) -> int:
    while True:
        start = offset + (data[offset : offset + 1] == b"\0")
        end = start + 8 + int.from_bytes(data[start + 4 : start + 8], byteorder)
        if end > len(data) or not FOURCC.match(data, start) or FILE_SIGNATURE.match(data, start):
            return offset
        offset = end
