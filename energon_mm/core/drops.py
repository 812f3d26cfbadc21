"""Counts of read and dropped samples."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self, TypedDict

from energon_mm.core.errors import BadSample, DataError


class PlainDropCounts(TypedDict):
    """`DropCounts` as built-in types, for saved state."""

    seen: dict[str, int]
    dropped: dict[str, dict[str, int]]
    examples: dict[str, str]


@dataclass
class DropCounts:
    """Samples read from each source, and drops by source and reason."""

    seen: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, Counter[str]] = field(default_factory=dict)
    #: The latest error message for each source.
    examples: dict[str, str] = field(default_factory=dict)

    def add_drop(self, source: str, error: BadSample) -> None:
        self.dropped.setdefault(source, Counter())[error.reason] += 1
        self.examples[source] = str(error)

    def update(self, other: DropCounts) -> None:
        self.seen.update(other.seen)
        for source, reasons in other.dropped.items():
            self.dropped.setdefault(source, Counter()).update(reasons)
        self.examples.update(other.examples)

    def rename_sources(self, names: Mapping[str, str | None]) -> DropCounts:
        """Return a copy with each source in `names` under its new name, or left out if that is None."""
        renamed = DropCounts()
        for source in dict.fromkeys([*self.seen, *self.dropped]):
            if (name := names.get(source, source)) is not None:
                dropped = {name: self.dropped[source]} if source in self.dropped else {}
                examples = {name: self.examples[source]} if source in self.examples else {}
                renamed.update(DropCounts(Counter({name: self.seen[source]}), dropped, examples))
        return renamed

    def make_error(self, source: str, exceeded_limit: str) -> DataError:
        dropped = self.dropped[source]
        reasons = ", ".join(f"{reason}: {count}" for reason, count in dropped.most_common())
        return DataError(
            f"{source} lost {dropped.total():,} of {self.seen[source]:,} samples ({reasons}), {exceeded_limit}. "
            f"The latest was {self.examples[source]}. `energon-mm check` lists them."
        )

    def to_dict(self) -> PlainDropCounts:
        dropped = {source: dict(reasons) for source, reasons in self.dropped.items()}
        return {"seen": dict(self.seen), "dropped": dropped, "examples": dict(self.examples)}

    @classmethod
    def from_dict(cls, counts: PlainDropCounts) -> Self:
        dropped = {source: Counter(reasons) for source, reasons in counts["dropped"].items()}
        return cls(Counter(counts["seen"]), dropped, dict(counts["examples"]))
