"""Gives each trained span of a rendered conversation the loss weight of its answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from energon_mm.core.conversation import Turn
from energon_mm.text.answers import make_not_rendered_error
from energon_mm.text.renderer import RenderedText
from energon_mm.text.tokens import Span


def add_weights(
    rendered: RenderedText, answers: Sequence[Turn], stops: Sequence[str], escape: Callable[[str], str]
) -> RenderedText:
    """Return `rendered`, which has one span for each of `answers`, with the spans split where the weight changes.

    The markup before an answer's text has the first weight, and its stop token the last.
    """
    weighted_spans: list[tuple[Span, float]] = []
    for (start, end), answer in zip(rendered.spans, answers, strict=True):
        (_, first_weight), *later_segments = answer.split_by_weight()
        reversed_spans = []
        search_end = max(rendered.text.rfind(stop, start, end) for stop in stops)
        # The search runs backwards, because templates reformat or remove the reasoning at the start.
        for text, weight in reversed(later_segments):
            if (offset := rendered.text.rfind(escape(text.strip()), start, search_end)) < 0:
                raise make_not_rendered_error(f"the text {text[:40]!r} unchanged", "give the whole answer one weight")
            reversed_spans.append(((offset, end), weight))
            end = search_end = offset
        weighted_spans += [((start, end), first_weight), *reversed(reversed_spans)]
    weighted_spans = [((start, end), weight) for (start, end), weight in weighted_spans if start < end]
    return replace(
        rendered, spans=[span for span, _ in weighted_spans], weights=[weight for _, weight in weighted_spans]
    )
