"""The syntax and the coordinates in which each model writes an object and its box."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from energon_mm.core.config import BoxFormatName
from energon_mm.core.conversation import BOX_TAG, OBJECT_TAG, Conversation, Turn

_TAG = re.compile(f"{OBJECT_TAG}|{BOX_TAG}")
_BOX_IN_JSON = re.compile(rf'":\s*\[?{BOX_TAG}')


@dataclass(frozen=True)
class BoxFormat:
    #: The coordinate of the right and bottom edges. None means the pixels of the image that the model receives.
    scale: int | None = 1000
    #: Format strings. `{list}` is `[x1, y1, x2, y2]`, `{compact}` has no spaces, and `{points}` `(x1,y1),(x2,y2)`.
    name: str = "{}"
    box: str = "{list}"
    is_y_first: bool = False

    def format_box(self, coordinates: Sequence[float], size: tuple[int, int]) -> str:
        """`coordinates` are fractions of `size`, which is the width and the height of the model's image."""
        values = [value * (self.scale or size[index % 2]) for index, value in enumerate(coordinates)]
        numbers = [f"{value:.2f}" if self.scale == 1 else str(round(value)) for value in values]
        points = [numbers[index : index + 2][:: -1 if self.is_y_first else 1] for index in range(0, len(numbers), 2)]
        numbers = [number for point in points for number in point]
        return self.box.format(
            list=f"[{', '.join(numbers)}]",
            compact=f"[{','.join(numbers)}]",
            points=",".join(f"({first},{second})" for first, second in points),
        )

    def select_for(self, conversation: Conversation) -> BoxFormat:
        """Return the format for the tags of `conversation`. In JSON, which markers would break, a box is a list."""
        is_json = any(_BOX_IN_JSON.search(turn.text) for turn in conversation.turns)
        return replace(self, name="{}", box="{list}") if is_json else self


_QWEN = BoxFormat(name="<|object_ref_start|>{}<|object_ref_end|>", box="<|box_start|>{points}<|box_end|>")
BOX_FORMATS: dict[BoxFormatName, BoxFormat] = {
    "plain": BoxFormat(),
    "qwen": _QWEN,
    "qwen_pixels": replace(_QWEN, scale=None),
    "internvl": BoxFormat(name="<ref>{}</ref>", box="<box>[{list}]</box>"),
    "glm": BoxFormat(box="[{compact}]"),
    "gemma": BoxFormat(is_y_first=True),
    "llava": BoxFormat(scale=1),
}


def fill_tags(conversation: Conversation, names: Iterator[str], boxes: Iterator[str]) -> Conversation:
    """Return `conversation` with each `<ref-object>` and `<bbox>` tag replaced by the next of `names` or `boxes`."""

    def fill_text(text: str) -> str:
        return _TAG.sub(lambda tag: next(boxes if tag[0] == BOX_TAG else names, tag[0]), text)

    def fill_turn(turn: Turn) -> Turn:
        if not turn.weight_changes:
            return replace(turn, parts=tuple(fill_text(part) if isinstance(part, str) else part for part in turn.parts))
        texts, weights = zip(*((fill_text(text), weight) for text, weight in turn.split_by_weight()), strict=True)
        changes = tuple(zip(accumulate(map(len, texts[:-1])), weights[1:], strict=True))
        return replace(turn, parts=("".join(texts),), weight_changes=changes)

    return replace(conversation, turns=tuple(map(fill_turn, conversation.turns)))
