"""Examples as the text tensors of the two batch formats. This is the only code that shifts labels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from energon_mm.core.batch import IGNORE_INDEX, TextTensors
from energon_mm.core.config import Config, SequenceConfig
from energon_mm.pipeline.examples import Example


class SequenceSpan(NamedTuple):
    """The position of one example in a batch."""

    row: int
    start: int
    length: int


def count_input_tokens(length: int, config: Config) -> int:
    """In the `megatron` format, the last of a training sample's `length` tokens is only a label."""
    return length - (config.batch_format == "megatron")


def compute_padded_length(length: int, sequence: SequenceConfig) -> int:
    return length + -length % sequence.pad_to_multiple_of


def compute_batch_layout(
    lengths: Sequence[int], sequence: SequenceConfig, is_packed: bool, pads_left: bool
) -> tuple[tuple[SequenceSpan, ...], tuple[int, int]]:
    """Return each example's span, and the batch's [B,S]. Packed attention takes one row, so all packs share it."""
    if is_packed:
        *starts, width = accumulate((compute_padded_length(length, sequence) for length in lengths), initial=0)
        return tuple(SequenceSpan(0, *span) for span in zip(starts, lengths, strict=True)), (1, width)
    width = compute_padded_length(max(lengths), sequence)
    spans = tuple(SequenceSpan(row, width - length if pads_left else 0, length) for row, length in enumerate(lengths))
    return spans, (len(lengths), width)


def build_megatron_text(
    examples: Sequence[Example],
    sequence: SequenceConfig,
    pad_id: int,
    positions: Sequence[np.ndarray],
    generation: bool,
) -> tuple[TextTensors, Sequence[SequenceSpan]]:
    is_packed = sequence.packing and not generation
    lengths = [len(example.ids) - (not generation) for example in examples]
    spans, shape = compute_batch_layout(lengths, sequence, is_packed, pads_left=generation)
    text: TextTensors = {
        "input_ids": _fill_spans(shape, pad_id, spans, [example.ids for example in examples]),
        "position_ids": _build_positions(shape, spans, positions),
    }
    if generation:
        text["attention_mask"] = _build_attention_mask(shape, spans)
    else:
        text["labels"] = _fill_spans(shape, IGNORE_INDEX, spans, [example.labels[1:] for example in examples])
        loss_mask = (text["labels"].numpy() != IGNORE_INDEX).astype(np.float32)
        for (row, start, length), example in zip(spans, examples, strict=True):
            if example.weights is not None:
                loss_mask[row, start : start + length] *= example.weights[1:]
        text["loss_mask"] = torch.from_numpy(loss_mask)
    if is_packed:
        boundaries = np.array([[*(span.start for span in spans), shape[1]]], np.int32)
        text["cu_seqlens"] = torch.from_numpy(np.cumsum([[0, *lengths]], axis=1, dtype=np.int32))
        text["cu_seqlens_padded"] = torch.from_numpy(boundaries)
        text["max_seqlen"] = torch.from_numpy(np.diff(boundaries).max(axis=1))
    return text, spans


def build_transformers_text(
    examples: Sequence[Example], sequence: SequenceConfig, pad_id: int, generation: bool
) -> tuple[TextTensors, Sequence[SequenceSpan]]:
    """A transformers model shifts labels and computes positions itself."""
    lengths = [len(example.ids) for example in examples]
    spans, shape = compute_batch_layout(lengths, sequence, is_packed=False, pads_left=generation)
    text: TextTensors = {
        "input_ids": _fill_spans(shape, pad_id, spans, [example.ids for example in examples]),
        "attention_mask": _build_attention_mask(shape, spans),
    }
    if not generation:
        text["labels"] = _fill_spans(shape, IGNORE_INDEX, spans, [example.labels for example in examples])
    return text, spans


def build_packed_transformers_text(
    examples: Sequence[Example], sequence: SequenceConfig, pad_id: int, positions: Sequence[np.ndarray]
) -> tuple[TextTensors, Sequence[SequenceSpan]]:
    """With no attention mask and no cache, a transformers model starts a new sample where the positions restart."""
    lengths = [len(example.ids) for example in examples]
    spans, shape = compute_batch_layout(lengths, sequence, is_packed=True, pads_left=False)
    # Padding continues its sample. The first label of each sample is ignored, so none is a target of the one before.
    position_ids = torch.cat([torch.arange(compute_padded_length(length, sequence)) for length in lengths])[None]
    if positions[0].ndim > 1:  # A model with M-RoPE takes the text positions as a further, first axis.
        position_ids = torch.cat([position_ids[None], _build_positions(shape, spans, positions)])
    text: TextTensors = {
        "input_ids": _fill_spans(shape, pad_id, spans, [example.ids for example in examples]),
        "labels": _fill_spans(shape, IGNORE_INDEX, spans, [example.labels for example in examples]),
        "position_ids": position_ids,
        "use_cache": torch.tensor(False),
    }
    return text, spans


def clear_targets(text: TextTensors, span: SequenceSpan) -> None:
    """Exclude one example from the loss, in place."""
    index = span.row, slice(span.start, span.start + span.length)
    text["labels"][index] = IGNORE_INDEX
    if "loss_mask" in text:
        text["loss_mask"][index] = 0


def _build_positions(
    shape: tuple[int, int], spans: Sequence[SequenceSpan], positions: Sequence[np.ndarray]
) -> torch.Tensor:
    """Some models' time positions are fractions."""
    dtype = np.float32 if any(values.dtype.kind == "f" for values in positions) else np.int64
    return _fill_spans((*positions[0].shape[:-1], *shape), 0, spans, positions, dtype)


def _build_attention_mask(shape: tuple[int, int], spans: Sequence[SequenceSpan]) -> torch.Tensor:
    return _fill_spans(shape, 0, spans, [np.ones(span.length) for span in spans])


def _fill_spans(
    shape: tuple[int, ...],
    padding: int,
    spans: Sequence[SequenceSpan],
    values: Sequence[np.ndarray],
    dtype: type = np.int64,
) -> torch.Tensor:
    array: np.ndarray = np.full(shape, padding, dtype)
    for (row, start, length), value in zip(spans, values, strict=True):
        array[..., row, start : start + length] = value[..., :length]
    return torch.from_numpy(array)
