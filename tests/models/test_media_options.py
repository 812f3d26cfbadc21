"""The options of one file, against transformers' processors given the cut media or the same settings."""

import io
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from energon_mm import BadSample
from energon_mm.core.conversation import Conversation, Turn
from energon_mm.modalities.base import Target
from synthetic.architectures import get_architecture_checkpoint
from synthetic.media import encode_audio, encode_video, generate_panning_frames
from synthetic.recordings import make_recording
from tests.support.builders import assert_tensors_equal, get_encoder, make_jpeg, make_wav
from tests.support.checkpoints import QWEN2, QWEN3
from tests.support.clips import RecordingFile, make_clip
from tests.support.conformance import build_encoder
from tests.support.media_files import decode_sequentially
from tests.support.oracle import assert_matches, load_processor, make_single_turn_record

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:transformers")]

ANSWER = Turn("assistant", ("Two things.",), learn=True)


@cache
def make_video(first=0, end=80):
    """Return frames of one scene at 10 fps. The codec is lossless, so a cut file has the same pixels."""
    return encode_video(list(generate_panning_frames(80, 224, 160))[first:end], qp="0", g="16", preset="ultrafast")


def cut_wav(data, start, end):
    return encode_audio(soundfile.read(io.BytesIO(data), dtype="int16")[0][int(start * 16_000) : int(end * 16_000)])


def encode_conversation(encoder, conversation):
    pipeline = encoder.pipeline
    batch = pipeline.collate([pipeline.load(pipeline.plan(conversation))])
    return pipeline.finish(batch, Target(torch.device("cpu"), torch.float32))


def encode_media(encoder, *media):
    return encode_conversation(encoder, Conversation((Turn("user", (*media, "What?")), ANSWER)))


@cache
def get_architecture_encoder(architecture, **options):
    return build_encoder(get_architecture_checkpoint(architecture), **options)


def get_qwen_encoder(checkpoint, model_type="qwen2_vl", **options):
    return get_encoder(model_type, checkpoint=checkpoint, batch_format="transformers", **options)


def run_processor(checkpoint, kind, **arguments):
    processor = load_processor(checkpoint)
    text = processor.apply_chat_template(make_single_turn_record([kind])["messages"], tokenize=False)
    return processor(text=[text], return_tensors="pt", **arguments)


def make_size(min_pixels, max_pixels):
    return {"shortest_edge": min_pixels, "longest_edge": max_pixels}


@pytest.mark.parametrize("checkpoint", [QWEN2, QWEN3])
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {"fps": 2}),
        ({"fps": 3.5}, {"fps": 3.5}),
        ({"nframes": 7}, {"num_frames": 8, "fps": None}),
        ({"nframes": 5}, {"num_frames": 4, "fps": None}),
    ],
)
def test_a_qwen_clip_matches_the_processor_on_its_frames(checkpoint, options, settings):
    frames = np.stack(decode_sequentially(make_video())[23:68])
    metadata = VideoMetadata(45, fps=10, duration=4.5)
    expected = run_processor(
        checkpoint, "video", videos=[frames], video_metadata=[metadata], do_sample_frames=True, **settings
    )
    clip = make_clip("video", make_video(), 2.3, 6.8, **options)
    assert_matches(encode_media(get_qwen_encoder(checkpoint), clip), expected)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "transformers"])
@pytest.mark.parametrize("checkpoint", [QWEN2, QWEN3])
@pytest.mark.parametrize(("min_pixels", "max_pixels"), [(None, 20_000), (200_000, None), (90_000, 110_000)])
def test_a_pixel_range_matches_the_processor_with_that_size(model_type, checkpoint, min_pixels, max_pixels):
    encoder = get_qwen_encoder(
        checkpoint, model_type, **({"max_pixels": 50_176} if model_type == "qwen2_vl" and max_pixels else {})
    )
    size, options = (
        make_size(min_pixels or 1, max_pixels or 10**7),
        {"min_pixels": min_pixels, "max_pixels": max_pixels},
    )
    expected = run_processor(checkpoint, "image", images=[Image.open(io.BytesIO(make_jpeg(300, 200)))], size=size)
    assert_matches(encode_media(encoder, make_clip("image", make_jpeg(300, 200), **options)), expected)
    # Qwen3-VL's `size` is for all 4 frames.
    size = {key: value * (4 if checkpoint == QWEN3 else 1) for key, value in size.items()}
    inputs = {"videos": [np.stack(decode_sequentially(make_video(0, 4)))], "do_sample_frames": False}
    metadata = VideoMetadata(4, fps=10, frames_indices=[0, 1, 2, 3])
    expected = run_processor(checkpoint, "video", **inputs, video_metadata=[metadata], size=size)
    assert_matches(encode_media(encoder, make_clip("video", make_video(0, 4), **options)), expected)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "transformers"])
def test_a_frame_list_keeps_its_frame_rate(model_type):
    frames = make_clip("video", [make_jpeg(seed=seed) for seed in range(4)], frame_rate=0.5)
    encoder = get_qwen_encoder(QWEN3, model_type)
    text = encoder.tokenizer.decode(encode_media(encoder, frames)["input_ids"][0])
    assert "<1.0 seconds>" in text and "<5.0 seconds>" in text
    assert encode_media(get_qwen_encoder(QWEN2, model_type), frames)["second_per_grid_ts"].tolist() == [4]


