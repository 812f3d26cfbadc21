"""The header and the waveform of a `Media`: the whole file, or the time range in its options."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from energon_mm.core.conversation import Media
from energon_mm.core.limits import MAX_RECORDING_SECONDS
from energon_mm.core.media_file import MediaFile
from energon_mm.media.audio.blocks import require_duration, require_finite, slice_blocks
from energon_mm.media.audio.header import AudioHeader, read_audio_header, read_seekable_header
from energon_mm.media.audio.libsndfile import iter_libsndfile_range
from energon_mm.media.audio.seeking import iter_grid_blocks
from energon_mm.media.audio.waveform import decode_audio, iter_file_blocks, join_blocks
from energon_mm.media.cache import LruCache
from energon_mm.media.decoding import translate_decoder_errors
from energon_mm.media.range_reader import RangeReader, open_range_reader, read_without_retaining
from energon_mm.media.time_range import END_TOLERANCE_SECONDS, make_range_error, require_range_inside

_HEADER_CACHE = LruCache[AudioHeader](8 << 20, lambda header: header.byte_count)


def read_recording_header(content: bytes | MediaFile) -> AudioHeader:
    """Return the header of a file that may be longer than a sample, reading as little of it as its format allows."""

    def read_header() -> AudioHeader:
        with open_range_reader(content, "audio") as reader:
            header = read_seekable_header(reader)
        header = header or read_audio_header(read_without_retaining(content), MAX_RECORDING_SECONDS)
        return replace(header, waveform=None)

    return _HEADER_CACHE.get_or_compute(content, read_header)


def read_clip_header(media: Media) -> AudioHeader:
    """Return the exact length and the sample rate of the audio that `media.options` select.

    Raises:
        BadSample: The file is invalid, or the range is empty, outside the file or over a limit.
    """
    (options := media.options).validate()
    if not options.has_time_range:
        return read_audio_header(media.data)
    header = read_recording_header(media.content)
    rate, duration = header.sample_rate, header.sample_count / header.sample_rate
    # The audio track of a video can end before its frames do.
    require_range_inside(options, duration, math.inf if media.kind == "video" else END_TOLERANCE_SECONDS)
    start, end = (
        round((options.start_seconds or 0) * rate),
        round(min(options.end_seconds or duration, duration) * rate),
    )
    if end <= start:
        raise make_range_error(options, f"has no samples at {rate:,} Hz")
    require_duration((end - start) / rate)
    return replace(header, sample_count=end - start, start_sample=start)


def decode_clip(media: Media, header: AudioHeader, target_rate: int) -> np.ndarray:
    """Do what `decode_audio` does, for the result of `read_clip_header(media)`. The range is cut before resampling."""
    if (start := header.start_sample) is None:
        return decode_audio(media.data, header, target_rate)
    if header.is_seekable:
        with open_range_reader(media.content, "audio") as reader:
            return join_blocks(_iter_range_blocks(reader, header, start), header, target_rate)
    data = read_without_retaining(media.content)
    with translate_decoder_errors("audio"):
        blocks = iter_file_blocks(data, replace(header, sample_count=start + header.sample_count))
        return join_blocks(slice_blocks(blocks, start, header.sample_count), header, target_rate)


def _iter_range_blocks(reader: RangeReader, header: AudioHeader, start: int) -> Iterator[np.ndarray]:
    if header.grid is None:
        return iter_libsndfile_range(reader, start, header.sample_count)
    return map(require_finite, iter_grid_blocks(reader, header.grid, start, header.sample_count))
