"""A Jinja chat template and its capabilities, which are detected by rendering probe conversations."""

import copy
import json
import logging
import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Self

from jinja2 import TemplateError
from jinja2.nodes import Name

from energon_mm.core.errors import BadSample, ConfigError
from energon_mm.core.json_types import JsonObject
from energon_mm.core.transformers_internals import compile_chat_template
from energon_mm.text.messages import ContentPart, TemplateMessage, Tools, add_fields

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LEGACY_DIRECTORY = Path(__file__).with_name("legacy")
# Templates that print today's date would otherwise make the data depend on the day of the run.
_FIXED_DATE = date(2024, 7, 26)
_QUESTION, _ANSWER, _OTHER = "Qxprobe", "Axprobe", "Oxprobe"
_ARGUMENT, _RESULT, _REASONING = "Gxprobe", "Rxprobe", "Txprobe"
_PROBE_CALL = {"id": "probe1234", "type": "function", "function": {"name": _OTHER, "arguments": {"key": _ARGUMENT}}}
PROBE_TOOL: JsonObject = {"type": "function", "function": {"name": _OTHER, "description": "", "parameters": {}}}
#: The message fields that templates read reasoning from.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts")
# The errors that a template's expressions raise for unexpected values. Other errors are not caused by the sample.
_TEMPLATE_INPUT_ERRORS = (
    TemplateError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
_RENDER_ARGUMENTS = {"messages", "tools", "add_generation_prompt"}
_UNCLOSED_MARKUP = re.compile(r"(<think>\s*|<[^<>]*|\[[^\[\]]*)\Z")

logger = logging.getLogger(__name__)


def load_template_source(template: str) -> str:
    """Return the Jinja text for `template`: a built-in name, a file path, or the text itself."""
    if "{{" in template or "{%" in template:
        return template
    legacy_files = {file.stem: file for file in _LEGACY_DIRECTORY.glob("*.jinja")}
    file = legacy_files.get(template, Path(template))
    if not file.is_file():
        raise ConfigError(f"chat_template {template!r} is neither a file nor one of {', '.join(sorted(legacy_files))}")
    try:
        text = file.read_text(encoding="utf-8-sig")
        # chat_template.json and tokenizer_config.json store the template under a key.
        source = json.loads(text)["chat_template"] if file.suffix.lower() == ".json" else text
    except ValueError, LookupError, TypeError:
        source = None
    if not isinstance(source, str):
        raise ConfigError(f"chat_template {file} must be Jinja in UTF-8, or JSON with the text under chat_template")
    return source


def infer_stop_tokens(tokenizer: PreTrainedTokenizerBase, template: str | None = None) -> list[str]:
    """Return the tokens that end an assistant turn: those that the template renders, or else EOS.

    Args:
        tokenizer: The model's tokenizer.
        template: A built-in name, a file or Jinja text. None selects the tokenizer's template.
    """
    return ChatTemplate(tokenizer, template).stops


class ChatTemplate:
    """A compiled chat template. `template` is a built-in name, a file, Jinja text, or None for the tokenizer's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str | None) -> None:
        template = template or tokenizer.chat_template
        if isinstance(template, dict):
            template = template.get("default")
        if not template:
            raise ConfigError("the checkpoint has no chat template; set model.chat_template")
        self.source = load_template_source(template)
        try:
            self._jinja = compile_chat_template(self.source)
        except TemplateError as error:
            raise ConfigError(f"the chat template is not valid Jinja: {error}") from None
        self._variables = {**tokenizer.special_tokens_map, "strftime_now": _FIXED_DATE.strftime, "documents": None}
        self._variables.setdefault("bos_token", "")
        # Find the roles whose content must be a list of parts. Given the other form, a template may silently
        # render nothing or a Python repr.
        self._list_content_roles: set[str] = set()
        for roles in (set(), {"user"}, {"assistant"}, {"user", "assistant"}):
            self._list_content_roles = roles
            if self._renders_all(self.make_exchange(), _QUESTION, _ANSWER):
                break
        else:
            raise ConfigError(
                "the chat template does not render a user and an assistant turn; "
                "set model.chat_template to one that does"
            )
        if not self._renders_all([self.make_message("system", _OTHER), *self.make_exchange()], _OTHER):
            self._list_content_roles.add("system")
        self.renders_system = self._renders_all([self.make_message("system", _OTHER), *self.make_exchange()], _OTHER)
        self.trims_answers = f"\t{_ANSWER}" not in self.try_render(
            [self.make_exchange()[0], self.make_message("assistant", f"\t{_ANSWER}")]
        )
        #: The output for two probe exchanges.
        self.sample = self.try_render(self.make_exchange() * 2)
        rendered_stops = _find_stop_tokens(self.sample, tokenizer)
        self.renders_stop = bool(rendered_stops)
        self.stops: list[str] = rendered_stops or [tokenizer.eos_token]
        if not self.stops[0]:
            raise ConfigError("the chat template renders no stop token and the tokenizer has no EOS token")

    def make_message(self, role: str, text: str) -> TemplateMessage:
        return {
            "role": role,
            "content": [{"type": "text", "text": text}] if role in self._list_content_roles else text,
        }

    def render(self, messages: list[TemplateMessage], tools: Tools | None = None, generation: bool = False) -> str:
        """Return the template's output. Raise `BadSample` if the template raises an error for this input."""
        try:
            return self._jinja.render(self._variables, messages=messages, tools=tools, add_generation_prompt=generation)
        except _TEMPLATE_INPUT_ERRORS as error:  # The template worked at start-up, so the conversation is the cause.
            raise BadSample(f"the chat template refuses the conversation: {error}", "refused by template") from None

    def try_render(self, messages: list[TemplateMessage], tools: Tools | None = None, generation: bool = False) -> str:
        """Return the template's output, or an empty string if the template refuses the conversation."""
        try:
            return self.render(messages, tools, generation)
        except BadSample:
            return ""

    def with_variables(self, variables: Mapping[str, object]) -> Self:
        """Return a copy that also passes `variables` to the template."""
        template = copy.copy(self)
        template._variables = {**self._variables, **variables}
        vars(template).pop("header", None)
        return template

    @cached_property
    def header(self) -> str:
        """The text that the generation prompt appends. It is empty for some templates."""
        without_prompt = self.try_render(self.make_exchange()[:1])
        with_prompt = self.try_render(self.make_exchange()[:1], generation=True)
        return with_prompt[len(commonprefix([without_prompt, with_prompt])) :]

    @cached_property
    def argument_names(self) -> set[str]:
        """The variables that the template reads, and that neither the renderer nor the tokenizer sets."""
        names = {node.name for node in self._jinja.environment.parse(self.source).find_all(Name) if node.ctx == "load"}
        return {name for name in names - _RENDER_ARGUMENTS if not self.defines_variable(name)}

    def defines_variable(self, name: str) -> bool:
        """Return whether `name` is a Jinja global or a variable from the tokenizer."""
        return name in self._jinja.globals or self._variables.get(name) is not None

    def render_with_part(self, kind: str) -> str:
        """Return the output for a user turn with a typed part of `kind`, or "" if the template does not accept one."""
        text = self.try_render([self.make_question_with_part(kind)])
        return text if _is_rendered(text, _QUESTION) else ""

    @cached_property
    def part_separator(self) -> str:
        """The whitespace that the template renders between two text parts."""
        parts: list[ContentPart] = [{"type": "text", "text": text} for text in (_QUESTION, _OTHER)]
        match = re.search(f"{_QUESTION}(\\s*){_OTHER}", self.try_render([{"role": "user", "content": parts}]))
        return match[1] if match else ""

    @cached_property
    def call_opening(self) -> str | None:
        """The markup between the start of an assistant turn and a tool's name. None if calls are not rendered."""
        text = self.try_render([self.make_exchange()[0], self.make_tool_call()])
        return self._find_opening(text, _OTHER) if _OTHER in text and _ARGUMENT in text else None

    @cached_property
    def reasoning_key(self) -> str | None:
        """The message field that the template renders reasoning from, in an answer or beside a tool call."""
        question, answer = self.make_exchange()
        for key in REASONING_KEYS:
            if any(
                _REASONING in self.try_render([question, add_fields(turn, {key: _REASONING})])
                for turn in (answer, self.make_tool_call())
            ):
                return key
        return None

    @cached_property
    def reasoning_opening(self) -> str:
        """The markup before an answer's reasoning, such as `[THINK]`."""
        text = self.try_render([self.make_exchange()[0], self.make_answer_with_reasoning()])
        return self._find_opening(text, _REASONING) if _REASONING in text else ""

    def _find_opening(self, text: str, sentinel: str) -> str:
        """Return the complete tags that precede `sentinel` in `text` and do not precede a plain answer."""
        common_prefix = commonprefix([text[: text.index(sentinel)], self.try_render(self.make_exchange())])
        return text[len(_UNCLOSED_MARKUP.sub("", common_prefix)) : text.index(sentinel)]

    @cached_property
    def renders_tools(self) -> bool:
        return _OTHER in self.try_render(self.make_exchange(), [PROBE_TOOL])

    @cached_property
    def renders_tool_results(self) -> bool:
        question, answer = self.make_exchange()
        call = answer if self.call_opening is None else self.make_tool_call()
        return _RESULT in self.try_render([question, call, self.make_tool_result(), answer])

    @cached_property
    def renders_later_system(self) -> bool:
        return self._renders_all(
            [*self.make_exchange(), self.make_message("system", _OTHER), *self.make_exchange()], _OTHER
        )

    def make_exchange(self) -> list[TemplateMessage]:
        return [self.make_message("user", _QUESTION), self.make_message("assistant", _ANSWER)]

    def make_tool_call(self) -> TemplateMessage:
        return add_fields(self.make_message("assistant", ""), {"tool_calls": [_PROBE_CALL]})

    def make_tool_result(self) -> TemplateMessage:
        return add_fields(self.make_message("tool", _RESULT), {"tool_call_id": _PROBE_CALL["id"]})

    def make_answer_with_reasoning(self) -> TemplateMessage:
        if self.reasoning_key is None:
            return self.make_message("assistant", f"<think>{_REASONING}</think>{_ANSWER}")
        return add_fields(self.make_message("assistant", _ANSWER), {self.reasoning_key: _REASONING})

    @staticmethod
    def make_question_with_part(kind: str) -> TemplateMessage:
        question: ContentPart = {"type": "text", "text": _QUESTION}
        return {"role": "user", "content": [question] if kind == "text" else [{"type": kind}, question]}

    def _renders_all(self, messages: list[TemplateMessage], *sentinels: str) -> bool:
        text = self.try_render(messages)
        return all(_is_rendered(text, sentinel) for sentinel in sentinels)


def _is_rendered(text: str, sentinel: str) -> bool:
    """Return whether `sentinel` is in `text`, and not as part of a Python repr."""
    return sentinel in text and f"'{sentinel}'" not in text


def _find_stop_tokens(two_exchanges: str, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the distinct stop tokens of both answers. Some templates use a different one for the last answer."""
    after_last_answer = two_exchanges.rpartition(_ANSWER)[2].strip()
    if not after_last_answer:
        return []
    added_tokens = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
    after_first_answer = two_exchanges.partition(_ANSWER)[2].lstrip()
    last_stop = next((token for token in added_tokens if after_last_answer.startswith(token)), None)
    if last_stop is None:
        logger.warning(
            "The chat template ends answers with %r, which is not one token of this tokenizer. "
            "It is trained as text; check that the template belongs to this checkpoint.",
            last_stop := after_last_answer,
        )
    earlier_stop = next(
        (token for token in [last_stop, *added_tokens] if after_first_answer.startswith(token)), last_stop
    )
    return list(dict.fromkeys([earlier_stop, last_stop]))
