"""States of format versions 1 and 2, on their own topology and on others."""

import io
import lzma
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import pytest
import torch

from tests.data.state.helpers import assert_completes_passes, run_ranks
from tests.support.loaders import build_test_loader, get_record_numbers, write_blend, write_recipe

pytestmark = pytest.mark.slow

FORMAT_1, FORMAT_2 = (Path(__file__).parents[1] / f"format-{version}" for version in (1, 2))


def load_fixture(name):
    """Return the data's path, the loader's options, the states of all ranks, and the numbers consumed before them."""
    if (file := FORMAT_1 / f"states/{name}.pt").exists():
        fixture = torch.load(file, weights_only=True)
        return FORMAT_1 / fixture["path"], fixture["options"], [fixture["state"]], Counter(fixture["previous"])
    fixture = load_version_2(name)
    return FORMAT_2 / fixture["path"], fixture["options"], fixture["states"], Counter(chain(*fixture["before"]))


def load_version_2(name):
    return torch.load(io.BytesIO(lzma.decompress((FORMAT_2 / f"{name}.pt.xz").read_bytes())), weights_only=True)


def list_numbers(directory, path, split="train"):
    with build_test_loader(write_recipe(directory, [{"path": path, "split_part": split}], "val"), "val") as loader:
        return get_record_numbers(loader)


@pytest.mark.parametrize("name", ["numbered-val-padded-2-ranks", "epochized-train-padded-3-ranks"])
def test_a_version_2_state_resumes_with_the_next_batches(name):
    fixture = load_version_2(name)
    options = {**fixture["options"], "rank": 1, "world_size": len(fixture["states"])}
    with build_test_loader(FORMAT_2 / fixture["path"], **options) as loader:
        loader.restore_state(fixture["states"][1])
        assert [get_record_numbers([batch]) for batch in islice(loader, 12)] == fixture["next"][1]


@pytest.mark.parametrize(
    "name",
    ["numbered-val-packed-2-workers-step-1", "numbered-val-padded-2-workers-step-3", "numbered-val-padded-2-ranks"],
)
def test_a_validation_split_continues_on_three_ranks(tmp_path, name):
    path, options, states, consumed = load_fixture(name)
    numbers, _ = run_ranks(path, [None] * 3, states, **{**options, "workers": 0})
    assert consumed + Counter(chain(*numbers)) == Counter(list_numbers(tmp_path, path, "val"))


@pytest.mark.parametrize(
    "name", ["blend-train-packed-2-workers-step-5", "blend-train-padded-2-workers-step-5", "blend-train-packed-2-ranks"]
)
def test_a_blend_continues_on_one_rank_without_its_first_source(tmp_path, name):
    _, options, states, consumed = load_fixture(name)
    paths = [FORMAT_1 / "plain-tar", FORMAT_1 / "rows.jsonl"]
    sources = [list_numbers(tmp_path, path) for path in paths]
    path = write_blend(tmp_path, *((path, 1) for path in paths))
    assert_completes_passes(path, states, consumed, sources, allow_blend_change=True, **options)


def test_shared_repetitions_continue_on_one_rank(tmp_path):
    path, options, states, consumed = load_fixture("epochized-train-padded-3-ranks")
    sources = [list_numbers(tmp_path, FORMAT_1 / "numbered"), [5000, 5001]]
    assert_completes_passes(path, states, consumed, sources, [2, 6], **options)
