"""The structure check for Matroska and WebM files."""

from energon_mm.media.containers.structure import (
    MATROSKA_SIGNATURE,
    StructureError,
    make_second_file_error,
    make_truncation_error,
    read_integer,
    require_available,
    require_no_media_in_trailer,
    skip_padding,
)
from energon_mm.media.range_reader import RangeReader

_SEGMENT_ID, _CLUSTER_ID = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# An ID has at most 4 bytes, and a size at most 8.
_MAX_HEADER_BYTES = 12


def check_matroska(data: bytes) -> None:
    offset, segment_end = 0, None
    while offset < (segment_end or len(data)):
        if offset and data.startswith(MATROSKA_SIGNATURE, offset):
            raise make_second_file_error(offset)
        if (element := _parse_element(data, offset)) is None:
            if skip_padding(data, offset) == len(data) and segment_end is None:
                return
            raise _make_element_error(offset)
        element_id, offset, size = element
        if size is not None:
            require_available(data, offset + size)
            if element_id == _SEGMENT_ID:
                segment_end = offset + size
            elif element_id != _CLUSTER_ID:
                offset += size
    require_no_media_in_trailer(data, offset, data[:9])


def find_segment_end(file_start: bytes) -> int | None:
    """Return the offset at which the segment ends, if the first bytes of the file state it."""
    offset = 0
    while offset < len(file_start) and (element := _parse_element(file_start, offset)) and element[2] is not None:
        offset = element[1] + element[2]
        if element[0] == _SEGMENT_ID:
            return offset
    return None


def check_clusters(reader: RangeReader, offset: int, end: int) -> None:
    """Check the elements from the cluster at `offset` to the byte `end`, and the one after, where a file can be cut."""
    is_last = False
    while offset < reader.size and not is_last:
        is_last, header = offset > end, reader.read_range(offset, _MAX_HEADER_BYTES)
        if (element := _parse_element(header, 0)) is None:
            if is_last:  # It can be padding.
                return
            raise _make_element_error(offset)
        element_id, header_size, size = element
        if (element_end := offset + header_size + (size or 0)) > reader.size:
            raise make_truncation_error(reader.size, element_end)
        offset = offset + header_size if element_id == _CLUSTER_ID else element_end


def _parse_element(data: bytes, offset: int) -> tuple[bytes, int, int | None] | None:
    """Return the ID, the payload's offset and its size, which a live stream omits. Return None for an invalid ID."""
    # The leading zero bits of an EBML number give its width. A size of all ones is unknown.
    size_offset = offset + 9 - data[offset].bit_length()
    if size_offset > offset + 4:
        return None
    require_available(data, size_offset + 1)
    width = 9 - data[size_offset].bit_length()
    unknown_size = (1 << 7 * width) - 1
    size = read_integer(data, size_offset, width) & unknown_size
    return data[offset:size_offset], size_offset + width, None if size == unknown_size else size


def _make_element_error(offset: int) -> StructureError:
    return StructureError("damaged", f"there is no Matroska element at byte {offset:,}")
