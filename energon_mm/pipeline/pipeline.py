"""The four steps from a conversation to a batch. Every interface goes through them.

plan (headers) -> load (decode) -> collate (compact) -> finish (on the training device)
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from energon_mm.core.batch import IGNORE_INDEX, REJECTED_VIEW, Batch, Features
from energon_mm.core.config import Config
from energon_mm.core.conversation import Conversation
from energon_mm.core.errors import ConfigError, add_error_context
from energon_mm.media.image.decoders import ImageDecoder
from energon_mm.modalities.base import Item, JointModality, Modality, Target
from energon_mm.modalities.recipes import ImageRecipe
from energon_mm.models.common.spec import View
from energon_mm.models.registry import load_model_type
from energon_mm.pipeline.augmentation import Augmenter
from energon_mm.pipeline.compact_batch import CompactBatch
from energon_mm.pipeline.deferred_images import DeferredImage
from energon_mm.pipeline.examples import Example
from energon_mm.pipeline.isolation import require_isolated_samples
from energon_mm.pipeline.layout import (
    build_megatron_text,
    build_packed_transformers_text,
    build_transformers_text,
    compute_padded_length,
    count_input_tokens,
)
from energon_mm.pipeline.packing import Packer
from energon_mm.pipeline.planner import Planner
from energon_mm.pipeline.vocabulary import Vocabulary


class Pipeline:
    """Of the `data` section of `config`, it reads only `batch_size`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.model_type = load_model_type(config.model.type)
        self.spec = self.model_type.build(config.model)
        if config.batch_format == "megatron" and self.spec.megatron_format_error:
            raise ConfigError(f"this model needs batch_format: transformers, because {self.spec.megatron_format_error}")
        if reserved_names := sorted(self.spec.views.keys() & Batch.__annotations__.keys()):
            raise ConfigError(f"the view name {reserved_names[0]} is a key of the batch; choose another name")
        if config.objective == "preference":
            if self.spec.views:
                raise ConfigError(f"objective: preference cannot be combined with the view {min(self.spec.views)}")
            self.spec = replace(self.spec, views={REJECTED_VIEW: View(lambda pair: cast(Conversation, pair.rejected))})
        self.vocabulary = Vocabulary(self.spec, config.model)
        self.plan = Planner(self.spec, self.vocabulary, config)
        self.augment = Augmenter(config.augmentation)
        self.packer = Packer(self.spec, config)
        if config.batch_format == "transformers" and config.sequence.packing:
            if reason := self.spec.megatron_format_error:
                raise ConfigError(f"this model needs sequence.packing: false, because {reason}")
            target = Target(torch.device("cpu"), torch.float32)
            row_length = config.data.batch_size * config.sequence.max_length
            require_isolated_samples(
                config.model, row_length, lambda examples: self.finish(self.collate(examples), target)
            )

    def compute_packed_length(self, example: Example) -> int:
        """Return the tokens that `example` occupies in a pack, which must hold its longest view with media."""
        views = (view for name, view in example.views.items() if not self.spec.views[name].is_text_only)
        length = count_input_tokens(max(len(view.ids) for view in (example, *views)), self.config)
        return compute_padded_length(length, self.config.sequence)

    def make_empty_example(self) -> Example:
        """Return an example that trains nothing, with every view."""
        example = Example(np.full(2, self.vocabulary.pad_id), np.full(2, IGNORE_INDEX))
        return replace(example, views=dict.fromkeys(self.spec.views, example))

    def load(self, example: Example, deferred_decoder: type[ImageDecoder] | None = None) -> Example:
        """Decode the media of all views, each once. Images that `deferred_decoder` can decode stay encoded."""
        items: dict[tuple[Hashable, int], Item | DeferredImage] = {}

        def load_items(view: Example) -> tuple[Item | DeferredImage, ...]:
            for modality, media, plan, _ in view.media_spans:
                if (key := (media.decoding_key, id(plan))) in items:
                    continue
                recipe = plan.recipe
                if isinstance(modality, JointModality):
                    group = [span for span in view.media_spans if span.modality is modality]
                    loaded = modality.load_jointly([span.media for span in group], [span.plan for span in group])
                    items.update(zip(((span.media.decoding_key, id(span.plan)) for span in group), loaded, strict=True))
                elif (
                    deferred_decoder and isinstance(recipe, ImageRecipe) and deferred_decoder.can_decode(recipe.header)
                ):
                    location = f"{example.name}: {media.name}"
                    items[key] = DeferredImage(media.data, recipe, example.source, location)
                else:
                    with add_error_context(media.name):
                        items[key] = modality.load(media, plan)
            return tuple(items[span.media.decoding_key, id(span.plan)] for span in view.media_spans)

        views = {name: replace(view, items=load_items(view)) for name, view in example.views.items()}
        return replace(example, items=load_items(example), views=views)

    def collate(self, examples: Sequence[Example], generation: bool = False) -> CompactBatch:
        sequence, pad_id = self.config.sequence, self.vocabulary.pad_id
        is_megatron = self.config.batch_format == "megatron"
        positions = map(self._compute_positions, examples)
        if is_megatron:
            text, spans = build_megatron_text(examples, sequence, pad_id, list(positions), generation)
        elif sequence.packing and not generation:
            text, spans = build_packed_transformers_text(examples, sequence, pad_id, list(positions))
        else:
            text, spans = build_transformers_text(examples, sequence, pad_id, generation)
        views = {name: self.collate([example.views[name] for example in examples]) for name in examples[0].views}
        for name, view in views.items():
            if all(list(map(id, example.views[name].items)) == list(map(id, example.items)) for example in examples):
                view["media"], view["shares_media"] = {}, True
        batch: CompactBatch = {
            "text": text,
            "spans": spans,
            "media": {},
            "placeholder_starts": {},
            "views": views,
            "shares_media": False,
        }
        for index, (example, span) in enumerate(zip(examples, spans, strict=True)):
            for (modality, _, _, starts), item in zip(example.media_spans, example.items, strict=True):
                items = batch["media"].setdefault(modality.name, [])
                items.append(replace(item, example_index=index) if isinstance(item, DeferredImage) else item)
                if not is_megatron:
                    rows = batch["placeholder_starts"].setdefault(modality.name, [[] for _ in spans])
                    rows[span.row] += [span.start + start for start in starts]
        return batch

    def _compute_positions(self, example: Example) -> np.ndarray:
        if self.spec.compute_positions is None:
            return self.spec.positions(len(example.ids), example.list_grids())
        vocabulary, ids = self.vocabulary, torch.from_numpy(example.ids)[None]
        inputs = {"input_ids": ids, **self._compute_token_types(ids)}
        for modality, token_id in vocabulary.placeholder_ids.items():
            if indices := [index for index, span in enumerate(example.media_spans) if span.modality is modality]:
                plans = [example.media_spans[index].plan for index in indices]
                inputs |= modality.get_position_inputs(plans, [example.items[index] for index in indices])
                model_id = vocabulary.tokenizer_placeholder_ids[modality]
                inputs["input_ids"] = inputs["input_ids"].masked_fill(ids == token_id, model_id)
        return self.spec.compute_positions(inputs)

    def _compute_token_types(self, ids: torch.Tensor) -> Features:
        ids_by_name = {modality.name: token_id for modality, token_id in self.vocabulary.placeholder_ids.items()}
        tensors = {key: torch.zeros_like(ids) for key in self.spec.token_types}
        for key, types in self.spec.token_types.items():
            for token, value in types.items():
                if (token_id := ids_by_name.get(token) if isinstance(token, str) else token) is not None:
                    tensors[key].masked_fill_(ids == token_id, value)
        return tensors

    def finish(self, compact: CompactBatch, target: Target) -> Batch:
        batch = self._assemble_view(compact, features := self._finish_media(compact, target), target)
        for name, view in compact["views"].items():
            finished: dict[str, object] = dict(view["text"])
            if not self.spec.views[name].is_text_only:
                view_features = features if view["shares_media"] else self._finish_media(view, target)
                finished = self._assemble_view(view, view_features, target)
            if self.config.batch_format == "megatron" or name == REJECTED_VIEW:
                batch[name] = finished
            else:
                batch |= {f"{name}_{key}": value for key, value in finished.items()}
        return cast(Batch, batch)

    def _finish_media(self, compact: CompactBatch, target: Target) -> dict[Modality, Features]:
        return {
            modality: modality.finish(compact["media"][modality.name], target)
            for modality in self.vocabulary.placeholder_ids
            if modality.name in compact["media"]
        }

    def _assemble_view(
        self, compact: CompactBatch, features: dict[Modality, Features], target: Target
    ) -> dict[str, object]:
        """The result has its own dicts, but views that share `features` share its tensors."""
        vocabulary = self.vocabulary
        if self.config.batch_format == "transformers":
            return {**compact["text"], **self._flatten_features(compact, features, target)}
        modality_inputs = {
            vocabulary.modality_names[modality]: {vocabulary.encoder_names[modality]: dict(inputs)}
            for modality, inputs in features.items()
        }
        return {**compact["text"], "modality_inputs": modality_inputs}

    def _flatten_features(self, compact: CompactBatch, features: dict[Modality, Features], target: Target) -> Features:
        """Return the `transformers` format's token types and features, and its `input_ids` with filler tokens."""
        placeholder_ids, ids = self.vocabulary.placeholder_ids, compact["text"]["input_ids"]
        tensors = {"input_ids": ids, **self._compute_token_types(ids)}
        for modality, inputs in features.items():
            tensors |= modality.flatten(dict(inputs), compact["placeholder_starts"][modality.name], target)
            if modality.filler is not None:
                filler_id = self.spec.tokenizer.convert_tokens_to_ids(modality.filler)
                tensors["input_ids"] = tensors["input_ids"].masked_fill(ids == placeholder_ids[modality], filler_id)
        return tensors
