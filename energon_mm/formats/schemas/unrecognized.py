"""Explains why a record matches no schema, and suggests the `--field` flags that would read it."""

import re
from collections.abc import Iterator, Mapping

from energon_mm.core.errors import BadSample
from energon_mm.formats.columns import (
    ALL_ANSWER_KEYS,
    ALL_MEDIA_KEYS,
    DOCUMENT_KEYS,
    PROMPT_KEYS,
    SPEECH_TEXT_KEYS,
    SPLIT_KEY,
    has_any_value,
)
from energon_mm.formats.fields import Fields, is_absent
from energon_mm.formats.media_values import iter_media_values
from energon_mm.formats.placement import MEDIA_KEYS
from energon_mm.formats.schemas.exchange import get_answer_keys
from energon_mm.formats.unused import format_field_flag, normalize_key

_PROMPT_KEYS = (*PROMPT_KEYS, "input")
_EXCHANGE_KEYS = (*_PROMPT_KEYS, *ALL_ANSWER_KEYS)
_METADATA_KEY = re.compile(rf"(.*[._])?(id|uuid|index|source|url|{SPLIT_KEY}|system|unused_keys)|__\w+__|column_\d+")


def make_unrecognized_error(record: Fields) -> BadSample:
    """Return the error for a record that no converter accepts."""
    if key := _find_empty_key(record):
        return BadSample(f"`{key}` is empty; fill it in, or remove the row", "empty field")
    flags = " ".join(format_field_flag(target, source) for target, source in _guess_sources(record))
    return BadSample(
        "no turns; a record needs a list under `conversations` or `messages`, a `question` and an `answer`, a "
        f"`caption` or a `text` (found: {', '.join(map(str, record))[:200]}); name the columns, as in convert {flags}",
        "unknown schema",
    )


def _find_empty_key(record: Fields) -> str | None:
    """Return a key that would complete a schema if it had a value."""
    for key_groups in (
        (_PROMPT_KEYS, get_answer_keys(record)),
        (MEDIA_KEYS["audio"], SPEECH_TEXT_KEYS),
        (DOCUMENT_KEYS,),
    ):
        if all(any(key in record for key in keys) for keys in key_groups):
            empty_keys = [key for keys in key_groups if not has_any_value(record, keys) for key in keys]
            return next((key for key in empty_keys if key in record), None)
    return None


def _guess_sources(record: Fields) -> list[tuple[str, str]]:
    """Return a source for each target that `record` lacks: media by their values, and text in column order."""
    sources: dict[str, str] = {}
    texts: dict[str, str] = {}
    for path, value in _iter_leaves(record, ""):
        if kind := next((media.kind for media in iter_media_values(value) if media.kind), None):
            if not has_any_value(record, MEDIA_KEYS[kind]):
                sources.setdefault(kind, path)
        elif isinstance(value, list) and isinstance(value[0], Mapping) and not {"role", "from"}.isdisjoint(value[0]):
            if path not in _PROMPT_KEYS:
                sources.setdefault("messages", path)
        elif not (isinstance(value, list) or path in _EXCHANGE_KEYS or _METADATA_KEY.fullmatch(normalize_key(path))):
            texts[path] = value if isinstance(value, str) else ""
    if "messages" in sources:
        return list(sources.items())
    groups = {"question": _PROMPT_KEYS, "answer": ALL_ANSWER_KEYS}
    targets = [target for target, keys in groups.items() if not has_any_value(record, keys)]
    if len(targets) == 2 and ("audio" in sources or has_any_value(record, MEDIA_KEYS["audio"])):
        targets = [] if "audio" in sources and has_any_value(record, SPEECH_TEXT_KEYS) else ["text"]
    longest_paths = sorted(texts, key=lambda path: -len(texts[path]))[: len(targets)]
    paths = [path for path in texts if path in longest_paths]
    # If no column could be the prompt, the media alone are.
    has_media = bool(sources) or has_any_value(record, ALL_MEDIA_KEYS)
    placeholders = ["" if target == "question" and has_media else "COLUMN" for target in targets]
    return [*sources.items(), *zip(targets, [*placeholders[: len(targets) - len(paths)], *paths], strict=True)]


def _iter_leaves(fields: Fields, prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in fields.items():
        if is_absent(value) or (not prefix and key in ALL_MEDIA_KEYS):
            continue
        if isinstance(value, Mapping) and {"bytes", "array"}.isdisjoint(value):
            yield from _iter_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
