"""`energon-mm convert`: record files to an Energon dataset."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from energon_mm.cli.arguments import parse_positive_integer
from energon_mm.cli.unused_keys import format_unused_keys
from energon_mm.core.errors import escape_unprintable
from energon_mm.core.splits import SPLITS

if TYPE_CHECKING:
    from energon_mm.data.conversion.dataset_writer import ConversionResult

HELP = "create an Energon dataset from JSON, JSON Lines, Parquet, CSV or TSV"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE", help="a record file, or a directory of them")
    parser.add_argument(
        "output_directory", metavar="OUT", help="the output directory: a path, or an msc:// or s3:// URL"
    )
    parser.add_argument(
        "--media-root", type=Path, metavar="DIR", help="the base of media paths (default: each source's directory)"
    )
    parser.add_argument(
        "--split", type=_parse_split_ratios, help="train,val,test ratios (default: the sources' splits, or else 98,1,1)"
    )
    parser.add_argument(
        "--ignore-source-splits", action="store_true", help="divide all rows by --split, regardless of their own split"
    )
    parser.add_argument(
        "--ignore-key", action="append", default=[], metavar="KEY", help="treat a refused key as metadata; repeatable"
    )
    parser.add_argument(
        "--field",
        action="append",
        default=[],
        metavar="TARGET=SOURCE",
        help="read the column SOURCE, such as meta.files.0, as question, answer, image, audio and so on; repeatable",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the split assignment (default: 0)")
    parser.add_argument("--workers", type=parse_positive_integer, help="processes (default: one per core, up to 16)")
    parser.add_argument(
        "--ray-address", metavar="ADDRESS", help="run the workers on this Ray cluster, by default one per CPU"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the dataset in OUT")


def run_command(options: argparse.Namespace) -> int:
    from energon_mm.data.conversion.convert import convert_records

    result = convert_records(
        options.sources,
        options.output_directory,
        media_root=options.media_root,
        split=options.split,
        seed=options.seed,
        workers=options.workers,
        overwrite=options.overwrite,
        ignore_source_splits=options.ignore_source_splits,
        ignored_keys=options.ignore_key,
        fields=options.field,
        ray_address=options.ray_address,
    )
    for line in _format_summary(result):
        print(escape_unprintable(line))
    return 0


def _parse_split_ratios(text: str) -> list[float]:
    try:
        ratios = [float(ratio) for ratio in text.split(",")]
    except ValueError:
        ratios = []
    if not 1 <= len(ratios) <= len(SPLITS) or min(ratios) < 0 or not 0 < sum(ratios) < math.inf:
        raise argparse.ArgumentTypeError(f"expected train,val,test ratios such as 98,1,1, found {text!r}")
    return ratios + [0] * (len(SPLITS) - len(ratios))


def _format_summary(result: ConversionResult) -> Iterator[str]:
    from energon_mm.data.conversion.output import REJECTS_FILE_NAME

    splits = ", ".join(f"{split} {result.sample_counts[split]:,}" for split in SPLITS)
    yield (
        f"Wrote {result.location}. Files read: {result.file_count:,}. "
        f"Samples: {result.sample_counts.total():,} ({splits})."
    )
    if result.shared_file_count:
        yield f"Shared media files, each stored once: {result.shared_file_count:,}."
    if result.reused_shard_count:
        yield f"Shards reused from an interrupted run: {result.reused_shard_count:,}."
    for table in result.skipped_tables:
        yield f"Skipped {table}, because its source has JSON or Parquet files; name it as a SOURCE to read it."
    if result.held_out_splits:
        yield "Kept the sources' own splits; --ignore-source-splits divides all rows by --split instead."
        for file, split in result.held_out_files.items():
            yield f"  {split}: {file}"
        if not result.sample_counts["val"]:
            yield "There is no val split; --split 99,1,0 samples one from the training rows."
    yield from format_unused_keys(result.unused_keys)
    if result.reject_counts:
        yield f"Rejected {result.reject_counts.total():,} rows, all listed in {result.location}/{REJECTS_FILE_NAME}:"
    for reason, count in result.reject_counts.most_common():
        yield f"  {reason}: {count:,}, such as {result.reject_examples[reason]}"
