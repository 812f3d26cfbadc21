"""The clips, frame sampling and resolutions that parts, records and sources set."""

import json
import re

import pytest

from energon_mm import BadSample, ConfigError
from energon_mm.formats.records import read_record
from energon_mm.formats.source_settings import apply_source_tags
from energon_mm.formats.stored import serialize_conversation
from synthetic.media import encode_video, generate_panning_frames
from tests.support.builders import get_encoder, get_features, make_chat, make_jpeg, make_wav, write_dataset
from tests.support.routes import encode_on_every_route, load_first_batch, write_tagged_blend

FILES = {
    "a.jpg": make_jpeg(),
    "a.wav": make_wav(4.0),
    "a.mp4": encode_video(generate_panning_frames(40), fps=10),
    "b.mp4": encode_video(generate_panning_frames(30), fps=10),
}
FRAMES = ["a.jpg"] * 4
CLIP = {"start_seconds": 1.0, "end_seconds": 2.5}


def make_record(answer="A", **fields):
    return make_chat("Q", answer, **fields)


def make_part_record(part, **fields):
    return make_chat([part, "Q"], "A", **fields)


def list_options(conversation):
    return [media.options.to_dict() for media in conversation.list_input_media()]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (make_record(video="a.mp4", video_start=1, video_end="2.5"), [CLIP]),
        (make_record(video="a.mp4", start_time="00:01", end_time="0:00:02,5"), [CLIP]),
        (make_record(video="a.mp4", startMs=1000, endMs=2500), [CLIP]),
        (make_record(video="a.mp4", time_range="[1, 2.5]"), [CLIP]),
        (make_record(video="a.mp4", bound=[1, 2.5]), [CLIP]),
        (make_record(video="a.mp4", video_start=1), [{"start_seconds": 1.0}]),
        (make_record(video="a.mp4", audio="a.wav", audio_start=1, audio_end=2.5), [{}, CLIP]),
        (make_record(video={"path": "a.mp4", "start": 1, "end": 2.5}), [CLIP]),
        ({"audio": "a.wav", "text": "1 or 1.5 or 2.5.", "offset": 1, "duration": 1.5}, [CLIP]),
        (make_part_record({"video": "a.mp4", "video_start": 1, "video_end": 2.5}), [CLIP]),
        (make_part_record({"audio": "a.wav", "audio_end": 2}), [{"start_seconds": 0.0, "end_seconds": 2.0}]),
        (make_record(video="a.mp4", fps=2), [{"fps": 2.0}]),
        (make_record(video="a.mp4", sample_fps=10), [{"fps": 10.0}]),
        (make_part_record({"video": "a.mp4", "fps": 10}), [{"fps": 10.0}]),
        (
            make_part_record({"video": "a.mp4", "num_frames": 4}, fps=2, max_pixels=784),
            [{"nframes": 4, "max_pixels": 784}],
        ),
        (make_record(video=FRAMES, sample_fps=0.5), [{"frame_rate": 0.5}]),
        (make_part_record({"video": FRAMES, "fps": 0.5}), [{"frame_rate": 0.5}]),
        (make_record(image="a.jpg", video="a.mp4", maxPixels=784.0), [{"max_pixels": 784}] * 2),
        (make_record(image="a.jpg", video="a.mp4", video_min_pixels="784"), [{}, {"min_pixels": 784}]),
        (make_part_record({"image": "a.jpg", "max_pixels": 900}, max_pixels=784), [{"max_pixels": 900}]),
        (
            make_record(video="a.mp4", chat_template_kwargs={"fps": 10, "max_pixels": 784}),
            [{"fps": 10, "max_pixels": 784}],
        ),
        # These describe the file as it is.
        (make_record(video="a.mp4", fps=10, num_frames=40, start=61, end=65), [{}]),
        (make_record(audio="a.wav", start_time=30), [{}]),
    ],
)
def test_options_are_read_and_survive_conversion(record, expected):
    conversation = read_record(record, FILES.get)
    stored, files = serialize_conversation(conversation, "rows.jsonl row 1")
    assert (
        list_options(conversation) == list_options(read_record(json.loads(json.dumps(stored)), files.get)) == expected
    )
    assert bool(conversation.unused_keys) != any(expected)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (make_record(video="a.mp4", video_start=2, video_end=1), "empty range from 2 s to 1 s"),
        (make_record(video="a.mp4", video_start=-1), "`video_start` must be a time"),
        (make_record(video="a.mp4", video_start=1, video_start_time=2), "values differ"),
        (make_record(video="a.mp4", start_frame=5, end_frame=9), "give it in seconds"),
        (make_record(videos=["a.mp4", "b.mp4"], video_start=1), "there are 2 files; put it in a typed part"),
        (make_record(audio="a.wav", start_time=2), "may be a time in another file.*`audio_start`"),
        (make_record("From 1 to 3 s.", video="a.mp4", start=1, end=2.5), "is also in the answer.*`video_start`"),
        (make_record(video=FRAMES, start=1, end=2), "may be a time in another file"),
        (make_record(video="a.mp4", fps=30), "`fps` is 30, but a.mp4 has 10 frames a second"),
        (make_record(video="a.mp4", fps=2, nframes=4), "both `fps` and `nframes`"),
        (make_record(video="a.mp4", nframes=2.5), "`nframes` must be a positive integer"),
        (make_record(image="a.jpg", min_pixels=900, max_pixels=784), "`min_pixels` 900 is over `max_pixels` 784"),
        (
            {"messages": [{"role": "user", "content": "Q", "start": 1, "end": 2}], "video": "a.mp4"},
            "which a turn cannot",
        ),
        ({"messages": [{"role": "stream", "num_frames": 1}], "video": "a.mp4", "nframes": 4}, "`nframes` samples"),
    ],
)
def test_an_invalid_or_ambiguous_option_names_the_field_and_the_remedy(record, message):
    with pytest.raises(BadSample, match=message):
        read_record(record, FILES.get)


