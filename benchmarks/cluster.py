"""One rank of a large job, on a blend of many sources: python -m benchmarks.cluster [SOURCES,SHARDS,RANKS]..."""

import io
import json
import multiprocessing
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import psutil
import torch
import yaml

from benchmarks.report import format_table
from benchmarks.workloads import WORKLOADS
from energon_mm import MultimodalTaskEncoder, build_loader, load_config
from energon_mm.data.conversion.convert import convert_records
from energon_mm.data.state.read_counts import decode_counts, encode_counts
from energon_mm.data.state.schema import RANK_KEY
from energon_mm.data.state.serialization import compress_value, decompress_value

#: Sources, shards and ranks. The last is the target, and each other has less of one of the three.
CASES = [(50, 10_000, 1024), (500, 2_000, 1024), (500, 10_000, 64), (500, 10_000, 1024)]
ROWS_PER_SHARD, WORKER_COUNT, BATCH_SIZE, BATCH_COUNT = 1024, 4, 16, 500
WORKLOAD = WORKLOADS["qwen-short-text"]


def write_blend(directory, source_count, shard_count):
    """Return a blend file whose shards are all links to one converted shard."""
    rows, template = directory / "rows.jsonl", directory / "template"
    rows.write_text(f"{json.dumps({'messages': WORKLOAD.generate_messages(0)})}\n" * ROWS_PER_SHARD)
    convert_records([rows], template, split=(1, 0, 0), workers=1)
    info = json.loads((template / ".nv-meta/.info.json").read_text())
    shard_name, row_count = max(info["shard_counts"].items(), key=lambda item: item[1])
    names = [f"train-{index:06d}.tar" for index in range(shard_count // source_count)]
    for source in (directory / f"source-{index}" for index in range(source_count)):
        (source / ".nv-meta").mkdir(parents=True)
        shutil.copy(template / ".nv-meta/dataset.yaml", source / ".nv-meta")
        (source / ".nv-meta/.info.json").write_text(
            json.dumps({**info, "shard_counts": dict.fromkeys(names, row_count)})
        )
        (source / ".nv-meta/split.yaml").write_text(json.dumps({"split_parts": {"train": names}, "exclude": []}))
        for name in names:
            for suffix in ("", ".idx"):
                (source / f"{name}{suffix}").hardlink_to(template / f"{shard_name}{suffix}")
    entries = [{"path": f"source-{index}", "weight": 1 + index % 4} for index in range(source_count)]
    recipe = {"__module__": "megatron.energon", "__class__": "Recipe", "splits": {"train": {"blend": entries}}}
    (blend_path := directory / "blend.yaml").write_text(yaml.safe_dump(recipe))
    return blend_path


def copy_to_rank(state, rank):
    """Return the state of rank 0, with its reads moved to the partitions of `rank`."""
    progress = decompress_value(state["progress"])
    for source in progress["sources"]:
        offset = rank * source["partition"][1]
        source["counts"] = encode_counts(decode_counts(source["counts"]) + (offset, offset, 0))  # noqa: RUF005
    return {**state, "fingerprint": {**state["fingerprint"], RANK_KEY: rank}, "progress": compress_value(progress)}


def measure_case(source_count, shard_count, world_size):
    results = {"Sources": source_count, "Shards": f"{shard_count:,}", "Ranks": f"{world_size:,}"}

    def time_call(heading, function):
        start_time = time.perf_counter()
        result = function()
        results[heading] = f"{time.perf_counter() - start_time:.2f}"
        return result

    def start_loader(world_size, states=None):
        loader = build_loader(config, rank=0, world_size=world_size, encoder=encoder)
        if states:
            loader.restore_state(states)
        next(iter(loader))
        return loader

    with tempfile.TemporaryDirectory() as directory:
        config = load_config(WORKLOAD.make_settings(write_blend(Path(directory), source_count, shard_count)))
        config = config.copy_with("data", workers=WORKER_COUNT, batch_size=BATCH_SIZE)
        encoder = MultimodalTaskEncoder.from_config(config)
        earlier_processes = set(psutil.Process().children())
        with time_call("First batch, s", lambda: start_loader(world_size)) as loader:
            for _ in islice(loader, BATCH_COUNT):
                pass
            processes = {psutil.Process(), *psutil.Process().children()} - earlier_processes
            results["Most open files"] = max(process.num_fds() for process in processes)
            results["MB"] = f"{sum(process.memory_full_info().pss for process in processes) / 1e6:,.0f}"
            loader.save_state()  # The first save also computes the checksums.
            state = time_call("Save, s", loader.save_state)
        torch.save(state, file := io.BytesIO())
        results["State, kB"] = f"{len(file.getvalue()) / 1e3:,.0f}"
        time_call("Load one state, s", lambda: torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        time_call("Resume, s", lambda: start_loader(world_size, state)).close()
        states = [copy_to_rank(state, rank) for rank in range(world_size)]
        time_call("Resume on 3/4 of the ranks, s", lambda: start_loader(world_size * 3 // 4, states)).close()
    return results


def main():
    rows = []
    for case in [tuple(map(int, argument.split(","))) for argument in sys.argv[1:]] or CASES:
        # Each case runs in a new process, so that none inherits another's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            rows.append(executor.submit(measure_case, *case).result())
    print(format_table(list(rows[0]), [row.values() for row in rows]))


if __name__ == "__main__":
    main()
