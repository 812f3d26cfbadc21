"""The output of `show` as one self-contained HTML page."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jinja2
import soundfile
import torch
from PIL import Image, ImageDraw

from energon_mm.cli.show.text import describe_example, describe_pack, list_answers, split_segments
from energon_mm.core.errors import escape_unprintable
from energon_mm.data.task_encoder import MultimodalTaskEncoder
from energon_mm.pipeline.augmentation import decode_oriented_image
from energon_mm.pipeline.examples import Example

_MAX_FRAME_COUNT = 16


@dataclass
class _MediaPreview:
    name: str
    details: list[str]
    image_uris: list[str] = field(default_factory=list)
    audio_uri: str | None = None


def render_page(encoder: MultimodalTaskEncoder, rows: list[list[Example]]) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters["escape_unprintable"] = escape_unprintable
    packs = [
        {
            "title": describe_pack(encoder, number, row) if encoder.config.sequence.packing else None,
            "samples": [
                {
                    "name": title,
                    "summary": describe_example(example),
                    "segments": split_segments(encoder, example),
                    "previews": list(_iter_media_previews(example)),
                }
                for sample in row
                for title, example in list_answers(sample)
            ],
        }
        for number, row in enumerate(rows, 1)
    ]
    return environment.get_template("page.html.jinja").render(config=encoder.config, packs=packs)


def _iter_media_previews(example: Example) -> Iterator[_MediaPreview]:
    for index, ((modality, media, plan, _), item) in enumerate(zip(example.media_spans, example.items, strict=True)):
        preview = _MediaPreview(media.name, [f"{sum(plan.counts):,} tokens"])
        match modality.preview(media, item):
            case (waveform, sample_rate):
                soundfile.write(file := io.BytesIO(), waveform.clamp(-1, 1).numpy(), sample_rate, format="WAV")
                preview.audio_uri = _encode_data_uri("audio/wav", file)
                preview.details.append(f"{len(waveform) / sample_rate:.1f} s at {sample_rate:,} Hz")
            case torch.Tensor() as frames:
                stride = math.ceil(len(frames) / _MAX_FRAME_COUNT)
                preview.image_uris = [_encode_image_uri(frame) for frame in frames[::stride]]
                preview.details.append(f"{frames.shape[2]}×{frames.shape[1]}")
                if len(frames) > 1:
                    preview.details.append(f"{len(preview.image_uris)} of {len(frames)} frames shown")
        if boxes := [box.coordinates for box in example.boxes if box.span_index == index]:
            # The boxes of an image that is divided into tiles refer to the whole image.
            is_canvas = modality.get_image_geometry(media, plan).placement is not None
            pixels = modality.preview(media, item) if is_canvas else None
            image = pixels[0] if isinstance(pixels, torch.Tensor) else decode_oriented_image(media.data)
            preview.image_uris = [_encode_image_uri(image, boxes)]
            preview.details[1:] = [
                f"{image.shape[1]}×{image.shape[0]}",
                f"{len(boxes)} {'box' if len(boxes) == 1 else 'boxes'}",
            ]
        yield preview


def _encode_image_uri(pixels: torch.Tensor, boxes: Sequence[tuple[float, ...]] = ()) -> str:
    image = Image.fromarray(pixels.contiguous().numpy())
    line_width = max(2, max(image.size) // 150)
    for box in boxes:
        margin = 2 * line_width if len(box) == 2 else 0  # A point becomes a small square.
        left, top, right, bottom = (value * image.size[index % 2] for index, value in enumerate([*box[:2], *box[-2:]]))
        corners = left - margin, top - margin, right + margin, bottom + margin
        ImageDraw.Draw(image).rectangle(corners, outline="magenta", width=line_width)
    image.save(file := io.BytesIO(), "JPEG", quality=92)
    return _encode_data_uri("image/jpeg", file)


def _encode_data_uri(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
