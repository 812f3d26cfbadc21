"""Megatron's `pretrain()` on the model and the data of a config."""

import argparse
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.utils import unwrap_model
from megatron.training import get_args, pretrain, print_rank_0
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import set_run_config

from energon_mm.core.batch import Batch
from energon_mm.core.errors import ConfigError
from energon_mm.data.task_encoder import MultimodalTaskEncoder
from energon_mm.models.common.decoder import Decoder
from energon_mm.pipeline.pipeline import Pipeline
from energon_mm.text.positions import compute_mrope_positions
from energon_mm.training.arguments import get_config
from energon_mm.training.command.distillation import append_teacher_samples, compute_distillation_loss
from energon_mm.training.command.flags import explain_refused_flags, parse_flags
from energon_mm.training.command.model_provider import build_model
from energon_mm.training.cpu import patch_for_cpu
from energon_mm.training.forward_step import get_batch, masked_loss
from energon_mm.training.layout import pad_for_layout
from energon_mm.training.provider import datasets_provider
from energon_mm.training.shared_encoder import get_shared_encoder
from energon_mm.weights.export_template import write_export_template

type StepResult = tuple[torch.Tensor, Callable[[torch.Tensor], object]]


def get_task_encoder() -> MultimodalTaskEncoder:
    """Return the task encoder. With the layout's padding, it is the one that `datasets_provider` uses."""
    args = get_args()
    return get_shared_encoder(pad_for_layout(get_config(args), args))


def run_forward_step(data_iterator: Iterator[Batch], model: torch.nn.Module) -> StepResult:
    batch: dict[str, Any] = dict(get_batch(data_iterator))
    pipeline = get_task_encoder().pipeline
    for name, view in pipeline.spec.views.items():
        assert view.teacher_temperature, "_validate_model refuses other views"
        teacher = batch.pop(name)
        batch = append_teacher_samples(batch, teacher, pipeline.vocabulary.pad_id)
        labels = batch.pop("labels")
        logits, loss_mask = model(**batch)
        return logits, partial(compute_distillation_loss, labels, loss_mask, view.teacher_temperature)
    losses, loss_mask = model(**batch)
    return losses, partial(masked_loss, loss_mask)


def run_training(
    forward_step: Callable[[Iterator[Batch], torch.nn.Module], StepResult] = run_forward_step,
    provider: Callable[..., object] = datasets_provider,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Train as the flags in `sys.argv` say. The environment must have the variables that torchrun sets."""
    _select_device()
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # Megatron's log level would show each hub request.
    args, source = parse_flags()
    pipeline = get_task_encoder().pipeline
    _validate_model(args, pipeline, source.decoder)
    args.vocab_size = args.vocab_size or len(pipeline.spec.tokenizer)
    with explain_refused_flags():
        run_config = pretrain_cfg_container_from_args(args)
        run_config.validate()
    set_run_config(run_config)
    model_provider = partial(build_model, args, pipeline, source)
    callbacks = [_TrainStartCallback(args, pipeline, source.decoder), *callbacks]
    pretrain(run_config, provider, ModelType.encoder_or_decoder, forward_step, model_provider, callbacks=callbacks)
    # A rank that exits before the others may make them abort.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def _select_device() -> None:
    gpu_count, process_count = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if 0 < gpu_count < process_count:
        raise ConfigError(
            f"this node has {gpu_count} GPUs for {process_count} processes; "
            'start fewer processes, or set CUDA_VISIBLE_DEVICES="" to train on the CPU'
        )
    if not torch.cuda.is_available():
        patch_for_cpu()


def _validate_model(args: argparse.Namespace, pipeline: Pipeline, decoder: Decoder | None) -> None:
    has_mrope_positions = pipeline.spec.positions is compute_mrope_positions or pipeline.spec.compute_positions
    if has_mrope_positions and args.position_embedding_type != "mrope":
        raise ConfigError("the config's model needs --position-embedding-type mrope with its --mrope-section")
    if decoder is None and not has_mrope_positions and args.position_embedding_type == "mrope":
        raise ConfigError("--position-embedding-type mrope needs M-RoPE positions, which the config's model lacks")
    if pipeline.config.objective == "preference":
        raise ConfigError("`energon-mm train` has no loss for objective: preference; see examples/train_dpo.py")
    views = pipeline.spec.views
    if len(views) > 1 or not all(view.teacher_temperature for view in views.values()):
        raise ConfigError(f"`energon-mm train` has no loss for the views {', '.join(views)}; use a script of your own")
    if views and args.context_parallel_size > 1:
        raise ConfigError("distillation cannot work with --context-parallel-size, which separates the paired targets")
    if decoder and (required_size := pipeline.vocabulary.count_text_ids()) > decoder.config.vocab_size:
        raise ConfigError(
            f"the tokenizer of model.checkpoint needs {required_size:,} ids, and its model has "
            f"{decoder.config.vocab_size:,}; call resize_token_embeddings, and save the checkpoint again"
        )


class _TrainStartCallback(Callback):
    """Runs once start-up has succeeded, so a refused run changes nothing in the `--save` directory."""

    def __init__(self, args: argparse.Namespace, pipeline: Pipeline, decoder: Decoder | None) -> None:
        self._args, self._pipeline, self._decoder = args, pipeline, decoder

    def on_train_start(self, context: CallbackContext) -> None:
        args = self._args
        weights = "random" if args.random_weights else self._pipeline.config.model.checkpoint
        if args.loads_whole_model or args.language_model_checkpoint:
            weights = "the Megatron checkpoint"
        print_rank_0(
            f" energon-mm | weights: {weights} | device: {'GPU' if torch.cuda.is_available() else 'CPU'} | "
            f"dtype: {str(args.params_dtype).removeprefix('torch.')} | "
            f"saved in: {args.save or 'nowhere, because there is no --save'}"
        )
        if args.train_iters and context.train_state.iteration >= args.train_iters:
            print_rank_0(" energon-mm | the checkpoint has reached --train-iters, so nothing is trained or saved")
        if args.save and self._decoder and torch.distributed.get_rank() == 0:
            model = unwrap_model(context.model[0])
            write_export_template(Path(args.save), self._pipeline, self._decoder, model, not args.random_weights)
