"""Validating readers for the values of a record's fields. `description` names the value in error messages."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, cast

from energon_mm.core.errors import BadSample
from energon_mm.core.json_types import JsonValue
from energon_mm.core.limits import MAX_JSON_DEPTH, MAX_RECORD_BYTES, MAX_TEXT_CHARACTERS, require_within

#: A record, turn or part before validation. Besides JSON, its values may be bytes, arrays or PIL images.
type Fields = Mapping[str, object]

# Invalid UTF-8 decodes to lone surrogates. U+FDD0 to U+FDD5 are noncharacters, which Unicode reserves for
# internal use; `energon_mm.text` uses them as markers.
_INVALID_CHARACTER = re.compile("[\ud800-\udfff\ufdd0-\ufdd5]")
#: The synonyms for the loss weight of a turn or a record.
WEIGHT_KEYS = ("weight", "loss_weight", "sample_weight", "loss_scale")
_CONTAINER_TYPES = (dict, list, tuple)
_BOOLEAN_LITERALS = {"true": 1, "false": 0}


def parse_json(text: str | bytes, description: str = "the record") -> JsonValue:
    """Return the parsed `text`. Raise `BadSample` if it is invalid, too large or too deeply nested to parse."""
    require_within(len(text), MAX_RECORD_BYTES, "bytes in one record", "keep media in files")
    try:
        return json.loads(text)
    except RecursionError:
        raise _make_depth_error(description) from None
    except ValueError as error:
        raise BadSample(f"{description} is not valid JSON ({error})", "bad JSON") from None


def require_depth_within_limit(value: object, description: str) -> None:
    """Check the nesting depth of `value` iteratively, so that recursive code can process it afterwards."""
    containers = [value] if isinstance(value, _CONTAINER_TYPES) else []
    for _ in range(MAX_JSON_DEPTH):
        containers = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, _CONTAINER_TYPES)
        ]
        if not containers:
            return
    raise _make_depth_error(description)


def _make_depth_error(description: str) -> BadSample:
    return BadSample(
        f"{description} is nested deeper than the limit of {MAX_JSON_DEPTH} levels; flatten it", "over a limit"
    )


def require_text_within_limit(character_count: int) -> None:
    require_within(character_count, MAX_TEXT_CHARACTERS, "characters of text", "split the sample")


def is_absent(value: object) -> bool:
    """Return whether `value` is null as JSON, spreadsheets, pandas or Arrow write it: None, empty or NaN."""
    if value is None or isinstance(value, (str, list)):
        return not value
    if isinstance(value, dict):
        return all(item is None for item in value.values())
    return isinstance(value, float) and math.isnan(value)


def get_first_non_null[T](fields: Mapping[str, T], *keys: str) -> T | None:
    """Return the first value of `keys` that is not None. It may be empty, because an empty answer is valid."""
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def get_one_of[T](fields: Mapping[str, T], *keys: str) -> T | None:
    """Return the value of the synonyms `keys`, which is absent only if all are. Raise `BadSample` if two differ."""
    present = [key for key in keys if not is_absent(fields.get(key))]
    for key in present[1:]:
        if fields[key] != fields[present[0]]:
            raise make_conflict_error(present[0], key)
    return fields[present[0]] if present else get_first_non_null(fields, *keys)


def make_conflict_error(first_key: str, second_key: str, reason: str = "unsupported field") -> BadSample:
    """Return the error for two synonymous keys whose values differ."""
    return BadSample(f"both `{first_key}` and `{second_key}` are set, and their values differ; keep one", reason)


def read_text(value: object, description: str) -> str:
    """Return a string, UTF-8 bytes or a number as a string."""
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", "surrogateescape")
    if isinstance(value, str):
        if not value.isascii() and (match := _INVALID_CHARACTER.search(value)):
            raise BadSample(
                f"{description} contains the surrogate or noncharacter U+{ord(match[0]):04X}; "
                "remove it, or save the file as UTF-8"
            )
        return value
    if isinstance(value, int | float) and not is_absent(value):
        return json.dumps(value)
    raise BadSample(f"{description} must be text, not {repr(value)[:60]}")


def parse_number(value: Any) -> float | None:
    """Return a number or boolean, or a string of either, as a float. Return None for any other value."""
    try:
        return float(_BOOLEAN_LITERALS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except TypeError, ValueError, OverflowError:
        return None


def read_number(value: object, description: str) -> float:
    """Return `value` as a non-negative float."""
    number = parse_number(value)
    if number is None or not 0 <= number < 1e9:
        raise BadSample(f"{description} must be a number from 0 to 999,999,999, not {repr(value)[:60]}")
    return number


def read_count(value: object, description: str) -> int:
    """Return `value` as a non-negative integer."""
    number = read_number(value, description)
    if not number.is_integer():
        raise BadSample(f"{description} must be an integer, not {value!r}")
    return int(number)


def read_flag(value: object, key: str) -> bool:
    """Return true, false, 1 or 0, or a string of one of them, as a bool."""
    if (number := parse_number(value)) not in (0, 1):
        raise BadSample(
            f"`{key}` is {repr(value)[:60]}, which is not supported; use true, false, 1 or 0", "unsupported field"
        )
    return bool(number)


def read_weight(value: object, key: str) -> float:
    """Return a loss weight. The bounds keep a product of several in the range of float32."""
    if (number := parse_number(value)) is None or not (number == 0 or 1e-6 <= number <= 1e6):
        raise BadSample(
            f"`{key}` is {repr(value)[:60]}; a loss weight must be 0, or a number from 0.000001 to 1,000,000",
            "unsupported field",
        )
    return number


def select_weight(weight_by_key: Mapping[str, float]) -> float:
    """Return the weight that synonymous keys give. A value of 1 is the default, and conflicts with no other."""
    other_weights = {key: weight for key, weight in weight_by_key.items() if weight != 1}
    return float(weight) if (weight := get_one_of(other_weights, *other_weights)) is not None else 1.0


def read_json(value: object, description: str) -> JsonValue:
    """Return `value` as JSON data. A string is parsed, because many datasets store nested data serialized."""
    if isinstance(value, str):
        require_depth_within_limit(value := parse_json(value, description), description)
    try:
        read_text(json.dumps(value, ensure_ascii=False), description)
    except TypeError as error:
        raise BadSample(f"{description} is not JSON-serializable ({error})") from None
    return cast("JsonValue", value)


def ensure_list(value: object) -> list[Any]:
    """Return the items of a list or tuple, no items for an absent value, and otherwise `value` as the only item."""
    return list(value) if isinstance(value, list | tuple) else [] if is_absent(value) else [value]
