"""Detects shard files that change while a loader reads them."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from megatron.energon import SavableDataset
from megatron.energon.epathlib import EPath

from energon_mm.core.errors import DataError
from energon_mm.data.energon_internals import BaseIndexedDatasetFactory, watch_sample_reads, wrap_built_dataset

# A local file is checked after every sample. In an object store each check is a request.
_REMOTE_CHECK_INTERVAL_SECONDS = 10
_IO_THREAD_COUNT = 16
_SLOW_REQUEST_SECONDS, _GRACE_REQUEST_COUNT = 1e-3, 50


class FileStatus(NamedTuple):
    size: int
    #: Seconds since the epoch.
    modification_time: float


class ShardRange(NamedTuple):
    """The samples `start` to `stop` of one shard. `stop` is None for the whole shard."""

    name: str
    path: Path | EPath
    start: int
    stop: int | None


def get_file_status(path: Path | EPath) -> FileStatus | None:
    """Return None if the file does not exist."""
    try:
        if isinstance(path, Path):
            local = path.stat()
            return FileStatus(local.st_size, local.st_mtime)
        remote = path.stat()
    except FileNotFoundError:
        return None
    return FileStatus(remote.content_length, remote.last_modified.timestamp())


def map_in_threads[Argument, Result](
    function: Callable[[Argument], Result], arguments: Iterable[Argument]
) -> list[Result]:
    """Make one storage request for each argument, in threads once the storage proves slow. No thread outlives the call.

    On a local disk, threads take four times as long as one loop.
    """
    results: list[Result] = []
    pending, start = iter(arguments), time.monotonic()
    for argument in pending:
        results.append(function(argument))
        if time.monotonic() - start > _SLOW_REQUEST_SECONDS * (len(results) + _GRACE_REQUEST_COUNT):
            with ThreadPoolExecutor(_IO_THREAD_COUNT) as pool:
                results += pool.map(function, pending)
    return results


class ShardMonitor:
    """Records the status of this rank's shards when `factory` builds its dataset, and checks it after each read.

    Only the shards that the rank reads are touched, so the requests of all ranks add up to about one for each shard.
    """

    def __init__(self, factory: BaseIndexedDatasetFactory) -> None:
        self.source_name = str(factory.path)
        self.root: Path | EPath = factory.path.local_path() if factory.path.is_local() else factory.path
        if not factory.path.is_dir():  # A JSON Lines file is its own only shard.
            self.root = self.root.parent
        #: By the shard's index in the split.
        self.ranges: dict[int, ShardRange] = {}
        self._statuses: dict[int, FileStatus | None] = {}
        self._next_check_times: dict[int, float] = {}
        self._is_filtered = factory.filter_view is not None
        self._shards = factory.filter_view.filtered_shards if self._is_filtered else factory.shards
        self._first_indices = [0, *accumulate(shard.count for shard in self._shards)]
        wrap_built_dataset(factory, self._attach)

    def add_runs(self, runs: Iterable[tuple[int, int]]) -> None:
        """Monitor the shards of the samples `start` to `stop` of each run too."""
        for start, stop in runs:
            for index in range(self._find_shard(start), self._find_shard(stop - 1) + 1):
                self._extend_range(index, start - self._first_indices[index], stop - self._first_indices[index])
        added = [index for index in self.ranges if index not in self._statuses]
        statuses = map_in_threads(get_file_status, (self.ranges[index].path for index in added))
        self._statuses.update(zip(added, statuses, strict=True))

    def require_unchanged(self) -> None:
        map_in_threads(self._check_shard, self.ranges)

    def _attach(self, dataset: SavableDataset) -> SavableDataset:
        # A read that fails because the file changed is reported as that change.
        indices = watch_sample_reads(dataset, self._check_sample)
        self.add_runs([(indices.start, indices.stop)])
        return dataset

    def _check_sample(self, sample_index: int) -> None:
        shard_index = self._find_shard(sample_index)
        # Plain Energon can restore a sample of another rank.
        if shard_index in self.ranges and self._is_check_due(shard_index):
            self._check_shard(shard_index)

    def _find_shard(self, sample_index: int) -> int:
        return bisect_right(self._first_indices, sample_index) - 1

    def _extend_range(self, shard_index: int, start: int, stop: int) -> None:
        shard = self._shards[shard_index]
        if (start := max(0, start)) >= (stop := min(shard.count, stop)):
            return
        if known := self.ranges.get(shard_index):
            start, stop = min(start, known.start), max(stop, known.stop or shard.count)
        # A filter renumbers the samples, so their offsets in the file are unknown.
        bounds = (0, None) if self._is_filtered or stop - start == shard.count else (start, stop)
        self.ranges[shard_index] = ShardRange(shard.name, known.path if known else self.root / shard.name, *bounds)

    def _is_check_due(self, shard_index: int) -> bool:
        if isinstance(self.root, Path):
            return True
        if (now := time.monotonic()) < self._next_check_times.get(shard_index, 0):
            return False
        self._next_check_times[shard_index] = now + _REMOTE_CHECK_INTERVAL_SECONDS
        return True

    def _check_shard(self, shard_index: int) -> None:
        path = self.ranges[shard_index].path
        if (status := get_file_status(path)) != self._statuses[shard_index]:
            raise DataError(
                f"{path} was {'removed' if status is None else 'modified'} while the loader was reading it; "
                "write new data to another path, or build a new loader"
            )