def test_fps_samples_a_frame_list_that_has_a_higher_rate():
    frames, encoder = [make_jpeg(seed=seed) for seed in range(12)], get_qwen_encoder(QWEN2)
    expected = encode_media(encoder, make_clip("video", frames[::3], frame_rate=1))
    assert_tensors_equal(encode_media(encoder, make_clip("video", frames, frame_rate=3, fps=1)), expected)


@pytest.mark.parametrize(("architecture", "kind"), [("glm4v", "image"), ("ovis2_5", "image"), ("ovis2_5", "video")])
def test_a_pixel_range_leaves_the_other_items_of_its_sample_unchanged(architecture, kind):
    encoder, content = (
        get_architecture_encoder(architecture),
        make_jpeg(300, 200) if kind == "image" else make_video(0, 4),
    )
    items = make_clip(kind, content, max_pixels=20_000), make_clip(kind, content)
    batch, (small, default) = encode_media(encoder, *items), (encode_media(encoder, item) for item in items)
    for key in (f"{kind}_grid_thw", "pixel_values" if kind == "image" else "pixel_values_videos"):
        assert_tensors_equal(batch[key], torch.cat([small[key], default[key]]))
    patch_size = encoder.pipeline.spec.modalities[kind].sample_processor.component.patch_size
    assert 10_000 < small[f"{kind}_grid_thw"][0, 1:].prod() * patch_size**2 <= 20_000


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (lambda: get_encoder("vila"), "video"),
        (lambda: get_encoder("ultravox"), "audio"),
        (lambda: get_encoder("llava_avlm"), "audio"),
        (lambda: get_architecture_encoder("ovis2_5"), "video"),
        (lambda: get_architecture_encoder("qwen2_audio"), "audio"),
        (lambda: get_architecture_encoder("qwen2_5_omni"), "video"),
        (lambda: get_architecture_encoder("qwen2_5_omni"), "audio"),
    ],
)
def test_a_clip_gives_the_batch_of_the_cut_file(build, kind):
    data, cut = (make_video(), make_video(25, 65)) if kind == "video" else (make_wav(8), cut_wav(make_wav(8), 2.5, 6.5))
    clip, encoder = make_clip(kind, RecordingFile(data), 2.5, 6.5), build()
    assert_tensors_equal(encode_media(encoder, clip), encode_media(encoder, make_clip(kind, cut)))
    assert not clip.byte_count


def test_the_audio_track_is_cut_with_its_video():
    def add_track(video, wav, seconds):
        return make_recording("matroska", [video, wav], seconds)

    encoder = get_architecture_encoder("qwen2_5_omni", use_audio_in_video=True)
    clip = make_clip("video", RecordingFile(add_track(make_video(), make_wav(9), 8)), 2.5, 6.5, fps=1)
    cut = make_clip("video", add_track(make_video(25, 65), cut_wav(make_wav(9), 2.5, 9), 4), 0, 4, fps=1)
    batch = encode_media(encoder, clip)
    assert_tensors_equal(batch, encode_media(encoder, cut))
    track = encode_media(encoder, make_clip("audio", cut_wav(make_wav(9), 2.5, 6.5)))
    assert_tensors_equal(batch["input_features"], track["input_features"])
    assert batch["video_second_per_grid"].tolist() == [2] and not clip.byte_count


@pytest.mark.parametrize("options", [{"nframes": 12}, {"fps": 1.5}])
def test_a_frame_count_replaces_max_frames(options):
    clip, whole = make_clip("video", make_video(), **options), make_clip("video", make_video())
    for build in (
        lambda **extra: get_encoder("vila", **extra),
        lambda **extra: get_qwen_encoder(QWEN3, "transformers", **extra),
    ):
        assert_tensors_equal(encode_media(build(), clip), encode_media(build(max_frames=12), whole))


def test_a_stream_takes_its_frames_from_the_clip_at_its_own_rate():
    turns = (Turn("stream", num_frames=4, learned_frames=4), ANSWER)
    clip = replace(make_clip("video", make_video(), 2.5, 6.5, fps=5), start_seconds=1)
    actual = encode_conversation(get_encoder("videollm_online"), Conversation(turns, stream=(clip,)))
    cut = Conversation(turns, stream=(make_clip("video", make_video(35, 65)),))
    assert_tensors_equal(actual, encode_conversation(get_encoder("videollm_online", video_fps=5), cut))


@pytest.mark.parametrize(
    ("model_type", "kind", "options", "message"),
    [
        ("qwen2_vl", "image", {"min_pixels": 10**12}, "`min_pixels` is 1000000000000; set it between"),
        ("qwen2_vl", "video", {"min_pixels": 30_000_000, "nframes": 80}, "bytes of resized frames is over the limit"),
        ("qwen2_vl", "video", {"nframes": 81}, "`nframes` is 81 but there are 80 frames"),
        ("qwen2_vl", "video", {"fps": float("inf")}, "`fps` is inf"),
        ("qwen2_vl", "video", {"frame_rate": 2}, "a video file has its own"),
        ("vila", "image", {"nframes": 2}, "`nframes` does not apply to an image"),
        ("vila", "video", {"max_pixels": 10_000}, "cannot set `max_pixels`"),
    ],
)
def test_invalid_options_are_refused_while_planning(model_type, kind, options, message):
    media = make_clip(kind, make_jpeg() if kind == "image" else make_video(), **options)
    with pytest.raises(BadSample, match=message):
        get_encoder(model_type).pipeline.plan(Conversation((Turn("user", (media,)), ANSWER)))
