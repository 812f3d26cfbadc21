"""Shards in a real S3 server on loopback. Requires rclone 1.65 or later on the PATH."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from energon_mm.data.conversion import convert
from tests.support.builders import make_chat, make_wav, write_config, write_dataset
from tests.support.conversion import build_convert_command, kill_when, read_files, run_convert, write_records
from tests.support.loaders import make_numbered_records

pytestmark = [pytest.mark.slow, pytest.mark.skipif(shutil.which("rclone") is None, reason="rclone is not installed")]

RESUME_PROGRAM = """
import sys, itertools, energon_mm
from tests.support.loaders import get_record_numbers
config = energon_mm.load_config(sys.argv[1])
with energon_mm.build_loader(config) as first, energon_mm.build_loader(config, encoder=first.encoder) as second:
    numbers = get_record_numbers(itertools.islice(first, 2))
    second.restore_state(first.save_state())
    numbers += get_record_numbers(itertools.islice(second, 2))
print(sorted(numbers))
"""

READ_AFTER_FORK_PROGRAM = """
import os, psutil, energon_mm
from megatron.energon.epathlib import EPath
energon_mm.MultimodalTaskEncoder
def get_local_ports():
    return {connection.laddr.port for connection in psutil.Process().net_connections("tcp")}
path = EPath("msc://store/file.txt")
assert path.read_text() == "content"
parent_ports = get_local_ports()
assert parent_ports, "the parent keeps no connection open"
if not os.fork():
    print(path.read_text(), bool(get_local_ports() - parent_ports), flush=True)
    os._exit(0)
os.wait()
"""

READ_RANGES_PROGRAM = """
import sys
from megatron.energon import SystemFileStore, WorkerConfig
from energon_mm.data.energon_internals import open_sample_reader
from energon_mm.data.sample_files import build_sample_reader
from energon_mm.data.sample_reader import read_sample
from energon_mm.data.sources import open_split
factory = open_split(sys.argv[1], "train", WorkerConfig.default_worker_config(0), False).datasets[0].dataset
with open_sample_reader(factory) as read:
    (shared,) = read_sample(factory.load_sample(read(0)))[0].iter_all_media()
read_auxiliary = build_sample_reader({}, [SystemFileStore("msc://store/media")])
for file in (shared.content, read_auxiliary("speech.wav")):
    print(len(file), file.read_range(70_000, 8).hex(), len(file.read_range(len(file) - 3, 9)), file.resident_byte_count)
try:
    read_auxiliary("absent.wav")
except ValueError as error:
    print(error.reason)
