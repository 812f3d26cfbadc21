"""A collated batch before its finish, which is the form that travels between processes and ranks."""

from collections.abc import Collection, Iterator, Sequence
from typing import TypedDict

from energon_mm.core.batch import TextTensors
from energon_mm.modalities.base import Item
from energon_mm.pipeline.deferred_images import DeferredImage
from energon_mm.pipeline.layout import SequenceSpan
from energon_mm.transport.flat_buffer import FlatTensorBuffer


class CompactBatch(TypedDict):
    text: TextTensors
    #: The position of each sample in `text`.
    spans: Sequence[SequenceSpan]
    #: The items of each modality, by its name.
    media: dict[str, list[Item | DeferredImage]]
    #: For the `transformers` format: the offsets of each modality's runs of placeholders in each row.
    placeholder_starts: dict[str, list[list[int]]]
    views: dict[str, CompactBatch]
    #: A view whose `media` is empty, because it has the same items as the batch itself.
    shares_media: bool


type BatchBuffer = FlatTensorBuffer[CompactBatch]


def iter_views(batch: CompactBatch) -> Iterator[CompactBatch]:
    """Yield `batch` itself, and then its additional views."""
    yield batch
    yield from batch["views"].values()


def select_modalities(batch: CompactBatch, names: Collection[str]) -> CompactBatch:
    """Return `batch` with all its text, but only the media of the modalities in `names`."""
    return {
        **batch,
        "media": {name: items for name, items in batch["media"].items() if name in names},
        "views": {name: select_modalities(view, names) for name, view in batch["views"].items()},
    }
