"""Decoding of selected frames of a video stream, with the same result as sequential decoding."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

from energon_mm.core.limits import MAX_PIXELS
from energon_mm.media.containers.demuxing import iter_packets, open_container
from energon_mm.media.decoding import make_media_error
from energon_mm.media.video.bitstream.flags import CONFIGURES, DISPOSABLE, LAYER_SHIFT, SYNC
from energon_mm.media.video.excerpt import VideoExcerpt

#: A whole file, or the packets of a clip.
type PacketSource = bytes | VideoExcerpt


@dataclass(frozen=True, slots=True)
class FrameIndex:
    """Frames are numbered in display order and packets in decoding order, both from 0."""

    stream_index: int
    #: For each frame, the number of its packet.
    frame_packets: np.ndarray
    #: For each packet, its `bitstream.flags`. None if no packet may be skipped.
    packet_flags: np.ndarray | None = None
    #: The number of frames that the decoder must buffer to output them in display order.
    reorder_depth: int = 0

    @property
    def byte_count(self) -> int:
        return self.frame_packets.nbytes + (0 if self.packet_flags is None else self.packet_flags.nbytes)


def iter_selected_frames(source: PacketSource, index: FrameIndex, frame_numbers: np.ndarray) -> Iterator[av.VideoFrame]:
    """Yield exactly the frames with the increasing `frame_numbers`, or raise `BadSample`."""
    if not len(frame_numbers):
        return
    if index.packet_flags is None:
        expected_numbers = set(frame_numbers.tolist())
        for frame_number, frame in enumerate(iter_all_frames(source, index.stream_index)):
            if frame_number in expected_numbers:
                yield frame
            if frame_number == frame_numbers[-1]:
                return
        raise make_media_error(f"frame {frame_numbers[-1]:,} of the video cannot be decoded")
    # Each frame is identified by its packet, so a frame that the decoder drops is never replaced by the next.
    expected_packets = index.frame_packets[frame_numbers].tolist()
    yielded_count = 0
    for frame in _decode_required_packets(source, index, *_select_packets(index, index.packet_flags, frame_numbers)):
        if yielded_count < len(expected_packets) and frame.pts == expected_packets[yielded_count]:
            yielded_count += 1
            yield frame
    if yielded_count < len(expected_packets):
        raise make_media_error(
            f"frame {frame_numbers[yielded_count]:,} of the video cannot be decoded in its display order"
        )


def iter_all_frames(source: PacketSource, stream_index: int) -> Iterator[av.VideoFrame]:
    """Yield every frame by sequential decoding. Each frame's `pts` is the number of its packet."""
    with _open_source(source, stream_index, probe=True) as (codec, packets):
        has_keyframe = is_start_checked = isinstance(source, VideoExcerpt)
        for packet_number, packet in enumerate(packets):
            has_keyframe = has_keyframe or packet.is_keyframe or _is_indexed_keyframe(packet)
            # An edit list can hide the keyframe that the first frames refer to.
            is_start_checked = is_start_checked or (packet.is_keyframe and packet.is_discard)
            packet.pts = packet_number
            try:
                frames = codec.decode(packet)
            except av.InvalidDataError, av.PermissionError:
                if has_keyframe:
                    raise
                # A stream that was extracted from a longer one starts with packets that lack their references.
                codec.flush_buffers()
                continue
            if frames and not is_start_checked:
                is_start_checked = True
                _require_decodable_start(codec, frames[0])
            yield from _require_undamaged(frames)
        yield from _require_undamaged(codec.decode(None))


def require_complete_last_packet(data: bytes, stream: av.VideoStream, packet_flags: np.ndarray) -> None:
    """Raise `BadSample` if the last packet is truncated. MPEG-TS states no size for it, so it must be decoded."""
    first_packet, last_packet = np.flatnonzero(packet_flags & SYNC).max(initial=0), len(packet_flags) - 1

    def decode_last_packet(suffix: bytes) -> list[bytes]:
        with open_container(data, "video") as container:
            codec = _configure_decoder(container.streams[stream.index].codec_context)
            frame_pixels = []
            for packet_number, packet in enumerate(iter_packets(container, container.streams[stream.index])):
                if packet_number < first_packet and not packet_flags[packet_number] & CONFIGURES:
                    continue
                packet = av.Packet(bytes(packet) + suffix) if packet_number == last_packet else packet
                packet.pts = packet_number
                frames = codec.decode(packet) + (codec.decode(None) if packet_number == last_packet else [])
                last_frames = _require_undamaged(frame for frame in frames if frame.pts == last_packet)
                frame_pixels += [frame.to_ndarray(format="rgb24").tobytes() for frame in last_frames]
            return frame_pixels

    frame_pixels = decode_last_packet(b"")
    # The HEVC decoder reads past the end of a slice without an error. It ignores what follows a complete slice.
    if stream.codec_context.name == "hevc" and frame_pixels != decode_last_packet(b"\xa5" * 64):
        raise make_media_error("truncated video: the last frame is incomplete")


