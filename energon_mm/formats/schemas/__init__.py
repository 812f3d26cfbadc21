"""Record schemas, one module for each.

`messages` reads the schema that LLaVA, ShareGPT, OpenAI and Hugging Face share: a list of turns. Every other schema is
converted to that one first. To add a schema, write a module like `speech`, and list its function in a tuple below.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from energon_mm.formats.columns import CAPTION_KEYS, TURN_KEYS, has_any_value, normalize_columns
from energon_mm.formats.fields import Fields
from energon_mm.formats.schemas.document import convert_document_record
from energon_mm.formats.schemas.exchange import remove_ignored_text
from energon_mm.formats.schemas.olmocr import convert_olmocr_record
from energon_mm.formats.schemas.question_answer import convert_question_answer_record
from energon_mm.formats.schemas.speech import convert_speech_record
from energon_mm.formats.schemas.trl import convert_trl_record
from energon_mm.formats.schemas.turn_pairs import convert_turn_pairs_record
from energon_mm.formats.schemas.unrecognized import make_unrecognized_error

#: Returns None for a record of another schema. It keeps the keys that it does not read, so that they are reported.
type _Converter = Callable[[Fields], Fields | None]

_CONVERSATION_CONVERTERS: tuple[_Converter, ...] = (convert_turn_pairs_record, convert_olmocr_record)
_EXCHANGE_CONVERTERS: tuple[_Converter, ...] = (
    convert_trl_record,
    convert_question_answer_record,
    convert_speech_record,
    convert_document_record,
)


class NormalizedRecord(NamedTuple):
    fields: Fields
    #: The turns were built from separate keys for the prompt and the answer.
    is_exchange: bool = False
    #: The text was under a key that implies media.
    is_caption: bool = False


def normalize_record(record: Fields, ignored_keys: Collection[str] = ()) -> NormalizedRecord:
    """Return `record` in the `messages` schema. Raise `BadSample` if it has no schema, or its schema is ambiguous."""
    if not has_any_value(record, TURN_KEYS):
        record = normalize_columns(record)
    for convert_record in _CONVERSATION_CONVERTERS:
        if (converted := convert_record(record)) is not None:
            return NormalizedRecord(converted)
    if has_any_value(record, TURN_KEYS):
        return NormalizedRecord(record)
    record = remove_ignored_text(record, ignored_keys)
    for convert_record in _EXCHANGE_CONVERTERS:
        if (converted := convert_record(record)) is not None:
            is_caption = convert_record is convert_document_record and has_any_value(record, CAPTION_KEYS)
            return NormalizedRecord(converted, is_exchange=True, is_caption=is_caption)
    raise make_unrecognized_error(record)