def test_an_ignored_key_sets_no_option():
    record = make_part_record({"video": "a.mp4", "fps": 1}, video_start=1, weight=2)
    conversation = read_record(record, FILES.get, ignored_keys=["video_start", "part.fps", "weight"])
    assert (list_options(conversation), conversation.weight) == ([{}], 1)


def test_a_sources_options_are_defaults_for_the_media_that_have_them():
    parts = [{"image": "a.jpg"}, {"audio": "a.wav"}, {"video": "a.mp4", "nframes": 4}, {"video": FRAMES}]
    conversation = read_record(make_chat(parts, "A"), FILES.get)
    assert list_options(apply_source_tags(conversation, {"fps": 1, "max_pixels": 784, "frame_rate": 3}, "clips")) == [
        {"max_pixels": 784},
        {},
        {"nframes": 4, "max_pixels": 784},
        {"fps": 1, "max_pixels": 784, "frame_rate": 3},
    ]
    with pytest.raises(ConfigError, match=r"`tags` of clips.*`fps` must be a positive number"):
        apply_source_tags(conversation, {"fps": "fast"}, "clips")


@pytest.mark.slow
def test_clips_and_options_change_the_batch_on_every_route(tmp_path):
    encoder = get_encoder(checkpoint="qwen3vl")
    records = [
        make_record(video=FILES["a.mp4"], video_start=1, video_end=3, nframes=4),
        make_record(video=[[FILES["a.jpg"]] * 4], sample_fps=0.5),
        make_record(image=make_jpeg(640, 480), min_pixels=1024, max_pixels=12_288),
    ]
    batch = encode_on_every_route(encoder, records, tmp_path)
    timestamps = [re.findall(r"<([\d.]+) seconds>", encoder.tokenizer.decode(row)) for row in batch["input_ids"]]
    assert timestamps == [["0.3", "1.6"], ["1.0", "5.0"], []]
    assert get_features(batch, "images")["image_grid_thw"].tolist() == [[1, 6, 8]]


def test_a_sources_tags_reach_its_samples(tmp_path):
    path = write_dataset(tmp_path, [make_record(image=make_jpeg(640, 480))], split=(0, 1, 0))
    batch = load_first_batch(get_encoder(), write_tagged_blend(tmp_path, path, max_pixels=9408))
    assert get_features(batch, "images")["image_grid_thw"].tolist() == [[1, 6, 8]]
