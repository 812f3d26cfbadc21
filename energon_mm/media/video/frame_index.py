"""Indexing of a video stream: the packet and the timestamp of each frame."""

from array import array
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from energon_mm.core.limits import MAX_VIDEO_FRAMES, require_within
from energon_mm.media.containers.demuxing import (
    LIMIT_CHECK_INTERVAL,
    check_structure_afterwards,
    estimate_length_multiple,
    iter_packets,
)
from energon_mm.media.containers.structure import StructureError
from energon_mm.media.decoding import make_media_error
from energon_mm.media.video.bitstream import build_packet_classifier
from energon_mm.media.video.bitstream.flags import HIDDEN, IRREGULAR, SYNC
from energon_mm.media.video.excerpt import VideoExcerpt
from energon_mm.media.video.frame_decoder import FrameIndex, PacketSource, iter_all_frames, require_complete_last_packet

# These store no presentation timestamps, and FFmpeg's estimates are incorrect where frames are reordered.
_FORMATS_WITHOUT_PTS = ("avi", "mpeg", "asf")
_NO_TIMESTAMP = -(1 << 63)
# FFmpeg's own threshold for a discontinuity in MPEG-TS.
_MAX_TS_GAP_SECONDS = 10
MAX_REORDER_DEPTH = 16


class PacketTable(NamedTuple):
    """One entry for each packet, in decoding order."""

    #: The PTS, or the DTS if the container stores no PTS.
    timestamps: np.ndarray
    flags: np.ndarray
    #: An edit list keeps packets that later frames refer to, and marks them as not for display.
    is_discarded: np.ndarray
    #: The numbers of the packets that the container flags as keyframes.
    keyframe_packets: np.ndarray


def build_frame_index(data: bytes, container: InputContainer, stream: av.VideoStream) -> tuple[FrameIndex, np.ndarray]:
    """Return the index, and each frame's timestamp in seconds from the first frame."""
    has_pts = container.format.name not in _FORMATS_WITHOUT_PTS
    with check_structure_afterwards(data, container, "video"):
        table = _read_packet_table(container, stream, has_pts)
    if not len(table.flags):
        raise make_media_error("the video has no frames")
    if has_pts:
        _require_continuous_timestamps(table, float(stream.time_base or 0) * (container.format.name == "mpegts"))
    index = _derive_index(table, stream, has_pts) or _measure_index(data, stream, table)
    if container.format.name == "mpegts" and (index.packet_flags is not None or stream.codec_context.name == "hevc"):
        require_complete_last_packet(data, stream, table.flags)
    timestamps = np.sort(table.timestamps[index.frame_packets])
    if timestamps[0] == _NO_TIMESTAMP or timestamps[0] == timestamps[-1] or not (has_pts or np.diff(timestamps).all()):
        frame_rate = stream.codec_context.framerate or stream.guessed_rate or 1
        return index, np.arange(len(timestamps)) / float(frame_rate)
    return index, (timestamps - timestamps[0]) * float(stream.time_base or 0)


def index_excerpt(excerpt: VideoExcerpt, stream: av.VideoStream, table: PacketTable) -> FrameIndex:
    """Return the index of `excerpt`, whose packets `table` describes."""
    _require_continuous_timestamps(table, 0)
    return _derive_index(table, stream, has_pts=True) or _measure_index(excerpt, stream, table)


def require_frame_count(frame_count: float) -> None:
    """Raise `BadSample` if `frame_count` exceeds `MAX_VIDEO_FRAMES`."""
    require_within(frame_count, MAX_VIDEO_FRAMES, "frames", "split the video")


def _read_packet_table(container: InputContainer, stream: av.VideoStream, has_pts: bool) -> PacketTable:
    classify_packet = build_packet_classifier(stream.codec_context)
    timestamps, flags, discarded_packets, keyframe_packets = array("q"), bytearray(), array("q"), array("q")
    for packet_number, packet in enumerate(iter_packets(container, stream)):
        timestamp = packet.pts if has_pts else packet.dts
        timestamps.append(_NO_TIMESTAMP if timestamp is None else timestamp)
        flags.append(classify_packet(packet))
        if packet.is_discard:
            discarded_packets.append(packet_number)
        if packet.is_keyframe:
            keyframe_packets.append(packet_number)
            if packet_number and packet.has_sidedata("new_extradata"):
                flags[-1] |= IRREGULAR
        if packet_number and not packet_number % LIMIT_CHECK_INTERVAL:
            require_frame_count(packet_number * estimate_length_multiple(container, stream, packet))
    require_frame_count(len(flags))
    is_discarded = np.zeros(len(flags), bool)
    is_discarded[np.asarray(discarded_packets)] = True
    return PacketTable(
        np.asarray(timestamps), np.frombuffer(flags, np.uint8), is_discarded, np.asarray(keyframe_packets)
    )


