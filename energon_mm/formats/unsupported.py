"""Fields that change what other trainers train, and that this package does not implement.

Each is refused by name, unless its value changes nothing. Any other unused field is metadata. The keys come from the
dataset formats of ms-swift, LLaMA-Factory, TRL, axolotl, torchtune, NeMo, Ollama, OpenAI and qwen-vl-utils.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from energon_mm.core.conversation import Conversation, MediaKind
from energon_mm.core.errors import add_error_context
from energon_mm.formats.columns import parse_nested_text
from energon_mm.formats.fields import ensure_list, parse_number
from energon_mm.formats.sample_context import SampleContext
from energon_mm.formats.unused import Level, UnusedField, format_field_flag, make_field_error, normalize_key

#: Returns whether a field's value changes what is trained from the sample.
type Condition = Callable[[object, SampleContext], bool]

_PREFERENCE_KEY_PATTERN = (
    r"(chosen|rejected)(_(response|answer|completion|text|message|conversation|image|video|audio|tool)s?)?"
    r"|(positive|negative)_messages|(non_)?preferred_output"
)
_PROMPT_KEY_PATTERN = "prompt|query|instruction|question|problem|input"
_ANSWER_KEY_PATTERN = "completions?|response|output|answer|solution|target"
_LOSS_KEY_PATTERN = "learn|train|trainable|training|(loss_|sample_)?weights?|loss(_scale|_mask)?"
# Beside a question and an answer, the answer depends on these.
_PROMPT_CONTEXT_KEY = re.compile("contexts?|passages?|hint|choices|options|(option|choice)_?[a-e0-9]|[a-e]")


@dataclass(frozen=True)
class Rule:
    """Refuses a field whose level and key match, if `condition` is true for its value."""

    levels: tuple[Level, ...]
    #: A regular expression for the whole key, after `normalize_key`.
    key_pattern: str
    #: What the field does, as a verb phrase for the error message.
    effect: str
    remedy: str
    condition: Condition = lambda value, sample: True
    #: If not empty, the rule applies only to samples with media of one of these kinds.
    kinds: tuple[MediaKind, ...] = ()


def _make_not_equal_condition(neutral_value: float) -> Condition:
    return lambda value, sample: parse_number(value) != neutral_value


def _is_false(value: object, sample: SampleContext) -> bool:
    return parse_number(value) == 0


def _masks_steps(value: object, sample: SampleContext) -> bool:
    return isinstance(value, list) and any(item is False or parse_number(item) == -100 for item in value)


def _is_missing_from_turns(value: object, sample: SampleContext) -> bool:
    return isinstance(value, list) or (
        isinstance(value, str) and not any(value.strip() in turn.text for turn in sample.conversation.turns)
    )


def _lacks_prompt(value: object, sample: SampleContext) -> bool:
    return all(turn.role != "user" for turn in sample.conversation.turns) and _is_missing_from_turns(value, sample)


def _lacks_answer(value: object, sample: SampleContext) -> bool:
    return sample.conversation.turns[-1].role == "user" and _is_missing_from_turns(value, sample)


def _is_different_frame_rate(value: object, sample: SampleContext) -> bool:
    """Return whether `value` differs from a video's native frame rate, which would be only metadata."""
    videos = [media for media in sample.conversation.list_input_media() if media.kind == "video"]
    if any(video.frames for video in videos) or (fps := parse_number(value)) is None:
        return True
    for video in videos:
        with add_error_context(video.name):
            if not math.isclose(fps, sample.get_video_header(video).fps, rel_tol=0.02):
                return True
    return False


