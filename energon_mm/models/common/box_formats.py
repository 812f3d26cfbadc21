"""The box syntax that each architecture was trained on."""

from energon_mm.core.config import BoxFormatName, ModelConfig
from energon_mm.models.common.checkpoints import load_part
from energon_mm.text.boxes import BOX_FORMATS, BoxFormat

#: The `model_type` in transformers of each architecture whose format is not `plain`.
_ARCHITECTURES_BY_FORMAT: dict[BoxFormatName, str] = {
    "qwen": "qwen2_vl qwen3_vl qwen3_vl_moe qwen3_omni_moe qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp",
    "qwen_pixels": "qwen2_5_vl qwen2_5_omni",
    "internvl": "internvl",
    "glm": "glm4v glm4v_moe glm46v",
    "gemma": "gemma4 gemma4_unified",
    "llava": "llava llava_next llava_next_video llava_onevision vipllava",
}


def find_box_format(options: ModelConfig) -> BoxFormat:
    if options.box_format:
        return BOX_FORMATS[options.box_format]
    architecture = load_part("Config", options).model_type
    names = (name for name, known in _ARCHITECTURES_BY_FORMAT.items() if architecture in known.split())
    return BOX_FORMATS[next(names, "plain")]
