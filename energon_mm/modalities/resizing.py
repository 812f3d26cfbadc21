"""Resizing, with the arithmetic of transformers' torchvision backend."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import interpolate

from energon_mm.core.config import VisionConfig
from energon_mm.core.errors import ConfigError
from energon_mm.modalities.geometry import CanvasPlacement

_FILTERS = {0: "nearest-exact", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# EXIF orientation: the axes of [H,W,3] to flip, after the transposition of orientations 5 to 8.
_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
# If a resize has this many times the area of its crop, only the cropped region is resized.
_MAX_RESIZE_TO_CROP_RATIO = 256
# torch's CUDA kernel keeps its filter in shared memory, and fails on a much wider one.
_MAX_DEVICE_DOWNSCALE = 32


class Resize(NamedTuple):
    """One antialiased resize."""

    height: int
    width: int
    #: "nearest-exact", "bilinear", "bicubic" or "lanczos".
    filter: str


@dataclass(frozen=True, slots=True)
class Fit:
    """The resizes of an image, followed by a center crop or black padding to `canvas`, a (height, width)."""

    resizes: tuple[Resize, ...]
    canvas: tuple[int, int]
    #: The color that pads the image to a square before the last resize.
    square_fill: tuple[int, ...] | None = None
    #: Whether padding surrounds the image. Otherwise it is below it and on its right.
    is_centered: bool = True

    def apply(self, pixels: torch.Tensor, orientation: int) -> torch.Tensor:
        """Convert uint8 [H,W,3] as stored to uint8 [*canvas,3], with the EXIF `orientation` applied."""
        *earlier, last = self.resizes
        for step in earlier:
            pixels, orientation = _resize(pixels, step, orientation), 1
        if self.square_fill is not None:
            side = max(pixels.shape[:2])
            pixels, orientation = (
                _crop_or_pad(apply_exif_orientation(pixels, orientation), (side, side), self.square_fill),
                1,
            )
        if last.height * last.width > _MAX_RESIZE_TO_CROP_RATIO * self.canvas[0] * self.canvas[1]:
            return _resize_center_crop(apply_exif_orientation(pixels, orientation), last, self.canvas)
        return _crop_or_pad(_resize(pixels, last, orientation), self.canvas, (0, 0, 0), self.is_centered)

    def compute_placement(self, height: int, width: int) -> CanvasPlacement:
        """Return where `apply` puts an image whose display size is `height` by `width`."""
        *earlier, last = self.resizes
        sizes, offsets = [], []
        source = earlier[-1][:2] if earlier else (height, width)
        for side, resized, canvas_side in zip(source, last[:2], self.canvas, strict=True):
            padded = side if self.square_fill is None else max(source)
            crop, padding = max(0, resized - canvas_side) // 2, max(0, canvas_side - resized) // 2
            sizes.append(resized * side / padded)
            offsets.append((padded - side) // 2 * resized / padded - crop + padding * self.is_centered)
        return CanvasPlacement(*self.canvas, *sizes, *offsets)


def get_resample_filter(processor: transformers.BaseImageProcessor) -> str:
    if (name := _FILTERS.get(2 if processor.resample is None else int(processor.resample))) is None:
        raise ConfigError(f"resample={processor.resample} is not supported; use model type transformers")
    return name


def compute_prescale(height: int, width: int, options: VisionConfig) -> Resize:
    """Return the size that `image_scale` and `image_longest_side` give a still image, before the model's own rule."""
    scale, longest = options.image_scale, max(height, width)
    if options.image_longest_side is not None:
        low, high = sorted(options.image_longest_side)
        scale = min(max(scale, low / longest), high / longest)
    return Resize(max(1, int(height * scale + 1e-6)), max(1, int(width * scale + 1e-6)), "lanczos")


def _resize(pixels: torch.Tensor, step: Resize, orientation: int) -> torch.Tensor:
    if orientation > 4:
        # Transposing the small result is cheaper than transposing the input. Each pass rounds to uint8, so
        # for equal values the passes must run in the order that the transposed image would get.
        pixels = _interpolate(pixels, step.width, pixels.shape[1], step.filter)
        return apply_exif_orientation(_interpolate(pixels, step.width, step.height, step.filter), orientation)
    return apply_exif_orientation(_interpolate(pixels, *step), orientation)


def _interpolate(pixels: torch.Tensor, height: int, width: int, mode: str) -> torch.Tensor:
    if pixels.shape[:2] == (height, width):
        return pixels
    antialias = mode != "nearest-exact"
    downscale = max(pixels.shape[0] / height, pixels.shape[1] / width)
    if pixels.device.type == "cpu" or mode == "lanczos" or downscale > _MAX_DEVICE_DOWNSCALE:
        # A channels-last uint8 view takes torch's vectorized path. Only the CPU has uint8 and Lanczos kernels.
        batch = pixels.cpu().contiguous()[None].permute(0, 3, 1, 2)
        return interpolate(batch, (height, width), mode=mode, antialias=antialias)[0].permute(1, 2, 0).to(pixels.device)
    batch = pixels.permute(2, 0, 1)[None].float()
    for size in (
        (pixels.shape[0], width),
        (height, width),
    ):  # As on the CPU: width, then height, each rounded to uint8.
        batch = interpolate(batch, size, mode=mode, antialias=antialias).clamp_(0, 255).round_()
    return batch[0].byte().permute(1, 2, 0)


def apply_exif_orientation(pixels: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation > 4:
        pixels = pixels.transpose(0, 1)
    return pixels.flip(_FLIPS[orientation]) if orientation in _FLIPS else pixels


def _crop_or_pad(
    pixels: torch.Tensor, canvas: tuple[int, int], fill: tuple[int, ...], is_centered: bool = True
) -> torch.Tensor:
    top, left = (max(0, size - target) // 2 for size, target in zip(pixels.shape, canvas, strict=False))
    pixels = pixels[top : top + canvas[0], left : left + canvas[1]]
    height, width = pixels.shape[:2]
    if (height, width) == canvas:
        return pixels
    top, left = ((canvas[0] - height) // 2, (canvas[1] - width) // 2) if is_centered else (0, 0)
    padded = pixels.new_tensor(fill).repeat(canvas[1], 1).expand(*canvas, 3).contiguous()
    padded[top : top + height, left : left + width] = pixels
    return padded


def _resize_center_crop(pixels: torch.Tensor, step: Resize, canvas: tuple[int, int]) -> torch.Tensor:
    """Resize only the region that the crop keeps. A full resize of an extreme aspect ratio would take gigabytes."""
    top, left = (step.height - canvas[0]) // 2, (step.width - canvas[1]) // 2
    y_scale, x_scale = pixels.shape[0] / step.height, pixels.shape[1] / step.width
    box = (
        left * x_scale,
        top * y_scale,
        min(pixels.shape[1], (left + canvas[1]) * x_scale),
        min(pixels.shape[0], (top + canvas[0]) * y_scale),
    )
    resample = next(number for number, name in _FILTERS.items() if name == step.filter)
    image = Image.fromarray(pixels.cpu().numpy()).resize(canvas[::-1], resample, box)
    return torch.from_numpy(np.array(image)).to(pixels.device)
