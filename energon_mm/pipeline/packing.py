"""Choosing which samples share a pack."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Protocol

from energon_mm.core.config import Config
from energon_mm.models.common.spec import ModelSpec
from energon_mm.pipeline.balance import CostBalancer
from energon_mm.pipeline.cost import CostModel
from energon_mm.pipeline.examples import Example

# The search starts among few samples, and widens only while the best pack is under `_TARGET_FILL`.
_MIN_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT = 64, 512
_TARGET_FILL = 0.99
_MAX_BUFFER_BYTES = 512 << 20
# Balancing reads more samples the more the cost of a random pack deviates. The first batch and a restore wait for them.
_MIN_COST_DEVIATION = 0.02
_CANDIDATES_PER_COST_DEVIATION, _MAX_BALANCING_CANDIDATE_COUNT = 1200, 384
#: A balanced pack that misses its fill by more than this widens the search.
_MAX_FILL_SHORTFALL = 0.02


class Packable(Protocol):
    @property
    def length(self) -> int:
        """The tokens that it occupies in a pack."""

    @property
    def byte_count(self) -> int:
        """The bytes that it holds while it is buffered."""

    @property
    def cost(self) -> float:
        """The compute that it adds to a training step, in any unit. It is positive if packs are balanced."""


class Packer:
    """Packs as `config.sequence` says. It keeps no state: a pack depends only on the samples and their order."""

    def __init__(self, spec: ModelSpec, config: Config) -> None:
        self._capacity = config.sequence.max_length
        balances_cost = config.sequence.packing and config.sequence.balance_cost
        self._cost_model = CostModel.from_checkpoints(spec, config.model) if balances_cost else None

    def compute_cost(self, example: Example) -> float:
        """Return the `cost` of the sample, or 0 if packs are not balanced."""
        return self._cost_model.compute_cost(example) if self._cost_model else 0.0

    def take_pack[T: Packable](self, samples: Iterator[T], buffered_count: int = 0) -> tuple[list[T], list[T]]:
        return take_pack(samples, self._capacity, self._cost_model is not None, buffered_count)


class _Candidates[T: Packable]:
    """The samples that were read for one pack, oldest first."""

    def __init__(self, stream: Iterator[T], capacity: int) -> None:
        self._stream, self._capacity = stream, capacity
        self._token_count = self._byte_count = 0
        self.samples: list[T] = []
        self.lengths: list[int] = []
        #: False at the end of the stream, and at the byte limit.
        self.can_grow = True

    def grow(self, sample_count: int) -> None:
        """Read until there are `sample_count` samples and the tokens of two packs."""
        samples, lengths, capacity = self.samples, self.lengths, self._capacity
        token_count, byte_count, self.can_grow = self._token_count, self._byte_count, False
        for sample in self._stream:
            samples.append(sample)
            lengths.append(length := sample.length)
            token_count, byte_count = token_count + length, byte_count + sample.byte_count
            if byte_count >= _MAX_BUFFER_BYTES and token_count >= capacity:
                break
            if len(samples) >= sample_count and token_count >= 2 * capacity:
                self.can_grow = True
                break
        self._token_count, self._byte_count = token_count, byte_count

    def try_doubling(self) -> bool:
        """Double the sample count, or return False if a limit is reached."""
        if can_double := self.can_grow and len(self.samples) < _MAX_CANDIDATE_COUNT:
            self.grow(2 * len(self.samples))
        return can_double

    def compute_fill(self, indices: Sequence[int]) -> float:
        return sum(self.lengths[index] for index in indices) / self._capacity

    def split(self, indices: Sequence[int]) -> tuple[list[T], list[T]]:
        """Return the samples at the sorted `indices`, and the others."""
        unselected = self.samples.copy()
        return [unselected.pop(index) for index in reversed(indices)][::-1], unselected


def take_pack[T: Packable](
    samples: Iterator[T], capacity: int, balances_cost: bool, buffered_count: int = 0
) -> tuple[list[T], list[T]]:
    """Return one pack, and the samples that were read but not selected, oldest first.

    The oldest sample is always selected, so a sample waits for at most one pack for each sample that is ahead of it.

    Args:
        samples: Those that earlier packs left, and then new ones.
        capacity: The tokens of a full pack.
        balances_cost: Whether to aim at the mean cost too.
        buffered_count: How many samples earlier packs left. Balancing needs them all, because the oldest may be of
            one kind, whose cost is not the mean.
    """
    if not balances_cost:
        return _take_full_pack(samples, capacity)
    candidates = _Candidates(samples, capacity)
    candidates.grow(min(max(buffered_count, _MIN_CANDIDATE_COUNT), _MAX_CANDIDATE_COUNT))
    if sum(candidates.lengths) > capacity and (chosen := _choose_balanced_pack(candidates, capacity)):
        return candidates.split(chosen)
    unread = iter(candidates.samples)
    pack, unselected = _take_full_pack(chain(unread, samples), capacity)
    return pack, [*unselected, *unread]


def _take_full_pack[T: Packable](samples: Iterator[T], capacity: int) -> tuple[list[T], list[T]]:
    candidates = _Candidates(samples, capacity)
    candidates.grow(_MIN_CANDIDATE_COUNT)
    while True:
        chosen = choose_pack(candidates.lengths, capacity) if candidates.samples else []
        if candidates.compute_fill(chosen) >= _TARGET_FILL or not candidates.try_doubling():
            return candidates.split(chosen)


def _choose_balanced_pack[T: Packable](candidates: _Candidates[T], capacity: int) -> list[int] | None:
    """Return None if the cost hardly depends on the choice."""
    while True:
        balancer = CostBalancer(candidates.lengths, [sample.cost for sample in candidates.samples], capacity)
        if balancer.cost_deviation < _MIN_COST_DEVIATION:
            return None
        count = min(round(_CANDIDATES_PER_COST_DEVIATION * balancer.cost_deviation), _MAX_BALANCING_CANDIDATE_COUNT)
        if candidates.can_grow and count > 1.1 * len(candidates.samples):
            candidates.grow(count)
            continue
        chosen = balancer.choose_pack(lambda: choose_pack(candidates.lengths, capacity))
        shortfall = balancer.required_fill - candidates.compute_fill(chosen)
        if shortfall <= _MAX_FILL_SHORTFALL or not candidates.try_doubling():
            return chosen


def choose_pack(lengths: Sequence[int], capacity: int) -> list[int]:
    """Return the indices of a pack that reaches `_TARGET_FILL`, or else of the fullest pack.

    `lengths` is oldest first. `lengths[0]` is always selected, which bounds each sample's time in the buffer.
    Long samples are preferred, which keeps the short ones for the gaps of later packs.
    """
    remaining_tokens = capacity - lengths[0]
    # Many short samples need no search until the pack is nearly full.
    greedy_count = 1
    while (
        len(lengths) - greedy_count > _MAX_CANDIDATE_COUNT and remaining_tokens - lengths[greedy_count] >= capacity // 4
    ):
        remaining_tokens -= lengths[greedy_count]
        greedy_count += 1
    # Subset sums as bit sets: bit n of sums[k] says that some of the first k candidates total n.
    capacity_mask = (1 << remaining_tokens + 1) - 1
    target_total = remaining_tokens - (1 - _TARGET_FILL) * capacity
    candidates = sorted(
        (index for index in range(greedy_count, len(lengths)) if lengths[index] <= remaining_tokens),
        key=lambda index: -lengths[index],
    )
    sums = [1]
    for index in candidates:
        if sums[-1].bit_length() - 1 >= target_total:
            break
        sums.append((sums[-1] | sums[-1] << lengths[index]) & capacity_mask)
    total = sums[-1].bit_length() - 1
    chosen = []
    for count in range(len(sums) - 1, 0, -1):
        if not sums[count - 1] >> total & 1:
            chosen.append(candidates[count - 1])
            total -= lengths[chosen[-1]]
    return [*range(greedy_count), *sorted(chosen)]


def iter_packs[T: Packable](samples: Iterator[T], capacity: int, balances_cost: bool) -> Iterator[list[T]]:
    """Yield the packs that a loader makes of `samples`."""
    buffer: deque[T] = deque()

    def iter_buffer_then_stream() -> Iterator[T]:
        while buffer:
            yield buffer.popleft()
        for sample in samples:  # noqa: UP028 - `yield from` would close the stream with this generator.
            yield sample

    while True:
        pack, unselected = take_pack(iter_buffer_then_stream(), capacity, balances_cost, len(buffer))
        if not pack:
            return
        buffer.extendleft(reversed(unselected))
        yield pack
