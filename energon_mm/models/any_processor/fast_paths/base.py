"""What a family states about its images."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, NotRequired, TypedDict

import torch
import transformers

from energon_mm.core.batch import Features
from energon_mm.core.media_options import MediaOptions
from energon_mm.modalities.base import Target
from energon_mm.modalities.normalization import Normalizer
from energon_mm.modalities.resizing import Fit, Resize, get_resample_filter
from energon_mm.modalities.supported_settings import PIXELS, Allowlist

#: The settings of a family that neither crops the center nor pads to `pad_size`.
RESIZE_ONLY = PIXELS.extend(do_center_crop=(None, False), do_pad=(None, False))


class ImageLayout(NamedTuple):
    #: The resized copies of the image that the encoder receives.
    views: tuple[Fit, ...]
    #: The image's row of each output of the image processor other than pixels, such as `image_grid_thw`.
    fields: Mapping[str, int | Sequence[int]] = {}


class LoadedImage(TypedDict):
    #: uint8 [H,W,3], for each of `ImageLayout.views`.
    views: list[torch.Tensor]
    fields: Mapping[str, int | Sequence[int]]
    #: In a sample's first image only: the sample's features other than pixels.
    features: NotRequired[Features]


class FastPath(ABC):
    #: The shape of the family's output, as `check` reports it.
    shape: ClassVar[str]
    allowlist: ClassVar[Allowlist] = RESIZE_ONLY
    #: Whether each view is resized from the preceding view, not from the image.
    chains_views: ClassVar[bool] = False
    #: The fields of `Media.options` that `compute_custom_layout` honors.
    supported_options: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, settings: transformers.BaseImageProcessor) -> None:
        """`settings` is the image processor, with the arguments that its processor passes as attributes."""
        self.allowlist.check_component(settings)
        self.settings = settings
        #: The image processor's module, whose functions compute its sizes.
        self.module = sys.modules[type(settings).__module__]
        self.filter, self.normalizer = get_resample_filter(settings), Normalizer.from_processor(settings)

    @abstractmethod
    def compute_layout(self, height: int, width: int, image_count: int) -> ImageLayout:
        """Return the layout of one of a sample's `image_count` images. A `ValueError` refuses the image."""

    def compute_custom_layout(self, height: int, width: int, options: MediaOptions) -> ImageLayout | None:
        """Return the layout of an image whose `options` change it, or else None."""
        return None

    @abstractmethod
    def join_pixels(self, samples: Sequence[Sequence[LoadedImage]], target: Target) -> Features:
        """Return the batch's normalized pixels, as the processor arranges them."""

    def describe_sample(self, layouts: Sequence[ImageLayout]) -> Features:
        """Return the image processor's output for a sample, as far as `replace_image_token` and the model read it."""
        return {key: torch.tensor([layout.fields[key] for layout in layouts]) for key in layouts[0].fields}

    def make_view(self, size: Sequence[int], canvas: Sequence[int] | None = None, is_centered: bool = True) -> Fit:
        """Return a resize to `size`, followed by black padding to `canvas`. Both are a height and a width."""
        height, width = canvas or size
        return Fit((Resize(size[0], size[1], self.filter),), (height, width), is_centered=is_centered)
