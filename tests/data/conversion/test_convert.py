import json
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from megatron.energon import BaseWebdatasetFactory

from energon_mm.data.conversion import convert
from tests.support.builders import make_chat, make_jpeg, write_dataset
from tests.support.conversion import read_shard_members, run_convert, write_records

pytestmark = pytest.mark.slow


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def large_source(tmp_path):
    return write_records(tmp_path, [json.dumps(make_chat("Q", "A"))] * 200_000)


def start_convert(source, output_directory, worker_count=1, **options):
    command = [sys.executable, "-m", "energon_mm", "convert", source, output_directory, f"--workers={worker_count}"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def wait_for_first_shard(process, output_directory):
    while not list(output_directory.glob(".partial/*.tar")):
        assert process.poll() is None
        time.sleep(0.02)


def assert_fails_with_one_line(process, output_directory, cause):
    lines = [line for line in process.communicate()[1].splitlines() if line and not line.startswith("Converting")]
    assert len(lines) == 1 and cause in lines[0], lines
    assert process.returncode == 2
    assert not output_directory.exists() or [entry.name for entry in output_directory.iterdir()] == [".partial"]


def test_every_row_is_written_or_rejected_with_its_reason(tmp_path, output_directory, capsys):
    (tmp_path / "a.b.JPG").write_bytes(make_jpeg())
    (tmp_path / "empty.jpg").touch()
    valid_record = make_chat("Q", "A", image="a.b.JPG", id="same.id")
    missing_image, empty_image = make_chat("Q", "A", image="missing.jpg"), make_chat("Q", "A", image="empty.jpg")
    source = write_records(tmp_path, [valid_record, "{invalid", "", missing_image, valid_record, empty_image, "[1]"])
    assert run_convert(source, output_directory, "--split", "1,0,0") == 0
    rejects = [json.loads(line) for line in (output_directory / "rejects.jsonl").read_text().splitlines()]
    assert [(reject["row"], reject["reason"]) for reject in rejects] == [
        (2, "bad JSON"),
        (4, "missing file"),
        (6, "broken media"),
        (7, "bad record"),
    ]
    members = read_shard_members(output_directory, "train")
    assert [data for name, data in members.items() if name.endswith(".jpg")] == [make_jpeg()] * 2
    assert "Rejected 4 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("valid_count", "invalid_count", "expected_sizes"),
    [
        (1, 0, [1, 0, 0]),
        (1, 4, [1, 0, 0]),
        (2, 5, [1, 1, 0]),
        (3, 0, [1, 1, 1]),
        (3, 40, [1, 1, 1]),
        (10, 0, [8, 1, 1]),
        (1000, 0, [980, 10, 10]),
    ],
)
def test_each_split_gets_a_sample_if_there_are_enough(
    tmp_path, output_directory, monkeypatch, valid_count, invalid_count, expected_sizes
):
    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", 170)
    records = [make_chat("Q", "A")] * valid_count + ["{invalid"] * invalid_count
    run_convert(write_records(tmp_path, records), output_directory)
    assert [len(read_shard_members(output_directory, split)) for split in ("train", "val", "test")] == expected_sizes


def test_splits_depend_on_the_seed_and_not_on_the_worker_count(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", 50)
    source = write_records(tmp_path, [make_chat("Q", index) for index in range(200)])

    def convert_val_split(seed, workers):
        directory = tmp_path / f"{seed}-{workers}"
        convert.convert_records([source], directory, split=(8, 2, 0), seed=seed, workers=workers)
        return read_shard_members(directory, "val")

    expected = convert_val_split(seed=0, workers=1)
    assert convert_val_split(seed=0, workers=2) == expected
    assert convert_val_split(seed=1, workers=1) != expected


def test_a_dataset_is_replaced_only_with_overwrite_and_only_on_success(tmp_path, output_directory, capsys):
    run_convert(write_records(tmp_path, [make_chat("Q", "A")] * 5), output_directory)
    (output_directory / "notes.txt").write_text("unrelated")
    original_members = read_shard_members(output_directory, "train")
    new_source = write_records(tmp_path, [make_chat("Q", "B")])
    assert run_convert(new_source, output_directory) == 2 and "--overwrite" in capsys.readouterr().err
    truncated_source = write_records(tmp_path, ['[{"messages":'], "truncated.json")
    assert run_convert(truncated_source, output_directory, "--overwrite") == 2
    assert read_shard_members(output_directory, "train") == original_members
    assert run_convert(new_source, output_directory, "--overwrite") == 0
    assert len(read_shard_members(output_directory, "*")) == 1 and (output_directory / "notes.txt").exists()


def test_the_output_directory_is_removed_if_every_row_is_rejected(tmp_path, output_directory, capsys):
    assert run_convert(write_records(tmp_path, [make_chat("Q", "A", image="missing.jpg")]), output_directory) == 2
    assert "row 1: missing.jpg: no such file" in capsys.readouterr().err and not output_directory.exists()


def test_a_killed_run_leaves_no_dataset_and_no_workers(tmp_path, large_source, output_directory):
    with start_convert(large_source, output_directory, worker_count=2) as process:
        wait_for_first_shard(process, output_directory)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert workers and all(worker.status() == "zombie" for worker in psutil.wait_procs(workers, 5)[1])
    assert [entry.name for entry in output_directory.iterdir()] == [".partial"]
    assert run_convert(write_records(tmp_path, [make_chat("Q", "A")]), output_directory) == 0
    assert len(read_shard_members(output_directory, "*")) == 1 and not list(output_directory.glob("*.tmp"))


def test_a_killed_worker_prints_a_one_line_error(large_source, output_directory):
    process = start_convert(large_source, output_directory)
    wait_for_first_shard(process, output_directory)
    next(child for child in psutil.Process(process.pid).children() if "convert" in child.cmdline()).kill()
    assert_fails_with_one_line(process, output_directory, "a convert worker was killed")


@pytest.mark.parametrize(("max_file_bytes", "cause"), [(1000, "File too large"), (10_000, "index.sqlite")])
def test_a_write_failure_prints_a_one_line_error(tmp_path, output_directory, max_file_bytes, cause):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    source = write_records(tmp_path, [make_chat("Q", "A")] * 3)
    process = start_convert(source, output_directory, preexec_fn=limit_file_size)
    assert_fails_with_one_line(process, output_directory, cause)


def test_the_index_equals_the_one_that_energon_prepares(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", 7)
    records = [make_chat("Q " * 90 * index, "A", images=[make_jpeg()] * (index % 3)) for index in range(20)]
    dataset = write_dataset(tmp_path, records, (2, 1, 1))
    reference = shutil.copytree(dataset, tmp_path / "reference", ignore=shutil.ignore_patterns("*.idx", ".nv-meta"))
    shard_names = list(json.loads((dataset / ".nv-meta/.info.json").read_text())["shard_counts"])
    BaseWebdatasetFactory.prepare_dataset(reference, shard_names, split_parts_ratio=[("train", 1)], workers=1)

    def read_index(directory):
        with closing(sqlite3.connect(directory / ".nv-meta/index.sqlite")) as database:
            files = [directory / ".nv-meta/.info.json", *sorted(directory.glob("*.idx"))]
            return sorted(database.iterdump()), [file.read_bytes() for file in files]

    assert read_index(dataset) == read_index(reference) and len(shard_names) == 9
