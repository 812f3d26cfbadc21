"""`min_pixels` and `max_pixels` for one file, with a processor that resizes into a range of areas as Qwen-VL's does."""

import sys
from dataclasses import dataclass

import transformers

from energon_mm.core.limits import MAX_UPSCALED_PIXELS
from energon_mm.core.media_options import MediaOptions
from energon_mm.modalities.patches import compute_cell_grid
from energon_mm.modalities.resizing import Fit, Resize, get_resample_filter


@dataclass(frozen=True)
class PixelRangeResizer:
    """It takes the place of the processor's own resize, for a file that sets its pixel range."""

    component: transformers.BaseImageProcessor
    cell_size: int

    @classmethod
    def from_component(cls, component: transformers.BaseImageProcessor) -> PixelRangeResizer | None:
        """Return None unless the image processor or video processor cuts any size into merged patches."""
        patch_size, merge_size = getattr(component, "patch_size", None), getattr(component, "merge_size", None)
        has_smart_resize = hasattr(sys.modules[type(component).__module__], "smart_resize")
        if not (has_smart_resize and isinstance(patch_size, int) and isinstance(merge_size, int)):
            return None
        return cls(component, patch_size * merge_size * getattr(component, "patch_expand_factor", 1))

    def compute_fit(self, height: int, width: int, options: MediaOptions) -> Fit | None:
        """Return None if the processor's own resize applies."""
        if not options.has_pixel_range:
            return None
        pixel_range = options.resolve_pixel_range(*self._get_own_range())
        rows, columns = compute_cell_grid(height, width, self.cell_size, *pixel_range)
        size = (rows * self.cell_size, columns * self.cell_size)
        return Fit((Resize(*size, get_resample_filter(self.component)),), size)

    def _get_own_range(self) -> tuple[int, int]:
        """Return the processor's bounds on the area, which it states in pixels or in tokens."""
        if (size := dict(self.component.size or {})).keys() == {"shortest_edge", "longest_edge"}:
            return size["shortest_edge"], size["longest_edge"]
        min_tokens, max_tokens = (getattr(self.component, f"{bound}_image_tokens", None) for bound in ("min", "max"))
        return (
            min_tokens or 1
        ) * self.cell_size**2, max_tokens * self.cell_size**2 if max_tokens else MAX_UPSCALED_PIXELS
