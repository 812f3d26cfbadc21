"""What a clip reads from storage, and what it does when storage fails."""

import errno
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from energon_mm import BadSample
from energon_mm.formats.files import build_directory_reader
from energon_mm.formats.sample_context import SampleContext
from energon_mm.media.audio import decode_clip, read_clip_header
from energon_mm.media.cache import LruCache
from energon_mm.media.range_reader import RangeReader
from energon_mm.media.validation import require_sample_bytes, validate_media
from energon_mm.media.video import decode_frames, read_video_header
from synthetic.media import (
    encode_audio,
    encode_audio_with_ffmpeg,
    encode_video,
    generate_panning_frames,
    generate_speech,
)
from synthetic.recordings import make_recording
from tests.support.clips import RecordingFile, make_clip

SECONDS = 600
RECORDINGS = [
    *(("video", format) for format in ("mp4", "matroska")),
    *(("audio", format) for format in ("mp4", "matroska", "WAV", "FLAC", "mp3")),
]


@cache
def get_recording(format):
    speech = generate_speech(4)
    if format.isupper():
        return encode_audio(np.tile(speech, SECONDS // 4), format=format)
    if format == "mp3":
        return make_recording(format, [encode_audio_with_ffmpeg(speech, format, "libmp3lame")], SECONDS)
    video = encode_video(generate_panning_frames(20, 160, 120), crf="10")
    return make_recording(format, [video, encode_audio(speech, format="M4A")], SECONDS)


def decode_media(clip):
    if clip.kind == "audio":
        return decode_clip(clip, header := read_clip_header(clip), header.sample_rate)
    return [pixels for pixels, _ in decode_frames(clip, read_video_header(clip, 1), [0, 99])]


@pytest.mark.parametrize(("kind", "format"), RECORDINGS)
def test_a_clip_takes_a_few_reads_of_a_small_part_of_its_file(kind, format):
    clip = make_clip(kind, file := RecordingFile(get_recording(format)), 400, 410)
    assert SampleContext(None).get_duration_seconds(clip) == pytest.approx(SECONDS, abs=0.3)
    validate_media(clip)
    decode_media(clip)
    assert len(file) > 4 << 20 and sum(file.read_sizes) < 3 << 20 and len(read_sizes := file.read_sizes.copy()) < 10
    decode_media(clip)
    assert file.read_sizes == read_sizes and not clip.byte_count


@pytest.mark.parametrize(("kind", "format"), RECORDINGS)
@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), ValueError("expired token")])
@pytest.mark.filterwarnings("error")
def test_a_storage_error_in_any_read_propagates_unchanged(kind, format, error):
    decode_media(make_clip(kind, file := RecordingFile(get_recording(format)), 400, 410))
    for read_count in range(len(file.read_sizes)):
        with pytest.raises(type(error)) as raised:
            decode_media(make_clip(kind, RecordingFile(get_recording(format), error, read_count), 400, 410))
        assert raised.value is error


def test_a_file_that_shrinks_is_a_storage_error(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(get_recording("WAV"))
    clip = make_clip("audio", build_directory_reader(tmp_path)("a.wav"), 400, 410)
    path.write_bytes(get_recording("WAV")[:1_000_000])
    with pytest.raises(OSError, match=r"read 0 of .*a\.wav"):
        decode_media(clip)


def test_the_byte_limits_apply_to_what_is_read(tmp_path):
    with (tmp_path / "a.mp4").open("wb") as file:
        file.write(get_recording("mp4") + b"\0\0\0\1free" + (5 << 30).to_bytes(8))
        file.truncate(len(get_recording("mp4")) + (5 << 30))
    content = build_directory_reader(tmp_path)("a.mp4")
    require_sample_bytes([clip := make_clip("video", content, 400, 410)])
    assert np.array_equal(decode_media(clip), decode_media(make_clip("video", get_recording("mp4"), 400, 410)))
    with pytest.raises(BadSample, match="bytes in one file is over the limit"):
        validate_media(make_clip("video", content))
    with pytest.raises(BadSample, match="bytes of media in one sample is over the limit"):
        require_sample_bytes([make_clip("video", content)])


@given(st.lists(st.tuples(st.integers(0, 10 << 20), st.integers(0, 6 << 20)), max_size=3))
def test_reads_equal_slices_of_the_file(ranges):
    reader = RangeReader(RecordingFile(data := get_recording("FLAC")))
    for offset, size in ranges:
        reader.seek(offset)
        assert reader.read(size) == data[offset : offset + size]


def test_the_cache_evicts_the_least_recently_used_value():
    values = LruCache(250_000, len)
    for key in "abac":
        if values.get(key) is None:
            values.put(key, bytes(100_000))
    assert [key in values for key in "abc"] == [True, False, True]
