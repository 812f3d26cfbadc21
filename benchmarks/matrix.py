"""Every workload through every interface, against the baseline: python -m benchmarks.matrix [WORKLOAD...]"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import batched, cycle
from pathlib import Path

import fastokens
import torch

from benchmarks import gpu, report
from benchmarks.comparison import check_parity, time_cases
from benchmarks.real_media import use_real_media
from benchmarks.scale import measure_commands
from benchmarks.workloads import CACHE_DIRECTORY, WORKLOADS
from energon_mm import MultimodalTaskEncoder, load_config
from energon_mm.cli.bench.comparison import describe_hardware, iter_energon_steps, iter_loader_steps
from energon_mm.data.baseline_encoder import BaselineEncoder
from energon_mm.formats.files import build_directory_reader
from energon_mm.formats.records import read_record
from energon_mm.media.audio import decode_clip
from energon_mm.media.image import decode_image, read_image_header
from energon_mm.media.video import decode_frames


def iter_in_process_steps(items, batch_size, process_batch):
    """Call `process_batch` on batches of the cycled `items`, without a loader, and yield `batch_size` for each."""
    for batch in batched(cycle(items), batch_size, strict=True):
        process_batch(batch)
        yield batch_size


def iter_decode_only_steps(encoder, conversations):
    """Return steps that only decode the planned media and tokenize the text, a lower bound on the CPU time."""
    samples = [
        (encoder.renderer.render(conversation, {}, False).text, encoder.pipeline.plan(conversation))
        for conversation in conversations
    ]

    def decode_batch(batch):
        for text, example in batch:
            encoder.renderer.span_tokenizer.encode_spans(text, ())
            for _, media, plan, _ in example.media_spans:
                if media.kind == "image":
                    decode_image(media.data, read_image_header(media.data))
                elif media.kind == "audio":
                    decode_clip(media, plan.recipe, 16_000)
                else:
                    for _ in decode_frames(media, plan.recipe.header, plan.recipe.indices):
                        pass

    return iter_in_process_steps(samples, encoder.config.data.batch_size, decode_batch)


def measure_workload(name, round_count, media_directory=None):
    torch.set_num_threads(1)
    workload, directory = WORKLOADS[name], CACHE_DIRECTORY / name
    if media_directory:
        workload, directory = use_real_media(workload, media_directory), directory / media_directory.name
    dataset = workload.prepare_dataset(directory)
    config = load_config(workload.make_settings(dataset))
    encoder = MultimodalTaskEncoder.from_config(config)
    baseline_encoder = BaselineEncoder(encoder.pipeline)
    if workload.has_long_text:  # A worker would build it after a million characters, in the middle of a timed round.
        encoder.renderer.span_tokenizer.enable_fast_tokenizer()
    records = [json.loads(line) for line in (directory / "rows.jsonl").read_text().splitlines()]
    read_file, batch_size = build_directory_reader(directory), config.data.batch_size
    loader_cases = {
        "baseline": iter_energon_steps(config, baseline_encoder),
        "build_loader": iter_loader_steps(config, encoder),
        "plain Energon": iter_energon_steps(config, encoder),
        "decode only": iter_decode_only_steps(encoder, [read_record(record, read_file) for record in records]),
    }
    if config.batch_format == "megatron":
        packed_config = load_config(workload.make_settings(dataset, packing=True))
        packed_encoder = MultimodalTaskEncoder.from_config(packed_config)
        if workload.has_long_text:
            packed_encoder.renderer.span_tokenizer.enable_fast_tokenizer()
        loader_cases["packed"] = iter_loader_steps(packed_config, packed_encoder)
    if workload.has_long_text:
        fastokens.patch_transformers()
        loader_cases["baseline with fastokens"] = iter_energon_steps(config, BaselineEncoder(encoder.pipeline))
        fastokens.unpatch_transformers()

    def encode_with_baseline(batch):
        baseline_encoder.batch([baseline_encoder.encode_conversation(read_record(row, read_file)) for row in batch])

    in_process_cases = {
        "baseline without loader": iter_in_process_steps(records, batch_size, encode_with_baseline),
        "encode_records": iter_in_process_steps(
            records, batch_size, lambda batch: encoder.encode_records(batch, directory)
        ),
    }
    return {
        "target_ratio": workload.target_ratio,
        **check_parity(config, baseline_encoder),
        **time_cases(loader_cases, round_count),
        **time_cases(in_process_cases, round_count),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=[*WORKLOADS, "commands"], metavar="WORKLOAD")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda measures the GPU path instead")
    parser.add_argument("--rounds", type=int, help="default: 9, or 3 for the workloads with large samples")
    parser.add_argument("--plot", type=Path, help="write a chart of the CPU ratios to this PNG file")
    parser.add_argument("--media", type=Path, metavar="DIRECTORY", help="cut photos and speech from these real files")
    options = parser.parse_args()
    uses_gpu = options.device == "cuda"
    measure = gpu.measure_workload if uses_gpu else partial(measure_workload, media_directory=options.media)
    results = {}
    for name in options.workloads or (gpu.DEFAULT_WORKLOADS if uses_gpu else WORKLOADS):
        if name != "commands":
            # Each workload runs in a new process, so that none inherits another's memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                results[name] = executor.submit(measure, name, options.rounds or WORKLOADS[name].round_count).result()
            (CACHE_DIRECTORY / name / f"{options.device}.json").write_text(json.dumps(results[name], indent=1))
            print(report.format_progress(name, results[name]), flush=True)
    if results:
        print(f"\n{(report.format_gpu_tables if uses_gpu else report.format_cpu_tables)(results)}\n")
    if options.plot and not uses_gpu:
        report.plot_ratios(results, options.plot)
    if "commands" in options.workloads or not (options.workloads or uses_gpu):
        print(measure_commands())
    print(describe_hardware(options.device))
    if mismatched_names := [name for name, result in results.items() if not result["outputs_match"]]:
        raise SystemExit(f"The outputs differ from the baseline's in {', '.join(mismatched_names)}")


if __name__ == "__main__":
    main()
