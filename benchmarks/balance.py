"""Fill and imbalance of packs, with and without `sequence.balance_cost`.

python -m benchmarks.balance           # simulated mixes
python -m benchmarks.balance loaders   # real loaders on several ranks, and the prediction of `check`
python -m benchmarks.balance cpu       # the share of packing in a worker's CPU time
"""

import json
import random
import sys
import tempfile
import time
from itertools import islice, tee
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.report import format_table
from benchmarks.workloads import CACHE_DIRECTORY, WORKLOADS
from energon_mm import MultimodalTaskEncoder, build_loader, load_config
from energon_mm.cli.check.report import build_report
from energon_mm.data.conversion.convert import convert_records
from energon_mm.pipeline.cost import compute_flops
from energon_mm.pipeline.dimensions import parse_model_dimensions
from energon_mm.pipeline.imbalance import estimate_imbalance
from energon_mm.pipeline.packing import Packer, iter_packs
from synthetic import media
from synthetic.checkpoints import edit_checkpoint
from synthetic.sample_mixes import CAPACITY, MIXES, MODEL_CONFIGS, draw_reference, draw_text, iter_samples

RANK_COUNT, PACKS_PER_STEP = 64, 4
LOADER_RANK_COUNT, LOADER_STEP_COUNT, LOADER_ROW_COUNT = 8, 25, 12_000


def compute_imbalance(step_costs):
    """`step_costs` is [rank, step]."""
    return (step_costs.max(0) / step_costs.mean(0)).mean()


def simulate_worker(mix_name, model_name, balances_cost, seed, pack_count):
    """Return the cost and the token count of each pack, and the most packs that a sample waited for."""
    packs, arrival_indices, max_wait = [], [], 0

    def record_arrival(sample):
        arrival_indices.append(len(packs))
        return sample

    samples = map(record_arrival, iter_samples(mix_name, model_name, seed))
    for pack in islice(iter_packs(samples, CAPACITY, balances_cost), pack_count):
        max_wait = max(max_wait, len(packs) - arrival_indices[pack[0].number])
        packs.append((sum(sample.cost for sample in pack), sum(sample.length for sample in pack)))
    return *zip(*packs, strict=True), max_wait


def simulate_mix(mix_name, model_name, balances_cost):
    """The reference mix has a stream for each worker of each rank. The others resample the packs of fewer."""
    stream_count = RANK_COUNT * PACKS_PER_STEP if mix_name == "reference" else 8
    results = [simulate_worker(mix_name, model_name, balances_cost, seed, 400) for seed in range(stream_count)]
    costs, token_counts, waits = map(np.array, zip(*results, strict=True))
    if mix_name == "reference":
        four_workers = compute_imbalance(costs.reshape(RANK_COUNT, PACKS_PER_STEP, -1).sum(1))
        one_worker = compute_imbalance(costs.reshape(-1, RANK_COUNT, 100, PACKS_PER_STEP).sum(3).swapaxes(0, 1))
    else:
        four_workers, one_worker = (
            estimate_imbalance(costs.ravel(), RANK_COUNT, PACKS_PER_STEP, 1, worker_count) for worker_count in (4, 1)
        )
    return f"{four_workers:.3f}", f"{one_worker:.3f}", f"{token_counts.mean() / CAPACITY:.1%}", waits.max()


def print_simulations():
    rows = []
    for mix_name in MIXES:
        for model_name in MODEL_CONFIGS:
            plain, balanced = (simulate_mix(mix_name, model_name, balances_cost) for balances_cost in (False, True))
            rows.append([mix_name, model_name, *(f"{old} → {new}" for old, new in zip(plain, balanced, strict=True))])
    print(f"The slowest of {RANK_COUNT} ranks over the mean, for {PACKS_PER_STEP} packs a step, unbalanced → balanced")
    print(format_table(["Mix", "Model", "4 workers", "1 worker", "Fill", "Longest wait, packs"], rows))


def write_mix_dataset(directory, draw_size=draw_reference):
    """Write a mix as blank images, with a list of them in place of each video."""
    generator = random.Random(0)
    directory.mkdir(exist_ok=True)
    with (directory / "rows.jsonl").open("w") as file:
        for _ in range(LOADER_ROW_COUNT):
            size = draw_size(generator)
            sides = [round(count**0.5) for count in size.frame_token_counts]
            for side in sides:
                if not (path := directory / f"{side}.jpg").exists():
                    path.write_bytes(media.encode_image(Image.new("RGB", (28 * side, 28 * side))))
            messages = [
                {"role": "user", "content": "Q"},
                {"role": "assistant", "content": " a" * size.text_token_count},
            ]
            print(json.dumps({"messages": messages, "images": [f"{side}.jpg" for side in sides]}), file=file)
    convert_records([directory / "rows.jsonl"], directory / "shards", split=(1, 0, 0), workers=1)


