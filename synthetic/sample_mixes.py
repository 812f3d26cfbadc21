"""Random sample sizes with their costs, for simulations of packing."""

import math
import random
from typing import NamedTuple

from energon_mm.pipeline.cost import compute_flops
from energon_mm.pipeline.dimensions import parse_model_dimensions

CAPACITY = 8192
_VISION = {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "spatial_merge_size": 2}
_LANGUAGE_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
#: The dimensions in the config.json of Qwen2-VL. Audio has the default encoder, Whisper large.
MODEL_CONFIGS = {
    name: {
        "text_config": {"num_hidden_layers": 28, **dict(zip(_LANGUAGE_KEYS, values, strict=True))},
        "vision_config": _VISION,
    }
    for name, values in {"7B": (3584, 18944, 28, 4, 152064), "2B": (1536, 8960, 12, 2, 151936)}.items()
}


class SampleSize(NamedTuple):
    text_token_count: int
    #: The tokens of each image, or pair of video frames.
    frame_token_counts: tuple[int, ...] = ()
    audio_seconds: float = 0
    bytes_per_token: int = 0


class SimulatedSample(NamedTuple):
    #: Its index in the stream.
    number: int
    length: int
    byte_count: int
    cost: float


def draw_count(generator, median, sigma, maximum=CAPACITY):
    """Return a log-normal integer."""
    return max(4, min(maximum, int(generator.lognormvariate(math.log(median), sigma))))


def draw_reference(generator):
    """30% text, 50% one photo, 10% one page and 10% video."""
    kind = generator.choices(("text", "photo", "page", "video"), (3, 5, 1, 1))[0]
    if kind == "text":
        return SampleSize(draw_count(generator, 600, 1))
    if kind == "photo":
        return SampleSize(draw_count(generator, 150, 0.8, 2000), (draw_count(generator, 400, 0.8, 4000),))
    if kind == "page":
        return SampleSize(draw_count(generator, 800, 0.5, 3000), (generator.randint(1200, 4000),))
    return SampleSize(draw_count(generator, 150, 0.8, 1000), (generator.randint(120, 400),) * generator.randint(4, 16))


def draw_text(generator):
    return SampleSize(draw_count(generator, 500, 1.1))


def draw_speech_and_text(generator):
    if generator.random() < 0.4:
        return draw_text(generator)
    return SampleSize(draw_count(generator, 60, 0.7, 2000), audio_seconds=draw_count(generator, 10, 0.9, 120))


def draw_short(generator):
    return SampleSize(generator.randint(10, 60), (64,) if generator.random() < 0.3 else ())


def draw_photos_and_text(generator):
    if generator.random() < 0.3:
        return SampleSize(draw_count(generator, 600, 0.6))
    return SampleSize(draw_count(generator, 150, 0.8, 2000), (generator.randint(230, 1300),))


def draw_heavy_tail(generator):
    image = (min(6000, int(100 * generator.paretovariate(1.1))),)
    return SampleSize(draw_count(generator, 200, 1, 2000), image if generator.random() < 0.5 else ())


def draw_large_files(generator):
    """The reference mix at 17 MB a sample, so that the buffer's byte limit holds four packs."""
    return draw_reference(generator)._replace(bytes_per_token=15_000)


MIXES = {
    "reference": draw_reference,
    "photos and text": draw_photos_and_text,
    "text": draw_text,
    "speech and text": draw_speech_and_text,
    "short": draw_short,
    "heavy tail": draw_heavy_tail,
    "large files": draw_large_files,
}


def iter_samples(mix_name, model_name, seed):
    generator, dimensions = random.Random(seed), parse_model_dimensions(MODEL_CONFIGS[model_name])
    number = 0
    while True:
        size = MIXES[mix_name](generator)
        length = size.text_token_count + sum(size.frame_token_counts) + round(25 * size.audio_seconds)
        cost = compute_flops(dimensions.language, length, is_causal=True)
        cost += sum(compute_flops(dimensions.vision, 4 * count) for count in size.frame_token_counts)
        cost += math.ceil(size.audio_seconds / 30) * compute_flops(dimensions.audio, 1500)
        yield SimulatedSample(number, length, length * size.bytes_per_token, cost)
        number += 1
