import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from energon_mm import build_loader, load_config
from energon_mm.cli.check import statistics
from energon_mm.data.check_encoder import SampleReport
from synthetic.checkpoints import edit_checkpoint
from synthetic.media import encode_video, generate_panning_frames
from tests.support.builders import get_encoder, make_chat, make_jpeg, write_config, write_dataset
from tests.support.conversion import read_shard_members
from tests.support.loaders import make_numbered_records, make_text_records, write_blend

pytestmark = pytest.mark.slow


def test_counts_equal_those_of_a_loader_pass(tmp_path, run_cli):
    dataset = write_dataset(tmp_path, make_numbered_records(40, bad={2, 3, 8}), (0, 3, 1))
    config_file = write_config(tmp_path, data={"path": dataset, "batch_size": 4})
    header_report = json.loads(run_cli("check", config_file, "--json").out)
    deep_report = json.loads(run_cli("check", config_file, "--json", "--deep", expected_status=1).out)
    assert (header_report["samples"], header_report["dropped"], deep_report["dropped"]) == (40, 2, 3)
    expected = {"kept": 0, "trained_tokens": 0, "media_tokens": 0}
    for split in ("val", "test"):
        with build_loader(load_config(config_file), split, encoder=get_encoder()) as loader:
            for batch in loader:
                expected["kept"] += len(batch["labels"])
                expected["trained_tokens"] += batch["loss_mask"].sum()
                expected["media_tokens"] += (batch["input_ids"] == get_encoder().special_token_ids["images"]).sum()
    assert {key: deep_report[key] for key in expected} == expected
    assert deep_report["suggested_max_length"] == 5120 and deep_report["pack_fill"] > 0.98
    text = run_cli("check", config_file).out
    assert "overlong: 2" in text and "rows.jsonl row 3" in text
    assert "type qwen2_vl, set in the config" in text and "image: planned from headers" in text


def test_exceeding_the_drop_rate_in_one_split_fails(tmp_path, run_cli):
    valid_dataset = write_dataset(tmp_path / "valid", [make_chat("Q", "A")] * 1000, (97, 3, 0))
    val_indices = {int(name[:9]) for name in read_shard_members(valid_dataset, "val")}
    records = [make_chat("Q") if index in val_indices else make_chat("Q", "A") for index in range(1000)]
    config_file = write_config(tmp_path, data={"path": write_dataset(tmp_path / "invalid", records, (97, 3, 0))})
    assert "0.05 in val" in run_cli("check", config_file, expected_status=1).out


def test_a_blend_source_without_train_samples_fails(tmp_path, run_cli):
    complete_dataset = write_dataset(tmp_path / "complete", make_numbered_records(3), (1, 1, 0))
    val_dataset = write_dataset(tmp_path / "val_only", make_numbered_records(3), (0, 1, 0))
    config_file = write_config(tmp_path, data={"path": write_blend(tmp_path, (complete_dataset, 1), (val_dataset, 1))})
    assert f"lists {val_dataset}, which has no train samples" in run_cli("check", config_file, expected_status=2).err


def test_the_imbalance_follows_the_blend_weights_and_balancing(tmp_path, run_cli):
    checkpoint = edit_checkpoint("qwen2vl", tmp_path / "model", {"config.json:vision_config": {"depth": 2000}})
    text_dataset = write_dataset(tmp_path / "text", make_text_records(20))
    image_dataset = write_dataset(tmp_path / "images", [make_chat("Q", "A", image=make_jpeg())] * 20)

    def predict(image_weight, balance_cost):
        data = {"path": write_blend(tmp_path, (text_dataset, 1), (image_dataset, image_weight))}
        sequence = {"max_length": 512, "balance_cost": balance_cost}
        config_file = write_config(tmp_path, data=data, sequence=sequence, checkpoint=checkpoint)
        output = run_cli("check", config_file, "--split=train", "--workers=1", "--ranks=64", "--packs-per-step=4").out
        return float(re.search(r"slowest of 64 ranks would compute ([\d.]+) times", output)[1])

    assert predict(1000, False) < predict(1, True) < 1.1 < predict(1, False)


