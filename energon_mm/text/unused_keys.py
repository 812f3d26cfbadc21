"""Refuses a key that the record reader discarded, if the chat template would have read it.

Templates use names such as `id` and `type` for tool calls, parts and local variables. So a key counts as read
only if setting it changes the output for some probe conversation.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, cast

from energon_mm.core.errors import BadSample
from energon_mm.text.messages import TemplateMessage, Tools, add_fields
from energon_mm.text.template import PROBE_TOOL, REASONING_KEYS, ChatTemplate

_MAX_CACHED_KEYS = 1024


class _EqualToAnyString(str):
    """Takes the branch of `{% if mode == "strict" %}`."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str)


_PROBE_VALUES = ("Vxprobe", True, False, _EqualToAnyString("Vxprobe"), [{"name": "Vxprobe"}], {"name": "Vxprobe"})


class _Probe(NamedTuple):
    messages: list[TemplateMessage]
    tools: Tools | None
    generation: bool
    expected_text: str


class UnusedKeyChecker:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._is_read = lru_cache(_MAX_CACHED_KEYS)(self._probe_key)

    def refuse_read_keys(self, unused_keys: Iterable[str]) -> None:
        """Raise `BadSample` for the first of `Conversation.unused_keys` that the template reads."""
        for key in unused_keys:
            scope, name = _split_key(key)
            if name in self._template.source and self._is_read(scope, name):
                raise BadSample(
                    f"the chat template reads `{name}` of a {scope}, which is not passed to it; "
                    f"{_describe_remedy(scope, name)}, and convert again if the dataset is converted",
                    "unsupported field",
                )

    def _probe_key(self, scope: str, name: str) -> bool:
        if not name or (scope == "record" and self._template.defines_variable(name)):
            return False
        # A template that prints a whole message or part as JSON depends on every key, and reads none.
        return any(
            self._changes_output(probe, scope, {name: value})
            and not self._changes_output(probe, scope, {"Kxprobe": value})
            for probe in self._probes
            for value in _PROBE_VALUES
        )

    def _changes_output(self, probe: _Probe, scope: str, field: Mapping[str, object]) -> bool:
        messages = [_add_probe_field(message, scope, field) for message in probe.messages]
        template = self._template.with_variables(field) if scope == "record" else self._template
        return template.try_render(messages, probe.tools, probe.generation) != probe.expected_text

    @cached_property
    def _probes(self) -> list[_Probe]:
        return [
            _Probe(messages, tools, generation, text)
            for messages in self._generate_conversations()
            for tools, generation in ((None, False), (None, True), ([PROBE_TOOL], False))
            if (text := self._template.try_render(messages, tools, generation))
        ]

    def _generate_conversations(self) -> Iterator[list[TemplateMessage]]:
        template = self._template
        question, answer = template.make_exchange()
        answer_with_reasoning = template.make_answer_with_reasoning()
        yield [question]
        yield [template.make_message("system", "Sxprobe"), question, answer]
        yield [question, answer_with_reasoning, question, answer_with_reasoning]
        yield [question, template.make_tool_call()]
        yield [question, template.make_tool_call(), template.make_tool_result(), answer]
        for kind in ("text", "image", "video", "audio"):
            if template.render_with_part(kind):
                yield [template.make_question_with_part(kind), answer]


def _split_key(key: str) -> tuple[str, str]:
    scope, dot, name = key.partition(".")
    return (scope, name) if dot and scope in ("turn", "part") else ("record", key)


def _add_probe_field(message: TemplateMessage, scope: str, field: Mapping[str, object]) -> TemplateMessage:
    """Return `message` with `field` added at `scope`. Keys that the renderer sets keep their values."""
    if scope == "turn":
        return cast("TemplateMessage", {**field, **message})
    if scope == "part" and isinstance(message["content"], list) and "text" not in field:
        return add_fields(message, {"content": [{**field, **part} for part in message["content"]]})
    return message


def _describe_remedy(scope: str, name: str) -> str:
    if scope == "record":
        return "move it into the record's `chat_template_kwargs`"
    if name in REASONING_KEYS:
        return "move its text to the turn's `reasoning_content`"
    return "remove the key or move its value into the content"
