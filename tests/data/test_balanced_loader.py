"""Balanced packs through real loaders."""

from itertools import chain, islice

import numpy as np
import pytest

from energon_mm import build_loader
from synthetic.checkpoints import edit_checkpoint
from tests.support.builders import get_encoder, make_chat, make_config, make_jpeg, write_dataset
from tests.support.loaders import get_record_numbers, save_and_load

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def build_rank_loader(tmp_path_factory):
    """The vision encoder is far larger than the language model, and each odd record has one image of 12 tokens."""
    directory = tmp_path_factory.mktemp("balance")
    checkpoint = edit_checkpoint("qwen2vl", directory / "checkpoint", {"config.json:vision_config": {"depth": 2000}})
    records = [
        make_chat("Q " * (number * 7 % 40), f"#{number}#", image=make_jpeg() if number % 2 else None)
        for number in range(900)
    ]
    path = write_dataset(directory, records, (2, 1, 0))

    def build(balance_cost, split="train", rank=0):
        options = {
            "checkpoint": checkpoint,
            "sequence": {"packing": True, "max_length": 512, "balance_cost": balance_cost},
        }
        return build_loader(make_config(data={"path": path}, **options), split, rank, 2, encoder=get_encoder(**options))

    return build


def read_packs(loader, count=None):
    return [get_record_numbers([batch]) for batch in islice(loader, count)]


def test_ranks_get_equal_numbers_of_images(build_rank_loader):
    deviations = {}
    for balance_cost in (False, True):
        packs = chain(*(read_packs(build_rank_loader(balance_cost, rank=rank), 15) for rank in (0, 1)))
        deviations[balance_cost] = np.std([sum(number % 2 for number in pack) for pack in packs])
    assert deviations[True] < 0.6 and deviations[False] > 1


def test_a_pass_has_the_same_samples_with_and_without_balancing(build_rank_loader):
    balanced, unbalanced = (read_packs(build_rank_loader(balance_cost, "val")) for balance_cost in (True, False))
    assert balanced != unbalanced and sorted(chain(*balanced)) == sorted(chain(*unbalanced))


def test_resume_is_exact(build_rank_loader):
    first, second = build_rank_loader(True), build_rank_loader(True)
    read_packs(first, 7)
    second.restore_state(save_and_load(first.save_state()))
    assert read_packs(second, 25) == read_packs(first, 25)
