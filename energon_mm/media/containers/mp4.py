"""The structure check for MP4 files, and the counts in their sample tables.

FFmpeg allocates 80 bytes for each sample in those tables before it reports their counts.
"""

import struct
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from energon_mm.core.limits import MAX_FILE_BYTES, require_within
from energon_mm.media.containers.structure import (
    FOURCC,
    StructureError,
    make_second_file_error,
    read_integer,
    require_available,
    require_no_media_in_trailer,
    require_single_header,
)
from energon_mm.media.range_reader import RangeReader

# The smallest size of an entry, for the tables that start with an entry count.
_TABLE_ENTRY_SIZES = {b"stsd": 8, b"stts": 8, b"ctts": 8, b"stss": 4, b"stsc": 12, b"stco": 4, b"co64": 8, b"elst": 12}
_FIRST_BOX_TYPES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")


class _Box(NamedTuple):
    type: bytes
    type_offset: int
    #: The byte range of the payload.
    start: int
    end: int


class Track(NamedTuple):
    reader: RangeReader
    box: _Box
    handler_type: bytes
    is_fragmented: bool
    #: The units per second of the duration in the track's header.
    movie_timescale: int

    def read_duration(self) -> float:
        """Return the duration in seconds after edits, or 0 if it is unknown."""
        header = _find_box(memoryview(self.reader.read_range(self.box.start, 256)), b"tkhd")
        duration = header[28:36] if header[:1] == b"\x01" else header[20:24]
        is_known = self.movie_timescale and duration != b"\xff" * len(duration)
        return int.from_bytes(duration) / self.movie_timescale if is_known else 0

    def read_payload(self) -> memoryview:
        size = self.box.end - self.box.start
        require_within(size, MAX_FILE_BYTES, "bytes in the index of an MP4 track", "split the file")
        return memoryview(self.reader.read_range(self.box.start, size))


class TrackLength(NamedTuple):
    sample_count: int
    #: 0 if unknown. Fragments are not included.
    seconds: float


def check_mp4(data: bytes) -> None:
    offset, box_types = 0, list[bytes]()
    while offset + 8 <= len(data) and FOURCC.match(data, offset + 4):
        size, box_type = struct.unpack_from(">I4s", data, offset)
        if box_type in (b"ftyp", b"moov") and b"moov" in box_types:
            raise make_second_file_error(offset)
        if size == 1:
            size = read_integer(data, offset + 8, 8)
        elif size == 0:  # The box extends to the end of the file.
            return require_single_header(data, data[:16], offset + 8) if offset else None
        if size < 8 or (offset + size > len(data) and box_type not in (b"mdat", b"moov", b"moof", b"sidx", b"styp")):
            break
        require_available(data, offset + size)
        if box_type == b"sidx":
            require_available(data, offset + size + _sum_segment_sizes(data, offset))
        box_types.append(box_type)
        offset += size
    require_no_media_in_trailer(data, offset, data[:16])
    if b"moof" in box_types and (box_types[-1] == b"moof" or (box_types[-1] == b"mdat" and 0 < len(data) - offset < 8)):
        raise StructureError("truncated", "the last MP4 fragment is incomplete")
    if b"moof" in box_types and _has_restarting_fragments(data):
        raise StructureError("concatenated", "the timestamps of the MP4 fragments restart")


def _sum_segment_sizes(data: bytes, offset: int) -> int:
    """Return the number of bytes that the `sidx` box at `offset` indexes."""
    width = 8 if read_integer(data, offset + 8, 1) else 4
    table_offset = offset + 24 + 2 * width
    entry_offsets = range(table_offset, table_offset + 12 * read_integer(data, table_offset - 2, 2), 12)
    first_offset = read_integer(data, offset + 20 + width, width)
    return first_offset + sum(read_integer(data, entry_offset, 4) & 0x7FFFFFFF for entry_offset in entry_offsets)


def read_track_lengths(data: bytes, handler_type: bytes) -> list[TrackLength]:
    """Return the length of each track of `handler_type`, `vide` or `soun`. The list is empty for other containers."""
    if data[4:8] not in _FIRST_BOX_TYPES:
        return []
    view = memoryview(data)
    fragment_sample_counts = Counter[int]()
    for fragment in _iter_boxes(view, b"moof", b"traf"):
        track_id = int.from_bytes(_find_box(fragment, b"tfhd")[4:8])
        fragment_sample_counts[track_id] += sum(int.from_bytes(run[4:8]) for run in _iter_boxes(fragment, b"trun"))
    lengths = []
    for track in _iter_boxes(view, b"moov", b"trak"):
        if _find_box(track, b"mdia", b"hdlr")[8:12] != handler_type:
            continue
        track_header = _find_box(track, b"tkhd")
        # Version 1 of a header has 64-bit times.
        track_id = int.from_bytes(track_header[20:24] if track_header[:1] == b"\x01" else track_header[12:16])
        sample_count, seconds = read_track_length(track)
        lengths.append(TrackLength(sample_count + fragment_sample_counts[track_id], seconds))
    return lengths


