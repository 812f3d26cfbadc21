"""`energon-mm check`: token statistics and dropped samples, without training."""

import argparse
import json

import energon_mm
from energon_mm.cli.arguments import add_config_argument, parse_positive_integer
from energon_mm.core.splits import SPLITS

HELP = "report what will be trained and dropped; exit 1 above data.max_drop_rate"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--deep", action="store_true", help="also decode the media")
    parser.add_argument("--split", choices=SPLITS, help="the split to check (default: all)")
    parser.add_argument(
        "--workers",
        type=parse_positive_integer,
        help="processes (default: one per core, up to 32, or one per CPU of the Ray cluster)",
    )
    parser.add_argument("--ray-address", metavar="ADDRESS", help="run on this Ray cluster (default: on this machine)")
    parser.add_argument(
        "--ranks", type=parse_positive_integer, metavar="N", help="predict the imbalance of N data-parallel ranks"
    )
    parser.add_argument(
        "--packs-per-step",
        type=parse_positive_integer,
        metavar="N",
        help="with --ranks, the packs of one rank in an optimizer step (default: data.batch_size)",
    )


def run_command(options: argparse.Namespace) -> int:
    config = energon_mm.load_config(options.config)  # An invalid config fails before the slow imports.
    from energon_mm.cli.check.report import build_report
    from energon_mm.cli.check.text import format_report

    report = build_report(
        config, options.split, options.deep, options.workers, options.ray_address, options.ranks, options.packs_per_step
    )
    print(json.dumps(report, indent=2) if options.json else format_report(report))
    return 1 if report["over_drop_rate"] else 0
