"""Every field of a record, turn or part is used, refused by name, or listed as unused."""

import base64
import copy
import io
import json
import re
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from energon_mm import BadSample
from energon_mm.formats import sample_context
from energon_mm.formats.files import build_directory_reader
from energon_mm.formats.records import read_record
from energon_mm.formats.stored import serialize_conversation
from synthetic.checkpoints import read_template
from synthetic.media import encode_video, generate_panning_frames
from tests.support.builders import (
    assert_tensors_equal,
    encode_trained_text,
    get_encoder,
    make_chat,
    make_jpeg,
    make_wav,
)
from tests.support.records import describe_conversation

THINK_BLOCK = "<think>\nIt purrs.\n</think>\n\n"
TOOL_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TEXT_PART = {"type": "text", "text": "Q"}


@pytest.fixture(scope="module")
def media_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("media")
    files = {
        "a.jpg": make_jpeg(),
        "copy.jpg": make_jpeg(),
        "b.jpg": make_jpeg(seed=1),
        "0001": make_jpeg(),
        "a b.jpg": make_jpeg(),
    }
    for name, data in {
        **files,
        "a.wav": make_wav(),
        "a.mp4": encode_video(generate_panning_frames(10), fps=10),
    }.items():
        (directory / name).write_bytes(data)
    return directory


def make_record(*turns, **keys):
    """Return a record whose `turns` are each a role, content and optionally further fields."""
    messages = [
        {"role": role, "content": content, **(extra_fields[0] if extra_fields else {})}
        for role, content, *extra_fields in turns
    ]
    return {"messages": messages, **keys}


def make_record_with_answer_fields(**fields):
    return make_record(("user", "Q"), ("assistant", "A", fields))


def make_record_with_user_fields(**fields):
    return make_record(("user", "Q", fields), ("assistant", "A"))


def make_record_with_part(kind, reference, **fields):
    return make_chat([{"type": kind, kind: reference, **fields}, TEXT_PART], "A")


REFUSED_RECORDS = [
    *(("label", make_chat("Q", "A", label=value)) for value in (False, "False", 0)),
    ("kto_tag", make_chat("Q", "A", kto_tag=False)),
    ("labels", make_chat("Q", "A", labels=[True, False])),
    ("mask", make_chat("Q", "A", mask="Assistant")),
    ("history", make_chat("Q", "A", history=[["Earlier?", "Yes."]])),
    ("completion", make_chat("Q", "A", "Q2", completion="The last answer.")),
    ("prompt", make_record(("assistant", "A"), prompt="The only question.")),
    ("response", make_chat("Q", "A", query="Another question.", response="Another answer.")),
    ("system_prompt", make_chat("Q", "A", system_prompt="Be brief.")),
    ("system", make_record(("system", "One."), ("user", "Q"), ("assistant", "A"), system="Another.")),
    ("conversations", make_chat("Q", "A", conversations=make_chat("Q", "B")["messages"])),
    ("messages", {**make_record_with_answer_fields(weight=0), "conversations": make_chat("Q", "A")["messages"]}),
    ("tool_calls", make_record(("user", "Q"), ("tool_call", TOOL_CALL, {"tool_calls": [{"name": "other"}]}))),
    ("functions", make_chat("Q", "A", tools=[{"name": "one"}], functions=[{"name": "another"}])),
    ("mm_processor_kwargs", make_chat("Q", "A", image="a.jpg", mm_processor_kwargs={"max_pixels": 784})),
    # Turns
    (
        "train_detail",
        make_record_with_answer_fields(train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]),
    ),
    ("refusal", make_record_with_answer_fields(refusal="No.")),
    ("value", make_record_with_answer_fields(value="B")),
    ("channel", make_record_with_answer_fields(channel="analysis")),
    ("label", make_record_with_answer_fields(label="quality:4,toxicity:0")),
    ("args", make_record_with_answer_fields(tool_calls=[{"name": "weather", "args": {"city": "Oslo"}}])),
    ("train", make_record_with_user_fields(train=True)),
    ("tool_calls", make_record_with_user_fields(tool_calls=[{"name": "weather"}])),
    ("tools", make_record_with_user_fields(tools=[{"name": "weather"}])),
    ("content", make_record(("stream", "Words.", {"num_frames": 1}), images=["a.jpg"])),
    # Parts
    *((key, make_record_with_part("image", "a.jpg", **{key: 784})) for key in ("total_pixels", "resized_height")),
    *((key, make_record_with_part("video", "a.mp4", **{key: 2})) for key in ("min_frames", "max_frames")),
    ("text", make_record_with_part("image", "a.jpg", text="A caption.")),
    ("detail", make_record_with_part("image_url", {"url": "a.jpg", "detail": "low"})),
    ("loss_weight", make_chat("Q", [{"type": "text", "text": "A", "loss_weight": 0}])),
    # Media under any other key
    *(
        (key, make_chat("Q", "A", **{key: value}))
        for key, value in [
            ("image_path", "a.jpg"),
            ("image_path", "elsewhere/0002"),
            ("Image", "A.JPG"),
            ("scan", "missing.png"),
            ("scan", "a b.jpg"),
            ("id", "a.jpg"),
            ("origin", "a.jpg"),
            ("avatar", "a.jpg"),
            ("picture", "photos/Screenshot 2024-01-01.png"),
            ("source_image", "photos/missing.png"),
            ("blob", base64.encodebytes(make_jpeg()).decode()),
            ("picture", "0001"),
            ("link", "https://example.invalid/a.jpg?size=large"),
            ("inputs", [{"views": ["a.jpg"]}]),
            ("inputs", "['a.jpg', 'b.jpg']"),
            ("blob", make_jpeg()),
            ("blob", {"bytes": make_wav(), "path": None}),
            ("blob", base64.b64encode(make_jpeg()).decode()),
            ("blob", "data:audio/wav;base64,UklG"),
            ("blob", Image.open(io.BytesIO(make_jpeg()))),
            ("blob", np.zeros((4, 4, 3), np.uint8)),
            ("blob", {"array": [0.0, 0.1], "sampling_rate": 16_000}),
        ]
    ),
    ("speech", make_chat("<speech>\nQ", "A", speech="a.wav")),
    ("speech", make_chat("Q", "A", image="a.jpg", speech="a.wav")),
    ("image2", make_chat("Q", "A", image="a.jpg", image2="b.jpg")),
    ("audio_filepath", make_chat("Q", "A", image="a.jpg", audio_filepath="missing.wav")),
    ("images", make_record_with_user_fields(images=[base64.b64encode(make_jpeg()).decode()])),
    ("image", make_chat([{**TEXT_PART, "image": "a.jpg"}], "A")),
    (
        "image",
        {
            "input_prompt_text": "Q",
            "input_prompt_image_base64": base64.b64encode(make_jpeg()).decode(),
            "response": "A",
            "image": "b.jpg",
        },
    ),
]


