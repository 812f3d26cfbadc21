"""One object owns a modality's token count and its features, so the two cannot disagree."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from energon_mm.core.batch import Features
from energon_mm.core.conversation import Media
from energon_mm.core.errors import add_error_context
from energon_mm.media.image import read_image_header
from energon_mm.modalities.geometry import ImageGeometry
from energon_mm.modalities.recipes import ImageRecipe
from energon_mm.text.positions import Grid
from energon_mm.text.renderer import Placeholder
from energon_mm.transport.buffer_pool import BufferPool

#: One decoded media item in compact form: a dict of tensors and small picklable values.
type Item = Mapping[str, object]
#: A waveform with its sample rate, or uint8 images [N,H,W,3].
type Preview = tuple[torch.Tensor, int] | torch.Tensor


@dataclass(frozen=True, slots=True)
class Plan[RecipeT]:
    """What one media item will become, known from its header."""

    #: For each placeholder in the item's text, how many times it is repeated.
    counts: Sequence[int]
    #: The parameters with which `load` decodes the item.
    recipe: RecipeT = None  # type: ignore[assignment]
    #: The item's text, where that is more than the modality's marker.
    text: str | None = None
    #: For each count, its layout, if the position rule needs one.
    grids: Sequence[Grid] = ()
    #: The bytes that `recipe` holds, if they are many.
    size: int = 0
    #: The duration of an audio clip, which counts towards the sample's limit.
    audio_seconds: float = 0.0


@dataclass(frozen=True)
class Target:
    """The device and dtype of finished features, and constructors for tensors there."""

    device: torch.device
    dtype: torch.dtype
    pool: BufferPool = field(default_factory=BufferPool)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return an uninitialized tensor, from the pool if the device is the CPU. `dtype` defaults to the target's."""
        if self.device.type == "cpu":
            return self.pool.empty(shape, dtype or self.dtype)
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> torch.Tensor:
        """Return `values` as int64 on the device."""
        return torch.tensor(values, dtype=torch.int64).to(self.device, non_blocking=True)

    def padded(self, tensors: Sequence[torch.Tensor], axis: int = 0, fill: int = 0) -> torch.Tensor:
        """Concatenate along `axis`, and pad the other axes with `fill` to the largest size."""
        dtype = None if tensors[0].is_floating_point() else tensors[0].dtype
        joined, regions = self.allocate_padded([tensor.shape for tensor in tensors], dtype, axis, fill)
        for region, tensor in zip(regions, tensors, strict=True):
            region.copy_(tensor)
        return joined

    def allocate_padded(
        self, shapes: Sequence[Sequence[int]], dtype: torch.dtype | None = None, axis: int = 0, fill: int = 0
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return what `padded` makes of tensors with `shapes`, and the uninitialized region of each."""
        lengths, joined_shape = [shape[axis] for shape in shapes], [max(sizes) for sizes in zip(*shapes, strict=True)]
        joined_shape[axis] = sum(lengths)
        joined, regions = self.empty(*joined_shape, dtype=dtype), []
        for region, shape in zip(joined.split(lengths, axis), shapes, strict=True):
            for padded_axis, size in enumerate(shape):
                if padding_size := region.shape[padded_axis] - size:
                    region, padding = region.split([size, padding_size], padded_axis)
                    padding.fill_(fill)
            regions.append(region)
        return joined, regions


class Modality[RecipeT, ItemT: Item](ABC):
    """Plans, decodes and finishes one kind of encoder input."""

    #: The two keys of `modality_inputs`.
    name: str
    encoder: str
    placeholder: Placeholder
    #: What the `transformers` format writes in place of the placeholder, if anything.
    filler: str | None = None
    #: How it plans and makes features, as `check` reports it.
    description: str = "planned from headers"
    #: The fields of `Media.options` that `plan` honors. A sample that sets any other is refused.
    supported_options: frozenset[str] = frozenset()

    @abstractmethod
    def plan(self, media: Media) -> Plan[RecipeT]:
        """Return the token counts and the decoding recipe, from the header alone."""

    @abstractmethod
    def load(self, media: Media, plan: Plan[RecipeT]) -> ItemT:
        """Decode and resize, in a worker."""

    @abstractmethod
    def finish(self, items: Sequence[ItemT], target: Target) -> Features:
        """Return a batch's items as the encoder's inputs, on the training device."""

    def flatten(self, features: Features, starts: Sequence[Sequence[int]], target: Target) -> Features:
        """Return `features` for the `transformers` format. `starts` has each row's offsets of placeholder runs."""
        return features

    def get_position_inputs(self, plans: Sequence[Plan[RecipeT]], items: Sequence[ItemT]) -> Features:
        """Return the features of one sample's items that `ModelSpec.compute_positions` reads, on the CPU."""
        return {}

    def get_image_geometry(self, media: Media, plan: Plan[RecipeT]) -> ImageGeometry:
        """Return the display size of the image `media`, and its placement on the encoder's input if that is known."""
        if isinstance(plan.recipe, ImageRecipe):
            height, width = plan.recipe.header.height, plan.recipe.header.width
            return ImageGeometry(height, width, plan.recipe.fit.compute_placement(height, width))
        header = read_image_header(media.data)
        return ImageGeometry(header.height, header.width)

    def preview(self, media: Media, item: ItemT) -> Preview | None:
        """Return the model's input in a form that `show` can display."""
        return pixels if isinstance(pixels := item.get("pixels"), torch.Tensor) else None


class JointModality[RecipeT, ItemT: Item](Modality[RecipeT, ItemT]):
    """A modality whose plan for an item depends on the sample's other items."""

    @abstractmethod
    def plan_jointly(self, media: Sequence[Media]) -> list[Plan[RecipeT]]:
        """Return one plan for each of a sample's items. A `BadSample` names the item."""

    @abstractmethod
    def count_tokens(self, media: Sequence[Media]) -> Iterator[int]:
        """Yield the tokens of disjoint subsets of `media` in bounded memory, or nothing if planning is cheap."""

    def load_jointly(self, media: Sequence[Media], plans: Sequence[Plan[RecipeT]]) -> list[ItemT]:
        """Load all of a sample's items. A `BadSample` names the item."""
        items = []
        for entry, plan in zip(media, plans, strict=True):
            with add_error_context(entry.name):
                items.append(self.load(entry, plan))
        return items

    def plan(self, media: Media) -> Plan[RecipeT]:
        return self.plan_jointly([media])[0]
