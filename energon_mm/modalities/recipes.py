"""The parameters with which images and video frames are decoded and resized to uint8 [N,H,W,3]."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict, final

import numpy as np
import torch

from energon_mm.core.config import VisionConfig
from energon_mm.core.conversation import Media
from energon_mm.media.image import ImageHeader, read_image_header
from energon_mm.media.image.decoders import CPU_DECODER, EncodedImage
from energon_mm.media.video import VideoHeader, decode_frames
from energon_mm.modalities.resizing import Fit, compute_prescale


@final
class PixelItem(TypedDict):
    #: uint8 [N,H,W,3], at the encoder's size.
    pixels: torch.Tensor


class ImageRecipe(NamedTuple):
    """The parameters with which one image is decoded and resized."""

    header: ImageHeader
    fit: Fit

    def load(self, media: Media) -> PixelItem:
        """Return `{"pixels": uint8 [1,H,W,3]}`."""
        return self.make_item(CPU_DECODER.decode(EncodedImage(media.data, self.header)))

    def make_item(self, pixels: torch.Tensor) -> PixelItem:
        """Resize the output of an `ImageDecoder`."""
        return {"pixels": self.fit.apply(pixels, self.header.orientation)[None]}


class VideoRecipe(NamedTuple):
    header: VideoHeader
    fit: Fit
    indices: Sequence[int]

    def load(self, media: Media) -> PixelItem:
        # Each frame is resized as soon as it is decoded, so only one is held at full size.
        frames = torch.from_numpy(np.empty((len(self.indices), *self.fit.canvas, 3), np.uint8))
        decoded = decode_frames(media, self.header, self.indices)
        for frame, (pixels, orientation) in zip(frames, decoded, strict=True):
            frame.copy_(self.fit.apply(torch.from_numpy(pixels), orientation))
        return {"pixels": frames}


type PixelRecipe = ImageRecipe | VideoRecipe


def image_recipe(media: Media, options: VisionConfig, fit_for: Callable[[int, int], Fit]) -> ImageRecipe:
    """Read the header of `media`, and return the recipe that decodes and resizes it.

    Args:
        media: An image.
        options: Its `image_scale` and `image_longest_side` are applied first.
        fit_for: Returns the model's `Fit` for a height and a width.
    """
    header = read_image_header(media.data)
    prescale = compute_prescale(header.height, header.width, options)
    fit = fit_for(prescale.height, prescale.width)
    if prescale[:2] != (header.height, header.width):
        fit = replace(fit, resizes=(prescale, *fit.resizes))
    if options.scaled_jpeg_decoding and header.fast_path_codec == "jpeg":
        downscale = min(header.height / fit.resizes[0].height, header.width / fit.resizes[0].width)
        header = replace(header, jpeg_scale=max(scale for scale in (1, 2, 4, 8) if scale <= max(1, downscale)))
    return ImageRecipe(header, fit)
