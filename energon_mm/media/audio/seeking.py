"""Decoding from any sample of a stream whose packets have equally many samples: MP3, and tracks of MP4 and Matroska."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

import av
import numpy as np
from av.container import InputContainer

from energon_mm.media.audio.blocks import slice_blocks
from energon_mm.media.audio.ffmpeg import (
    DURATION_TOLERANCE_SECONDS,
    FIXED_FRAME_CODECS,
    decode_packets,
    iter_mono_blocks,
    select_audio_stream,
)
from energon_mm.media.containers.demuxing import SELF_CONTAINED_OPTIONS, copy_to_packet, iter_packets
from energon_mm.media.containers.mp3_index import Mp3Index, build_mp3_index, is_mp3
from energon_mm.media.containers.mp4 import iter_tracks
from energon_mm.media.containers.seeking import open_seekable_container
from energon_mm.media.decoding import make_media_error
from energon_mm.media.range_reader import RangeReader

# The packets at each end that are decoded to measure the encoder's delay and padding.
_EDGE_PACKET_COUNT = 16
# The packets that are decoded before a clip, to restore the overlap and the predictors.
_PREROLL_PACKET_COUNT = 32


@dataclass(frozen=True, slots=True)
class PacketGrid:
    """Packet `number` decodes to `packet_length` samples, from sample `number * packet_length - delay` on."""

    sample_rate: int
    packet_length: int
    delay: int
    #: The timestamp of packet `_EDGE_PACKET_COUNT`. None if the container's index lists each packet.
    reference_pts: int | None = None
    mp3_index: Mp3Index | None = None
    sample_count: int = 0


class _IrregularTimestampError(Exception):
    """A packet's timestamp is not on the grid."""


def measure_packet_grid(reader: RangeReader) -> PacketGrid | None:
    """Return the grid and the exact length, from both ends of the stream. Return None if it has no such grid."""
    if is_mp3(reader):
        return _measure_mp3(reader)
    with open_seekable_container(reader, "audio") as container:
        if container is None or not container.streams.audio or not container.duration:
            return None
        stream = select_audio_stream(container)
        if (grid := _fit_grid(stream, _read_first_packets(container, stream))) is None:
            return None
        if any(not track.is_fragmented for track in iter_tracks(reader)):
            grid, packet_count = replace(grid, reference_pts=None), len(stream.index_entries)
            # An edit list can hide the last packets.
            while packet_count and stream.index_entries[packet_count - 1].is_discard:
                packet_count -= 1
        else:
            packet_count = container.duration * grid.sample_rate // (av.time_base * grid.packet_length)
        number = max(_EDGE_PACKET_COUNT, packet_count - _EDGE_PACKET_COUNT)
        try:
            frames = _decode_from(
                stream, _seek_packet(container, stream, grid, max(_EDGE_PACKET_COUNT, number - 4)), number
            )
            tail_length = sum(frame.samples for frame in frames)
        except _IrregularTimestampError, av.FFmpegError:
            return None
    return replace(grid, sample_count=number * grid.packet_length - grid.delay + tail_length) if tail_length else None


def iter_grid_blocks(reader: RangeReader, grid: PacketGrid, start: int, sample_count: int) -> Iterator[np.ndarray]:
    """Yield `sample_count` samples from sample `start` on, as float32 mono blocks."""
    number = (start + grid.delay) // grid.packet_length
    with _open_mp3(reader) if grid.mp3_index else open_seekable_container(reader, "audio") as container:
        assert container is not None
        stream, preroll_number = select_audio_stream(container), number - _PREROLL_PACKET_COUNT
        if grid.mp3_index:
            first_number = grid.mp3_index.find_reservoir_start(reader, max(0, preroll_number))
            packets = enumerate(map(copy_to_packet, grid.mp3_index.iter_frames(reader, first_number)), first_number)
            frames = _decode_from(stream, packets, number)
        elif preroll_number >= _EDGE_PACKET_COUNT:
            frames = _decode_from(stream, _seek_packet(container, stream, grid, preroll_number), number)
        else:
            yield from slice_blocks(
                iter_mono_blocks(decode_packets(stream, iter_packets(container, stream))), start, sample_count
            )
            return
        skipped_count = (start + grid.delay) % grid.packet_length
        frames = _take_samples(frames, skipped_count + sample_count, grid.sample_rate)
        try:
            yield from slice_blocks(iter_mono_blocks(frames), skipped_count, sample_count)
        except _IrregularTimestampError:
            raise make_media_error("damaged audio: packets are missing in the time range") from None


