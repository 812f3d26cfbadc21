"""The KL loss against the language model's own predictions on a text-only view."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch.nn.functional import cross_entropy, kl_div, pad

from energon_mm.core.batch import IGNORE_INDEX

_PADDING_VALUES = {"input_ids": 0, "position_ids": 0, "loss_mask": 0, "labels": IGNORE_INDEX}


def append_teacher_samples(batch: Mapping[str, Any], teacher: Mapping[str, Any], pad_id: int) -> dict[str, Any]:
    """Return `batch` with the teacher's samples after its own, so that one pass through the pipeline computes both."""
    result, values = dict(batch), _PADDING_VALUES | {"input_ids": pad_id}
    if "cu_seqlens" in batch:
        result |= {key: torch.cat([batch[key], teacher[key]], -1) for key in values}
        for key in ("cu_seqlens", "cu_seqlens_padded"):
            result[key] = torch.cat([batch[key], batch[key][:, -1:] + teacher[key][:, 1:]], 1)
        result["max_seqlen"] = torch.maximum(batch["max_seqlen"], teacher["max_seqlen"])
        return result
    width = max(view["input_ids"].shape[1] for view in (batch, teacher))
    for key, value in values.items():
        views = [pad(view[key], (0, width - view[key].shape[-1]), value=value) for view in (batch, teacher)]
        result[key] = torch.cat(views, -2)
    return result


def compute_distillation_loss(
    labels: torch.Tensor, loss_mask: torch.Tensor, temperature: float, logits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Return the summed KL divergence, the target count, and the log's `kl loss` and cross-entropy `lm loss`.

    The first half of the targets are the student's, and the second half are the same targets of the teacher.
    """
    is_target = labels != IGNORE_INDEX
    target_logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits[is_target]).float()
    target_count = len(target_logits) // 2
    student, teacher = target_logits[:target_count], target_logits[target_count:].detach()
    weights = loss_mask[is_target][:target_count]
    student_logs, teacher_logs = ((values / temperature).log_softmax(-1) for values in (student, teacher))
    divergences = kl_div(student_logs, teacher_logs, reduction="none", log_target=True).sum(-1)
    entropies = cross_entropy(student.detach(), labels[is_target][:target_count], reduction="none")
    loss_sum, count = (divergences * weights).sum(), weights.count_nonzero()
    sums = {"kl loss": loss_sum.detach(), "lm loss": (entropies * weights).sum()}
    return loss_sum, count.int(), {name: torch.stack([total, count.float()]) for name, total in sums.items()}
