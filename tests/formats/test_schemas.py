"""Each record schema trains the same text, on the same media, as its equivalent list of messages."""

import base64
import copy
import json
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.energon import SystemFileStore

from energon_mm import BadSample
from energon_mm.data.sample_files import build_sample_reader
from energon_mm.formats.field_map import apply_field_mappings, parse_field_mappings
from energon_mm.formats.files import build_directory_reader
from energon_mm.formats.records import read_record
from energon_mm.formats.stored import serialize_conversation
from synthetic.media import encode_video, generate_panning_frames
from tests.formats.helpers import iter_locations, list_turns
from tests.support.builders import (
    assert_tensors_equal,
    get_encoder,
    get_trained_text,
    make_chat,
    make_jpeg,
    make_wav,
    plan_token_ids,
)
from tests.support.records import TOOL_USE, describe_conversation

IMAGE, OTHER_IMAGE, AUDIO = make_jpeg(), make_jpeg(seed=1), make_wav()
IMAGE_SOURCE = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(IMAGE).decode()}
ONE_EXCHANGE = make_chat("Which animal?", "A cat.", image=IMAGE)
TWO_EXCHANGES = make_chat("Which animal?", "A cat.", "Its color?", "Gray.", image=IMAGE)
HISTORY = [["Which animal?", "A cat."]]
PAIRS = [
    {"user": "Which animal?", "assistant": "A cat.", "source": "pets"},
    {"user": "Its color?", "assistant": "Gray.", "source": "pets"},
]
#: For each schema, a record and its equivalent.
IMAGE_SCHEMAS = {
    "the_cauldron": ({"images": [{"bytes": IMAGE, "path": None}], "texts": PAIRS}, TWO_EXCHANGES),
    "FineVision": (
        {"images": [IMAGE], "texts": PAIRS, "image_correspondence_ratings": [5, 4], "relevance_min": 4},
        TWO_EXCHANGES,
    ),
    "TRL strings": ({"prompt": "Which animal?", "completion": "A cat.", "image": "a.jpg"}, ONE_EXCHANGE),
    "TRL messages": (
        {
            "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which animal?"}]}],
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}],
            "images": [IMAGE],
        },
        ONE_EXCHANGE,
    ),
    "Alpaca": (
        {"instruction": "Name it.", "input": "Be brief.", "output": "Tom.", "history": HISTORY, "images": ["a.jpg"]},
        make_chat("Which animal?", "A cat.", "Name it.\nBe brief.", "Tom.", image=IMAGE),
    ),
    "Alpaca with no input": (
        {"instruction": "<image>Which animal?", "input": "", "output": "A cat.", "text": "All", "images": ["a.jpg"]},
        ONE_EXCHANGE,
    ),
    "ms-swift query": (
        {"system_prompt": "S", "query": "Its color?", "response": "Gray.", "history": HISTORY, "images": ["a.jpg"]},
        TWO_EXCHANGES | {"system": "S"},
    ),
    "ms-swift pairs": (
        {"conversation": [{"human": pair["user"], "assistant": pair["assistant"]} for pair in PAIRS], "image": IMAGE},
        TWO_EXCHANGES,
    ),
    "VQA": ({"Question": "Which animal?", "Answer": "A cat.", "Image": "a.jpg", "question_id": 7}, ONE_EXCHANGE),
    "VQA annotators": (
        {"question": "Which animal?", "answers": ["A dog.", "A cat.", {"answer": "A cat."}], "image": IMAGE},
        ONE_EXCHANGE,
    ),
    "LLaMA-Factory v1": (
        {
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "image_url", "value": "a.jpg"}, {"type": "text", "value": "Which animal?"}],
                    "loss_weight": 0.0,
                },
                {"role": "assistant", "content": [{"type": "text", "value": "A cat."}], "loss_weight": 1.0},
            ]
        },
        ONE_EXCHANGE,
    ),
    "Anthropic": (
        make_chat(
            [{"type": "image", "source": IMAGE_SOURCE}, {"type": "text", "text": "Which animal?"}],
            "A cat.",
            system=[{"type": "text", "text": "S"}],
        ),
        ONE_EXCHANGE | {"system": "S"},
    ),
    "Qwen-VL": (
        make_chat("Picture 1: <img>a.jpg</img>\nOr <image>?", "The first.", image=OTHER_IMAGE),
        make_chat("Picture 1: <image>\nOr <image>?", "The first.", images=[IMAGE, OTHER_IMAGE]),
    ),
    "LLaVA-NeXT": (
        make_chat("<image>\nWhat moves?", "A cat.", video="frames"),
        make_chat("What moves?", "A cat.", video=[[IMAGE, OTHER_IMAGE]]),
    ),
}
ANTHROPIC_TOOL_USE = {
    "tools": [{"name": "weather", "description": "Looks it up", "input_schema": {}}],
    **make_chat(
        "Is it cold?",
        [{"type": "tool_use", "id": "abcdefghi", "name": "weather", "input": {"city": "Oslo"}}],
        [{"type": "tool_result", "tool_use_id": "abcdefghi", "content": "minus nine"}],
        [{"type": "text", "text": "Yes."}],
    ),
}


