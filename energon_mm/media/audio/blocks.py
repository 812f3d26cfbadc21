"""Limits and conversions that the FFmpeg and libsndfile decoders share."""

from collections.abc import Iterable, Iterator

import numpy as np

from energon_mm.core.limits import MAX_AUDIO_SECONDS, require_within
from energon_mm.media.decoding import make_media_error

#: The maximum number of samples in a decoded or resampled block, summed over all channels.
MAX_BLOCK_SAMPLES = 1 << 20


def require_duration(seconds: float, max_seconds: int = MAX_AUDIO_SECONDS) -> None:
    """Raise `BadSample` if `seconds` exceeds `max_seconds`."""
    require_within(seconds, max_seconds, "seconds of audio", "split the recording")


def slice_blocks(blocks: Iterable[np.ndarray], start: int, sample_count: int) -> Iterator[np.ndarray]:
    """Yield `sample_count` samples from sample `start` on, and read no block after them."""
    for block in blocks:
        if start < len(block):
            yield block[max(0, start) : start + sample_count]
        if (start := start - len(block)) + sample_count <= 0:
            return


def mix_to_mono(channels: np.ndarray) -> np.ndarray:
    """Return the mean of `channels`, which has shape [channels, samples]."""
    # Adding rows is several times faster than mean() over a short interleaved axis.
    return channels[0] if len(channels) == 1 else sum(channels[1:], channels[0]) / np.float32(len(channels))


def require_finite(waveform: np.ndarray) -> np.ndarray:
    """Return `waveform`, or raise `BadSample` if a sample is NaN, infinite or 1e9 or more in magnitude."""
    # NaN fails both comparisons. Larger magnitudes would overflow a float32 power spectrum.
    if len(waveform) and not (waveform.min() > -1e9 and waveform.max() < 1e9):
        raise make_media_error("the audio has NaN or infinite samples")
    return waveform
