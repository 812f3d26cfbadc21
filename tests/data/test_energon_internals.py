"""Each test fails if Energon changes a private API that data/energon_internals.py uses.

test_s3.py covers the storage clients after a fork, and test_energon_routes.py the index files that `convert` writes.
"""

import dataclasses
import inspect
import json
import shutil
import tarfile
from collections import Counter
from itertools import islice, product
from pathlib import Path

import pytest
import torch
from megatron.energon import DataLoader, MapDataset, RepeatDataset, WorkerConfig, load_dataset

from energon_mm import MultimodalTaskEncoder, VisionAudioQASample
from energon_mm.data import energon_internals as internals
from energon_mm.data import task_encoder
from energon_mm.data.drops.datasets import DropReportingDataset
from energon_mm.data.state.migration import migrate_state
from energon_mm.data.state.serialization import deserialize_position
from tests.support.loaders import PACKED, build_test_loader

FIXTURES = Path(__file__).parent / "format-1"
DATASET = FIXTURES / "numbered"


def open_factory(path=DATASET, split="train", rank=0, world_size=1):
    worker_config = WorkerConfig(rank=rank, world_size=world_size, num_workers=0)
    sources = load_dataset(path).get_datasets(training=False, split_part=split, worker_config=worker_config)
    return sources.datasets[0].dataset


def read_keys(dataset):
    with DataLoader(dataset, pin_memory=None) as loader:
        return [sample.__key__ for sample in loader]


def test_an_open_shard_lists_no_members():
    assert "members" in vars(tarfile.TarFile(DATASET / "val-000000-000.tar"))
    with (DATASET / "val-000000-000.tar").open("rb") as file:
        shard = internals.ITarFile.open(fileobj=file, mode="r:")
        assert shard.next() and shard.next() and shard.members == []


def test_a_sample_type_of_a_missing_module_is_found_in_energon(tmp_path):
    shutil.copytree(FIXTURES / "plain-tar", tmp_path, dirs_exist_ok=True)
    sample_type = {"__module__": "absent_module", "__class__": "VisionAudioQASample"}
    definition = {"sample_type": sample_type, "field_map": {"context": "json"}}
    (tmp_path / ".nv-meta/dataset.yaml").write_text(json.dumps(definition))
    assert open_factory(tmp_path).__sample_type__ is VisionAudioQASample


def test_the_path_of_an_empty_dataset_is_known():
    with pytest.raises(internals.EmptyDatasetError) as raised:
        open_factory(split="test")
    assert internals.get_empty_dataset_path(raised.value) == str(DATASET)


def test_the_built_dataset_and_the_sample_loader_can_be_wrapped():
    factory, expected = open_factory(), read_keys(open_factory().build())

    def add_suffix(sample, suffix):
        return dataclasses.replace(sample, __key__=sample.__key__ + suffix)

    internals.wrap_sample_loader(factory, lambda load, raw: add_suffix(load(raw), "-loaded"))
    internals.wrap_built_dataset(
        factory,
        lambda dataset: MapDataset(
            dataset, lambda sample: add_suffix(sample, "-built"), worker_config=factory.worker_config
        ),
    )
    assert read_keys(factory.build()) == [f"{key}-loaded-built" for key in expected]


def test_a_wrapped_restore_is_called_for_buffered_samples(monkeypatch):
    saved = torch.load(FIXTURES / "states/numbered-train-packed-0-workers-step-5.pt", weights_only=True)
    replay_flags, plan_sample = [], MultimodalTaskEncoder.plan_sample

    def record_flag(encoder, sample):
        replay_flags.append(encoder.drop_tracker.is_replaying)
        return plan_sample(encoder, sample)

    monkeypatch.setattr(MultimodalTaskEncoder, "plan_sample", record_flag)
    with build_test_loader(DATASET, **saved["options"]) as loader:
        loader.restore_state(saved["state"])
        list(islice(loader, 3))
    assert replay_flags[0] and not replay_flags[-1]


