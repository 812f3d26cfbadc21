"""Packs of equal cost, on simulated samples."""

import random
from itertools import chain, islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from energon_mm.pipeline.imbalance import estimate_imbalance
from energon_mm.pipeline.packing import iter_packs, take_pack
from synthetic.sample_mixes import CAPACITY, SimulatedSample, iter_samples


def simulate(mix_name, model_name, balances_cost, pack_count=400):
    """Return the imbalance of 64 ranks with 4 workers each, and the fill."""
    packs = list(islice(iter_packs(iter_samples(mix_name, model_name, 0), CAPACITY, balances_cost), pack_count))
    costs = [sum(sample.cost for sample in pack) for pack in packs]
    fill = sum(sample.length for sample in chain(*packs)) / pack_count / CAPACITY
    return estimate_imbalance(costs, 64, 4, 1, 4), fill


@pytest.mark.parametrize(
    ("mix_name", "model_name", "max_imbalance"),
    [
        ("reference", "7B", 1.05),
        ("reference", "2B", 1.11),
        ("speech and text", "2B", 1.08),
        ("large files", "2B", 1.22),
    ],
)
def test_balancing_lowers_the_imbalance_and_keeps_the_fill(mix_name, model_name, max_imbalance):
    imbalance, fill = simulate(mix_name, model_name, balances_cost=True)
    assert imbalance <= max_imbalance < simulate(mix_name, model_name, balances_cost=False)[0] and fill >= 0.98


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(st.integers(0, 100), st.floats(1, 50), st.sampled_from([0, 200 << 20])), max_size=150))
def test_each_sample_is_packed_once_and_each_pack_has_the_oldest(sizes):
    samples = [
        SimulatedSample(number, length, byte_count, length * density)
        for number, (length, density, byte_count) in enumerate(sizes)
    ]
    unpacked_numbers = set(range(len(samples)))
    for pack in iter_packs(iter(samples), 100, balances_cost=True):
        assert pack[0].number == min(unpacked_numbers) and sum(sample.length for sample in pack) <= 100
        for sample in pack:
            unpacked_numbers.remove(sample.number)
    assert not unpacked_numbers


def test_a_few_expensive_samples_of_one_size_are_spread_evenly():
    generator = random.Random(0)
    sizes = [(900, 9000) if generator.random() < 0.05 else (generator.randint(30, 400),) * 2 for _ in range(6000)]
    samples = (SimulatedSample(number, length, 0, cost) for number, (length, cost) in enumerate(sizes))
    packs = islice(iter_packs(samples, CAPACITY, balances_cost=True), 150)
    assert {sum(sample.length == 900 for sample in pack) for pack in packs} == {1, 2}


def test_buffered_samples_count_although_the_oldest_are_all_cheap():
    samples = [SimulatedSample(number, 10, 0, 10 if number < 100 else 50) for number in range(200)]
    pack, _ = take_pack(iter(samples), 100, balances_cost=True, buffered_count=200)
    assert sorted(sample.cost for sample in pack) == [10] * 5 + [50] * 5


@pytest.mark.parametrize(
    ("mix_name", "max_length", "max_sample_count"),
    [("reference", CAPACITY, 384), ("large files", CAPACITY, 50), ("text", 1 << 15, 100)],
)
def test_the_first_pack_reads_only_the_samples_that_it_needs(mix_name, max_length, max_sample_count):
    pack, unselected = take_pack(iter_samples(mix_name, "2B", 0), max_length, balances_cost=True)
    assert len(pack) + len(unselected) <= max_sample_count


def test_equal_costs_per_token_give_the_unbalanced_packs():
    samples = [sample._replace(cost=sample.length) for sample in islice(iter_samples("reference", "2B", 0), 500)]
    assert list(iter_packs(iter(samples), CAPACITY, True)) == list(iter_packs(iter(samples), CAPACITY, False))


def test_the_estimate_equals_the_expected_maximum_of_two_ranks():
    # Half the steps have costs 1 and 3, whose maximum is 1.5 times their mean.
    assert estimate_imbalance([1, 3], 2, 1, 1, 4) == pytest.approx(1.25, abs=0.005)
    # One worker's consecutive packs always total 4. Two workers' packs do not.
    assert estimate_imbalance([1, 3], 2, 2, 2, 4) == estimate_imbalance([1, 3], 2, 2, 1, 1) == 1
    assert estimate_imbalance([1, 3], 2, 2, 1, 2) > 1.1
