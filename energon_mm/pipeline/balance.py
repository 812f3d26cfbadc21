"""Choosing a pack whose cost is the mean cost of the buffered samples' packs.

Ranks draw from the same distribution, so their buffers have about the same mean without any communication.
Lengths are in units of the capacity here, and costs in units of the mean cost of a full pack.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

_TARGET_FILL = 0.999
#: A pack whose cost is this close to the mean is not improved.
_COST_TOLERANCE = 0.01
#: A greedy pack stays this close to the mean while it can, and a finished pack this close ends the search.
_MAX_COST_DEVIATION = 0.03
#: The fraction of the buffered tokens that may stay unfilled in packs that would exceed the mean cost regardless.
#: Such samples stay buffered two to three times as long as others, so the loss of fill is about half of this.
_UNDERFILL_BUDGET = 0.026
_UNDERFILL_STEP_COUNT = 32
_MAX_SWAP_COUNT, _MAX_REMOVABLE_COUNT = 8, 16
_MIN_SWAP_GAIN = 1e-3
#: Added to the error for each buffer index, so that the older of two similar samples is chosen.
_INDEX_PENALTY = 1e-5


class CostBalancer:
    """The search for one pack among samples that are given oldest first."""

    def __init__(self, lengths: Sequence[int], costs: Sequence[float], capacity: int) -> None:
        self._token_counts, self._capacity = lengths, capacity
        self._pack_count = sum(lengths) / capacity
        # The last entry is an empty sample. Swapping with it adds or removes a sample.
        self._lengths = np.array([*lengths, 0], float) / capacity
        self._costs = np.array([*costs, 0], float) * (self._pack_count / math.fsum(costs))
        self._excess_costs = self._costs - self._lengths
        #: The standard deviation of the cost of a random pack.
        self.cost_deviation = math.sqrt(np.square(self._excess_costs).sum() / self._pack_count)

    @cached_property
    def required_fill(self) -> float:
        """The fill to reach, which is lower if the oldest sample makes any full pack exceed the mean cost.

        The budget goes to the samples with the largest excess, so that it lowers the maximum.
        """
        lengths, costs = self._lengths[:-1], self._costs[:-1]
        has_tokens = lengths > 0  # A sample that is dropped on resume stays in the buffer, empty.
        # The free capacity beside each sample, and how much of it is too much even with the cheapest tokens.
        free = 1 - lengths
        surplus = free + (costs - 1) / (costs[has_tokens] / lengths[has_tokens]).min()
        if surplus[0] <= 0:
            return _TARGET_FILL
        has_surplus = surplus > 0
        levels = surplus[0] * (np.arange(_UNDERFILL_STEP_COUNT)[:, None] / _UNDERFILL_STEP_COUNT)
        underfills = np.minimum(np.maximum(surplus[has_surplus] - levels, 0), free[has_surplus])
        is_affordable = underfills.sum(1) <= _UNDERFILL_BUDGET * self._pack_count
        return _TARGET_FILL - float(underfills[is_affordable, 0].max(initial=0))

    def choose_pack(self, choose_fullest: Callable[[], list[int]]) -> list[int]:
        """Return sorted indices, from 0. Swaps reach only a local optimum, so they start from up to three packs."""
        packs: list[tuple[float, list[int]]] = []
        for choose_start in (self._choose_greedily, self._choose_alternately, choose_fullest):
            packs.append(self._improve_pack(choose_start()))
            if packs[-1][0] <= _MAX_COST_DEVIATION:
                break
        return min(packs)[1]

    def _choose_greedily(self) -> list[int]:
        """Return the indices of the oldest samples that keep the cost near the mean, and then any that fit."""
        lengths, excess_costs = self._token_counts, self._excess_costs.tolist()
        chosen, remaining_tokens, excess = {0: None}, self._capacity - lengths[0], excess_costs[0]
        max_remaining_tokens = (1 - self.required_fill) * self._capacity
        for max_deviation in (_MAX_COST_DEVIATION, math.inf):
            for index, length in enumerate(lengths):
                if length > remaining_tokens or index in chosen:
                    continue
                if remaining_tokens <= max_remaining_tokens:
                    return list(chosen)
                if (deviation := abs(excess + excess_costs[index])) <= max_deviation or deviation <= abs(excess):
                    chosen[index] = None
                    remaining_tokens, excess = remaining_tokens - length, excess + excess_costs[index]
        return list(chosen)

    def _choose_alternately(self) -> list[int]:
        """Return the indices of a pack that takes the oldest cheap sample when it is above the mean, and vice versa.

        It suits samples of a few sizes, where one expensive sample is a large part of a pack's cost.
        """
        token_counts, excess_costs = self._token_counts, self._excess_costs.tolist()
        is_cheap = self._excess_costs[:-1] <= 0
        cheap, expensive = (deque((np.flatnonzero(mask[1:]) + 1).tolist()) for mask in (is_cheap, ~is_cheap))
        excess_per_cheap_token = self._excess_costs[:-1][is_cheap].sum() / np.array(token_counts)[is_cheap].sum()
        chosen, remaining_tokens, excess = [0], self._capacity - token_counts[0], excess_costs[0]
        while remaining_tokens > (1 - self.required_fill) * self._capacity and (cheap or expensive):
            queue = (cheap if excess > 0 else expensive) or cheap or expensive
            if (token_count := token_counts[index := queue.popleft()]) > remaining_tokens:
                continue
            # The pack's excess if cheap samples fill the rest, without this sample and with it.
            excess_without = excess + excess_per_cheap_token * remaining_tokens
            excess_with = excess_without + excess_costs[index] - excess_per_cheap_token * token_count
            if queue is cheap or not cheap or excess_with <= abs(excess_without):
                chosen.append(index)
                remaining_tokens, excess = remaining_tokens - token_count, excess + excess_costs[index]
        return chosen

    def _improve_pack(self, chosen: list[int]) -> tuple[float, list[int]]:
        """Return the error and the sorted indices after the swaps that lower its error most. `chosen[0]` stays."""
        lengths, costs, empty_index = self._lengths, self._costs, len(self._token_counts)
        error = self._compute_errors(lengths[chosen].sum(), costs[chosen].sum())
        for _ in range(_MAX_SWAP_COUNT):
            if error < _COST_TOLERANCE + _MIN_SWAP_GAIN:
                break
            removable = [*chosen[1:][-_MAX_REMOVABLE_COUNT:], empty_index]
            # Both are [removed sample, added sample].
            fills = (lengths[chosen].sum() - lengths[removable])[:, None] + lengths
            errors = self._compute_errors(fills, (costs[chosen].sum() - costs[removable])[:, None] + costs)
            errors[fills > 1 + 0.5 / self._capacity] = errors[:, chosen] = np.inf
            row, added = divmod(int((errors + _INDEX_PENALTY * np.arange(len(lengths))).argmin()), len(lengths))
            if errors[row, added] > error - _MIN_SWAP_GAIN:
                break
            error = errors[row, added]
            chosen = [index for index in (*chosen, added) if index not in (removable[row], empty_index)]
        return float(error), sorted(chosen)

    def _compute_errors(self, fills: np.ndarray, costs: np.ndarray) -> np.ndarray:
        return np.maximum(np.abs(costs - 1), _COST_TOLERANCE) + np.maximum(self.required_fill - fills, 0)
