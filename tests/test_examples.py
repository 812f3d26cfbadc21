"""The examples that train a transformers model."""

import math
import multiprocessing
import os
import runpy
import shutil
import socket
import sys

import pytest
import torch
from safetensors.torch import load_file

from synthetic.checkpoints import REPOSITORY_ROOT, edit_checkpoint
from tests.support.builders import get_processor_encoder, make_chat, make_jpeg, write_config, write_dataset
from tests.support.oracle import build_model, load_processor, make_single_turn_record, run_processor_on_record

pytestmark = pytest.mark.slow


def run_on_two_ranks(script, *arguments):
    """Do what torchrun does, by forking, which saves importing the libraries in each process."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def run_rank(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.argv = [script, *map(str, arguments)]
        runpy.run_path(str(REPOSITORY_ROOT / "examples" / script), run_name="__main__")

    processes = [multiprocessing.get_context("fork").Process(target=run_rank, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a forked process cannot use CUDA")
@pytest.mark.parametrize("script", ["train_with_trainer.py", "train_with_accelerate.py"])
def test_a_resumed_run_ends_with_the_weights_of_an_uninterrupted_one(tmp_path, script):
    checkpoint, output_directory = edit_checkpoint("gemma3", tmp_path / "model", {"config.json": {}}), tmp_path / "out"
    build_model("gemma3").save_pretrained(checkpoint)
    records = [make_chat(f"Q{index}", f"A{index}", images=[make_jpeg(seed=index)] * (index % 2)) for index in range(40)]
    config_file = write_config(
        tmp_path,
        "transformers",
        {"path": write_dataset(tmp_path / "data", records)},
        {"packing": True, "max_length": 80},
        "transformers",
        checkpoint=checkpoint,
    )

    def train():
        run_on_two_ranks(script, config_file, output_directory, "--steps=4", "--save-interval=2")
        return [load_file(output_directory / f"checkpoint-{step}/model.safetensors") for step in (2, 4)]

    halfway, expected = train()
    assert any(not torch.equal(halfway[name], expected[name]) for name in expected)
    assert {path.name for path in output_directory.glob("checkpoint-2/loader-*")} == {"loader-0.pt", "loader-1.pt"}
    shutil.rmtree(output_directory / "checkpoint-4")
    # A run that started again would now differ.
    other_model = type(build_model("gemma3"))(build_model("gemma3").config)
    other_model.save_pretrained(checkpoint)
    torch.testing.assert_close(train()[1], expected, rtol=0, atol=1e-7)


def compute_log_probability(model, question, answer, images):
    """Return the log probability of `answer` and its stop token, with transformers alone."""
    processor = load_processor("gemma3")
    record = make_single_turn_record(["image"] * len(images), answer)
    record["messages"][0]["content"][-1]["text"] = question
    ids = (inputs := run_processor_on_record("gemma3", record, images))["input_ids"][0].tolist()
    end = len(ids) - ids[::-1].index(processor.tokenizer.convert_tokens_to_ids("<end_of_turn>"))
    start = max(index for index in range(end) if processor.decode(ids[index:end]) == f"{answer}<end_of_turn>")
    log_probabilities = model(**inputs).logits[0].log_softmax(-1)
    return sum(log_probabilities[index - 1, ids[index]] for index in range(start, end))


@pytest.mark.parametrize("packing", [False, True])
def test_the_dpo_loss_equals_a_direct_computation_with_transformers(packing):
    pairs = [("Which?", "A cat", "Certainly a dog", [make_jpeg()]), ("Why?", "Because of its ears", "No", [])]
    reference = build_model("gemma3").eval()
    torch.manual_seed(1)
    policy = type(reference)(reference.config).eval()
    margins = [
        sum(
            sign * compute_log_probability(model, question, answer, images)
            for sign, model, answer in (
                (1, policy, chosen),
                (-1, reference, chosen),
                (-1, policy, rejected),
                (1, reference, rejected),
            )
        )
        for question, chosen, rejected, images in pairs
    ]
    expected = -torch.nn.functional.logsigmoid(0.7 * torch.stack(margins)).mean()
    encoder = get_processor_encoder("gemma3", objective="preference", sequence={"packing": packing})
    batch = encoder.encode_records(
        [dict(zip(("prompt", "chosen", "rejected", "images"), pair, strict=True)) for pair in pairs]
    )
    compute_dpo_loss = runpy.run_path(str(REPOSITORY_ROOT / "examples/train_dpo.py"))["compute_dpo_loss"]
    torch.testing.assert_close(compute_dpo_loss(policy, reference, batch, 0.7), expected, rtol=0, atol=1e-5)
    assert abs(expected.item() - math.log(2)) > 1e-3


def test_the_dpo_example_lowers_its_loss_and_saves_a_model(tmp_path, monkeypatch, capsys):
    checkpoint = edit_checkpoint("gemma3", tmp_path / "model", {"config.json": {}})
    build_model("gemma3").save_pretrained(checkpoint)
    dataset = write_dataset(tmp_path / "data", [{"prompt": "Q", "chosen": "A", "rejected": "B", "image": make_jpeg()}])
    options = {"batch_format": "transformers", "objective": "preference", "checkpoint": checkpoint}
    config_file = write_config(tmp_path, "transformers", {"path": dataset}, **options)
    monkeypatch.setattr(sys, "argv", ["", config_file, str(tmp_path / "out"), "--steps=3", "--learning-rate=0.01"])
    runpy.run_path(str(REPOSITORY_ROOT / "examples/train_dpo.py"), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses[0] == 0.6931 and losses[2] < losses[1] < losses[0]
    assert (tmp_path / "out/model.safetensors").exists()
