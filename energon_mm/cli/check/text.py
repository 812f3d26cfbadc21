"""The report of `check`, formatted for a terminal."""

import math
from collections.abc import Iterator

from energon_mm.cli.check.report import SUGGESTED_LENGTH_QUANTILE, CheckReport, HistogramBin, ModelReport
from energon_mm.cli.unused_keys import format_unused_keys
from energon_mm.core.errors import escape_unprintable

_MAX_BAR_WIDTH = 40


def format_report(report: CheckReport) -> str:
    lines = [*_format_model(report["model"]), *_format_totals(report)]
    if report["histogram"]:
        lines += ["", "Tokens per sample", *_format_histogram(report["histogram"])]
    if unused_keys := format_unused_keys(report["unused_keys"]):
        lines += ["", *unused_keys]
    lines += _format_drops(report)
    if not report["deep"]:
        lines += ["", "Only media headers were read; --deep also detects corrupt media data."]
    return escape_unprintable("\n".join(lines))


def _format_model(model: ModelReport) -> Iterator[str]:
    origin = f"inferred because {model['reason']}" if model["reason"] else "set in the config"
    yield f"Model      type {model['type']}, {origin}"
    yield from (f"           {kind}: {description}" for kind, description in model["media"].items())


def _format_totals(report: CheckReport) -> Iterator[str]:
    token_count = report["tokens"] or 1
    splits = ", ".join(f"{split} {sample_count:,}" for split, sample_count in report["splits"].items())
    yield f"Samples    {report['samples']:,} ({splits}); {report['kept']:,} kept, {report['dropped']:,} dropped"
    yield (
        f"Tokens     {report['tokens']:,}; "
        f"trained {report['trained_tokens']:,} ({report['trained_tokens'] / token_count:.1%}), "
        f"media {report['media_tokens']:,} ({report['media_tokens'] / token_count:.1%})"
    )
    if features := report["features"]:
        yield f"Features   {', '.join(f'{feature} {sample_count:,}' for feature, sample_count in features.items())}"
    if report["truncated"]:
        yield f"Truncated  {report['truncated']:,} samples lose trailing turns, or the end of a document"
    if report["lost_reasoning"]:
        yield (
            f"Reasoning  {report['lost_reasoning']:,} samples lose reasoning, or text in a tool call turn, "
            "which the chat template removes"
        )
    if report["pack_fill"] is not None:
        yield f"Packing    would fill {report['pack_fill']:.1%} of max_length {report['max_length']:,}"
    if imbalance := report["imbalance"]:
        yield (
            f"Imbalance  the slowest of {imbalance['ranks']:,} ranks would compute "
            f"{imbalance['slowest_over_mean']:.2f} times the mean (packs per step: {imbalance['packs_per_step']:,})"
        )
    if (max_length := report["suggested_max_length"]) is not None:
        yield f"Suggested  max_length: {max_length} covers {SUGGESTED_LENGTH_QUANTILE:.0%} of the samples"


def _format_histogram(histogram: list[HistogramBin]) -> Iterator[str]:
    max_count = max(entry["samples"] for entry in histogram)
    for entry in histogram:
        bar = "#" * math.ceil(_MAX_BAR_WIDTH * entry["samples"] / max_count)
        yield f"  up to {entry['up_to']:>9,} {entry['samples']:>11,} {bar}"


def _format_drops(report: CheckReport) -> Iterator[str]:
    for name, source in report["sources"].items():
        if not source["dropped"]:
            continue
        heading = f"{name}: {source['dropped']:,} of {source['samples']:,} dropped"
        if name in report["over_drop_rate"]:
            heading += f", over max_drop_rate {report['max_drop_rate']:g}"
        if source["failing_splits"]:
            heading += f" in {', '.join(source['failing_splits'])}"
        yield from ("", heading)
        for reason, drops in source["reasons"].items():
            yield f"  {reason}: {drops['count']:,}"
            yield from (f"    {example['message']}" for example in drops["examples"])
