"""The base of the audio modalities. Workers send the waveform, and spectrograms are computed on the device."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import torch
import transformers

from energon_mm.core.conversation import Media
from energon_mm.core.media_options import TIME_RANGE_OPTIONS
from energon_mm.media.audio import AudioHeader, decode_clip, read_clip_header
from energon_mm.modalities.base import Modality, Plan, Preview
from energon_mm.text.renderer import Placeholder


class AudioItem(TypedDict):
    #: float32 [samples], at the extractor's sample rate.
    waveform: torch.Tensor
    #: The extractor's output, if it runs in the worker.
    values: NotRequired[torch.Tensor]


@dataclass(eq=False, kw_only=True)
class AudioModality(Modality[AudioHeader, AudioItem]):
    """Each clip is one or more runs of placeholders."""

    supported_options = TIME_RANGE_OPTIONS

    extractor: transformers.SequenceFeatureExtractor
    placeholder: Placeholder
    name: str = "audios"
    encoder: str = "whisper_encoder"
    filler: str | None = None

    @abstractmethod
    def count_tokens(self, sample_count: int) -> list[int]:
        """Return the length of each run of placeholders, for a clip of `sample_count` samples."""

    def plan(self, media: Media) -> Plan[AudioHeader]:
        header = read_clip_header(media)
        counts = self.count_tokens(header.compute_resampled_length(self.extractor.sampling_rate))
        text = self.placeholder.marker * len(counts) if len(counts) > 1 else None
        return Plan(
            counts, header, text, size=header.byte_count, audio_seconds=header.sample_count / header.sample_rate
        )

    def load(self, media: Media, plan: Plan[AudioHeader]) -> AudioItem:
        return {"waveform": torch.from_numpy(decode_clip(media, plan.recipe, self.extractor.sampling_rate))}

    def preview(self, media: Media, item: AudioItem) -> Preview:
        return item["waveform"], self.extractor.sampling_rate


def split_length(length: int, chunk_length: int) -> list[int]:
    """Return the lengths of consecutive chunks, of which only the last may be shorter than `chunk_length`."""
    return [min(chunk_length, length - start) for start in range(0, length, chunk_length)]
