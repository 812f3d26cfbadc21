"""Input over a documented limit is refused before it is read, and storage failures are not reported as bad samples."""

import errno
import json
import os
import tracemalloc
from functools import reduce

import pytest

from energon_mm import BadSample
from energon_mm.formats.files import build_directory_reader
from energon_mm.formats.records import read_record
from energon_mm.formats.stored import serialize_conversation
from tests.support.builders import encode_trained_text, get_encoder, make_chat, make_jpeg
from tests.support.energon import prepare_jsonl_dataset
from tests.support.loaders import build_test_loader, get_record_numbers


def create_sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path.name


def make_nested_list(depth):
    return reduce(lambda inner, _: [inner], range(depth - 1), [])


def make_call_record(arguments):
    record = make_chat("Q", "")
    record["messages"][1]["tool_calls"] = [{"name": "f", "arguments": arguments}]
    return record


@pytest.mark.parametrize(
    ("key", "size", "reference_count", "unit"),
    [
        ("images", 5_000_000, 400, "bytes of images in one sample"),
        ("video", 5_000_000, 400, "bytes of images in one sample"),
        ("images", 1, 20_001, "media files in one sample"),
    ],
)
@pytest.mark.parametrize("is_one_file", [False, True])
def test_media_over_the_limit_is_refused_before_a_file_is_read(tmp_path, key, size, reference_count, unit, is_one_file):
    file_count = 1 if is_one_file else min(400, reference_count)
    names = [create_sparse_file(tmp_path / f"{index}.jpg", size) for index in range(file_count)]
    record = make_chat("Q", "A", **{key: [names[index % file_count] for index in range(reference_count)]})
    tracemalloc.start()
    try:
        with pytest.raises(BadSample, match=f"{unit} is over the limit of"):
            read_record(record, build_directory_reader(tmp_path))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_recordings_over_the_limit_are_refused_before_a_file_is_read(tmp_path):
    record = make_chat("Q", "A", audios=[create_sparse_file(tmp_path / "a.wav", 1 << 30)] * 5)
    conversation = read_record(record, build_directory_reader(tmp_path))
    with pytest.raises(BadSample, match="bytes of media in one sample is over the limit"):
        get_encoder("ultravox").pipeline.plan(conversation)
    assert not any(media.byte_count for media in conversation.iter_all_media())


def test_a_file_with_several_references_is_stored_once(tmp_path):
    (tmp_path / "a.jpg").write_bytes(make_jpeg())
    record, files = serialize_conversation(
        read_record(make_chat("Q", "A", images=["a.jpg"] * 3), build_directory_reader(tmp_path)), "rows.jsonl row 1"
    )
    assert list(files.values()) == [make_jpeg()]
    assert [media.data for media in read_record(record, files.get, files).list_input_media()] == [make_jpeg()] * 3


@pytest.mark.parametrize(
    "record",
    [
        make_chat("word " * 6_000_000, "A"),
        make_chat(*["x" * 1_000_000] * 10),
        make_call_record({"text": "x" * 9_000_000}),
    ],
    ids=["one turn", "many turns", "arguments"],
)
def test_text_over_the_limit_is_refused(record):
    with pytest.raises(BadSample, match="characters of text is over the limit of 8,000,000"):
        get_encoder(sequence={"max_length": 262_144}).encode_records([record])


@pytest.mark.parametrize("depth", [101, 1100, 200_000])
def test_deep_nesting_is_refused_in_any_field(depth):
    text = '{"a": ' + "[" * depth + "]" * depth + "}"
    nested = make_nested_list(min(depth, 1100))
    records = [make_call_record(text), make_call_record({"a": nested}), make_chat("Q", "A", tools=text)]
    for record in [
        *records,
        make_chat(nested, "A"),
        make_chat("Q", "A", meta=nested),
        make_chat("Q", "A", video=nested),
    ]:
        with pytest.raises(BadSample, match="nested deeper than the limit of 100"):
            get_encoder(checkpoint="qwen3vl").encode_records([record])


def test_nesting_within_the_limit_is_trained():
    (answer,) = encode_trained_text(get_encoder(checkpoint="qwen3vl"), make_call_record({"a": make_nested_list(90)}))
    assert "[" * 90 + "]" * 90 in answer


def test_a_deeply_nested_line_is_one_drop(tmp_path):
    lines = [
        json.dumps(make_call_record({"a": "NESTED"})).replace('"NESTED"', "[" * depth + "]" * depth)
        for depth in (1100, 10**6)
    ]
    path = prepare_jsonl_dataset(tmp_path / "rows.jsonl", [*lines, make_chat("Q", "#1#")])
    with build_test_loader(path, workers=1, batch_size=1, shuffle_buffer=0) as loader:
        assert get_record_numbers([next(iter(loader))]) == [1]
    assert loader.drops.dropped == {str(path): {"over a limit": 2}}


def test_a_storage_failure_is_not_a_missing_file(tmp_path, monkeypatch):
    def raise_io_error(path):
        raise OSError(errno.EIO, "Input/output error")

    files = build_directory_reader(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output error"):
        patch.setattr(os, "stat", raise_io_error)
        read_record(make_chat("Q", "A", image="a.jpg"), files)
