"""Decoded media in the form that a transformers processor takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
import transformers
from transformers.video_utils import VideoMetadata

from energon_mm.core.conversation import Media
from energon_mm.core.errors import BadSample
from energon_mm.core.limits import MAX_SAMPLE_MEDIA_BYTES, require_within
from energon_mm.core.media_options import FRAME_OPTIONS, PIXEL_OPTIONS, TIME_RANGE_OPTIONS
from energon_mm.media.audio import decode_clip, read_clip_header
from energon_mm.media.image import read_image_header
from energon_mm.media.image.decoders import CPU_DECODER, EncodedImage
from energon_mm.media.video import VideoHeader, read_video_header
from energon_mm.modalities.frame_sampling import sample_requested_frames
from energon_mm.modalities.recipes import VideoRecipe
from energon_mm.modalities.resizing import Fit, Resize, apply_exif_orientation
from energon_mm.models.any_processor.pixel_range import PixelRangeResizer

#: Keyword arguments of a processor call.
type Arguments = dict[str, object]


@dataclass(frozen=True)
class DecodedMedia:
    #: uint8 [3,H,W] for an image, uint8 [T,3,H,W] for a video, or a float32 waveform.
    values: torch.Tensor
    metadata: VideoMetadata | None = None
    audio_seconds: float = 0.0
    #: Whether the pixels have their final size, so that the processor must not resize them.
    is_resized: bool = False


class InputBuilder(ABC):
    #: The attribute of the processor that makes the features.
    component_name: ClassVar[str]

    @property
    @abstractmethod
    def supported_options(self) -> frozenset[str]:
        """The fields of `Media.options` that `decode_media` honors."""

    @abstractmethod
    def decode_media(self, media: Media) -> DecodedMedia: ...

    def read_header(self, media: Media) -> DecodedMedia:
        """Return the result of `decode_media` with a `meta` tensor, which has a shape and no values."""
        item = self.decode_media(media)
        return replace(item, values=item.values.to("meta"))

    @abstractmethod
    def make_probe(self, index: int) -> DecodedMedia:
        """Return synthetic input that any working processor accepts. It differs between the indices 0 and 1."""

    @abstractmethod
    def build_arguments(self, samples: Sequence[Sequence[DecodedMedia]]) -> Arguments:
        """Return the arguments for a batch, given the items of each sample."""


@dataclass(frozen=True)
class ImageInputBuilder(InputBuilder):
    component_name = "image_processor"
    resizer: PixelRangeResizer | None = None

    @property
    def supported_options(self) -> frozenset[str]:
        return PIXEL_OPTIONS if self.resizer else frozenset()

    def read_header(self, media: Media) -> DecodedMedia:
        header = read_image_header(media.data)
        if fit := self.resizer and self.resizer.compute_fit(header.height, header.width, media.options):
            return replace(make_empty_pixels(3, *fit.canvas), is_resized=True)
        return make_empty_pixels(3, header.height, header.width)

    def decode_media(self, media: Media) -> DecodedMedia:
        header = read_image_header(media.data)
        pixels = CPU_DECODER.decode(EncodedImage(media.data, header))
        fit = self.resizer and self.resizer.compute_fit(header.height, header.width, media.options)
        pixels = fit.apply(pixels, header.orientation) if fit else apply_exif_orientation(pixels, header.orientation)
        return DecodedMedia(pixels.permute(2, 0, 1), is_resized=fit is not None)

    def make_probe(self, index: int) -> DecodedMedia:
        return DecodedMedia(_make_pixels(index, 3, *((480, 640), (300, 200))[index]))

    def build_arguments(self, samples: Sequence[Sequence[DecodedMedia]]) -> Arguments:
        images = [[item.values for item in sample] for sample in samples]
        # A flat list can mean one image for each sample, and some processors for single images take no nested list.
        is_single = len(images) == 1 and len(images[0]) == 1
        return {"images": images[0] if is_single else images, "input_data_format": "channels_first"}


@dataclass(frozen=True)
class AudioInputBuilder(InputBuilder):
    component_name = "feature_extractor"
    extractor: transformers.SequenceFeatureExtractor

    @property
    def supported_options(self) -> frozenset[str]:
        return TIME_RANGE_OPTIONS

    def decode_media(self, media: Media) -> DecodedMedia:
        header, rate = read_clip_header(media), self.extractor.sampling_rate
        length = header.compute_resampled_length(rate)
        if length > (max_length := getattr(self.extractor, "n_samples", length)):
            raise BadSample(
                f"the processor would cut the clip at {max_length / rate:g} s; split it", "refused by processor"
            )
        return DecodedMedia(torch.from_numpy(decode_clip(media, header, rate)), audio_seconds=length / rate)

    def make_probe(self, index: int) -> DecodedMedia:
        return DecodedMedia(
            torch.sin(torch.arange(self.extractor.sampling_rate) * (index + 1) / 10) / 2, audio_seconds=1.0
        )

    def build_arguments(self, samples: Sequence[Sequence[DecodedMedia]]) -> Arguments:
        waveforms = [item.values.numpy() for sample in samples for item in sample]
        return {"audio": waveforms, "sampling_rate": self.extractor.sampling_rate}


@dataclass(frozen=True)
class VideoInputBuilder(InputBuilder):
    component_name = "video_processor"
    #: The number of evenly spaced frames taken from a frame list, and from a video that `sampler` does not sample.
    max_frames: int
    #: The video processor, if its own settings choose the frames.
    sampler: transformers.BaseVideoProcessor | None = None
    resizer: PixelRangeResizer | None = None

    @property
    def supported_options(self) -> frozenset[str]:
        return FRAME_OPTIONS | PIXEL_OPTIONS if self.resizer else FRAME_OPTIONS

    def read_header(self, media: Media) -> DecodedMedia:
        (header, fit, indices), is_resized = self._make_recipe(media)
        frames = make_empty_pixels(len(indices), 3, *fit.canvas)
        return replace(frames, metadata=_describe_video(header, list(indices)), is_resized=is_resized)

    def decode_media(self, media: Media) -> DecodedMedia:
        recipe, is_resized = self._make_recipe(media)
        frames = recipe.load(media)["pixels"].permute(0, 3, 1, 2)
        return DecodedMedia(frames, _describe_video(recipe.header, list(recipe.indices)), is_resized=is_resized)

    def _make_recipe(self, media: Media) -> tuple[VideoRecipe, bool]:
        """Return the recipe, and whether it resizes in the processor's place."""
        header = read_video_header(media, frame_list_fps=2)
        indices = sample_requested_frames(media, header)
        try:
            indices = indices or (
                header.sample_frame_indices(self.max_frames) if media.frames else self._sample_frames(header)
            )
        except ValueError as error:
            raise BadSample(f"the processor cannot sample its frames: {error}", "refused by processor") from error
        size = (header.height, header.width)
        fit = self.resizer and self.resizer.compute_fit(*size, media.options)
        recipe = VideoRecipe(header, fit or Fit((Resize(*size, "bicubic"),), size), indices)
        byte_count = 3 * len(indices) * math.prod(recipe.fit.canvas)
        remedy = "lower model.max_frames, or the video's `fps`, `nframes` or `min_pixels`"
        require_within(byte_count, MAX_SAMPLE_MEDIA_BYTES, "bytes of decoded frames", remedy)
        return recipe, fit is not None

    def make_probe(self, index: int) -> DecodedMedia:
        # A fixed `num_frames` needs at least as many frames to choose from.
        frame_count = max(16, getattr(self.sampler, "num_frames", None) or 0)
        header = VideoHeader(96, 128, 8.0, np.arange(frame_count) / 8)
        indices = self._sample_frames(header)
        frames = _make_pixels(index, len(indices), 3, header.height, header.width)
        return DecodedMedia(frames, _describe_video(header, indices))

    def build_arguments(self, samples: Sequence[Sequence[DecodedMedia]]) -> Arguments:
        items = [item for sample in samples for item in sample]
        # Some processors append to `frames_indices`.
        metadata = [
            replace(entry, frames_indices=[*entry.frames_indices]) for item in items if (entry := item.metadata)
        ]
        return {
            "videos": [item.values for item in items],
            "video_metadata": metadata,
            "do_sample_frames": False,
            "return_metadata": True,
        }

    def _sample_frames(self, header: VideoHeader) -> list[int]:
        if self.sampler is None:
            return list(header.sample_frame_indices(self.max_frames))
        indices = np.asarray(sample_with_processor(self.sampler, _describe_video(header, None)))
        if not len(indices):
            raise ValueError(f"it selects none of {header.frame_count} frames")
        return (
            header.find_frame_indices(indices / header.fps) if len(indices) != header.frame_count else indices.tolist()
        )


def sample_with_processor(video_processor: transformers.BaseVideoProcessor, metadata: VideoMetadata) -> list[int]:
    """Return the frame indices that the video processor's own settings select."""
    settings = {name: getattr(video_processor, name, None) for name in video_processor.valid_kwargs.__annotations__}
    return [int(index) for index in video_processor.sample_frames(metadata=metadata, **settings)]


def _describe_video(header: VideoHeader, indices: list[int] | None) -> VideoMetadata:
    return VideoMetadata(
        total_num_frames=header.frame_count,
        fps=header.fps,
        width=header.width,
        height=header.height,
        duration=header.frame_count / header.fps,
        frames_indices=indices,
    )


def make_empty_pixels(*shape: int) -> DecodedMedia:
    return DecodedMedia(torch.empty(shape, dtype=torch.uint8, device="meta"))


def _make_pixels(seed: int, *shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))