@pytest.fixture(scope="module")
def media_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("media")
    files = {"a.jpg": IMAGE, "a.wav": AUDIO, "clips/a.wav": AUDIO, "empty/notes.txt": b"x"}
    files |= {"frames/f2.jpg": IMAGE, "frames/f10.jpg": OTHER_IMAGE, "frames/._f2.jpg": b"x", "frames/Thumbs.db": b"x"}
    for name, data in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


@pytest.fixture(scope="module")
def files(media_root):
    return build_directory_reader(media_root)


@pytest.mark.parametrize("name", IMAGE_SCHEMAS)
def test_a_schema_trains_its_answers_on_its_images(name, media_root):
    (record, equivalent), encoder = IMAGE_SCHEMAS[name], get_encoder()
    batch = encoder.encode_records([record], media_root)
    assert get_trained_text(encoder, batch) == [f"{turn['content']}<|im_end|>" for turn in equivalent["messages"][1::2]]
    assert_tensors_equal(batch, encoder.encode_records([equivalent]))


@pytest.mark.parametrize("key", ["text", "sentence", "transcription", "transcript"])
def test_a_speech_row_trains_its_transcript_on_its_audio(key, media_root, files):
    record, encoder = {"audio": "a.wav", key: "Good morning.", "speaker_id": 3}, get_encoder("ultravox")
    batch = encoder.encode_records([record], media_root)
    assert get_trained_text(encoder, batch) == ["Good morning.<|eot_id|>"]
    assert_tensors_equal(batch, encoder.encode_records([make_chat("", "Good morning.", audio=AUDIO)]))
    conversation = read_record(record, files)
    assert (conversation.list_input_media()[0].transcript, conversation.unused_keys) == (
        "Good morning.",
        ("speaker_id",),
    )


def test_a_path_between_audio_tags_is_read_and_one_in_a_typed_part_is_text(files):
    text = "<audio>a.wav</audio>Who speaks?"
    assert list_turns(read_record(make_chat(text, "A"), files))[0] == ("user", [AUDIO, "Who speaks?"], False)
    assert list_turns(read_record(make_chat([{"type": "text", "text": text}], "A"), files))[0][1] == [text]


def test_only_the_completion_of_a_trl_record_is_trained():
    *prompt, completion = make_chat("Q1", "A1", "Q2", "A2")["messages"]
    for record in (
        {"prompt": prompt, "completion": [completion]},
        {"prompt": prompt, "completion": "A2"},
        {"prompt": json.dumps(prompt), "completion": repr([completion])},
    ):
        assert get_trained_text(get_encoder(), get_encoder().encode_records([record])) == ["A2<|im_end|>"]


