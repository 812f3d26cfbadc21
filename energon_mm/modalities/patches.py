"""Vision encoders that take the flattened patches of images of any size, such as Qwen-VL's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import transformers

from energon_mm.core.batch import Features
from energon_mm.core.config import VisionConfig
from energon_mm.core.conversation import Media
from energon_mm.core.errors import ConfigError
from energon_mm.core.media_options import PIXEL_OPTIONS, MediaOptions
from energon_mm.modalities.base import Modality, Plan, Target
from energon_mm.modalities.normalization import Normalizer
from energon_mm.modalities.recipes import ImageRecipe, PixelItem, image_recipe
from energon_mm.modalities.resizing import Fit, Resize, get_resample_filter
from energon_mm.text.positions import Grid
from energon_mm.text.renderer import Placeholder

# The CPU converts patches in blocks, so that the intermediate floats stay in its cache.
_CPU_BLOCK_PATCH_COUNT = 512


@dataclass(frozen=True)
class PatchSettings:
    patch_size: int
    merge_size: int
    #: Frames in one patch. A still image is repeated to fill them.
    temporal_patch_size: int
    min_pixels: int
    max_pixels: int
    filter: str
    normalizer: Normalizer

    @classmethod
    def from_processor(
        cls, processor: transformers.BaseImageProcessor, min_pixels: int | None, max_pixels: int | None
    ) -> PatchSettings:
        """Return the processor's settings. `min_pixels` and `max_pixels` override its `size`."""
        if (size := dict(processor.size or {})).keys() != {"shortest_edge", "longest_edge"}:
            raise ConfigError(
                f"{type(processor).__name__} has size={size}; give it only shortest_edge and longest_edge, in pixels"
            )
        max_pixels = max_pixels or max(processor.size.longest_edge, min_pixels or 0)
        min_pixels = min_pixels or min(processor.size.shortest_edge, max_pixels)
        sizes = processor.patch_size, processor.merge_size, processor.temporal_patch_size
        return cls(*sizes, min_pixels, max_pixels, get_resample_filter(processor), Normalizer.from_processor(processor))

    @property
    def cell_size(self) -> int:
        """The side length of a cell, which is the square of pixels that one token covers."""
        return self.patch_size * self.merge_size

    def compute_fit(self, height: int, width: int, frame_count: int = 1) -> Fit:
        """Return a resize to whole cells, at least one, within the pixel budget that `frame_count` frames share."""
        rows, columns = compute_cell_grid(height, width, self.cell_size, self.min_pixels, self.max_pixels, frame_count)
        size = (rows * self.cell_size, columns * self.cell_size)
        return Fit((Resize(*size, self.filter),), size)

    def override_pixel_range(self, options: MediaOptions) -> PatchSettings:
        """Return the settings for a file that has `options`."""
        if not options.has_pixel_range:
            return self
        min_pixels, max_pixels = options.resolve_pixel_range(self.min_pixels, self.max_pixels)
        return replace(self, min_pixels=min_pixels, max_pixels=max_pixels)

    def count_cells(self, fit: Fit) -> tuple[int, int]:
        """Return the rows and columns of cells in the output of `fit`."""
        return fit.canvas[0] // self.cell_size, fit.canvas[1] // self.cell_size


def compute_cell_grid(
    height: int, width: int, cell_size: int, min_pixels: int, max_pixels: int, frame_count: int = 1
) -> tuple[int, int]:
    """Return the rows and columns of cells, at least one, within the pixel range that `frame_count` frames share."""
    rows, columns = round(height / cell_size), round(width / cell_size)
    area = frame_count * rows * columns * cell_size * cell_size
    if area > max_pixels:
        downscale = math.sqrt(frame_count * height * width / max_pixels)
        rows, columns = (max(1, math.floor(side / downscale / cell_size)) for side in (height, width))
    elif area < min_pixels:
        upscale = math.sqrt(min_pixels / (frame_count * height * width))
        rows, columns = (math.ceil(side * upscale / cell_size) for side in (height, width))
    # Raising one side to a whole cell can take a narrow image over the budget.
    max_cells = max(1, max_pixels // (frame_count * cell_size * cell_size))
    if min(rows, columns) == 1:
        rows, columns = min(rows, max_cells), min(columns, max_cells)
    return rows, columns


@dataclass(eq=False)
class PatchImageModality(Modality[ImageRecipe, PixelItem]):
    """`pixel_values` [patches, 3 * temporal_patch_size * patch_size ** 2] and `image_grid_thw` [N,3]."""

    supported_options = PIXEL_OPTIONS

    options: VisionConfig
    settings: PatchSettings
    placeholder: Placeholder
    encoder: str
    name: str = "images"

    def plan(self, media: Media) -> Plan[ImageRecipe]:
        recipe = image_recipe(media, self.options, self.settings.override_pixel_range(media.options).compute_fit)
        rows, columns = self.settings.count_cells(recipe.fit)
        return Plan((rows * columns,), recipe, grids=(Grid(1, rows, columns),))

    def load(self, media: Media, plan: Plan[ImageRecipe]) -> PixelItem:
        return plan.recipe.load(media)

    def finish(self, items: Sequence[PixelItem], target: Target) -> Features:
        values, grids = extract_patches([item["pixels"] for item in items], self.settings, target)
        return {"pixel_values": values, "image_grid_thw": grids}


def extract_patches(
    inputs: Sequence[torch.Tensor], settings: PatchSettings, target: Target
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the normalized, flattened patches of `inputs`, each uint8 [T,H,W,3], and their patch counts [N,3]."""
    patch_size, depth = settings.patch_size, settings.temporal_patch_size
    shapes = [pixels.shape for pixels in inputs]
    grids = [(-(-frames // depth), height // patch_size, width // patch_size) for frames, height, width, _ in shapes]
    values = target.empty(sum(map(math.prod, grids)), 3, depth, patch_size * patch_size)
    for pixels, grid, output in zip(inputs, grids, values.split(list(map(math.prod, grids))), strict=True):
        for frames, step_output in zip(pixels.split(depth), output.chunk(grid[0]), strict=True):
            _write_patches(frames, settings, step_output)
    return values.flatten(1), target.integers(grids)


def _write_patches(frames: torch.Tensor, settings: PatchSettings, output: torch.Tensor) -> None:
    """Write uint8 [T,H,W,3], where T <= temporal_patch_size, to `output` [patches,3,temporal_patch_size,area]."""
    patch_size, merge_size, depth = settings.patch_size, settings.merge_size, settings.temporal_patch_size
    if 1 < len(frames) < depth:
        frames = torch.cat([frames, frames[-1:].expand(depth - len(frames), -1, -1, -1)])
    frame_count = len(frames)
    rows, columns = (side // settings.cell_size for side in frames.shape[1:3])
    cells = frames.reshape(frame_count, rows, merge_size, patch_size, columns, merge_size, patch_size, 3)
    cells = cells.permute(1, 4, 2, 5, 7, 0, 3, 6)  # [rows, columns, merge, merge, channel, T, patch, patch]
    scale, shift = settings.normalizer.get_tensors((depth, patch_size * patch_size), output.device)
    patches_per_row = len(output) // rows
    block_rows = max(1, _CPU_BLOCK_PATCH_COUNT // patches_per_row) if output.device.type == "cpu" else rows
    levels = torch.empty((block_rows, *cells.shape[1:]), device=output.device)
    for source, block in zip(cells.split(block_rows), output.split(block_rows * patches_per_row), strict=True):
        floats = levels[: len(source)].copy_(source).view(-1, 3, frame_count, patch_size * patch_size)
        torch.addcmul(shift, floats, scale, out=block)
