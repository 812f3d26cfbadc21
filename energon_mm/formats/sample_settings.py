"""Reads the fields of a record that apply to the whole sample: its weight, boxes, template arguments and options."""

from collections.abc import Mapping
from dataclasses import replace

from energon_mm.core.conversation import Conversation
from energon_mm.core.errors import BadSample
from energon_mm.core.json_types import JsonObject
from energon_mm.formats.columns import parse_nested_text
from energon_mm.formats.fields import (
    WEIGHT_KEYS,
    is_absent,
    make_conflict_error,
    parse_number,
    read_json,
    read_weight,
    select_weight,
)
from energon_mm.formats.grounding import add_objects, has_grounding_tags
from energon_mm.formats.media_options import apply_options, is_option_key
from energon_mm.formats.sample_context import SampleContext
from energon_mm.formats.time_ranges import read_time_ranges
from energon_mm.formats.unused import UnusedField, normalize_key

ARGUMENTS_KEY = "chat_template_kwargs"
_ARGUMENTS_KEYS = (ARGUMENTS_KEY, "template_kwargs")
# The template arguments that datasets also give as keys of the record.
_ARGUMENT_KEYS = ("enable_thinking", "reasoning_effort")


def apply_sample_settings(sample: SampleContext, unused: list[UnusedField]) -> Conversation:
    """Return the conversation with the settings among the fields of `unused`, and remove those from `unused`."""
    conversation = sample.conversation
    weights: dict[str, float] = {}
    arguments: JsonObject = {}
    remaining_fields: list[UnusedField] = []
    for field in unused:
        key = normalize_key(field.key) if field.level == "record" else None
        if key in WEIGHT_KEYS:
            weights[field.key] = read_weight(field.value, field.key)
        elif key in _ARGUMENTS_KEYS or key in _ARGUMENT_KEYS or (key == "documents" and _is_object_list(field.value)):
            for name, value in read_template_arguments(
                field.value if key in _ARGUMENTS_KEYS else {key: field.value}
            ).items():
                if is_option_key(name):  # ms-swift sets the resolution and the frame rate here.
                    remaining_fields.append(UnusedField("record", "sample_fps" if name == "fps" else name, value))
                elif arguments.setdefault(name, value) != value:
                    raise make_conflict_error(ARGUMENTS_KEY, name)
        elif key == "objects" and has_grounding_tags(conversation):
            conversation = add_objects(conversation, field.value)
        else:
            remaining_fields.append(field)
    unused[:] = remaining_fields
    if weights or arguments:
        conversation = replace(conversation, weight=select_weight(weights), template_arguments=arguments or None)
    media = list(conversation.iter_all_media())
    if conversation.stream:  # It takes no options, so their fields stay in `unused` and are refused.
        read_time_ranges(unused, media, sample)
    elif media and (changed := apply_options(unused, media, sample)):
        return conversation.map_turn_media(lambda item: changed.get(item, item))
    return conversation


def read_template_arguments(value: object) -> JsonObject:
    """Return the arguments in an object, or in its JSON text. A table's text for a boolean becomes that boolean."""
    if not isinstance(parsed := parse_nested_text(value), Mapping):
        raise BadSample(f"`{ARGUMENTS_KEY}` must be an object, not {repr(value)[:60]}", "unsupported field")
    arguments = {str(name): item for name, item in parsed.items() if not is_absent(item)}
    if (is_enabled := parse_number(arguments.get("enable_thinking"))) in (0, 1):
        arguments["enable_thinking"] = bool(is_enabled)
    read_json(arguments, f"`{ARGUMENTS_KEY}`")
    return arguments


def _is_object_list(value: object) -> bool:
    return isinstance(value, list) and isinstance(value[0], dict)
