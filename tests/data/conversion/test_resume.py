"""`convert` after an interruption, and on Ray."""

import os

import pytest

from energon_mm.core.errors import ConfigError
from energon_mm.data.conversion import convert, dataset_index
from energon_mm.data.conversion.convert import convert_records
from tests.support.builders import make_chat, make_jpeg, make_wav
from tests.support.conversion import build_convert_command, kill_when, read_files, run_convert, write_records
from tests.support.loaders import build_test_loader

CHUNK_ROWS, CHUNK_COUNT = 4, 3

# The worker that first reaches row 50 receives SIGKILL, with a shard half written.
KILL_RAY_WORKER_PROGRAM = """
import os, pathlib, signal, sys
from energon_mm.cli import main
from energon_mm.data.conversion import convert, dataset_writer, shard_writer
marker = pathlib.Path("killed").absolute()
def write_chunk(*arguments, **options):
    from unittest.mock import patch
    serialize = shard_writer.serialize_conversation
    def serialize_or_die(conversation, origin, write_shared):
        if origin.endswith("row 50") and not marker.exists():
            marker.write_bytes(pathlib.Path("/proc/self/cmdline").read_bytes())
            os.kill(os.getpid(), signal.SIGKILL)
        return serialize(conversation, origin, write_shared)
    with patch.object(shard_writer, "serialize_conversation", serialize_or_die):
        return shard_writer.write_chunk(*arguments, **options)
convert._MAX_CHUNK_ROWS, dataset_writer.write_chunk = 20, write_chunk
sys.exit(main())
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Chunk 0 has a frame directory and a missing image, chunk 1 an image, and chunk 2 shares an audio file."""
    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", CHUNK_ROWS)
    (tmp_path / "frames").mkdir()
    for name, data in {"frames/1.jpg": make_jpeg(), "photo.jpg": make_jpeg(), "speech.wav": make_wav()}.items():
        (tmp_path / name).write_bytes(data)
    media = {0: {"video": "frames"}, 1: {"image": "later.jpg"}, 5: {"image": "photo.jpg"}}
    media |= dict.fromkeys([9, 10], {"audio": "speech.wav"})  # noqa: RUF024
    return write_records(
        tmp_path, [make_chat("Q", index, **media.get(index, {})) for index in range(CHUNK_ROWS * CHUNK_COUNT)]
    )


def convert_until_interrupt(source, output_directory, **options):
    """Interrupt a conversion after all its shards are written."""

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dataset_index.DatasetIndex, "finalize", interrupt)
        convert_records([source], output_directory, workers=1, **options)


def replace_keeping_size_and_time(path, old, new):
    status = path.stat()
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_last_bytes(path):
    replace_keeping_size_and_time(path, path.read_bytes()[-12:-2], bytes(10))


CHANGES = {
    "nothing": (lambda root: None, {}, 3),
    "a source": (lambda root: replace_keeping_size_and_time(root / "rows.jsonl", b'"Q"', b'"R"'), {}, 0),
    "an image": (lambda root: edit_last_bytes(root / "photo.jpg"), {}, 2),
    "a shared file": (lambda root: edit_last_bytes(root / "speech.wav"), {}, 2),
    "a missing file": (lambda root: (root / "later.jpg").write_bytes(make_jpeg()), {}, 2),
    "a frame directory": (lambda root: (root / "frames/2.jpg").write_bytes(make_jpeg()), {}, 2),
    "a shard": (lambda root: os.truncate(root / "out/.partial/train-000001-000.tar", 512), {}, 2),
    "a record": (lambda root: os.truncate(root / "out/.partial/progress/chunk-000001.json", 9), {}, 2),
    "seed": (lambda root: None, {"seed": 1}, 0),
    "split": (lambda root: None, {"split": (0, 1, 0)}, 0),
    "ignored_keys": (lambda root: None, {"ignored_keys": ["id"]}, 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_shard_is_reused_only_if_none_of_its_inputs_changed(tmp_path, source, name):
    change, changed_options, expected_count = CHANGES[name]
    convert_until_interrupt(source, tmp_path / "out", split=(1, 0, 0))
    change(tmp_path)
    options = {"split": (1, 0, 0), "workers": 1, **changed_options}
    assert convert_records([source], tmp_path / "out", **options).reused_shard_count == expected_count
    convert_records([source], tmp_path / "expected", **options)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")


def test_an_interrupted_dataset_does_not_open_and_survives_a_mistyped_command(tmp_path, source):
    convert_until_interrupt(source, tmp_path / "out", split=(1, 0, 0))
    with pytest.raises(ConfigError, match="is not prepared"):
        build_test_loader(tmp_path / "out")
    assert run_convert(source, tmp_path / "out", "--media-root", tmp_path / "absent") == 2
    assert convert_records([source], tmp_path / "out", split=(1, 0, 0), workers=1).reused_shard_count == CHUNK_COUNT


def write_long_source(directory, row_count):
    (directory / "speech.wav").write_bytes(make_wav())
    records = [make_chat("Q", index, audio=None if index % 7 else "speech.wav") for index in range(row_count)]
    return write_records(directory, ["{invalid", *records][::-1])


@pytest.mark.slow
def test_a_killed_run_continues_without_rewriting_finished_shards(tmp_path, monkeypatch):
    source, output_directory = write_long_source(tmp_path, 200), tmp_path / "out"
    command = build_convert_command(source, output_directory, "--workers=2", chunk_rows=20)
    kill_when(command, (output_directory / ".partial/progress/chunk-000001.json").exists)
    finished = {path.name: path.stat().st_ino for path in output_directory.glob(".partial/*-000001-*.tar")}
    assert finished and [entry.name for entry in output_directory.iterdir()] == [".partial"]
    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", 20)
    assert run_convert(source, output_directory) == 0 and run_convert(source, tmp_path / "expected") == 0
    assert all((output_directory / name).stat().st_ino == inode for name, inode in finished.items())
    assert read_files(output_directory) == read_files(tmp_path / "expected")


@pytest.mark.slow
def test_ray_writes_the_same_bytes_although_a_worker_is_killed(tmp_path, ray_cluster, monkeypatch):
    source = write_long_source(tmp_path, 100)
    arguments = ["convert", source.name, "out", "--ray-address", ray_cluster.address]
    result = ray_cluster.run_python("-c", KILL_RAY_WORKER_PROGRAM, *arguments, cwd=tmp_path)
    assert result.stdout.startswith("Wrote out."), result.stderr
    assert "ray::" in (tmp_path / "killed").read_text()
    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", 20)
    run_convert(source, tmp_path / "expected")
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")