def compute_batch_cost(batch, dimensions):
    """Return the FLOPs from the shapes of the model's inputs."""
    lengths = batch["cu_seqlens"][0].diff().tolist()
    cost = sum(compute_flops(dimensions.language, length, is_causal=True) for length in lengths)
    for encoder_inputs in batch["modality_inputs"].values():
        for inputs in encoder_inputs.values():
            grids = next(value for key, value in inputs.items() if key.endswith("grid_thw")).tolist()
            cost += sum(steps * compute_flops(dimensions.vision, rows * columns) for steps, rows, columns in grids)
    return cost


def write_checkpoint(directory, model_name):
    """Return the `model` section of a stand-in checkpoint that has the real model's dimensions."""
    sections = MODEL_CONFIGS[model_name]
    changes = {
        "config.json:text_config": {**sections["text_config"], "layer_types": None},
        "config.json:vision_config": sections["vision_config"],
    }
    return {"type": "qwen2_vl", "checkpoint": edit_checkpoint("qwen2vl", directory / "checkpoint", changes)}


def print_loader_results(model_name="2B"):
    dimensions, rows = parse_model_dimensions(MODEL_CONFIGS[model_name]), []
    with tempfile.TemporaryDirectory() as name:
        write_mix_dataset(directory := Path(name))
        model = write_checkpoint(directory, model_name)
        for balances_cost in (False, True):
            sequence = {"packing": True, "max_length": CAPACITY, "balance_cost": balances_cost}
            data = {"path": str(directory / "shards"), "workers": 2}
            config = load_config({"model": model, "data": data, "sequence": sequence})
            encoder, costs, token_count = MultimodalTaskEncoder.from_config(config), [], 0
            for rank in range(LOADER_RANK_COUNT):
                with build_loader(
                    config, "train", rank, LOADER_RANK_COUNT, dtype=torch.bfloat16, encoder=encoder
                ) as loader:
                    batches = islice(loader, LOADER_STEP_COUNT * PACKS_PER_STEP)
                    costs += [compute_batch_cost(batch, dimensions) for batch in batches]
                    token_count += loader.usage.tokens
            measured = compute_imbalance(np.reshape(costs, (LOADER_RANK_COUNT, -1, PACKS_PER_STEP)).sum(2))
            report = build_report(config, "train", False, 1, None, LOADER_RANK_COUNT, PACKS_PER_STEP)
            imbalances = f"{measured:.3f}", report["imbalance"]["slowest_over_mean"]
            fills = f"{token_count / len(costs) / CAPACITY:.1%}", f"{report['pack_fill']:.1%}"
            rows.append([balances_cost, *imbalances, *fills])
    print(f"{LOADER_RANK_COUNT} ranks of 2 workers, {model_name}, {LOADER_STEP_COUNT} steps of {PACKS_PER_STEP} packs")
    print(format_table(["balance_cost", "Imbalance", "By check", "Fill", "By check"], rows))


def measure_packing_share(config, pack_count=40):
    """Return the CPU ms of a pack, and the fraction of them that repeating its selection and its costs takes."""
    selections, take_pack = [], Packer.take_pack

    def record_selection(packer, samples, *arguments):
        samples, copies = tee(samples)
        pack, unselected = take_pack(packer, samples, *arguments)
        selections.append((packer, pack, list(islice(copies, len(pack) + len(unselected))), arguments))
        return pack, unselected

    with patch.object(Packer, "take_pack", record_selection), build_loader(config) as loader:
        buffers = loader.iter_buffers()
        list(islice(buffers, 5))
        selections.clear()
        start_time = time.process_time()
        for _ in range(pack_count):
            next(buffers)
        worker_seconds = time.process_time() - start_time
    start_time = time.process_time()
    for packer, pack, samples, arguments in selections:
        take_pack(packer, iter(samples), *arguments)
        for sample in pack:
            packer.compute_cost(sample.examples[0])
    return 1000 * worker_seconds / pack_count, (time.process_time() - start_time) / worker_seconds


def print_cpu_shares():
    torch.set_num_threads(1)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        write_mix_dataset(directory := Path(name))
        model, datasets = write_checkpoint(directory, "2B"), {"reference": directory / "shards"}
        write_mix_dataset(text_directory := directory / "text", draw_text)
        datasets["text"] = text_directory / "shards"
        for workload_name in ("qwen-photo", "qwen-short-text"):
            datasets[workload_name] = WORKLOADS[workload_name].prepare_dataset(CACHE_DIRECTORY / workload_name)
        for dataset_name, path in datasets.items():
            sequence = {"packing": True, "max_length": CAPACITY}
            data = {"path": str(path), "workers": 0}
            milliseconds, share = measure_packing_share(
                load_config({"model": model, "data": data, "sequence": sequence})
            )
            rows.append([dataset_name, f"{milliseconds:.1f}", f"{share:.1%}"])
    print(format_table(["Data", "Worker CPU ms a pack", "Packing"], rows))


if __name__ == "__main__":
    commands = {"simulations": print_simulations, "loaders": print_loader_results, "cpu": print_cpu_shares}
    commands[sys.argv[1] if sys.argv[1:] else "simulations"]()
