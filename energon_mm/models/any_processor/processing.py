"""The options of model type `transformers`, and its spec for a checkpoint."""

import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import transformers
from pydantic import PositiveInt

from energon_mm.core.batch import Features
from energon_mm.core.config import ModelConfig
from energon_mm.core.conversation import Conversation, MediaKind
from energon_mm.core.errors import BadSample, ConfigError, get_first_line
from energon_mm.modalities.base import Modality
from energon_mm.models.any_processor.fast_images import build_fast_modality
from energon_mm.models.any_processor.header_planning import plan_from_headers
from energon_mm.models.any_processor.inputs import AudioInputBuilder, ImageInputBuilder, InputBuilder, VideoInputBuilder
from energon_mm.models.any_processor.modality import ProcessorModality, SampleProcessor, UnsupportedOutputError
from energon_mm.models.any_processor.pixel_range import PixelRangeResizer
from energon_mm.models.any_processor.probes import (
    Probe,
    TokenTypes,
    compare_conversation,
    infer_batch_rules,
    infer_token_types,
    make_probes,
)
from energon_mm.models.common.architectures import RopeIndex, get_chat_config
from energon_mm.models.common.checkpoints import HUB_ARGUMENTS, load_part
from energon_mm.models.common.spec import ModelSpec, chat_model
from energon_mm.text.renderer import Placeholder
from energon_mm.text.template import ChatTemplate

_COMPONENTS: dict[MediaKind, str] = {
    "image": "image_processor",
    "video": "video_processor",
    "audio": "feature_extractor",
}
_SAMPLING_SETTINGS = ("do_sample_frames", "fps", "num_frames")


class Options(ModelConfig):
    #: Passed to `AutoProcessor.from_pretrained`, such as `do_image_splitting: false`.
    processor_options: dict[str, object] = {}
    max_frames: PositiveInt = 8


def build_spec(options: Options) -> ModelSpec:
    processor = load_part("Processor", options, "checkpoint", **options.processor_options)
    config = load_part("Config", options)
    if config.is_encoder_decoder:
        raise ConfigError(f"{options.checkpoint} is not supported: an encoder-decoder takes its answer as other inputs")
    tokenizer = getattr(processor, "tokenizer", processor)
    if getattr(tokenizer, "eos_token", None) is None:
        raise ConfigError(f"{options.checkpoint} has no tokenizer with an eos_token; set it in tokenizer_config.json")
    template = ChatTemplate(tokenizer, options.chat_template or processor.chat_template)
    _check_processor_options(processor, options)
    modalities = _find_modalities(processor, config, template, options)
    probes: dict[MediaKind, list[Probe]] = {}
    for kind, modality in list(modalities.items()):
        with _remove_if_unsupported(kind, modalities, options):
            probes[kind] = make_probes(kind, modality.sample_processor)
    reserved = " ".join(text for samples in probes.values() for text, _ in samples[-1].sample.expansions)
    spec, outputs = _verify_spec(chat_model(options, tokenizer, modalities, template.source, reserved), probes, options)
    return _add_positions(spec, get_chat_config(config), outputs)


def _find_modalities(
    processor: transformers.ProcessorMixin,
    config: transformers.PreTrainedConfig,
    template: ChatTemplate,
    options: Options,
) -> dict[MediaKind, ProcessorModality]:
    tokenizer = getattr(processor, "tokenizer", processor)
    kinds = [kind for kind, component in _COMPONENTS.items() if getattr(processor, component, None) is not None]
    modalities: dict[MediaKind, ProcessorModality] = {}
    for kind in kinds:
        processor_token, token_id = getattr(processor, f"{kind}_token", None), getattr(config, f"{kind}_token_id", None)
        # Where the model has no id of its own for video, frames and images share one tensor, in an order
        # that only the processor knows.
        if not processor_token or (kind == "video" and token_id in (None, getattr(config, "image_token_id", None))):
            continue
        token = str(processor_token) if token_id is None else tokenizer.convert_ids_to_tokens(token_id)
        if token is None:
            raise ConfigError(f"{options.checkpoint} has {kind}_token_id={token_id}, which its tokenizer lacks")
        turn = template.render_with_part(kind)
        # Some processors expand another token than the one that they expand it to.
        tag = getattr(processor, f"{kind}_placeholder_token", None)
        marker = _find_marker(tag if tag and tag in turn else str(processor_token), turn, template, tokenizer)
        input_builder = _choose_input_builder(kind, processor, options)
        modalities[kind] = ProcessorModality(
            SampleProcessor(processor, Placeholder(token, marker), input_builder), f"{kind}s"
        )
    if kinds and not modalities:
        raise ConfigError(f"{options.checkpoint} is not supported: the processor has no {kinds[0]} placeholder token")
    return modalities


