"""A conversation as token ids and targets, from media headers alone."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from energon_mm.core.batch import IGNORE_INDEX, REJECTED_VIEW
from energon_mm.core.config import Config
from energon_mm.core.conversation import Conversation, Media
from energon_mm.core.errors import BadSample, ConfigError, OverlongSample, add_error_context
from energon_mm.core.limits import MAX_AUDIO_SECONDS, require_within
from energon_mm.core.media_options import NO_OPTIONS
from energon_mm.media.validation import require_sample_bytes
from energon_mm.modalities.base import JointModality, Modality, Plan
from energon_mm.models.common.spec import ModelSpec
from energon_mm.pipeline.examples import CanvasBox, Example, MediaSpan
from energon_mm.pipeline.grounding import BoxWriter
from energon_mm.pipeline.text_length import is_certainly_overlong
from energon_mm.pipeline.truncation import find_truncation_points, truncate_conversation
from energon_mm.pipeline.vocabulary import Vocabulary

#: Each group of media that is planned in one call, and its plans, by the items' `decoding_key`.
type PlanCache = dict[tuple[Hashable, ...], tuple[tuple[Media, ...], list[Plan]]]


class _MaxLengthExceeded(OverlongSample):
    """An `OverlongSample` whose message still lacks the remedy, which depends on the whole conversation."""


class Planner:
    def __init__(self, spec: ModelSpec, vocabulary: Vocabulary, config: Config) -> None:
        self._spec, self._vocabulary, self._config = spec, vocabulary, config
        self._write_boxes = BoxWriter(config.model)

    def __call__(self, conversation: Conversation, generation: bool = False) -> Example:
        require_sample_bytes(conversation.iter_all_media())
        conversation = self._prepare_conversation(conversation)
        if generation:
            conversation = conversation.without_answer()
        else:
            self._require_objective(conversation)
        plans: PlanCache = {}
        try:
            return self._plan_views(conversation, plans, generation)
        except OverlongSample as error:
            truncates = self._config.sequence.overlong == "truncate" and not generation
            if truncates and (truncated := self._truncate_turns(conversation, plans)):
                return truncated
            if not isinstance(error, _MaxLengthExceeded):
                raise
            if generation:
                remedy = "shorten the prompt"
            elif conversation.rejected:
                remedy = "shorten the pair, which is never truncated"
            elif not truncates and self._can_truncate(conversation, plans):
                remedy = "set overlong: truncate"
            else:
                remedy = "shorten the sample, which does not fit even up to its first trained turn"
            raise OverlongSample(f"{error}; raise it or {remedy}", error.length) from None

    def _prepare_conversation(self, conversation: Conversation) -> Conversation:
        if conversation.rejected:
            conversation = replace(conversation, rejected=self._prepare_conversation(conversation.rejected))
        conversation = conversation.with_system_prompt(self._config.model.system_prompt)
        return self._spec.prepare_conversation(conversation) if self._spec.prepare_conversation else conversation

    def _require_objective(self, conversation: Conversation) -> None:
        if conversation.rejected and self._config.objective != "preference":
            raise BadSample(
                "the record is a preference pair; set objective: preference, or to train only the chosen answer, "
                "convert with --ignore-key and the rejected answer's key",
                "preference pair",
            )
        if not conversation.rejected and self._config.objective == "preference":
            raise BadSample(
                "objective: preference needs two answers; add `chosen` and `rejected`, or `rejected_response`",
                "incomplete pair",
            )

    def _can_truncate(self, conversation: Conversation, plans: PlanCache) -> bool:
        if not (ends := find_truncation_points(conversation, self._config.sequence.max_length)):
            return False
        try:
            self._plan_views(truncate_conversation(conversation, ends[0]), plans)
        except BadSample:
            return False
        return True

    def _truncate_turns(self, conversation: Conversation, plans: PlanCache) -> Example | None:
        """Return the longest prefix that fits and ends on trained text."""
        best = None

        def is_overlong(end: int) -> bool:
            nonlocal best
            try:
                best = self._plan_views(truncate_conversation(conversation, end), plans)
            except OverlongSample:
                return True
            return False

        bisect_left(find_truncation_points(conversation, self._config.sequence.max_length), True, key=is_overlong)
        return best and replace(best, truncated=True)

    def _plan_views(self, conversation: Conversation, plans: PlanCache, generation: bool = False) -> Example:
        """Return the example of `conversation` with its additional views, or raise `BadSample`."""
        spec = self._spec
        if spec.validate_conversation is not None:
            spec.validate_conversation(conversation)
        example = self._plan_example(conversation, plans, generation)
        if generation:
            return example
        _require_targets(example, conversation)
        views = {}
        for name, view in spec.views.items():
            views[name] = self._plan_example(view.transform(conversation), plans, generation)
            if name == REJECTED_VIEW:
                with add_error_context("the rejected answer"):
                    _require_targets(views[name], view.transform(conversation))
            if view.is_text_only and views[name].media_spans:
                raise ConfigError(f"the view {name} has is_text_only=True, but its transform keeps media")
            if view.requires_same_targets and not np.array_equal(_get_targets(example), _get_targets(views[name])):
                raise BadSample(f"the answer has other tokens in the view {name}; use a template that separates turns")
        return replace(example, views=views) if views else example

    def _plan_example(self, conversation: Conversation, plans: PlanCache, generation: bool) -> Example:
        spans = self._plan_media(conversation, plans)
        texts = {span.media: span.plan.text for span in spans if span.plan.text is not None}
        boxes: list[CanvasBox] = []
        if conversation.boxes or conversation.object_names:
            conversation, boxes = self._write_boxes(conversation, spans)
        rendered = self._spec.renderer.render(conversation, texts, generation)
        max_length = self._config.sequence.max_length
        if is_certainly_overlong(rendered.text, self._spec.renderer.span_tokenizer, max_length):
            raise _MaxLengthExceeded(f"a text of {len(rendered.text):,} characters is over max_length, {max_length:,}")
        ids, span_numbers = self._spec.renderer.span_tokenizer.encode_spans(rendered.text, rendered.spans)
        if not len(ids):
            raise BadSample("the conversation renders to no text", "nothing to train")
        repeats, span_indices = self._compute_repeats(ids, spans)
        is_placeholder = span_indices >= 0
        # A batch drops each sample's last token from its inputs, so that token must not be a placeholder.
        closing_token_count = int(is_placeholder[-1] and not generation)
        if (length := int(repeats.sum()) + closing_token_count) > max_length:
            raise _MaxLengthExceeded(f"{length:,} tokens is over max_length, {max_length:,}", length)
        starts = repeats.cumsum() - repeats
        for index in is_placeholder.nonzero()[0].tolist():
            spans[span_indices[index]].starts.append(int(starts[index]))
        # The model cannot emit a placeholder. Where one is the target, as after a frame, the target is EOS.
        targets = np.where(is_placeholder, self._vocabulary.eos_id, ids)
        is_trained, weights = span_numbers > 0, None
        if not generation and (conversation.weight != 1 or any(weight != 1 for weight in rendered.weights)):
            span_weights = np.array([0, *(rendered.weights or [1] * len(rendered.spans))]) * conversation.weight
            is_trained = span_weights[span_numbers] > 0
            weights = self._expand_weights(span_weights[span_numbers], starts, length)
        labels = np.full(length, IGNORE_INDEX)
        labels[starts[is_trained]] = targets[is_trained]
        labels[0] = IGNORE_INDEX
        ids = self._vocabulary.apply_id_overrides(ids).repeat(repeats)
        ids = np.append(ids, self._vocabulary.eos_id) if closing_token_count else ids
        return Example(ids, labels, tuple(spans), weights=weights, boxes=boxes, lost_reasoning=rendered.lost_reasoning)

    def _expand_weights(self, token_weights: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray | None:
        """Return `Example.weights` from the weight and the offset of each token before placeholders are repeated."""
        if not len(other_weights := token_weights[(token_weights != 0) & (token_weights != 1)]):
            return None
        if self._config.batch_format == "transformers":
            raise BadSample(
                f"a target has the loss weight {other_weights[0]:g}, which a transformers model would ignore; "
                "use weights of 0 and 1, or batch_format: megatron",
                "unsupported field",
            )
        weights = np.zeros(length, np.float32)
        weights[starts] = token_weights
        return weights

    def _plan_media(self, conversation: Conversation, plans: PlanCache) -> list[MediaSpan]:
        all_media = conversation.list_input_media()
        spans: list[MediaSpan] = []
        joint_plans: dict[Modality, Iterator[Plan]] = {}
        audio_seconds, clip_byte_count = 0.0, 0
        for media in all_media:
            modality = self._get_modality(media)
            if isinstance(modality, JointModality):
                if modality not in joint_plans:
                    group = tuple(other for other in all_media if self._get_modality(other) is modality)
                    joint_plans[modality] = iter(self._plan_jointly(modality, group, plans))
                plan = next(joint_plans[modality])
            else:
                if (key := (media.decoding_key,)) not in plans:
                    with add_error_context(media.name):
                        plans[key] = (media,), [modality.plan(media)]
                _, (plan,) = plans[key]
            spans.append(MediaSpan(modality, media, plan, []))
            audio_seconds += plan.audio_seconds
            require_within(audio_seconds, MAX_AUDIO_SECONDS, "seconds of audio in one sample", "split the sample")
            if media.options.has_time_range:
                require_sample_bytes((), clip_byte_count := clip_byte_count + plan.size)
        return spans

    def _get_modality(self, media: Media) -> Modality:
        if (modality := self._spec.modalities.get(media.kind)) is None:
            supported = " and ".join(self._spec.modalities) or "text"
            raise BadSample(
                f"{media.name}: model type {self._config.model.type} cannot take {media.kind}; "
                f"as configured it takes {supported}",
                "unsupported modality",
            )
        if media.options is not NO_OPTIONS and (names := media.options.to_dict().keys() - modality.supported_options):
            raise BadSample(
                f"{media.name}: model type {self._config.model.type} cannot set `{min(names)}` for one {media.kind}; "
                "remove the key, and use the model's options",
                "unsupported field",
            )
        return modality

    def _plan_jointly(self, modality: JointModality, group: tuple[Media, ...], plans: PlanCache) -> list[Plan]:
        if (key := tuple(media.decoding_key for media in group)) not in plans:
            max_length = self._config.sequence.max_length
            if any(token_count > max_length for token_count in accumulate(modality.count_tokens(group))):
                raise _MaxLengthExceeded(
                    f"the token count of {len(group):,} {modality.name} is over max_length, {max_length:,}"
                )
            plans[key] = group, modality.plan_jointly(group)
        return plans[key][1]

    def _compute_repeats(self, ids: np.ndarray, spans: list[MediaSpan]) -> tuple[np.ndarray, np.ndarray]:
        """Return each token's repeat count, and its index in `spans`, or -1 if it is not a placeholder."""
        repeats, span_indices = np.ones(len(ids), np.int64), np.full(len(ids), -1)
        for modality, token_id in self._vocabulary.tokenizer_placeholder_ids.items():
            runs = [
                (index, count)
                for index, span in enumerate(spans)
                if span.modality is modality
                for count in span.plan.counts
            ]
            offsets = (ids == token_id).nonzero()[0]
            if len(offsets) != len(runs):
                raise BadSample(
                    f"the chat template wrote {len(offsets)} {modality.placeholder.token} for {len(runs)} "
                    "media; put media in user turns",
                    "refused by template",
                )
            if runs:
                span_indices[offsets], repeats[offsets] = zip(*runs, strict=True)
        return repeats, span_indices


def _require_targets(example: Example, conversation: Conversation) -> None:
    if example.trained_token_count:
        return
    answer_count = sum(turn.role == "assistant" for turn in conversation.turns)
    cause = f"{len(conversation.turns)} turns, {answer_count} from the assistant, 0 learned"
    if not conversation.weight:
        cause = "the weight of the sample or its source is 0"
    elif conversation.is_document and conversation.turns[0].learn:
        cause = "the document has no text"
    raise BadSample(f"nothing to train: {cause}", "nothing to train")


def _get_targets(example: Example) -> np.ndarray:
    return example.labels[example.labels != IGNORE_INDEX]
