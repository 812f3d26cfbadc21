"""The loader's CPU time for each kind of sample, against a plain chat: python -m benchmarks.features [SIZE...]"""

import argparse
import json
import warnings

import torch
from PIL import ImageOps

from benchmarks.comparison import time_cases
from benchmarks.report import format_table
from benchmarks.workloads import (
    CACHE_DIRECTORY,
    QWEN,
    Workload,
    generate_large_photo,
    generate_photo,
    generate_thumbnail,
)
from energon_mm import MultimodalTaskEncoder, load_config
from energon_mm.cli.bench.comparison import describe_hardware, iter_loader_steps
from energon_mm.data.conversion.convert import convert_records
from synthetic.checkpoints import read_template
from synthetic.media import generate_sentence

#: The workload of each size, and the words in each answer.
SIZES = {
    "thumbnail": (Workload(QWEN, 192, {"image": generate_thumbnail}), 30),
    "photo": (Workload(QWEN, 96, {"image": generate_photo}), 30),
    "photo-long-text": (Workload(QWEN, 96, {"image": generate_photo}, max_length=8192), 1500),
    "12mp": (Workload(QWEN, 8, {"image": generate_large_photo}, batch_size=1, max_length=20_000), 30),
}
QUESTION = "What does this image show?"


def make_chat(answer, **fields):
    return {"question": QUESTION, "answer": answer, **fields}


def make_grounded_chat(answer):
    box_count = 1 + len(answer) // 200
    objects = {"ref": ["cat"] * box_count, "bbox": [[10, 20, 80, 90]] * box_count}
    return make_chat(answer + " <ref-object><bbox>" * box_count, objects=objects)


#: For each feature, a function from an answer to a record, and the additional keys of the config.
FEATURES = {
    "chat": (make_chat, {}),
    "caption": (lambda answer: {"caption": answer}, {}),
    "weights": (lambda answer: make_chat(answer, weight=0.5), {}),
    "boxes": (make_grounded_chat, {}),
    "template arguments": (lambda answer: make_chat(answer, enable_thinking=False), {}),
    "pair": (lambda answer: make_chat(answer, rejected=" ".join(answer.split()[::-1])), {"objective": "preference"}),
    "augmentation": (make_chat, {"augmentation": {"image": ImageOps.mirror}}),
}


def measure_size(size, round_count):
    (workload, word_count), directory = SIZES[size], CACHE_DIRECTORY / f"features-{size}"
    workload.prepare_dataset(directory)
    cases = {}
    for name, (make_record, config_keys) in FEATURES.items():
        records = [
            make_record(generate_sentence(word_count, seed)) | {"image": f"{seed}.jpg"}
            for seed in range(workload.sample_count)
        ]
        (source := directory / "feature.jsonl").write_text("\n".join(map(json.dumps, records)))
        convert_records([source], directory / name, split=(1, 0, 0), overwrite=True)
        settings = workload.make_settings(directory / name) | config_keys
        settings["model"]["chat_template"] = read_template("qwen3")
        settings["data"]["max_drop_rate"] = 0
        config = load_config(settings)
        cases[name] = iter_loader_steps(config, MultimodalTaskEncoder.from_config(config))
    return time_cases(cases, round_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", choices=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    rows = []
    for size in options.sizes or SIZES:
        chat, *others = measure_size(size, options.rounds).values()
        rows.append([size, f"{chat['cpu_ms']:.1f}", *(f"{1 / case['ratio']:.2f}" for case in others)])
    print(describe_hardware(), format_table(["Input", "Chat, CPU ms", *list(FEATURES)[1:]], rows), sep="\n\n")


if __name__ == "__main__":
    main()
