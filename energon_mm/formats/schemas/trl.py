"""TRL's conversational `prompt` and `completion`, of which at least one is a list of messages."""

from collections.abc import Mapping
from typing import TypeGuard

from energon_mm.core.errors import BadSample
from energon_mm.formats.columns import PROMPT_KEYS, parse_nested_text
from energon_mm.formats.fields import Fields, ensure_list, is_absent
from energon_mm.formats.schemas.exchange import get_answer_keys, make_exchange, replace_with_turns, select_key
from energon_mm.formats.schemas.question_answer import convert_question_answer_record
from energon_mm.formats.turns import LOSS_FLAGS, get_role


def convert_trl_record(record: Fields) -> Fields | None:
    """Return `record` in the `messages` schema, or None if it has no such lists. Only the completion is trained."""
    if (answer_key := select_key(record, get_answer_keys(record), "answer")) is None:
        return None
    if (prompt_key := select_key(record, PROMPT_KEYS, "question")) is None:
        return None
    prompt, completion = record[prompt_key], record[answer_key]
    # A table stores both lists as text. If only one string is a list of messages, that is its content.
    if is_message_list(parsed := parse_nested_text(prompt)) and is_message_list(parse_nested_text(completion)):
        prompt, completion = parsed, parse_nested_text(completion)
    if not is_message_list(prompt) and not is_message_list(completion):
        return None
    if is_message_list(completion) and get_role(completion[0]) != "assistant":
        raise BadSample(
            f"`{answer_key}` does not start with an assistant turn; "
            "if it is the whole conversation, convert with --field messages=COLUMN",
            "ambiguous fields",
        )
    answer_turns = completion if is_message_list(completion) else make_exchange(prompt, completion)[1:]
    if is_message_list(prompt):
        return replace_with_turns(record, [prompt_key, answer_key], [*map(_disable_loss, prompt), *answer_turns])
    # A prompt that is text may have an `input` and a `history`.
    converted = convert_question_answer_record({**record, answer_key: "answer"})
    return converted and {**converted, "messages": [*ensure_list(converted["messages"])[:-1], *answer_turns]}


def is_message_list(value: object) -> TypeGuard[list[Fields]]:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in value)
    )


def _disable_loss(turn: Fields) -> Fields:
    return {**turn, "learn": False} if all(is_absent(turn.get(key)) for key in LOSS_FLAGS) else turn
