"""One sample between planning and collation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from energon_mm.core.batch import IGNORE_INDEX
from energon_mm.core.conversation import Media
from energon_mm.modalities.base import Item, Modality, Plan
from energon_mm.pipeline.deferred_images import DeferredImage
from energon_mm.text.positions import Grid


class MediaSpan(NamedTuple):
    """The placeholders of one media item."""

    modality: Modality
    media: Media
    plan: Plan
    #: The token offset of each run of placeholders.
    starts: list[int]


class CanvasBox(NamedTuple):
    #: The index of its image in `Example.media_spans`.
    span_index: int
    #: (x1, y1, x2, y2) or (x, y), as fractions of the image that the model receives.
    coordinates: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Example:
    ids: np.ndarray
    #: Not shifted: the target of the preceding position, or `IGNORE_INDEX`.
    labels: np.ndarray
    media_spans: tuple[MediaSpan, ...] = ()
    #: The decoded item of each of `media_spans`. Empty until the example is loaded.
    items: tuple[Item | DeferredImage, ...] = ()
    #: The example of each of the model's additional views, by name.
    views: Mapping[str, Example] = field(default_factory=dict)
    #: The loss weight of each of `labels`, in float32. None if all are 1.
    weights: np.ndarray | None = None
    boxes: Sequence[CanvasBox] = ()
    lost_reasoning: bool = False
    truncated: bool = False
    #: The sample's dataset, and its name in error messages.
    source: str = ""
    name: str = ""

    @property
    def byte_count(self) -> int:
        """The bytes of media that it holds until it is loaded."""
        return sum(span.media.byte_count + span.plan.size for span in self.media_spans)

    @property
    def trained_token_count(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE_INDEX))

    def list_grids(self) -> list[tuple[int, Grid]]:
        """Return the token offset and the layout of each grid, in order."""
        return sorted(pair for span in self.media_spans for pair in zip(span.starts, span.plan.grids, strict=False))