@pytest.mark.parametrize(("key", "record"), REFUSED_RECORDS, ids=[key for key, _ in REFUSED_RECORDS])
def test_a_field_that_changes_what_is_trained_is_refused_by_name(key, record, media_root):
    with pytest.raises(BadSample, match=f"`{key}`.*; |1 {key}; "):
        read_record(record, build_directory_reader(media_root))


@pytest.mark.parametrize(
    ("text", "keys", "tag"),
    [
        ("<img>https://example.invalid/7</img>Q", {}, "https://example.invalid/7 is a URL"),
        ("Q <speech>", {"audio": "a.wav"}, "<speech>"),
        ("Is <|image_1|> <|image_2|>?", {"images": ["a.jpg", "b.jpg"]}, "<|image_1|>"),
    ],
)
def test_an_unsupported_media_tag_is_refused(text, keys, tag, media_root):
    with pytest.raises(BadSample, match=re.escape(tag)):
        read_record(make_chat(text, "A", **keys), build_directory_reader(media_root))
    typed_record = make_chat([{"type": "text", "text": text}], "A", **keys)
    assert read_record(typed_record, build_directory_reader(media_root)).turns[0].text == text


METADATA = {"id": "000123.jpg", "source": "coco", "width": 640, "score": 0.0, "meta": {"tags": ["a", 1]}}
RECORDS_WITH_METADATA = [
    (make_chat("Q", "A"), METADATA),
    (make_chat("Q", "A"), {"label": True, "labels": ["cat"], "mask": "User", "rejected": False}),
    (make_chat("Q", "A"), {"label": 3, "max_pixels": 784, "fps": 2, "start": 5, "end": 9, "channel": "math"}),
    (make_chat("Q", "A"), {"prompt": "Q", "completion": "A", "answer": "42", "note": "Cropped from a.jpg"}),
    (make_chat("Q", "A"), {"file": "index.ts", "sha1": b"\x01" * 20, "sequence": "A" * 100, "speech": "Four score"}),
    (make_chat("Is <img> or <speech> valid HTML?", "A"), {"id": 1}),
    (make_chat("Q", "A"), {"conversation": "[User] Q [Bot] A", "origin": "forum", "digest": b"BM\0" + bytes(29)}),
    ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, make_chat("Q", "A")),
    (make_record(("system", "S"), ("user", "Q"), ("assistant", "A")), {"system_prompt": "S"}),
    (make_chat("Q", "A", image="a.jpg"), {**METADATA, "objects": {"bbox": [[1, 2, 3, 4]]}, "transcript": "Words."}),
    (
        make_chat("Q", "A", image="a.jpg"),
        {"url": "https://example.invalid/b.jpg", "video_url": "https://example.invalid/v"},
    ),
    (
        make_chat("Q", "A", image="a.jpg"),
        {"file_name": "copy.jpg", "image_path": "/old/b.jpg", "source_video": "a.mp4"},
    ),
    (make_chat("Q", "A", video="a.mp4"), {"fps": 10, "num_frames": 10, "duration": 1.0, "video_start": 0}),
    (make_chat("Q", "A", video="a.mp4"), {"video_start": 0, "video_end": 1.0}),
    (make_chat("Q", "A", audio="a.wav"), {"begin_time": 2941.9, "end_time": 2942.9}),
    (make_chat("Q", "A", audio="a.wav"), {"start_time": 30}),
    (make_chat("Q", "A", audio="a.wav"), {"offset": 0, "duration": 1.0}),
    (make_chat("Q", "out.png"), {"answer": "out.png", "avatarUrl": "https://example.invalid/1.png"}),
]


