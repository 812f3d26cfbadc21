"""What a rank has consumed of each source, in a form that does not depend on the number of ranks or workers.

A sample is consumed once the trainer has received it, or it was dropped. For each sample, a rank counts

    the reads of Energon's samplers - its copies in buffers and prefetched batches - its unread copies in backlogs.

The backlogs of all ranks bring the samples of a source to one count. So the sum over the ranks is how often each sample
was consumed in the whole run, less a constant for each source.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

from energon_mm.core.drops import DropCounts, PlainDropCounts
from energon_mm.data.energon_internals import RankState, list_sampler_positions, list_sampler_reads
from energon_mm.data.state.backlog import Backlog, list_unread_runs
from energon_mm.data.state.read_counts import Run, encode_counts, make_counts, sum_counts

#: For each worker of a rank, the bounds of the slices that Energon's sampler reads.
type SliceOffsets = Sequence[Sequence[int]]


class SourcePlan(TypedDict):
    """What the last change of topology or blend left for one source on one rank."""

    #: One for each worker.
    backlogs: list[Backlog]
    #: Encoded `ReadCounts`. A rank that changed its blend alone reached another count than the other ranks.
    base_counts: bytes


class SourceProgress(TypedDict):
    #: The samples of the rank's own partition.
    partition: Run
    #: Encoded `ReadCounts`.
    counts: bytes
    base_counts: bytes


class RankProgress(TypedDict):
    sources: list[SourceProgress]
    #: What `Loader.drops` lacks to describe exactly the consumed samples.
    drop_correction: PlainDropCounts


class SourceLayout(NamedTuple):
    name: str
    slice_offsets: SliceOffsets
    #: The passes that the sampler shuffles together. With -1 it draws with replacement, and has no pass to finish.
    shuffle_over_epochs: int | None


def make_empty_plans(source_count: int, worker_count: int) -> list[SourcePlan]:
    return [{"backlogs": [[] for _ in range(worker_count)], "base_counts": b""} for _ in range(source_count)]


def measure_progress(
    position: RankState, layouts: Mapping[int, SourceLayout | None], plans: Sequence[SourcePlan]
) -> RankProgress:
    """Return the progress at `position`.

    Args:
        position: Energon's state of the rank.
        layouts: By index in `plans`, the sources that have a sampler, in the order of Energon's chain. None skips one.
        plans: One for each source of the blend.
    """
    correction = DropCounts()
    terms = [[make_counts([], 0)] for _ in plans]
    for worker_index, worker in enumerate(position.workers):
        for key in worker.prefetched_restore_keys:
            correction.update(DropCounts.from_dict(key.inner.drop_counts))
        samplers = dict(zip(layouts, list_sampler_positions(worker), strict=True)) if worker.state else {}
        for source_index, plan in enumerate(plans):
            sampler = samplers.get(source_index)
            unconsumed_runs = list_unread_runs(plan["backlogs"][worker_index], sampler and sampler.state)
            if sampler and (layout := layouts[source_index]):
                unconsumed_runs += [(index, index + 1) for index in sampler.shuffled_indices + sampler.encoded_indices]
                correction.seen[layout.name] -= len(sampler.encoded_indices)
                if layout.shuffle_over_epochs != -1:
                    offsets = layout.slice_offsets[worker_index]
                    reads = list_sampler_reads(sampler.state, offsets, layout.shuffle_over_epochs)
                    terms[source_index] += [make_counts(runs, count) for runs, count in reads]
            terms[source_index].append(make_counts(unconsumed_runs, -1))
    sources: list[SourceProgress] = [
        {
            "partition": get_partition(layouts.get(index)),
            "counts": encode_counts(sum_counts(terms[index])),
            "base_counts": plan["base_counts"],
        }
        for index, plan in enumerate(plans)
    ]
    return {"sources": sources, "drop_correction": correction.to_dict()}


def get_partition(layout: SourceLayout | None) -> Run:
    return (layout.slice_offsets[0][0], layout.slice_offsets[-1][-1]) if layout else (0, 0)
