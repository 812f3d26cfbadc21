"""A mono waveform at a target sample rate, decoded and resampled in blocks."""

from collections.abc import Iterable, Iterator

import numpy as np
import soxr

from energon_mm.media.audio.blocks import MAX_BLOCK_SAMPLES, require_finite
from energon_mm.media.audio.ffmpeg import iter_ffmpeg_blocks
from energon_mm.media.audio.header import AudioHeader
from energon_mm.media.audio.libsndfile import iter_libsndfile_blocks
from energon_mm.media.decoding import make_media_error, translate_decoder_errors


def decode_audio(data: bytes, header: AudioHeader, target_rate: int) -> np.ndarray:
    """Decode `data`, mix it to mono and resample it.

    Args:
        data: The file's bytes.
        header: The result of `read_audio_header(data)`.
        target_rate: The sample rate of the result, in Hz.

    Returns:
        A float32 array of exactly `header.compute_resampled_length(target_rate)` samples.
    """
    with translate_decoder_errors("audio"):
        return join_blocks(iter_file_blocks(data, header, target_rate), header, target_rate)


def join_blocks(blocks: Iterable[np.ndarray], header: AudioHeader, target_rate: int) -> np.ndarray:
    """Return `blocks` as one waveform at `target_rate`, or raise `BadSample` if their length is not `header`'s."""
    blocks = _require_length(blocks, header.sample_count)
    if header.sample_rate != target_rate:
        blocks = _resample_blocks(blocks, header, target_rate)
    waveform, offset = np.empty(header.compute_resampled_length(target_rate), np.float32), 0
    for block in blocks:
        if not offset and len(block) == len(waveform):  # One block is the result, and need not be copied.
            waveform, offset = block, len(block)
            continue
        destination = waveform[offset : offset + len(block)]
        destination[:] = block[: len(destination)]
        offset += len(destination)
    waveform[offset:] = 0
    return waveform


def iter_file_blocks(data: bytes, header: AudioHeader, target_rate: int | None = None) -> Iterator[np.ndarray]:
    """Yield float32 mono blocks from the start of the file. One that needs no resampling may yield a single block."""
    if header.waveform is not None:
        yield require_finite(header.waveform)
    elif header.source is not None:
        yield from map(require_finite, iter_ffmpeg_blocks(data, header.source))
    else:
        yield from iter_libsndfile_blocks(data, header.sample_count, target_rate)


def _require_length(blocks: Iterable[np.ndarray], expected_count: int) -> Iterator[np.ndarray]:
    sample_count = 0
    for block in blocks:
        sample_count += len(block)
        if sample_count > expected_count:
            raise make_media_error(
                f"damaged audio: it decodes to more than the {expected_count:,} samples that its header states"
            )
        yield block
    if sample_count < expected_count:
        raise make_media_error(f"truncated audio: decoded {sample_count:,} of {expected_count:,} samples")


def _resample_blocks(blocks: Iterable[np.ndarray], header: AudioHeader, target_rate: int) -> Iterator[np.ndarray]:
    """Yield blocks whose concatenation equals the result of resampling the whole waveform in one call."""
    # Bounds the output of each call when upsampling.
    chunk_length = max(1, MAX_BLOCK_SAMPLES * header.sample_rate // target_rate)
    if header.sample_count <= min(chunk_length, MAX_BLOCK_SAMPLES):  # One call is faster than a stream.
        all_blocks = list(blocks)
        waveform = np.concatenate(all_blocks) if len(all_blocks) > 1 else all_blocks[0]
        yield soxr.resample(waveform, header.sample_rate, target_rate)
        return
    resampler = soxr.ResampleStream(header.sample_rate, target_rate, 1)
    for block in blocks:
        for start in range(0, len(block), chunk_length):
            yield resampler.resample_chunk(block[start : start + chunk_length])
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
