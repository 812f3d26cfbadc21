"""Renders a caption or an interleaved document, which has no chat template. All text and the final EOS are trained:

<bos>TEXT<|vision_start|><|image_pad|><|vision_end|>TEXT<eos>
     ^^^^                                           ^^^^^^^^^
"""

from collections.abc import Mapping
from itertools import groupby

from energon_mm.core.conversation import Conversation, Media, MediaKind
from energon_mm.core.errors import BadSample
from energon_mm.text.renderer import Placeholder, RenderedText
from energon_mm.text.tokens import Span, SpanTokenizer


class DocumentRenderer:
    def __init__(self, tokenizer: SpanTokenizer, placeholders: Mapping[MediaKind, Placeholder], eos: str) -> None:
        self._tokenizer, self._placeholders, self._eos = tokenizer, placeholders, eos

    def render(self, document: Conversation, texts: Mapping[Media, str], generation: bool) -> RenderedText:
        """Implement `Renderer.render` for a conversation that `is_document`."""
        (turn,) = document.turns
        if document.template_arguments:
            raise BadSample(
                f"a document has no chat template to take `{min(document.template_arguments)}`; remove it",
                "unsupported field",
            )
        if turn.weight_changes:
            raise BadSample("the messages of a document have different weights; use one", "unsupported field")
        # Each segment of the text, and whether it is trained.
        segments: list[tuple[str, bool]] = []
        for is_text, parts in groupby(turn.parts, lambda part: isinstance(part, str)):
            if is_text:  # Adjacent parts are escaped together, because a control token may span two.
                segments.append((self._tokenizer.escape("".join(map(str, parts))), True))
            else:
                media = [part for part in parts if isinstance(part, Media)]
                segments += [(texts.get(item, self._placeholders[item.kind].marker), False) for item in media]
        if not generation and not document.is_truncated:
            segments.append((self._eos, True))
        spans: list[Span] = []
        offset = 0
        for text, is_trained in segments:
            if is_trained and text and turn.learn and turn.text.strip() and not generation:
                spans.append((offset, offset + len(text)))
            offset += len(text)
        return RenderedText("".join(text for text, _ in segments), spans, weights=[turn.weight] * len(spans))
