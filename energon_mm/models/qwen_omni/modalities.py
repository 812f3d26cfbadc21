"""The images, video and audio of Qwen's omni models."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

import numpy as np
import torch
import transformers

from energon_mm.core.batch import Features
from energon_mm.core.conversation import Conversation, Media
from energon_mm.core.errors import BadSample
from energon_mm.core.media_options import MediaOptions
from energon_mm.core.transformers_internals import count_audio_tokens
from energon_mm.media.audio import AudioHeader
from energon_mm.modalities.audio import AudioItem, AudioModality
from energon_mm.modalities.base import Plan, Target
from energon_mm.modalities.mel import LogMel
from energon_mm.modalities.patch_video import PatchVideoModality, VideoItem
from energon_mm.modalities.patches import PatchImageModality, PatchSettings
from energon_mm.modalities.recipes import ImageRecipe, PixelItem, VideoRecipe
from energon_mm.text.renderer import Placeholder


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class AudioTrack(Media):
    """The audio of `video`. Its placeholders are in the text of that video."""

    video: Media

    @property
    def decoding_key(self) -> Hashable:
        return "track", self.video.decoding_key


def add_audio_tracks(conversation: Conversation) -> Conversation:
    """Return `conversation` with each video followed by its `AudioTrack`."""
    turns = []
    for turn in conversation.turns:
        parts: list[str | Media] = []
        for part in turn.parts:
            parts.append(part)
            if isinstance(part, Media) and part.kind == "video":
                time_range = MediaOptions(part.options.start_seconds, part.options.end_seconds)
                parts.append(AudioTrack("audio", part.name, part.content, part.tagged, options=time_range, video=part))
        turns.append(replace(turn, parts=tuple(parts)))
    return replace(conversation, turns=tuple(turns))


class OmniImageModality(PatchImageModality):
    def get_position_inputs(self, plans: Sequence[Plan[ImageRecipe]], items: Sequence[PixelItem]) -> Features:
        return {"image_grid_thw": torch.tensor([_count_patches(plan, self.settings) for plan in plans])}


@dataclass(eq=False, kw_only=True)
class OmniVideoModality(PatchVideoModality):
    """`pixel_values_videos`, `video_grid_thw`, `video_second_per_grid`, and with `audio`, `use_audio_in_video`."""

    processor: transformers.ProcessorMixin
    #: Set if each video's placeholders are interleaved with those of its audio track.
    audio: OmniAudioModality | None = None

    def __post_init__(self) -> None:
        # A track is planned right after its video.
        self.plan_with_audio = lru_cache(1)(self._plan_with_audio)

    def plan(self, media: Media) -> Plan[VideoRecipe]:
        return super().plan(media) if self.audio is None else self.plan_with_audio(media, self.audio)[0]

    def _plan_with_audio(self, media: Media, audio: OmniAudioModality) -> tuple[Plan[VideoRecipe], Plan[AudioHeader]]:
        if media.frames:
            raise BadSample("a list of frames has no audio track, which model.use_audio_in_video needs", "broken media")
        video_plan, audio_plan, processor = super().plan(media), audio.plan_clip(media), self.processor
        step_seconds = self._compute_step_seconds(video_plan.recipe.header, video_plan.recipe.indices)
        video_inputs = {
            "video_grid_thw": np.array([_count_patches(video_plan, self.settings)]),
            "video_second_per_grid": [step_seconds],
        }
        expansion = processor.replace_video_with_audio_token(
            *(video_inputs, 0, {"num_audio_tokens": audio_plan.counts}, 0),
            position_id_per_seconds=processor.position_id_per_seconds,
            seconds_per_chunk=processor.seconds_per_chunk,
        )
        video_token, audio_token = self.placeholder.token, audio.placeholder.token
        tokens = re.findall(f"{re.escape(video_token)}|{re.escape(audio_token)}", expansion)
        runs = [(token, len(list(run))) for token, run in groupby(tokens)]
        text = processor.audio_bos_token + "".join(token for token, _ in runs) + processor.audio_eos_token
        return (
            replace(
                video_plan,
                counts=[count for token, count in runs if token == video_token],
                text=self.placeholder.marker.replace(video_token, text),
            ),
            replace(audio_plan, counts=[count for token, count in runs if token == audio_token], text=""),
        )

    def get_position_inputs(self, plans: Sequence[Plan[VideoRecipe]], items: Sequence[VideoItem]) -> Features:
        grids = torch.tensor([_count_patches(plan, self.settings) for plan in plans])
        return {"video_grid_thw": grids, **self._describe_timing(items)}

    def finish(self, items: Sequence[VideoItem], target: Target) -> Features:
        timing = {
            key: value.to(target.device, non_blocking=True) for key, value in self._describe_timing(items).items()
        }
        return super().finish(items, target) | timing

    def _describe_timing(self, items: Sequence[VideoItem]) -> Features:
        seconds = {"video_second_per_grid": torch.tensor([item["step_seconds"] for item in items])}
        return seconds if self.audio is None else {**seconds, "use_audio_in_video": torch.tensor(True)}


class OmniAudioModality(AudioModality):
    """`input_features` [M,mels,T] and `feature_attention_mask` [M,T], with one row for each clip or audio track."""

    def __init__(self, processor: transformers.ProcessorMixin, placeholder: Placeholder, is_padded: bool) -> None:
        """`is_padded` tells whether the processor pads each clip to the extractor's window, and cuts it there."""
        super().__init__(extractor=processor.feature_extractor, placeholder=placeholder, encoder="audio_encoder")
        self._processor, self._is_padded, self._mel = processor, is_padded, LogMel(self.extractor)
        #: Returns the plan of a video's `AudioTrack`.
        self.plan_track: Callable[[Media], Plan[AudioHeader]] = self.plan_clip

    def count_tokens(self, sample_count: int) -> list[int]:
        rate, min_count = self.extractor.sampling_rate, self.extractor.n_fft
        max_count = self.extractor.n_samples if self._is_padded else sample_count
        if sample_count > max_count:
            raise BadSample(
                f"the processor would cut the clip at {max_count / rate:g} s; split it", "refused by processor"
            )
        if sample_count < min_count:
            raise BadSample(f"the clip is shorter than one frame of {min_count / rate:g} s", "refused by processor")
        return [count_audio_tokens(self._processor, sample_count)]

    def plan_clip(self, media: Media) -> Plan[AudioHeader]:
        return super().plan(media)

    def plan(self, media: Media) -> Plan[AudioHeader]:
        return self.plan_track(media.video) if isinstance(media, AudioTrack) else self.plan_clip(media)

    def load(self, media: Media, plan: Plan[AudioHeader]) -> AudioItem:
        item = super().load(media, plan)
        if not self._is_padded:  # The last frame depends on how the extractor itself pads the clip.
            output = self.extractor(item["waveform"].numpy(), **self._processor.audio_kwargs, return_tensors="pt")
            item["values"] = output["input_features"][0]
        return item

    def get_position_inputs(self, plans: Sequence[Plan[AudioHeader]], items: Sequence[AudioItem]) -> Features:
        return {"audio_seqlens": torch.tensor([self._count_frames(item) for item in items])}

    def finish(self, items: Sequence[AudioItem], target: Target) -> Features:
        if self._is_padded:
            features = self._mel.compute_windows([item["waveform"] for item in items], target)
        else:
            features = target.padded([item["values"][None] for item in items])
        frame_counts = target.integers([self._count_frames(item) for item in items])
        mask = torch.arange(features.shape[2], device=target.device) < frame_counts[:, None]
        return {"input_features": features, "feature_attention_mask": mask.int()}

    def _count_frames(self, item: AudioItem) -> int:
        return -(-len(item["waveform"]) // self._mel.hop_length) if self._is_padded else item["values"].shape[1]


def _count_patches(plan: Plan, settings: PatchSettings) -> list[int]:
    steps, rows, columns, _ = plan.grids[0]
    return [steps, rows * settings.merge_size, columns * settings.merge_size]
