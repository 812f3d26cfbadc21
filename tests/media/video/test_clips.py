"""A time range has the frames that decoding the whole file gives there."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from energon_mm import BadSample
from energon_mm.media.video import decode_frames, read_video_header
from synthetic.media import encode_video, generate_numbered_frames, generate_panning_frames, remux
from tests.support.builders import make_jpeg
from tests.support.clips import RecordingFile, make_clip
from tests.support.media_files import X265_OPTIONS, decode_sequentially


def encode_six_seconds(**options):
    return encode_video(generate_panning_frames(60), **{"g": "12", **options})


def hide_first_frames(packets):
    for packet in packets:
        packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration
    return packets


SEEKABLE_FILES = {
    "h264": encode_six_seconds,
    "matroska": lambda: encode_six_seconds(format="matroska"),
    "intra-refresh": lambda: encode_six_seconds(**{"x264-params": "intra-refresh=1:keyint=12"}),
    "open-gop": lambda: encode_six_seconds(**{"x264-params": "open-gop=1"}),
    "interlaced": lambda: encode_six_seconds(**{"x264-params": "interlaced=1"}),
    "hevc": lambda: encode_six_seconds(**X265_OPTIONS, **{"x265-params": "log-level=none:keyint=12"}),
    "vp8-bt709": lambda: encode_six_seconds(format="webm", codec="libvpx", colorspace="bt709"),
    "vp9": lambda: encode_six_seconds(format="webm", codec="libvpx-vp9", deadline="realtime"),
    "av1": lambda: encode_six_seconds(codec="libsvtav1"),
    "mpeg4": lambda: encode_six_seconds(codec="mpeg4", bf="2"),
    "fragmented": lambda: remux(encode_six_seconds(), "mp4", movflags="frag_keyframe+empty_moov"),
    "live-matroska": lambda: remux(encode_six_seconds(), "matroska", is_piped=True),
    "edit-list": lambda: remux(encode_six_seconds(), "mp4", hide_first_frames),
}
OTHER_FILES = {
    "avi": lambda: encode_six_seconds(format="avi", codec="mpeg4"),
    "ts": lambda: encode_six_seconds(format="mpegts"),
    "mpeg2-matroska": lambda: encode_six_seconds(format="matroska", codec="mpeg2video"),
}


@cache
def get_video(name):
    return (data := (SEEKABLE_FILES | OTHER_FILES)[name]()), decode_sequentially(data)


def decode_clip_frames(clip, step=1):
    header = read_video_header(clip, 1)
    return header, [pixels for pixels, _ in decode_frames(clip, header, range(0, header.frame_count, step))]


@pytest.mark.parametrize("name", SEEKABLE_FILES | OTHER_FILES)
@settings(max_examples=8)
@given(first=st.integers(0, 54), count=st.integers(1, 30) | st.none(), step=st.integers(1, 7), lead=st.floats(0, 0.09))
def test_a_range_has_the_frames_of_sequential_decoding(name, first, count, step, lead):
    data, frames = get_video(name)
    end = count and min(first + count, len(frames) + 5)
    clip = make_clip("video", RecordingFile(data), max(0, first / 10 - lead), end and end / 10)
    header, actual = decode_clip_frames(clip, step)
    assert np.array_equal(actual, frames[first:end:step])
    assert header.times == pytest.approx(np.arange(len(frames[first:end])) / 10) and header.fps == pytest.approx(10)
    assert (header.excerpt is not None) == (name in SEEKABLE_FILES) and not clip.byte_count


@pytest.mark.parametrize("name", ["h264", "matroska", "avi"])
@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        (6, None, "from 6 s to the end is outside the duration of 6 s"),
        (5000, 7000, "from 5000 s to 7000 s is outside the duration of 6 s"),
        (2, 7.5, "from 2 s to 7.5 s is outside the duration of 6 s"),
        (2.01, 2.05, "from 2.01 s to 2.05 s has no frame at 10 frames per second"),
        (3, 3, "from 3 s to 3 s is empty"),
        (-1, 3, "`start_seconds` is -1"),
        (0, float("nan"), "`end_seconds` is nan"),
    ],
)
def test_an_invalid_range_is_refused_with_its_values(name, start, end, message):
    with pytest.raises(BadSample, match=message):
        read_video_header(make_clip("video", get_video(name)[0], start, end), 1)


def test_a_range_in_a_long_frame_starts_with_that_frame():
    data = encode_video(generate_numbered_frames(6), timestamps_ms=[0, 100, 200, 5000, 5100, 5200], bf="0")
    header, frames = decode_clip_frames(make_clip("video", data, 2, 5.15))
    assert np.array_equal(frames, decode_sequentially(data)[2:5]) and header.times == pytest.approx([0, 3, 3.1])


def test_a_range_keeps_the_rotation():
    header = read_video_header(make_clip("video", encode_six_seconds(rotation_degrees=90), 2, 3), 1)
    assert (header.height, header.width, header.orientation) == (96, 64, 8)


def test_a_frame_list_is_cut_at_its_own_rate():
    frames = [make_jpeg(40 + index, 30) for index in range(8)]
    header, pixels = decode_clip_frames(make_clip("video", frames, 4, 10, frame_rate=0.5))
    assert [frame.shape[1] for frame in pixels] == [42, 43, 44] and header.times.tolist() == [0, 2, 4]
    with pytest.raises(BadSample, match="needs the frame rate of the list"):
        read_video_header(make_clip("video", frames, 4, 10), 1)


@pytest.mark.parametrize("name", ["h264", "fragmented", "matroska", "live-matroska"])
def test_a_truncated_file_does_not_give_a_shorter_clip(name):
    data = get_video(name)[0]
    with pytest.raises(BadSample, match="truncated video"):
        read_video_header(make_clip("video", data[: len(data) * 3 // 4], 2), 1)


def test_a_damaged_matroska_cluster_in_the_range_is_refused():
    data = bytearray(remux(get_video("h264")[0], "matroska", cluster_time_limit="500"))
    offset = data.index(b"\x1f\x43\xb6\x75", len(data) // 2)
    data[offset : offset + 16] = bytes(16)
    with pytest.raises(BadSample, match="there is no Matroska element"):
        decode_clip_frames(make_clip("video", bytes(data), 0.5, 5.9))


@pytest.mark.parametrize("start", [None, 2])
def test_an_invalid_packet_size_is_not_a_memory_error(start):
    data = bytearray(get_video("h264")[0])
    offset = data.index(b"stsz") + 16 + 4 * 30
    data[offset : offset + 4] = (0x3F00_0000).to_bytes(4)
    with pytest.raises(BadSample, match="truncated video"):
        decode_clip_frames(make_clip("video", bytes(data), start))
