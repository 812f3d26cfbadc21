"""Every use of Energon's private API: its undocumented modules, its underscore names, and patches of its objects.

pyproject.toml bounds Energon's version, and tests/data/test_energon_internals.py has a test for each use.
"""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import megatron.energon
import numpy as np
import torch
from megatron.energon import BaseWebdatasetFactory, MapDataset, RestoreKey, Sample, SavableDataset, WorkerConfig
from megatron.energon.dataloader import PinMemoryThread
from megatron.energon.dataloader.asynchronous.base import WorkerExitedError
from megatron.energon.dataloader.dataloader import RankState, WorkerCheckpoint
from megatron.energon.dataloader.workers.base_worker import WorkerState
from megatron.energon.epathlib import EPath
from megatron.energon.errors import FatalSampleError
from megatron.energon.flavors.base_indexed_dataset import BaseIndexedDatasetFactory
from megatron.energon.flavors.common.dataset_sampler import DatasetSampler, RawSampleData, SliceState
from megatron.energon.flavors.common.manifest.empty_dataset_error import EmptyDatasetError
from megatron.energon.flavors.common.manifest.sharder import Sharder
from megatron.energon.flavors.common.manifest.types import ShardInfo
from megatron.energon.flavors.common.manifest.write import write_manifest_dataset_metadata
from megatron.energon.flavors.common.sample_record import IndexedRestoreKey
from megatron.energon.flavors.webdataset.indexing import SqliteIndexWriter
from megatron.energon.flavors.webdataset.itar import ITarFile
from megatron.energon.flavors.webdataset.prepare import IndexSample, IndexSamplePart
from megatron.energon.recipe.loader_interface import LoadedDataset, LoadedDatasetList
from megatron.energon.rng import FeistelPermutation, SystemRngState
from megatron.energon.state import FlexState
from megatron.energon.wrappers.base import BaseWrapperDataset, WrappedRestoreKey
from numpy.typing import NDArray

from energon_mm.transport.flat_buffer import pin_tensor

#: The names that other modules use as they are.
__all__ = [
    "BaseIndexedDatasetFactory",
    "BaseWrapperDataset",
    "DatasetSampler",
    "EmptyDatasetError",
    "FatalSampleError",
    "FlexState",
    "IndexSample",
    "IndexSamplePart",
    "LoadedDataset",
    "LoadedDatasetList",
    "RankState",
    "RawSampleData",
    "ShardInfo",
    "SqliteIndexWriter",
    "WorkerExitedError",
    "WrappedRestoreKey",
    "write_manifest_dataset_metadata",
]

#: A sample as a reader returns it: its parts by name, and Energon's `__key__`, `__sources__` and `__restore_key__`.
type RawSample = dict[str, Any]

# tarfile lists every member that it has read. Energon keeps shards open and never uses the list, which would
# grow by half a kilobyte for each file that a worker reads.
ITarFile.members = property(lambda shard: [], lambda shard, members: None)

_STORAGE_CLIENT_SLOT = EPath.fs


def _resolve_storage_clients_again() -> None:
    """Give each `EPath` of a forked process a storage client of that process.

    An inherited client shares its open connections with the parent and the other workers, so one process can
    receive the response to another's request.
    """

    @cache
    def resolve_client(profile: str) -> object:
        # A `dss` path uses the client of its cache directory.
        url = os.environ["NVDATASET_CACHE_DIR"] if profile == "dss" else f"msc://{profile}/"
        return _STORAGE_CLIENT_SLOT.__get__(EPath(url))

    EPath.fs = property(lambda path: resolve_client(path.profile), _STORAGE_CLIENT_SLOT.__set__)


os.register_at_fork(after_in_child=_resolve_storage_clients_again)


def register_fallback_sample_type(sample_type: type) -> None:
    """If a dataset.yaml names a module that is missing, Energon looks for the class in its own package."""
    setattr(megatron.energon, sample_type.__name__, sample_type)