def _take_samples(frames: Iterable[av.AudioFrame], sample_count: int, sample_rate: int) -> Iterator[av.AudioFrame]:
    """Yield frames until they hold `sample_count` samples."""
    for frame in frames:
        if frame.sample_rate != sample_rate:
            raise make_media_error(f"the sample rate changes from {sample_rate:,} to {frame.sample_rate:,} Hz")
        yield frame
        if (sample_count := sample_count - frame.samples) <= 0:
            return


def _open_mp3(reader: RangeReader) -> InputContainer:
    reader.seek(0)
    return av.open(reader, "r", "mp3", container_options=SELF_CONTAINED_OPTIONS)


def _measure_mp3(reader: RangeReader) -> PacketGrid | None:
    with _open_mp3(reader) as container:
        stream = select_audio_stream(container)
        # FFmpeg's first packet follows the tags and the Xing frame.
        packets = _read_first_packets(container, stream)
        if (grid := _fit_grid(stream, packets)) is None:
            return None
        if (index := build_mp3_index(reader, packets[0].pos or 0)) is None:
            return None
        sample_count = index.frame_count * grid.packet_length - grid.delay
        if grid.delay and index.has_stated_length:  # The stated duration excludes the encoder's padding.
            sample_count = min(sample_count, round((stream.duration or 0) * (stream.time_base or 0) * grid.sample_rate))
        return replace(grid, mp3_index=index, sample_count=sample_count)


def _read_first_packets(container: InputContainer, stream: av.AudioStream) -> list[av.Packet]:
    return list(islice(iter_packets(container, stream), _EDGE_PACKET_COUNT + 1))


def _fit_grid(stream: av.AudioStream, packets: list[av.Packet]) -> PacketGrid | None:
    """Return the grid of the stream that starts with `packets`, without its length."""
    codec = stream.codec_context
    if codec.codec.canonical_name not in FIXED_FRAME_CODECS or len(packets) <= _EDGE_PACKET_COUNT:
        return None
    try:
        lengths = [sum(frame.samples for frame in codec.decode(packet)) for packet in packets]
    except av.InvalidDataError:
        return None
    if len(set(lengths[-4:])) > 1 or not lengths[-1]:
        return None
    return PacketGrid(codec.sample_rate, lengths[-1], len(lengths) * lengths[-1] - sum(lengths), packets[-1].pts)


def _seek_packet(
    container: InputContainer, stream: av.AudioStream, grid: PacketGrid, number: int
) -> Iterator[tuple[int, av.Packet]]:
    """Yield the packets from `number` on, each with its number."""
    if grid.reference_pts is None:
        if number >= len(stream.index_entries):
            return
        entry = stream.index_entries[number]
        container.seek(entry.timestamp, stream=stream, any_frame=True)
        packets = iter_packets(container, stream)
        # The seek can end before the entry.
        first_packet = next((packet for packet in packets if packet.pos == entry.pos), None)
        yield from enumerate(chain([first_packet], packets), number) if first_packet is not None else ()
        return
    time_base, packet_seconds = float(stream.time_base or 0), grid.packet_length / grid.sample_rate
    origin_seconds = grid.reference_pts * time_base - _EDGE_PACKET_COUNT * packet_seconds
    # Matroska indexes only the video track, if there is one. Cover art has no index entries.
    videos = container.streams.video if "matroska" in container.format.name else ()
    indexed_stream = next((video for video in videos if len(video.index_entries)), stream)
    # Packets of two tracks with equal timestamps are not adjacent in the file.
    seek_seconds = max(0, origin_seconds + number * packet_seconds - 1)
    container.seek(int(seek_seconds / float(indexed_stream.time_base or 1)), stream=indexed_stream)
    has_started = False
    for packet in iter_packets(container, stream):
        error_seconds = (packet.pts or 0) * time_base - origin_seconds - number * packet_seconds
        if has_started := has_started or error_seconds > -packet_seconds / 2:
            if abs(error_seconds) > 2 * DURATION_TOLERANCE_SECONDS:
                raise _IrregularTimestampError
            yield number, packet
            number += 1


def _decode_from(
    stream: av.AudioStream, numbered_packets: Iterable[tuple[int, av.Packet]], first_number: int
) -> Iterator[av.AudioFrame]:
    """Yield the frames from packet `first_number` on. Earlier packets only restore the decoder's state."""

    def iter_required_packets() -> Iterator[av.Packet]:
        for number, packet in numbered_packets:
            if number >= first_number:
                yield packet
                continue
            with suppress(av.InvalidDataError):  # It can depend on a packet before it.
                stream.codec_context.decode(packet)

    return decode_packets(stream, iter_required_packets())
