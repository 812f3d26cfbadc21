"""The types of a finished batch. At run time all are plain dicts. docs/configuration.md gives each tensor's shape."""

from typing import NotRequired, TypedDict

from torch import Tensor

#: The label of a position that has no target.
IGNORE_INDEX = -100
#: The name of the view with the less preferred answers, under `objective: preference`.
REJECTED_VIEW = "rejected"

#: The keyword arguments of one modality's encoder.
type Features = dict[str, Tensor]


class TextTensors(TypedDict):
    """The tensors that describe the tokens of a batch."""

    input_ids: Tensor
    #: Absent from a generation prompt.
    labels: NotRequired[Tensor]
    #: In the `transformers` format without packing, and in a generation prompt.
    attention_mask: NotRequired[Tensor]
    #: In the `megatron` format, and with packing.
    position_ids: NotRequired[Tensor]
    #: In the `megatron` format: the loss weight of each target, and 0 elsewhere.
    loss_mask: NotRequired[Tensor]
    #: With packing, in the `transformers` format. It is false, because a model with a cache joins the samples.
    use_cache: NotRequired[Tensor]
    #: With packing, in the `megatron` format.
    cu_seqlens: NotRequired[Tensor]
    cu_seqlens_padded: NotRequired[Tensor]
    max_seqlen: NotRequired[Tensor]


class Batch(TextTensors):
    """The keyword arguments of a model's `forward`.

    Further keys depend on the model type. In the `megatron` format, each additional view is a nested batch under its
    name. In the `transformers` format, the features are top-level keys, and a view's keys have the prefix `NAME_`.
    """

    #: In the `megatron` format: the features by modality name and encoder name.
    modality_inputs: NotRequired[dict[str, dict[str, Features]]]
    #: With `objective: preference`, in both formats: the batch of the rejected answers.
    rejected: NotRequired[Batch]
