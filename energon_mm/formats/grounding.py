"""Reads ms-swift's `objects`: the names and boxes that fill a record's `<ref-object>` and `<bbox>` tags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from energon_mm.core.conversation import BOX_TAG, OBJECT_TAG, Box, Conversation, Media
from energon_mm.core.errors import BadSample, add_error_context
from energon_mm.formats.columns import parse_nested_text
from energon_mm.formats.fields import ensure_list, is_absent, parse_number, read_count, read_flag, read_text
from energon_mm.media.image import ImageHeader, read_image_header

_KEYS = ("ref", "bbox", "bbox_type", "image_id", "exif_applied")
#: The coordinate of the right and bottom edges. None means the image's size in pixels.
_SCALE_BY_TYPE = {"real": None, "norm1": 1, "norm1000": 1000}
# Annotations exceed the edges slightly. These fractions of the image are clipped.
_EDGE_TOLERANCE = 0.02
#: EXIF orientation: whether x and y are mirrored, after the transposition of orientations 5 to 8.
_MIRRORS = {2: (True, False), 3: (True, True), 4: (False, True), 6: (True, False), 7: (True, True), 8: (False, True)}
_REASON = "bad boxes"


def has_grounding_tags(conversation: Conversation) -> bool:
    return any(BOX_TAG in turn.text or OBJECT_TAG in turn.text for turn in conversation.turns)


def refuse_unfilled_tags(conversation: Conversation) -> None:
    """Raise `BadSample` if a tag would be trained as it is written. One with a closing tag is the data's own markup."""
    for turn in conversation.turns:
        text = ("" if conversation.boxes else turn.text) + str(turn.extras or "") if turn.learn else ""
        if BOX_TAG in text and BOX_TAG.replace("<", "</") not in text and conversation.list_images():
            raise BadSample(
                f'an answer has a {BOX_TAG} tag that no box fills; add `objects`: {{"bbox": [[X1, Y1, X2, Y2]]}}. '
                "In tool calls and `reasoning_content`, write the numbers",
                _REASON,
            )


def add_objects(conversation: Conversation, value: object) -> Conversation:
    """Return `conversation` with the names and boxes of `value`, the record's `objects`."""
    if not isinstance(objects := parse_nested_text(value), Mapping):
        raise BadSample(
            f'`objects` must be {{"ref": [NAME], "bbox": [[X1, Y1, X2, Y2]]}}, not {repr(value)[:60]}', _REASON
        )
    if unknown_keys := [key for key, item in objects.items() if key not in _KEYS and not is_absent(item)]:
        raise BadSample(f"`objects` has the unknown key `{unknown_keys[0]}`; use {', '.join(_KEYS)}", _REASON)
    names = tuple(read_text(name, "`objects.ref`") for name in ensure_list(objects.get("ref")))
    raw_boxes = ensure_list(objects.get("bbox"))
    if raw_boxes and not isinstance(raw_boxes[0], list | tuple):  # One box.
        raw_boxes = [raw_boxes]
    for key, tag, entries in (("ref", OBJECT_TAG, names), ("bbox", BOX_TAG, raw_boxes)):
        if (tag_count := conversation.count_tags(tag)) != len(entries):
            raise BadSample(
                f"found {tag_count} {tag} tags and {len(entries)} entries in `objects.{key}`; give one for each tag",
                _REASON,
            )
    box_type = objects.get("bbox_type") or "real"
    if not isinstance(box_type, str) or box_type not in _SCALE_BY_TYPE:
        raise BadSample(f"`objects.bbox_type` is {repr(box_type)[:40]}; use {', '.join(_SCALE_BY_TYPE)}", _REASON)
    is_exif_applied = read_flag(objects.get("exif_applied") or False, "objects.exif_applied")
    images = conversation.list_images()
    indices = _read_image_indices(objects.get("image_id"), len(raw_boxes), len(images))
    headers = {index: _read_header(images[index]) for index in set(indices)}
    boxes = []
    for number, (raw_box, index) in enumerate(zip(raw_boxes, indices, strict=True), 1):
        with add_error_context(f"box {number} of `objects.bbox`"):
            boxes.append(Box(index, _normalize_box(raw_box, headers[index], _SCALE_BY_TYPE[box_type], is_exif_applied)))
    return replace(conversation, object_names=names, boxes=tuple(boxes))


def _read_header(image: Media) -> ImageHeader:
    with add_error_context(image.name):
        return read_image_header(image.data)


def _read_image_indices(value: object, box_count: int, image_count: int) -> list[int]:
    if box_count and not image_count:
        raise BadSample("`objects` has boxes, but the record has no image; add the image", _REASON)
    indices = [read_count(index, "`objects.image_id`") for index in ensure_list(value)]
    if not indices:  # As in ms-swift.
        return [0] * box_count
    if len(indices) != box_count or max(indices) >= image_count:
        raise BadSample(
            f"`objects.image_id` is {indices[:20]} for {box_count} boxes and {image_count} images; "
            "give each box the index of its image, from 0",
            _REASON,
        )
    return indices


def _normalize_box(raw_box: object, header: ImageHeader, scale: int | None, is_exif_applied: bool) -> tuple[float, ...]:
    """Return the coordinates of a `Box`. Unless `is_exif_applied`, `raw_box` is in the stored orientation."""
    numbers = [number for item in ensure_list(raw_box) if (number := parse_number(item)) is not None]
    if len(numbers) not in (2, 4) or len(numbers) != len(ensure_list(raw_box)):
        raise BadSample(f"{repr(raw_box)[:60]} is not [X1, Y1, X2, Y2] or [X, Y]; correct it", _REASON)
    orientation = 1 if is_exif_applied else header.orientation
    size = (header.height, header.width) if orientation > 4 else (header.width, header.height)
    axes = [[number / (scale or length) for number in numbers[axis::2]] for axis, length in enumerate(size)]
    if not all(-_EDGE_TOLERANCE <= value <= 1 + _EDGE_TOLERANCE for values in axes for value in values):
        hint = "; if it was drawn on the rotated image, set `objects.exif_applied` to true" if orientation > 4 else ""
        bounds = f"0 to {scale}" if scale else f"the image of {size[0]}×{size[1]} pixels"
        raise BadSample(f"{_format_box(numbers)} is outside {bounds}; correct it or `objects.bbox_type`{hint}", _REASON)
    if scale != 1 and max(numbers) <= 1 and not all(number.is_integer() for number in numbers):
        raise BadSample(f"{_format_box(numbers)} is within one pixel; set `objects.bbox_type` to norm1", _REASON)
    if any(values != sorted(values) for values in axes):
        raise BadSample(
            f"{_format_box(numbers)} ends before it starts; write [X1, Y1, X2, Y2], and not a width and a height",
            _REASON,
        )
    x_values, y_values = (
        sorted(min(max(1 - value if is_mirrored else value, 0.0), 1.0) for value in values)
        for values, is_mirrored in zip(
            axes[::-1] if orientation > 4 else axes, _MIRRORS.get(orientation, (False, False)), strict=True
        )
    )
    return tuple(value for point in zip(x_values, y_values, strict=True) for value in point)


def _format_box(numbers: Sequence[float]) -> str:
    return f"[{', '.join(f'{number:g}' for number in numbers)}]"
