"""Reads one turn of a record: its role, content, tool calls and loss flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from energon_mm.core.conversation import Role
from energon_mm.core.errors import BadSample
from energon_mm.core.json_types import JsonValue
from energon_mm.formats.fields import (
    WEIGHT_KEYS,
    Fields,
    get_first_non_null,
    get_one_of,
    is_absent,
    make_conflict_error,
    read_count,
    read_flag,
    read_text,
    read_weight,
    select_weight,
)
from energon_mm.formats.parts import MediaSlot, read_parts
from energon_mm.formats.tool_calls import THINK_END_TAG, read_tool_calls, split_reasoning
from energon_mm.formats.unused import UnusedField, collect_unused_fields

_CALL_ROLES = ("function_call", "tool_call")
_ROLE_BY_NAME: dict[str, Role] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", *_CALL_ROLES], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "tool_response", "function_response", "ipython"], "tool"),
    "stream": "stream",
}
# ms-swift's flags. It splits one answer into several messages, so that each can have its own flag.
_FRAGMENT_KEYS = ("loss", "loss_scale")
_LEARN_KEYS = ("learn", *WEIGHT_KEYS, "loss_mask", "step_loss_mask", "train", "training", "trainable")
#: For each flag, the value that trains the turn.
LOSS_FLAGS = {**dict.fromkeys([*_LEARN_KEYS, *_FRAGMENT_KEYS], True), "masked": False}
_TEMPLATE_KEYS = ("name", "tool_call_id", "reasoning_content")
# The synonyms of `reasoning_content` in vLLM, OpenRouter, Ollama and gpt-oss data.
_REASONING_KEYS = ("reasoning", "thinking", "thought", "thoughts")
_TOOL_CALL_KEYS = ("tool_calls", "function_call")
_USED_KEYS = frozenset(["role", "from", "content", "value", *LOSS_FLAGS, *_TEMPLATE_KEYS, *_TOOL_CALL_KEYS])
_USED_STREAM_KEYS = frozenset(["role", "from", "num_frames", "learn"])


@dataclass(slots=True)
class Message:
    """A mutable `Turn` whose media are not resolved yet."""

    role: Role
    parts: list[str | MediaSlot]
    learn: bool = False
    extras: dict[str, Any] = field(default_factory=dict)
    num_frames: int = 0
    learned_frames: int = 0
    weight: float = 1.0
    weight_changes: tuple[tuple[int, float], ...] = ()
    #: The keys of `LOSS_FLAGS` that the message sets.
    loss_keys: tuple[str, ...] = ()
    #: The record's role is one of `_CALL_ROLES`.
    is_call: bool = False
    #: The content is one string, in which media tags are interpreted.
    is_string: bool = False

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


def read_message(fields: object, unused: list[UnusedField], is_only_turn: bool = False) -> Message:
    """Return the message in `fields`, and append its unused fields and those of its text parts to `unused`.

    An assistant turn that `is_only_turn` is a document, which may have media.
    """
    if not isinstance(fields, (dict, Mapping)):  # The check for a dict is several times faster.
        raise BadSample(f"a turn must be an object with a role and content, not {repr(fields)[:60]}")
    raw_role = _get_role_name(fields)
    if (role := _ROLE_BY_NAME.get(raw_role)) is None:
        raise BadSample(f"unknown role {raw_role[:40]!r}; use system, user, assistant, tool or stream")
    if role == "stream":
        return _read_stream_message(fields, unused)
    message = Message(role, [], role == "assistant", is_call=raw_role in _CALL_ROLES)
    content = get_first_non_null(fields, "content", "value")
    other_fields: list[UnusedField] = []
    if len(fields) > 2 or content is None or message.is_call:  # Most turns have only a role and content.
        content = _read_optional_fields(fields, message)
        other_fields = collect_unused_fields(fields, _USED_KEYS, "turn")
    allows_media = role != "assistant" or (is_only_turn and not message.extras)
    message.parts, message.is_string = read_parts(content, allows_media, unused), isinstance(content, (str, bytes))
    for other_field in other_fields:
        if not (role == "assistant" and other_field.key in _REASONING_KEYS and add_reasoning(message, other_field)):
            unused.append(other_field)
    return message


def add_reasoning(message: Message, source: UnusedField) -> bool:
    """Make `source` the reasoning of `message`, and return true, unless it is not text or the content repeats it."""
    if not isinstance(source.value, str) or source.value.strip() in message.text:
        return False
    reasoning = read_text(source.value, f"`{source.key}`")
    if message.extras.setdefault("reasoning_content", reasoning) != reasoning:
        raise make_conflict_error("reasoning_content", source.key)
    return True


def get_role(fields: Fields) -> Role | None:
    return _ROLE_BY_NAME.get(_get_role_name(fields))


def _get_role_name(fields: Fields) -> str:
    return str(get_first_non_null(fields, "role", "from")).strip().lower()


def merge_answers(messages: list[Message]) -> list[Message]:
    """Merge the messages that form one answer. Otherwise, the template would end each with a stop token."""
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "assistant" and groups and _continues_answer(groups[-1], message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [group[0] if len(group) == 1 else _merge_messages(group) for group in groups]


def _continues_answer(answer: list[Message], message: Message) -> bool:
    if (previous := answer[-1]).role != "assistant":
        return False
    if "tool_calls" in previous.extras:
        return message.is_call and not message.text
    text = previous.text.rstrip()
    is_reasoning = text.endswith(THINK_END_TAG) or (not text and "reasoning_content" in previous.extras)
    is_fragment = any(
        key in _FRAGMENT_KEYS for fragment in (answer[0], previous, message) for key in fragment.loss_keys
    )
    return message.is_call or is_reasoning or is_fragment


def _merge_messages(answer: list[Message]) -> Message:
    weight = first_weight = answer[0].weight * answer[0].learn
    weight_changes, offset = [], 0
    for previous, message in pairwise(answer):
        offset += len(previous.text)
        # As in ms-swift, the flag of the first of several calls applies to all.
        if message.weight * message.learn != weight and (message.loss_keys or not previous.is_call):
            weight_changes.append((offset, weight := message.weight * message.learn))
    extras = {key: value for message in answer for key, value in message.extras.items()}
    if "tool_calls" in extras:
        extras["tool_calls"] = [call for message in answer for call in message.extras.get("tool_calls", ())]
    if "reasoning_content" in extras:
        extras["reasoning_content"] = "".join(message.extras.get("reasoning_content", "") for message in answer)
    if weight_changes and "tool_calls" in extras:
        key = next(key for message in answer for key in message.loss_keys)
        raise BadSample(
            f"`{key}` differs between the messages of an answer with tool calls, which is not supported; "
            "set the same value on all of them",
            "unsupported field",
        )
    has_later_text = any(message.text for message in answer[1:])
    parts = ["".join(message.text for message in answer)] if has_later_text else answer[0].parts
    if not (first_weight or weight_changes):
        return Message("assistant", list(parts), False, extras)
    return Message("assistant", list(parts), True, extras, weight=first_weight, weight_changes=tuple(weight_changes))


def _read_optional_fields(fields: Fields, message: Message) -> object:
    """Set the flags and extras of `message`, and return its content."""
    if _ROLE_BY_NAME.get(str(fields.get("from")).strip().lower(), message.role) != message.role:
        raise make_conflict_error("role", "from")
    content, calls = get_one_of(fields, "content", "value"), get_one_of(fields, *_TOOL_CALL_KEYS)
    if message.is_call:
        content, content_calls = split_reasoning(content)
        if is_absent(calls):
            calls = content_calls
        elif not is_absent(content_calls) and _read_called_functions(content_calls) != _read_called_functions(calls):
            raise BadSample("a tool call's content and its `tool_calls` differ; keep one", "unsupported field")
    message.extras = {key: read_text(fields[key], key) for key in _TEMPLATE_KEYS if not is_absent(fields.get(key))}
    if tool_calls := read_tool_calls(calls):
        message.extras["tool_calls"] = tool_calls
        content = "" if content is None else content
    elif message.is_call:
        raise BadSample("a `function_call` or `tool_call` turn has no call; add one, or use the role assistant")
    message.loss_keys = tuple(key for key in LOSS_FLAGS if not is_absent(fields.get(key)))
    weight_by_key = {
        key: read_weight(fields[key], key) if key in WEIGHT_KEYS else read_flag(fields[key], key) == LOSS_FLAGS[key]
        for key in message.loss_keys
    }
    if message.role == "assistant":
        message.learn = all(weight_by_key.values())
        message.weight = select_weight(weight_by_key) if message.learn else 1.0
    elif tool_calls:
        raise BadSample(f"a {message.role} turn has `tool_calls`; move them to an assistant turn", "unsupported field")
    elif keys := [key for key, weight in weight_by_key.items() if weight]:
        raise BadSample(
            f"`{keys[0]}` enables the loss on a {message.role} turn, but only assistant turns are trained; remove it",
            "unsupported field",
        )
    return content


def _read_called_functions(value: object) -> list[JsonValue]:
    return [call["function"] for call in read_tool_calls(value)]


def _read_stream_message(fields: Fields, unused: list[UnusedField]) -> Message:
    frame_count, learn = read_count(fields.get("num_frames"), "num_frames"), fields.get("learn") or False
    if isinstance(learn, bool) or (isinstance(learn, str) and not learn.isdecimal()):
        learn = frame_count * read_flag(learn, "learn")
    if keys := [key for key in LOSS_FLAGS if key != "learn" and not is_absent(fields.get(key))]:
        raise BadSample(f"a stream turn has `{keys[0]}`; use `learn`", "unsupported field")
    unused += collect_unused_fields(fields, _USED_STREAM_KEYS, "turn")
    return Message("stream", [], num_frames=frame_count, learned_frames=min(frame_count, read_count(learn, "learn")))
