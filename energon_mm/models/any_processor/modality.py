"""Any transformers processor, which makes both the features and the expanded text of a sample's items."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
import transformers

from energon_mm.core.batch import Features
from energon_mm.core.conversation import Media
from energon_mm.core.errors import BadSample, ConfigError, add_error_context
from energon_mm.core.limits import MAX_SAMPLE_MEDIA_BYTES, require_within
from energon_mm.modalities.base import JointModality, Plan, Preview, Target
from energon_mm.models.any_processor.inputs import DecodedMedia, InputBuilder
from energon_mm.text.renderer import Placeholder

#: The suffix of the outputs that give each token's modality.
TOKEN_TYPE_SUFFIX = "type_ids"
#: The outputs that the batch makes itself, and those that are not model inputs.
_NON_FEATURE_KEYS = ("input_ids", "attention_mask", "video_metadata", "text_replacement_offsets")
# More items than this are counted in pairs before they are all decoded.
_MAX_UNCOUNTED_ITEMS = 4


class UnsupportedOutputError(ConfigError):
    """The processor works, but a batch cannot reproduce its output."""


class Expansion(NamedTuple):
    """What replaces one item's marker."""

    #: It has one placeholder for each run.
    text: str
    #: The length of each run.
    counts: Sequence[int]


class BatchRule(NamedTuple):
    """How the processor joins one feature of several samples."""

    #: The axis of concatenation.
    axis: int = 0
    #: The value that pads the other axes.
    fill: int = 0


class ProcessedSample(NamedTuple):
    expansions: list[Expansion]
    features: Features


@dataclass(frozen=True)
class SampleProcessor:
    """Calls a processor on the items of one kind."""

    processor: transformers.ProcessorMixin
    placeholder: Placeholder
    input_builder: InputBuilder

    @property
    def token_id(self) -> int:
        return self.processor.tokenizer.convert_tokens_to_ids(self.placeholder.token)

    @property
    def component(self) -> transformers.BaseImageProcessor:
        """The image processor, video processor or feature extractor."""
        return getattr(self.processor, self.input_builder.component_name)

    def replace_method(self, name: str, function: Callable[..., object]) -> SampleProcessor:
        """Return a copy in which `function` is the method `name` of `component`."""
        processor, component = copy.copy(self.processor), copy.copy(self.component)
        setattr(component, name, function)
        setattr(processor, self.input_builder.component_name, component)
        return replace(self, processor=processor)

    def process_sample(self, items: Sequence[DecodedMedia]) -> ProcessedSample:
        """Run the processor once on all `items`. Its own errors propagate."""
        if len({item.is_resized for item in items}) > 1:  # One call resizes all its items or none.
            return _concatenate_samples([self.process_sample([item]) for item in items], items[0].values.device)
        tokenizer = self.processor.tokenizer
        output = self.process_batch([items], **({"do_resize": False} if items[0].is_resized else {}))
        ids, separator_id = output["input_ids"][0].tolist(), tokenizer.eos_token_id
        boundaries = [index for index, token in enumerate(ids) if token == separator_id]
        if len(boundaries) != len(items) + 1:
            raise UnsupportedOutputError("the processor adds or removes EOS tokens in the text")
        expansions = []
        for start, end in pairwise(boundaries):
            collapsed, counts = _collapse_runs(ids[start + 1 : end], self.token_id)
            if not counts:
                raise UnsupportedOutputError(f"the processor does not put {self.placeholder.token} in the text")
            expansions.append(Expansion(tokenizer.decode(collapsed, clean_up_tokenization_spaces=False), counts))
        return ProcessedSample(expansions, select_features(output))

    def process_batch(self, samples: Sequence[Sequence[DecodedMedia]], **settings: object) -> transformers.BatchFeature:
        """Process a batch whose texts are the items' markers, each between two EOS tokens."""
        separator = self.processor.tokenizer.eos_token
        texts = [separator + (self.placeholder.marker + separator) * len(sample) for sample in samples]
        arguments = self.input_builder.build_arguments(samples)
        return self.processor(text=texts, add_special_tokens=False, return_tensors="pt", **arguments, **settings)


