"""The top-level keys that the schemas read, and the forms in which tables store them."""

import ast
import json
from collections.abc import Iterable
from itertools import chain

from energon_mm.core.errors import BadSample
from energon_mm.formats.fields import Fields, is_absent, require_depth_within_limit
from energon_mm.formats.placement import MEDIA_KEYS
from energon_mm.formats.unused import normalize_key

TURN_KEYS = ("conversations", "messages", "conversation")
PAIRS_KEY = "texts"
PROMPT_KEYS = ("question", "prompt", "instruction", "query", "problem")
ANSWER_KEYS = ("answer", "completion", "output", "response", "solution")
#: Read only in a record with none of `ANSWER_KEYS`.
FALLBACK_ANSWER_KEYS = ("answers", "target", "targets")
ALL_ANSWER_KEYS = (*ANSWER_KEYS, *FALLBACK_ANSWER_KEYS)
SPEECH_TEXT_KEYS = ("text", "sentence", "transcription", "transcript")
CAPTION_KEYS = ("caption", "captions", "txt")
DOCUMENT_KEYS = (*CAPTION_KEYS, "text")
CHOSEN_KEYS = ("chosen", "chosen_response", "chosen_answer", "chosen_messages", "preferred_output")
REJECTED_KEYS = ("rejected", "rejected_response", "rejected_answer", "rejected_messages", "non_preferred_output")
#: The usual keys of a sample's settings.
_SETTING_KEYS = (
    "weight",
    "objects",
    "chat_template_kwargs",
    "reasoning_content",
    "video_start",
    "video_end",
    "audio_start",
    "audio_end",
    "sample_fps",
    "nframes",
    "min_pixels",
    "max_pixels",
)
ALL_MEDIA_KEYS = tuple(chain(*MEDIA_KEYS.values()))
#: A record with none of these has no text.
TEXT_KEYS = (*TURN_KEYS, PAIRS_KEY, *PROMPT_KEYS, *ALL_ANSWER_KEYS, *SPEECH_TEXT_KEYS, *CAPTION_KEYS, *CHOSEN_KEYS)
SPLIT_KEY = "split"
#: The keys that may be the target of `--field`.
SCHEMA_KEYS = (
    *PROMPT_KEYS,
    "input",
    *ALL_ANSWER_KEYS,
    *SPEECH_TEXT_KEYS,
    *ALL_MEDIA_KEYS,
    *TURN_KEYS,
    PAIRS_KEY,
    "history",
    "system",
    "tools",
    *CAPTION_KEYS,
    *CHOSEN_KEYS,
    *REJECTED_KEYS,
    *_SETTING_KEYS,
)

_KNOWN_KEYS = frozenset([*SCHEMA_KEYS, SPLIT_KEY, "system_prompt"])
_NESTED_KEYS = frozenset([*ALL_MEDIA_KEYS, *TURN_KEYS, PAIRS_KEY, "history", "answers", "tools"])
# Python's parser needs several hundred bytes for each item of a literal.
_MAX_LITERAL_LENGTH = 1 << 20


def has_any_value(record: Fields, keys: Iterable[str]) -> bool:
    """Return whether one of `keys` has a value. Merged datasets leave other schemas' keys empty."""
    return not all(is_absent(record.get(key)) for key in keys)


def normalize_columns(record: Fields) -> dict[str, object]:
    """Return `record` with the schemas' keys in lowercase, and with the lists and objects in their text parsed."""
    normalized: dict[str, object] = {}
    for name, value in record.items():
        key = known_key if (known_key := normalize_key(str(name))) in _KNOWN_KEYS else name
        if key in _NESTED_KEYS and isinstance(value, str):
            value = parse_nested_text(value.strip())
        if is_absent(normalized.get(key)):
            normalized[key] = value
        elif not is_absent(value):
            raise BadSample(f"two keys differ from `{key}` only in letter case or spaces; rename one")
    return normalized


def parse_nested_text(value: object) -> object:
    """Return the list or object in a string of JSON or of a Python literal, as pandas writes. Else return `value`."""
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return value
    try:
        parsed = json.loads(value)
    except ValueError, RecursionError:
        try:
            parsed = ast.literal_eval(value) if len(value) <= _MAX_LITERAL_LENGTH else None
        except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
            return value
        if repr(parsed) != value:  # NumPy's `['a' 'b']` evaluates to `['ab']`.
            return value
    require_depth_within_limit(parsed, "a list or object in a string")
    return parsed