def test_anthropic_tool_use_equals_openai_tool_use():
    encoder = get_encoder(checkpoint="qwen3vl")
    assert plan_token_ids(encoder, ANTHROPIC_TOOL_USE) == plan_token_ids(encoder, TOOL_USE)


def test_a_tool_result_keeps_its_image_and_precedes_the_text_beside_it():
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": IMAGE_SOURCE}]}
    conversation = read_record(make_chat([result | {"is_error": False}, {"type": "text", "text": "Q"}], "A"), None)
    assert list_turns(conversation) == [("tool", [IMAGE], False), ("user", ["Q"], False), ("assistant", ["A"], True)]
    assert (conversation.turns[0].extras, conversation.unused_keys) == ({"tool_call_id": "1"}, ("part.is_error",))


@pytest.mark.parametrize(
    "parts",
    [
        [
            {"type": "thinking", "thinking": "Look it up."},
            {"type": "text", "text": "Wait."},
            {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}},
        ],
        [
            {"type": "reasoning", "value": "Look it up."},
            {"type": "text", "value": "Wait."},
            {"type": "tool_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
        ],
    ],
)
def test_reasoning_and_call_parts_become_fields_of_the_turn(parts):
    expected = make_chat("Q", "Wait.")
    calls = [{"name": "weather", "arguments": {"city": "Oslo"}}]
    expected["messages"][1] |= {"reasoning_content": "Look it up.", "tool_calls": calls}
    assert read_record(make_chat("Q", parts), None) == read_record(expected, None)


def test_the_other_fields_of_a_pair_are_listed_or_honored():
    conversation = read_record({"texts": [PAIRS[0] | {"weight": 0}, PAIRS[1]], "id": 1}, None)
    assert [turn.learn for turn in conversation.turns] == [False, False, False, True]
    assert conversation.unused_keys == ("id", "turn.source")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Q", "answer": "A", "solution": "B"}, "--field answer=answer or --field answer=solution"),
        ({"prompt": "P", "query": "Q", "response": "A"}, "--field question=prompt or --field question=query"),
        ({"audio": "a.wav", "text": "A", "sentence": "B"}, "--field text=text or --field text=sentence"),
        ({"audio": "a.wav", "question": "Q", "text": "T"}, "--field answer=text"),
        ({"question": "Q", "answer": ["A", "B"]}, "--field answer=answer.0"),
        ({"question": "Q", "answers": "['A' 'B']"}, "`answers` is not a valid list"),
        ({"question": "Q", "answer": None, "target": "B"}, "`answer` is empty"),
        ({"question": None, "answer": "A", "image": "a.jpg"}, "`question` is empty"),
        ({"audio": None, "sentence": "A"}, "`audio` is empty"),
        ({"question": "Q", "Question ": "R", "answer": "A"}, "differ from `question` only in letter case"),
        ({"question": "Q", "answer": 1, "choices": ["x", "y"]}, "--field input=choices"),
        ({"instruction": "Q", "context": "C", "response": "A"}, "--field input=context"),
        ({"question": "Q", "answer": "A", "scan": "a.jpg"}, "--field image=scan"),
        ({"texts": [PAIRS[0], {"user": "Q"}]}, "entry 2 of `texts`"),
        ({"query": "Q", "response": "A", "history": ["Q", "A"]}, "entry 1 of `history`"),
        ({"prompt": "Q", "completion": make_chat("Q", "A")["messages"]}, "--field messages="),
        ({"conversations": PAIRS, **make_chat("Q", "B")}, "both `messages` and `conversation`"),
        (make_chat("Q", [{"type": "tool_use", "name": "f"}, {"type": "text", "text": "A"}]), "turn 2: .* order"),
        (make_chat("Q", "A", video="empty"), "empty is a directory with no images"),
        (make_chat("Q", "A", video="clips"), "clips is a directory that contains a.wav"),
        (make_chat("<img>../a.jpg</img>", "A"), "outside the media root"),
        ({"prompt": "Q", "completion": "A", "label": False}, "`label` is false"),
    ],
)
def test_an_ambiguous_or_unsupported_record_names_the_field_and_the_remedy(record, message, files):
    with pytest.raises(BadSample, match=message):
        read_record(record, files)