@pytest.mark.parametrize(("record", "metadata"), RECORDS_WITH_METADATA)
def test_metadata_is_listed_and_does_not_change_the_conversation(record, metadata, media_root):
    plain, annotated = (
        read_record(fields, build_directory_reader(media_root)) for fields in (record, record | metadata)
    )
    assert describe_conversation(annotated) == describe_conversation(plain)
    assert (plain.unused_keys, annotated.unused_keys) == ((), tuple(metadata))


def test_conversion_preserves_the_unused_keys_of_turns_and_parts(media_root):
    parts = [{"type": "image_url", "image_url": {"url": "a.jpg", "detail": "auto"}, "width": 120}, TEXT_PART]
    record = make_record(("user", parts, {"time": 1, "weight": 0}), ("assistant", "A", {"time": 2}), id=1, empty=None)
    conversation = read_record(record, build_directory_reader(media_root))
    assert set(conversation.unused_keys) == {"id", "turn.time", "part.width", "part.detail"}
    stored, files = serialize_conversation(conversation, "rows.jsonl row 1")
    assert read_record(json.loads(json.dumps(stored)), files.get, files).unused_keys == conversation.unused_keys


@pytest.mark.parametrize(
    "flag", [{"loss_scale": 0}, {"loss_weight": 0.0}, {"train": False}, {"training": "false"}, {"masked": True}]
)
def test_a_turn_with_no_weight_is_not_trained(flag):
    record = make_record(("user", "Q"), ("assistant", "A", flag), ("user", "Q"), ("assistant", "B", {"loss_scale": 1}))
    assert encode_trained_text(get_encoder(), record) == ["B<|im_end|>"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "turns",
    [
        [("assistant", THINK_BLOCK), ("assistant", "A cat.")],
        [("assistant", "", {"reasoning_content": "It purrs."}), ("assistant", "A cat.")],
        [("assistant", THINK_BLOCK, {"loss_scale": 1}), ("assistant", "A "), ("assistant", "cat.", {"loss_scale": 1})],
    ],
)
def test_an_answer_that_spans_several_messages_has_one_stop_token(turns):
    qwen3 = get_encoder(chat_template=read_template("qwen3"))
    assert encode_trained_text(qwen3, make_record(("user", "Q"), *turns)) == [f"{THINK_BLOCK}A cat.<|im_end|>"]


@pytest.mark.slow
@pytest.mark.parametrize("call", [TOOL_CALL, f"[{TOOL_CALL}]", f"<tool_call>\n{TOOL_CALL}\n</tool_call>"])
def test_reasoning_before_a_function_call_is_trained_with_it(call):
    record = make_record(("user", "Q"), ("function_call", THINK_BLOCK + call))
    expected = f"{THINK_BLOCK.rstrip()}\n<tool_call>\n{TOOL_CALL}\n</tool_call><|im_end|>"
    assert encode_trained_text(get_encoder(checkpoint="qwen3vl"), record) == [expected]


def test_reasoning_before_a_last_call_that_the_template_removes_is_refused():
    with pytest.raises(BadSample, match="does not render all of the last answer's reasoning"):
        encode_trained_text(
            get_encoder("ultravox"), make_record(("user", "Q"), ("function_call", THINK_BLOCK + TOOL_CALL))
        )


