"""The samples that a worker reads before its own partition of a source, after a change of topology or blend."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from energon_mm.data.energon_internals import (
    BaseWrapperDataset,
    DatasetSampler,
    FlexState,
    RawSampleData,
    read_sample_at,
)
from energon_mm.data.state.read_counts import Run

#: The runs of each pass of one worker. Each pass replaces one pass of Energon's sampler, and may be empty.
type Backlog = list[list[Run]]

_CURSOR_KEY = "backlog_cursor"


class _Cursor(NamedTuple):
    pass_index: int = 0
    #: How many runs of that pass were opened, and the unread part of those that are not finished.
    opened_run_count: int = 0
    open_runs: tuple[Run, ...] = ()


def list_unread_runs(backlog: Backlog, sampler_state: Mapping[str, object] | None) -> list[Run]:
    """Return what is left of `backlog` in a saved state of a `BacklogSampler`, or before the start for None."""
    cursor = _read_cursor(sampler_state or {})
    later_runs = list(chain.from_iterable(backlog[cursor.pass_index :]))
    return [*cursor.open_runs, *later_runs[cursor.opened_run_count :]]


def _read_cursor(state: Mapping[str, object]) -> _Cursor:
    return _Cursor._make(state.get(_CURSOR_KEY, _Cursor()))  # type: ignore[arg-type]


class BacklogSampler(BaseWrapperDataset):
    """Reads the worker's backlog, and from then on is Energon's sampler. Its state is the sampler's, with a cursor."""

    def __init__(self, sampler: DatasetSampler) -> None:
        super().__init__(sampler, worker_config=sampler.worker_config)
        #: One for each worker of the rank. They are set before the workers start.
        self.backlogs: Sequence[Backlog] = [[]] * sampler.worker_config.safe_num_workers
        self._cursor = _Cursor()

    def _get_backlog(self) -> Backlog:
        return self.backlogs[self.worker_config.rank_worker_id()]

    def __iter__(self) -> Iterator[RawSampleData]:
        backlog = self._get_backlog()
        if self._cursor.pass_index == len(backlog):
            return iter(self.dataset)
        return self._iter_pass(backlog[self._cursor.pass_index])

    def _iter_pass(self, runs: list[Run]) -> Iterator[RawSampleData]:
        """Interleave as many runs as Energon does. The order depends only on the cursor."""
        sampler = self.dataset
        pass_index, opened_count, open_runs = self._cursor
        while open_runs or opened_count < len(runs):
            added_runs = runs[opened_count : opened_count + sampler.parallel_slice_iters - len(open_runs)]
            opened_count, candidates = opened_count + len(added_runs), [*open_runs, *added_runs]
            seed = sum(start for start, _ in candidates) + opened_count
            index, stop = candidates.pop(int(random.Random(seed).random() * len(candidates)))
            open_runs = (*candidates, (index + 1, stop)) if index + 1 < stop else tuple(candidates)
            sample = read_sample_at(sampler, index)
            self._cursor = _Cursor(pass_index, opened_count, open_runs)
            if sample.data is not None:  # Otherwise the dataset excludes it.
                yield sample
        self._cursor = _Cursor(pass_index + 1)

    def worker_has_samples(self) -> bool:
        # This stays true after the backlog, whose last samples may still be in the shuffle buffer.
        return bool(self._get_backlog()) or self.dataset.worker_has_samples()

    def len_worker(self, worker_idx: int | None = None) -> int:
        return self.dataset.len_worker(worker_idx)

    def reset_state_own(self) -> None:
        self._cursor = _Cursor()

    def save_state(self) -> FlexState:
        return FlexState({**self.dataset.save_state(), _CURSOR_KEY: tuple(self._cursor)})

    def restore_state(self, state: FlexState) -> None:
        self.dataset.restore_state(state)
        self._cursor = _read_cursor(state)

    def config(self) -> dict[str, object]:
        return self.dataset.config()