def test_an_ignored_key_is_not_a_candidate():
    record = {"question": "Q", "answer": "A", "solution": "B", "hint": "H"}
    assert read_record(record, None, ignored_keys=["answer", "hint"]) == read_record(make_chat("Q", "B"), None)


@pytest.mark.parametrize(
    ("record", "expected_parts"),
    [
        ({"id": "x1", "scan": "a.jpg", "My question": "Which one?", "reply": "A cat."}, [IMAGE, "Which one?"]),
        ({"client_id": "f" * 64, "path": "a.wav", "sentence": "A cat.", "age": "twenties"}, [AUDIO]),
        ({"file_name": "a.wav", "words": "A cat.", "locale": "en"}, [AUDIO]),
        ({"qa": {"q": "Which one?", "a": "A cat."}, "media": {"file": "a.jpg"}}, [IMAGE, "Which one?"]),
        ({"image": "a.jpg", "answer": "A cat."}, [IMAGE]),
        ({"dialog": make_chat("Which one?", "A cat.")["messages"]}, ["Which one?"]),
    ],
)
def test_the_flags_that_an_error_suggests_read_the_record(record, expected_parts, files):
    with pytest.raises(BadSample, match="no turns") as caught:
        read_record(record, files)
    mappings = parse_field_mappings(shlex.split(re.search("--field.*", str(caught.value))[0])[1::2])
    conversation = read_record(apply_field_mappings(record, mappings, set()), files)
    assert list_turns(conversation) == [("user", expected_parts, False), ("assistant", ["A cat."], True)]


def test_each_example_in_the_docs_has_a_trained_answer():
    page = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    lines = "".join(re.findall(r"```jsonl\n(.*?)```", page, re.DOTALL)).splitlines()
    files = {
        "cat.jpg": make_jpeg(200, 200),
        "greeting.wav": AUDIO,
        "walk.mp4": encode_video(generate_panning_frames(50)),
    }
    last_turns = [read_record(json.loads(line), lambda path: files.get(path, b"frames")).turns[-1] for line in lines]
    assert len(last_turns) > 5 and all(turn.learn and turn.text for turn in last_turns)


def test_a_directory_of_frames_is_found_in_any_store(media_root, tmp_path):
    record, equivalent = IMAGE_SCHEMAS["LLaVA-NeXT"]
    reader = build_sample_reader({}, [SystemFileStore(str(root)) for root in (media_root, tmp_path)])
    (video,) = read_record(record, reader).list_input_media()
    assert [[frame.data for frame in video.frames]] == equivalent["video"]


VALID_RECORDS = [
    *(record for record, _ in IMAGE_SCHEMAS.values()),
    ANTHROPIC_TOOL_USE,
    {"audio": "a.wav", "text": "Good morning."},
]
keyword_strategy = st.sampled_from(
    ["", " ", "user", "role", "type", "value", "source", "tool_result", "reasoning", "answer", "frames", "[", "[1]"]
)
value_strategy = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | keyword_strategy,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(keyword_strategy, children, max_size=2),
    max_leaves=4,
)


@settings(max_examples=800)
@given(st.sampled_from(VALID_RECORDS), st.integers(0, 1000), value_strategy)
def test_a_corrupted_record_gives_bad_sample_or_survives_conversion(files, record, location_index, value):
    record = copy.deepcopy(record)
    container, key = (locations := list(iter_locations(record)))[location_index % len(locations)]
    container[key] = value
    try:
        conversation = read_record(record, files)
    except BadSample:
        return
    stored, stored_files = serialize_conversation(conversation, "rows.jsonl row 1")
    restored = read_record(json.loads(json.dumps(stored)), stored_files.get, stored_files)
    assert describe_conversation(restored) == describe_conversation(conversation)
