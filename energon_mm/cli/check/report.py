"""The samples that a config trains on and drops, computed with the loader's own code."""

from collections import Counter
from collections.abc import Mapping
from typing import TypedDict

from energon_mm.cli.check.collection import collect_statistics
from energon_mm.cli.check.packing import SimulatedPacks, simulate_packs
from energon_mm.cli.check.statistics import SourceStatistics, SplitStatistics
from energon_mm.core.config import Config
from energon_mm.core.errors import ConfigError
from energon_mm.data.check_encoder import CheckEncoder, read_blend_weights
from energon_mm.data.drops.guard import exceeds_drop_rate
from energon_mm.pipeline.imbalance import estimate_imbalance
from energon_mm.pipeline.layout import compute_padded_length
from energon_mm.pipeline.pipeline import Pipeline

#: The fraction of the samples that fit in the suggested `max_length`.
SUGGESTED_LENGTH_QUANTILE = 0.99


class DropExample(TypedDict):
    key: str
    message: str


class ReasonReport(TypedDict):
    count: int
    examples: list[DropExample]


class SourceReport(TypedDict):
    samples: int
    dropped: int
    reasons: dict[str, ReasonReport]
    #: The splits whose loader would stop, regardless of the source's overall drop rate.
    failing_splits: list[str]


class HistogramBin(TypedDict):
    #: The inclusive upper bound of the token count, a power of two.
    up_to: int
    samples: int


class ModelReport(TypedDict):
    type: str
    #: Why the type was inferred. None if the config sets it.
    reason: str | None
    #: How each kind of media is planned and processed.
    media: dict[str, str]


class ImbalanceReport(TypedDict):
    ranks: int
    packs_per_step: int
    #: The expected compute of a step's slowest rank, over the mean of all ranks.
    slowest_over_mean: float


class CheckReport(TypedDict):
    """The output of `check --json`."""

    model: ModelReport
    #: The sum of `dropped` and `kept`.
    samples: int
    dropped: int
    kept: int
    #: The sample count of each split that has any.
    splits: dict[str, int]
    deep: bool
    #: Token counts of the kept samples.
    tokens: int
    trained_tokens: int
    media_tokens: int
    #: Counts of kept samples.
    truncated: int
    lost_reasoning: int
    #: The kept samples that are documents or pairs, or have loss weights, boxes, clips or options.
    features: dict[str, int]
    #: It includes overlong samples, as does `suggested_max_length`.
    histogram: list[HistogramBin]
    max_length: int
    suggested_max_length: int | None
    pack_fill: float | None
    #: None without `--ranks`.
    imbalance: ImbalanceReport | None
    #: The sample count of each key.
    unused_keys: dict[str, int]
    sources: dict[str, SourceReport]
    max_drop_rate: float
    #: The sources that exceed `max_drop_rate`, overall or in one split.
    over_drop_rate: list[str]