def get_empty_dataset_path(error: EmptyDatasetError) -> str:
    """Return the path of the dataset that raised `error`, which its message omits."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_locals.get("path", "a dataset"))


def wrap_built_dataset(factory: BaseIndexedDatasetFactory, wrap: Callable[[SavableDataset], SavableDataset]) -> None:
    """Apply `wrap` to the dataset that `factory` builds, below Energon's repeat and blend stages."""
    build = factory.build
    factory.build = lambda **options: wrap(build(**options))


def wrap_sample_loader(
    factory: BaseIndexedDatasetFactory, wrapper: Callable[[Callable[[RawSample], Sample], RawSample], Sample]
) -> None:
    """Make `factory` load each sample with `wrapper(original_loader, raw_sample)`."""
    factory.load_sample = partial(wrapper, factory.load_sample)


def wrap_sample_restore(
    dataset: MapDataset, wrapper: Callable[[Callable[[RestoreKey], Sample], RestoreKey], Sample]
) -> None:
    """Make `dataset` restore each sample with `wrapper(original_restore, restore_key)`."""
    dataset.restore_sample = partial(wrapper, dataset.restore_sample)


def find_sampler(dataset: SavableDataset) -> DatasetSampler:
    """Return the sampler of a dataset that a factory built."""
    return dataset._find_wrapped_dataset(DatasetSampler)


def wrap_sampler(factory: BaseIndexedDatasetFactory, wrap: Callable[[DatasetSampler], SavableDataset]) -> None:
    """Apply `wrap` to the sampler that `factory` builds, below the stages that load and shuffle its samples."""

    def replace_sampler(dataset: SavableDataset) -> SavableDataset:
        parent = dataset if isinstance(dataset, MapDataset) else dataset._find_wrapped_dataset(MapDataset)
        parent.datasets = (wrap(parent.dataset),)
        return dataset

    wrap_built_dataset(factory, replace_sampler)


def read_sample_at(sampler: DatasetSampler, index: int) -> RawSampleData:
    return sampler._get_sample(index)


class _PartitionSharder(Sharder):
    """Energon's partitions. Its own method loops over the workers of all ranks, in Python, for every source."""

    @classmethod
    def split_samples_to_workers(
        cls, start_samples: int, end_samples: int, worker_config: WorkerConfig, *, rotation_offset: int = 0
    ) -> list[tuple[int, int]]:
        worker_count, local_count = worker_config.logical_worker_count(), worker_config.safe_num_workers
        size, remainder = divmod(end_samples - start_samples, worker_count)
        sizes = size + ((_compute_remainder_order(worker_count) - rotation_offset) % worker_count < remainder)
        first_worker = worker_config.rank * local_count
        start = start_samples + int(sizes[:first_worker].sum())
        return list(pairwise(accumulate(sizes[first_worker : first_worker + local_count].tolist(), initial=start)))


@cache
def _compute_remainder_order(worker_count: int) -> NDArray[np.intp]:
    return np.argsort(Sharder._generalized_bit_reversal(worker_count))


class _ReplicatingSharder(Sharder):
    @classmethod
    def shard_workers(
        cls, shards: Sequence[ShardInfo], worker_config: WorkerConfig, **options: object
    ) -> Sequence[Sequence[int]]:
        # Each sample is a slice of its own, so each worker's seed gives it another order.
        options["max_samples_per_sequence"] = 1
        offsets = super().shard_workers(shards, WorkerConfig(rank=0, world_size=1, num_workers=0), **options)
        return offsets * worker_config.safe_num_workers


def partition_among_workers(factory: BaseIndexedDatasetFactory) -> None:
    """Divide the samples of a source as Energon does, but faster on many ranks."""
    factory.shard_workers = _PartitionSharder.shard_workers


def replicate_on_workers(factory: BaseIndexedDatasetFactory) -> None:
    """Give every worker all samples of a source, where Energon would divide them among the workers."""
    factory.shard_workers = _ReplicatingSharder.shard_workers


