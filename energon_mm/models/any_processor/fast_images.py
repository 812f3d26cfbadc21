"""Images through a fast path, once it has reproduced the checkpoint's processor."""

import math
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import torch
import transformers

from energon_mm.core.batch import Features
from energon_mm.core.conversation import Media
from energon_mm.core.errors import ConfigError, add_error_context, get_first_line
from energon_mm.core.limits import MAX_SAMPLE_MEDIA_BYTES, require_within
from energon_mm.core.media_options import NO_OPTIONS, MediaOptions
from energon_mm.media.image import ImageHeader, read_image_header
from energon_mm.media.image.decoders import CPU_DECODER, EncodedImage
from energon_mm.modalities.base import JointModality, Plan, Preview, Target
from energon_mm.modalities.geometry import ImageGeometry
from energon_mm.modalities.supported_settings import require_class
from energon_mm.models.any_processor.fast_paths import FAST_PATHS
from energon_mm.models.any_processor.fast_paths.base import FastPath, ImageLayout, LoadedImage
from energon_mm.models.any_processor.inputs import make_empty_pixels
from energon_mm.models.any_processor.modality import Expansion, SampleProcessor, make_refusal
from energon_mm.models.any_processor.probes import Probe, is_close
from energon_mm.models.any_processor.shape_inference import process_shapes

#: The (height, width) at which start-up compares the tokens, in addition to the probes, whose pixels it compares too.
_COMPARED_SIZES = ((29, 31), (40, 1200), (1500, 1100), (3000, 4000))

type Sizes = tuple[tuple[int, int], ...]


class SampleLayout(NamedTuple):
    images: list[ImageLayout]
    expansions: list[Expansion]
    #: The features other than pixels.
    features: Features


class FastImageRecipe(NamedTuple):
    header: ImageHeader
    sample: SampleLayout
    #: The image's index in the sample.
    image_index: int


