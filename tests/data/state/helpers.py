"""Running all ranks of a job, one after another."""

from collections import Counter
from itertools import islice
from unittest.mock import patch

from energon_mm import MultimodalTaskEncoder
from tests.support.loaders import build_test_loader, get_record_numbers, save_and_load


def run_ranks(path, step_counts, states=None, is_local=False, allow_blend_change=False, **options):
    """Return each rank's record numbers and final state. With `is_local`, a rank restores only its own state."""
    numbers, final_states = [], []
    for rank, step_count in enumerate(step_counts):
        with build_test_loader(path, rank=rank, world_size=len(step_counts), **options) as loader:
            if states is not None:
                loader.restore_state(states[rank] if is_local else states, allow_blend_change=allow_blend_change)
            numbers.append(get_record_numbers(islice(loader, step_count)))
            final_states.append(save_and_load(loader.save_state()))
    return numbers, final_states


def record_reads(path, states, is_done, allow_blend_change=False, **options):
    """Continue on one rank until `is_done(numbers)`. Return the numbers in the order of reading, before packing."""
    numbers, plan_sample = [], MultimodalTaskEncoder.plan_sample

    def plan_and_record(encoder, sample):
        planned = plan_sample(encoder, sample)
        text = encoder.tokenizer.decode(planned.examples[0].ids)
        numbers.append(int(text.split("#")[1]))
        return planned

    with (
        patch.object(MultimodalTaskEncoder, "plan_sample", plan_and_record),
        build_test_loader(path, **{**options, "workers": 0}) as loader,
    ):
        loader.restore_state(states, allow_blend_change=allow_blend_change)
        assert any(is_done(numbers) for _ in islice(loader, 10_000))
    return numbers


def assert_completes_passes(
    path, states, consumed, numbers_by_source, repetitions=None, has_following_pass=True, **options
):
    """Assert that each source continues with exactly the reads that bring all its samples to one count.

    That is the highest count so far, or with `repetitions` the end of the latest epoch.
    """
    target_counts = [max(consumed[number] for number in numbers) for numbers in numbers_by_source]
    if repetitions:
        epoch = max(1, *(-(-count // passes) for count, passes in zip(target_counts, repetitions, strict=True)))
        target_counts = [epoch * passes for passes in repetitions]
    # A further pass shows that nothing else was left.
    expected = [
        [Counter({number: count - consumed[number] for number in numbers}), Counter(numbers * has_following_pass)]
        for numbers, count in zip(numbers_by_source, target_counts, strict=True)
    ]
    read_counts = [missing.total() + following.total() for missing, following in expected]

    def select_reads(reads):
        return [[number for number in reads if number in missing] for missing, _ in expected]

    def is_done(reads):
        return len(reads) >= sum(read_counts) and all(
            len(selected) >= count for selected, count in zip(select_reads(reads), read_counts, strict=True)
        )

    reads = record_reads(path, states, is_done, **options)
    for selected, (missing, following), count in zip(select_reads(reads), expected, read_counts, strict=True):
        assert Counter(selected[: missing.total()]) == missing
        assert Counter(selected[missing.total() : count]) == following
    if repetitions:
        rest_of_epoch = sum((missing for missing, _ in expected), Counter())
        assert Counter(reads[: rest_of_epoch.total()]) == rest_of_epoch
