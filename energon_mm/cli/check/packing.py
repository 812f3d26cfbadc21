"""The fill and the imbalance that the loader's packer reaches on samples drawn from the checked ones."""

import random
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from energon_mm.cli.check.statistics import SplitStatistics
from energon_mm.core.config import Config
from energon_mm.pipeline.layout import compute_padded_length
from energon_mm.pipeline.packing import iter_packs

_MIN_PACK_COUNT, _MAX_PACK_COUNT = 100, 2000
_MAX_SAMPLE_COUNT = 15_000


class SimulatedPacks(NamedTuple):
    #: The fraction of `max_length` that holds tokens.
    fill: float
    costs: list[float]


class _SimulatedSample(NamedTuple):
    token_count: int
    #: With padding.
    length: int
    byte_count: int
    cost: float


def simulate_packs(statistics: SplitStatistics, weights: Mapping[str, float], config: Config) -> SimulatedPacks | None:
    """Return None if no sample is kept. A source that is not in `weights` is weighted by its sample count."""
    population: list[_SimulatedSample] = []
    sample_weights: list[float] = []
    for name, source in sorted(statistics.sources.items()):
        kept_fraction = 1 - source.drop_counts.total() / source.sample_count
        if (weight := weights.get(name, source.sample_count) * kept_fraction) > 0:
            reservoir = statistics.get_reservoir(source)
            sample_weights += [weight / len(reservoir)] * len(reservoir)
            population += (
                _SimulatedSample(token_count, compute_padded_length(token_count, config.sequence), byte_count, cost)
                for _, token_count, byte_count, cost in reservoir
            )
    if not population:
        return None
    capacity, costs, sample_count, token_count = config.sequence.max_length, [], 0, 0
    for pack in iter_packs(_draw_samples(population, sample_weights), capacity, config.sequence.balance_cost):
        costs.append(sum(sample.cost for sample in pack))
        sample_count += len(pack)
        token_count += sum(sample.token_count for sample in pack)
        if len(costs) >= (_MAX_PACK_COUNT if sample_count < _MAX_SAMPLE_COUNT else _MIN_PACK_COUNT):
            break
    return SimulatedPacks(token_count / (len(costs) * capacity), costs)


def _draw_samples(population: list[_SimulatedSample], weights: list[float]) -> Iterator[_SimulatedSample]:
    generator, cumulative_weights = random.Random(0), list(accumulate(weights))
    while True:
        yield from generator.choices(population, cum_weights=cumulative_weights, k=1024)
