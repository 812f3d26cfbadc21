"""Measuring and decoding with FFmpeg, for formats whose header does not reliably state the length."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from energon_mm.media.audio.blocks import mix_to_mono, require_duration
from energon_mm.media.containers.demuxing import (
    LIMIT_CHECK_INTERVAL,
    check_structure_afterwards,
    estimate_length_multiple,
    get_format_label,
    iter_packets,
    open_container,
    require_decoder,
)
from energon_mm.media.containers.integrity import require_intact
from energon_mm.media.containers.mp4 import read_track_lengths
from energon_mm.media.containers.mpeg_audio import find_audio_frames_end
from energon_mm.media.containers.structure import StructureError
from energon_mm.media.decoding import make_media_error

# A mono or stereo clip of up to this length is cached after measuring, so that it is not decoded twice.
_MAX_CACHED_SAMPLES = 1 << 18
_MIN_BLOCK_SAMPLES = 1 << 16
# The allowance for a duration that still includes the encoder's delay and padding.
_UNTRIMMED_SECONDS = 1
# In these codecs, packets of equal duration decode to equally many samples.
FIXED_FRAME_CODECS = ("mp1", "mp2", "mp3", "aac", "ac3", "eac3", "opus", "alac", "flac")
# Codecs with reliable checksums. Some MP3 encoders write incorrect ones.
_CHECKSUM_CODECS = ("flac", "ac3", "eac3")
# Packets at each end of a stream, where the decoder trims the encoder's delay and padding.
_EDGE_PACKET_COUNT = 32
# Matroska rounds durations to a millisecond.
DURATION_TOLERANCE_SECONDS = 1.1e-3


class AudioSource(NamedTuple):
    """The byte range of a file that FFmpeg reads, and the demuxer's name if it is known."""

    byte_range: slice = slice(None)
    format_name: str | None = None


class AudioMeasurement(NamedTuple):
    sample_count: int
    sample_rate: int
    source: AudioSource
    #: The decoded clip, if it has at most `_MAX_CACHED_SAMPLES` samples.
    waveform: np.ndarray | None = None


class _PacketSummary(NamedTuple):
    first_packets: list[av.Packet]
    last_packets: list[av.Packet]
    #: The number of packets between `first_packets` and `last_packets`.
    inner_packet_count: int
    #: The duration of each inner packet in seconds, or None if they differ or are trimmed.
    inner_packet_seconds: float | None
    total_seconds: float


def measure_audio(data: bytes, source: AudioSource, max_seconds: int) -> AudioMeasurement:
    """Measure how many samples `iter_ffmpeg_blocks` will yield, decoding as few packets as possible."""
    for track in read_track_lengths(data, b"soun")[:1]:
        if track.seconds > max_seconds + _UNTRIMMED_SECONDS:
            require_duration(track.seconds, max_seconds)
    source = _exclude_trailing_tags(data, source, max_seconds)
    with _open_audio_stream(data, source) as (container, stream):
        with check_structure_afterwards(data, container, "audio"):
            summary = _summarize_packets(container, stream, max_seconds)
        is_long = summary.total_seconds * stream.codec_context.sample_rate > _MAX_CACHED_SAMPLES
        if is_long and (measurement := _extrapolate_length(stream, summary, source)):
            require_duration(measurement.sample_count / measurement.sample_rate, max_seconds)
            return measurement
    sample_count, sample_rate, value_count, cached_frames = 0, 0, 0, []
    with _open_audio_stream(data, source) as (container, stream):
        for frame in decode_packets(stream, iter_packets(container, stream)):
            sample_count, sample_rate = sample_count + frame.samples, frame.sample_rate
            require_duration(sample_count / sample_rate, max_seconds)
            value_count += frame.samples * max(2, frame.layout.nb_channels)
            if value_count <= 2 * _MAX_CACHED_SAMPLES:
                cached_frames.append(frame)
    if not 0 < value_count <= 2 * _MAX_CACHED_SAMPLES:
        return AudioMeasurement(sample_count, sample_rate, source)
    return AudioMeasurement(sample_count, sample_rate, source, np.concatenate(list(iter_mono_blocks(cached_frames))))


def iter_ffmpeg_blocks(data: bytes, source: AudioSource) -> Iterator[np.ndarray]:
    """Yield the first audio track as float32 mono blocks."""
    with _open_audio_stream(data, source) as (container, stream):
        yield from iter_mono_blocks(decode_packets(stream, iter_packets(container, stream)))


@contextmanager
def _open_audio_stream(data: bytes, source: AudioSource) -> Iterator[tuple[InputContainer, av.AudioStream]]:
    with open_container(data, "audio", byte_range=source.byte_range, format_name=source.format_name) as container:
        if not container.streams.audio:
            require_intact(data, "audio")
            raise make_media_error(f"this {get_format_label(container)} file has no audio track")
        yield container, select_audio_stream(container)


