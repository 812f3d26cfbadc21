"""What the schemas with one key for the prompt and one for the answer share."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from energon_mm.core.errors import BadSample
from energon_mm.formats.columns import (
    ALL_ANSWER_KEYS,
    ANSWER_KEYS,
    DOCUMENT_KEYS,
    FALLBACK_ANSWER_KEYS,
    PROMPT_KEYS,
    SPEECH_TEXT_KEYS,
)
from energon_mm.formats.fields import Fields, is_absent, read_text
from energon_mm.formats.unused import format_field_flag, normalize_key

#: Beside one of these, `text` is probably a prompt.
TARGET_KEYS = ("label", "labels", "summary", "translation")
_TEXT_KEYS = frozenset(
    [*PROMPT_KEYS, "input", "history", *ALL_ANSWER_KEYS, *SPEECH_TEXT_KEYS, *DOCUMENT_KEYS, *TARGET_KEYS]
)


def remove_ignored_text(record: Fields, ignored_keys: Collection[str]) -> Fields:
    """Return `record` without the `ignored_keys` that could be read as its prompt or its answer."""
    return {
        key: value for key, value in record.items() if key not in ignored_keys or normalize_key(key) not in _TEXT_KEYS
    }


def select_key(record: Fields, keys: Sequence[str], target: str) -> str | None:
    """Return the one of `keys` that has a value. If several differ, raise `BadSample` with flags for `target`."""
    present_keys = [key for key in keys if not is_absent(record.get(key))]
    if any(record[key] != record[present_keys[0]] for key in present_keys[1:]):
        raise BadSample(
            f"{' and '.join(f'`{key}`' for key in present_keys)} differ, and each could be the {target}; "
            f"convert with {' or '.join(f'--field {target}={key}' for key in present_keys)}",
            "ambiguous fields",
        )
    return next(iter(present_keys), None)


def get_answer_keys(record: Fields) -> Sequence[str]:
    """Return the keys that may hold the answer of `record`. An empty cell does not select a fallback key."""
    return ANSWER_KEYS if any(key in record for key in ANSWER_KEYS) else FALLBACK_ANSWER_KEYS


def read_single_text(value: object, key: str, target: str) -> str:
    if isinstance(value, list | tuple) and len(value) == 1 and not isinstance(value[0], Mapping):
        value = value[0]
    if isinstance(value, list | tuple | Mapping):
        inner_key = next(iter(value), "KEY") if isinstance(value, Mapping) else 0
        raise BadSample(
            f"`{key}` must be one text, not {repr(value)[:60]}; "
            f"select one, as in convert {format_field_flag(target, f'{key}.{inner_key}')}",
            "ambiguous fields",
        )
    return read_text(value, f"`{key}`")


def make_exchange(prompt: object, answer: object) -> list[Fields]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def replace_with_turns(record: Fields, used_keys: Iterable[str | None], turns: Sequence[object]) -> Fields:
    """Return `record` with `turns` under `messages`, in place of `used_keys`."""
    removed_keys = set(used_keys)
    converted = {key: value for key, value in record.items() if key not in removed_keys}
    if is_absent(converted.get("system")):
        converted["system"] = converted.pop("system_prompt", None)
    return converted | {"messages": turns}
