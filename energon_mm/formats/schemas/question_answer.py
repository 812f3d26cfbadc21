"""A prompt and an answer as text: Alpaca, ms-swift's `query` and `response`, VQA tables and TRL's strings.

Any of `PROMPT_KEYS` pairs with any of `ANSWER_KEYS`. `input` continues the prompt, and `history` precedes it.
"""

from collections import Counter
from collections.abc import Mapping

from energon_mm.core.errors import BadSample
from energon_mm.formats.columns import ALL_MEDIA_KEYS, PROMPT_KEYS, has_any_value
from energon_mm.formats.fields import Fields, ensure_list, is_absent, read_text
from energon_mm.formats.schemas.exchange import (
    get_answer_keys,
    make_exchange,
    read_single_text,
    replace_with_turns,
    select_key,
)
from energon_mm.formats.schemas.turn_pairs import read_turn_pairs


def convert_question_answer_record(record: Fields) -> Fields | None:
    """Return `record` in the `messages` schema, or None if it lacks a prompt or an answer."""
    if (answer_key := select_key(record, get_answer_keys(record), "answer")) is None:
        return None
    prompt_key = select_key(record, PROMPT_KEYS, "question")
    prompt = "" if prompt_key is None else read_single_text(record[prompt_key], prompt_key, "question")
    input_text = "\n".join(read_text(line, "`input`") for line in ensure_list(record.get("input")))
    # Outside Alpaca, `input` may repeat a part of the prompt.
    if input_text and (prompt_key == "instruction" or input_text not in prompt):
        prompt = f"{prompt}\n{input_text}" if prompt else input_text
    # An empty string, unlike a null, states that the media alone are the prompt.
    has_empty_prompt = any(isinstance(record.get(key), str) for key in PROMPT_KEYS)
    if not prompt and not (has_empty_prompt and has_any_value(record, ALL_MEDIA_KEYS)):
        return None
    value = record[answer_key]
    answer = _select_answer(value) if answer_key == "answers" else read_single_text(value, answer_key, "answer")
    turns = [*read_turn_pairs(record.get("history"), "history"), *make_exchange(prompt, answer)]
    return replace_with_turns(record, [prompt_key, "input", answer_key, "history"], turns)


def _select_answer(value: object) -> str:
    """Return the most frequent of several annotators' answers, or the first of those that tie."""
    if isinstance(value, str) and value.startswith("["):
        raise BadSample(f"`answers` is not a valid list: {value[:60]}; write it as JSON")
    answers = [item.get("answer", item) if isinstance(item, Mapping) else item for item in ensure_list(value)]
    counts = Counter(read_single_text(answer, "answers", "answer") for answer in answers if not is_absent(answer))
    if not counts:
        raise BadSample("every entry of `answers` is empty; add an answer, or remove the row", "empty field")
    return counts.most_common(1)[0][0]