def select_audio_stream(container: InputContainer) -> av.AudioStream:
    """Return the first audio track, with its decoder configured."""
    stream = container.streams.audio[0]
    require_decoder(stream)
    stream.codec_context.thread_count = 1
    if stream.codec_context.codec.canonical_name in _CHECKSUM_CODECS:
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    return stream


def _exclude_trailing_tags(data: bytes, source: AudioSource, max_seconds: int) -> AudioSource:
    """Return `source` without the bytes after the last MP3 or ADTS frame, which FFmpeg would try to decode."""
    if (format_name := source.format_name) is None:
        with open_container(data, "audio") as container:
            format_name = container.format.name
    if format_name not in ("mp3", "aac"):
        return source
    try:
        end_offset, seconds = find_audio_frames_end(
            data, source.byte_range, format_name == "aac", max_seconds + _UNTRIMMED_SECONDS
        )
    except StructureError as error:
        raise error.to_bad_sample("audio") from None
    if seconds > max_seconds + _UNTRIMMED_SECONDS:
        require_duration(seconds, max_seconds)
    return AudioSource(slice(source.byte_range.start, end_offset), format_name)


def _summarize_packets(container: InputContainer, stream: av.AudioStream, max_seconds: int) -> _PacketSummary:
    time_base = float(stream.time_base or 0)
    packets = iter_packets(container, stream)
    first_packets = list(islice(packets, _EDGE_PACKET_COUNT))
    last_packets = deque(islice(packets, _EDGE_PACKET_COUNT))
    total_duration = sum(packet.duration or 0 for packet in chain(first_packets, last_packets))
    expected_duration = first_packets[-1].duration if first_packets else None
    inner_packet_count, is_uniform = 0, bool(expected_duration)
    for inner_packet_count, packet in enumerate(packets, 1):
        last_packets.append(packet)
        total_duration += packet.duration or 0
        inner_packet = last_packets.popleft()
        if (
            inner_packet.duration != expected_duration
            or inner_packet.is_discard
            or inner_packet.has_sidedata("skip_samples")
        ):
            is_uniform = False
        if not inner_packet_count % LIMIT_CHECK_INTERVAL:
            seconds = total_duration * time_base * estimate_length_multiple(container, stream, packet)
            if seconds > max_seconds + _UNTRIMMED_SECONDS:
                require_duration(seconds, max_seconds)
    inner_packet_seconds = (expected_duration or 0) * time_base if is_uniform else None
    return _PacketSummary(
        first_packets, list(last_packets), inner_packet_count, inner_packet_seconds, total_duration * time_base
    )


def _extrapolate_length(
    stream: av.AudioStream, summary: _PacketSummary, source: AudioSource
) -> AudioMeasurement | None:
    """Decode both ends of the stream and count the packets between them. Return None if that may be inexact."""
    codec = stream.codec_context
    if summary.inner_packet_seconds is None or codec.codec.canonical_name not in FIXED_FRAME_CODECS:
        return None
    try:
        frames = [codec.decode(packet) for packet in (*summary.first_packets, *summary.last_packets, None)]
    except av.InvalidDataError:
        return None
    sample_counts = [sum(frame.samples for frame in packet_frames) for packet_frames in frames]
    rates = {frame.sample_rate for frame in chain.from_iterable(frames)}
    packet_length = sample_counts[len(summary.first_packets) - 1]
    if (
        len(rates) != 1
        or abs(packet_length / (sample_rate := rates.pop()) - summary.inner_packet_seconds) > DURATION_TOLERANCE_SECONDS
    ):
        return None
    return AudioMeasurement(sum(sample_counts) + summary.inner_packet_count * packet_length, sample_rate, source)


def decode_packets(stream: av.AudioStream, packets: Iterable[av.Packet]) -> Iterator[av.AudioFrame]:
    sample_rate = None
    for packet in chain(packets, [None]):
        for frame in stream.codec_context.decode(packet):
            if frame.sample_rate != (sample_rate := sample_rate or frame.sample_rate):
                detail = f"the sample rate changes from {sample_rate:,} to {frame.sample_rate:,} Hz"
                raise StructureError("concatenated", detail).to_bad_sample("audio")
            if frame.is_corrupt or not sample_rate:
                raise make_media_error("damaged or truncated audio: a packet decodes with errors")
            yield frame


def iter_mono_blocks(frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
    """Yield float32 mono blocks. The channel layout may change between frames."""
    mono_frames, sample_count = [], 0
    for frame in frames:
        samples = frame.to_ndarray()
        channels = samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T
        if channels.dtype.kind == "f":
            channels = channels.astype(np.float32, copy=False)
        else:
            full_scale = np.float32(2 ** (8 * channels.itemsize - 1))
            channels = channels.astype(np.float32) / full_scale - np.float32(channels.dtype.kind == "u")
        mono_frames.append(mix_to_mono(channels))
        sample_count += frame.samples
        if sample_count >= _MIN_BLOCK_SAMPLES:
            yield np.concatenate(mono_frames)
            mono_frames, sample_count = [], 0
    if mono_frames:
        yield np.concatenate(mono_frames)
