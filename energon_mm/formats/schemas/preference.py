"""Splits a preference pair into two records, one for each answer. The keys are those of TRL, LLaMA-Factory and OpenAI,
and ms-swift's, whose record is the chosen conversation with `rejected_` keys for what differs.
"""

from collections.abc import Collection, Mapping, Sequence

from energon_mm.core.errors import BadSample
from energon_mm.formats.columns import (
    ALL_ANSWER_KEYS,
    ALL_MEDIA_KEYS,
    CHOSEN_KEYS,
    PROMPT_KEYS,
    REJECTED_KEYS,
    TURN_KEYS,
    has_any_value,
    normalize_columns,
    parse_nested_text,
)
from energon_mm.formats.fields import Fields, ensure_list, get_first_non_null, get_one_of, is_absent, parse_number
from energon_mm.formats.placement import MEDIA_KEYS
from energon_mm.formats.schemas import normalize_record
from energon_mm.formats.schemas.exchange import get_answer_keys, read_single_text, replace_with_turns
from energon_mm.formats.schemas.trl import is_message_list
from energon_mm.formats.turns import get_role

#: A text, the turns after the prompt, or the whole conversation.
type _Answer = str | list[Fields]

#: The key of a converted dataset's record whose value is the whole rejected record.
_STORED_REJECTED_KEY = "rejected_record"
#: For each key that replaces a part of the rejected record, the keys that it replaces.
_REPLACED_KEYS = {
    **{f"rejected_{key}": keys for keys in MEDIA_KEYS.values() for key in keys},
    "rejected_tools": ("tools", "functions"),
    "rejected_objects": ("objects",),
}
_PAIR_KEYS = frozenset([*CHOSEN_KEYS, *REJECTED_KEYS, *_REPLACED_KEYS, _STORED_REJECTED_KEY])
_SPELLINGS = frozenset(spelling for key in _PAIR_KEYS for spelling in (key, key.title(), key.upper()))
_TRANSCRIPT_PREFIX = "\n\nHuman:"


def split_pair(record: Fields, ignored_keys: Collection[str]) -> tuple[Fields, Fields | None]:
    """Return the chosen record and the rejected record, which is None if `record` is not a pair."""
    if _SPELLINGS.isdisjoint(record):
        return record, None
    record = normalize_columns(record)
    pair = {key: value for key, value in record.items() if key in _PAIR_KEYS and not is_absent(value)}
    # Numbers are answers only where nothing else is. Otherwise they are scores, or the results of a review.
    history = _get_history(record)
    has_answer = has_any_value(record, ALL_ANSWER_KEYS) or (history and get_role(history[-1]) == "assistant")
    if has_answer or not pair.keys() >= {"chosen", "rejected"}:
        pair = {
            key: value
            for key, value in pair.items()
            if key not in ("chosen", "rejected") or parse_number(value) is None
        }
    base: Fields = {key: value for key, value in record.items() if key not in pair}
    pair = {key: value for key, value in pair.items() if key not in ignored_keys}
    if isinstance(stored := pair.get(_STORED_REJECTED_KEY), Mapping):
        return base, stored
    if isinstance(request := base.get("input"), Mapping) and "messages" in request:  # OpenAI nests the request.
        base = {**request, **{key: value for key, value in base.items() if key != "input"}}
    chosen_answer, rejected_answer = _read_answer(pair, CHOSEN_KEYS), _read_answer(pair, REJECTED_KEYS)
    replacements = {key: value for key, value in pair.items() if key in _REPLACED_KEYS}
    chosen = base
    if chosen_answer is not None:
        chosen = _add_answer(base := _remove_repeated_answer(base, chosen_answer), chosen_answer)
    if rejected_answer is None and not replacements:
        if chosen_answer is not None and not any(key in ignored_keys for key in REJECTED_KEYS):
            raise BadSample(
                "the record has a chosen answer and no rejected one; add `rejected`, "
                "or convert with --ignore-key rejected to train the chosen answer alone",
                "incomplete pair",
            )
        return chosen, None
    if not is_absent(base.get("reasoning_content")):
        raise BadSample(
            "the `reasoning_content` of a pair may belong to either answer; move it into that turn", "ambiguous fields"
        )
    if chosen_answer is None:
        base = _remove_last_answer(base, rejected_answer, ignored_keys, next(iter(pair)))
    rejected = dict(chosen if rejected_answer is None else _add_answer(base, rejected_answer))
    for key, value in replacements.items():
        rejected |= dict.fromkeys(_REPLACED_KEYS[key]) | {_REPLACED_KEYS[key][0]: value}
    return chosen, rejected


