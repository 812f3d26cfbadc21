"""The interface of a model type's renderer, which converts a conversation to text and trained spans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from energon_mm.core.conversation import Conversation, Media
from energon_mm.text.tokens import Span, SpanTokenizer


@dataclass(frozen=True, slots=True)
class Placeholder:
    """How one modality appears in the text."""

    #: The token that an embedding replaces. It is rendered once, and repeated after tokenizing.
    token: str
    #: The text that a chat template renders for one media item. It defaults to `token`.
    marker: str = ""
    #: The text after `marker`, if the template does not place the item itself.
    suffix: str = ""
    #: Whether the template may place the item.
    templated: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "marker", self.marker or self.token)


@dataclass(frozen=True, slots=True)
class RenderedText:
    text: str
    #: Character ranges to train, in order.
    spans: Sequence[Span]
    #: The template removed reasoning, or text beside a tool call, from a trained answer.
    lost_reasoning: bool = False
    #: The loss weight of each of `spans`. If it is empty, all are 1.
    weights: Sequence[float] = ()


class Renderer(Protocol):
    span_tokenizer: SpanTokenizer

    def render(self, conversation: Conversation, texts: Mapping[Media, str], generation: bool) -> RenderedText:
        """Render `conversation`.

        Args:
            conversation: The conversation to render.
            texts: The replacement for the marker of each media item that needs one, such as a timestamped video.
            generation: Whether to append the generation prompt. If true, no span is trained.
        """
