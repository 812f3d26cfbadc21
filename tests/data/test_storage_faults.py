"""Loaders on a real S3 server behind a proxy that injects faults. Requires rclone 1.65 or later on the PATH.

With OUTAGE_SECONDS=65 in the environment, the outages last that long and the retry delays are the real ones.
"""

import json
import os
import shutil
from itertools import islice

import pytest
from botocore.exceptions import SSLError
from megatron.energon import WorkerConfig, get_loader, get_val_dataset
from megatron.energon.epathlib import EPath

from energon_mm import DataError, MultimodalTaskEncoder
from energon_mm.data import storage_retries
from tests.support.builders import make_chat, make_config, make_jpeg, write_dataset
from tests.support.energon import prepare_jsonl_dataset
from tests.support.fault_proxy import serve_with_faults
from tests.support.loaders import build_test_loader, get_record_numbers, make_numbered_records, write_blend

pytestmark = [pytest.mark.slow, pytest.mark.skipif(shutil.which("rclone") is None, reason="rclone is not installed")]

IS_REAL_TIME = "OUTAGE_SECONDS" in os.environ
OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", 0.5))
TRANSIENT_FAULTS = [429, 500, 502, 503, "reset", "reset in body", "close in body"]
LARGE_CONTENT = bytes(range(256)) * 4096


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """It holds converted shards, and a JSON Lines file with its images beside it."""
    directory = tmp_path_factory.mktemp("served") / "bucket"
    write_dataset(directory, make_numbered_records(30), (3, 1, 0))
    (directory / "lines").mkdir()
    for number in range(12):
        (directory / f"lines/{number}.jpg").write_bytes(make_jpeg(seed=number))
    records = [make_chat("Q", f"#{100 + number}#", image=f"{number}.jpg") for number in range(12)]
    prepare_jsonl_dataset(directory / "lines/rows.jsonl", records)
    (directory / "large.bin").write_bytes(LARGE_CONTENT)
    return directory


@pytest.fixture(scope="module")
def running_proxy(bucket):
    with serve_with_faults(bucket.parent) as proxy, pytest.MonkeyPatch.context() as patch:
        # Without retries in boto3, every fault reaches the code under test.
        options = {} if IS_REAL_TIME else {"retries": {"total_max_attempts": 1}}
        profiles = {
            "faulty": proxy.make_profile(**options),
            "multipart": proxy.make_profile(**options, multipart_threshold=1 << 18, multipart_chunksize=1 << 18),
            "limited": {**proxy.make_profile(**options), "retry": {"attempts": 4, "delay": 0.01}},
        }
        (config_path := bucket.parent.parent / "faults-msc.json").write_text(json.dumps({"profiles": profiles}))
        patch.setenv("MSC_CONFIG", str(config_path))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        if not IS_REAL_TIME:
            patch.setattr(storage_retries, "_FIRST_DELAY_SECONDS", 0.002)
        yield proxy


@pytest.fixture
def proxy(running_proxy):
    running_proxy.inject()
    return running_proxy


def read_across_restore(root, directory, before_each_phase=lambda: None):
    """Return the record numbers of each batch of both datasets, from start-up through a save and a restore."""
    path = write_blend(directory, (f"{root}/shards", 3), (f"{root}/lines/rows.jsonl", 1))
    options = {"workers": 1, "batch_size": 1, "shuffle_buffer": 4}
    before_each_phase()
    with build_test_loader(path, **options) as loader:
        before_each_phase()
        batches = list(islice(loader, 6))
        before_each_phase()
        state = loader.save_state()
    with build_test_loader(path, **options) as loader:
        before_each_phase()
        loader.restore_state(state)
        batches += islice(loader, 6)
    assert not loader.drops.dropped
    return get_record_numbers(batches)


@pytest.fixture(scope="module")
def expected_numbers(bucket, tmp_path_factory):
    numbers = read_across_restore(bucket, tmp_path_factory.mktemp("blend"))
    assert min(numbers) < 100 <= max(numbers)
    return numbers


def test_throttling_and_resets_do_not_change_the_batches(tmp_path, proxy, expected_numbers):
    proxy.inject(TRANSIENT_FAULTS, rate=0.3)
    assert read_across_restore("msc://faulty", tmp_path) == expected_numbers
    assert proxy.inject().keys() >= set(map(str, TRANSIENT_FAULTS))


def test_outages_at_start_up_in_workers_and_on_save_and_restore_do_not_change_the_batches(
    tmp_path, proxy, expected_numbers, caplog
):
    def start_outage():
        EPath("msc://faulty/large.bin").size()  # It returns when the previous outage is over.
        proxy.inject(outage_seconds=OUTAGE_SECONDS)

    assert read_across_restore("msc://faulty", tmp_path, start_outage) == expected_numbers
    assert "retrying msc://faulty/shards" in caplog.text


def test_plain_energon_skips_no_sample(bucket, proxy):
    def read_all(path):
        encoder = MultimodalTaskEncoder.from_config(make_config())
        worker_config = WorkerConfig(rank=0, world_size=1, num_workers=0)
        dataset = get_val_dataset(path, worker_config=worker_config, batch_size=4, task_encoder=encoder)
        return get_record_numbers(get_loader(dataset))

    proxy.inject(TRANSIENT_FAULTS, rate=0.3)
    assert read_all("msc://faulty/shards") == read_all(bucket / "shards") != []


@pytest.mark.parametrize("profile", ["faulty", "multipart"])
@pytest.mark.parametrize("fault", ["reset in body", "close in body"])
def test_an_interrupted_download_has_the_whole_content(proxy, profile, fault):
    proxy.inject([fault], rate=0.6)
    assert all(EPath(f"msc://{profile}/large.bin").read_bytes() == LARGE_CONTENT for _ in range(3))
    assert proxy.inject()[fault]


@pytest.mark.parametrize(
    ("name", "status", "object_name"),
    [
        ("shards", 403, "train-000000-000.tar"),
        ("shards", 404, "train-000000-000.tar"),
        ("lines/rows.jsonl", 403, ".jpg"),
    ],
)
def test_a_permanent_error_in_a_worker_stops_the_run_with_the_object_name(proxy, name, status, object_name):
    with build_test_loader(f"msc://faulty/{name}", workers=1) as loader:
        proxy.inject([status], path_part=object_name)
        with pytest.raises((OSError, DataError), match=object_name):
            next(iter(loader))
    assert proxy.inject()[str(status)] <= 12  # The prefetched batches make a few requests each.


def test_an_outage_past_the_limit_stops_the_run_with_the_object_name(proxy, monkeypatch):
    monkeypatch.setattr(storage_retries, "MAX_OUTAGE_SECONDS", 0.2)
    with build_test_loader("msc://faulty/lines/rows.jsonl", workers=1) as loader:
        proxy.inject([503], path_part=".jpg")
        with pytest.raises(DataError, match=r"cannot access msc://faulty/lines/\d+\.jpg after \d+ attempts"):
            next(iter(loader))


def test_the_retry_settings_of_a_profile_replace_the_defaults(proxy):
    with EPath("msc://limited/large.bin").open("rb") as file:
        proxy.inject([503])
        with pytest.raises(DataError, match="after 4 attempts"):
            file.read(10)
    assert IS_REAL_TIME or proxy.inject() == {"503": 4}


def test_a_rejected_certificate_is_permanent():
    assert storage_retries.is_transient_error(SSLError(endpoint_url="", error="[SSL: UNEXPECTED_EOF_WHILE_READING]"))
    assert not storage_retries.is_transient_error(SSLError(endpoint_url="", error="[SSL: CERTIFICATE_VERIFY_FAILED]"))
