"""The forward FLOPs of a sample, from its plan. Only their ratios matter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from energon_mm.core.config import ModelConfig
from energon_mm.modalities.base import Plan
from energon_mm.models.common.spec import ModelSpec, View
from energon_mm.pipeline.dimensions import ModelDimensions, TransformerDimensions, read_model_dimensions
from energon_mm.pipeline.examples import Example, MediaSpan

#: A teacher's view has no backward pass, which costs twice the forward pass.
_TEACHER_WEIGHT = 1 / 3


@dataclass(frozen=True)
class CostModel:
    dimensions: ModelDimensions
    views: Mapping[str, View] = field(default_factory=dict)

    @classmethod
    def from_checkpoints(cls, spec: ModelSpec, options: ModelConfig) -> Self:
        return cls(read_model_dimensions(options), spec.views)

    def compute_cost(self, example: Example) -> float:
        """Return the FLOPs of the language model and the encoders, over all views."""
        cost = compute_flops(self.dimensions.language, len(example.ids), is_causal=True)
        for span in example.media_spans:
            cost += self._compute_encoder_cost(span)
        for name, view in example.views.items():
            is_teacher = name in self.views and self.views[name].teacher_temperature is not None
            cost += self.compute_cost(view) * (_TEACHER_WEIGHT if is_teacher else 1)
        return cost

    def _compute_encoder_cost(self, span: MediaSpan) -> float:
        if span.media.kind == "embeddings":
            return 0
        if span.media.kind == "audio":
            encoder, run_count = self.dimensions.audio, len(span.plan.counts)
            lengths = [span.plan.audio_seconds * encoder.positions_per_unit / run_count for _ in range(run_count)]
        else:
            encoder = self.dimensions.vision
            lengths = [count * encoder.positions_per_unit for count in _list_frame_token_counts(span.plan)]
        if encoder.fixed_length is None:
            return math.fsum(compute_flops(encoder, length) for length in lengths)
        # The margin is for tokens that are no patches, such as a class token or separators of rows.
        margin = 0 if span.media.kind == "audio" else 0.1
        input_count = sum(max(1, math.ceil(length / encoder.fixed_length - margin)) for length in lengths)
        return input_count * compute_flops(encoder, encoder.fixed_length)


def compute_flops(dimensions: TransformerDimensions, length: float, is_causal: bool = False) -> float:
    """Return the FLOPs of the matrix products for one sequence of `length` positions."""
    key_count = length / 2 if is_causal else length
    attended_count = dimensions.global_layer_count * key_count
    attended_count += dimensions.local_layer_count * min(key_count, dimensions.window_length)
    return length * (2 * dimensions.parameter_count + 4 * dimensions.attention_width * attended_count)


def _list_frame_token_counts(plan: Plan) -> list[int]:
    """Return the tokens of each image, tile or time step that the encoder attends within."""
    return [grid.rows * grid.columns for grid in plan.grids for _ in range(grid.steps)] or list(plan.counts)
