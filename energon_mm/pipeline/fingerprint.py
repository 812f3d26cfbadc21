"""A description of how a pipeline encodes samples, which a saved loader state must match."""

import hashlib
import io

import av
import numpy as np
import soundfile
from PIL import Image

from energon_mm.core.config import LOCATION_SUFFIXES
from energon_mm.core.conversation import Conversation, Media, Turn
from energon_mm.core.errors import BadSample
from energon_mm.pipeline.pipeline import Pipeline


def describe_encoding(pipeline: Pipeline) -> dict[str, object]:
    """Return the options and the checkpoints' behavior on probe inputs, but not their paths, which may change."""
    config = pipeline.config
    location_keys = {key for key in type(config.model).model_fields if key.endswith(LOCATION_SUFFIXES)}
    options = config.model.model_dump(mode="json", exclude={*location_keys, "trust_remote_code"})
    exchange = (Turn("user", ("What's 1,234 + 猫?",)), Turn("assistant", (" It is\nunknown.",), learn=True))
    rendered = pipeline.spec.renderer.render(Conversation(exchange * 2), {}, generation=False)
    ids = pipeline.spec.renderer.span_tokenizer.encode_fragment(rendered.text)
    return {
        **{f"model.{key}": value for key, value in options.items()},
        **{f"sequence.{key}": value for key, value in config.sequence.model_dump().items()},
        "batch_format": config.batch_format,
        "objective": config.objective,
        **{f"augmentation.{kind}": name for kind, name in pipeline.augment.names.items()},
        "the tokenizer and chat template": hashlib.sha256(
            repr((ids, len(pipeline.spec.tokenizer))).encode()
        ).hexdigest()[:16],
        **{f"the tokens of a test {media.kind}": _count_tokens(pipeline, media) for media in _make_test_media()},
    }


def _make_test_media() -> tuple[Media, Media, Media]:
    Image.new("RGB", (640, 480)).save(image := io.BytesIO(), "BMP")
    soundfile.write(audio := io.BytesIO(), np.zeros(16_000), 16_000, format="WAV")
    return Media("image", "test", image.getvalue()), Media("audio", "test", audio.getvalue()), _make_test_video()


def _make_test_video() -> Media:
    """Return a video of five seconds, so that the token count follows the sampling rate."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=8, width=64, height=48)
        frame = av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8), "rgb24")
        for index in range(40):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Media("video", "test", file.getvalue())


def _count_tokens(pipeline: Pipeline, media: Media) -> int | None:
    modality = pipeline.spec.modalities.get(media.kind)
    try:
        return None if modality is None else sum(modality.plan(media).counts)
    except BadSample:
        return None
