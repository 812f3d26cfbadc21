"""Captions and documents, which have no prompt: `caption` or `text`, and OBELICS' parallel `texts` and `images`.

Each becomes one assistant turn, which is how ms-swift writes them.
"""

from collections.abc import Mapping

from energon_mm.core.errors import BadSample
from energon_mm.formats.columns import (
    ALL_ANSWER_KEYS,
    ALL_MEDIA_KEYS,
    DOCUMENT_KEYS,
    PAIRS_KEY,
    PROMPT_KEYS,
    TURN_KEYS,
    has_any_value,
    parse_nested_text,
)
from energon_mm.formats.fields import Fields, is_absent
from energon_mm.formats.schemas.exchange import TARGET_KEYS, read_single_text, replace_with_turns, select_key
from energon_mm.formats.unused import format_field_flag, normalize_key

_EXCHANGE_KEYS = (*PROMPT_KEYS, "input", *ALL_ANSWER_KEYS)


def convert_document_record(record: Fields) -> Fields | None:
    """Return `record` in the `messages` schema, or None if it has no such text, or has a part of an exchange."""
    if has_any_value(record, _EXCHANGE_KEYS):
        return None
    if isinstance(texts := record.get(PAIRS_KEY), list) and texts:
        return _convert_parallel_lists(record, texts)
    if (key := select_key(record, DOCUMENT_KEYS, "caption")) is None:
        return None
    _refuse_exchange(record, key)
    text = read_single_text(record[key], key, "caption")
    # In a corpus with no media, a tag is a part of the text, as in HTML.
    content = text if any(media_key in record for media_key in ALL_MEDIA_KEYS) else [text]
    return replace_with_turns(record, [key], [{"role": "assistant", "content": content}])


def _refuse_exchange(record: Fields, key: str) -> None:
    """Raise `BadSample` if the text under `key` is probably a prompt, or a whole exchange as JSON."""
    for name, value in record.items():
        if key == "text" and normalize_key(str(name)) in TARGET_KEYS and not is_absent(value):
            raise BadSample(
                f"`text` beside `{name}` may be a prompt or a document; convert with --field question=text "
                f"--field answer={name}, or with --ignore-key {name}",
                "ambiguous fields",
            )
    if isinstance(nested := parse_nested_text(record[key]), Mapping) and has_any_value(
        nested, (*PROMPT_KEYS, *TURN_KEYS)
    ):
        names = [name for name in (*_EXCHANGE_KEYS, *TURN_KEYS, "chosen", "rejected") if name in nested]
        flags = " ".join(format_field_flag(name, f"{key}.{name}") for name in names)
        raise BadSample(f"`{key}` is a record as JSON; convert with {flags}", "ambiguous fields")


def _convert_parallel_lists(record: Fields, texts: list[object]) -> Fields | None:
    """Each position has a text or an image, and null in the other list. A filter may have removed both."""
    images = record.get("images")
    if not isinstance(images, list) or len(images) != len(texts):
        return None
    if any(text is not None and image is not None for text, image in zip(texts, images, strict=True)):
        return None
    parts = [
        {"type": "text", "text": text} if image is None else {"type": "image", "image": image}
        for text, image in zip(texts, images, strict=True)
        if (text, image) != (None, None)
    ]
    return replace_with_turns(record, [PAIRS_KEY, "images"], [{"role": "assistant", "content": parts}])