def _require_continuous_timestamps(table: PacketTable, ts_time_base: float) -> None:
    """Raise `BadSample` if the timestamps restart or jump. `ts_time_base` is 0 except for MPEG-TS, which can jump."""
    packet_numbers = np.flatnonzero((table.timestamps != _NO_TIMESTAMP) & ~table.is_discarded)
    timestamps = table.timestamps[packet_numbers]
    # Reordering displays no keyframe before an earlier packet, and no frame before one that is `lag` packets earlier.
    is_keyframe = np.isin(packet_numbers, table.keyframe_packets)
    if is_keyframe.all():  # An MP4 without a table of keyframes marks every packet.
        is_keyframe = table.flags[packet_numbers] & SYNC > 0
    is_restart = is_keyframe & (timestamps < np.maximum.accumulate(timestamps))
    lag = 4 * MAX_REORDER_DEPTH
    is_restart[lag:] |= timestamps[lag:] < timestamps[:-lag]
    if is_restart.any():
        detail = f"the timestamps restart at packet {packet_numbers[is_restart.argmax()]:,}"
        raise StructureError("concatenated", detail).to_bad_sample("video")
    gap_seconds = np.diff(np.sort(timestamps)) * ts_time_base
    if ts_time_base and len(gap_seconds) and gap_seconds.max() > max(_MAX_TS_GAP_SECONDS, 10 * np.median(gap_seconds)):
        raise StructureError("concatenated", f"the timestamps jump by {gap_seconds.max():,.0f} s").to_bad_sample(
            "video"
        )


def _derive_index(table: PacketTable, stream: av.VideoStream, has_pts: bool) -> FrameIndex | None:
    """Return the index if the packets determine the frames of sequential decoding and their order, or else None."""
    timestamps, flags = table.timestamps, table.flags
    shown_packets = np.flatnonzero(~table.is_discarded & (flags & HIDDEN == 0))
    if not len(shown_packets) or not flags[0] & SYNC or (flags & IRREGULAR).any():
        return None
    if timestamps.min() < timestamps[0] or timestamps[0] == _NO_TIMESTAMP:  # Leading pictures may be dropped.
        return None
    if table.is_discarded[shown_packets[0] : shown_packets[-1]].any():
        inner_keyframes = table.keyframe_packets[
            (table.keyframe_packets > shown_packets[0]) & (table.keyframe_packets < shown_packets[-1])
        ]
        if table.is_discarded[inner_keyframes].any():  # A second edit starts here.
            return None
    frame_packets = shown_packets[np.argsort(timestamps[shown_packets], kind="stable")]
    is_reordered = bool((np.diff(frame_packets) < 0).any())
    reorder_depth = stream.codec_context.reorder_depth
    # Timestamps that never reorder a stream with B-frames are decoding times. Equal ones leave the order undefined.
    if reorder_depth and not (has_pts and is_reordered and np.diff(timestamps[frame_packets]).all()):
        return None
    if is_reordered and not reorder_depth:
        return None
    return FrameIndex(stream.index, frame_packets.astype(np.int32), flags, reorder_depth)


def _measure_index(source: PacketSource, stream: av.VideoStream, table: PacketTable) -> FrameIndex:
    """Return the index by decoding the whole stream."""
    frame_packets = array("i")
    for frame in iter_all_frames(source, stream.index):
        # A decoder may return its last frame without a timestamp.
        frame_packets.append(frame.pts if frame.pts is not None else max(frame_packets, default=0))
    if not frame_packets:
        raise make_media_error("no frame of the video can be decoded")
    if not (table.flags & IRREGULAR).any():  # Then only the packets at the start may output no frame.
        is_missing = ~table.is_discarded & (table.flags & HIDDEN == 0)
        is_missing[: frame_packets[0] + MAX_REORDER_DEPTH + 1] = is_missing[np.asarray(frame_packets)] = False
        if is_missing.any():
            raise make_media_error(f"damaged video: packet {is_missing.argmax():,} decodes to no frame")
    return FrameIndex(stream.index, np.asarray(frame_packets))
