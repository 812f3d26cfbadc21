"""One pass over a split, in order, through the task encoder's own stages."""

from collections.abc import Generator
from typing import Any

from megatron.energon import Sample, stateless

from energon_mm.data.sources import build_worker_config, open_split
from energon_mm.data.task_encoder import MultimodalTaskEncoder
from energon_mm.data.workers import WorkerPool


class PassthroughEncoder(MultimodalTaskEncoder):
    """Yields Energon's samples as they are."""

    @stateless
    def encode_sample(self, sample: Sample) -> Sample:
        return sample


def iter_single_pass(
    encoder: MultimodalTaskEncoder, split: str, workers: int, batch_size: int | None, rank: int = 0, world_size: int = 1
) -> Generator[Any]:
    """Yield the encoder's batches, or its samples or packs if `batch_size` is None."""
    worker_config = build_worker_config(encoder.config.data, rank, world_size, workers)
    sources = open_split(encoder.config.data.path, split, worker_config, shuffle=False)
    dataset = encoder.build_val_datasets(datasets=sources.datasets, worker_config=worker_config, batch_size=batch_size)
    with WorkerPool(dataset, gc_collect_every_n_steps=0, pin_memory=None) as loader:
        yield from loader
