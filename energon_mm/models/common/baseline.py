"""The parts of each family's baseline: a well-written encoder of standard libraries, which `bench` compares with.

Pillow, soundfile, soxr and PyAV read the media, and one call of the transformers processor or feature extractor makes
the features. A baseline shares the record reader and the template rendering, and computes no labels or M-RoPE.
"""

import io
import math
import re
from collections.abc import Callable, Sequence

import av
import numpy as np
import soundfile
import soxr
import torch
import transformers
from PIL import Image, ImageOps

from energon_mm.core.config import ModelConfig, VisionConfig
from energon_mm.core.conversation import Media
from energon_mm.modalities.resizing import compute_prescale

#: From a sample's rendered text and its media, to `input_ids` [1,S] and the features.
type BaselineFunction = Callable[[str, list[Media]], dict[str, torch.Tensor]]
#: Returns the indices of the frames to decode.
type FrameSelector = Callable[[transformers.video_utils.VideoMetadata], Sequence[int]]


def build_processor_baseline(
    processor: transformers.ProcessorMixin, options: ModelConfig, select_frames: FrameSelector
) -> BaselineFunction:
    """Return the baseline of a model whose processor takes all media of a sample in one call."""

    def encode_sample(text: str, media: list[Media]) -> dict[str, torch.Tensor]:
        inputs = make_text_arguments(processor.tokenizer, text)
        if images := [read_image(item, options) for item in media if item.kind == "image"]:
            inputs["images"] = images if len(images) == 1 else [images]
        if videos := [read_video(item, select_frames) for item in media if item.kind == "video"]:
            frames, metadata = zip(*videos, strict=True)
            inputs.update(videos=list(frames), video_metadata=list(metadata), do_sample_frames=False)
        if clips := [item for item in media if item.kind == "audio"]:
            sample_rate = processor.feature_extractor.sampling_rate
            inputs.update(audio=[read_waveform(clip, sample_rate) for clip in clips], sampling_rate=sample_rate)
        return dict(processor(**inputs))

    return encode_sample


def make_text_arguments(tokenizer: transformers.PreTrainedTokenizerBase, text: str) -> dict[str, object]:
    """Return the arguments of a tokenizer or processor call that give `text` at most one BOS."""
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return {"text": [text], "add_special_tokens": not has_bos, "return_tensors": "pt"}


def replace_placeholders(text: str, token: str, replacements: Sequence[str]) -> str:
    remaining = iter(replacements)
    return re.sub(re.escape(token), lambda _: next(remaining), text)


def read_image(media: Media, options: ModelConfig) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(media.data))
    ImageOps.exif_transpose(image, in_place=True)
    if isinstance(options, VisionConfig):
        height, width, _ = compute_prescale(image.height, image.width, options)
        if (width, height) != image.size:
            image = image.resize((width, height), Image.Resampling.LANCZOS)
    return image


def pad_image(image: Image.Image, size: tuple[int, int], fill: tuple[int, ...]) -> Image.Image:
    canvas = Image.new("RGB", size, fill)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


def _locate_range(media: Media, rate: float, count: int) -> tuple[int, int]:
    """Return the start and the end of the time range, as indices among `count` samples or frames."""
    start, end = media.options.start_seconds or 0, media.options.end_seconds or count / rate
    round_index = round if media.kind == "audio" else lambda index: math.ceil(index - 1e-3 * rate)
    return round_index(start * rate), min(count, round_index(end * rate))


def read_waveform(media: Media, sample_rate: int) -> np.ndarray:
    with soundfile.SoundFile(io.BytesIO(media.data)) as file:
        start, end = _locate_range(media, file_rate := file.samplerate, file.frames)
        if start:
            file.seek(start)
        waveform = file.read(end - start, dtype="float32")
    waveform = waveform.mean(axis=1) if waveform.ndim == 2 else waveform
    return waveform if file_rate == sample_rate else soxr.resample(waveform, file_rate, sample_rate)


def read_video(media: Media, select_frames: FrameSelector) -> tuple[np.ndarray, transformers.video_utils.VideoMetadata]:
    """Read as transformers does with PyAV: decode up to the last selected frame, and convert the selected ones."""
    with av.open(io.BytesIO(media.data), "r") as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        fps = float(stream.average_rate or 1)
        frame_count = stream.frames or math.floor((container.duration or 0) / av.time_base * fps + 0.5)
        start, end = _locate_range(media, fps, frame_count)
        metadata = transformers.video_utils.VideoMetadata(end - start, fps=fps, duration=(end - start) / fps)
        metadata.frames_indices = indices = list(select_frames(metadata))
        selected, frames = set(indices), {}
        for index, frame in zip(range(-start, indices[-1] + 1), container.decode(stream), strict=False):
            if index in selected:
                frames[index] = frame.to_ndarray(format="rgb24", threads=1)
    return np.stack([frames[index] for index in indices]), metadata


def read_images_or_frames(media: Media, options: ModelConfig, select_frames: FrameSelector) -> list[Image.Image]:
    if media.kind == "image":
        return [read_image(media, options)]
    return list(map(Image.fromarray, read_video(media, select_frames)[0]))


def select_uniform_frames(max_frames: int, metadata: transformers.video_utils.VideoMetadata) -> list[int]:
    frame_count = metadata.total_num_frames
    return np.linspace(0, frame_count - 1, min(max_frames, frame_count)).round().astype(int).tolist()


def select_frames_at_rate(processor: transformers.BaseVideoProcessor, fps: float, max_frames: int) -> FrameSelector:
    processor.num_frames, processor.max_frames = None, max_frames
    return lambda metadata: processor.sample_frames(metadata, fps=fps).tolist()


def concatenate_padded(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Do what `Target.padded` does, without the buffer pool."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(list(tensors))
    trailing_shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined = tensors[0].new_zeros(sum(map(len, tensors)), *trailing_shape)
    for rows, tensor in zip(joined.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        rows[tuple(map(slice, tensor.shape))] = tensor
    return joined
