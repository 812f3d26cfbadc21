"""Megatron's own pretrain(), under torchrun."""

import importlib.util
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from energon_mm.data.conversion.convert import convert_records
from synthetic.checkpoints import REPOSITORY_ROOT
from tests.support.training import TrainingRun

pytestmark = pytest.mark.slow

MODEL_FLAGS = (
    "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --position-embedding-type rope --attention-dropout 0 "
    "--vocab-size 32 --make-vocab-size-divisible-by 1 "
    "--hidden-dropout 0 --calculate-per-token-loss --lr 1e-3 "
    "--lr-decay-style constant --log-interval 2 --eval-interval 100"
)


def run_training(directory, config_path, flags, rank_count=1, expects_success=True, on_gpu=False, **environment):
    directory.mkdir()
    if not on_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    environment |= {
        "NPROC": str(rank_count),
        "RECORD_DIRECTORY": str(directory),
        "SCRIPT": str(Path(__file__).with_name("recording_train.py")),
    }
    command = [REPOSITORY_ROOT / "scripts/launch.sh", config_path, *MODEL_FLAGS.split(), *flags.split()]
    result = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600
    )
    assert (result.returncode == 0) == expects_success, result.stdout[-6000:]
    (directory / "launch.log").write_text(result.stdout)
    return TrainingRun(result.returncode, directory)


def write_training_inputs(directory, sample_count, split, data, sequence):
    """Write the smoke test's data and checkpoints, with some rows lacking audio or an image. Return the config path."""
    spec = importlib.util.spec_from_file_location("smoke_data", REPOSITORY_ROOT / "scripts/smoke_data.py")
    spec.loader.exec_module(smoke_data := importlib.util.module_from_spec(spec))
    smoke_data.write_checkpoints(directory)
    rows = smoke_data.write_samples(directory, sample_count)
    for index, row in enumerate(rows):
        for media_kind in ["audio"] * (index < sample_count * 0.6) + ["image"] * (index % 4 == 1):
            del row[media_kind]
            row["conversations"][0]["value"] = row["conversations"][0]["value"].replace(f"<{media_kind}>", "")
    (directory / "train.json").write_text(json.dumps(rows))
    convert_records([directory / "train.json"], directory / "dataset", split=split, workers=1)
    model = {"type": "llava_avlm", "checkpoint": "llava", "audio_checkpoint": "whisper"}
    (config_path := directory / "config.json").write_text(
        json.dumps({"model": model, "data": {"path": "dataset", **data}, "sequence": sequence})
    )
    return config_path


def test_every_layout_gives_the_same_losses(tmp_path):
    # Each global batch is the whole training set, however it is divided. The 7 validation samples divide unevenly.
    config_path = write_training_inputs(tmp_path, 20, (8, 7, 5), {"workers": 1, "shuffle_buffer": 0}, {})
    common_flags = "--micro-batch-size 2 --global-batch-size 8 --seq-length 64 --train-iters 4"
    start_directory = tmp_path / "start"
    single_rank = run_training(
        tmp_path / "single", config_path, f"{common_flags} --eval-iters 0 --save {start_directory} --save-interval 1"
    )
    expected = {iteration: loss for iteration, loss in single_rank.read_losses().items() if iteration > 1}
    assert expected[4] < expected[2] - 0.01
    layouts = {
        "tp2": (2, "--tensor-model-parallel-size 2"),
        "pp2": (2, "--pipeline-model-parallel-size 2"),
        "dp2": (2, "--overlap-grad-reduce"),
        "tp2-pp2": (4, "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"),
        "virtual": (
            2,
            f"--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 "
            f"--save {tmp_path}/virtual-saved --save-interval 4",
        ),
    }
    runs = {}
    for name, (rank_count, flags) in layouts.items():
        flags = (
            f"{common_flags} {flags} --load {start_directory} --ckpt-step 1 --energon-mm-restart-data --full-validation"
        )
        runs[name] = run_training(tmp_path / name, config_path, flags, rank_count)
        assert runs[name].read_losses(rank_count - 1) == pytest.approx(expected, abs=1e-5), name

    first_stage, tensor_parallel_peer, last_stage = (runs["tp2-pp2"].read_events(rank, "train") for rank in range(3))
    assert [step["checksums"] for step in first_stage] == [step["checksums"] for step in tensor_parallel_peer]
    assert [step["checksums"] | {"modality_inputs": {}} for step in first_stage] == [
        step["checksums"] for step in last_stage
    ]
    assert [steps[0]["worker_count"] for steps in (first_stage, tensor_parallel_peer, last_stage)] == [1, 0, 0]
    assert len({step["length"] for step in first_stage}) > 1
    has_audio = [
        any("audios" in step["checksums"]["modality_inputs"] for step in runs["dp2"].read_events(rank, "train"))
        for rank in (0, 1)
    ]
    assert has_audio == [False, True]
    # Each sample has two targets, its answer and EOS.
    evaluation_steps = [step for rank in (0, 1) for step in runs["dp2"].read_events(rank, "evaluate")]
    assert sum(step["target_count"] for step in evaluation_steps) == 2 * (7 + 5)
    assert list((tmp_path / "virtual-saved").glob("iter_0000004/*/train_dataloader_dprank000.pt"))


