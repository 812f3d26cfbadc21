"""Comparisons with the baseline: whether the outputs match, and the CPU time of each case."""

import math
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing

from energon_mm.cli.bench.comparison import compare_outputs
from energon_mm.cli.bench.timing import BenchmarkCase, compute_ratios, run_interleaved
from energon_mm.core.config import Config
from energon_mm.data.baseline_encoder import BaselineEncoder

# Two 8-bit levels after normalization, for the smallest standard deviation among the workloads' processors.
PIXEL_TOLERANCE = 2 / 255 / 0.26
FEATURE_TOLERANCE = 1e-4


def check_parity(config: Config, baseline_encoder: BaselineEncoder, device: str = "cpu") -> dict[str, object]:
    """Return the comparison of the outputs, and whether it is within the tolerances."""
    comparison = compare_outputs(config, baseline_encoder, device)
    pixel_tolerance = math.inf if getattr(config.model, "scaled_jpeg_decoding", False) else PIXEL_TOLERANCE
    outputs_match = comparison["equal"] == comparison["samples"] > 0 and all(
        difference <= (pixel_tolerance if "pixel" in key else FEATURE_TOLERANCE)
        for key, difference in comparison["largest_difference"].items()
    )
    return {"outputs_match": outputs_match, "comparison": comparison}


def time_cases(steps_by_case: Mapping[str, Generator[int]], round_count: int) -> dict[str, dict[str, float]]:
    """Return each case's metrics, and its ratios to the first case, which is the baseline."""
    with ExitStack() as stack:
        cases = {name: BenchmarkCase(stack.enter_context(closing(steps))) for name, steps in steps_by_case.items()}
        baseline, *candidates = cases.values()
        run_interleaved(baseline, *candidates, round_count=round_count, round_seconds=0.5, worker_count=1)
    return {name: case.compute_metrics() | compute_ratios(baseline, case) for name, case in cases.items()}
