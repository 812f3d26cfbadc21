"""Encodes records through each interface that users have."""

import base64
import json

import yaml

from energon_mm import build_loader
from tests.support.builders import assert_tensors_equal, write_dataset
from tests.support.energon import prepare_jsonl_dataset, prepare_tar_dataset


def write_tagged_blend(directory, path, **tags):
    """Return a blend file whose `val` split is the dataset at `path`, with `tags`."""
    recipe = {"__module__": "megatron.energon", "__class__": "Recipe"}
    recipe["splits"] = {"val": {"path": str(path), "tags": tags}}
    (blend_path := directory / "tagged.yaml").write_text(yaml.safe_dump(recipe))
    return blend_path


def load_first_batch(encoder, path, batch_size=16):
    config = encoder.config.copy_with("data", path=str(path), batch_size=batch_size, max_drop_rate=0)
    with build_loader(config, "val", encoder=encoder) as loader:
        return next(iter(loader))


def encode_on_every_route(encoder, records, directory):
    """Return the batch of `encode_records`, which must equal those of `convert`, JSON Lines and foreign shards."""
    expected = encoder.encode_records(records)
    inline_records = json.loads(json.dumps(records, default=lambda data: {"base64": base64.b64encode(data).decode()}))
    crude = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}
    paths = [
        write_dataset(directory / "converted", records, split=(0, 1, 0)),
        write_tagged_blend(directory, prepare_jsonl_dataset(directory / "rows.jsonl", inline_records)),
        prepare_tar_dataset(directory / "tars", [{"json": record} for record in inline_records], crude),
    ]
    for path in paths:
        assert_tensors_equal(load_first_batch(encoder, path), expected)
    return expected