def compute_slice_offsets(
    factory: BaseIndexedDatasetFactory, worker_config: WorkerConfig, preceding_sample_count: int, is_replicated: bool
) -> Sequence[Sequence[int]]:
    """Return the `workers_slice_offsets` of a sampler on any rank, for a source that follows others in its blend."""
    shards = factory.shards if factory.filter_view is None else factory.filter_view.filtered_shards
    return (_ReplicatingSharder if is_replicated else _PartitionSharder).shard_workers(
        factory._slice_shards(shards),
        worker_config,
        max_samples_per_sequence=factory._slice_max_samples_per_sequence(),
        rotation_offset=preceding_sample_count % worker_config.logical_worker_count(),
        subset=factory.subset,
    )


def open_local_shards_directly(factory: BaseIndexedDatasetFactory) -> None:
    """Energon reads through the Multi-Storage Client, which records metrics for each read of a local file too."""
    if not isinstance(factory, BaseWebdatasetFactory) or not factory.path.is_local():
        return
    build_reader, directory = factory._build_reader, factory.path.local_path()

    def build_direct_reader(**options: object) -> object:
        reader = build_reader(**options)
        reader.tar_filepaths = [directory / name for name in reader.tar_filenames]
        return reader

    factory._build_reader = build_direct_reader


@contextmanager
def open_sample_reader(factory: BaseIndexedDatasetFactory) -> Iterator[Callable[[int], RawSample | None]]:
    """Yield a function from an index in the split to its sample, or to None if the dataset excludes that sample."""
    with closing(factory._build_reader(parallel_shard_iters=1, part_filter=factory.part_filter)) as reader:
        yield reader.__getitem__


def watch_sample_reads(dataset: SavableDataset, after_read: Callable[[int], None]) -> range:
    """Call `after_read` with the index of each sample read, even if the read fails. Return the rank's indices."""
    sampler = find_sampler(dataset)
    read_by_index, read_from_slice = sampler._get_sample, sampler._next_slice_sample

    def read_and_notify(index: int, read: Callable[..., RawSampleData], *arguments: object) -> RawSampleData:
        try:
            return read(*arguments)
        finally:
            after_read(index)

    sampler._get_sample = lambda index: read_and_notify(index, read_by_index, index)
    if sampler._sequential_reader is not None:  # Other readers read their slices by index.
        sampler._next_slice_sample = lambda slot, state: read_and_notify(state.current, read_from_slice, slot, state)
    offsets = sampler.workers_slice_offsets
    return range(min(worker[0] for worker in offsets), max(worker[-1] for worker in offsets))


def take_carried_over_samples(samples: Iterator[Sample]) -> list[Sample]:
    """Remove the samples that earlier packs left from the argument of `select_next_pack`, and return them.

    Taking hundreds of them through the iterator, for each pack, costs more than the selection.
    """
    return samples.carryover_buffer.flush()[0]  # type: ignore[attr-defined]