"""


@pytest.fixture
def s3_environment(tmp_path):
    """The environment of a process for which `msc://store` and `s3://bucket` are `tmp_path/served/bucket`."""
    (tmp_path / "served/bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    provider = {
        "type": "s3",
        "options": {"base_path": "bucket", "endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"},
    }
    credentials = {"type": "S3Credentials", "options": {"access_key": "tester", "secret_key": "testing"}}
    (tmp_path / "msc.json").write_text(
        json.dumps({"profiles": {"store": {"storage_provider": provider, "credentials_provider": credentials}}})
    )
    environment = os.environ | {
        "MSC_CONFIG": str(tmp_path / "msc.json"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        # rclone would return an upload's checksum with each ranged read, which the client then rejects.
        "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
        "HOME": str(tmp_path),
    }
    server_command = [
        "rclone",
        "serve",
        "s3",
        f"--addr=127.0.0.1:{port}",
        "--auth-key=tester,testing",
        tmp_path / "served",
    ]
    with subprocess.Popen(server_command, env=environment) as server:
        try:
            for _ in range(200):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield environment
        finally:
            server.kill()


@pytest.fixture
def run_with_s3(s3_environment):
    def run_program(program, *arguments):
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.run(command, env=s3_environment, capture_output=True, text=True, timeout=300)

    return run_program


def test_shards_load_and_resume_from_s3(tmp_path, run_with_s3):
    write_dataset(tmp_path / "served/bucket", make_numbered_records(12))
    config_path = write_config(tmp_path, data={"path": "msc://store/shards", "workers": 2, "batch_size": 3})
    result = run_with_s3(RESUME_PROGRAM, config_path)
    assert result.stdout.strip() == str(list(range(12))), result.stderr


def test_a_forked_worker_opens_its_own_connection(tmp_path, run_with_s3):
    (tmp_path / "served/bucket/file.txt").write_text("content")
    result = run_with_s3(READ_AFTER_FORK_PROGRAM)
    assert result.stdout.strip() == "content True", result.stderr


def write_shared_audio_records(directory, row_count):
    directory.mkdir(exist_ok=True)
    (directory / "speech.wav").write_bytes(make_wav(4.0))
    return write_records(directory, [make_chat("Q", index, audio="speech.wav") for index in range(row_count)])


def test_convert_continues_on_s3_after_a_kill_and_media_is_read_in_ranges(
    tmp_path, s3_environment, run_with_s3, monkeypatch
):
    source, dataset = write_shared_audio_records(tmp_path / "served/bucket/media", 15), tmp_path / "served/bucket/a/b"
    command = build_convert_command(source, "s3://bucket/a/b", "--split=1,0,0", "--workers=1", chunk_rows=3)
    kill_when(command, (dataset / ".partial/progress/chunk-000001.json").exists, env=s3_environment)
    assert not (dataset / ".nv-meta").exists()
    finished = {name: (dataset / name).stat().st_ino for name in ("media-000000.bin", "train-000001-000.tar")}
    result = subprocess.run(command, env=s3_environment, capture_output=True, text=True)
    assert "Wrote msc://_s3-bucket/a/b." in result.stdout and "Shards reused" in result.stdout, result.stderr
    assert all((dataset / name).stat().st_ino == inode for name, inode in finished.items())

    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", 3)
    run_convert(source, tmp_path / "local", "--split=1,0,0")
    assert read_files(dataset) == read_files(tmp_path / "local")

    result, audio = run_with_s3(READ_RANGES_PROGRAM, "msc://_s3-bucket/a/b"), make_wav(4.0)
    expected_line = f"{len(audio)} {audio[70_000:70_008].hex()} 3 0"
    assert result.stdout.splitlines() == [expected_line, expected_line, "missing file"], result.stderr


def test_a_dataset_on_s3_is_replaced_only_with_overwrite_and_only_on_success(tmp_path, s3_environment, monkeypatch):
    dataset = tmp_path / "served/bucket/dataset"
    run_convert(write_shared_audio_records(tmp_path / "old", 5), dataset)
    (dataset / "notes.txt").write_text("unrelated")
    old_files = read_files(dataset)
    source = write_records(tmp_path, [make_chat("Q", index) for index in range(10)])
    command = build_convert_command(source, "msc://store/dataset", "--split=1,0,0", "--workers=1", chunk_rows=2)
    assert b"pass --overwrite" in subprocess.run(command, env=s3_environment, capture_output=True).stderr

    command.append("--overwrite")
    kill_when(command, (dataset / ".partial/progress/chunk-000001.json").exists, env=s3_environment)
    assert {name: data for name, data in read_files(dataset).items() if not name.startswith(".partial")} == old_files

    result = subprocess.run(command, env=s3_environment, capture_output=True, text=True)
    assert "Shards reused" in result.stdout, result.stderr
    monkeypatch.setattr(convert, "_MAX_CHUNK_ROWS", 2)
    run_convert(source, tmp_path / "local", "--split=1,0,0")
    assert read_files(dataset) == read_files(tmp_path / "local") | {"notes.txt": b"unrelated"}


@pytest.mark.parametrize(
    ("url", "record", "cause"),
    [("msc://absent/dataset", make_chat("Q", "A"), "absent"), ("msc://store/dataset", "[1]", "none of the 1 rows")],
)
def test_a_failed_conversion_to_s3_prints_one_line_and_leaves_nothing(tmp_path, s3_environment, url, record, cause):
    command = build_convert_command(write_records(tmp_path, [record]), url, chunk_rows=9)
    result = subprocess.run(command, env=s3_environment, capture_output=True, text=True)
    assert result.returncode == 2 and cause in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    assert not read_files(tmp_path / "served")
