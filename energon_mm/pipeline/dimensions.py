"""The dimensions of a checkpoint's transformers, read from config keys that many architectures share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from energon_mm.core.config import ModelConfig
from energon_mm.core.errors import ConfigError
from energon_mm.models.common.checkpoints import load_part, read_checkpoint_config

type ConfigSection = Mapping[str, object]

_LANGUAGE_SECTIONS = ("text_config", "llm_config", "language_config", "decoder_config")
_VISION_SECTIONS = ("vision_config", "vit_config", "backbone_config")
_AUDIO_SECTIONS = ("audio_config", "audio_encoder_config", "sound_config", "encoder_config")
_WIDTH_KEYS = ("embed_dim", "hidden_size", "d_model", "hidden_dim", "n_embd", "width")
_LAYER_KEYS = ("encoder_layers", "num_hidden_layers", "depth", "num_layers", "conf_num_hidden_layers", "n_layer")
_FEED_FORWARD_KEYS = ("intermediate_size", "encoder_ffn_dim", "ffn_dim", "ffn_hidden_size", "mlp_dim")
#: The side of the square of patches that one token stands for, and its reciprocal.
_MERGE_KEYS = ("spatial_merge_size", "scale_factor", "pooling_kernel_size", "downsample_factor")
_SHUFFLE_KEYS = ("downsample_ratio", "pixel_shuffle_ratio")
_MEL_FRAMES_PER_SECOND = 100


@dataclass(frozen=True)
class TransformerDimensions:
    #: The parameters that one position is multiplied by, so without the embedding table and inactive experts.
    parameter_count: float
    attention_width: float
    #: The layers that attend to the whole sequence, and those that attend to `window_length` positions.
    global_layer_count: int
    local_layer_count: int = 0
    window_length: float = 0
    #: An encoder's positions for each token of an image, or for each second of audio.
    positions_per_unit: float = 1
    #: The positions of one tile or audio window, if the encoder's input has a fixed size.
    fixed_length: int | None = None


class ModelDimensions(NamedTuple):
    """The defaults are a 7B language model, ViT-L with 2x2 merged patches, and Whisper large."""

    language: TransformerDimensions = TransformerDimensions(7e9, 4096, 32)
    vision: TransformerDimensions = TransformerDimensions(0.3e9, 1024, 24, positions_per_unit=4)
    audio: TransformerDimensions = TransformerDimensions(0.63e9, 1280, 32, positions_per_unit=50, fixed_length=1500)


def read_model_dimensions(options: ModelConfig) -> ModelDimensions:
    """Return the dimensions of the checkpoints in `options`, with the default for each part that has none."""
    config = _read_config(options, "checkpoint")
    vision, audio = (
        _read_config(options, key) if getattr(options, key, None) else None
        for key in ("vision_checkpoint", "audio_checkpoint")
    )
    return parse_model_dimensions(config, vision, audio)


def parse_model_dimensions(
    config: ConfigSection, vision_config: ConfigSection | None = None, audio_config: ConfigSection | None = None
) -> ModelDimensions:
    """`vision_config` and `audio_config` are those of separate checkpoints, which may hold only the encoder."""
    language = _find_section(config, _LANGUAGE_SECTIONS) or config
    vision = _find_section(vision_config or config, _VISION_SECTIONS) or vision_config or {}
    audio = _find_section(audio_config or config, _AUDIO_SECTIONS) or audio_config or {}
    defaults = ModelDimensions()
    return ModelDimensions(
        _parse_language(language) or defaults.language,
        _parse_vision({**_select(config, _MERGE_KEYS + _SHUFFLE_KEYS), **vision}) or defaults.vision,
        _parse_audio(audio) or defaults.audio,
    )


def _read_config(options: ModelConfig, key: str) -> ConfigSection:
    """A config.json omits the values that equal its class's defaults, so the class is preferred to the file."""
    try:
        return load_part("Config", options, key).to_dict()
    except ConfigError:
        try:
            return read_checkpoint_config(getattr(options, key))
        except ConfigError:  # A tokenizer and a processor are enough to load data.
            return {}


def _find_section(config: ConfigSection, names: tuple[str, ...]) -> ConfigSection | None:
    return next((section for section in _iter_sections(config, names) if _get_number(section, *_WIDTH_KEYS)), None)


def _iter_sections(config: ConfigSection, names: tuple[str, ...]) -> Iterator[ConfigSection]:
    """Yield the sections with one of `names`, level by level. Those that generate speech or images are skipped."""
    sections = {
        key: value for key, value in config.items() if isinstance(value, Mapping) and not str(key).startswith("talker")
    }
    yield from (sections[name] for name in names if name in sections)
    for section in sections.values():
        yield from _iter_sections(section, names)