def test_a_replicated_source_gives_each_rank_all_samples():
    factory = open_factory(rank=1, world_size=2)
    assert len(read_keys(factory.build())) < len(factory)
    internals.replicate_on_workers(factory)
    assert sorted(read_keys(factory.build())) == read_keys(open_factory().build())


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (3, 2), (5, 3), (37, 1)])
def test_the_partitions_are_those_of_energon(world_size, workers):
    for rank, rotation in product(range(0, world_size, 1 + world_size // 6), (0, 4, 47)):
        worker_config = WorkerConfig(rank=rank, world_size=world_size, num_workers=workers)
        factory = open_factory()
        factory.worker_config, factory.max_samples_per_sequence = worker_config, 4
        expected = internals.find_sampler(factory.build(worker_rotation_offset=rotation)).workers_slice_offsets
        assert internals.compute_slice_offsets(factory, worker_config, rotation, is_replicated=False) == expected
        internals.partition_among_workers(factory)
        assert internals.find_sampler(factory.build(worker_rotation_offset=rotation)).workers_slice_offsets == expected


@pytest.mark.parametrize("shuffle_over_epochs", [None, 1, 3])
def test_a_sampler_state_gives_the_indices_that_were_read(shuffle_over_epochs):
    factory, read_counts = open_factory(rank=1, world_size=2), Counter()
    factory.training, factory.shuffle_over_epochs, factory.max_samples_per_sequence = True, shuffle_over_epochs, 2
    factory.parallel_shard_iters = 3 if shuffle_over_epochs else 1
    dataset = factory.build()
    internals.watch_sample_reads(dataset, lambda index: read_counts.update([index]))
    (offsets,) = internals.find_sampler(dataset).workers_slice_offsets
    with DataLoader(RepeatDataset(dataset, worker_config=factory.worker_config), pin_memory=None) as loader:
        for _ in islice(loader, 70):
            (position,) = internals.list_sampler_positions(loader.save_state_rank().workers[0])
            counts = Counter()
            for runs, count in internals.list_sampler_reads(position.state, offsets, shuffle_over_epochs):
                for run in runs.reshape(-1, 2):
                    counts.update(dict.fromkeys(range(*run), count))
            assert counts == read_counts


def test_a_wrapped_sampler_is_below_the_sample_loader_and_reads_by_index():
    factory, expected = open_factory(), read_keys(open_factory().build())

    def read_in_reverse(sampler):
        def read_mirrored(raw):
            return internals.read_sample_at(sampler, len(factory) - 1 - raw.__restore_key__.index)

        return MapDataset(sampler, read_mirrored, worker_config=factory.worker_config)

    internals.wrap_sampler(factory, read_in_reverse)
    assert read_keys(factory.build()) == expected[::-1]


def test_a_position_lists_the_samples_in_each_buffer():
    saved = torch.load(FIXTURES / "states/blend-train-packed-2-workers-step-5.pt", weights_only=True)
    worker = deserialize_position(migrate_state(saved["state"])["position"]).workers[0]
    positions = internals.list_sampler_positions(worker)
    assert len(positions) == 3 and any(position.shuffled_indices for position in positions)
    worker.prefetched_restore_keys = []
    for position, unprefetched in zip(positions, internals.list_sampler_positions(worker), strict=True):
        assert 0 < len(unprefetched.encoded_indices) <= len(position.encoded_indices)
    assert positions != internals.list_sampler_positions(worker)


def test_local_shards_are_opened_without_the_storage_client(monkeypatch):
    factory, opened_names, open_path = open_factory(), [], internals.EPath.open
    internals.open_local_shards_directly(factory)
    monkeypatch.setattr(
        internals.EPath,
        "open",
        lambda path, *arguments, **options: opened_names.append(path.name) or open_path(path, *arguments, **options),
    )
    expected = read_keys(open_factory().build())
    assert "train-000000-000.tar" in opened_names
    opened_names.clear()
    assert read_keys(factory.build()) == expected and "train-000000-000.tar" not in opened_names


def test_a_sample_is_read_by_its_index():
    with internals.open_sample_reader(open_factory()) as read_raw_sample:
        assert read_raw_sample(7)["__key__"] == read_keys(open_factory().build())[7]


def test_each_read_of_a_rank_is_reported_with_its_index():
    factory, read_indices = open_factory(rank=1, world_size=2), []
    dataset = factory.build()
    indices = internals.watch_sample_reads(dataset, read_indices.append)
    assert len(read_keys(dataset)) == len(indices) and read_indices == list(indices)
    assert 0 < indices.start < indices.stop == len(factory)


def test_the_samples_that_a_pack_leaves_are_taken_once(monkeypatch):
    counts = []

    def take_twice(samples):
        taken = internals.take_carried_over_samples(samples)
        counts.append((len(taken), len(internals.take_carried_over_samples(samples))))
        return taken

    monkeypatch.setattr(task_encoder, "take_carried_over_samples", take_twice)
    with build_test_loader(DATASET, sequence=PACKED) as loader:
        next(iter(loader))
    assert counts[0] == (0, 0) and counts[1][0] > 0 and counts[1][1] == 0


def test_the_pinning_thread_calls_the_override_with_its_device(monkeypatch):
    monkeypatch.setattr(internals, "pin_tensor", lambda tensor, device: (tensor, device))
    assert "self._pin_memory(" in inspect.getsource(internals.PinMemoryThread)
    thread = internals.PayloadPinningThread(device := torch.device("cuda", 1))
    assert thread._pin_memory({"payload": "tensor", "layout": 1}) == {"payload": ("tensor", device), "layout": 1}


def test_the_state_types_have_distinct_names_and_cover_the_restore_keys():
    names = [cls.__name__ for cls in internals.list_state_types()]
    assert len(set(names)) == len(names) and all(map(dataclasses.is_dataclass, internals.list_state_types()))
    assert {"MapRestoreKey", "BlendRestoreKey", "ConcatRestoreKey", "StreamingPackingRestoreKey"} <= set(names)


def test_only_a_worker_whose_last_output_is_prefetched_is_marked_exhausted():
    def get_exhausted_flags(state_name):
        saved = torch.load(FIXTURES / f"states/{state_name}.pt", weights_only=True)
        position = deserialize_position(migrate_state(saved["state"])["position"])
        for worker in position.workers:
            worker.state.exhausted = False
        internals.mark_workers_exhausted(position, DropReportingDataset.is_last_output)
        return [worker.state.exhausted for worker in position.workers]

    assert get_exhausted_flags("numbered-train-padded-2-workers-step-5") == [False, False]
    assert any(get_exhausted_flags("numbered-val-padded-2-workers-step-3"))
