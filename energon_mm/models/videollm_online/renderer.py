r"""Renders the LIVE format of VideoLLM-online. With two tokens per frame:

    <bos>SYSTEM\n\n[<v><v>,<v><v>]\nUser: QUESTION\nAssistant: ANSWER<eos>\n[<v><v>]\nAssistant: ANSWER<eos>

The target of a trained frame is the next token: the separator to continue the stream, or "]\n" to start a turn.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from energon_mm.core.conversation import Conversation, Media, Turn
from energon_mm.core.errors import BadSample
from energon_mm.text.documents import DocumentRenderer
from energon_mm.text.renderer import RenderedText
from energon_mm.text.tokens import Span, SpanTokenizer
from energon_mm.text.weights import add_weights

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FRAME_TOKEN = "<v>"


class StreamRenderer:
    """The `Renderer` for streams. Its fragments, concatenated during live inference, equal the training text."""

    open_stream = "\n["
    answer_in_stream = "]\nAssistant:"
    answer = "\nAssistant:"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, frame_separator: str) -> None:
        self.span_tokenizer = SpanTokenizer(tokenizer, FRAME_TOKEN)
        self.frame_separator = frame_separator
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token

    def start(self, system_prompt: str | None = None) -> str:
        """Return the fragment that begins a conversation."""
        return self._bos if system_prompt is None else f"{self._bos}{self.span_tokenizer.escape(system_prompt)}\n"

    def query(self, text: str) -> str:
        """Return the fragment for a user turn."""
        return f"\nUser: {self.span_tokenizer.escape(text)}"

    def query_in_stream(self, text: str) -> str:
        """Return the fragment that closes the open stream and adds a user turn."""
        return "]" + self.query(text)

    def render(self, conversation: Conversation, texts: Mapping[Media, str], generation: bool) -> RenderedText:
        """Implement `Renderer.render`."""
        if conversation.template_arguments:
            raise BadSample(
                f"videollm_online has no chat template to take `{min(conversation.template_arguments)}`; remove it",
                "refused by template",
            )
        if conversation.is_document and not conversation.list_input_media():
            return DocumentRenderer(self.span_tokenizer, {}, self._eos).render(conversation, texts, generation)
        fragments, offset = [self._bos], len(self._bos)
        spans: list[Span] = []
        # The turn that gives each span its loss weight.
        span_turns: list[Turn] = []
        for turn_index, turn in enumerate(conversation.turns):
            if turn.role == "tool" or conversation.tools or "tool_calls" in turn.extras:
                raise BadSample(
                    "videollm_online does not support tools; remove the tool definitions, calls and results",
                    "refused by template",
                )
            if turn.extras.get("reasoning_content", "").strip():
                raise BadSample(
                    "videollm_online does not render `reasoning_content`; move it into the content or remove it",
                    "unsupported field",
                )
            if any(isinstance(part, Media) for part in turn.parts):
                raise BadSample(
                    "videollm_online accepts media only in stream turns; remove the media from the other turns",
                    "unsupported modality",
                )
            if turn.role == "stream":
                frames = self.frame_separator.join([FRAME_TOKEN] * turn.num_frames)
                fragment = f"{self.open_stream}{frames}]" if frames else ""
                first_frame_end = offset + len(self.open_stream) + len(FRAME_TOKEN)
                frame_stride = len(self.frame_separator) + len(FRAME_TOKEN)
                spans += [
                    (end, end + 1)
                    for end in range(
                        first_frame_end, first_frame_end + frame_stride * turn.learned_frames, frame_stride
                    )
                ]
            elif turn.role == "assistant":
                fragment = f"{self.answer} {self.span_tokenizer.escape(turn.text)}{self._eos}"
                if turn.learn:
                    spans.append((offset + 1, offset + len(fragment)))
            elif turn.role == "user":
                fragment = self.query(turn.text)
            else:
                fragment = ("\n" if turn_index else "") + self.start(turn.text).removeprefix(self._bos)
            span_turns += [turn] * (len(spans) - len(span_turns))
            fragments.append(fragment)
            offset += len(fragment)
        text = "".join(fragments)
        if generation:
            return RenderedText(text + self.answer, ())
        if all(turn.weight == 1 and not turn.weight_changes for turn in conversation.turns):
            return RenderedText(text, spans)
        return add_weights(RenderedText(text, spans), span_turns, [self._eos], self.span_tokenizer.escape)
