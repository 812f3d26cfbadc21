"""Running totals of sample reports. They do not depend on the order of the samples, so partial totals can be merged."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from energon_mm.data.check_encoder import SampleReport

_MAX_EXAMPLES_PER_REASON = 3
# The samples that are kept for the simulation of packing.
_RESERVOIR_SIZE, _MIN_RESERVOIR_SIZE_PER_SOURCE = 16_384, 256


class DroppedSample(NamedTuple):
    #: It sorts numeric keys by value.
    key_length: int
    key: str
    message: str


class ReservoirEntry(NamedTuple):
    key_hash: bytes
    token_count: int
    byte_count: int
    cost: float


@dataclass
class SourceStatistics:
    sample_count: int = 0
    #: Both are by reason. The examples are those with the lowest keys.
    drop_counts: Counter[str] = field(default_factory=Counter)
    drop_examples: dict[str, list[DroppedSample]] = field(default_factory=dict)
    #: It includes the kept samples with the lowest key hashes, which are a uniform sample of the source.
    reservoir: list[ReservoirEntry] = field(default_factory=list)

    def add_drop_examples(self, reason: str, examples: Iterable[DroppedSample]) -> None:
        merged = sorted([*self.drop_examples.get(reason, ()), *examples])
        self.drop_examples[reason] = merged[:_MAX_EXAMPLES_PER_REASON]


@dataclass
class SplitStatistics:
    """Its size depends on the number of sources, keys and distinct lengths, not of samples."""

    sources: defaultdict[str, SourceStatistics] = field(default_factory=lambda: defaultdict(SourceStatistics))
    #: Sample counts by token count.
    kept_lengths: Counter[int] = field(default_factory=Counter)
    overlong_lengths: Counter[int] = field(default_factory=Counter)
    unused_keys: Counter[str] = field(default_factory=Counter)
    features: Counter[str] = field(default_factory=Counter)
    trained_token_count: int = 0
    media_token_count: int = 0
    truncated_count: int = 0
    lost_reasoning_count: int = 0

    @property
    def sample_count(self) -> int:
        return sum(source.sample_count for source in self.sources.values())

    def add_samples(self, samples: Iterable[SampleReport]) -> None:
        for sample in samples:
            source = self.sources[sample.source]
            source.sample_count += 1
            if sample.unused_keys:
                self.unused_keys.update(sample.unused_keys)
            if sample.length is not None:
                (self.overlong_lengths if sample.reason else self.kept_lengths)[sample.length] += 1
            if sample.reason is not None:
                source.drop_counts[sample.reason] += 1
                source.add_drop_examples(sample.reason, [DroppedSample(len(sample.key), sample.key, sample.message)])
                continue
            if sample.features:
                self.features.update(sample.features)
            self.trained_token_count += sample.trained_token_count
            self.media_token_count += sample.media_token_count
            self.truncated_count += sample.truncated
            self.lost_reasoning_count += sample.lost_reasoning
            key_hash = hashlib.blake2b(sample.key.encode(errors="replace"), digest_size=8).digest()
            self._extend_reservoir(source, [ReservoirEntry(key_hash, *sample.packing)])

    def merge(self, other: SplitStatistics) -> None:
        for name, other_source in other.sources.items():
            source = self.sources[name]
            source.sample_count += other_source.sample_count
            source.drop_counts += other_source.drop_counts
            for reason, examples in other_source.drop_examples.items():
                source.add_drop_examples(reason, examples)
            self._extend_reservoir(source, other_source.reservoir)
        for name in vars(self).keys() - {"sources"}:  # Each is an integer or a `Counter`.
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def get_reservoir(self, source: SourceStatistics) -> list[ReservoirEntry]:
        """Return a uniform sample of the source's kept samples."""
        return sorted(source.reservoir)[: self._reservoir_size]

    @property
    def _reservoir_size(self) -> int:
        """It only falls as sources are added, so the final entries were never discarded."""
        return max(_RESERVOIR_SIZE // len(self.sources), _MIN_RESERVOIR_SIZE_PER_SOURCE)

    def _extend_reservoir(self, source: SourceStatistics, entries: list[ReservoirEntry]) -> None:
        source.reservoir += entries
        if len(source.reservoir) > 2 * self._reservoir_size:
            source.reservoir = self.get_reservoir(source)