def _read_answer(pair: Fields, keys: Sequence[str]) -> _Answer | None:
    """Return the answer under one of the synonyms `keys`."""
    if (value := get_one_of(pair, *keys)) is None:
        return None
    parsed, key = parse_nested_text(value), next(key for key in keys if key in pair)
    turns = [parsed] if isinstance(parsed, Mapping) else parsed
    # A text may be JSON that merely has a `role`.
    if is_message_list(turns) and (not isinstance(value, str) or get_role(turns[-1]) == "assistant"):
        return turns
    if (text := read_single_text(value, key, keys[0])).startswith(_TRANSCRIPT_PREFIX):
        raise BadSample(
            f"`{key}` is a transcript with `Human:` and `Assistant:`; write it as a list of turns", "ambiguous fields"
        )
    return text


def _list_turns(answer: _Answer) -> list[Fields]:
    return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer


def _summarize_turns(turns: Sequence[Fields]) -> list[tuple[object, object]]:
    """Return what identifies each turn, in any of the formats."""
    return [(get_role(turn), get_first_non_null(turn, "content", "value")) for turn in turns]


def _get_history(record: Fields) -> list[Fields]:
    return history if is_message_list(history := get_one_of(record, *TURN_KEYS)) else []


def _remove_repeated_answer(record: Fields, chosen_answer: _Answer) -> Fields:
    """Return `record` without the chosen answer, which some datasets also have at the end of the list of turns."""
    history, turns = _get_history(record), _list_turns(chosen_answer)
    if _summarize_turns(history[-len(turns) :]) != _summarize_turns(turns):
        return record
    return replace_with_turns(record, TURN_KEYS, history[: -len(turns)])


def _remove_last_answer(
    record: Fields, rejected_answer: _Answer | None, ignored_keys: Collection[str], key: str
) -> Fields:
    """Return `record` without the turns that `rejected_answer` replaces, which follow the last user turn."""
    if has_any_value(record, (*TURN_KEYS, *ALL_ANSWER_KEYS)):
        record = normalize_record(record, ignored_keys).fields
    if not (history := _get_history(record)) or get_role(history[-1]) != "assistant":
        raise BadSample(f"the record has `{key}` and no chosen answer; add `chosen`", "incomplete pair")
    end = max((index + 1 for index, turn in enumerate(history) if get_role(turn) == "user"), default=0)
    is_whole = get_role(_list_turns(rejected_answer or "")[0]) != "assistant"
    return replace_with_turns(record, TURN_KEYS, [] if is_whole else history[:end])


def _add_answer(record: Fields, answer: _Answer) -> Fields:
    history, turns = _get_history(record), _list_turns(answer)
    if get_role(turns[0]) != "assistant":
        return _add_conversation(record, history, turns)
    if history:
        if get_role(history[-1]) == "assistant":
            raise BadSample(
                "the list of turns ends with an answer that is not the chosen one; end it with the prompt",
                "ambiguous fields",
            )
        return replace_with_turns(record, TURN_KEYS, [*history, *turns])
    if not has_any_value(record, (*PROMPT_KEYS, "input", *ALL_MEDIA_KEYS)):
        raise BadSample(
            "the pair has no prompt; add `prompt`, convert with --field prompt=COLUMN, "
            "or write each answer as the whole list of turns",
            "incomplete pair",
        )
    # Another answer, such as a reference, is metadata here.
    answer_keys = [key for key in get_answer_keys(record) if not is_absent(record.get(key))]
    return {
        "question": "",
        **{key: value for key, value in record.items() if key not in answer_keys},
        "answer": answer,
        "unused_keys": [*ensure_list(record.get("unused_keys")), *answer_keys],
    }


def _add_conversation(record: Fields, history: list[Fields], turns: list[Fields]) -> Fields:
    """Return `record` with `turns`, which begin with a prompt, after the earlier turns that they do not repeat."""
    used_keys: tuple[str, ...] = TURN_KEYS
    if not history and is_message_list(prompt := parse_nested_text(record.get("prompt"))):
        history, used_keys = prompt, (*TURN_KEYS, "prompt")
    earlier, later = _summarize_turns(history), _summarize_turns(turns)
    first_start = max(0, len(earlier) - len(later))
    start = next(
        index for index in range(first_start, len(earlier) + 1) if earlier[index:] == later[: len(earlier) - index]
    )
    if start and get_role(history[start - 1]) == "user":
        raise BadSample("the pair's answers begin with another prompt than the record's; keep one", "ambiguous fields")
    return replace_with_turns(record, used_keys, [*history[:start], *turns])