def test_a_call_in_both_the_content_and_tool_calls_is_trained_once():
    record = make_record(("user", "Q"), ("tool_call", TOOL_CALL, {"tool_calls": [json.loads(TOOL_CALL)]}))
    assert encode_trained_text(get_encoder(checkpoint="qwen3vl"), record) == [
        f"<tool_call>\n{TOOL_CALL}\n</tool_call><|im_end|>"
    ]


def test_nested_call_tags_raise_bad_sample():
    with pytest.raises(BadSample, match="not valid JSON"):
        read_record(make_record(("function_call", "<tool_call>" * 1100 + TOOL_CALL + "</tool_call>" * 1100)), None)


def test_the_flag_of_the_first_call_applies_to_later_calls():
    calls = [("tool_call", TOOL_CALL, {"loss": False}), ("tool_call", TOOL_CALL)]
    record = make_record(("user", "Q"), *calls, ("tool", "Cold."), ("assistant", "A"))
    (answer,) = encode_trained_text(get_encoder(checkpoint="qwen3vl"), record)
    assert answer.endswith("A<|im_end|>") and "weather" not in answer


def test_the_index_of_a_part_selects_its_image(media_root):
    parts = [{"type": "image", "index": 1, "text": None}, {"type": "image", "index": 0}, {**TEXT_PART, "index": None}]
    assert_tensors_equal(
        get_encoder().encode_records([make_chat(parts, "A", images=["a.jpg", "b.jpg"])], media_root),
        get_encoder().encode_records([make_chat("Q", "A", images=["b.jpg", "a.jpg"])], media_root),
    )


def make_stream_record(**keys):
    return make_record(("stream", None, {"num_frames": 1}), ("user", "Q"), ("assistant", "A"), **keys)


@pytest.mark.parametrize(
    "starts", [{"start": 0.5}, {"video_start": None, "start_time": 0.5}, {"video_start": 0.5, "start": "0.5"}]
)
def test_a_stream_starts_at_the_time_that_its_start_keys_agree_on(starts, media_root):
    conversation = read_record(make_stream_record(video="a.mp4", **starts), build_directory_reader(media_root))
    assert (conversation.stream[0].start_seconds, conversation.unused_keys) == (0.5, ())


@pytest.mark.parametrize("starts", [{"video_start": 0, "start": 0.5}, {"start_time": 0.2, "start": 0.5}])
def test_stream_start_keys_that_differ_are_refused(starts, media_root):
    with pytest.raises(BadSample, match="both `{}` and `{}`".format(*starts)) as caught:
        read_record(make_stream_record(video="a.mp4", **starts), build_directory_reader(media_root))
    assert caught.value.reason == "unsupported field"


@pytest.mark.parametrize("key", ["video_start", "start_time", "start"])
def test_a_nonzero_start_beside_stream_images_is_refused_unless_it_is_ignored(key, media_root):
    files = build_directory_reader(media_root)
    assert read_record(make_stream_record(images=["a.jpg"], **{key: 0}), files).unused_keys == ()
    record = make_stream_record(images=["a.jpg"], origin="rows.jsonl row 1", **{key: 2})
    with pytest.raises(BadSample, match=f"`{key}` is 2.*--ignore-key {key}") as caught:
        read_record(record, files)
    assert caught.value.reason == "unsupported field"
    assert read_record(record, files, ignored_keys=[key]).stream[0].start_seconds == 0


@pytest.mark.parametrize("start_seconds", [0.0, 2.0])
def test_a_stored_image_stream_opens_with_any_start(start_seconds):
    conversation = read_record(make_stream_record(images=[make_jpeg()]), None)
    stored, files = serialize_conversation(conversation, "rows.jsonl row 1")
    restored = read_record(stored | {"video_start": start_seconds}, files.get, files)
    assert ([media.data for media in restored.stream], restored.unused_keys) == ([make_jpeg()], ())


@pytest.mark.parametrize("transcript", ["Hello.", ["Hello."], "", None])
def test_transcript_keys_that_agree_are_used(transcript):
    record = make_chat("Q", "A", audio=make_wav(), transcript=transcript, transcripts=["Hello."])
    conversation = read_record(record, None)
    assert (conversation.list_input_media()[0].transcript, conversation.unused_keys) == ("Hello.", ())


def test_transcript_keys_that_differ_are_refused_only_beside_audio():
    transcripts = {"transcript": "Hello.", "transcripts": ["Goodbye."]}
    with pytest.raises(BadSample, match="both `transcript` and `transcripts`"):
        read_record(make_chat("Q", "A", audio=make_wav(), **transcripts), None)
    assert read_record(make_chat("Q", "A", image=make_jpeg(), **transcripts), None).unused_keys == tuple(transcripts)


