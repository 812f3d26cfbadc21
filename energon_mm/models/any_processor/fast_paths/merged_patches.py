"""Qwen-VL and GLM-V: flattened patches, in the order of the tokens that merge them."""

import math
from collections.abc import Sequence

from energon_mm.core.batch import Features
from energon_mm.core.media_options import PIXEL_OPTIONS, MediaOptions
from energon_mm.modalities.base import Target
from energon_mm.modalities.patches import PatchSettings, extract_patches
from energon_mm.modalities.resizing import Fit
from energon_mm.modalities.supported_settings import QWEN_IMAGES
from energon_mm.models.any_processor.fast_paths.base import FastPath, ImageLayout, LoadedImage
from energon_mm.models.any_processor.fast_paths.shapes import (
    PatchPath,
    list_images,
)
from energon_mm.models.any_processor.pixel_range import PixelRangeResizer


class QwenPath(FastPath):
    shape = PatchPath.shape
    allowlist = QWEN_IMAGES
    supported_options = PIXEL_OPTIONS

    def compute_view(self, height: int, width: int, cell_size: int) -> Fit:
        size = self.settings.size
        return self.make_view(self.module.smart_resize(height, width, cell_size, size.shortest_edge, size.longest_edge))

    def compute_layout(self, height: int, width: int, image_count: int) -> ImageLayout:
        return self._make_layout(self.compute_view(height, width, self.settings.patch_size * self.settings.merge_size))

    def compute_custom_layout(self, height: int, width: int, options: MediaOptions) -> ImageLayout | None:
        resizer = PixelRangeResizer.from_component(self.settings) if options.has_pixel_range else None
        view = resizer.compute_fit(height, width, options) if resizer else None
        return self._make_layout(view) if view else None

    def _make_layout(self, view: Fit) -> ImageLayout:
        return ImageLayout(
            (view,), {"image_grid_thw": (1, *(side // self.settings.patch_size for side in view.canvas))}
        )

    def join_pixels(self, samples: Sequence[Sequence[LoadedImage]], target: Target) -> Features:
        sizes = self.settings.patch_size, self.settings.merge_size, self.settings.temporal_patch_size
        settings = PatchSettings(*sizes, 0, 0, self.filter, self.normalizer)
        values, _ = extract_patches([image["views"][0][None] for image in list_images(samples)], settings, target)
        return {"pixel_values": values}


class Glm4vPath(QwenPath):
    def compute_view(self, height: int, width: int, cell_size: int) -> Fit:
        depth, size = self.settings.temporal_patch_size, self.settings.size
        return self.make_view(
            self.module.smart_resize(depth, height, width, depth, cell_size, size.shortest_edge, size.longest_edge)
        )


class Glm5Path(QwenPath):
    """The image keeps its aspect ratio and is padded. It is enlarged only to reach `min_image_tokens`."""

    allowlist = QWEN_IMAGES.extend("patch_expand_factor", "min_image_tokens", "max_image_tokens")

    def compute_view(self, height: int, width: int, cell_size: int) -> Fit:
        settings, depth = self.settings, self.settings.temporal_patch_size
        step = cell_size * settings.patch_expand_factor
        canvas = self.module.smart_resize(
            depth, height, width, depth, step, settings.min_image_tokens, settings.max_image_tokens
        )
        is_small = height * width < settings.min_image_tokens * step * step
        scale = min(canvas[0] / height, canvas[1] / width, math.inf if is_small else 1)
        size = [max(1, min(int(side * scale), limit)) for side, limit in zip((height, width), canvas, strict=True)]
        return self.make_view(size, canvas, is_centered=False)
