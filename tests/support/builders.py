"""Builders of configs, task encoders, records and datasets."""

import json
from functools import cache
from itertools import count, groupby

import torch

from energon_mm import MultimodalTaskEncoder, load_config
from energon_mm.data.conversion.convert import convert_records
from energon_mm.formats.records import read_record
from synthetic import media
from synthetic.architectures import find_checkpoint

MODEL_OPTIONS = {
    "llava_avlm": {"checkpoint": "llava15", "audio_checkpoint": "whisper"},
    "qwen2_vl": {"checkpoint": "qwen2vl"},
    "qwen_omni": {"checkpoint": "qwen2_5_omni"},
    "ultravox": {"checkpoint": "llama3", "audio_checkpoint": "whisper"},
    "vila": {"checkpoint": "qwen2vl", "vision_checkpoint": "siglip", "tokens_per_image": 9},
    "videollm_online": {"checkpoint": "llama3", "vision_checkpoint": "siglip"},
    "transformers": {"checkpoint": "llava_next"},
}


def make_config_dict(
    model_type="qwen2_vl", data=None, sequence=None, batch_format="megatron", objective="sft", **options
):
    """Return a config as a dict. Each checkpoint option is an argument of `find_checkpoint`."""
    model = {"type": model_type, **MODEL_OPTIONS[model_type], **options}
    model = {
        key: find_checkpoint(value) if key.endswith("checkpoint") and value else value for key, value in model.items()
    }
    data = {"path": "unused", "workers": 0, **(data or {})}
    return {
        "model": model,
        "data": {**data, "path": str(data["path"])},
        "sequence": sequence or {},
        "batch_format": batch_format,
        "objective": objective,
    }


def make_config(*arguments, **options):
    return load_config(make_config_dict(*arguments, **options))


def write_config(directory, *arguments, **options):
    (config_path := directory / "config.json").write_text(json.dumps(make_config_dict(*arguments, **options)))
    return str(config_path)


def get_encoder(*arguments, **options):
    return _build_encoder(json.dumps(make_config_dict(*arguments, **options), sort_keys=True))


@cache
def _build_encoder(settings_json):
    return MultimodalTaskEncoder.from_config(load_config(json.loads(settings_json)))


def get_processor_encoder(checkpoint, **options):
    return get_encoder("transformers", checkpoint=checkpoint, batch_format="transformers", **options)


def make_chat(*texts, **fields):
    """Return a record whose `texts` alternate between the user and the assistant."""
    return {
        "messages": [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)],
        **fields,
    }


@cache
def make_jpeg(width=120, height=90, seed=0):
    return media.encode_image(media.generate_photo(width, height, seed))


@cache
def make_wav(seconds=1.0, seed=0):
    return media.encode_audio(media.generate_speech(seconds, seed=seed))


def write_dataset(directory, records, split=(1, 0, 0), **options):
    """Convert `records` and return the dataset's path. Media given as bytes is first written to files."""
    directory.mkdir(parents=True, exist_ok=True)
    file_indices = count()

    def write_media_file(data):
        (directory / (name := f"{next(file_indices)}.bin")).write_bytes(data)
        return name

    (directory / "rows.jsonl").write_text("\n".join(json.dumps(record, default=write_media_file) for record in records))
    convert_records([directory / "rows.jsonl"], directory / "shards", split=split, workers=1, **options)
    return directory / "shards"


def get_trained_text(encoder, batch, row=0):
    """Return the decoded text of each contiguous span of labels in `row`."""
    runs = groupby(batch["labels"][row].tolist(), lambda label: label != -100)
    return [encoder.tokenizer.decode(list(run)) for is_target, run in runs if is_target]


def encode_trained_text(encoder, record):
    return get_trained_text(encoder, encoder.encode_records([record]))


def plan_token_ids(encoder, record, generation=False):
    """Return all token ids of `record`, including the last one, which the megatron batch format omits."""
    return encoder.pipeline.plan(read_record(record, None), generation).ids.tolist()


def get_features(batch, modality):
    (inputs,) = batch["modality_inputs"][modality].values()
    return inputs


def assert_tensors_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