def test_the_frame_rate_and_time_range_checks_read_the_video_header_once(media_root, monkeypatch):
    read_video_header = Mock(wraps=sample_context.read_video_header)
    monkeypatch.setattr(sample_context, "read_video_header", read_video_header)
    read_record(make_chat("Q", "A", video="a.mp4", fps=10, video_end=1.0), build_directory_reader(media_root))
    assert read_video_header.call_count == 1


def test_media_beside_a_record_in_a_tar_is_used_or_refused():
    files = {"img": make_jpeg(), "txt": b"BMW on a road. " * 9}
    conversation = read_record(make_chat("Q", "A"), files.get, files)
    assert [media.data for media in conversation.list_input_media()] == [make_jpeg()]
    assert conversation.unused_keys == ("file.txt",)
    files = {"jpg": make_jpeg(), "wav": make_wav()}
    with pytest.raises(BadSample, match="the file's `wav` contains audio"):
        read_record(make_chat("Q", "A", image="jpg"), files.get, files)


KEY_WORDS = ["id", "image", "video", "start", "end", "max", "pixels", "loss", "label", "path", "source", "text", "x"]
MEDIA_VALUES = ["b.jpg", "a.wav", make_jpeg(seed=2), base64.b64encode(make_wav()).decode()]
key_strategy = st.lists(st.sampled_from(KEY_WORDS), min_size=2, max_size=3).map("_".join)
value_strategy = st.sampled_from([0, 1, 2.5, True, False, "words", [1, 2], {"a": "b"}])


def add_field(record, level, key, value):
    record = copy.deepcopy(record)
    turn = record["messages"][0]
    {"": record, "turn.": turn, "part.": turn["content"][0]}[level][key] = value
    return record


@settings(max_examples=400)
@given(st.sampled_from([None, "image", "video"]), st.sampled_from(["", "turn.", "part."]), key_strategy, value_strategy)
def test_an_unknown_field_is_refused_by_name_or_is_listed_and_changes_nothing(media_root, kind, level, key, value):
    record = (
        make_record_with_part(kind, {"image": "a.jpg", "video": "a.mp4"}[kind]) if kind else make_chat([TEXT_PART], "A")
    )
    try:
        conversation = read_record(add_field(record, level, key, value), build_directory_reader(media_root))
    except BadSample as error:
        assert f"`{key}`" in str(error)
    else:
        assert conversation.unused_keys == (level + key,)
        assert describe_conversation(conversation) == describe_conversation(
            read_record(record, build_directory_reader(media_root))
        )


@settings(max_examples=200)
@given(st.sampled_from(["", "turn.", "part."]), key_strategy, st.sampled_from(MEDIA_VALUES), st.integers(0, 3))
def test_media_under_an_unknown_key_is_never_trained_as_text(media_root, level, key, value, depth):
    for index in range(depth):
        value = [value] if index % 2 else {"item": value}
    with pytest.raises(BadSample, match=f"`{key}`"):
        read_record(add_field(make_chat([TEXT_PART], "A"), level, key, value), build_directory_reader(media_root))


@pytest.mark.parametrize(
    ("keys", "agreeing_value", "differing_value", "make_turn"),
    [
        (("role", "from"), "GPT", "human", lambda value: {"role": "assistant", "from": value, "content": "A"}),
        (
            ("arguments", "parameters"),
            {"x": 1},
            {"x": 2},
            lambda value: {
                "role": "assistant",
                "tool_calls": [{"name": "f", "arguments": {"x": 1}, "parameters": value}],
            },
        ),
        (
            ("url", "path"),
            "a.jpg",
            "b.jpg",
            lambda value: {"role": "user", "content": [{"type": "image", "image": {"url": "a.jpg", "path": value}}]},
        ),
        (
            ("part.transcript", "transcript"),
            "Hello.",
            "Goodbye.",
            lambda value: {"role": "user", "content": [{"type": "audio", "audio": "a.wav", "transcript": value}]},
        ),
    ],
)
def test_synonymous_keys_must_agree(keys, agreeing_value, differing_value, make_turn):
    def read_turn(value):
        return read_record({"messages": [make_turn(value)], "transcript": "Hello."}, lambda path: b"data").turns[0]

    assert read_turn(agreeing_value).role == make_turn(None)["role"]
    with pytest.raises(BadSample, match="both `{}` and `{}`".format(*keys)):
        read_turn(differing_value)