def _verify_spec(
    spec: ModelSpec, probes: dict[MediaKind, list[Probe]], options: Options
) -> tuple[ModelSpec, list[Features]]:
    """Return `spec` with the media whose batches equal the processor's, and that output for a conversation of each."""
    modalities = cast(dict[MediaKind, ProcessorModality], dict(spec.modalities))
    token_types: TokenTypes = {}
    fastest: dict[MediaKind, Modality] = {}
    outputs = []
    feature_keys: set[str] = set()
    for kind, samples in probes.items():
        with _remove_if_unsupported(kind, modalities, options):
            if shared := feature_keys & samples[0].features.keys():
                raise UnsupportedOutputError(f"the processor returns {', '.join(sorted(shared))} for other media too")
            modalities[kind].batch_rules.update(infer_batch_rules(samples))
            output = compare_conversation(spec.renderer, samples[-1:])
            kind_types = infer_token_types(output, samples[-1])
            if len(samples) > 1:
                compare_conversation(spec.renderer, samples[-1:], is_one_turn=True)
            fastest[kind] = _choose_path(modalities[kind], samples)
            for key, types in kind_types.items():
                token_types.setdefault(key, {}).update(types)
            feature_keys.update(samples[0].features)
            outputs.append(output)
    spec = replace(spec, modalities=fastest, token_types=token_types)
    try:
        if len(modalities) > 1:
            compare_conversation(spec.renderer, [probes[kind][0] for kind in modalities])
    except ConfigError:
        spec = replace(spec, validate_conversation=_refuse_mixed_media)
    return spec, outputs


def _choose_path(modality: ProcessorModality, probes: list[Probe]) -> Modality:
    if probes[0].kind == "audio":  # Feature extractors work on NumPy arrays, which have no `meta` device.
        return modality
    try:
        fast_modality = build_fast_modality(probes)
    except ConfigError as error:
        generic = plan_from_headers(modality, probes)
        generic.description += f". The fast path is not used: {str(error).partition('; ')[0]}"
        return generic
    return fast_modality or plan_from_headers(modality, probes)


def _add_positions(spec: ModelSpec, config: transformers.PreTrainedConfig, outputs: list[Features]) -> ModelSpec:
    """A model whose positions are unknown is still usable in the `transformers` format, where it computes them."""
    try:
        if rope_index := RopeIndex.from_config(config):
            for output in outputs:
                rope_index(output)
            return replace(spec, compute_positions=rope_index)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        detail = f"{type(error).__name__}: {get_first_line(error)}"
        return replace(spec, megatron_format_error=f"its get_rope_index cannot be used ({detail})")
    has_mrope = "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or {})
    return replace(spec, megatron_format_error="it has M-RoPE and no get_rope_index") if has_mrope else spec


@contextmanager
def _remove_if_unsupported(
    kind: MediaKind, modalities: dict[MediaKind, ProcessorModality], options: Options
) -> Iterator[None]:
    """A model stays usable for its first kind of media if only its video or audio cannot be reproduced."""
    try:
        yield
    except UnsupportedOutputError as error:
        message = f"model type transformers cannot take {kind} with {options.checkpoint}: {error}"
        if kind == next(iter(modalities)):
            raise ConfigError(f"{message}; write a model type for it, as docs/extending.md describes") from None
        warnings.warn(message, stacklevel=1)
        del modalities[kind]


def _refuse_mixed_media(conversation: Conversation) -> None:
    if len(kinds := sorted({media.kind for media in conversation.list_input_media()})) > 1:
        raise BadSample(
            f"the processor treats {' and '.join(kinds)} in one sample differently than apart; split the sample",
            "refused by processor",
        )


def _check_processor_options(processor: transformers.ProcessorMixin, options: Options) -> None:
    """`from_pretrained` ignores an argument that no component has."""
    components = [processor, *(getattr(processor, name, None) for name in ("tokenizer", *_COMPONENTS.values()))]
    known = {*HUB_ARGUMENTS, "backend", "use_fast", "code_revision"}
    for component in filter(None, components):
        known.update(dir(component), inspect.signature(type(component)).parameters)
        known.update(getattr(getattr(component, "valid_kwargs", None), "__annotations__", ()))
    if unknown := sorted(options.processor_options.keys() - known):
        raise ConfigError(
            f"model.processor_options: {type(processor).__name__} has no setting {', '.join(unknown)}; remove it"
        )


def _choose_input_builder(kind: MediaKind, processor: transformers.ProcessorMixin, options: Options) -> InputBuilder:
    if kind == "image":
        return ImageInputBuilder(PixelRangeResizer.from_component(processor.image_processor))
    if kind == "audio":
        return AudioInputBuilder(processor.feature_extractor)
    resizer = PixelRangeResizer.from_component(processor.video_processor)
    requested = [name for name in _SAMPLING_SETTINGS if options.processor_options.get(name)]
    if "max_frames" in options.model_fields_set:
        if requested:
            raise ConfigError(f"model.max_frames and model.processor_options.{requested[0]} conflict; remove one")
        return VideoInputBuilder(options.max_frames, resizer=resizer)
    if options.processor_options.get("do_sample_frames") is False:
        raise ConfigError("model.processor_options has do_sample_frames=False; set model.max_frames to a frame count")
    return VideoInputBuilder(options.max_frames, processor.video_processor if requested else None, resizer)


def _find_marker(token: str, turn: str, template: ChatTemplate, tokenizer: transformers.PreTrainedTokenizerBase) -> str:
    """Return `token` with the added tokens that the template wraps it in, which some processors rewrite too."""
    wrappers = [re.escape(text) for text in tokenizer.get_added_vocab() if text in turn and text not in template.sample]
    wrapper = f"(?:{'|'.join(wrappers)})*" if wrappers else ""
    match = re.search(f"{wrapper}{re.escape(token)}{wrapper}", turn)
    return match[0] if match else token
