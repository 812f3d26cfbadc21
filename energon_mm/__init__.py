"""Image, audio and video conversations to packed, resumable Megatron batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from energon_mm.core.errors import BadSample, ConfigError, DataError

if TYPE_CHECKING:
    from energon_mm.data.loader import build_loader
    from energon_mm.data.pretrained_encoders import load_encoders
    from energon_mm.data.task_encoder import MultimodalTaskEncoder
    from energon_mm.pipeline.config_file import load_config
    from energon_mm.pipeline.sample_losses import sum_sample_losses
    from energon_mm.samples import Qwen2VLSample, RecordSample, StreamSample, VisionAudioQASample
    from energon_mm.text.template import infer_stop_tokens

__all__ = [
    "BadSample",
    "ConfigError",
    "DataError",
    "MultimodalTaskEncoder",
    "Qwen2VLSample",
    "RecordSample",
    "StreamSample",
    "VisionAudioQASample",
    "build_loader",
    "infer_stop_tokens",
    "load_config",
    "load_encoders",
    "sum_sample_losses",
]

# These need torch, which takes seconds to import, so they load on first use.
_MODULES_BY_NAME = {
    "MultimodalTaskEncoder": "data.task_encoder",
    "Qwen2VLSample": "samples",
    "RecordSample": "samples",
    "StreamSample": "samples",
    "VisionAudioQASample": "samples",
    "build_loader": "data.loader",
    "infer_stop_tokens": "text.template",
    "load_config": "pipeline.config_file",
    "load_encoders": "data.pretrained_encoders",
    "sum_sample_losses": "pipeline.sample_losses",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