def _select(section: ConfigSection, keys: tuple[str, ...]) -> ConfigSection:
    return {key: section[key] for key in keys if key in section}


def _get_number(section: ConfigSection, *keys: str) -> float:
    """Return the first positive value of `keys`, or 0. A list, by layer or by axis, counts as its mean."""
    for key in keys:
        values = value if isinstance(value := section.get(key), list | tuple) else [value]
        numbers = [number for number in values if isinstance(number, int | float) and number > 0]
        if numbers:
            return sum(numbers) / len(numbers)
    return 0


def _parse_transformer(section: ConfigSection, is_gated: bool) -> TransformerDimensions | None:
    width, layer_count = _get_number(section, *_WIDTH_KEYS), round(_get_number(section, *_LAYER_KEYS))
    if not width or not layer_count:
        return None
    head_count = _get_number(section, "num_attention_heads") or 1
    attention_width = head_count * _get_number(section, "head_dim") if head_count > 1 else 0
    attention_width = attention_width or width
    key_width = attention_width * (_get_number(section, "num_key_value_heads") or head_count) / head_count
    feed_forward_width = _get_number(section, *_FEED_FORWARD_KEYS) or width * (_get_number(section, "mlp_ratio") or 4)
    if expert_count := _get_number(section, "num_experts_per_tok", "moe_topk", "moe_k"):
        expert_width = _get_number(section, "moe_intermediate_size") or feed_forward_width
        feed_forward_width = (expert_count + _get_number(section, "n_shared_experts")) * expert_width
        feed_forward_width += _get_number(section, "shared_expert_intermediate_size")
    layer_size = width * (2 * attention_width + 2 * key_width + (3 if is_gated else 2) * feed_forward_width)
    return TransformerDimensions(layer_count * layer_size, attention_width, layer_count)


def _parse_language(section: ConfigSection) -> TransformerDimensions | None:
    if (dimensions := _parse_transformer(section, is_gated=True)) is None:
        return None
    output_layer_size = _get_number(section, "vocab_size") * _get_number(section, *_WIDTH_KEYS)
    dimensions = replace(dimensions, parameter_count=dimensions.parameter_count + output_layer_size)
    if not isinstance(layer_types := section.get("layer_types"), list):
        return dimensions
    # The other types, such as linear attention, cost the same for each token.
    return replace(
        dimensions,
        global_layer_count=layer_types.count("full_attention"),
        local_layer_count=layer_types.count("sliding_attention") + layer_types.count("chunked_attention"),
        window_length=_get_number(section, "sliding_window", "attention_chunk_size"),
    )


def _parse_vision(section: ConfigSection) -> TransformerDimensions | None:
    if (dimensions := _parse_transformer(section, is_gated=section.get("hidden_act") == "silu")) is None:
        return None
    merge_size = _get_number(section, *_MERGE_KEYS) or 1 / (_get_number(section, *_SHUFFLE_KEYS) or 1)
    dimensions = replace(dimensions, positions_per_unit=merge_size**2)
    image_size, patch_size = _get_number(section, "image_size"), _get_number(section, "patch_size")
    # Encoders of any resolution may have an `image_size` too.
    is_variable = any(section.get(key) for key in ("rope_parameters", "rope_theta", "spatial_merge_size"))
    if image_size >= patch_size > 0 and not is_variable:
        return replace(dimensions, fixed_length=int(image_size // patch_size) ** 2)
    if isinstance(global_layers := section.get("fullatt_block_indexes"), list | tuple) and patch_size:
        return replace(
            dimensions,
            global_layer_count=len(global_layers),
            local_layer_count=max(0, dimensions.global_layer_count - len(global_layers)),
            window_length=(_get_number(section, "window_size") / patch_size) ** 2,
        )
    return dimensions


def _parse_audio(section: ConfigSection) -> TransformerDimensions | None:
    if (dimensions := _parse_transformer(section, is_gated=False)) is None:
        return None
    rate = _MEL_FRAMES_PER_SECOND / (_get_number(section, "subsampling_factor") or 2)
    dimensions = replace(dimensions, positions_per_unit=rate)
    if window_length := _get_number(section, "n_window"):  # Attention in blocks, with no padding.
        layer_count = dimensions.global_layer_count
        return replace(dimensions, global_layer_count=0, local_layer_count=layer_count, window_length=window_length)
    return replace(dimensions, fixed_length=int(_get_number(section, "max_source_positions")) or None)