def _is_indexed_keyframe(packet: av.Packet) -> bool:
    """Return whether the container's index lists `packet` or an earlier packet as a keyframe.

    FFmpeg clears the flag of a keyframe that it cannot parse, but leaves it in the index.
    """
    timestamp = packet.pts if packet.dts is None else packet.dts
    return (
        timestamp is not None
        and packet.stream is not None
        and packet.stream.index_entries.search_timestamp(timestamp) >= 0
    )


def _require_decodable_start(codec: VideoCodecContext, frame: av.VideoFrame) -> None:
    # These two decoders withhold frames that lack their references. Older ones predict from a gray frame instead.
    is_predicted = not frame.key_frame and frame.pict_type in (PictureType.P, PictureType.S)
    if is_predicted and codec.codec.canonical_name not in ("h264", "av1"):
        raise make_media_error("the video does not start with a keyframe, so its first frames lack their references")


def _require_undamaged(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    for frame in frames:
        if frame.is_corrupt:  # The decoder has concealed the damage with pixels from other frames.
            raise make_media_error(f"damaged or truncated video: packet {frame.pts} decodes with errors")
        yield frame


@contextmanager
def _open_source(
    source: PacketSource, stream_index: int, *, probe: bool
) -> Iterator[tuple[VideoCodecContext, Iterator[av.Packet]]]:
    if isinstance(source, VideoExcerpt):
        codec = _configure_decoder(source.create_decoder())
        yield codec, source.iter_packets(codec)
        return
    with open_container(source, "video", probe=probe) as container:
        stream = container.streams[stream_index]
        yield _configure_decoder(stream.codec_context), iter_packets(container, stream)


def _configure_decoder(codec: av.CodecContext | None) -> VideoCodecContext:
    assert isinstance(codec, VideoCodecContext)
    codec.thread_count = 1
    codec.options = {"max_pixels": str(MAX_PIXELS)}  # The size can change after the first frame.
    return codec


def _select_packets(index: FrameIndex, flags: np.ndarray, frame_numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two packet masks: the runs from a SYNC packet to a required one, and the packets to decode in them."""
    is_required = flags & CONFIGURES > 0
    # The first packet names the encoder's version, by which decoders select workarounds.
    is_required[0] = is_required[index.frame_packets[frame_numbers]] = True
    packet_frames = np.full(len(flags), -1)
    packet_frames[index.frame_packets] = np.arange(len(index.frame_packets))
    sync_packets = np.flatnonzero(flags & SYNC)
    required_packets = np.flatnonzero(is_required)
    sync_indices = np.searchsorted(sync_packets, required_packets, side="right") - 1
    # A leading picture is displayed before its SYNC packet, and may refer to the previous group of pictures. That
    # is assumed too where a SYNC packet has no frame to compare with.
    sync_frames = packet_frames[sync_packets[sync_indices]]
    is_leading = (packet_frames[required_packets] < sync_frames) | (sync_frames < 0)
    run_starts = sync_packets[np.maximum(0, sync_indices - is_leading)]
    is_in_run = np.zeros(len(flags), bool)
    for start, end in zip(run_starts.tolist(), required_packets.tolist(), strict=True):
        is_in_run[start : end + 1] = True
    is_unreferenced = (flags & DISPOSABLE > 0) & (flags >> LAYER_SHIFT == flags.max() >> LAYER_SHIFT)
    return is_in_run, is_required | (is_in_run & ~is_unreferenced)


def _decode_required_packets(
    source: PacketSource, index: FrameIndex, is_in_run: np.ndarray, is_decoded: np.ndarray
) -> Iterator[av.VideoFrame]:
    run_ends = set(np.flatnonzero(is_in_run & ~np.append(is_in_run[1:], False)).tolist())
    decoded_mask = is_decoded[: max(run_ends) + 1].tolist()
    with _open_source(source, index.stream_index, probe=False) as (codec, packets):
        codec.reorder_depth = index.reorder_depth
        for packet_number, (is_selected, packet) in enumerate(zip(decoded_mask, packets, strict=False)):
            if not is_selected:
                continue
            packet.pts = packet_number
            yield from _require_undamaged(codec.decode(packet))
            if packet_number in run_ends:
                yield from _require_undamaged(codec.decode(None))
                codec.flush_buffers()