def read_track_length(track: memoryview) -> TrackLength:
    """Return the length that the payload of a `trak` box states, without fragments."""
    media_header = _find_box(track, b"mdia", b"mdhd")
    offset, width = (20, 8) if media_header[:1] == b"\x01" else (12, 4)
    timescale = int.from_bytes(media_header[offset : offset + 4])
    duration = int.from_bytes(media_header[offset + 4 : offset + 4 + width])
    is_duration_known = timescale and duration not in ((1 << 32) - 1, (1 << 64) - 1)
    sample_count = int.from_bytes(_find_box(track, b"mdia", b"minf", b"stbl", b"stsz")[8:12])
    return TrackLength(sample_count, duration / timescale if is_duration_known else 0)


def count_edits(track: memoryview) -> int:
    """Return the number of media segments in the edit list of a `trak` payload. An empty edit is only a delay."""
    edits = _find_box(track, b"edts", b"elst")
    width = 8 if edits[:1] == b"\x01" else 4
    time_offsets = range(8 + width, len(edits), 2 * width + 4)
    return sum(edits[offset : offset + width] != b"\xff" * width for offset in time_offsets)


def iter_tracks(reader: RangeReader) -> Iterator[Track]:
    """Yield the tracks of an MP4 file without reading their sample tables, and nothing for other containers."""
    if reader.read_range(4, 4) not in _FIRST_BOX_TYPES:
        return
    top_level = _iter_box_ranges(reader.read_range, 0, reader.size)
    movie = next((box for box in top_level if box.type == b"moov"), None)
    children = list(_iter_box_ranges(reader.read_range, movie.start, movie.end)) if movie else []
    is_fragmented = any(box.type == b"mvex" for box in children)
    header = next((reader.read_range(box.start, 24) for box in children if box.type == b"mvhd"), b"")
    timescale = int.from_bytes(header[20:24] if header[:1] == b"\x01" else header[12:16])
    for box in children:
        if box.type == b"trak":
            # The handler precedes the sample tables.
            start = memoryview(reader.read_range(box.start, min(box.end - box.start, 1 << 16)))
            yield Track(reader, box, bytes(_find_box(start, b"mdia", b"hdlr")[8:12]), is_fragmented, timescale)


def _has_restarting_fragments(data: bytes) -> bool:
    """Return whether the decoding time of a track's fragments decreases. FFmpeg would drop some of their samples."""
    start_times: dict[bytes, int] = {}
    for fragment in _iter_boxes(memoryview(data), b"moof", b"traf"):
        track_id = bytes(_find_box(fragment, b"tfhd")[4:8])
        start_time = int.from_bytes(_find_box(fragment, b"tfdt")[4:])
        if start_time < start_times.get(track_id, 0):
            return True
        start_times[track_id] = start_time
    return False


def find_oversized_table(data: bytes) -> str | None:
    """Return the name of a table whose stated entry count does not fit into its box, or None."""
    view = memoryview(data)
    parents = (
        *_iter_boxes(view, b"moov", b"trak", b"mdia", b"minf", b"stbl"),
        *_iter_boxes(view, b"moov", b"trak", b"edts"),
    )
    for parent in parents:
        for box_type, entry_size in _TABLE_ENTRY_SIZES.items():
            if (table := _find_box(parent, box_type)) and 8 + entry_size * int.from_bytes(table[4:8]) > len(table):
                return box_type.decode()
        descriptions = _find_box(parent, b"stsd")[8:]
        if int.from_bytes(descriptions[:4]) > len(descriptions):
            return "stsd"
    return None


def _iter_box_ranges(read: Callable[[int, int], bytes | memoryview], offset: int, end: int) -> Iterator[_Box]:
    """Yield the consecutive boxes from `offset` to `end`. `read` takes an offset and a size."""
    while offset + 8 <= end:
        header = read(offset, 16)
        size, header_size = int.from_bytes(header[:4]), 8
        if size == 1:
            size, header_size = int.from_bytes(header[8:]), 16
        if size < header_size:
            return
        yield _Box(bytes(header[4:8]), offset + 4, offset + header_size, min(offset + size, end))
        offset += size


def _iter_boxes(parent: memoryview, box_type: bytes, *child_types: bytes) -> Iterator[memoryview]:
    """Yield the payload of each box at a path of box types."""
    for box in _iter_box_ranges(lambda offset, size: parent[offset : offset + size], 0, len(parent)):
        if box.type == box_type:
            payload = parent[box.start : box.end]
            yield from _iter_boxes(payload, *child_types) if child_types else (payload,)


def _find_box(parent: memoryview, *path: bytes) -> memoryview:
    return next(_iter_boxes(parent, *path), memoryview(b""))
