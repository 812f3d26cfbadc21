"""The user's augmentation of images and audio. It runs before planning, so it may change a size or a duration."""

import io
import pkgutil
import runpy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import soundfile
import torch
from PIL import Image

from energon_mm.core.config import AugmentationConfig, FunctionReference
from energon_mm.core.conversation import Conversation, Media
from energon_mm.core.errors import BadSample, ConfigError, add_error_context
from energon_mm.media.audio import decode_clip, read_clip_header
from energon_mm.media.image import decode_image, read_image_header
from energon_mm.modalities.resizing import apply_exif_orientation


class Augmenter:
    """The functions draw from the global random generators, which the caller seeds."""

    def __init__(self, config: AugmentationConfig) -> None:
        references = {"image": config.image, "audio": config.audio}
        self._functions = {kind: _load_function(kind, value) for kind, value in references.items() if value is not None}
        #: The name of each function, without its location.
        self.names = {kind: _get_name(value) for kind, value in references.items()}

    def __bool__(self) -> bool:
        return bool(self._functions)

    def __call__(self, conversation: Conversation) -> Conversation:
        """Return `conversation` with uncompressed, augmented media. Both answers of a pair get the same result."""

        def augment_media(media: Media) -> Media:
            # A crop or a flip would move the objects away from their boxes.
            if media.kind not in self._functions or (media.kind == "image" and conversation.boxes):
                return media
            with add_error_context(media.name):
                return self._augment_image(media) if media.kind == "image" else self._augment_audio(media)

        return conversation.map_turn_media(augment_media)

    def _augment_image(self, media: Media) -> Media:
        image = self._functions["image"](Image.fromarray(decode_oriented_image(media.data).numpy()))
        if not isinstance(image, Image.Image) or 0 in image.size:
            raise ConfigError(f"augmentation.image must return a PIL image with pixels, not {repr(image)[:60]}")
        if image.mode not in ("RGB", "RGBA", "L"):
            raise ConfigError(f"augmentation.image returned an image in mode {image.mode}; return one in RGB")
        image.save(file := io.BytesIO(), "TIFF", exif=b"")
        return replace(media, content=file.getvalue())

    def _augment_audio(self, media: Media) -> Media:
        header = read_clip_header(media)
        result = self._functions["audio"](decode_clip(media, header, header.sample_rate), header.sample_rate)
        waveform = np.asarray(result) if isinstance(result, np.ndarray | torch.Tensor) else None
        if waveform is None or waveform.ndim != 1 or waveform.dtype.kind != "f" or not np.isfinite(waveform).all():
            raise ConfigError(
                f"augmentation.audio must return finite float samples with one axis, not {repr(result)[:60]}"
            )
        if not len(waveform):
            raise BadSample("augmentation.audio returned no samples", "broken media")
        soundfile.write(file := io.BytesIO(), waveform.astype(np.float32), header.sample_rate, "FLOAT", format="WAV")
        options = replace(media.options, start_seconds=None, end_seconds=None)
        return replace(media, content=file.getvalue(), options=options)


def decode_oriented_image(data: bytes) -> torch.Tensor:
    """Return uint8 [H,W,3] at full size, after the EXIF rotation."""
    header = read_image_header(data)
    return apply_exif_orientation(torch.from_numpy(decode_image(data, header)), header.orientation)


def _load_function(kind: str, reference: FunctionReference) -> Callable[..., object]:
    if callable(reference):
        return reference
    location, _, name = reference.rpartition(":")
    try:
        function = runpy.run_path(location)[name] if location.endswith(".py") else pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, KeyError, ValueError, OSError) as error:
        raise ConfigError(
            f"augmentation.{kind}: cannot load {reference} ({error!r}); write FILE.py:NAME or MODULE:NAME"
        ) from error
    if not callable(function):
        raise ConfigError(f"augmentation.{kind}: {reference} is not callable; write FILE.py:NAME or MODULE:NAME")
    return function


def _get_name(reference: FunctionReference | None) -> str | None:
    if callable(reference):
        return getattr(reference, "__name__", type(reference).__name__)
    return reference and reference.rpartition(":")[2]
