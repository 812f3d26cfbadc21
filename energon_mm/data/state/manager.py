"""Saving a loader's state, and continuing from the saved states of any topology or blend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

from megatron.energon import WorkerConfig

from energon_mm.core.drops import DropCounts
from energon_mm.core.errors import DataError
from energon_mm.data.energon_internals import DatasetSampler, LoadedDataset, RankState, wrap_sampler
from energon_mm.data.state.backlog import BacklogSampler
from energon_mm.data.state.earlier_versions import recover_progress, recover_repetitions
from energon_mm.data.state.fingerprint import (
    NamedSource,
    describe_source,
    has_same_samples,
    list_blend_changes,
    list_setting_changes,
    list_sources,
    match_sources,
    refuse_renamed_files,
    sort_by_rank,
)
from energon_mm.data.state.migration import migrate_state
from energon_mm.data.state.progress import (
    RankProgress,
    SourceLayout,
    SourcePlan,
    get_partition,
    make_empty_plans,
    measure_progress,
)
from energon_mm.data.state.resharding import SourceHistory, plan_backlogs
from energon_mm.data.state.schema import (
    DATA_KEY,
    RANK_KEY,
    STATE_VERSION,
    TOPOLOGY_KEYS,
    WORKERS_KEY,
    WORLD_SIZE_KEY,
    LoaderState,
    get_world_size,
)
from energon_mm.data.state.serialization import (
    compress_value,
    decompress_value,
    deserialize_position,
    serialize_position,
)
from energon_mm.data.state.shard_checksums import compute_checksums, find_changed_file
from energon_mm.data.state.shard_monitor import ShardMonitor
from energon_mm.data.worker_batches import Usage

_MAX_LISTED_CHANGES = 4
# Each generation has other seeds, so that it does not repeat the order and the augmentations of the run's start.
_GENERATION_SEED_STRIDE = 1 << 64


class RestoredState(NamedTuple):
    #: None if Energon starts from its beginning, because the backlogs hold the rest.
    position: RankState | None
    usage: Usage
    drops: DropCounts


class _BlendComparison(NamedTuple):
    saved_sources: list[NamedSource]
    #: The current index of each saved source that stays.
    matches: dict[int, int]
    changes: list[str]
    has_changed_samples: bool


class StateManager:
    """The state of one loader. Construct it before Energon builds the datasets of `sources`."""

    def __init__(
        self,
        sources: list[LoadedDataset],
        worker_config: WorkerConfig,
        is_training: bool,
        monitors: list[ShardMonitor],
        describe_settings: Callable[[], dict[str, object]],
    ) -> None:
        self._sources, self._worker_config, self._is_training = sources, worker_config, is_training
        self._monitors, self._describe_settings = monitors, describe_settings
        self._seed, self._generation = worker_config.seed_offset, 0
        self._plans = make_empty_plans(len(sources), worker_config.safe_num_workers)
        self._compressed_plans: bytes | None = None
        #: By source index, in the order of Energon's chain. A training source of weight 0 has none.
        self._samplers: dict[int, BacklogSampler] = {}
        self._layouts: dict[int, SourceLayout] = {}
        for index, source in enumerate(sources):
            wrap_sampler(source.dataset, partial(self._add_sampler, index))

    def _add_sampler(self, index: int, sampler: DatasetSampler) -> BacklogSampler:
        name = str(self._sources[index].dataset.path)
        self._layouts[index] = SourceLayout(name, sampler.workers_slice_offsets, sampler.shuffle_over_epochs)
        self._samplers[index] = BacklogSampler(sampler)
        return self._samplers[index]

    @cached_property
    def _fingerprint(self) -> dict[str, object]:
        return {
            DATA_KEY: [describe_source(source) for source in self._sources],
            **self._describe_settings(),
            RANK_KEY: self._worker_config.rank,
            WORLD_SIZE_KEY: self._worker_config.world_size,
            WORKERS_KEY: self._worker_config.num_workers,
        }

    @cached_property
    def _file_checksums(self) -> list[list[tuple[object, ...]]]:
        return compute_checksums(self._monitors)

    @property
    def _source_names(self) -> list[str]:
        return [monitor.source_name for monitor in self._monitors]

    def save(self, position: RankState, usage: Usage, drops: DropCounts) -> LoaderState:
        return {
            "format_version": STATE_VERSION,
            "file_checksums": self._file_checksums,
            "fingerprint": self._fingerprint,
            "source_names": self._source_names,
            "usage": asdict(usage),
            "drops": drops.to_dict(),
            "position": serialize_position(position),
            "generation": self._generation,
            "plans": self._compressed_plans,
            "progress": compress_value(measure_progress(position, self._layouts, self._plans)),
        }

    def is_own_state(self, state: object) -> bool:
        """Return whether `state` is of this rank, with the same topology and blend."""
        saved = migrate_state(state)
        return self._has_same_topology(saved) and not self._compare_blend(saved).changes

    def restore(self, state: object, allow_blend_change: bool, blend_hint: str) -> RestoredState:
        """Prepare the datasets to continue from one state, or from a list of those of all ranks."""
        has_all_ranks, rank = isinstance(state, Sequence), self._worker_config.rank
        states = sort_by_rank([*map(migrate_state, state)]) if isinstance(state, Sequence) else [migrate_state(state)]
        blend = self._compare_blend(states[0])
        self._require_match(states[0], blend, has_all_ranks, None if allow_blend_change else blend_hint)
        # The new ranks together check every file, and each checks about those that it reads.
        first, stop = (len(states) * index / self._worker_config.world_size for index in (rank, rank + 1))
        overlapping_states = [saved for index, saved in enumerate(states) if first - 1 < index < stop]
        for saved in overlapping_states if has_all_ranks else states:
            self._require_same_files(saved, blend.matches)
        own_state = next(filter(self._has_same_topology, states), None)
        if own_state is None or blend.changes:
            restored = self._reshard(states, blend, is_local=len(states) < get_world_size(states[0]))
        else:
            position = deserialize_position(own_state["position"])
            if own_state["plans"] is not None:
                self._apply_plans(decompress_value(own_state["plans"]), own_state["generation"])
            restored = RestoredState(position, Usage(**own_state["usage"]), DropCounts.from_dict(own_state["drops"]))
        # The drops of a source follow it to another path. Those of one that is no longer read must not stop the run.
        saved_names, names = states[0]["source_names"], self._source_names
        new_names = {
            saved_names[saved_index]: names[index]
            for saved_index, index in blend.matches.items()
            if index in self._samplers
        }
        return restored._replace(drops=restored.drops.rename_sources(dict.fromkeys(saved_names) | new_names))

    def _has_same_topology(self, state: LoaderState) -> bool:
        return all(state["fingerprint"][key] == self._fingerprint[key] for key in TOPOLOGY_KEYS)

    def _compare_blend(self, state: LoaderState) -> _BlendComparison:
        saved = list_sources(state["source_names"], state["fingerprint"])
        current = list_sources(self._source_names, self._fingerprint)
        matches = match_sources(saved, current)
        refuse_renamed_files(saved, current, matches)
        if state["progress"] is None and self._is_training:
            for saved_index, index in matches.items():
                saved[saved_index] = recover_repetitions(state, saved[saved_index], self._sources[index])
        is_intact = all(has_same_samples(saved[saved_index], current[index]) for saved_index, index in matches.items())
        return _BlendComparison(saved, matches, list_blend_changes(saved, current, matches), not is_intact)

    def _require_match(
        self, state: LoaderState, blend: _BlendComparison, has_all_ranks: bool, blend_hint: str | None
    ) -> None:
        """Raise a `DataError` that lists the first differences. `blend_hint` is None if the blend may change."""
        changes = list_setting_changes(state["fingerprint"], self._fingerprint)
        topology_changes = {key: changes.pop(key) for key in TOPOLOGY_KEYS if key in changes}
        problems = list(changes.values())
        if blend.changes:  # The smallest source bounds the number of workers.
            topology_changes.pop(WORKERS_KEY, None)
        if topology_changes and not has_all_ranks:
            problems.insert(0, f"{', '.join(topology_changes.values())}, which needs a list of the states of all ranks")
        blend_summary = f"the data changed ({', '.join(blend.changes[:_MAX_LISTED_CHANGES])})"
        if blend.has_changed_samples:
            problems.insert(0, f"{blend_summary}; a source with other samples has no position, so add it at a new path")
        elif blend.changes and blend_hint is not None:
            problems.insert(0, f"{blend_summary}, which needs {blend_hint}")
        if problems:
            raise DataError(f"the saved loader state does not fit: {'; '.join(problems[:_MAX_LISTED_CHANGES])}")

    def _require_same_files(self, state: LoaderState, matches: Mapping[int, int]) -> None:
        for saved_index, index in matches.items():
            if change := find_changed_file(self._monitors[index], state["file_checksums"][saved_index]):
                raise DataError(f"the saved loader state does not fit the data: {change}")

    def _reshard(self, states: list[LoaderState], blend: _BlendComparison, is_local: bool) -> RestoredState:
        progress = [self._read_progress(state, blend) for state in states]
        histories = [
            SourceHistory(source, get_partition(self._layouts.get(index))) for index, source in enumerate(self._sources)
        ]
        for saved_index, index in blend.matches.items():
            histories[index].progress = [rank_progress["sources"][saved_index] for rank_progress in progress]
            histories[index].saved_repetitions = blend.saved_sources[saved_index].description["repetitions"]
        generation = states[0]["generation"]
        plans = plan_backlogs(histories, self._worker_config, self._is_training, generation, is_local)
        self._apply_plans(plans, generation + 1)
        # Each saved rank's totals go to one new rank, so their sums continue.
        usage, drops = Usage(), DropCounts()
        inherited = slice(None) if is_local else slice(self._worker_config.rank, None, self._worker_config.world_size)
        for state, rank_progress in zip(states[inherited], progress[inherited], strict=True):
            usage.update(Usage(**state["usage"]))
            for counts in (state["drops"], rank_progress["drop_correction"]):
                drops.update(DropCounts.from_dict(counts))
        return RestoredState(None, usage, drops)

    def _read_progress(self, state: LoaderState, blend: _BlendComparison) -> RankProgress:
        if state["progress"] is not None:
            return decompress_value(state["progress"])
        sources = {saved_index: self._sources[index] for saved_index, index in blend.matches.items()}
        return recover_progress(state, blend.saved_sources, sources, self._is_training)

    def _apply_plans(self, plans: list[SourcePlan], generation: int) -> None:
        self._plans, self._compressed_plans, self._generation = plans, compress_value(plans), generation
        self._worker_config.seed_offset = self._seed + generation * _GENERATION_SEED_STRIDE
        for index, sampler in self._samplers.items():
            sampler.backlogs = plans[index]["backlogs"]
            self._monitors[index].add_runs(chain.from_iterable(chain.from_iterable(sampler.backlogs)))
        vars(self).pop("_file_checksums", None)
