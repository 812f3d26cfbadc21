"""Reading the statistics of each split, in local processes or on a Ray cluster."""

import math
import os
import pickle
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import cache, partial

from tqdm import tqdm

from energon_mm.cli.check.statistics import SplitStatistics
from energon_mm.core.splits import SPLITS
from energon_mm.data.check_encoder import CheckEncoder, iter_sample_reports
from energon_mm.data.ray_pool import RayPool, open_ray_pool
from energon_mm.data.sources import EmptySplitError, count_split_samples

_MAX_DEFAULT_WORKER_COUNT = 32
# Each task opens every source, and a task whose worker dies starts again.
_MIN_TASK_SAMPLE_COUNT, _MAX_TASK_SAMPLE_COUNT = 100, 100_000
_TASKS_PER_WORKER = 4


def collect_statistics(
    encoder: CheckEncoder, requested_split: str | None, worker_count: int | None, ray_address: str | None
) -> dict[str, SplitStatistics]:
    """Return the statistics of `requested_split`, or of every split that has samples if it is None."""
    splits: dict[str, SplitStatistics] = {}
    with (
        open_ray_pool(ray_address, worker_count) if ray_address else nullcontext() as pool,
        tqdm(desc="Checking", unit=" samples", leave=False, disable=None) as progress,
    ):
        worker_count = worker_count or min(_MAX_DEFAULT_WORKER_COUNT, len(os.sched_getaffinity(0)))
        for split in [requested_split] if requested_split else SPLITS:
            statistics = SplitStatistics()
            try:
                if pool is None:
                    for reports in iter_sample_reports(encoder, split, worker_count):
                        statistics.add_samples(reports)
                        progress.update(len(reports))
                else:
                    for partition in _iter_partition_statistics(pool, encoder, split):
                        statistics.merge(partition)
                        progress.update(partition.sample_count)
            except EmptySplitError:
                if requested_split or (split == SPLITS[-1] and not splits):
                    raise
            if statistics.sources:
                splits[split] = statistics
    return splits


def _iter_partition_statistics(pool: RayPool, encoder: CheckEncoder, split: str) -> Iterator[SplitStatistics]:
    sample_count = count_split_samples(encoder.config.data, split)
    task_count = min(_TASKS_PER_WORKER * pool.worker_count, sample_count // _MIN_TASK_SAMPLE_COUNT)
    task_count = max(task_count, math.ceil(sample_count / _MAX_TASK_SAMPLE_COUNT), 1)
    check_partition = partial(_check_partition, pickle.dumps(encoder), split, task_count)
    with closing(pool.map(check_partition, range(task_count))) as partitions:
        yield from partitions


def _check_partition(pickled_encoder: bytes, split: str, partition_count: int, index: int) -> SplitStatistics:
    """Read the samples that rank `index` of `partition_count` ranks would."""
    statistics = SplitStatistics()
    for reports in iter_sample_reports(_load_encoder(pickled_encoder), split, 0, index, partition_count):
        statistics.add_samples(reports)
    return statistics


@cache
def _load_encoder(pickled_encoder: bytes) -> CheckEncoder:
    """A worker process loads the tokenizer once for all its tasks."""
    return pickle.loads(pickled_encoder)
