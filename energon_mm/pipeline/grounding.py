"""Writes a sample's boxes into its text, in the coordinates of the images that the model receives."""

from collections.abc import Sequence
from functools import cached_property

from energon_mm.core.config import ModelConfig
from energon_mm.core.conversation import BOX_TAG, Box, Conversation
from energon_mm.core.errors import BadSample
from energon_mm.models.common.box_formats import find_box_format
from energon_mm.pipeline.examples import CanvasBox, MediaSpan
from energon_mm.text.boxes import BoxFormat, fill_tags


class BoxWriter:
    def __init__(self, options: ModelConfig) -> None:
        self._options = options

    @cached_property
    def _format(self) -> BoxFormat:
        return find_box_format(self._options)

    def __call__(self, conversation: Conversation, spans: Sequence[MediaSpan]) -> tuple[Conversation, list[CanvasBox]]:
        """Return `conversation` with its tags filled, and its boxes. A prefix of the turns uses the first boxes."""
        box_format = self._format.select_for(conversation)
        image_indices = [index for index, span in enumerate(spans) if span.media.kind == "image"]
        canvas_boxes, texts = [], []
        for box in conversation.boxes[: conversation.count_tags(BOX_TAG)]:
            if box.image_index >= len(image_indices):
                raise BadSample("a box comes before its image, which truncation removes; reorder them", "bad boxes")
            coordinates, size = _transform_box(box, spans[image_indices[box.image_index]], box_format)
            canvas_boxes.append(CanvasBox(image_indices[box.image_index], coordinates))
            texts.append(box_format.format_box(coordinates, size))
        return fill_tags(
            conversation, map(box_format.name.format, conversation.object_names), iter(texts)
        ), canvas_boxes


def _transform_box(box: Box, span: MediaSpan, box_format: BoxFormat) -> tuple[tuple[float, ...], tuple[int, int]]:
    """Return the coordinates of `box` as fractions of the model's image, and that image's width and height."""
    height, width, placement = span.modality.get_image_geometry(span.media, span.plan)
    if placement is None:
        if box_format.scale is None:
            raise BadSample(
                f"{span.media.name} is not resized to one canvas, so a box has no pixel coordinates; "
                "set model.box_format to one with relative coordinates",
                "bad boxes",
            )
        return box.coordinates, (width, height)
    size = placement.canvas_width, placement.canvas_height
    scales = placement.width / size[0], placement.height / size[1]
    offsets = placement.left / size[0], placement.top / size[1]
    values = [value * scales[index % 2] + offsets[index % 2] for index, value in enumerate(box.coordinates)]
    if max(values[:2]) > 1 or min(values[-2:]) < 0:
        raise BadSample(
            f"a box is outside the crop of {span.media.name} that the model receives; pad the image to a square",
            "bad boxes",
        )
    return tuple(min(max(value, 0.0), 1.0) for value in values), size
