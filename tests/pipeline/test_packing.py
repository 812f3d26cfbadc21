"""Selecting the samples of a pack, and the layout of packed batches."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from energon_mm.pipeline.packing import choose_pack, iter_packs
from tests.support.builders import get_encoder, make_chat, make_jpeg


@given(st.lists(st.integers(1, 100), min_size=1, max_size=9))
def test_choose_pack_includes_the_oldest_sample_and_reaches_the_target_or_maximum_fill(lengths):
    indices = choose_pack(lengths, 100)
    reachable_totals = {lengths[0]}
    for length in lengths[1:]:
        reachable_totals |= {total + length for total in reachable_totals if total + length <= 100}
    assert indices[0] == 0 and indices == sorted(set(indices))
    assert min(99, max(reachable_totals)) <= sum(lengths[index] for index in indices) <= 100


@pytest.mark.parametrize(
    ("capacity", "sample_length"),
    [
        (4096, lambda rng: 576 + rng.randint(30, 500)),
        (4096, lambda rng: min(4096, int(rng.lognormvariate(6.3, 0.9)) + 1)),
        (8192, lambda rng: rng.randint(100, 7000)),
        (65536, lambda rng: rng.randint(5, 60)),
    ],
)
def test_packs_are_98_percent_full_and_each_starts_with_the_oldest_unpacked_sample(capacity, sample_length):
    rng = random.Random(0)
    sample_count = 20_000 if capacity > 8192 else 5000
    samples = [
        SimpleNamespace(number=number, length=sample_length(rng), byte_count=0) for number in range(sample_count)
    ]
    packs = list(iter_packs(iter(samples), capacity, balances_cost=False))
    fill_ratios = [sum(sample.length for sample in pack) / capacity for pack in packs[:-1]]
    assert max(fill_ratios) <= 1 and sum(fill_ratios) / len(fill_ratios) >= 0.98
    unpacked_numbers = set(range(len(samples)))
    for pack in packs:
        assert pack[0].number == min(unpacked_numbers)
        for sample in pack:
            unpacked_numbers.remove(sample.number)
    assert not unpacked_numbers


@pytest.mark.parametrize("multiple", [1, 16])
def test_a_packed_batch_is_the_concatenation_of_its_samples(multiple):
    records = [
        make_chat("A?", "one", image=make_jpeg()),
        make_chat("B?", "two two"),
        make_chat("C?", "three", image=make_jpeg(60, 200)),
    ]
    packed = get_encoder(sequence={"packing": True, "pad_to_multiple_of": multiple}).encode_records(records)
    starts, lengths = packed["cu_seqlens_padded"][0], packed["cu_seqlens"][0].diff()
    assert not (starts % multiple).any() and starts[-1] == packed["input_ids"].shape[1]
    assert packed["max_seqlen"] == starts.diff().max() and starts.dtype == torch.int32
    for record, start, end, length in zip(records, starts[:-1], starts[1:], lengths, strict=True):
        single_batch = get_encoder().encode_records([record])
        for key in ("input_ids", "labels", "loss_mask", "position_ids"):
            assert torch.equal(packed[key][..., start : start + length], single_batch[key])
        assert not packed["loss_mask"][0, start + length : end].any()
