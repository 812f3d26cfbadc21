"""Arithmetic on how often each sample of a source was read, at a cost that follows the number of index ranges."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

#: Rows of `(start, stop, count)`. The count of a sample is the sum over the rows that contain its index.
type ReadCounts = NDArray[np.int64]
#: The samples `start` to `stop` of a source.
type Run = tuple[int, int]

_STORED_DTYPE = "<i8"


def make_counts(runs: Sequence[Run] | NDArray[np.int64], count: int) -> ReadCounts:
    bounds = np.asarray(runs, np.int64).reshape(-1, 2)
    return np.column_stack([bounds, np.full(len(bounds), count)])


def encode_counts(counts: ReadCounts) -> bytes:
    """Return bytes whose concatenation encodes the sum of the counts."""
    return counts.astype(_STORED_DTYPE).tobytes()


def decode_counts(data: bytes) -> ReadCounts:
    return np.frombuffer(data, _STORED_DTYPE).reshape(-1, 3)


def sum_counts(terms: Iterable[ReadCounts]) -> ReadCounts:
    """Return the sum as the fewest sorted, disjoint rows with a nonzero count."""
    rows = np.concatenate([make_counts([], 0), *terms])
    bounds, bound_indices = np.unique(rows[:, :2].ravel(), return_inverse=True)
    steps = np.zeros(len(bounds), np.int64)
    np.add.at(steps, bound_indices, np.outer(rows[:, 2], (1, -1)).ravel())
    bounds, totals = bounds[steps != 0], np.cumsum(steps[steps != 0])
    return np.column_stack([bounds[:-1], bounds[1:], totals[:-1]])[totals[:-1] != 0]


def find_count_range(counts: ReadCounts, samples: Run) -> tuple[int, int]:
    """Return the lowest and the highest count among `samples`. `counts` is a result of `sum_counts`."""
    lengths = np.diff(counts[:, :2].clip(*samples)).ravel()
    values = counts[lengths > 0, 2].tolist()
    if not values or lengths.sum() < samples[1] - samples[0]:
        values.append(0)
    return min(values), max(values)


def compute_deficits(counts: ReadCounts, samples: Run, target_count: int) -> ReadCounts:
    """Return the reads that bring `samples` to `target_count`, and all other samples to 0."""
    return sum_counts([make_counts([samples], target_count), counts * (1, 1, -1)])


def divide_deficits(
    deficits: ReadCounts, worker_indices: Sequence[int], worker_count: int, first_worker: int
) -> Iterator[list[list[Run]]]:
    """Yield each pass over the samples that have a deficit, as the runs of each of `worker_indices`.

    The samples with the highest deficit are in every pass, and those with a deficit of 1 only in the last. Each worker
    gets an equal, contiguous part of a pass. The remainders are assigned round-robin, starting at `first_worker`.
    """
    levels = np.unique(deficits[:, 2]).tolist()
    for level, lower_level in reversed(list(zip(levels, [0, *levels], strict=False))):
        runs = deficits[deficits[:, 2] >= level, :2]
        end_offsets = np.cumsum(runs[:, 1] - runs[:, 0])
        part_size, remainder = divmod(int(end_offsets[-1]), worker_count)
        for _ in range(level - lower_level):
            part_indices = [(index - first_worker) % worker_count for index in worker_indices]
            yield [
                _slice_runs(
                    runs, end_offsets, *(part * part_size + min(part, remainder) for part in (index, index + 1))
                )
                for index in part_indices
            ]
            first_worker += remainder


def _slice_runs(runs: NDArray[np.int64], end_offsets: NDArray[np.int64], start: int, stop: int) -> list[Run]:
    """Return the items `start` to `stop` of the concatenation of `runs`, whose cumulative lengths are `end_offsets`."""
    if start == stop:
        return []
    first, last = np.searchsorted(end_offsets, (start, stop - 1), side="right")
    selected = runs[first : last + 1].copy()
    selected[0, 0] = runs[first, 1] - (end_offsets[first] - start)
    selected[-1, 1] = runs[last, 1] - (end_offsets[last] - stop)
    return [(run_start, run_stop) for run_start, run_stop in selected.tolist()]


def count_reads(counts: ReadCounts) -> int:
    return int((counts[:, 1] - counts[:, 0]) @ counts[:, 2])
