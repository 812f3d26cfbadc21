"""Dividing what a run has not consumed among the workers of another topology or blend.

Each source gets a target count: the end of the latest pass, or of the latest epoch of `repetitions`, that any worker
had begun. The reads that bring every sample to it become the backlogs, with the least read samples first.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from megatron.energon import WorkerConfig

from energon_mm.data.energon_internals import LoadedDataset
from energon_mm.data.sources import RUN_LENGTH, get_sample_range, get_worker_repetitions
from energon_mm.data.state.backlog import Backlog
from energon_mm.data.state.progress import SourcePlan, SourceProgress
from energon_mm.data.state.read_counts import (
    Run,
    compute_deficits,
    count_reads,
    decode_counts,
    divide_deficits,
    encode_counts,
    find_count_range,
    make_counts,
    sum_counts,
)


@dataclass
class SourceHistory:
    """A source of the new loader, and what the saved states say about it."""

    source: LoadedDataset
    #: The new loader's partition on this rank.
    partition: Run
    #: One for each saved state. It is empty for an added source.
    progress: Sequence[SourceProgress] = ()
    saved_repetitions: float | None = None


def plan_backlogs(
    histories: Sequence[SourceHistory], worker_config: WorkerConfig, is_training: bool, generation: int, is_local: bool
) -> list[SourcePlan]:
    """Return this rank's plan for each source. All ranks compute the same division, with no communication.

    Args:
        histories: One for each source.
        worker_config: The new topology.
        is_training: Whether the split is shuffled and has repetitions.
        generation: How many changes of topology or blend came before this one.
        is_local: Whether the only state is this rank's, whose rest is then divided among this rank's workers.
    """
    rank, world_size = (0, 1) if is_local else (worker_config.rank, worker_config.world_size)
    worker_indices = [index * world_size + rank for index in range(worker_config.safe_num_workers)]
    sources = [_SourceTotals(history, is_training, is_local, worker_config.world_size) for history in histories]
    # Counts are 0 where the backlogs end. In a run that never had any, that is the start of epoch 1.
    epoch = max(0 if generation else 1, *(source.epoch for source in sources))
    target_counts = [source.choose_target_count(epoch) for source in sources]
    epoch_count = max(source.count_epochs(count) for source, count in zip(sources, target_counts, strict=True))
    plans: list[SourcePlan] = []
    assigned_count = 0
    for history, source, target_count in zip(histories, sources, target_counts, strict=True):
        deficits = compute_deficits(source.counts, source.samples, target_count)
        passes = list(divide_deficits(deficits, worker_indices, world_size * len(worker_indices), assigned_count))
        assigned_count += count_reads(deficits)
        backlogs = [[parts[index] for parts in passes] for index in range(len(worker_indices))]
        if history.source.dataset.training and history.source.dataset.shuffle_over_epochs is not None:
            generator = random.Random(f"{worker_config.seed_offset} {generation} {worker_config.rank} {len(plans)}")
            backlogs = [[_shuffle_runs(runs, generator) for runs in backlog] for backlog in backlogs]
        if source.repetitions:
            share = (get_worker_repetitions(history.source, worker_config) or 1) if is_training else 1
            backlogs = [_align_to_epochs(backlog, epoch_count, source.repetitions, share) for backlog in backlogs]
        else:
            backlogs = [[runs for runs in backlog if runs] for backlog in backlogs]
        base_counts = b""
        if is_local and is_training and history.source.repetitions is None and history.progress:
            base_counts = history.progress[0]["base_counts"] + encode_counts(
                make_counts([source.samples], target_count)
            )
        plans.append({"backlogs": backlogs, "base_counts": base_counts})
    return plans


class _SourceTotals:
    """The counts of one source, summed over the saved states."""

    def __init__(self, history: SourceHistory, is_training: bool, is_local: bool, world_size: int) -> None:
        progress, factory = history.progress, history.source.dataset
        encoded_counts = [item["counts"] for item in progress]
        if is_local:
            self.samples = progress[0]["partition"] if progress else history.partition
        else:
            self.samples = get_sample_range(factory)
            encoded_counts += [item["base_counts"] for item in progress]
        self.counts = sum_counts([decode_counts(b"".join(encoded_counts))])
        self._min_count, self._max_count = find_count_range(self.counts, self.samples)

        def count_passes(repetitions: float | None) -> int:
            if not is_training:
                return 1
            # Ranks share the repetitions of a very small source, so no one rank knows where its epoch ends.
            is_shared = is_local and len(factory) < world_size
            return 0 if repetitions is None or repetitions % 1 or is_shared else int(repetitions)

        #: The passes in one epoch of the blend, or 0 if an epoch does not end with a pass.
        self.repetitions = count_passes(history.source.repetitions)
        self._saved_repetitions = count_passes(history.saved_repetitions) if progress else 0
        #: The latest epoch in which a sample of this source was consumed.
        self.epoch = math.ceil(self._max_count / self._saved_repetitions) if self._saved_repetitions else 0

    def choose_target_count(self, epoch: int) -> int:
        if not self.repetitions:
            return self._max_count
        if self._saved_repetitions:
            epoch_start_count = (epoch - 1) * self._saved_repetitions
        else:
            epoch_start_count = max(self._min_count, self._max_count - 1)
        return max(self._max_count, epoch_start_count + self.repetitions)

    def count_epochs(self, target_count: int) -> int:
        """Return how many epochs have reads left up to `target_count`. It is 1 if none has, which then ends at once."""
        deficits = compute_deficits(self.counts, self.samples, target_count)
        return math.ceil(deficits[:, 2].max(initial=1) / self.repetitions) if self.repetitions else 1


def _shuffle_runs(runs: list[Run], generator: random.Random) -> list[Run]:
    short_runs = [
        (index, min(index + RUN_LENGTH, stop)) for start, stop in runs for index in range(start, stop, RUN_LENGTH)
    ]
    generator.shuffle(short_runs)
    return short_runs


def _align_to_epochs(backlog: Backlog, epoch_count: int, repetitions: int, worker_repetitions: float) -> Backlog:
    """Return `backlog` as the passes that Energon makes in `epoch_count` epochs, so that all sources end together.

    An epoch has `repetitions` passes of `backlog`, for which the worker makes `worker_repetitions` passes.
    """
    backlog = [[] for _ in range(epoch_count * repetitions - len(backlog))] + backlog
    whole_pass_count, passes = math.floor(worker_repetitions), []
    for epoch_passes in (backlog[index : index + repetitions] for index in range(0, len(backlog), repetitions)):
        bounds = [index * repetitions // whole_pass_count for index in range(whole_pass_count + 1)]
        passes += [list(chain.from_iterable(epoch_passes[start:stop])) for start, stop in pairwise(bounds)]
        if worker_repetitions % 1:  # Energon cuts this pass short, so it stays empty.
            passes.append([])
    return passes
