"""A resumable loader whose workers send compact batches, which are finished on the training device."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Self

import torch

from energon_mm.core.batch import Batch
from energon_mm.core.config import Config, DataConfig
from energon_mm.core.drops import DropCounts
from energon_mm.core.errors import ConfigError, DataError
from energon_mm.data.drops.datasets import DropReportingDataset
from energon_mm.data.energon_internals import PayloadPinningThread, mark_workers_exhausted
from energon_mm.data.ranks import resolve_rank
from energon_mm.data.sources import build_worker_config, open_split, open_train_sources, share_repetitions
from energon_mm.data.state.manager import StateManager
from energon_mm.data.state.schema import LoaderState
from energon_mm.data.task_encoder import MultimodalTaskEncoder
from energon_mm.data.worker_batches import Usage, WorkerBatch
from energon_mm.data.workers import WorkerPool
from energon_mm.pipeline.compact_batch import BatchBuffer
from energon_mm.pipeline.device_preprocessor import DevicePreprocessor
from energon_mm.pipeline.fingerprint import describe_encoding
from energon_mm.transport.flat_buffer import FlatTensorBuffer


class Loader:
    """An iterable of batches, and a context manager. The train split repeats forever, and the others are one pass.

    Attributes:
        usage: The totals `batches`, `samples`, `tokens`, `trained_tokens`, `capacity` and `wait_seconds`.
        drops: The samples `seen` by source, and those `dropped` by source and reason.
    """

    def __init__(
        self,
        encoder: MultimodalTaskEncoder,
        config: Config,
        split: str,
        rank: int,
        world_size: int,
        preprocessor: DevicePreprocessor,
    ) -> None:
        if not 0 <= rank < world_size:
            raise ConfigError(f"rank {rank} is outside a world of size {world_size}")
        self.encoder, self.config, self._preprocessor = encoder, config, preprocessor
        self.usage, self.drops = Usage(), DropCounts()
        self._has_started = False
        data, worker_encoder, is_training = config.data, encoder.clone_for_loader(config), split == "train"
        if is_training:
            sources, worker_config = open_train_sources(data, rank, world_size)
        else:
            worker_config = build_worker_config(data, rank, world_size)
            sources = open_split(data.path, split, worker_config, shuffle=False)
        self._state = StateManager(
            sources.datasets,
            worker_config,
            is_training,
            worker_encoder.shard_monitors,
            partial(_describe_settings, encoder, data, split),
        )
        if is_training:
            dataset = worker_encoder.build_train_datasets(
                datasets=share_repetitions(sources.datasets, worker_config),
                worker_config=worker_config,
                batch_size=data.batch_size,
                blend_mode=sources.blend_mode,
                blend_weight_unit=sources.blend_weight_unit,
            )
        else:
            dataset = worker_encoder.build_val_datasets(
                datasets=sources.datasets, worker_config=worker_config, batch_size=data.batch_size
            )
        dataset.assert_can_restore()
        self.drop_guard = worker_encoder.drop_tracker.guard
        worker_count, device = worker_config.num_workers, preprocessor.target.device
        self._workers: WorkerPool[WorkerBatch] = WorkerPool(
            DropReportingDataset(dataset, worker_encoder.drop_tracker),
            gc_collect_every_n_steps=100 if worker_count else 0,
            pin_memory=PayloadPinningThread(device) if worker_count and device.type == "cuda" else None,
        )

    @property
    def max_batches(self) -> int:
        """The batch count of one pass over this rank's data, if nothing is dropped or packed."""
        return len(self._workers)

    def __iter__(self) -> Iterator[Batch]:
        for buffer in self.iter_buffers():
            yield self._preprocessor(buffer, self.drops)

    def iter_buffers(self) -> Iterator[BatchBuffer]:
        """Yield the batches before their finish, when they are small enough to send to other ranks."""
        self._has_started = True
        outputs = iter(self._workers)
        while True:
            start_time = time.perf_counter()
            if (output := next(outputs, None)) is None:
                return
            self.usage.wait_seconds += time.perf_counter() - start_time
            self.drops.update(DropCounts.from_dict(output["drop_counts"]))
            for source in self.drops.dropped:  # The finish adds drops too.
                self.drop_guard.enforce(self.drops, source)
            if "payload" in output:
                self.usage.update(output["usage"])
                yield FlatTensorBuffer(output["layout"], output.pop("payload"))

    def save_state(self) -> LoaderState:
        """Return a dict of built-in types, from which a new loader continues with the next batch."""
        return self._state.save(self._workers.save_state_rank(), self.usage, self.drops)

    def is_own_state(self, state: Mapping[str, object]) -> bool:
        """Return whether `state` is of this rank, topology and blend, so that the other ranks' are not needed."""
        return self._state.is_own_state(state)

    def restore_state(
        self,
        state: Mapping[str, object] | Sequence[Mapping[str, object]],
        restart_hint: str = "leave out restore_state",
        *,
        allow_blend_change: bool = False,
        blend_hint: str = "allow_blend_change=True",
    ) -> None:
        """Continue from `state`. Call it once, before iterating.

        With the same ranks, workers and blend, the batches are those of an uninterrupted run. Otherwise they differ,
        but no sample is repeated or lost.

        Args:
            state: This rank's result of `save_state`, from this release or an earlier one. Or a list of those of all
                earlier ranks, which continues on any number of ranks and workers. Then give every rank the same list.
            restart_hint: How to restart the data from its beginning, for error messages.
            allow_blend_change: Accept other weights, repetitions and tags, and added or removed sources. The sources
                that stay keep their position.
            blend_hint: How to set `allow_blend_change`, for error messages.

        Raises:
            DataError: The data, the encoding, the batch size or the seed differ; the ranks or the workers differ from
                a single state's; or the list does not have one state of each rank.
        """
        if self._has_started:
            raise DataError("restore_state must come once, before iterating; build a new loader")
        try:
            position, self.usage, self.drops = self._state.restore(state, allow_blend_change, blend_hint)
        except DataError as error:
            raise DataError(f"{error}. Undo the change, or restart the data: {restart_hint}") from None
        self._has_started = True
        if position is not None:
            mark_workers_exhausted(position, DropReportingDataset.is_last_output)
            self._workers.restore_state_rank(position)

    def close(self) -> None:
        """Stop the workers."""
        self._workers.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _describe_settings(encoder: MultimodalTaskEncoder, data: DataConfig, split: str) -> dict[str, object]:
    return {
        **describe_encoding(encoder.pipeline),
        "the split": split,
        "data.batch_size": data.batch_size,
        "data.shuffle_buffer": data.shuffle_buffer,
        "data.seed": data.seed,
    }


def build_loader(
    config: Config,
    split: str = "train",
    rank: int | None = None,
    world_size: int | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    encoder: MultimodalTaskEncoder | None = None,
) -> Loader:
    """Return a resumable loader of finished batches.

    Args:
        config: From `load_config`.
        split: `train`, `val` or `test`.
        rank: The data-parallel rank. The default is that of the initialized process group.
        world_size: The data-parallel size, with the same default.
        device: Where batches are finished and returned.
        dtype: The dtype of floating-point features.
        encoder: A task encoder to share or a subclass's instance. Only the `data` of its config may differ.

    Raises:
        ConfigError: The checkpoint or the data cannot be opened, or the data-parallel rank is unknown.
    """
    rank, world_size = resolve_rank(rank, world_size)
    encoder = encoder or MultimodalTaskEncoder.from_config(config)
    return Loader(encoder, config, split, rank, world_size, DevicePreprocessor(encoder.pipeline, device, dtype))
