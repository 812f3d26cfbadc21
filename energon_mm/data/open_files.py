"""A bound on the files that one process keeps open for the sources of a blend."""

import resource
from collections import OrderedDict
from collections.abc import Iterable

from megatron.energon import SavableDataset

from energon_mm.data.energon_internals import (
    BaseIndexedDatasetFactory,
    DatasetSampler,
    find_sampler,
    watch_sample_reads,
    wrap_built_dataset,
)

_MAX_OPEN_FILES = 512
# A shard and its index.
_FILES_PER_SLICE = 2


def limit_open_files(factories: Iterable[BaseIndexedDatasetFactory]) -> None:
    """Close the files of the least recently read local sources, which Energon would keep open for every source."""
    limiter = _OpenFileLimiter(min(_MAX_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2))
    for factory in factories:
        if factory.path.is_local():
            wrap_built_dataset(factory, limiter.attach)


class _OpenFileLimiter:
    def __init__(self, max_file_count: int) -> None:
        self._max_file_count, self._file_count = max_file_count, 0
        #: An upper bound for each sampler with open files, least recently read first.
        self._file_counts: OrderedDict[DatasetSampler, int] = OrderedDict()

    def attach(self, dataset: SavableDataset) -> SavableDataset:
        sampler = find_sampler(dataset)
        watch_sample_reads(dataset, lambda _: self._record_read(sampler))
        return dataset

    def _record_read(self, sampler: DatasetSampler) -> None:
        previous_count = self._file_counts.pop(sampler, 0)
        count = min(previous_count + _FILES_PER_SLICE, _FILES_PER_SLICE * sampler.parallel_slice_iters)
        self._file_count += count - previous_count
        while self._file_count > self._max_file_count and self._file_counts:
            oldest_sampler, oldest_count = self._file_counts.popitem(last=False)
            oldest_sampler.close()  # Its next read opens its files again.
            self._file_count -= oldest_count
        self._file_counts[sampler] = count