def test_a_killed_run_resumes_with_the_same_batches_and_losses(tmp_path):
    config_path = write_training_inputs(
        tmp_path, 200, (1, 0, 0), {"workers": 2, "batch_size": 2}, {"packing": True, "max_length": 64}
    )
    flags = "--global-batch-size 8 --train-iters 7 --eval-iters 0"
    checkpoint_flags = f"{flags} --save {tmp_path}/saved --load {tmp_path}/saved --save-interval 3"
    uninterrupted = run_training(tmp_path / "uninterrupted", config_path, flags, 2)
    run_training(tmp_path / "killed", config_path, checkpoint_flags, 2, expects_success=False, KILL_AFTER="5")
    shutil.copytree(tmp_path / "saved", tmp_path / "damaged")
    resumed = run_training(tmp_path / "resumed", config_path, checkpoint_flags, 2)
    assert resumed.read_losses() == {
        iteration: loss for iteration, loss in uninterrupted.read_losses().items() if iteration > 3
    }
    for rank in (0, 1):
        assert [step["checksums"] for step in resumed.read_events(rank, "train")] == [
            step["checksums"] for step in uninterrupted.read_events(rank, "train")[6:]
        ]
    assert all(field in resumed.log for field in ("data wait (ms)", "pack fill", "trained tokens", "dropped: 0"))

    state_path = tmp_path / "damaged/iter_0000003/mp_rank_00/train_dataloader_dprank001.pt"
    assert torch.load(state_path, weights_only=True)["dataloader_state_dict"]["format_version"] == 3
    state_path.unlink()
    refused = run_training(
        tmp_path / "refused", config_path, f"{flags} --load {tmp_path}/damaged", 2, expects_success=False
    )
    assert "has no train_dataloader_dprank001.pt" in refused.log and "--energon-mm-restart-data" in refused.log


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_as_the_cpu_does_and_resumes(tmp_path):
    config_path = write_training_inputs(
        tmp_path, 100, (8, 1, 1), {"workers": 2, "batch_size": 2}, {"packing": True, "max_length": 64}
    )
    flags = "--global-batch-size 4 --train-iters 6 --eval-iters 1 --no-masked-softmax-fusion --no-load-rng"
    checkpoint_flags = f"{flags} --save-interval 2 --save {tmp_path}"
    cpu_losses = run_training(tmp_path / "cpu", config_path, f"{checkpoint_flags}/start").read_losses()
    gpu_run = run_training(
        tmp_path / "gpu",
        config_path,
        f"{checkpoint_flags}/gpu-saved --load {tmp_path}/start --ckpt-step 2",
        on_gpu=True,
    )
    assert gpu_run.read_losses() == pytest.approx(
        {iteration: cpu_losses[iteration] for iteration in (3, 4, 5, 6)}, abs=1e-3
    )
    resumed = run_training(
        tmp_path / "resumed", config_path, f"{flags} --load {tmp_path}/gpu-saved --ckpt-step 4", on_gpu=True
    )
    assert resumed.read_events(0, "train") == gpu_run.read_events(0, "train")[4:]
    assert resumed.read_losses() == pytest.approx(
        {iteration: gpu_run.read_losses()[iteration] for iteration in (5, 6)}, abs=1e-5
    )


def test_a_dead_worker_ends_the_job(tmp_path):
    config_path = write_training_inputs(tmp_path, 20, (1, 0, 0), {"workers": 1, "batch_size": 2}, {"max_length": 64})
    flags = "--global-batch-size 4 --train-iters 50 --eval-iters 0 --bf16 --pipeline-model-parallel-size 2"
    run = run_training(tmp_path / "run", config_path, flags, 2, expects_success=False, KILL_WORKER_AFTER="2")
    assert "a data worker died" in run.log
