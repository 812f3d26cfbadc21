"""The loss of each sample of a batch, whether it is padded or packed."""

import torch

from energon_mm.core.batch import IGNORE_INDEX, TextTensors


def sum_sample_losses(losses: torch.Tensor, batch: TextTensors) -> torch.Tensor:
    """Sum the weighted losses of each sample's targets.

    Args:
        losses: [B,S], the loss of each entry of `batch["labels"]`. A transformers model's logits need a shift for this.
        batch: A batch of either format, or its `rejected` view.

    Returns:
        [N] in float32, in the order of the samples, which is the same in every view.
    """
    labels = batch["labels"]
    if losses.shape != labels.shape:
        raise ValueError(f"losses must have the shape of the labels, {list(labels.shape)}, not {list(losses.shape)}")
    weighted = torch.where(labels != IGNORE_INDEX, losses.float(), 0) * batch.get("loss_mask", 1)
    if "cu_seqlens_padded" in batch:
        starts = batch["cu_seqlens_padded"][0, :-1]
    elif "use_cache" in batch:  # A packed row of the `transformers` format, whose text positions come first.
        starts = (batch["position_ids"].flatten()[: labels.shape[1]] == 0).nonzero()[:, 0]
    else:
        return weighted.sum(1)
    return torch.stack([sample.sum() for sample in weighted[0].tensor_split(starts[1:].tolist())])