@pytest.mark.parametrize(
    ("flags", "batch_format", "message"),
    [
        (["--packs-per-step=4"], "megatron", "no effect without --ranks"),
        (["--ranks=2", "--packs-per-step=3"], "megatron", "multiple of data.batch_size 2"),
        (["--ranks=2"], "transformers", "set sequence.packing: true"),
    ],
)
def test_a_step_that_cannot_be_simulated_is_refused(tmp_path, run_cli, flags, batch_format, message):
    config_file = write_config(tmp_path, data={"batch_size": 2}, batch_format=batch_format)
    assert message in run_cli("check", config_file, *flags, expected_status=2).err


def test_merged_statistics_equal_those_of_one_pass(monkeypatch):
    monkeypatch.setattr(statistics, "_RESERVOIR_SIZE", 30)
    monkeypatch.setattr(statistics, "_MIN_RESERVOIR_SIZE_PER_SOURCE", 4)
    reports = [
        SampleReport(f"source {key // 100}", str(key), key, reason=None if key % 9 else "bad", packing=(key, 0, 1.0))
        for key in range(500)
    ]

    def summarize(partitions):
        total = statistics.SplitStatistics()
        for partition in partitions:
            (partial := statistics.SplitStatistics()).add_samples(partition)
            total.merge(partial)
        sources = {
            name: replace(source, reservoir=total.get_reservoir(source)) for name, source in total.sources.items()
        }
        return replace(total, sources=sources)

    expected = summarize([reports])
    random.Random(0).shuffle(reports)
    assert summarize([reports[:7], reports[7:300], reports[300:]]) == expected
    assert [example.key for example in expected.sources["source 0"].drop_examples["bad"]] == ["0", "9", "18"]
    assert len(expected.sources["source 0"].reservoir) == 6


def test_the_report_on_ray_equals_the_local_one_although_a_worker_is_killed(tmp_path, run_cli, ray_cluster):
    numbered = write_dataset(tmp_path / "numbered", make_numbered_records(500, bad={2, 3, 8, 250, 404, 498}))
    small = write_dataset(tmp_path / "small", make_text_records(3))
    config_file = write_config(tmp_path, data={"path": write_blend(tmp_path, (numbered, 3), (small, 1))})
    arguments = "check", config_file, "--json", "--deep", "--ranks=8"
    with ThreadPoolExecutor(1) as executor:
        run = executor.submit(
            ray_cluster.run_python, "-m", "energon_mm", *arguments, "--workers=1", "--ray-address", ray_cluster.address
        )
        while not (workers := ray_cluster.list_busy_workers()):
            assert not run.done(), run.result().stderr
            time.sleep(0.05)
        workers[0].kill()
    assert run.result().stdout == run_cli(*arguments, "--workers=2").out, run.result().stderr
    assert json.loads(run.result().stdout)["dropped"] == 6


def test_samples_are_counted_by_the_features_that_they_use(tmp_path, run_cli):
    video = encode_video(generate_panning_frames(30))
    records = [
        {"image": make_jpeg(), "caption": "A cat.", "max_pixels": 9408},
        make_chat("Q", "<bbox>", image=make_jpeg(), objects={"bbox": [[1, 2, 30, 40]]}, weight=2),
        make_chat("Q", "A", video=video, video_start=1, weight=0.5),
        make_chat("Q", "A", rejected_response="B"),
        make_chat("Q", "A", weight=1),
    ]
    dataset = write_dataset(tmp_path, records)
    output = run_cli("check", write_config(tmp_path, data={"path": dataset, "max_drop_rate": 1})).out
    assert "Features   loss weights 2, boxes 1, clips 1, documents 1, media options 1\n" in output
    assert "preference pair: 1" in output
    config_file = write_config(tmp_path, data={"path": dataset, "max_drop_rate": 1}, objective="preference")
    assert json.loads(run_cli("check", config_file, "--json").out)["features"] == {"pairs": 1}
