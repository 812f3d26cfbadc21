"""A time range has the samples that decoding the whole file gives there."""

import io
from functools import cache

import av
import numpy as np
import pytest
import soxr
from hypothesis import example, given, settings
from hypothesis import strategies as st

from energon_mm import BadSample
from energon_mm.media.audio import decode_clip, read_clip_header, read_recording_header
from synthetic.media import (
    encode_audio,
    encode_audio_with_ffmpeg,
    encode_video,
    generate_panning_frames,
    generate_speech,
    remux,
)
from synthetic.recordings import make_recording
from tests.support.clips import RecordingFile, make_clip
from tests.support.media_files import decode_file

SECONDS = 8


def encode_with_libsndfile(format, subtype=None):
    return encode_audio(generate_speech(SECONDS), format=format, subtype=subtype)


def encode_with_ffmpeg(format, codec, rate=44_100, **options):
    return encode_audio_with_ffmpeg(generate_speech(SECONDS, rate), format, codec, rate, **options)


def encode_with_video(format):
    video = encode_video(generate_panning_frames(40), g="12")
    return make_recording(format, [video, encode_with_libsndfile("M4A")], SECONDS)


def encode_low_rate_mp3():
    """Each frame has 5 bytes of audio data, so the bit reservoir spans 51 frames."""
    with av.open(file := io.BytesIO(), "w", "mp3") as container:
        stream = container.add_stream("libmp3lame", 22_050, layout="stereo", bit_rate=8000)
        frame = av.AudioFrame.from_ndarray(
            np.stack([generate_speech(SECONDS, 22_050, seed) for seed in (0, 1)]), "fltp"
        )
        frame.sample_rate = 22_050
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def insert_gap(packets):
    for packet in packets[100:]:
        packet.pts = packet.dts = packet.pts + 10
    return packets


SEEKABLE_FILES = {
    **{name: lambda name=name: encode_with_libsndfile(name) for name in ("WAV", "RF64", "FLAC", "OGG", "MP3", "M4A")},
    "adpcm": lambda: encode_with_libsndfile("WAV", "IMA_ADPCM"),
    "opus": lambda: encode_with_ffmpeg("ogg", "libopus", 48_000),
    "constant-rate-mp3": lambda: encode_with_ffmpeg("mp3", "libmp3lame"),
    "plain-mp3": lambda: encode_with_ffmpeg("mp3", "libmp3lame", write_xing="0"),
    "low-rate-mp3": encode_low_rate_mp3,
    "mka": lambda: encode_with_ffmpeg("matroska", "aac"),
    "webm": lambda: encode_with_ffmpeg("webm", "libopus", 48_000),
    "alac": lambda: encode_with_ffmpeg("ipod", "alac"),
    "mp4-track": lambda: encode_with_video("mp4"),
    "matroska-track": lambda: encode_with_video("matroska"),
}
OTHER_FILES = {
    "aiff": lambda: encode_with_libsndfile("AIFF"),
    "gsm": lambda: encode_with_libsndfile("WAV", "GSM610"),
    "adts": lambda: encode_with_ffmpeg("adts", "aac", 16_000),
    "mka-with-gap": lambda: remux(get_audio("mka")[0], "matroska", insert_gap),
}


@cache
def get_audio(name):
    return (data := (SEEKABLE_FILES | OTHER_FILES)[name]()), decode_file("audio", data)


def decode_range(content, start, end=None, rate=None):
    header = read_clip_header(clip := make_clip("audio", content, start, end))
    return decode_clip(clip, header, rate or header.sample_rate)


@pytest.mark.parametrize("name", SEEKABLE_FILES | OTHER_FILES)
@settings(max_examples=8)
@given(start=st.floats(0, SECONDS - 0.1), seconds=st.floats(0.001, 3) | st.none())
@example(start=SECONDS - 0.5, seconds=1)
def test_a_range_has_the_samples_of_the_whole_waveform(name, start, seconds):
    data, waveform = get_audio(name)
    header, end = read_recording_header(file := RecordingFile(data)), seconds and min(start + seconds, SECONDS + 0.5)
    expected = waveform[round(start * header.sample_rate) : end and round(end * header.sample_rate)]
    # The state of the Opus decoder only converges to that of sequential decoding.
    np.testing.assert_allclose(decode_range(file, start, end), expected, rtol=0, atol=1e-6 * (name in ("opus", "webm")))
    assert (header.sample_count, header.is_seekable) == (len(waveform), name in SEEKABLE_FILES)
    assert not file.resident_byte_count


def test_a_range_is_resampled_as_a_file_of_its_samples_is():
    data, waveform = get_audio("FLAC")
    assert np.array_equal(decode_range(data, 1, 2.5, 24_000), soxr.resample(waveform[16_000:40_000], 16_000, 24_000))


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        (8, None, "from 8 s to the end is outside the duration of 8 s"),
        (1, 9.5, "from 1 s to 9.5 s is outside the duration of 8 s"),
        (1, 1.00001, "from 1 s to 1.00001 s has no samples at 16,000 Hz"),
        (2, 1, "from 2 s to 1 s is empty"),
    ],
)
def test_an_invalid_range_is_refused_with_its_values(start, end, message):
    with pytest.raises(BadSample, match=message):
        decode_range(get_audio("WAV")[0], start, end)


@pytest.mark.parametrize("name", ["WAV", "FLAC", "OGG", "MP3", "constant-rate-mp3", "M4A", "webm", "aiff"])
def test_a_truncated_file_does_not_give_a_shorter_clip(name):
    data = get_audio(name)[0]
    with pytest.raises(BadSample) as error:
        decode_range(data[: len(data) * 3 // 4], 2)
    assert error.value.reason == "broken media"


@pytest.mark.parametrize(("format", "subtype"), [("WAV", "PCM_U8"), ("AIFF", "PCM_S8")])
def test_the_duration_limit_applies_to_the_range(format, subtype):
    data = encode_audio(np.zeros(3 * 3600 * 10), 10, format, subtype)
    assert len(decode_range(data, 10_000, 10_010)) == 100
    with pytest.raises(BadSample, match="10,799 seconds of audio is over the limit"):
        decode_range(data, 1)
