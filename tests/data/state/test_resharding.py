"""Continuing on other ranks and workers, or with another blend."""

import os
import random
import shutil
from collections import Counter
from itertools import chain, islice

import pytest

from energon_mm import DataError
from energon_mm.core.drops import DropCounts
from energon_mm.data.conversion import convert as converter
from tests.data.state.helpers import assert_completes_passes, run_ranks
from tests.support.builders import make_chat, write_dataset
from tests.support.energon import prepare_jsonl_dataset
from tests.support.loaders import (
    build_test_loader,
    get_record_numbers,
    make_text_records,
    write_blend,
    write_recipe,
)

pytestmark = pytest.mark.slow

PACKED = {"packing": True, "max_length": 128}
#: The last source has fewer samples than some runs have ranks.
NUMBERS = [[*range(110)], [*range(1000, 1029)], [*range(2000, 2003)]]
#: Set it to try more runs than CI does.
SEED_COUNT = int(os.environ.get("RESHARDING_SEED_COUNT", "3"))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Tar shards, JSON Lines and a very small source."""
    directory = tmp_path_factory.mktemp("sources")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(converter, "_MAX_CHUNK_ROWS", 16)
        return [
            write_dataset(directory / "large", make_text_records(110)),
            prepare_jsonl_dataset(directory / "rows.jsonl", make_text_records(29, 1000)),
            write_dataset(directory / "small", make_text_records(3, 2000)),
        ]


def choose_options(generator):
    sequence = generator.choice([None, PACKED])
    return {"sequence": sequence, "batch_size": 1 if sequence else 4, "shuffle_buffer": generator.choice([0, 9, 100])}


def choose_topology(generator):
    """One rank with no workers is left to `assert_completes_passes`."""
    return generator.choice([(1, 1), (1, 3), (2, 0), (2, 2), (3, 0), (3, 1), (4, 0), (5, 0)])


def choose_step_counts(generator, world_size):
    """Ranks save before their first step, early in the first pass, or in different passes."""
    max_count = generator.choice([0, 2, 6, 14])
    return [generator.randint(0, max_count) for _ in range(world_size)]


@pytest.mark.parametrize("seed", range(2 * SEED_COUNT))
def test_no_sample_of_a_weighted_blend_is_repeated_or_lost(paths, tmp_path, seed):
    generator, consumed, states, weights, topology = random.Random(seed), Counter(), None, {}, None
    options = choose_options(generator)
    for _ in range(generator.randint(1, 4)):
        is_local = states is not None and generator.random() < 0.3
        if is_local or not weights or generator.random() < 0.4:
            indices = [0, *generator.sample([1, 2], generator.randint(0, 2))]
            generator.shuffle(indices)
            for number in chain.from_iterable(NUMBERS[index] for index in weights.keys() - indices):
                del consumed[number]  # A removed source that is added again starts again.
            weights = {index: generator.choice([0, 1, 1, 2]) if index else generator.uniform(1, 4) for index in indices}
        path = write_blend(tmp_path, *((paths[index], weight) for index, weight in weights.items()))
        world_size, workers = topology = topology if is_local else choose_topology(generator)
        step_counts = choose_step_counts(generator, world_size)
        numbers, states = run_ranks(path, step_counts, states, is_local, True, workers=workers, **options)
        consumed.update(chain.from_iterable(numbers))
    path = write_blend(tmp_path, *((paths[index], len(NUMBERS[index])) for index in weights))
    sources = [NUMBERS[index] for index in weights]
    assert_completes_passes(path, states, consumed, sources, allow_blend_change=True, **options)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_an_epoch_of_repetitions_is_completed_exactly(paths, tmp_path, seed):
    generator, consumed, states = random.Random(seed), Counter(), None
    options = choose_options(generator)
    # With 20 repetitions, 4 or 5 ranks each read the whole of the small source.
    repetitions = [1, generator.randint(1, 3), generator.choice([2, 20])]
    path = write_recipe(
        tmp_path, [{"path": path, "repetitions": count} for path, count in zip(paths, repetitions, strict=True)]
    )
    for _ in range(generator.randint(1, 3)):
        world_size, workers = choose_topology(generator)
        numbers, states = run_ranks(path, choose_step_counts(generator, world_size), states, workers=workers, **options)
        consumed.update(chain.from_iterable(numbers))
    assert_completes_passes(path, states, consumed, NUMBERS, repetitions, **options)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_a_validation_split_yields_each_sample_once(paths, tmp_path, seed):
    generator, consumed, states = random.Random(seed), [], None
    options = {**choose_options(generator), "split": "val"}
    paths = [prepare_jsonl_dataset(tmp_path / "invalid.jsonl", [make_chat("Q")] * 7), *paths]
    path = write_recipe(tmp_path, [{"path": path, "split_part": "train"} for path in paths], "val")
    topologies = generator.sample([(1, 0), (1, 3), (2, 0), (2, 2), (3, 1), (4, 0), (5, 0)], generator.randint(2, 4))
    for world_size, workers in topologies:
        is_last = (world_size, workers) == topologies[-1]
        step_counts = [None] * world_size if is_last else choose_step_counts(generator, world_size)
        numbers, states = run_ranks(path, step_counts, states, workers=workers, **options)
        consumed += chain.from_iterable(numbers)
    assert sorted(consumed) == [*chain.from_iterable(NUMBERS)]
    drops = DropCounts()
    for state in states:
        drops.update(DropCounts.from_dict(state["drops"]))
    assert drops.seen == {str(path): count for path, count in zip(paths, (7, 110, 29, 3), strict=True)}
    assert [reasons.total() for reasons in drops.dropped.values()] == [7]
    assert sum(state["usage"]["samples"] for state in states) == len(consumed)


def test_three_ranks_share_the_rest_of_the_epoch_of_four_evenly(sharded_path):
    before, states = run_ranks(sharded_path, [1, 2, 3, 4])
    after, _ = run_ranks(sharded_path, [10, 10, 10], states[::-1], workers=2)
    assert sorted(chain(*before, *after)) == list(range(120))
    assert all(numbers != sorted(numbers) for numbers in after)


@pytest.mark.parametrize("sequence", [None, PACKED])
def test_a_resharded_run_resumes_with_the_next_batches(paths, tmp_path, sequence):
    entries = [{"path": path, "repetitions": 2} for path in paths]
    path, options = write_recipe(tmp_path, entries), {"sequence": sequence, "shuffle_buffer": 12, "batch_size": 2}
    saved_states = run_ranks(path, [3, 9], **options)[1]
    options |= {"rank": 2, "world_size": 5, "workers": 0}
    with build_test_loader(path, **options) as loader:
        loader.restore_state(saved_states)
        expected = [get_record_numbers([batch]) for batch in islice(loader, 45)]
    state, actual = saved_states, []
    for step_count in (0, 1, 4, 9, 12, 19):
        with build_test_loader(path, **options) as loader:
            loader.restore_state(state)
            actual += [get_record_numbers([batch]) for batch in islice(loader, step_count)]
            state = loader.save_state()
    assert actual == expected


def test_a_list_of_states_resumes_with_the_next_batches_on_the_same_topology(sharded_path):
    expected = run_ranks(sharded_path, [5, 5])[0]
    before, states = run_ranks(sharded_path, [2, 2])
    after = run_ranks(sharded_path, [3, 3], states, allow_blend_change=True)[0]
    assert [first + second for first, second in zip(before, after, strict=True)] == expected


def test_the_pass_after_a_change_does_not_repeat_the_order_of_the_first(sharded_path, tmp_path):
    (first_pass,), states = run_ranks(sharded_path, [40])
    path = write_recipe(tmp_path, [{"path": sharded_path, "tags": {"task": "chat"}}])
    (second_pass,), _ = run_ranks(path, [40], states, allow_blend_change=True)
    assert sorted(first_pass) == sorted(second_pass) and first_pass != second_pass


def test_new_weights_hold_from_the_first_batch(paths, tmp_path):
    states = run_ranks(write_blend(tmp_path, (paths[0], 9), (paths[1], 1)), [4, 4], sequence=PACKED)[1]
    path = write_blend(tmp_path, (paths[0], 1), (paths[1], 3))
    for numbers in run_ranks(path, [30, 30], states, True, True, sequence=PACKED)[0]:
        assert sum(number >= 1000 for number in numbers) / len(numbers) == pytest.approx(0.75, abs=0.1)


@pytest.mark.parametrize("is_local", [False, True])
def test_changed_repetitions_and_an_added_source_apply_to_the_current_epoch(paths, tmp_path, is_local):
    first, second = ({"path": path, "repetitions": 1} for path in paths[1:])
    before, states = run_ranks(write_recipe(tmp_path, [first]), [2, 3], batch_size=1)
    path = write_recipe(tmp_path, [{**second, "repetitions": 3}, {**first, "repetitions": 2}])
    states = run_ranks(path, [0, 0], states, is_local, True, batch_size=1)[1]
    assert_completes_passes(path, states, Counter(chain(*before)), NUMBERS[:0:-1], [3, 2], batch_size=1)


@pytest.mark.parametrize(
    "settings", [{"repetitions": 0.5}, {"subset": {"range": [4, 25]}}, {"shuffle_over_epochs_multiplier": 3}], ids=str
)
def test_a_source_with_options_completes_its_pass(paths, tmp_path, settings):
    path = write_recipe(tmp_path, [{"path": paths[1], **settings}])
    before, states = run_ranks(path, [2, 5], shuffle_buffer=0)
    after, states = run_ranks(path, [1, 0, 1], states, shuffle_buffer=0)
    numbers = NUMBERS[1][4:25] if "subset" in settings else NUMBERS[1]
    has_following_pass = "shuffle_over_epochs_multiplier" not in settings
    assert_completes_passes(
        path, states, Counter(chain(*before, *after)), [numbers], None, has_following_pass, shuffle_buffer=0
    )


def test_states_that_are_not_one_of_each_rank_are_refused(sharded_path):
    states, other_states = (run_ranks(sharded_path, [1, 1, 1], seed=seed)[1] for seed in (0, 1))
    problems = {
        "is empty": [],
        "had 3 ranks, and the list lacks that of rank 1": states[::2],
        "had 3 ranks, and the list has 4": [*states, states[0]],
        "different runs: they differ in data.seed": [*states[:2], other_states[2]],
        "the number of ranks was 3 and is now 2, which needs a list of the states of all ranks": states[0],
        "data.seed was 1 and is now 0": other_states,
        "is damaged": [{**state, "progress": state["progress"][:-9]} for state in states],
    }
    with build_test_loader(sharded_path, world_size=2) as loader:
        for message, state in problems.items():
            with pytest.raises(DataError, match=message):
                loader.restore_state(state, allow_blend_change=True)


def test_a_changed_blend_needs_the_option_and_unchanged_samples(sharded_path, paths, tmp_path):
    states = run_ranks(sharded_path, [1, 1])[1]
    with pytest.raises(DataError, match=r'had tags {} and now has {"task": "chat"}.* needs allow_blend_change=True'):
        run_ranks(write_recipe(tmp_path, [{"path": sharded_path, "tags": {"task": "chat"}}]), [1], states)
    shutil.rmtree(sharded_path)
    shutil.copytree(paths[0], sharded_path)
    with pytest.raises(DataError, match=r"has other content.* has no position"):
        run_ranks(sharded_path, [1], states, allow_blend_change=True)


def test_the_drops_of_a_removed_source_are_forgotten_and_those_of_a_moved_one_follow_it(paths, tmp_path):
    (state,) = run_ranks(write_blend(tmp_path, (paths[0], 1), (paths[2], 1)), [2])[1]
    state["drops"]["dropped"] = {str(paths[0]): {"overlong": 90}, str(paths[2]): {"overlong": 1}}
    moved_path = shutil.copytree(paths[2], tmp_path / "moved")
    (state,) = run_ranks(write_blend(tmp_path, (moved_path, 1)), [2], [state], allow_blend_change=True)[1]
    assert state["drops"]["dropped"] == {str(moved_path): {"overlong": 1}}


def test_a_renamed_file_is_refused_and_a_corrected_one_at_a_new_path_is_added(tmp_path):
    records = make_text_records(100, padding=1000)
    states = run_ranks(prepare_jsonl_dataset(tmp_path / "rows.jsonl", records), [2])[1]
    with pytest.raises(DataError, match=r"renamed\.jsonl has the size of .*name it rows\.jsonl"):
        run_ranks(prepare_jsonl_dataset(tmp_path / "renamed.jsonl", records), [1], states, allow_blend_change=True)
    (tmp_path / "corrected").mkdir()
    path = prepare_jsonl_dataset(tmp_path / "corrected/rows.jsonl", [*records[:-1], make_chat("Q", "#99#")])
    assert run_ranks(path, [1], states, allow_blend_change=True)[1][0]["source_names"] == [str(path)]


def test_the_new_ranks_check_the_shards_of_all_saved_ranks(sharded_path):
    states = run_ranks(sharded_path, [1, 1, 1])[1]
    shard_path = sharded_path / "train-000002-000.tar"
    shard_path.write_bytes(shard_path.read_bytes().replace(b"#119#", b"#911#"))
    with pytest.raises(DataError, match=f"the content of {shard_path} changed"):
        run_ranks(sharded_path, [0, 0], states)


def test_a_backlog_outside_the_partition_is_monitored(sharded_path):
    states = run_ranks(sharded_path, [13, 13, 0], shuffle_buffer=0)[1]
    with build_test_loader(sharded_path, world_size=2, shuffle_buffer=0) as loader:
        loader.restore_state(states)
        os.utime(sharded_path / "train-000002-000.tar", (0, 0))
        with pytest.raises(DataError, match=r"train-000002-000\.tar was modified"):
            list(islice(loader, 3))
