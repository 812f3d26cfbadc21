"""The prefixes of a conversation that `overlong: truncate` may train."""

import re
from dataclasses import replace
from itertools import accumulate

from energon_mm.core.conversation import Conversation, Media

# A document is cut at steps of this many characters for each token of `max_length`, so about 2% stays unused.
_CHARACTERS_PER_STEP_AND_TOKEN = 1 / 16
# The last word, or with no whitespace, the start of a tag such as <bbox>.
_LAST_WORD = re.compile(r"(\s+\S{0,30}|<[a-z-]*>?)\Z")


def find_truncation_points(conversation: Conversation, max_length: int) -> list[int]:
    """Return the ascending arguments of `truncate_conversation` that leave something to train."""
    if conversation.rejected:  # The answers of a pair are compared whole.
        return []
    if conversation.is_document and conversation.turns[0].learn:
        step = max(1, int(max_length * _CHARACTERS_PER_STEP_AND_TOKEN))
        text_ends = accumulate(len(part) for part in conversation.turns[0].parts if isinstance(part, str))
        return sorted({*range(step, len(conversation.turns[0].text), step), *text_ends} - {0})
    # An opening assistant turn alone would be a document, and lose its chat template.
    turns = enumerate(conversation.turns[:-1])
    return [index + 1 for index, turn in turns if (turn.learn and index) or turn.learned_frames]


def truncate_conversation(conversation: Conversation, end: int) -> Conversation:
    """Return the first `end` turns, or a document up to the last whole word in its first `end` characters."""
    if not conversation.is_document:
        return replace(conversation, turns=conversation.turns[:end])
    parts: list[str | Media] = []
    kept_count = 0
    for part in conversation.turns[0].parts:
        if isinstance(part, Media):
            parts.append(part)
            continue
        is_cut = len(part) > end
        last_word = _LAST_WORD.search(part, max(1, end - 40), end + 1) if is_cut else None
        parts.append(part[: last_word.start() if last_word else end])
        kept_count = len(parts)
        if (end := end - len(part)) <= 0:
            break
    turn = replace(conversation.turns[0], parts=tuple(parts[:kept_count]))
    return replace(conversation, turns=(turn,), is_truncated=True)
