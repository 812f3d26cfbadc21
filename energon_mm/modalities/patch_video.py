"""Frame sampling, pixel budgets and timestamps of Qwen-VL video."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypedDict

import numpy as np
import torch
import transformers
from pydantic import PositiveFloat, PositiveInt, model_validator

from energon_mm.core.batch import Features
from energon_mm.core.config import VisionConfig
from energon_mm.core.conversation import Media
from energon_mm.core.limits import MAX_SAMPLE_MEDIA_BYTES, require_within
from energon_mm.core.media_options import FRAME_OPTIONS, PIXEL_OPTIONS, MediaOptions
from energon_mm.media.video import VideoHeader, read_video_header
from energon_mm.modalities.base import Modality, Plan, Target
from energon_mm.modalities.frame_sampling import get_requested_frame_count
from energon_mm.modalities.patches import PatchSettings, extract_patches
from energon_mm.modalities.recipes import VideoRecipe
from energon_mm.modalities.supported_settings import QWEN_VIDEOS, Allowlist
from energon_mm.text.positions import Grid
from energon_mm.text.renderer import Placeholder


class PatchOptions(VisionConfig):
    """Options of the types that take images and video as Qwen-VL's patches."""

    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    video_fps: PositiveFloat = 2.0
    max_frames: PositiveInt | None = None

    @model_validator(mode="after")
    def _validate_pixel_range(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels is larger than max_pixels: {self.min_pixels} > {self.max_pixels}")
        return self


class SamplingSettings(TypedDict):
    """The fields of `PatchVideoModality` that come from the config and the video processor."""

    fps: float
    min_frames: int
    max_frames: int
    max_video_tokens: int | None


def read_sampling_settings(
    options: PatchOptions, video: transformers.BaseVideoProcessor, allowlist: Allowlist = QWEN_VIDEOS
) -> SamplingSettings:
    allowlist.check_component(video)
    return {
        "fps": _choose_fps(options, video, allowlist),
        "min_frames": video.min_frames,
        "max_frames": options.max_frames or video.max_frames,
        "max_video_tokens": video.max_video_tokens if video.cap_pixels_per_frame else None,
    }


def _choose_fps(options: PatchOptions, video: transformers.BaseVideoProcessor, allowlist: Allowlist) -> float:
    """`video_fps`, where the config sets it, replaces the checkpoint's frame sampling."""
    if "video_fps" in options.model_fields_set:
        return options.video_fps
    # Qwen2-VL's defaults leave the sampling to the caller. Qwen3-VL's processor samples unless that is disabled.
    defaults = type(video)
    sampling = allowlist.extend(num_frames=(None,), do_sample_frames=(True, defaults.do_sample_frames))
    if (default_fps := getattr(defaults, "fps", None)) and not video.fps:
        sampling = sampling.extend(fps=(default_fps,))
    sampling.check_component(video, "set model.video_fps to sample at a fixed rate, or use model type transformers")
    return video.fps or options.video_fps


class VideoItem(TypedDict):
    #: uint8 [T,H,W,3].
    pixels: torch.Tensor
    #: The duration of one time step, which is `temporal_patch_size` sampled frames.
    step_seconds: float


@dataclass(eq=False, kw_only=True)
class PatchVideoModality(Modality[VideoRecipe, VideoItem]):
    """Qwen2-VL and Qwen2.5-VL video: `pixel_values_videos`, `video_grid_thw`, and for 2.5 `second_per_grid_ts`."""

    supported_options = FRAME_OPTIONS | PIXEL_OPTIONS

    settings: PatchSettings
    placeholder: Placeholder
    encoder: str
    name: str = "videos"
    fps: float
    min_frames: int
    max_frames: int
    #: Qwen2.5-VL's time positions are proportional to seconds. The others count steps.
    positions_per_second: float | None = None
    #: The processor's `max_video_tokens`, if it has `cap_pixels_per_frame`.
    max_video_tokens: int | None = None

    def plan(self, media: Media) -> Plan[VideoRecipe]:
        header, options = read_video_header(media, self.fps), media.options
        plan = self._plan_frames(header, self._select_frames(media, header), options)
        if options.min_pixels:
            byte_count = 3 * len(plan.recipe.indices) * math.prod(plan.recipe.fit.canvas)
            require_within(byte_count, MAX_SAMPLE_MEDIA_BYTES, "bytes of resized frames", "lower `min_pixels`")
        return replace(plan, size=header.byte_count)

    def _select_frames(self, media: Media, header: VideoHeader) -> Sequence[int]:
        total, fps = header.frame_count, media.options.fps
        if (count := get_requested_frame_count(media, header)) is not None:
            depth = self.settings.temporal_patch_size
            count = max(1, round(count / depth)) * depth  # As qwen-vl-utils rounds it.
        elif media.frames and total <= self.max_frames and (fps or header.fps) >= header.fps:
            count = total  # A list of frames is a sampling already.
        else:
            sample_rate = fps or (header.fps if media.frames else self.fps)
            count = self._round_frame_count(
                min(max(total / header.fps * sample_rate, self.min_frames), self.max_frames, total)
            )
        return (
            range(total)
            if count >= total
            else header.find_frame_indices(self._spread_frames(count, total) / header.fps)
        )

    def _round_frame_count(self, count: float) -> int:
        depth = self.settings.temporal_patch_size
        return int(count // depth * depth) or 1

    def _spread_frames(self, count: int, total: int) -> np.ndarray:
        """Return the processor's selection, which assumes a constant frame rate."""
        return torch.arange(0, total, total / count).int().numpy()[:count]

    def _plan_frames(self, header: VideoHeader, indices: Sequence[int], options: MediaOptions) -> Plan[VideoRecipe]:
        settings = self.settings.override_pixel_range(options)
        max_pixels = min(self._compute_max_pixels(settings, len(indices)), options.max_pixels or math.inf)
        fit = replace(settings, max_pixels=int(max_pixels)).compute_fit(header.height, header.width)
        rows, columns = settings.count_cells(fit)
        step_count = -(-len(indices) // settings.temporal_patch_size)
        rate = self.positions_per_second
        step_size = 1.0 if rate is None else float(rate * np.float32(self._compute_step_seconds(header, indices)))
        grid = Grid(step_count, rows, columns, step_size)
        return Plan((step_count * rows * columns,), VideoRecipe(header, fit, indices), grids=(grid,))

    def _compute_max_pixels(self, settings: PatchSettings, frame_count: int) -> int:
        """Return the budget of one frame. Here `max_video_tokens` is for the whole video."""
        if self.max_video_tokens is None:
            return settings.max_pixels
        total_pixels = int(self.max_video_tokens * settings.cell_size * settings.cell_size * 0.9)
        return _clamp_frame_pixels(
            settings, settings.max_pixels, total_pixels * settings.temporal_patch_size // frame_count
        )

    def _compute_step_seconds(self, header: VideoHeader, indices: Sequence[int]) -> float:
        return self.settings.temporal_patch_size / (len(indices) / header.frame_count * header.fps)

    def load(self, media: Media, plan: Plan[VideoRecipe]) -> VideoItem:
        step_seconds = self._compute_step_seconds(plan.recipe.header, plan.recipe.indices)
        return {"pixels": plan.recipe.load(media)["pixels"], "step_seconds": step_seconds}

    def finish(self, items: Sequence[VideoItem], target: Target) -> Features:
        values, grids = extract_patches([item["pixels"] for item in items], self.settings, target)
        features = {"pixel_values_videos": values, "video_grid_thw": grids}
        if self.positions_per_second is not None:
            seconds = torch.tensor([item["step_seconds"] for item in items])
            features["second_per_grid_ts"] = seconds.to(target.device, non_blocking=True)
        return features


@dataclass(eq=False, kw_only=True)
class TimestampedVideoModality(PatchVideoModality):
    """Qwen3-VL video: each step is a grid that follows its timestamp as text, and all frames share one pixel budget."""

    #: A limit on each frame, in addition to the budget of the whole video.
    max_frame_pixels: int | None = None

    def _round_frame_count(self, count: float) -> int:
        return int(count)

    def _spread_frames(self, count: int, total: int) -> np.ndarray:
        return np.linspace(0, total - 1, count).round()

    def _compute_max_pixels(self, settings: PatchSettings, frame_count: int) -> int:
        """Return the budget of the whole video. Here `max_video_tokens` is for one frame."""
        if self.max_video_tokens is None:
            return settings.max_pixels
        frame_pixels = self.max_video_tokens * settings.cell_size**2
        return frame_count * _clamp_frame_pixels(settings, frame_pixels, settings.max_pixels // frame_count)

    def _plan_frames(self, header: VideoHeader, indices: Sequence[int], options: MediaOptions) -> Plan[VideoRecipe]:
        settings, depth = self.settings, self.settings.temporal_patch_size
        step_count = -(-len(indices) // depth)
        padded_count = step_count * depth
        # A file's own bounds replace those on one frame. The whole video's budget yields only to its `min_pixels`.
        max_pixels = settings.max_pixels if options.max_pixels else self._compute_max_pixels(settings, len(indices))
        min_pixels = settings.min_pixels
        if max_frame_pixels := options.max_pixels or self.max_frame_pixels:
            max_pixels = min(max_pixels, max_frame_pixels * padded_count)
            min_pixels = min(min_pixels, max_pixels)
        if options.min_pixels:
            min_pixels = options.min_pixels * padded_count
            max_pixels = max(max_pixels, min_pixels)
        settings = replace(settings, min_pixels=min_pixels, max_pixels=max_pixels)
        upscale = max(1, settings.cell_size / min(header.height, header.width))
        fit = settings.compute_fit(int(header.height * upscale), int(header.width * upscale), padded_count)
        rows, columns = settings.count_cells(fit)
        seconds = [header.get_timestamp_seconds(indices[min(index, len(indices) - 1)]) for index in range(padded_count)]
        timestamps = [(seconds[start] + seconds[start + depth - 1]) / 2 for start in range(0, padded_count, depth)]
        text = "".join(f"<{timestamp:.1f} seconds>{self.placeholder.marker}" for timestamp in timestamps)
        grids = [Grid(1, rows, columns)] * step_count
        return Plan([rows * columns] * step_count, VideoRecipe(header, fit, indices), text, grids)


def _clamp_frame_pixels(settings: PatchSettings, *limits: int) -> int:
    return max(min(limits), int(settings.min_pixels * 1.05))