class PayloadPinningThread(PinMemoryThread):
    """Pins the `payload` of each prefetched batch in the background, so the training thread only starts its copy."""

    def _pin_memory(self, sample: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if "payload" in sample:
            sample["payload"] = pin_tensor(sample["payload"], self._device)
        return sample


def list_state_types() -> list[type]:
    """Return Energon's dataclasses that the saved position of a loader may hold."""
    restore_keys = [cls for cls in _iter_subclasses(RestoreKey) if cls.__module__.startswith("megatron.energon.")]
    return [RankState, WorkerCheckpoint, WorkerState, SystemRngState, SliceState, *restore_keys]


def _iter_subclasses(base: type) -> Iterator[type]:
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        # `dataclass(slots=True)` replaces a class, and the original may not be collected yet.
        if getattr(sys.modules[subclass.__module__], subclass.__name__, None) is subclass:
            yield subclass
            yield from _iter_subclasses(subclass)


def mark_workers_exhausted(position: RankState, is_last_output: Callable[[RestoreKey], bool]) -> None:
    """Keep a worker whose last output is prefetched from starting another pass when `position` is restored."""
    for worker in position.workers:
        if worker.state is not None and any(is_last_output(key.inner) for key in worker.prefetched_restore_keys):
            worker.state.exhausted = True


class SamplerPosition(NamedTuple):
    """One worker's position in one source."""

    state: FlexState
    #: The samples that were read and wait in the shuffle buffer.
    shuffled_indices: list[int]
    #: The samples that were encoded, and wait in the packing buffer or in a prefetched batch.
    encoded_indices: list[int]


#: The child that leads to a sampler, at each blend or concatenation above it.
type _BranchPath = tuple[int, ...]


def list_sampler_positions(worker: WorkerCheckpoint) -> list[SamplerPosition]:
    """Return the position of each sampler of a started worker, in the order of Energon's chain."""
    nodes = list(_iter_state_nodes(worker.state.dataset, ()))
    samplers = {path: SamplerPosition(node, [], []) for path, node in nodes if node["__class__"] == "DatasetSampler"}
    encoded_keys: list[tuple[_BranchPath, list[RestoreKey]]] = [((), worker.prefetched_restore_keys)]
    for path, node in nodes:
        if "_active_buffer" in node:
            for sampler_path, index in _iter_key_indices(node["_active_buffer"]["_restore_keys"], path):
                samplers[sampler_path].shuffled_indices.append(index)
        elif "_carryover_buffer" in node:
            encoded_keys.append((path, node["_carryover_buffer"]["_restore_keys"]))
    for path, keys in encoded_keys:
        for sampler_path, index in _iter_key_indices(keys, path):
            samplers[sampler_path].encoded_indices.append(index)
    return list(samplers.values())


def _iter_state_nodes(node: FlexState, path: _BranchPath) -> Iterator[tuple[_BranchPath, FlexState]]:
    yield path, node
    children = node.get("datasets", ())
    for index, child in enumerate(children):
        yield from _iter_state_nodes(child, (*path, index) if len(children) > 1 else path)


def _iter_key_indices(
    key: RestoreKey | Sequence[RestoreKey] | None, path: _BranchPath
) -> Iterator[tuple[_BranchPath, int]]:
    if isinstance(key, IndexedRestoreKey):
        yield path, key.index
    elif isinstance(key, RestoreKey):
        yield from _iter_key_indices(key.inner, (*path, key.dataset_idx) if hasattr(key, "dataset_idx") else path)
    else:
        for item in key or ():
            yield from _iter_key_indices(item, path)


def list_sampler_reads(
    state: FlexState, slice_offsets: Sequence[int], shuffle_over_epochs: int | None
) -> list[tuple[NDArray[np.int64], int]]:
    """Return rows of `(start, stop)` with a count for each array. Their sum is how often a sampler read each index."""
    offsets, pass_count = np.asarray(slice_offsets), shuffle_over_epochs or 1
    slice_count, opened_count = len(offsets) - 1, state["_pending_slices_offset"] or 0
    opened_slices = np.arange(opened_count)
    if shuffle_over_epochs is not None and 0 < opened_count < slice_count * pass_count:
        opened_slices = _permute(opened_slices, slice_count * pass_count, state["_pending_slices_seed"])
    opened_slices %= max(1, slice_count)
    unread = [(active.current, offsets[active.index + 1]) for active in state["_active_slice_state"] if active]
    return [
        (offsets[[0, -1]], state["_epoch_count"] * pass_count),
        (np.column_stack([offsets[opened_slices], offsets[opened_slices + 1]]), 1),
        (np.array(unread, np.int64), -1),
    ]


def _permute(indices: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Index Energon's permutation with an array. One index at a time takes seconds for a large source."""
    permutation, values = FeistelPermutation(size, seed), indices.astype(np.uint64)
    is_pending = np.ones(len(values), bool)
    while is_pending.any():
        values[is_pending] = permutation._permute_block(values[is_pending])
        is_pending = values >= size
    return values.astype(np.int64)
