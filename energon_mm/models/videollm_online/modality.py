"""The frames of a live stream: images, video, or precomputed embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict, final

import numpy as np
import torch

from energon_mm.core.batch import Features
from energon_mm.core.conversation import Media, require_frames
from energon_mm.core.errors import BadSample, DataError
from energon_mm.core.media_options import FRAME_OPTIONS
from energon_mm.media.decoding import make_media_error
from energon_mm.media.embeddings import read_embeddings
from energon_mm.media.video import read_video_header
from energon_mm.modalities.base import Modality, Plan, Target
from energon_mm.modalities.recipes import PixelItem, PixelRecipe, VideoRecipe
from energon_mm.modalities.tiles import Tiles


@final
class EmbeddingItem(TypedDict):
    #: float32 [frames,tokens,width].
    embeddings: torch.Tensor


class EmbeddingRecipe(NamedTuple):
    frames: slice

    def load(self, media: Media) -> EmbeddingItem:
        embeddings = read_embeddings(media.data)[self.frames].astype(np.float32)
        if not np.isfinite(embeddings).all():
            raise make_media_error("the embeddings have NaN or infinite values")
        return {"embeddings": torch.from_numpy(embeddings)}


type StreamRecipe = PixelRecipe | EmbeddingRecipe
type StreamItem = PixelItem | EmbeddingItem


@dataclass(eq=False)
class StreamModality(Modality[StreamRecipe, StreamItem]):
    """`pixel_values` [N,3,H,W], or `embeddings` [N,tokens,width], or both with `is_embedding` for their order."""

    supported_options = FRAME_OPTIONS

    #: Handles the frames that are pixels.
    tiles: Tiles
    fps: float

    def __post_init__(self) -> None:
        self.name, self.encoder, self.placeholder = self.tiles.name, self.tiles.encoder, self.tiles.placeholder

    def plan(self, media: Media) -> Plan[StreamRecipe]:
        if (frame_count := media.stream_frames) is None:
            return self.tiles.plan(media)
        counts = [self.tiles.tokens] * frame_count
        if media.kind == "embeddings":
            return Plan(counts, self._plan_embeddings(media, frame_count))
        recipe = self._plan_video(media, frame_count)
        return Plan(counts, recipe, size=recipe.header.byte_count)

    def _plan_embeddings(self, media: Media, frame_count: int) -> EmbeddingRecipe:
        media.options.require_only(frozenset(), "embeddings")
        available_count, token_count, _ = read_embeddings(media.data).shape
        if token_count != self.tiles.tokens:
            raise BadSample(f"the embeddings have {token_count} tokens a frame but frame_tokens is {self.tiles.tokens}")
        start = round(media.start_seconds * self.fps)
        require_frames(frame_count, max(0, available_count - start))
        return EmbeddingRecipe(slice(start, start + frame_count))

    def _plan_video(self, media: Media, frame_count: int) -> VideoRecipe:
        media.options.require_only(FRAME_OPTIONS - {"nframes"}, "a stream, whose turns set the frame count")
        header, fps = read_video_header(media, self.fps), media.options.fps or self.fps
        duration = header.times[-1] + 1 / header.fps - media.start_seconds
        require_frames(frame_count, max(0, int(np.ceil(duration * fps - 1e-2))))
        indices = header.find_frame_indices(media.start_seconds + np.arange(frame_count) / fps)
        return VideoRecipe(header, self.tiles.settings.fit(header.height, header.width), indices)

    def load(self, media: Media, plan: Plan[StreamRecipe]) -> StreamItem:
        return plan.recipe.load(media)

    def finish(self, items: Sequence[StreamItem], target: Target) -> Features:
        pixel_items: list[PixelItem] = []
        embeddings, is_embedding = [], []
        for item in items:
            if "pixels" in item:
                pixel_items.append(item)
                is_embedding += [False] * len(item["pixels"])
            else:
                embeddings.append(item["embeddings"])
                is_embedding += [True] * len(item["embeddings"])
        features = self.tiles.finish(pixel_items, target) if pixel_items else {}
        if len(widths := {tensor.shape[-1] for tensor in embeddings}) > 1:
            raise DataError(f"the data mixes embeddings of widths {sorted(widths)}; make them all with one encoder")
        if embeddings:
            features["embeddings"] = target.padded(embeddings)
        if embeddings and pixel_items:
            features["is_embedding"] = target.integers(is_embedding).bool()
        return features
