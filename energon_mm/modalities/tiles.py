"""Vision encoders that take images of one fixed size, such as CLIP and SigLIP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import transformers

from energon_mm.core.batch import Features
from energon_mm.core.config import VisionConfig
from energon_mm.core.conversation import Media
from energon_mm.core.errors import ConfigError
from energon_mm.core.media_options import FRAME_OPTIONS
from energon_mm.media.video import read_video_header
from energon_mm.modalities.base import Modality, Plan, Target
from energon_mm.modalities.frame_sampling import sample_requested_frames
from energon_mm.modalities.normalization import Normalizer
from energon_mm.modalities.recipes import PixelItem, PixelRecipe, VideoRecipe, image_recipe
from energon_mm.modalities.resizing import Fit, Resize, get_resample_filter
from energon_mm.modalities.supported_settings import DEFAULT_REMEDY, TILE_IMAGES
from energon_mm.text.renderer import Placeholder


@dataclass(frozen=True)
class TileSettings:
    """The resize and normalization of an encoder with a fixed input size."""

    height: int
    width: int
    normalizer: Normalizer
    filter: str = "bicubic"
    #: crop: resize the shorter side to `shortest_edge`, and crop the center. stretch: ignore the aspect ratio.
    #: square: pad with `fill` first. letterbox: fit inside, and pad with black.
    mode: Literal["crop", "stretch", "square", "letterbox"] = "stretch"
    shortest_edge: int = 0
    fill: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def of(cls, processor: transformers.BaseImageProcessor) -> TileSettings:
        """Return an image processor's settings, or raise a `ConfigError` that names what is not implemented."""
        name = type(processor).__name__
        # LLaVA's `do_pad` makes the input square. The standard one pads the output to `pad_size`.
        is_llava = type(processor) is transformers.LlavaImageProcessor
        if not is_llava and not _has_standard_algorithm(type(processor)):
            extra = {key: value for key, value in vars(processor).items() if key[0] != "_" and key not in TILE_IMAGES}
            raise ConfigError(
                f"{name} has its own algorithm{f' and the settings {", ".join(extra)}' if extra else ''}, "
                "which this model type does not support; use model type transformers"
            )
        TILE_IMAGES.check_component(processor)
        size = dict(processor.size or {})
        crop = dict(processor.crop_size or {}) if processor.do_center_crop else None
        output = size if crop is None else crop
        if output.keys() != {"height", "width"} or (size != output and size.keys() != {"shortest_edge"}):
            raise ConfigError(
                f"{name} has size={size}, do_center_crop={processor.do_center_crop} and crop_size={crop}; this model "
                "type supports a height and width, or a shortest_edge with a crop; use model type transformers"
            )
        if processor.do_pad and not is_llava and (pad_size := dict(processor.pad_size or output)) != output:
            raise ConfigError(f"{name} has do_pad with pad_size={pad_size}, which is not supported; {DEFAULT_REMEDY}")
        normalizer, shortest_edge = Normalizer.from_processor(processor), size.get("shortest_edge", 0)
        return cls(
            output["height"],
            output["width"],
            normalizer,
            get_resample_filter(processor),
            "square" if is_llava and processor.do_pad else "crop" if shortest_edge else "stretch",
            shortest_edge,
            tuple(int(255 * mean) for mean in np.broadcast_to(processor.image_mean or 0, 3)),
        )

    def fit(self, height: int, width: int) -> Fit:
        canvas = (self.height, self.width)
        if self.mode == "square":
            side = self.shortest_edge
            # An image with an extreme aspect ratio is downscaled first, which bounds the size of its square.
            scale = 8192 / max(height, width)
            downscale = Resize(max(1, round(height * scale)), max(1, round(width * scale)), self.filter)
            last = Resize(side or self.height, side or self.width, self.filter)
            return Fit((downscale, last) if scale < 1 else (last,), canvas, self.fill)
        if self.mode == "crop":
            long_side = int(self.shortest_edge * max(height, width) / min(height, width))
            size = (long_side, self.shortest_edge) if width <= height else (self.shortest_edge, long_side)
        elif self.mode == "letterbox":
            scale = min(self.height / height, self.width / width)
            size = (max(1, round(height * scale)), max(1, round(width * scale)))
        else:
            size = canvas
        return Fit((Resize(*size, self.filter),), canvas)


def _has_standard_algorithm(processor_class: type) -> bool:
    """Return whether the class only sets defaults for the resize, crop and normalization of transformers' backend."""
    backend = transformers.TorchvisionBackend
    return issubclass(processor_class, backend) and not any(
        callable(value) and hasattr(backend, name) and name not in ("__init__", "valid_kwargs")
        for base in processor_class.__mro__
        if base not in backend.__mro__
        for name, value in vars(base).items()
    )


@dataclass(eq=False)
class Tiles(Modality[PixelRecipe, PixelItem]):
    """`pixel_values` [N,3,H,W]. An image has `tokens` tokens, and a video is `video_frames` evenly spaced images."""

    supported_options = FRAME_OPTIONS

    options: VisionConfig
    settings: TileSettings
    tokens: int
    placeholder: Placeholder
    name: str = "images"
    encoder: str = "vision_encoder"
    video_frames: int = 8

    def plan(self, media: Media) -> Plan[PixelRecipe]:
        if media.kind == "image":
            media.options.require_only(frozenset(), "an image")
            return Plan((self.tokens,), image_recipe(media, self.options, self.settings.fit))
        header = read_video_header(media, frame_list_fps=1)
        indices = sample_requested_frames(media, header) or header.sample_frame_indices(self.video_frames)
        recipe = VideoRecipe(header, self.settings.fit(header.height, header.width), indices)
        text = self.placeholder.suffix.join([self.placeholder.marker] * len(indices))
        return Plan([self.tokens] * len(indices), recipe, text, size=header.byte_count)

    def load(self, media: Media, plan: Plan[PixelRecipe]) -> PixelItem:
        return plan.recipe.load(media)

    def finish(self, items: Sequence[PixelItem], target: Target) -> Features:
        size = (self.settings.height, self.settings.width)
        values = target.empty(sum(len(item["pixels"]) for item in items), 3, *size)
        scale, shift = self.settings.normalizer.get_tensors(size, target.device)
        # One image at a time stays in the CPU's cache. A GPU is faster with few, large kernels.
        step = 1 if target.device.type == "cpu" else 64
        offset = 0
        for item in items:
            for pixels in item["pixels"].split(step):
                output = values[offset : offset + len(pixels)]
                levels = output if output.dtype == torch.float32 else torch.empty_like(output, dtype=torch.float32)
                torch.addcmul(shift, levels.copy_(pixels.permute(0, 3, 1, 2)), scale, out=output)
                offset += len(pixels)
        return {"pixel_values": values}
