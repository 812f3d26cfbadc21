"""Renders a conversation with a chat template, and finds the trained spans."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from energon_mm.core.conversation import Conversation, Media, MediaKind, Turn
from energon_mm.core.errors import BadSample, ConfigError
from energon_mm.core.json_types import JsonObject
from energon_mm.text.answers import AnswerLocator, make_not_rendered_error, mark_answer
from energon_mm.text.context import is_context_verbatim, require_rendered_context
from energon_mm.text.documents import DocumentRenderer
from energon_mm.text.messages import ContentPart, TemplateMessage, Tools, add_fields
from energon_mm.text.renderer import Placeholder, RenderedText
from energon_mm.text.template import ChatTemplate
from energon_mm.text.tokens import SpanTokenizer
from energon_mm.text.unused_keys import UnusedKeyChecker
from energon_mm.text.weights import add_weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatRenderer:
    """The `Renderer` for models that have a Jinja chat template.

    Args:
        tokenizer: A tokenizer with a `tokenizers` backend.
        template: A built-in name, a file or Jinja text. None selects the tokenizer's template.
        placeholders: The placeholder of each media kind that the model accepts.
        train_after_stop: Whether the whitespace after an answer's stop token is trained.
        reserved: Text that contains further added tokens that content must not produce.

    Raises:
        ConfigError: The answers cannot be located in the template's output.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str | None,
        placeholders: Mapping[MediaKind, Placeholder],
        train_after_stop: bool = False,
        reserved: str = "",
    ) -> None:
        self.template = ChatTemplate(tokenizer, template)
        self._placeholders = placeholders
        self._templated_kinds = {
            kind
            for kind, placeholder in placeholders.items()
            if placeholder.templated and placeholder.marker in self.template.render_with_part(kind)
        }
        markers = " ".join(f"{placeholder.marker} {placeholder.token}" for placeholder in placeholders.values())
        self.span_tokenizer = SpanTokenizer(
            tokenizer, f"{self.template.source} {self.template.sample} {markers} {reserved}"
        )
        self._train_after_stop = train_after_stop
        self._answer_locator = AnswerLocator(self.template, train_after_stop)
        eos = tokenizer.eos_token or self.template.stops[-1]
        self._document_renderer = DocumentRenderer(self.span_tokenizer, placeholders, eos)
        self._unused_key_checker = UnusedKeyChecker(self.template)
        exchange = (Turn("user", ("Question?",)), Turn("assistant", ("Answer.",), learn=True))
        try:
            self.render(Conversation(exchange * 2), {}, generation=False)
        except BadSample as error:
            raise ConfigError(f"the chat template cannot be labeled: {error}") from None

    def render(self, conversation: Conversation, texts: Mapping[Media, str], generation: bool) -> RenderedText:
        """Implement `Renderer.render`. Raise `BadSample` if the template would omit or rewrite any content."""
        if conversation.is_document:
            return self._document_renderer.render(conversation, texts, generation)
        self._unused_key_checker.refuse_read_keys(conversation.unused_keys)
        template, answer_locator = self.template, self._answer_locator
        if conversation.template_arguments:
            template = self._apply_arguments(conversation.template_arguments)
            answer_locator = AnswerLocator(template, self._train_after_stop)
        turns = self._get_renderable_turns(conversation)
        tools: Tools | None = self._escape_json(conversation.tools)
        has_json = bool(tools or conversation.template_arguments) or any(turn.extras for turn in turns)
        messages, answers, needs_unmarked_render = [], [], False
        for turn in turns:
            if turn.role == "assistant" and not generation:
                extras = self._escape_json(turn.extras) if turn.extras else turn.extras
                answers.append(answer := mark_answer(self._build_answer_text(turn), extras, turn.learn))
                message = self.template.make_message(turn.role, answer.text + self._get_missing_stop(turn))
                messages.append(self._add_extras(message, answer.extras))
                needs_unmarked_render = needs_unmarked_render or _is_marker_sensitive(turn)
            else:
                messages.append(self._build_message(turn))

        def render_text(messages: list[TemplateMessage], tools: Tools | None) -> str:
            text = self._expand_markers(template.render(messages, tools, generation), conversation, texts)
            return self.span_tokenizer.restore_escapes(text) if has_json else text

        def render_spans(messages: list[TemplateMessage], tools: Tools | None) -> RenderedText:
            return answer_locator.locate_spans(render_text(messages, tools), answers, turns[-1].role == "assistant")

        rendered = render_spans(messages, tools)
        if needs_unmarked_render and rendered.text != render_text([self._build_message(turn) for turn in turns], tools):
            raise BadSample(
                "the chat template rewrites an answer, so it cannot be labeled; set model.chat_template to another one",
                "refused by template",
            )
        if tools or not is_context_verbatim(messages, [turn.learn and not generation for turn in turns], rendered):
            require_rendered_context(messages, tools, rendered.text, render_spans)
        if not generation and any(turn.weight != 1 or turn.weight_changes for turn in turns):
            trained_turns = [turn for turn in turns if turn.learn]
            return add_weights(rendered, trained_turns, template.stops, self.span_tokenizer.escape)
        return rendered

    def _apply_arguments(self, arguments: JsonObject) -> ChatTemplate:
        if unknown_names := arguments.keys() - self.template.argument_names:
            raise BadSample(
                f"the chat template has no argument `{min(unknown_names)[:60]}`; remove it, "
                "or set model.chat_template to one that reads it",
                "refused by template",
            )
        return self.template.with_variables(self._escape_json(arguments))

    def _get_renderable_turns(self, conversation: Conversation) -> tuple[Turn, ...]:
        """Return the turns, with the system turn merged into the first user turn if the template has no system role.

        Templates silently omit what they do not support, so any other unsupported content is refused here.
        """
        turns, template = conversation.turns, self.template
        if conversation.tools and not template.renders_tools:
            raise make_not_rendered_error("tool definitions")
        for index, turn in enumerate(turns):
            if turn.role == "stream":
                raise BadSample("stream turns need model type videollm_online", "unsupported modality")
            if turn.role == "tool" and not template.renders_tool_results:
                raise make_not_rendered_error("tool results")
            if turn.role == "system" and index and not template.renders_later_system:
                raise make_not_rendered_error("a system turn after the first turn")
            if "tool_calls" in turn.extras and template.call_opening is None:
                raise make_not_rendered_error("tool calls")
            if turn.extras.get("reasoning_content", "").strip():
                if turn.role != "assistant":
                    raise BadSample(f"a {turn.role} turn has `reasoning_content`; remove it", "unsupported field")
                if turn.learn and template.reasoning_key is None:
                    raise make_not_rendered_error(
                        "`reasoning_content`", "move it into the content as <think>...</think>, or remove it"
                    )
        if turns[0].role != "system" or template.renders_system:
            return turns
        if len(turns) < 2 or turns[1].role != "user":
            raise make_not_rendered_error("a system turn")
        return (replace(turns[1], parts=(f"{turns[0].text}\n\n", *turns[1].parts)), *turns[2:])

    def _build_message(self, turn: Turn) -> TemplateMessage:
        content = self._build_content(turn)
        if isinstance(content, str):
            message = self.template.make_message(turn.role, content + self._get_missing_stop(turn))
        else:
            message = {"role": turn.role, "content": content}
        return self._add_extras(message, self._escape_json(turn.extras)) if turn.extras else message

    def _build_answer_text(self, turn: Turn) -> str:
        content = self._build_content(turn)
        if not isinstance(content, str):
            raise TypeError("an assistant turn cannot contain media")
        return content

    def _add_extras(self, message: TemplateMessage, extras: Mapping[str, object]) -> TemplateMessage:
        """Return `message` with `extras`, in which `reasoning_content` gets the name that the template reads."""
        if "reasoning_content" in extras and (reasoning_key := self.template.reasoning_key):
            extras = {reasoning_key if key == "reasoning_content" else key: value for key, value in extras.items()}
        return add_fields(message, extras) if extras else message

    def _build_content(self, turn: Turn) -> str | list[ContentPart]:
        """Return the escaped text with media markers in it, or typed parts if the template places any media itself."""
        if len(turn.parts) == 1 and isinstance(text := turn.parts[0], str):  # Most turns.
            return self.span_tokenizer.escape(text)
        parts: list[str | Media] = []
        for part in turn.parts:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += self.template.part_separator + part
            else:
                parts.append(part)
        content: list[ContentPart] = []
        pending_text = ""
        for index, part in enumerate(parts):
            if isinstance(part, str):
                if index and isinstance(previous := parts[index - 1], Media) and self._replaces_line_break(previous):
                    part = part.removeprefix("\r").removeprefix("\n")
                last = parts[-1]
                if index == len(parts) - 2 and isinstance(last, Media) and last.tagged and self._is_templated(last):
                    part = part.removesuffix("\n").removesuffix("\r")
                pending_text += self.span_tokenizer.escape(part)
            elif self._is_templated(part):
                if pending_text:
                    content.append({"type": "text", "text": pending_text})
                content.append({"type": part.kind})
                pending_text = ""
            else:
                pending_text += self._placeholders[part.kind].marker + self._placeholders[part.kind].suffix
        if content and pending_text:
            content.append({"type": "text", "text": pending_text})
        return content or pending_text

    def _is_templated(self, media: Media) -> bool:
        return media.kind in self._templated_kinds

    def _replaces_line_break(self, media: Media) -> bool:
        """Return whether the template or the placeholder's suffix supplies the line break beside a media tag."""
        return media.tagged and (self._is_templated(media) or bool(self._placeholders[media.kind].suffix))

    def _get_missing_stop(self, turn: Turn) -> str:
        """Return the stop token to append to `turn`, if it is an answer and the template renders none."""
        return self.template.stops[0] if turn.role == "assistant" and not self.template.renders_stop else ""

    def _escape_json(self, value: Any) -> Any:
        match value:
            case str():
                return self.span_tokenizer.escape(value)
            case dict():
                return {self._escape_json(key): self._escape_json(item) for key, item in value.items()}
            case list():
                return [self._escape_json(item) for item in value]
        return value

    def _expand_markers(self, text: str, conversation: Conversation, texts: Mapping[Media, str]) -> str:
        """Replace the marker of each media item that has an entry in `texts` with that entry."""
        if not texts:
            return text
        stack_by_marker: dict[str, list[str]] = {}
        for media in reversed(conversation.list_input_media()):
            marker = self._placeholders[media.kind].marker
            stack_by_marker.setdefault(marker, []).append(texts.get(media, marker))
        markers = "|".join(map(re.escape, sorted(stack_by_marker, key=len, reverse=True)))
        return re.sub(markers, lambda match: (stack_by_marker[match[0]] or [match[0]]).pop(), text)


def _is_marker_sensitive(turn: Turn) -> bool:
    """Return whether markers could change the output: templates branch on empty text, tool calls and tags."""
    text = turn.text
    return bool(turn.extras) or "<" in text or not text.strip()
