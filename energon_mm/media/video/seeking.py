"""Indexing of a time range of a video stream, without reading the packets elsewhere."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from energon_mm.core.limits import MAX_FILE_BYTES, require_within
from energon_mm.core.media_options import MediaOptions
from energon_mm.media.containers.demuxing import iter_packets
from energon_mm.media.containers.matroska import check_clusters
from energon_mm.media.containers.structure import StructureError
from energon_mm.media.range_reader import RangeReader
from energon_mm.media.video.bitstream import build_packet_classifier
from energon_mm.media.video.bitstream.flags import SYNC
from energon_mm.media.video.excerpt import VideoExcerpt
from energon_mm.media.video.frame_decoder import FrameIndex
from energon_mm.media.video.frame_index import (
    MAX_REORDER_DEPTH,
    PacketTable,
    index_excerpt,
    require_frame_count,
)

# The largest timestamp that is passed to FFmpeg, which adds offsets to it.
_MAX_TIMESTAMP = 1 << 60


class IndexedRange(NamedTuple):
    excerpt: VideoExcerpt
    frame_index: FrameIndex
    #: Each frame's time in seconds from the file's first frame. The last is after the range, or ends the file.
    times: np.ndarray


class _CopiedPacket(NamedTuple):
    data: bytes
    pts: int
    flags: int
    is_discarded: bool
    file_offset: int


class _UnseekableStreamError(Exception):
    """Only a pass over the whole stream determines its frames."""


def index_time_range(
    reader: RangeReader, container: InputContainer, stream: av.VideoStream, options: MediaOptions
) -> IndexedRange | None:
    """Return the frames from the last SYNC packet before the range to its end, or None if the stream cannot seek."""
    if not (time_base := float(stream.time_base or 0)):
        return None
    start_seconds, end_seconds = options.start_seconds or 0, options.end_seconds or math.inf
    if file_seconds := (container.duration or 0) / av.time_base:  # A quick refusal, at half of the mean bit rate.
        _require_clip_bytes(reader.size * (min(end_seconds, file_seconds) - start_seconds) / file_seconds / 2)
    try:
        first_packet, origin = _read_stream_start(container, stream)
        start = origin + round(min(start_seconds / time_base, _MAX_TIMESTAMP))
        seek_timestamp, step = start, math.ceil(1 / time_base)
        while True:
            container.seek(max(seek_timestamp, first_packet.pts), stream=stream)
            if packets := _copy_range(container, stream, start, origin + end_seconds / time_base):
                break
            if seek_timestamp <= first_packet.pts:
                return None
            # The container's keyframe is not a SYNC packet.
            seek_timestamp, step = seek_timestamp - step, 4 * step
    except _UnseekableStreamError, av.PermissionError:  # FFmpeg reports a failed seek as EPERM.
        return None
    if "matroska" in container.format.name:
        _require_intact_clusters(reader, stream, packets)
    preamble = b"" if packets[0].pts == first_packet.pts else first_packet.data
    excerpt = VideoExcerpt.from_packets(stream.codec_context, preamble, [packet.data for packet in packets])
    flags = np.array([packet.flags for packet in packets], np.uint8)
    timestamps = np.array([packet.pts for packet in packets])
    table = PacketTable(timestamps, flags, np.zeros(len(packets), bool), np.flatnonzero(flags & SYNC))
    index = index_excerpt(excerpt, stream, table)
    timestamps = np.sort(timestamps[index.frame_packets])
    # An edit list hides the frames before `origin`, whose times are negative, and can hide the last frames too.
    edit_end = min((packet.pts for packet in packets if packet.is_discarded and packet.pts > origin), default=math.inf)
    timestamps = timestamps[timestamps < edit_end]
    return IndexedRange(excerpt, index, (timestamps - origin) * time_base) if len(timestamps) else None


def _iter_copied_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[_CopiedPacket]:
    classify_packet = build_packet_classifier(stream.codec_context)
    for packet in iter_packets(container, stream):
        if packet.pts is None or packet.has_sidedata("new_extradata"):
            raise _UnseekableStreamError
        yield _CopiedPacket(bytes(packet), packet.pts, classify_packet(packet), packet.is_discard, packet.pos or 0)


def _read_stream_start(container: InputContainer, stream: av.VideoStream) -> tuple[_CopiedPacket, int]:
    """Return the first packet, and the timestamp of the first displayed frame."""
    packets = _iter_copied_packets(container, stream)
    if (first_packet := next(packets, None)) is None or not first_packet.flags & SYNC:
        raise _UnseekableStreamError
    timestamps = [] if first_packet.is_discarded else [first_packet.pts]
    for packet in packets:
        if not packet.is_discarded:
            timestamps.append(packet.pts)
        if len(timestamps) > stream.codec_context.reorder_depth + 2:
            break
    # The decoder may drop leading pictures, and equal timestamps are placeholders.
    if not timestamps or min(timestamps) < first_packet.pts or len(set(timestamps)) == 1 < len(timestamps):
        raise _UnseekableStreamError
    return first_packet, min(timestamps)


def _copy_range(container: InputContainer, stream: av.VideoStream, start: int, end: float) -> list[_CopiedPacket]:
    """Return the packets from the last SYNC packet up to `start` until `end`, or none if reading starts after it."""
    packets: list[_CopiedPacket] = []
    byte_count = 0
    # After this many packets beyond `end`, no frame before it can follow.
    remaining_count = MAX_REORDER_DEPTH + 1 if stream.codec_context.reorder_depth else 2
    for packet in _iter_copied_packets(container, stream):
        if packet.flags & SYNC and packet.pts <= start and not (packets and packet.is_discarded):
            packets, byte_count = [], 0
        elif not packets:
            if packet.pts > start:
                break
            continue
        elif packet.pts < packets[0].pts:  # A leading picture, to which no later frame refers.
            continue
        packets.append(packet)
        _require_clip_bytes(byte_count := byte_count + len(packet.data))
        require_frame_count(len(packets))
        if not (remaining_count := remaining_count - (packet.pts >= end)):
            break
    return packets


def _require_clip_bytes(byte_count: float) -> None:
    require_within(byte_count, MAX_FILE_BYTES, "bytes in the clip", "shorten the time range")


def _require_intact_clusters(reader: RangeReader, stream: av.VideoStream, packets: list[_CopiedPacket]) -> None:
    """FFmpeg skips from a damaged element to the next cluster without an error."""
    if (entry_index := stream.index_entries.search_timestamp(packets[0].pts)) < 0:
        return
    try:
        check_clusters(reader, stream.index_entries[entry_index].pos, packets[-1].file_offset)
    except StructureError as error:
        raise error.to_bad_sample("video") from None
