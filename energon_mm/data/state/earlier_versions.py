"""What states before format version 3 do not store, and only the sources of the restoring loader can supply."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import cast

from megatron.energon import WorkerConfig

from energon_mm.data.energon_internals import LoadedDataset, compute_slice_offsets
from energon_mm.data.sources import get_worker_repetitions, is_replicated
from energon_mm.data.state.fingerprint import NamedSource
from energon_mm.data.state.progress import RankProgress, SourceLayout, make_empty_plans, measure_progress
from energon_mm.data.state.schema import TOPOLOGY_KEYS, LoaderState
from energon_mm.data.state.serialization import deserialize_position


def _read_topology(state: LoaderState) -> WorkerConfig:
    rank, world_size, worker_count = (cast(int, state["fingerprint"][key]) for key in TOPOLOGY_KEYS)
    return WorkerConfig(rank=rank, world_size=world_size, num_workers=worker_count)


def recover_repetitions(state: LoaderState, saved: NamedSource, source: LoadedDataset) -> NamedSource:
    """Return `saved` with the repetitions of the blend file, where the state has one worker's share of them."""
    if saved.description["repetitions"] != get_worker_repetitions(source, _read_topology(state)):
        return saved
    return NamedSource(saved.name, {**saved.description, "repetitions": source.repetitions})


def recover_progress(
    state: LoaderState, saved_sources: list[NamedSource], sources: Mapping[int, LoadedDataset], is_training: bool
) -> RankProgress:
    """Return the progress of `state`. `sources` has those that are still in the blend, by their saved index."""
    worker_config = _read_topology(state)
    preceding_counts = accumulate((saved.description["samples"] for saved in saved_sources), initial=0)
    layouts: dict[int, SourceLayout | None] = {}
    for index, (saved, preceding_count) in enumerate(zip(saved_sources, preceding_counts, strict=False)):
        if is_training and saved.description["weight"] == 0:  # Energon builds no sampler for it.
            continue
        layouts[index] = None
        if (source := sources.get(index)) is None:
            continue
        factory, repetitions = source.dataset, saved.description["repetitions"]
        if repetitions not in (None, source.repetitions) and len(factory) < worker_config.world_size:
            continue  # The state does not say whether the workers shared its repetitions, so its pass starts again.
        was_replicated = is_training and is_replicated(replace(source, repetitions=repetitions), worker_config)
        offsets = compute_slice_offsets(factory, worker_config, preceding_count, was_replicated)
        layouts[index] = SourceLayout(str(factory.path), offsets, factory.shuffle_over_epochs if is_training else None)
    plans = make_empty_plans(len(saved_sources), worker_config.safe_num_workers)
    return measure_progress(deserialize_position(state["position"]), layouts, plans)
