"""The Energon datasets behind `data.path`."""

from dataclasses import replace
from functools import partial

from megatron.energon import ShuffleBufferDataset, WorkerConfig, load_dataset, reraise_exception
from megatron.energon.epathlib import EPath

from energon_mm.core.config import DataConfig
from energon_mm.core.errors import ConfigError, get_first_line
from energon_mm.core.splits import SPLITS
from energon_mm.data.energon_internals import (
    BaseIndexedDatasetFactory,
    EmptyDatasetError,
    LoadedDataset,
    LoadedDatasetList,
    get_empty_dataset_path,
    partition_among_workers,
    replicate_on_workers,
    wrap_built_dataset,
)
from energon_mm.data.open_files import limit_open_files

#: Workers read runs of this many samples, from several offsets at once, which shuffles beyond the buffer.
RUN_LENGTH = 64


class EmptySplitError(ConfigError):
    """The data has no samples in the requested split."""


def build_worker_config(
    data: DataConfig, rank: int = 0, world_size: int = 1, workers: int | None = None
) -> WorkerConfig:
    return WorkerConfig(
        rank=rank,
        world_size=world_size,
        num_workers=data.workers if workers is None else workers,
        seed_offset=data.seed,
        global_error_handler=reraise_exception,
    )


def open_train_sources(data: DataConfig, rank: int, world_size: int) -> tuple[LoadedDatasetList, WorkerConfig]:
    """Return the training sources, and the worker config that they are divided by.

    A worker with no sample of some source would train on other blend weights. So the worker count is lowered if that
    gives each a sample, and otherwise every worker reads the whole source.
    """
    worker_config = build_worker_config(data, rank, world_size)
    sources = open_split(data.path, "train", worker_config, shuffle=True)
    sizes = [len(source.dataset) for source in sources.datasets if source.weight != 0]
    if sum(sizes) < world_size:
        raise ConfigError(
            f"{data.path} has too few training samples, {sum(sizes):,}, for {world_size:,} data-parallel ranks; "
            "add data, or use fewer ranks"
        )
    max_workers = min((size for size in sizes if size >= world_size), default=sum(sizes)) // world_size
    if max_workers < data.workers:
        worker_config = build_worker_config(data, rank, world_size, max_workers)
        sources = open_split(data.path, "train", worker_config, shuffle=True)
    for source in sources.datasets:
        if is_replicated(source, worker_config):
            replicate_on_workers(source.dataset)
        _shuffle_each_pass(source.dataset, data.shuffle_buffer // len(sources.datasets))
    return sources, worker_config


def is_replicated(source: LoadedDataset, worker_config: WorkerConfig) -> bool:
    """Return whether every worker reads the whole of a training source."""
    worker_count = worker_config.logical_worker_count()
    if source.repetitions is None:
        return _count_samples(source.dataset) < worker_count
    return source.repetitions >= worker_count and len(source.dataset) < worker_config.world_size


def get_worker_repetitions(source: LoadedDataset, worker_config: WorkerConfig) -> float | None:
    """Return how often each worker repeats its part of a training source in one epoch."""
    if source.repetitions is not None and is_replicated(source, worker_config):
        return source.repetitions / worker_config.logical_worker_count()
    return source.repetitions


def share_repetitions(sources: list[LoadedDataset], worker_config: WorkerConfig) -> list[LoadedDataset]:
    """Return the training sources with the repetitions of one worker."""
    return [replace(source, repetitions=get_worker_repetitions(source, worker_config)) for source in sources]


def count_split_samples(data: DataConfig, split: str) -> int:
    """Return the sample count of one pass over every source of `split`. Raise `EmptySplitError` if it has none."""
    sources = open_split(data.path, split, build_worker_config(data, workers=0), shuffle=False).datasets
    return sum(
        round(_count_samples(source.dataset) * (source.repetitions or 1)) for source in sources if source.weight != 0
    )


def _shuffle_each_pass(factory: BaseIndexedDatasetFactory, buffer_size: int) -> None:
    """Shuffle before repeating. In Energon's order, a sample may come twice before another comes once."""
    if buffer_size > 1:
        shuffle = partial(ShuffleBufferDataset, size=buffer_size, worker_config=factory.worker_config)
        wrap_built_dataset(factory, shuffle)


def get_sample_range(factory: BaseIndexedDatasetFactory) -> tuple[int, int]:
    """Return the start and the stop of the source's indices, after its subset."""
    return factory.subset.compute_subset(len(factory)) if factory.subset else (0, len(factory))


def _count_samples(factory: BaseIndexedDatasetFactory) -> int:
    start, stop = get_sample_range(factory)
    return stop - start


def open_split(path: str, split: str, worker_config: WorkerConfig, shuffle: bool) -> LoadedDatasetList:
    """Return the sources of `split`, or raise a one-line `ConfigError`."""
    if split not in SPLITS:
        raise ConfigError(f"unknown split {split!r}; use {', '.join(SPLITS)}")
    sources = _load_sources(path, split, worker_config, shuffle)
    for source in sources.datasets:
        partition_among_workers(source.dataset)
    limit_open_files(source.dataset for source in sources.datasets)
    return sources


def _load_sources(path: str, split: str, worker_config: WorkerConfig, shuffle: bool) -> LoadedDatasetList:
    try:
        _require_dataset(path, split)
        order = {"max_samples_per_sequence": RUN_LENGTH} if shuffle else {}
        return load_dataset(path).get_datasets(
            training=shuffle, split_part=split, worker_config=worker_config, decoder=None, **order
        )
    except ConfigError:
        raise
    except Exception as error:  # Energon reports bad metadata with assertions and many other types.
        if isinstance(error, EmptyDatasetError) and path.endswith((".yaml", ".yml")):
            raise ConfigError(
                f"{path} lists {get_empty_dataset_path(error)}, which has no {split} samples; "
                f"remove it from {split}, or convert it with a --split that gives some"
            ) from None
        is_absent = isinstance(error, EmptyDatasetError) or (
            isinstance(error, KeyError | AssertionError) and repr(split) in str(error)
        )
        if is_absent:
            raise EmptySplitError(f"{path} has no {split} samples; convert it with a --split that gives some") from None
        raise ConfigError(
            f"data.path {path} cannot be opened: {type(error).__name__}: {get_first_line(error)}"
        ) from error


def _require_dataset(path: str, split: str) -> None:
    location = EPath(path)
    if location.is_file():
        if path.endswith((".yaml", ".yml")):
            return
        if not path.endswith(".jsonl") or not EPath(f"{path}.idx").is_file():
            raise ConfigError(f"data.path {path} is not an Energon dataset; make one with `energon-mm convert`")
        if split != "train":  # Energon would serve the training rows.
            raise EmptySplitError(f"{path} is one file, so it has no {split} samples; name splits in a blend file")
    elif not location.is_dir():
        raise ConfigError(f"data.path {path} does not exist; make it with `energon-mm convert`")
    elif not (location / ".nv-meta").is_dir():
        raise ConfigError(f"data.path {path} is not prepared; use `energon-mm convert`, or `energon prepare` on tars")
