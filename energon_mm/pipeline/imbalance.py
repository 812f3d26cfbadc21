"""Predicting how long data-parallel ranks wait for the slowest one."""

import math
from collections.abc import Sequence

import numpy as np

_SIMULATED_RANK_STEP_COUNT = 200_000


def estimate_imbalance(
    pack_costs: Sequence[float], rank_count: int, packs_per_step: int, batch_size: int, worker_count: int
) -> float:
    """Return the expected cost of a step's slowest rank, over the mean of its ranks.

    Args:
        pack_costs: The costs of one worker's consecutive packs. All workers are taken to read the same distribution.
        rank_count: The data-parallel size.
        packs_per_step: The packs of one rank in one optimizer step, a multiple of `batch_size`.
        batch_size: The consecutive packs that one worker puts in a batch.
        worker_count: The workers of a rank, which supply its batches in turn.
    """
    generator, batch_count = np.random.default_rng(0), packs_per_step // batch_size
    worker_count = min(max(worker_count, 1), batch_count)
    repeat_count = 1 + math.ceil(packs_per_step / len(pack_costs))
    cumulative_costs = np.concatenate([[0], np.tile(pack_costs, repeat_count).cumsum()])
    step_costs = np.zeros((math.ceil(_SIMULATED_RANK_STEP_COUNT / rank_count), rank_count))
    for worker_index in range(worker_count):
        pack_count = batch_size * len(range(worker_index, batch_count, worker_count))
        starts = generator.integers(len(pack_costs), size=step_costs.shape)
        step_costs += cumulative_costs[starts + pack_count] - cumulative_costs[starts]
    return float((step_costs.max(1) / step_costs.mean(1)).mean())
