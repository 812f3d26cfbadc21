import base64
import copy
import io
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from energon_mm import BadSample
from energon_mm.formats.records import read_record
from energon_mm.formats.stored import serialize_conversation
from synthetic.media import encode_audio, generate_speech
from tests.formats.helpers import iter_locations
from tests.support.builders import (
    assert_tensors_equal,
    encode_trained_text,
    get_encoder,
    make_chat,
    make_jpeg,
    make_wav,
    plan_token_ids,
)
from tests.support.records import TOOL_USE

IMAGE_BASE64, AUDIO_BASE64 = (base64.b64encode(data).decode() for data in (make_jpeg(), make_wav()))
TEXT_PART = {"type": "text", "text": "How many?"}


def make_sharegpt_record(question, answer="2", roles=("human", "gpt"), **keys):
    return {
        "conversations": [{"from": role, "value": text} for role, text in zip(roles, (question, answer), strict=True)],
        **keys,
    }


MEDIA_PATHS = {"image": "media/a b.jpg", "audio": "media/a.wav"}
EQUIVALENT_RECORDS = {
    "llava": make_sharegpt_record("<image>\n<audio>\nHow many?", **MEDIA_PATHS),
    "lists": make_sharegpt_record(
        "<image><audio>How many?", images=[MEDIA_PATHS["image"]], audios=[MEDIA_PATHS["audio"]]
    ),
    "no tags": make_sharegpt_record("How many?", **MEDIA_PATHS),
    "ultravox tag": make_chat("<image><|audio|>How many?", "2", **MEDIA_PATHS),
    "role case": make_sharegpt_record("How many?", roles=("Human", " GPT"), id="a.b", **MEDIA_PATHS),
    "number": make_sharegpt_record("How many?", 2, id=7, **MEDIA_PATHS),
    "null media": make_chat("How many?", "2", images=None, video="", videos=[], audios=float("nan"), **MEDIA_PATHS),
    "merged with other formats": make_chat("How many?", "2", conversations=[], input_prompt_text="", **MEDIA_PATHS),
    "null struct": make_chat(
        [{"type": "image", "image": {"bytes": None, "path": None}}, {"type": "audio"}, TEXT_PART], "2", **MEDIA_PATHS
    ),
    "null weight": {
        "messages": [*make_chat("How many?")["messages"], {"role": "gpt", "content": "2", "weight": math.nan}],
        **MEDIA_PATHS,
    },
    "windows": make_chat("<image>\r\n<audio>\r\nHow many?", "2", image="media\\a b.jpg", audio=".\\media\\a.wav"),
    "bare parts": make_chat(
        [{"type": "image"}, {"type": "audio"}, TEXT_PART], [{"type": "text", "text": "2"}], **MEDIA_PATHS
    ),
    "qwen parts": make_chat(
        [{"image": MEDIA_PATHS["image"]}, {"audio": MEDIA_PATHS["audio"]}, {"text": "How many?"}], "2"
    ),
    "hugging face": make_chat(
        [
            {"type": "image", "url": "file://media/a%20b.jpg"},
            {"type": "audio", "path": MEDIA_PATHS["audio"]},
            TEXT_PART,
        ],
        "2",
    ),
    "openai": make_chat(
        [
            {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{IMAGE_BASE64}"}},
            {"type": "input_audio", "input_audio": {"data": AUDIO_BASE64, "format": "wav"}},
            TEXT_PART,
        ],
        "2",
    ),
    "base64": make_chat(
        [{"type": "image", "base64": IMAGE_BASE64}, {"type": "audio", "audio": AUDIO_BASE64}, TEXT_PART], "2"
    ),
    "structs": make_chat(
        "How many?", "2", image={"bytes": make_jpeg(), "path": "x"}, audio={"bytes": None, "path": MEDIA_PATHS["audio"]}
    ),
    "objects": make_chat("How many?", "2", image=Image.open(io.BytesIO(make_jpeg())), audio=make_wav()),
}


@pytest.fixture
def media_root(tmp_path):
    (tmp_path / "media").mkdir()
    (tmp_path / MEDIA_PATHS["image"]).write_bytes(make_jpeg())
    (tmp_path / MEDIA_PATHS["audio"]).write_bytes(make_wav())
    return tmp_path


@pytest.mark.parametrize("name", EQUIVALENT_RECORDS)
def test_every_format_gives_the_same_batch(name, media_root):
    encoder = get_encoder("llava_avlm")
    assert_tensors_equal(
        encoder.encode_records([EQUIVALENT_RECORDS[name]], media_root),
        encoder.encode_records([EQUIVALENT_RECORDS["llava"]], media_root),
    )


def test_sharegpt_tool_use_equals_openai_tool_use():
    turns = [
        ("human", "Is it cold?"),
        ("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("observation", "minus nine"),
        ("gpt", "Yes."),
    ]
    record = {
        "conversations": [{"from": role, "value": text} for role, text in turns],
        "tools": '[{"name": "weather", "description": "Looks it up", "parameters": {}}]',
    }
    encoder = get_encoder(checkpoint="qwen3vl")
    assert plan_token_ids(encoder, record) == plan_token_ids(encoder, TOOL_USE)


def test_calls_in_separate_turns_are_one_answer():
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
    separate_record, combined_record = make_chat("Q", "Let me see."), make_chat("Q", "Let me see.")
    separate_record["messages"] += [{"role": "tool_call", "content": json.dumps(call)} for call in calls]
    combined_record["messages"][1]["tool_calls"] = calls
    encoder = get_encoder(checkpoint="qwen3vl")
    (answer,) = encode_trained_text(encoder, separate_record)
    assert [answer] == encode_trained_text(encoder, combined_record) and answer.count("<tool_call>") == 2


def test_legacy_openai_function_keys_are_read():
    call, tool = {"name": "weather", "arguments": "{}"}, {"name": "weather", "parameters": {}}
    legacy_record, current_record = make_chat("Q", "", functions=[tool]), make_chat("Q", "", tools=[tool])
    legacy_record["messages"][1]["function_call"], current_record["messages"][1]["tool_calls"] = call, [call]
    assert plan_token_ids(get_encoder(checkpoint="qwen3vl"), legacy_record) == plan_token_ids(
        get_encoder(checkpoint="qwen3vl"), current_record
    )


def test_text_beside_a_call_that_the_template_removes_is_reported():
    record = make_chat("Q", "Let me see.")
    record["messages"][1]["tool_calls"] = [{"name": "weather"}]
    examples = [
        encoder.pipeline.plan(read_record(record, None))
        for encoder in (get_encoder("ultravox"), get_encoder(checkpoint="qwen3vl"))
    ]
    assert [example.lost_reasoning for example in examples] == [True, False]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_an_inline_waveform_may_have_its_channels_first_or_last(axis):
    waveform = generate_speech(0.05)
    array = waveform if axis is None else np.stack([waveform] * 2, axis)
    actual, expected = (
        get_encoder("ultravox").encode_records([make_chat("Q", "A", audio=audio)])
        for audio in ({"array": array.tolist(), "sampling_rate": 16_000}, encode_audio(waveform, subtype="FLOAT"))
    )
    assert_tensors_equal(actual, expected)


def test_a_tool_can_return_an_image():
    record = copy.deepcopy(TOOL_USE) | {"image": make_jpeg()}
    record["messages"][2]["content"] = "<image>"
    encoder = get_encoder(checkpoint="qwen3vl")
    assert "<tool_response>\n<|vision_start|>" in encoder.tokenizer.decode(plan_token_ids(encoder, record))


def test_a_tag_in_an_answer_is_text():
    assert encode_trained_text(get_encoder(), make_chat("<image>Which tag?", "Use <image>.", image=make_jpeg())) == [
        "Use <image>.<|im_end|>"
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (make_chat("<image><image>", "A", image=make_jpeg()), "2 <image> tags and 1 image"),
        (make_chat("<image>", "A", images=[make_jpeg(), make_jpeg()]), "1 <image> tag and 2 images"),
        (make_chat("<image>", "A"), "1 <image> tag and 0 images"),
        (make_chat("Q"), "nothing to train: 1 turns, 0 from the assistant"),
        (make_chat([{"image": make_jpeg(), "text": "Q"}], "A"), "one part has both image and text"),
        (make_chat("Q", None), "turn 2: the content must be text"),
        (make_chat("Q", "caf\udce9"), "save the file as UTF-8"),
        (make_sharegpt_record("Q", roles=("narrator", "gpt")), "unknown role 'narrator'"),
        ({"question": "Q"}, "no turns.*found: question"),
        (make_chat("Q", "A", audio=make_wav()), "qwen2_vl cannot take audio"),
        (make_chat("Q", "A", audio={"array": [[0.1], []], "sampling_rate": 8000}), "needs an `array` of numbers"),
        (make_chat("Q", "A", audio={"array": 0.5, "sampling_rate": 8000}), "needs an `array` of numbers"),
        (make_chat("Q", "A", audio={"array": [900, -900], "sampling_rate": 8000}), "scale integer samples"),
        (make_chat("Q", "A", image="missing.jpg"), "missing.jpg: no such file"),
        (make_chat("Q", "A", image="media"), "not a readable file"),
        (make_chat("Q", "A", image="https://example.invalid/a.jpg"), "download it first"),
        (make_chat("Q", "A", image="../a.jpg"), "--media-root"),
        (make_chat("Q", "A", image="media/../../a.jpg"), "--media-root"),
        (make_chat("Q", "A", image="/elsewhere/a.jpg"), "--media-root"),
        (make_chat("Q", "A", image="file:///elsewhere/a.jpg"), "--media-root"),
        (make_chat("Q", "A", image="C:\\a.jpg"), "--media-root"),
        (make_chat("Q", "A", image="\x1b[2J.jpg"), r"\\x1b\[2J"),
    ],
)
def test_an_invalid_record_error_names_the_cause(record, message, media_root):
    with pytest.raises(BadSample, match=f"^row 1: .*{message}"):
        get_encoder().encode_records([record], media_root)


def test_symlinks_and_absolute_paths_inside_the_root_are_accepted(media_root):
    (subdirectory := media_root / "inner").mkdir()
    (subdirectory / "link").symlink_to(media_root / "media")
    expected = get_encoder().encode_records([make_chat("Q", "A", image=make_jpeg())])
    for path in ("link/a b.jpg", f"{subdirectory}/link/a b.jpg"):
        assert_tensors_equal(get_encoder().encode_records([make_chat("Q", "A", image=path)], subdirectory), expected)


STREAM_RECORD = {
    "messages": [{"role": "stream", "num_frames": 2, "learn": 1}, *make_chat("Q", "A")["messages"]],
    "images": [make_jpeg()] * 2,
}
VALID_CASES = [
    ("llava_avlm", EQUIVALENT_RECORDS["openai"]),
    ("ultravox", make_chat("<audio>\nQ", "A", audio=make_wav(), transcript="words", system="S")),
    ("ultravox", TOOL_USE),
    ("videollm_online", STREAM_RECORD),
    ("qwen2_vl", {"input_prompt_image_base64": IMAGE_BASE64, "input_prompt_text": "Q", "response": "A"}),
]
keyword_strategy = st.sampled_from(
    [
        "",
        "user",
        "stream",
        "assistant",
        "image",
        "text",
        "type",
        "role",
        "<image>",
        "learn",
        "video",
        "data:",
        "\0",
        "{}",
        "[]",
    ]
)
json_strategy = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | keyword_strategy | st.text(max_size=4),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(keyword_strategy, children, max_size=2),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=1200)
@given(st.sampled_from(VALID_CASES), st.integers(0, 1000), json_strategy)
def test_a_corrupted_record_gives_bad_sample_or_a_batch(valid_case, location_index, value):
    model_type, record = copy.deepcopy(valid_case)
    container, key = (locations := list(iter_locations(record)))[location_index % len(locations)]
    container[key] = value
    try:
        example = get_encoder(model_type).pipeline.plan(read_record(record, lambda path: b"invalid"))
    except BadSample:
        return
    assert example.trained_token_count


@pytest.mark.parametrize(("model_type", "record"), VALID_CASES)
def test_the_stored_format_round_trips(model_type, record):
    options = {"distill": True} if model_type == "ultravox" else {}
    stored, files = serialize_conversation(read_record(record, None), "rows.jsonl row 1")
    pipeline = get_encoder(model_type, **options).pipeline
    original_batch, restored_batch = (
        pipeline.collate([pipeline.load(pipeline.plan(conversation))])
        for conversation in (read_record(record, None), read_record(stored, files.get))
    )
    assert_tensors_equal(original_batch, restored_batch)
