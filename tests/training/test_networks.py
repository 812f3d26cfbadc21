"""`energon-mm train` computes the losses and the gradients of transformers' own models."""

from collections import Counter

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from energon_mm import MultimodalTaskEncoder, load_config
from energon_mm.weights.export import export_checkpoint
from synthetic.media import encode_video, generate_panning_frames
from tests.support.builders import make_chat, make_jpeg
from tests.support.networks import NETWORKS, save_network
from tests.support.training import run_train, write_training_config

pytestmark = pytest.mark.slow

# One such step subtracts the gradient from the weights, so the export shows it.
GRADIENT_STEP = "--train-iters 1 --optimizer sgd --sgd-momentum 0 --lr 1 --lr-decay-style constant --clip-grad 0"
#: The rank count, the ranks that have the losses, and the flags.
LAYOUTS = {
    "one": (1, [0], ""),
    "tp2": (2, [0], "--tensor-model-parallel-size 2"),
    "pp2": (2, [1], "--pipeline-model-parallel-size 2"),
    "dp2": (2, [0, 1], ""),
    "sequence_parallel": (2, [0], "--tensor-model-parallel-size 2 --sequence-parallel"),
    "expert_parallel": (2, [0, 1], "--expert-model-parallel-size 2"),
    "recompute": (1, [0], "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"),
    "tp2_pp2": (4, [2], "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"),
}
BASIC_LAYOUTS = ("one", "tp2", "pp2", "dp2")
EXTRA_LAYOUTS = {
    "qwen3_vl": ("sequence_parallel", "recompute"),
    "qwen3_vl_moe": ("expert_parallel", "tp2_pp2"),
    "qwen2": ("sequence_parallel",),
}


def make_records(has_video):
    """Each answer starts with its own letter, which identifies the record in a batch."""
    last_media = {"video": encode_video(generate_panning_frames(12))} if has_video else {"image": make_jpeg(seed=3)}
    return [
        make_chat("Only text", "A short one"),
        make_chat("What is <image>?", "Blue", "And?", "green", image=make_jpeg()),
        make_chat("<image> or <image>", "Clearly the first of them", image=[make_jpeg(60, 200, 1), make_jpeg(seed=2)]),
        make_chat("Describe", "Dim", **last_media),
    ]


def compute_reference(model, encoder, record, device="cpu"):
    """Return the record's targets, and the loss of each."""
    batch = {key: value.to(device) for key, value in encoder.encode_records([record | {"weight": 1}]).items()}
    labels = batch.pop("labels")[0, 1:]
    logits = model(**batch, use_cache=False).logits[0, :-1]
    return labels[labels != -100].tolist(), cross_entropy(logits, labels, reduction="none")[labels != -100]


def assert_step_equals_transformers(directory, model_options, records, layout, packing, **run_options):
    rank_count, loss_ranks, flags = LAYOUTS[layout]
    name = f"{layout}-{packing}"
    config_path = write_training_config(directory, model_options, packing=packing, batch_size=1 if packing else 2)
    flags = f"{GRADIENT_STEP} {flags} --global-batch-size 4 --fp32 --save {directory}/{name}"
    run = run_train(config_path, flags, rank_count, **run_options)
    export_checkpoint(directory / name, directory / f"{name}-export")

    model = transformers.AutoModelForImageTextToText.from_pretrained(model_options["checkpoint"])
    config = {"model": model_options, "data": {"path": "unused"}, "batch_format": "transformers"}
    encoder = MultimodalTaskEncoder.from_config(load_config(config))
    references = {
        targets[0]: (targets, losses, record.get("weight", 1))
        for record in records
        for targets, losses in [compute_reference(model, encoder, record)]
    }
    counts = Counter()
    for step in (step for rank in loss_ranks for step in run.read_events(rank, "train")):
        start = 0
        while start < len(step["labels"]):
            targets, expected, _ = references[step["labels"][start]]
            assert step["labels"][start : start + len(targets)] == targets
            assert step["losses"][start : start + len(targets)] == pytest.approx(expected.tolist(), abs=1e-4), name
            counts[targets[0]] += 1
            start += len(targets)
    assert counts.keys() == references.keys()

    mean_loss = torch.cat([references[key][1] * references[key][2] for key in counts.elements()]).mean()
    assert run.read_losses(loss_ranks[0]) == pytest.approx({1: mean_loss.item()}, abs=1e-5), name
    mean_loss.backward()
    trained = dict(type(model).from_pretrained(directory / f"{name}-export").named_parameters())
    gradients = {key: parameter - trained[key] for key, parameter in model.named_parameters()}
    expected = {
        key: torch.zeros_like(value) if value.grad is None else value.grad for key, value in model.named_parameters()
    }
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-4, msg=lambda text: f"{name}: {text}")


def prepare_network(directory, name):
    model_options = save_network(name, directory / "checkpoint")
    records = make_records(has_video=model_options["type"] == "qwen2_vl")
    write_training_config(directory, model_options, records)
    return model_options, records


@pytest.mark.parametrize("name", NETWORKS)
def test_losses_and_gradients_equal_those_of_transformers(tmp_path, name, request):
    """By default each network takes every layout once, and packing alternates. `--all-layouts` tries both."""
    model_options, records = prepare_network(tmp_path, name)
    for index, layout in enumerate((*BASIC_LAYOUTS, *EXTRA_LAYOUTS.get(name, ())), list(NETWORKS).index(name)):
        for packing in (False, True) if request.config.getoption("--all-layouts") else (index % 2 == 1,):
            assert_step_equals_transformers(tmp_path, model_options, records, layout, packing)


def test_a_loss_weight_scales_the_gradient_of_its_sample(tmp_path):
    model_options = save_network("qwen2", tmp_path / "checkpoint")
    weights = (0.01, 2.5, 1, 0.5)
    records = [record | {"weight": weight} for record, weight in zip(make_records(False), weights, strict=True)]
    write_training_config(tmp_path, model_options, records)
    assert_step_equals_transformers(tmp_path, model_options, records, "dp2", packing=False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["llama", "qwen2", "smolvlm", "qwen2_5_vl", "qwen3_vl_moe"])
def test_a_gpu_gives_the_losses_and_gradients_of_transformers(tmp_path, name):
    model_options, records = prepare_network(tmp_path, name)
    for packing in (False, True):
        assert_step_equals_transformers(tmp_path, model_options, records, "one", packing, on_gpu=True)


def test_bfloat16_keeps_the_rotary_frequencies_of_the_vision_encoder(tmp_path):
    options = save_network("qwen2_5_vl", tmp_path / "checkpoint")
    run = run_train(write_training_config(tmp_path, options, make_records(False)), "--train-iters 1 --bf16")
    (state,) = run.read_events(0, "encoder state")
    assert state["buffer_dtypes"] == ["torch.float32"] and state["parameter_dtypes"] == ["torch.bfloat16"]
    assert state["averages_gradients"]