@dataclass(eq=False)
class FastImageModality(JointModality[FastImageRecipe, LoadedImage]):
    sample_processor: SampleProcessor
    path: FastPath
    #: The processor's outputs. A fast path can describe more, for `replace_image_token` alone.
    feature_keys: Set[str]

    def __post_init__(self) -> None:
        self.name, self.encoder, self.placeholder = "images", "encoder", self.sample_processor.placeholder
        self.description = f"planned from headers; fast path, {self.path.shape}"
        self.supported_options = self.path.supported_options
        self._run_pattern = re.compile(f"(?:{re.escape(self.placeholder.token)})++")

    def compute_layout(self, sizes: Sizes, options: Sequence[MediaOptions] = ()) -> SampleLayout:
        processor, token, marker = self.sample_processor.processor, self.placeholder.token, self.placeholder.marker
        layouts = [
            self.path.compute_custom_layout(*size, own_options) or self.path.compute_layout(*size, len(sizes))
            for size, own_options in zip(sizes, options or [NO_OPTIONS] * len(sizes), strict=True)
        ]
        if not all(min(step[:2]) for layout in layouts for view in layout.views for step in view.resizes):
            raise ValueError("it resizes one side to 0 pixels")
        description, expansions = self.path.describe_sample(layouts), []
        for index in range(len(sizes)):
            text = marker.replace(str(processor.image_token), processor.replace_image_token(description, index))
            counts = [len(run) // len(token) for run in self._run_pattern.findall(text)]
            expansions.append(Expansion(token.join(self._run_pattern.split(text)), counts))
        features = {key: description[key] for key in description.keys() & self.feature_keys - {"pixel_values"}}
        return SampleLayout(layouts, expansions, features)

    def plan_jointly(self, media: Sequence[Media]) -> list[Plan[FastImageRecipe]]:
        headers = []
        for entry in media:
            with add_error_context(entry.name):
                entry.options.validate()
                headers.append(read_image_header(entry.data))
        try:
            sizes = tuple((header.height, header.width) for header in headers)
            sample = self.compute_layout(sizes, [entry.options for entry in media])
        except ValueError as error:  # Such as an extreme aspect ratio.
            raise make_refusal(media, self.name, error) from error
        byte_count = sum(3 * math.prod(view.canvas) for layout in sample.images for view in layout.views)
        require_within(byte_count, MAX_SAMPLE_MEDIA_BYTES, "bytes of resized images", "split the sample")
        return [
            Plan(counts, FastImageRecipe(header, sample, index), text)
            for index, (header, (text, counts)) in enumerate(zip(headers, sample.expansions, strict=True))
        ]

    def count_tokens(self, media: Sequence[Media]) -> Iterator[int]:
        return iter(())

    def load(self, media: Media, plan: Plan[FastImageRecipe]) -> LoadedImage:
        header, sample, index = plan.recipe
        return self.make_item(CPU_DECODER.decode(EncodedImage(media.data, header)), header.orientation, sample, index)

    def make_item(self, pixels: torch.Tensor, orientation: int, sample: SampleLayout, index: int) -> LoadedImage:
        """Resize uint8 [H,W,3] as stored, which is the image at `index` in `sample`."""
        item: LoadedImage = {"views": [], "fields": sample.images[index].fields}
        for view in sample.images[index].views:
            item["views"].append(view.apply(pixels, orientation))
            if self.path.chains_views:
                pixels, orientation = item["views"][-1], 1
        if not index:
            item["features"] = sample.features
        return item

    def get_position_inputs(self, plans: Sequence[Plan[FastImageRecipe]], items: Sequence[LoadedImage]) -> Features:
        return items[0]["features"]

    def finish(self, items: Sequence[LoadedImage], target: Target) -> Features:
        samples: list[list[LoadedImage]] = []
        for item in items:
            if "features" in item:
                samples.append([])
            samples[-1].append(item)
        features = {key: torch.cat([first["features"][key] for first, *_ in samples]) for key in items[0]["features"]}
        return features | self.path.join_pixels(samples, target)

    def get_image_geometry(self, media: Media, plan: Plan[FastImageRecipe]) -> ImageGeometry:
        header, sample, index = plan.recipe
        view, *other_views = sample.images[index].views
        placement = None if other_views else view.compute_placement(header.height, header.width)
        return ImageGeometry(header.height, header.width, placement)

    def preview(self, media: Media, item: LoadedImage) -> Preview:
        return max(item["views"], key=torch.Tensor.numel)[None]


def build_fast_modality(probes: Sequence[Probe]) -> FastImageModality | None:
    """Return None if the image processor has no fast path.

    Raises:
        ConfigError: The fast path lacks a setting, or its output differs from the processor's.
    """
    sample_processor = probes[0].sample_processor
    class_name = type(sample_processor.component).__name__
    if class_name not in FAST_PATHS:
        return None
    require_class(sample_processor.component, class_name)
    try:
        path = FAST_PATHS[class_name](_resolve_settings(sample_processor))
        modality = FastImageModality(sample_processor, path, probes[0].features.keys())
        _compare_with_processor(modality, probes)
    except ConfigError:
        raise
    except Exception as error:  # The processor needs more than the family states, or transformers has changed.
        raise ConfigError(f"it fails with {type(error).__name__}: {get_first_line(error)}") from error
    return modality


def _resolve_settings(sample_processor: SampleProcessor) -> transformers.BaseImageProcessor:
    """Return a copy of the image processor, with the arguments that a call of the processor passes to it."""
    component, arguments = sample_processor.component, {}

    def record_arguments(*images: object, **settings: object) -> object:
        arguments.update(settings)
        return component.preprocess(*images, **settings)

    probe = sample_processor.input_builder.make_probe(1)
    sample_processor.replace_method("preprocess", record_arguments).process_sample([probe])
    # `from_dict` would drop an argument that is not an attribute, which the allowlist must see.
    return type(component)(**component.to_dict() | arguments)


def _compare_with_processor(modality: FastImageModality, probes: Sequence[Probe]) -> None:
    sample_processor, target = modality.sample_processor, Target(torch.device("cpu"), torch.float32)
    tokenizer = sample_processor.processor.tokenizer

    def require_equal_tokens(sample: SampleLayout, expected: Sequence[Expansion]) -> None:
        for pair in zip(sample.expansions, expected, strict=True):
            ids = [tokenizer.encode(tokenizer.eos_token + text, add_special_tokens=False) for text, _ in pair]
            if ids[0] != ids[1] or pair[0].counts != pair[1].counts:
                raise ConfigError("its tokens differ from the processor's")

    for probe in probes:
        images = [item.values.permute(1, 2, 0) for item in probe.items]
        sample = modality.compute_layout(tuple((image.shape[0], image.shape[1]) for image in images))
        require_equal_tokens(sample, probe.sample.expansions)
        items = [modality.make_item(image, 1, sample, index) for index, image in enumerate(images)]
        features = modality.finish(items, target)
        for key in sorted(features.keys() | probe.features.keys()):
            if not is_close(features.get(key), probe.features.get(key)):
                raise ConfigError(f"its {key} differs from the processor's")
    for size in _COMPARED_SIZES:
        try:
            expected = process_shapes(sample_processor, [make_empty_pixels(3, *size)])
        except ValueError, RuntimeError:  # The processor refuses the size, or needs pixels.
            continue
        require_equal_tokens(modality.compute_layout((size,)), expected.expansions)
