"""The sections of a config file. docs/configuration.md describes each key."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    model_validator,
)

#: The suffixes of the options whose value is a directory, a file or a hub id.
LOCATION_SUFFIXES = ("checkpoint", "chat_template")

type BoxFormatName = Literal["plain", "qwen", "qwen_pixels", "internvl", "glm", "gemma", "llava"]
#: A function, or `FILE.py:NAME`, or `MODULE:NAME`.
type FunctionReference = str | Callable[..., object]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ModelConfig(Section):
    """Options of every model type. A type adds its own in a subclass."""

    #: `load_config` infers it from the checkpoint if the config leaves it out.
    type: str
    checkpoint: str
    system_prompt: str | None = None
    chat_template: str | None = None
    train_after_stop: bool = False
    box_format: BoxFormatName | None = None
    trust_remote_code: bool = False
    image_token_id: int | None = None
    audio_token_id: int | None = None
    video_token_id: int | None = None
    modality_names: dict[str, str] = {}
    encoder_names: dict[str, str] = {}
    _type_reason: str | None = PrivateAttr(None)

    def with_type_reason(self, reason: str) -> Self:
        """Return a copy which records why its `type` was inferred."""
        clone = self.model_copy()
        clone._type_reason = reason
        return clone

    def get_type_reason(self) -> str | None:
        """Return why `type` was inferred, or None if the config sets it."""
        return self._type_reason


class VisionConfig(ModelConfig):
    """Options of every type whose image features this package makes."""

    scaled_jpeg_decoding: bool = False
    image_scale: float = Field(1.0, gt=0)
    image_longest_side: tuple[PositiveInt, PositiveInt] | None = None


class DataConfig(Section):
    path: str
    batch_size: PositiveInt = 1
    workers: NonNegativeInt = 4
    shuffle_buffer: NonNegativeInt = 100
    seed: int = 0
    max_drop_rate: float = Field(0.05, ge=0, le=1)
    decode_jpeg_on_device: bool = False


class SequenceConfig(Section):
    max_length: int = Field(4096, ge=2)
    packing: bool = False
    balance_cost: bool = True
    pad_to_multiple_of: PositiveInt = 1
    overlong: Literal["drop", "truncate"] = "drop"

    @model_validator(mode="after")
    def _validate_padding(self) -> Self:
        if self.max_length % self.pad_to_multiple_of:
            raise ValueError(
                f"max_length {self.max_length} must be a multiple of pad_to_multiple_of {self.pad_to_multiple_of}"
            )
        return self


class AugmentationConfig(Section):
    image: FunctionReference | None = None
    audio: FunctionReference | None = None


class Config(Section):
    model: SerializeAsAny[ModelConfig]
    data: DataConfig
    sequence: SequenceConfig = Field(default_factory=lambda: SequenceConfig.model_validate({}))
    batch_format: Literal["megatron", "transformers"] = "megatron"
    objective: Literal["sft", "preference"] = "sft"
    augmentation: AugmentationConfig = AugmentationConfig()

    def copy_with(self, section: Literal["data", "sequence"], **values: object) -> Self:
        """Return a copy with `values` set in `section`. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
