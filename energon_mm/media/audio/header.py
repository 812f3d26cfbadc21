"""The exact length and the sample rate of an audio file."""

import io
from dataclasses import dataclass

import numpy as np
import soundfile

from energon_mm.core.limits import MAX_AUDIO_SECONDS, require_within
from energon_mm.media.audio.blocks import require_duration
from energon_mm.media.audio.ffmpeg import AudioSource, measure_audio
from energon_mm.media.audio.seeking import PacketGrid, measure_packet_grid
from energon_mm.media.containers.integrity import require_intact, require_stated_size
from energon_mm.media.containers.pcm import find_wav_samples
from energon_mm.media.decoding import make_media_error, translate_decoder_errors
from energon_mm.media.range_reader import RangeReader

# Signatures of the formats whose header gives libsndfile the exact length.
_EXACT_LENGTH_SIGNATURES = (
    b"RIFF",
    b"RIFX",
    b"RF64",
    b"riff",
    b"fLaC",
    b"OggS",
    b"FORM",
    b"caff",
    b"NIST",
    b".snd",
    b"dns.",
)
# The formats in which libsndfile seeks, and whose truncation shows without a pass over the file.
_SEEKABLE_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "OGG")
# libsndfile reports an unknown length as at least this count.
_UNKNOWN_SAMPLE_COUNT = 1 << 62
# Four times the highest rate of any recorder. The resampler's filter grows with the rate.
_MAX_SAMPLE_RATE = 3_072_000


@dataclass(frozen=True, slots=True)
class AudioHeader:
    sample_count: int
    sample_rate: int
    #: The decoded clip, if it is short and had to be decoded to measure its length.
    waveform: np.ndarray | None = None
    #: The input for FFmpeg. None if libsndfile reads the file.
    source: AudioSource | None = None
    #: For a time range: the index in the file of its first sample. `sample_count` is then the range's.
    start_sample: int | None = None
    #: Whether a range is decoded without the samples before it: by FFmpeg with `grid`, or else by libsndfile.
    is_seekable: bool = False
    grid: PacketGrid | None = None

    @property
    def byte_count(self) -> int:
        """The bytes that it holds in memory, if they are many."""
        mp3_index = self.grid and self.grid.mp3_index
        return (0 if self.waveform is None else self.waveform.nbytes) + (8 * len(mp3_index.offsets) if mp3_index else 0)

    def compute_resampled_length(self, target_rate: int) -> int:
        """Return the sample count after resampling to `target_rate` Hz, rounded as soxr rounds it."""
        return max(1, (2 * self.sample_count * target_rate + self.sample_rate) // (2 * self.sample_rate))


def read_audio_header(data: bytes, max_seconds: int = MAX_AUDIO_SECONDS) -> AudioHeader:
    """Return the exact length and the sample rate. Memory use does not grow with the clip's duration.

    Raises:
        BadSample: `data` is empty, damaged, in an unsupported format or over a limit.
    """
    with translate_decoder_errors("audio"):
        header = _read_stated_header(data, max_seconds) if data.startswith(_EXACT_LENGTH_SIGNATURES) else None
        return _validate_header(header or _measure_header(data, AudioSource(), max_seconds))


def read_seekable_header(reader: RangeReader) -> AudioHeader | None:
    """Return the header without a limit on the duration, or None if the file must be decoded from its start."""
    if not reader.read_range(0, 4).startswith(_EXACT_LENGTH_SIGNATURES):
        if (grid := measure_packet_grid(reader)) is None:
            return None
        return _validate_header(AudioHeader(grid.sample_count, grid.sample_rate, is_seekable=True, grid=grid))
    try:
        file = soundfile.SoundFile(reader)
    except soundfile.LibsndfileError:
        return None
    with file:
        is_seekable = file.format in _SEEKABLE_FORMATS and file.seekable() and not file.subtype.startswith("MPEG")
        if not is_seekable or not 0 < file.frames < _UNKNOWN_SAMPLE_COUNT:
            return None
        require_stated_size(reader, "audio")
        return _validate_header(AudioHeader(file.frames, file.samplerate, is_seekable=True))


def _validate_header(header: AudioHeader) -> AudioHeader:
    if not header.sample_count:
        raise make_media_error("the audio has no samples")
    require_within(header.sample_rate, _MAX_SAMPLE_RATE, "samples per second", "correct the sample rate in the header")
    return header


def _read_stated_header(data: bytes, max_seconds: int) -> AudioHeader | None:
    """Return the header, or None if libsndfile cannot open the file or does not know its length."""
    try:
        file = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError:  # A codec that only FFmpeg has, or a damaged file.
        return None
    with file:
        if file.subtype.startswith("MPEG"):  # libsndfile only estimates the length of MP3 in WAV.
            require_intact(data, "audio")
            return _measure_header(data, AudioSource(find_wav_samples(data), "mp3"), max_seconds)
        if not 0 < file.frames < _UNKNOWN_SAMPLE_COUNT:
            return None
        require_duration(file.frames / file.samplerate, max_seconds)
        require_intact(data, "audio")
        return AudioHeader(file.frames, file.samplerate)


def _measure_header(data: bytes, source: AudioSource, max_seconds: int) -> AudioHeader:
    measurement = measure_audio(data, source, max_seconds)
    return AudioHeader(measurement.sample_count, measurement.sample_rate, measurement.waveform, measurement.source)
