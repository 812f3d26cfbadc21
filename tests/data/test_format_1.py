"""Datasets and loader states in format 1 must remain readable by every later release."""

import re
from itertools import islice
from pathlib import Path

import pytest
import torch

from energon_mm import BadSample, MultimodalTaskEncoder
from energon_mm.core.splits import SPLITS
from energon_mm.data.sample_reader import read_sample
from energon_mm.data.sampling import sample_uniformly
from energon_mm.data.sources import build_worker_config, open_split
from energon_mm.data.state.migration import migrate_state
from energon_mm.data.state.serialization import decompress_value
from tests.support.builders import make_config
from tests.support.loaders import PACKED, build_test_loader, get_record_numbers
from tests.support.records import describe_conversation, read_jsonl

pytestmark = pytest.mark.slow

FIXTURE_DIRECTORY = Path(__file__).parent / "format-1"


def test_a_dataset_with_every_modality_is_read_as_the_same_conversations():
    actual = []
    for split in SPLITS:
        (dataset,) = open_split(
            str(FIXTURE_DIRECTORY / "every-media-kind"), split, build_worker_config(make_config().data), False
        ).datasets
        for sample in sample_uniformly(dataset, 99, seed=0):
            actual.append({"split": split, "key": sample.__key__, **describe_conversation(read_sample(sample)[0])})
    expected = read_jsonl(FIXTURE_DIRECTORY / "every-media-kind.jsonl")
    assert actual == expected and len(actual) == 14


@pytest.mark.parametrize("state_file", sorted(FIXTURE_DIRECTORY.glob("states/*.pt")), ids=lambda file: file.stem)
def test_a_state_resumes_with_the_next_batches(state_file):
    fixture = torch.load(state_file, weights_only=True)
    with build_test_loader(FIXTURE_DIRECTORY / fixture["path"], **fixture["options"]) as loader:
        loader.restore_state(fixture["state"])
        assert [get_record_numbers([batch]) for batch in islice(loader, 12)] == fixture["next"]


@pytest.mark.parametrize("method_name", ["plan_sample", "load_sample"])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_sample_in_the_state_that_is_now_refused_is_dropped_on_resume(monkeypatch, layout, method_name):
    fixture = torch.load(FIXTURE_DIRECTORY / f"states/numbered-train-{layout}-2-workers-step-5.pt", weights_only=True)
    # The first prefetched batch and one sample of the second. With packing, some are also in the packing buffer.
    refused_numbers = {*fixture["next"][0], fixture["next"][1][0]}
    original = getattr(MultimodalTaskEncoder, method_name)

    def refuse_selected_samples(encoder, sample):
        if int(sample.__key__) in refused_numbers:
            raise BadSample("newly refused", "unsupported field")
        return original(encoder, sample)

    monkeypatch.setattr(MultimodalTaskEncoder, method_name, refuse_selected_samples)
    # The refused samples are up to a sixth of this small dataset.
    with build_test_loader(FIXTURE_DIRECTORY / fixture["path"], max_drop_rate=1, **fixture["options"]) as loader:
        loader.restore_state(fixture["state"])
        actual = [get_record_numbers([batch]) for batch in islice(loader, 6)]
    assert actual[0] == [number for number in fixture["next"][1] if number not in refused_numbers]
    assert not refused_numbers.intersection(number for batch in actual for number in batch)
    assert loader.drops.dropped[str(FIXTURE_DIRECTORY / "numbered")]["unsupported field"] >= len(refused_numbers)


def test_a_packed_state_with_images_resumes():
    fixture = torch.load(FIXTURE_DIRECTORY / "state.pt", weights_only=True)
    with build_test_loader(FIXTURE_DIRECTORY / "shards", sequence=PACKED, workers=2, shuffle_buffer=4) as loader:
        loader.restore_state(fixture["state"])
        assert get_record_numbers(islice(loader, 4)) == fixture["next"]


def test_a_migrated_state_has_the_current_keys_and_type_tags_without_module_names():
    fixture = torch.load(FIXTURE_DIRECTORY / "states/blend-train-packed-2-workers-step-5.pt", weights_only=True)
    original = repr(fixture["state"])
    assert "energon_mm.stages:TallyKey" in original
    migrated = migrate_state(fixture["state"])
    assert repr(fixture["state"]) == original and migrated["format_version"] == 3
    with build_test_loader(FIXTURE_DIRECTORY / fixture["path"], **fixture["options"]) as loader:
        list(islice(loader, 5))
        current = loader.save_state()
    assert migrated.keys() == current.keys()
    positions = [repr(decompress_value(state["position"])) for state in (migrated, current)]
    tags = [set(re.findall(r"'__(?:type|class)__': '([^']*)'", position)) for position in positions]
    assert tags[0] == tags[1] and "drop_counts_key" in tags[0] and not any("." in tag for tag in tags[0])
