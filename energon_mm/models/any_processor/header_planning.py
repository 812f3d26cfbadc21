"""Planning with any processor from headers: on `meta` tensors it computes shapes and text, and no pixels."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from energon_mm.core.batch import Features
from energon_mm.core.conversation import Media
from energon_mm.core.errors import DataError, get_first_line
from energon_mm.modalities.base import Plan, Target
from energon_mm.models.any_processor.deferred_normalization import DeferredNormalization
from energon_mm.models.any_processor.inputs import DecodedMedia, make_empty_pixels
from energon_mm.models.any_processor.modality import (
    Expansion,
    ProcessedSample,
    ProcessorModality,
    UnsupportedOutputError,
)
from energon_mm.models.any_processor.probes import Probe
from energon_mm.models.any_processor.shape_inference import adapt_to_meta, process_shapes

_MAX_CACHED_SAMPLES = 4096


@dataclass(eq=False)
class HeaderPlannedModality(ProcessorModality):
    """The recipe of a sample's first item has its features as `meta` tensors, whose shapes loading must reproduce."""

    normalization: DeferredNormalization | None = None
    _samples_by_shapes: dict[Hashable, ProcessedSample] = field(default_factory=dict)

    def _iter_planning_inputs(self, media: Sequence[Media]) -> Iterator[DecodedMedia]:
        return self._iter_inputs(media, self.sample_processor.input_builder.read_header)

    def _process_for_plan(self, items: Sequence[DecodedMedia], media: Sequence[Media]) -> ProcessedSample:
        cache = self._samples_by_shapes
        # A video's text can have timestamps.
        key = tuple((item.values.shape, item.is_resized, repr(item.metadata)) for item in items)
        if key not in cache:
            try:
                sample = process_shapes(self.sample_processor, items)
            except RuntimeError, TypeError:  # At these sizes the processor reads values, or it fails.
                decoded_items = self._decode_all(media)  # A storage failure is a RuntimeError too.
                try:
                    sample = self.sample_processor.process_sample(decoded_items)
                except RuntimeError as error:  # Such as a resize to 0 rows.
                    raise ValueError(get_first_line(error)) from error
            if len(cache) >= _MAX_CACHED_SAMPLES:
                del cache[next(iter(cache))]
            cache[key] = sample._replace(features={name: value.to("meta") for name, value in sample.features.items()})
        return cache[key]

    def load_jointly(self, media: Sequence[Media], plans: Sequence[Plan[Features]]) -> list[Features]:
        items = self._decode_all(media)
        with self._translate_refusal(media):
            sample = self.normalization and self.normalization.process_sample(self.sample_processor, items)
            sample = sample or self.sample_processor.process_sample(items)
        planned = ProcessedSample([Expansion(plan.text or "", plan.counts) for plan in plans], plans[0].recipe)
        if difference := _find_difference(planned, sample):
            raise DataError(
                f"{media[0].name}: {type(self.sample_processor.processor).__name__} gives other {difference} for the "
                "decoded media than for their headers; write a model type for it, as docs/extending.md describes"
            )
        return [sample.features, *({} for _ in media[1:])]

    def load(self, media: Media, plan: Plan[Features]) -> Features:
        return self.load_jointly([media], [plan])[0]

    def _decode_all(self, media: Sequence[Media]) -> list[DecodedMedia]:
        return list(self._iter_inputs(media, self.sample_processor.input_builder.decode_media))

    def join_samples(self, key: str, tensors: Sequence[torch.Tensor], target: Target) -> torch.Tensor:
        if self.normalization is None or key not in self.normalization.layouts:
            return super().join_samples(key, tensors, target)
        return self.normalization.join_samples(key, tensors, self.batch_rules[key], target)


def plan_from_headers(modality: ProcessorModality, probes: Sequence[Probe]) -> ProcessorModality:
    """Return a modality that plans from headers if that reproduces `probes`, or else `modality` with the reason."""
    for probe in probes:
        try:
            items = [replace(item, values=item.values.to("meta")) for item in probe.items]
            difference = _find_difference(process_shapes(modality.sample_processor, items), probe.sample)
        except Exception:  # Each way of reading the values of a `meta` tensor raises another type.
            return modality
        if difference:
            return replace(modality, description=f"decoded to plan, because the {difference} depend on the data")
    if probes[0].kind == "image":
        _require_padding(modality)
    normalization = DeferredNormalization.from_probes(probes)
    description = f"planned from headers; the processor makes {'uint8' if normalization else 'float'} pixels"
    return HeaderPlannedModality(
        modality.sample_processor, modality.name, modality.batch_rules, description, normalization
    )


def _require_padding(modality: ProcessorModality) -> None:
    """A batch pads features of different shapes, which only a model whose processor does so too can take."""
    samples = [[make_empty_pixels(3, *size)] for size in ((100, 900), (700, 500), (200, 200))]
    try:
        outputs = [process_shapes(modality.sample_processor, items).features for items in samples]
    except ValueError, RuntimeError, TypeError:
        return
    for key in outputs[0]:
        axis = modality.batch_rules[key].axis
        if len({output[key].movedim(axis, 0).shape[1:] for output in outputs if key in output}) > 1:
            try:
                adapt_to_meta(modality.sample_processor).process_batch(samples, text_kwargs={"padding": True})
            except ValueError, RuntimeError:
                raise UnsupportedOutputError(f"the processor does not batch {key} of different shapes") from None


def _find_difference(planned: ProcessedSample, loaded: ProcessedSample) -> str | None:
    if planned.expansions != loaded.expansions:
        return "tokens"
    shapes = [{key: value.shape for key, value in sample.features.items()} for sample in (planned, loaded)]
    return None if shapes[0] == shapes[1] else "shapes"