def build_report(
    config: Config,
    split: str | None,
    decodes_media: bool,
    worker_count: int | None,
    ray_address: str | None = None,
    rank_count: int | None = None,
    packs_per_step: int | None = None,
) -> CheckReport:
    """Read every sample of `split`, or of all splits if it is None, and return the statistics."""
    # Not every transformers model can be packed.
    can_pack = config.batch_format == "megatron" or config.sequence.packing
    _validate_step(config, can_pack, rank_count, packs_per_step)
    if config.sequence.packing and config.batch_format == "transformers":
        Pipeline(config)  # It refuses a model that cannot be packed. The encoder below does not pack.
    encoder = CheckEncoder(config, decodes_media)
    splits, total = collect_statistics(encoder, split, worker_count, ray_address), SplitStatistics()
    for statistics in splits.values():
        total.merge(statistics)
    max_drop_rate, kept_lengths = config.data.max_drop_rate, total.kept_lengths
    all_lengths = kept_lengths + total.overlong_lengths
    sources = {
        name: _build_source_report(source, _find_failing_splits(name, splits, max_drop_rate))
        for name, source in sorted(total.sources.items())
    }
    packs = _simulate_training_packs(splits, total, config) if can_pack else None
    imbalance: ImbalanceReport | None = None
    if packs and rank_count:
        data, packs_per_step = config.data, packs_per_step or config.data.batch_size
        ratio = estimate_imbalance(packs.costs, rank_count, packs_per_step, data.batch_size, data.workers)
        imbalance = {"ranks": rank_count, "packs_per_step": packs_per_step, "slowest_over_mean": round(ratio, 3)}
    return {
        "model": {
            "type": config.model.type,
            "reason": config.model.get_type_reason(),
            "media": {kind: modality.description for kind, modality in encoder.pipeline.spec.modalities.items()},
        },
        "samples": total.sample_count,
        "dropped": total.sample_count - kept_lengths.total(),
        "kept": kept_lengths.total(),
        "splits": {name: statistics.sample_count for name, statistics in splits.items()},
        "deep": decodes_media,
        "tokens": sum(length * sample_count for length, sample_count in kept_lengths.items()),
        "trained_tokens": total.trained_token_count,
        "media_tokens": total.media_token_count,
        "truncated": total.truncated_count,
        "lost_reasoning": total.lost_reasoning_count,
        "features": _sort_by_count(total.features),
        "histogram": _compute_histogram(all_lengths),
        "max_length": config.sequence.max_length,
        "suggested_max_length": _suggest_max_length(all_lengths, config),
        "pack_fill": round(packs.fill, 4) if packs else None,
        "imbalance": imbalance,
        "unused_keys": _sort_by_count(total.unused_keys),
        "sources": sources,
        "max_drop_rate": max_drop_rate,
        "over_drop_rate": [
            name
            for name, source in sources.items()
            if source["failing_splits"] or source["dropped"] > max_drop_rate * source["samples"]
        ],
    }


def _validate_step(config: Config, can_pack: bool, rank_count: int | None, packs_per_step: int | None) -> None:
    if rank_count and not can_pack:
        raise ConfigError("--ranks predicts the imbalance of packs; set sequence.packing: true")
    if packs_per_step and not rank_count:
        raise ConfigError("--packs-per-step has no effect without --ranks; add the number of data-parallel ranks")
    if packs_per_step and packs_per_step % config.data.batch_size:
        raise ConfigError(
            f"--packs-per-step {packs_per_step} must be a multiple of data.batch_size {config.data.batch_size}"
        )


def _simulate_training_packs(
    splits: Mapping[str, SplitStatistics], total: SplitStatistics, config: Config
) -> SimulatedPacks | None:
    if "train" in splits:
        return simulate_packs(splits["train"], read_blend_weights(config.data), config)
    return simulate_packs(total, {}, config)


def _find_failing_splits(name: str, splits: Mapping[str, SplitStatistics], max_drop_rate: float) -> list[str]:
    return [
        split
        for split, statistics in splits.items()
        if (source := statistics.sources.get(name))
        and source.drop_counts
        and exceeds_drop_rate(source.drop_counts.total(), source.sample_count, max_drop_rate)
    ]


def _build_source_report(source: SourceStatistics, failing_splits: list[str]) -> SourceReport:
    return {
        "samples": source.sample_count,
        "dropped": source.drop_counts.total(),
        "reasons": {
            reason: {
                "count": count,
                "examples": [{"key": key, "message": message} for _, key, message in source.drop_examples[reason]],
            }
            for reason, count in _sort_by_count(source.drop_counts).items()
        },
        "failing_splits": failing_splits,
    }


def _sort_by_count(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _compute_histogram(lengths: Counter[int]) -> list[HistogramBin]:
    counts_by_exponent: Counter[int] = Counter()
    for length, sample_count in lengths.items():
        counts_by_exponent[(length - 1).bit_length()] += sample_count
    exponents = range(min(counts_by_exponent, default=1), max(counts_by_exponent, default=0) + 1)
    return [{"up_to": 1 << exponent, "samples": counts_by_exponent[exponent]} for exponent in exponents]


def _suggest_max_length(lengths: Counter[int], config: Config) -> int | None:
    cumulative_count, required_count = 0, SUGGESTED_LENGTH_QUANTILE * lengths.total()
    for length in sorted(lengths):
        cumulative_count += lengths[length]
        if cumulative_count >= required_count:
            return compute_padded_length(length + -length % 256, config.sequence)
    return None