@dataclass(eq=False)
class ProcessorModality(JointModality[Features, Features]):
    """Planning decodes, and runs the processor. A sample's first item holds all its features."""

    sample_processor: SampleProcessor
    name: str
    batch_rules: defaultdict[str, BatchRule] = field(default_factory=lambda: defaultdict(BatchRule))
    description: str = "decoded to plan, because the processor needs the data"

    def __post_init__(self) -> None:
        self.placeholder, self.encoder = self.sample_processor.placeholder, "encoder"
        self.supported_options = self.sample_processor.input_builder.supported_options

    def plan_jointly(self, media: Sequence[Media]) -> list[Plan[Features]]:
        return self._plan_or_refuse(list(self._iter_planning_inputs(media)), media)

    def count_tokens(self, media: Sequence[Media]) -> Iterator[int]:
        if len(media) <= _MAX_UNCOUNTED_ITEMS:
            return
        # A single item can take more tokens than it does beside others, so an odd last item is not counted.
        inputs = self._iter_planning_inputs(media)
        for start in range(0, len(media) - 1, 2):
            items, pair = [next(inputs), next(inputs)], media[start : start + 2]
            yield sum(sum(plan.counts) for plan in self._plan_or_refuse(items, pair))

    def _iter_planning_inputs(self, media: Sequence[Media]) -> Iterator[DecodedMedia]:
        return self._iter_inputs(media, self.sample_processor.input_builder.decode_media)

    def _process_for_plan(self, items: Sequence[DecodedMedia], media: Sequence[Media]) -> ProcessedSample:
        return self.sample_processor.process_sample(items)

    @contextmanager
    def _translate_refusal(self, media: Sequence[Media]) -> Iterator[None]:
        try:
            yield
        except ConfigError, BadSample:
            raise
        except ValueError as error:  # How processors refuse an input, such as an extreme aspect ratio.
            # If known valid input fails too, the sample is not the cause, and that error stops the run.
            self.sample_processor.process_sample([self.sample_processor.input_builder.make_probe(0)])
            raise make_refusal(media, self.name, error) from error

    def _plan_or_refuse(self, items: Sequence[DecodedMedia], media: Sequence[Media]) -> list[Plan[Features]]:
        with self._translate_refusal(media):
            expansions, features = self._process_for_plan(items, media)
        plans = []
        for item, (text, counts) in zip(items, expansions, strict=True):
            size = sum(value.nbytes for value in features.values() if not value.is_meta)
            plans.append(Plan(counts, features, text, size=size, audio_seconds=item.audio_seconds))
            features = {}
        return plans

    def _iter_inputs(self, media: Sequence[Media], read: Callable[[Media], DecodedMedia]) -> Iterator[DecodedMedia]:
        byte_count = 0
        for entry in media:
            with add_error_context(entry.name):
                item = read(entry)
            byte_count += item.values.nbytes
            require_within(byte_count, MAX_SAMPLE_MEDIA_BYTES, f"bytes of decoded {self.name}", "split the sample")
            yield item

    def load(self, media: Media, plan: Plan[Features]) -> Features:
        return plan.recipe

    def get_position_inputs(self, plans: Sequence[Plan[Features]], items: Sequence[Features]) -> Features:
        return items[0]

    def finish(self, items: Sequence[Features], target: Target) -> Features:
        samples = [item for item in items if item]
        features = {}
        for key in dict.fromkeys(key for sample in samples for key in sample):
            features[key] = self.join_samples(key, [sample[key] for sample in samples if key in sample], target)
        return features

    def join_samples(self, key: str, tensors: Sequence[torch.Tensor], target: Target) -> torch.Tensor:
        return target.padded(tensors, *self.batch_rules[key])

    def preview(self, media: Media, item: Features) -> Preview:
        """Return the processor's input, because only the processor knows the layout of its output."""
        values = self.sample_processor.input_builder.decode_media(media).values
        if media.kind == "audio":
            return values, self.sample_processor.component.sampling_rate
        return (values[None] if media.kind == "image" else values).permute(0, 2, 3, 1)


def make_refusal(media: Sequence[Media], modality_name: str, error: Exception) -> BadSample:
    names = media[0].name + (f" and {len(media) - 1} more {modality_name}" if len(media) > 1 else "")
    return BadSample(f"{names}: the processor refuses it: {error}", "refused by processor")


def select_features(output: Mapping[str, object]) -> Features:
    """Return the model inputs other than the text."""
    features = {}
    for key, value in output.items():
        if key in _NON_FEATURE_KEYS or key.endswith(TOKEN_TYPE_SUFFIX) or value is None:
            continue
        if not isinstance(value, torch.Tensor) or not value.ndim:
            raise UnsupportedOutputError(f"the processor's output {key} is not a tensor with a batch axis")
        features[key] = value
    return features


def _concatenate_samples(samples: Sequence[ProcessedSample], device: torch.device) -> ProcessedSample:
    features = {key: torch.cat([sample.features[key].to(device) for sample in samples]) for key in samples[0].features}
    return ProcessedSample([expansion for sample in samples for expansion in sample.expansions], features)


def _collapse_runs(ids: Sequence[int], token_id: int) -> tuple[list[int], list[int]]:
    """Return `ids` with each run of `token_id` reduced to one token, and the lengths of those runs."""
    collapsed, counts = [], []
    for token, run in groupby(ids):
        length = len(list(run))
        if token == token_id:
            counts.append(length)
        collapsed += [token] * (1 if token == token_id else length)
    return collapsed, counts
