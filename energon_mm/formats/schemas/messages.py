"""The schema with a list of turns under `conversations`, `messages` or `conversation`, and an optional `system`."""

from collections.abc import Mapping, Sequence

from energon_mm.core.errors import BadSample, add_error_context
from energon_mm.formats.columns import TURN_KEYS
from energon_mm.formats.fields import (
    Fields,
    is_absent,
    make_conflict_error,
    parse_json,
    read_text,
    require_depth_within_limit,
)
from energon_mm.formats.parts import read_parts
from energon_mm.formats.schemas.content_blocks import expand_content_blocks
from energon_mm.formats.turns import Message, merge_answers, read_message
from energon_mm.formats.unused import UnusedField


def read_messages(record: Fields, unused: list[UnusedField]) -> tuple[str, list[Message]]:
    """Return the key of the list of turns, and its messages. Append the unused fields of the turns to `unused`."""
    key, *other_keys = [key for key in TURN_KEYS if not is_absent(record.get(key))]
    raw_turns = _parse_turns(record.get(key))
    if not isinstance(raw_turns, list | tuple) or not raw_turns:
        raise BadSample(f"no turns; `{key}` must be a list of turns, not {repr(raw_turns)[:60]}")
    messages = _read_turns(raw_turns, unused, may_be_document=is_absent(record.get("system")))
    if not is_absent(system := record.get("system")):
        parts = system if isinstance(system, list) else [read_text(system, "system")]  # Anthropic lists text parts.
        system_message = Message("system", read_parts(parts, True, unused))
        if messages[0].role != "system":
            messages.insert(0, system_message)
        elif system_message.text.strip() not in messages[0].text:
            raise BadSample("the record's `system` differs from its system turn; keep one", "unsupported field")
    for other_key in other_keys:
        if _is_different_conversation(record[other_key], messages):
            raise make_conflict_error(key, other_key)
    return key, messages


def _parse_turns(value: object) -> object:
    if isinstance(value, str | bytes):
        require_depth_within_limit(value := parse_json(value, "the list of turns"), "the list of turns")
    return value


def _read_turns(raw_turns: Sequence[object], unused: list[UnusedField], may_be_document: bool = True) -> list[Message]:
    messages: list[Message] = []
    is_only_turn = may_be_document and len(raw_turns) == 1
    for turn_number, fields in enumerate(raw_turns, 1):
        try:
            messages += [read_message(turn, unused, is_only_turn) for turn in expand_content_blocks(fields, unused)]
        except BadSample:
            with add_error_context(f"turn {turn_number}"):
                raise
    return merge_answers(messages)


def _is_different_conversation(value: object, messages: list[Message]) -> bool:
    """Return whether `value` is a list of turns that differs from `messages`.

    Some datasets store one conversation in two formats. A value that is not a list of turns is metadata.
    """
    try:
        raw_turns = _parse_turns(value)
    except BadSample:
        return False
    if not isinstance(raw_turns, list | tuple) or not any(isinstance(turn, Mapping) for turn in raw_turns):
        return False
    expected, actual = (
        [(message.role, message.text.strip(), message.learn, message.extras) for message in conversation]
        for conversation in (messages, _read_turns(raw_turns, []))
    )
    return actual != expected and (messages[0].role != "system" or actual != expected[1:])