_ALL_LEVELS: tuple[Level, ...] = ("record", "turn", "part")
_RULES = (
    Rule(
        _ALL_LEVELS,
        _PREFERENCE_KEY_PATTERN,
        "is a part of a preference pair under a key that is not read",
        "put the two answers under the record's `chosen` and `rejected`",
        lambda value, sample: parse_number(value) is None,
    ),
    Rule(
        _ALL_LEVELS,
        "label|kto_tag|(is_)?desirable",
        "is false or 0, and so marks the answer as undesirable",
        "remove the row",
        _is_false,
    ),
    Rule(("record",), "labels", "marks steps or tokens as not trained", "set `weight: 0` on turns", _masks_steps),
    Rule(
        ("record", "part"),
        _LOSS_KEY_PATTERN,
        "weights the loss of a part, or masks a whole record",
        "set `weight` on the record or on assistant turns",
        _make_not_equal_condition(1),
    ),
    Rule(
        ("record",),
        "roles_to_train|train_on_(inputs?|prompt)|mask_history|input_ids|(completion|assistant)_masks?",
        "selects the trained tokens",
        "set `weight` to 0 or 1 on assistant turns",
        _make_not_equal_condition(0),
    ),
    Rule(
        ("record",),
        "mask",
        "masks the assistant's turns",
        "set `weight: 0` on the turns that are not trained",
        lambda value, sample: isinstance(value, str) and "assistant" in value.lower().split(","),
    ),
    Rule(
        ("turn", "part"),
        "train(ing)?_details?|mask",
        "selects the trained characters",
        "set `weight` to 0 or 1 on the whole turn",
        _make_not_equal_condition(0),
    ),
    Rule(
        ("turn",),
        "label",
        "conditions the answer on attributes",
        "write them into the prompt",
        lambda value, sample: isinstance(value, str) and bool(re.match(r"\w+:\d", value)),
    ),
    Rule(
        ("record",),
        "reasoning_content",
        "contains reasoning",
        "move it to the assistant's turn",
        _is_missing_from_turns,
    ),
    Rule(("record",), "history", "contains earlier turns", "put them in the list of turns", _is_missing_from_turns),
    Rule(("record",), _PROMPT_KEY_PATTERN, "contains the only prompt", "put it in a user turn", _lacks_prompt),
    Rule(("record",), _ANSWER_KEY_PATTERN, "answers the last user turn", "put it in an assistant turn", _lacks_answer),
    Rule(
        ("record",),
        "sys(tem)?_(prompt|message|instruction)",
        "contains a system prompt",
        "rename it to `system`",
        _is_missing_from_turns,
    ),
    Rule(
        _ALL_LEVELS,
        "chat_template|(chat_)?template_kwargs|enable_thinking|reasoning_effort",
        "replaces the chat template, or sets its variables for one turn",
        "set its variables in the record's `chat_template_kwargs`",
    ),
    Rule(
        ("turn", "part"),
        "reasoning(_details)?|thinking(_blocks)?|thoughts?",
        "contains reasoning",
        "put it in an assistant turn's `reasoning_content`",
        _is_missing_from_turns,
    ),
    Rule(
        ("turn", "part"),
        "content|value|text|refusal|tool_(calls|responses|results|plan)|function_call|reasoning_content",
        "contains content that is not read at that level",
        "move it to a separate turn or part",
        _is_missing_from_turns,
    ),
    Rule(("turn",), "tools|functions", "contains tool definitions", "move it to the record's `tools`"),
    Rule(
        ("turn",),
        "channel|recipient",
        "routes the message",
        "use `reasoning_content` or `tool_calls`",
        lambda value, sample: str(value) not in ("final", "all", "user"),
    ),
    Rule(("turn",), "eot", "continues the turn", "merge it with the next turn", _is_false),
    Rule(
        ("record", "turn"),
        "(video_)?(fps|frame_rate)",
        "sets a frame rate for a turn or a stream",
        "set `fps` in the video's typed part, or model.video_fps",
        _is_different_frame_rate,
        ("video",),
    ),
    Rule(
        _ALL_LEVELS,
        "(sample|sampling|target|raw)_fps|nframes|(video_|fps_)?(max|min)_(num_)?frames|video_maxlen"
        "|frames?_(indices|timestamps)|use_audio_in_video",
        "samples frames by another rule than a rate or a count, or for a turn or a stream",
        "set `fps` or `nframes` on the record or in the video's typed part",
        kinds=("video",),
    ),
    Rule(
        ("part",),
        "fps|num_frames|video_metadata",
        "samples frames by another rule than a rate or a count, or for a turn or a stream",
        "set `fps` or `nframes` in the video's typed part",
        kinds=("video",),
    ),
    Rule(
        _ALL_LEVELS,
        "((image|video)_)?(max|min|total)_pixels|resized_(height|width)|max_(dynamic_patch|slice_nums|soft_tokens)",
        "sets the resolution by another rule than an area, or for a turn or a stream",
        "set `min_pixels` or `max_pixels` on the record or in a typed part, or resize the file",
        kinds=("image", "video"),
    ),
    Rule(
        ("part",),
        "detail|crop",
        "sets the resolution or the region of the image",
        "remove the key, and resize or crop the file",
        lambda value, sample: str(value) not in ("auto", "high", "original"),
    ),
    Rule(
        _ALL_LEVELS,
        "((mm_)?processor|(image|video|audio)s?)_kwargs",
        "changes the preprocessing for one sample",
        "remove the key, and set the model's options",
        kinds=("image", "video", "audio"),
    ),
)
# A prompt and an answer under these keys are the last exchange, after a history in the list of turns.
_EXCHANGE_KEYS = (("prompt", "completion"), ("query", "response"), ("instruction", "output"))


def refuse_unsupported_fields(unused: Sequence[UnusedField], sample: SampleContext, is_exchange: bool) -> None:
    """Raise `BadSample` for the first field of `unused` that would change what is trained from `sample`.

    `is_exchange` is whether the turns were built from separate keys for the prompt and the answer.
    """
    conversation = sample.conversation
    if is_exchange:
        _refuse_prompt_context(unused, conversation)
    kinds = {media.kind for media in conversation.iter_all_media()}
    for field in unused:
        for rule in _find_rules(field.level, field.key):
            if (not rule.kinds or kinds.intersection(rule.kinds)) and rule.condition(field.value, sample):
                raise make_field_error(field, f"{rule.effect}, which is not supported; {rule.remedy}")
    fields = {field.key: field for field in unused if field.level == "record"}
    for keys in _EXCHANGE_KEYS:
        if all(key in fields and _is_missing_from_turns(fields[key].value, sample) for key in keys):
            raise make_field_error(
                fields[keys[1]], f"and `{keys[0]}` are an exchange that is missing from the turns; add it to the turns"
            )


def _refuse_prompt_context(unused: Sequence[UnusedField], conversation: Conversation) -> None:
    prompt = "\n".join(turn.text for turn in conversation.turns if not turn.learn)
    for field in unused:
        is_context = field.level == "record" and prompt and _PROMPT_CONTEXT_KEY.fullmatch(normalize_key(field.key))
        if is_context and not all(str(item).strip() in prompt for item in ensure_list(parse_nested_text(field.value))):
            flag = format_field_flag("input", field.key)
            raise make_field_error(field, f"is not in the prompt; convert with {flag} to append it")


@lru_cache(maxsize=1024)
def _find_rules(level: Level, key: str) -> list[Rule]:
    return [rule for rule in _RULES if level in rule.levels and re.fullmatch(rule.key_pattern, normalize_key(key))]
