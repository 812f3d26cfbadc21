"""Datasets prepared with Energon's own tools."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from megatron.energon import VQASample

from energon_mm import ConfigError, DataError, Qwen2VLSample, StreamSample, build_loader
from energon_mm.data.sample_reader import read_sample
from tests.support.builders import (
    assert_tensors_equal,
    get_encoder,
    make_chat,
    make_config,
    make_jpeg,
    make_wav,
    write_dataset,
)
from tests.support.energon import prepare_tar_dataset, write_tar

pytestmark = pytest.mark.slow

RECORDS = [make_chat("What?", f"Number {number}.", image=make_jpeg(seed=number)) for number in range(3)]
ENERGON_EXECUTABLE = Path(sys.executable).with_name("energon")


def run_energon(*arguments, stdin=""):
    result = subprocess.run([ENERGON_EXECUTABLE, *map(str, arguments)], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def make_dataset_definition(class_name, module="megatron.energon", **fields):
    return {"sample_type": {"__module__": module, "__class__": class_name}, **fields}


def assert_loads(path, records=RECORDS, drop_count=0, model_type="llava_avlm"):
    config = make_config(model_type, data={"path": path, "batch_size": 8})
    with build_loader(config, "val", encoder=get_encoder(model_type)) as loader:
        assert_tensors_equal(list(loader), [get_encoder(model_type).encode_records(records)])
    assert sum(reasons.total() for reasons in loader.drops.dropped.values()) == drop_count


def assert_estimated_drop_rate(path, rate):
    loader = build_loader(make_config("llava_avlm", data={"path": path}), "val", encoder=get_encoder("llava_avlm"))
    with loader, pytest.raises(DataError, match=f"about {rate} of all its samples"):
        for _ in range(20):
            list(loader)


def test_plain_tars_indexed_by_energon_prepare_load(tmp_path):
    names = [None, "jpg", "somewhere/else.jpg"]
    samples = [
        {"json": {**record, "image": name}, "jpg": record["image"]} for record, name in zip(RECORDS, names, strict=True)
    ]
    write_tar(tmp_path, [*samples, {"json": b"{broken"}, {"jpg": make_jpeg()}])
    run_energon(
        "prepare",
        tmp_path,
        "--non-interactive",
        "--split-ratio",
        "0,1,0",
        "--sample-type",
        "CrudeWebdataset",
        "--num-workers",
        1,
    )
    assert_loads(tmp_path, drop_count=2)
    assert_estimated_drop_rate(tmp_path, "40.0%")


def make_bridge_definition(**field_map):
    module = "megatron.bridge.data.energon.task_encoder_utils"
    return {"__module__": module, "__class__": "ChatMLWebdataset", "field_map": field_map}


@pytest.mark.parametrize(
    "definition",
    [
        make_bridge_definition(imgs="image.jpg", conversation="conversation.json"),
        {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"},
    ],
)
def test_megatron_bridge_shards_load(tmp_path, definition):
    content = [{"type": "image"}, {"type": "text", "text": "What?"}]
    turns = [[{"role": "user", "content": content}, record["messages"][1]] for record in RECORDS]
    conversations = [*turns[:2], {"conversation": turns[2], "source": {"width": 120}}]
    samples = [
        {"image.jpg": record["image"], "conversation.json": conversation}
        for record, conversation in zip(RECORDS, conversations, strict=True)
    ]
    assert_loads(prepare_tar_dataset(tmp_path, samples, definition))


def test_megatron_bridge_shards_with_pickled_media_are_refused(tmp_path):
    definition = make_bridge_definition(imgs="jpgs", conversation="json")
    with pytest.raises(ConfigError, match=r"`imgs` from `jpgs`.*its own part"):
        assert_loads(prepare_tar_dataset(tmp_path, [{"json": RECORDS[0]["messages"], "jpgs": b"\x80"}], definition))


@pytest.mark.parametrize("parse_expression", ['raw["json"]', 'json.loads(raw["json"])'])
def test_a_dataset_for_the_megatron_avlm_example_loads(tmp_path, parse_expression):
    turns = {"questions": ["<image>\n<audio>\nWhat?", "Sure?"], "answers": ["A cat.", "Yes."]}
    samples = [
        {"json": turns, "img": make_jpeg(), "wav": make_wav()},
        {"json": {**turns, "answers": ["Only one."]}, "img": make_jpeg(), "wav": make_wav()},
        {"json": turns},
    ]
    loader_fields = {"sample_loader": "sample_loader.py:sample_loader", "part_filter": "sample_loader.py:part_filter"}
    prepare_tar_dataset(
        tmp_path,
        samples,
        make_dataset_definition("VisionAudioQASample", "examples.mimo.data.energon_avlm_task_encoder", **loader_fields),
    )
    (tmp_path / ".nv-meta/sample_loader.py").write_text(
        "import json\n"
        f"def sample_loader(raw):\n    turns = {parse_expression}\n"
        "    return dict(context=turns['questions'], answers=turns['answers'], image=raw['img'], audio=raw['wav'])\n"
        "def part_filter(part):\n    return True\n"
    )
    assert_loads(
        tmp_path, [make_chat("What?", "A cat.", "Sure?", "Yes.", image=make_jpeg(), audio=make_wav())], drop_count=2
    )


def test_vqa_samples_train_the_answer_with_the_highest_weight(tmp_path):
    samples = [
        {"jpg": make_jpeg(seed=number), "json": {"q": "What?", "a": ["Unsure.", f"Number {number}."], "w": [0.1, 0.9]}}
        for number in range(3)
    ]
    fields = {"image": "jpg", "context": "json[q]", "answers": "json[a]", "answer_weights": "json[w]"}
    assert_loads(prepare_tar_dataset(tmp_path, samples, make_dataset_definition("VQASample", field_map=fields)))


@pytest.mark.parametrize("weights", [None, torch.tensor([0.9, 0.1]), torch.tensor([0.1, 0.9])])
def test_vqa_weights_may_be_a_tensor(weights):
    fields = {"image": make_jpeg(), "context": "Q", "answers": ["first", "second"], "answer_weights": weights}
    conversation, _ = read_sample(VQASample(__key__="k", __restore_key__=None, **fields))
    assert conversation.turns[1].text == ("first", "second")[0 if weights is None else weights.argmax()]


def test_captioning_samples_load(tmp_path):
    definition = make_dataset_definition("CaptioningSample", field_map={"image": "jpg", "caption": "txt"})
    assert_loads(
        prepare_tar_dataset(tmp_path, [{"jpg": make_jpeg(), "txt": "Café.".encode()}], definition),
        [{"image": make_jpeg(), "caption": "Café."}],
    )


def test_plain_tars_of_images_and_captions_load(tmp_path):
    definition = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
    samples = [{"jpg": make_jpeg(), "txt": b"One."}, {"jpg": make_jpeg(), "txt": b"Two.", "json": {"status": "ok"}}]
    records = [{"image": make_jpeg(), "caption": caption} for caption in ("One.", "Two.")]
    assert_loads(prepare_tar_dataset(tmp_path, samples, definition), records)


def test_interleaved_samples_load(tmp_path):
    definition = make_dataset_definition("InterleavedSample", sample_loader="load.py:load", part_filter="load.py:keep")
    parts = {"0.txt": b"A <image> tag, ", "1.jpg": make_jpeg(), "2.text": b" and ", "3.wav": make_wav(), "4": b"end."}
    path = prepare_tar_dataset(tmp_path, [parts], definition)
    (path / ".nv-meta/load.py").write_text(
        f"def load(raw):\n    return {{'sequence': [raw[name] for name in {list(parts)}]}}\nkeep = bool\n"
    )
    content = ["A <image> tag, ", {"image": make_jpeg()}, " and ", {"audio": make_wav()}, "end."]
    assert_loads(path, [{"messages": [{"role": "assistant", "content": content}]}])


def test_energon_mm_sample_types_load(tmp_path):
    samples = [{"json": record["messages"], "jpg": record["image"]} for record in RECORDS]
    fields = {"messages": "json", "images": "jpg"}
    assert_loads(
        prepare_tar_dataset(
            tmp_path / "a", samples, make_dataset_definition(Qwen2VLSample.__name__, "energon_mm", field_map=fields)
        ),
        model_type="qwen2_vl",
    )
    turns = [{"role": "stream", "num_frames": 1, "learn": True}]
    path = prepare_tar_dataset(
        tmp_path / "b",
        [{"json": turns, "jpg": make_jpeg()}],
        make_dataset_definition(StreamSample.__name__, "energon_mm", field_map=fields),
    )
    assert_loads(path, [{"messages": turns, "images": make_jpeg()}], model_type="videollm_online")


@pytest.mark.parametrize("store", ["filesystem://./media", "./media"])
def test_jsonl_with_an_auxiliary_media_store_loads(tmp_path, store):
    media_directory = prepare_tar_dataset(tmp_path / "media", [{"jpg": record["image"]} for record in RECORDS])
    for number, record in enumerate(RECORDS):
        (media_directory / f"{number}.jpg").write_bytes(record["image"])
    (tmp_path / "outside.jpg").write_bytes(make_jpeg())
    lines = [json.dumps({**record, "image": f"{number}.jpg"}) for number, record in enumerate(RECORDS)]
    invalid_lines = [
        "{broken}",
        *(json.dumps(make_chat("Q", "A", image=name)) for name in ("missing.jpg", "../outside.jpg")),
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines + invalid_lines) + "\n")
    run_energon("prepare", tmp_path / "rows.jsonl")
    recipe = {
        "__module__": "megatron.energon",
        "__class__": "Recipe",
        "splits": {"val": {"path": "rows.jsonl", "aux": {"media": store}}},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert_loads(tmp_path / "recipe.yaml", drop_count=3)
    assert_estimated_drop_rate(tmp_path / "recipe.yaml", "50.0%")
    with pytest.raises(ConfigError, match="one file, so it has no val samples"):
        build_loader(make_config(data={"path": tmp_path / "rows.jsonl"}), "val", encoder=get_encoder())


def test_energon_info_and_preview_read_converted_data(tmp_path):
    path = write_dataset(tmp_path, RECORDS)
    assert "3 samples" in run_energon("info", path)
    assert "Number 0." in run_energon("preview", path, stdin="n\n")


def test_a_dataset_with_a_newer_format_version_is_refused(tmp_path):
    definition = write_dataset(tmp_path, RECORDS) / ".nv-meta/dataset.yaml"
    definition.write_text(definition.read_text().replace("format_version: 2", "format_version: 3"))
    with pytest.raises(ConfigError, match="format version 3"):
        build_loader(make_config(data={"path": tmp_path / "shards"}), encoder=get_encoder())
