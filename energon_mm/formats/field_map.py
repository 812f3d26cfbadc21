"""`convert --field TARGET=SOURCE`: moves values of a record, at any depth, to the keys that the schemas read."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from energon_mm.core.errors import ConfigError
from energon_mm.formats.columns import (
    ALL_ANSWER_KEYS,
    ALL_MEDIA_KEYS,
    CAPTION_KEYS,
    DOCUMENT_KEYS,
    PAIRS_KEY,
    PROMPT_KEYS,
    SCHEMA_KEYS,
    SPEECH_TEXT_KEYS,
    TURN_KEYS,
    normalize_columns,
    parse_nested_text,
)
from energon_mm.formats.fields import Fields, ensure_list, is_absent, require_depth_within_limit
from energon_mm.formats.unused import normalize_key

_REPEATABLE_TARGETS = (*ALL_MEDIA_KEYS, "input")
_LIST_KEYS = (*TURN_KEYS, PAIRS_KEY)
#: For each target that selects the turns' text, the keys that would otherwise be read in its place.
_ALTERNATIVES_BY_TARGET = {
    **dict.fromkeys(_LIST_KEYS, _LIST_KEYS),
    **dict.fromkeys(PROMPT_KEYS, (*PROMPT_KEYS, *_LIST_KEYS)),
    **dict.fromkeys(ALL_ANSWER_KEYS, (*ALL_ANSWER_KEYS, *_LIST_KEYS)),
    **dict.fromkeys(SPEECH_TEXT_KEYS, (*SPEECH_TEXT_KEYS, *ALL_ANSWER_KEYS, *_LIST_KEYS)),
    **dict.fromkeys(CAPTION_KEYS, (*DOCUMENT_KEYS, *SPEECH_TEXT_KEYS, *PROMPT_KEYS, *ALL_ANSWER_KEYS, *_LIST_KEYS)),
    "text": (*DOCUMENT_KEYS, *SPEECH_TEXT_KEYS, *ALL_ANSWER_KEYS, *_LIST_KEYS),
    "transcript": SPEECH_TEXT_KEYS,  # It also annotates the audio of a conversation.
}

#: The keys and list indices that lead to a value.
type _Location = tuple[str | int, ...]


class FieldMapping(NamedTuple):
    target: str
    #: Keys and list indices, joined by dots. If it is empty, the value is an empty string.
    source: str


def parse_field_mappings(arguments: Iterable[str]) -> tuple[FieldMapping, ...]:
    """Return the mappings in `TARGET=SOURCE` strings. Raise `ConfigError` if one is invalid."""
    mappings = []
    for argument in dict.fromkeys(arguments):
        target, equals_sign, source = argument.partition("=")
        if not equals_sign or (target := normalize_key(target)) not in SCHEMA_KEYS:
            raise ConfigError(f"--field {argument}: expected TARGET=SOURCE, with a TARGET of {', '.join(SCHEMA_KEYS)}")
        mappings.append(FieldMapping(target, source.strip()))
    for target, count in Counter(mapping.target for mapping in mappings).items():
        if count > 1 and target not in _REPEATABLE_TARGETS:
            raise ConfigError(f"--field gives `{target}` {count} sources; only media and `input` take several")
    return tuple(mappings)


def list_source_columns(mappings: Sequence[FieldMapping]) -> list[str]:
    """Return the names that the top-level key of each source may have. A column's name may contain a dot."""
    return [name for _, source in mappings if source for name in (source, _split_source(source)[0])]


def apply_field_mappings(record: Fields, mappings: Sequence[FieldMapping], found_sources: set[str]) -> Fields:
    """Return `record` with each source moved to its target. The keys that a target replaces go in `unused_keys`.

    Args:
        record: It is not modified.
        mappings: A source that `record` lacks leaves a target for media or optional text as it is.
        found_sources: Receives the sources that `record` has.
    """
    require_depth_within_limit(dict(record), "the record")
    values: dict[str, list[object]] = {}
    locations: list[_Location] = []
    for target, source in mappings:
        matches = _find_values(record, _split_source(source), ()) if source else [((), "")]
        if matches:
            found_sources.add(source)
        if matches or (target in _ALTERNATIVES_BY_TARGET and target != "transcript"):
            values.setdefault(target, []).extend(value for _, value in matches)
            locations += [location for location, _ in matches if location]
    remainder = normalize_columns({key: _remove_values(value, locations, key) for key, value in record.items()})
    replaced_keys = {key for target in values for key in (target, *_ALTERNATIVES_BY_TARGET.get(target, ()))}
    unused_keys = [key for key, value in remainder.items() if key in replaced_keys and not is_absent(value)]
    return {
        **{key: value for key, value in remainder.items() if key not in replaced_keys},
        **normalize_columns({target: _combine_values(target, items) for target, items in values.items()}),
        "unused_keys": [*ensure_list(record.get("unused_keys")), *unused_keys],
    }


def _split_source(source: str) -> list[str]:
    return re.sub(r"\[(\d+)\]", r".\1", source).split(".")


def _find_values(value: object, path: list[str], location: _Location) -> list[tuple[_Location, object]]:
    """Return the values at `path`. A key that is applied to a list is applied to each of its items."""
    if not path:
        return [(location, value)]
    value = parse_nested_text(value)
    if isinstance(value, list):
        is_index = path[0].isdecimal()
        return [
            match
            for index, item in enumerate(value)
            if not is_index or str(index) == path[0]
            for match in _find_values(item, path[is_index:], (*location, index))
        ]
    if isinstance(value, Mapping):
        for length in range(len(path), 0, -1):  # A flattened table has dots in its column names.
            name = ".".join(path[:length])
            keys = [name] if name in value else [key for key in value if _is_same_name(str(key), name)]
            if keys:
                return _find_values(value[keys[0]], path[length:], (*location, keys[0]))
    return []


def _is_same_name(key: str, name: str) -> bool:
    return normalize_key(".".join(_split_source(key))) == normalize_key(name)


def _remove_values(value: object, locations: list[_Location], key: str | int) -> object:
    """Return `value`, which is under `key`, without the values at `locations`. It is None if nothing remains."""
    if not (inner_locations := [location[1:] for location in locations if location[0] == key]):
        return value
    if () in inner_locations:
        return None
    container = parse_nested_text(value)
    if isinstance(container, Mapping):
        fields = {name: _remove_values(item, inner_locations, name) for name, item in container.items()}
        return None if is_absent(fields) else fields
    by_index: dict[str | int, list[_Location]] = {}
    for location in inner_locations:
        by_index.setdefault(location[0], []).append(location)
    items = [_remove_values(item, by_index.get(index, []), index) for index, item in enumerate(ensure_list(container))]
    return [item for item in items if item is not None] or None


def _combine_values(target: str, values: list[object]) -> object:
    if len(values) < 2:
        return values[0] if values else None
    if target in _REPEATABLE_TARGETS and not target.startswith("video"):  # A list among videos is one video's frames.
        return [item for value in values for item in ensure_list(parse_nested_text(value))]
    return values
