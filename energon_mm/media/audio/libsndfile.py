"""Decoding with libsndfile, for formats whose header states the exact length."""

import io
from collections.abc import Generator, Iterator

import numpy as np
import soundfile

from energon_mm.media.audio.blocks import MAX_BLOCK_SAMPLES, mix_to_mono, require_finite, slice_blocks
from energon_mm.media.containers.flac import require_single_flac_stream
from energon_mm.media.range_reader import RangeReader

# After a seek, the state of the Opus decoder converges within this time.
_OGG_PREROLL_SECONDS = 2


class _SequentialSoundFile(soundfile.SoundFile):
    """Disables the seek that soundfile makes after each read, which would hide the decoder's read offset."""

    def seekable(self) -> bool:
        return False


def iter_libsndfile_blocks(data: bytes, sample_count: int, target_rate: int | None) -> Iterator[np.ndarray]:
    """Yield up to `sample_count` samples as float32 mono blocks, at the file's sample rate.

    A mono file that is already at `target_rate` yields a single block.
    """
    with _SequentialSoundFile(buffer := io.BytesIO(data)) as file:
        needs_no_conversion = (file.channels, file.samplerate) == (1, target_rate)
        is_complete = yield from _read_blocks(file, sample_count, sample_count if needs_no_conversion else None)
        if is_complete and file.format == "FLAC":
            require_single_flac_stream(data, buffer.tell())


def iter_libsndfile_range(reader: RangeReader, start: int, sample_count: int) -> Iterator[np.ndarray]:
    """Yield up to `sample_count` samples from sample `start` on, as float32 mono blocks."""
    with _SequentialSoundFile(reader) as file:
        preroll_count = min(start, _OGG_PREROLL_SECONDS * file.samplerate) if file.format == "OGG" else 0
        if start > preroll_count:
            file.seek(start - preroll_count)
        yield from slice_blocks(_read_blocks(file, preroll_count + sample_count), preroll_count, sample_count)


def _read_blocks(
    file: soundfile.SoundFile, sample_count: int, block_length: int | None = None
) -> Generator[np.ndarray, None, bool]:
    """Yield blocks from the current position, and return whether the file had `sample_count` samples."""
    block_length = block_length or MAX_BLOCK_SAMPLES // file.channels
    is_16_bit_wav = (file.format, file.subtype) == ("WAV", "PCM_16")
    for start in range(0, sample_count, block_length):
        length = min(block_length, sample_count - start)
        if is_16_bit_wav:  # numpy converts four times faster than libsndfile.
            block = mix_to_mono(file.read(length, dtype="int16", always_2d=True).T * np.float32(2**-15))
        else:
            block = mix_to_mono(file.read(length, dtype="float32", always_2d=True).T)
        yield block if file.subtype.startswith("PCM") else require_finite(block)
        if len(block) < length:
            return False
    return True
