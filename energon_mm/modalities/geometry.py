"""The mapping from an image's coordinates to those of the pixels that the encoder receives."""

from typing import NamedTuple


class CanvasPlacement(NamedTuple):
    """The image's rectangle on the encoder's input. A point (x, y), each from 0 to 1, is at `left + x * width`."""

    canvas_height: int
    canvas_width: int
    #: The size of the whole image after resizing.
    height: float
    width: float
    #: Positive after padding, and negative after cropping.
    top: float = 0
    left: float = 0


class ImageGeometry(NamedTuple):
    #: The display size, after the EXIF orientation is applied.
    height: int
    width: int
    #: None unless the model resizes the whole image to one canvas, which `preview` then returns.
    placement: CanvasPlacement | None = None
