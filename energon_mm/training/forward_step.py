"""The batch function and the loss function of a Megatron `forward_step`."""

from collections.abc import Iterator

import torch

from energon_mm.core.batch import Batch


def get_batch(data_iterator: Iterator[Batch]) -> Batch:
    """Return the next batch. Call it in every forward step, on every rank and pipeline stage.

    Args:
        data_iterator: The iterator that Megatron passes to `forward_step`.

    Returns:
        The keyword arguments of `MimoModel.forward`, and any additional views. The caller may add and remove keys.
    """
    # Megatron keeps each batch for reruns, so the caller gets a shallow copy.
    return next(data_iterator).copy()


def masked_loss(
    loss_mask: torch.Tensor, losses: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Sum the weighted losses of the targets. `partial(masked_loss, loss_mask)` is Megatron's loss function.

    Args:
        loss_mask: [batch, length]. Use the one that the model returns, which is split for context parallelism.
        losses: [batch, length], the loss of each token.

    Returns:
        The summed loss, the target count, and both under `lm loss` for Megatron's log. Megatron divides by the count,
        so a weight scales its target's gradient whatever else is in the batch.
    """
    loss_sum, target_count = (losses.float() * loss_mask).sum(), loss_mask.count_nonzero()
    return loss_sum, target_count.int(), {"lm loss": torch.stack([loss_sum.detach(), target_count.float()])}
