"""The Energon sample types and dataset factory.

Energon reads their annotations at run time. Builds for older Python versions find this file by its name, and keep them.
"""

from dataclasses import field
from functools import partial

from megatron.energon import (
    FileStore,
    Sample,
    StandardWebdatasetFactory,
    VQASample,
    edataclass,
)
from megatron.energon.epathlib import EPath

from energon_mm.core.errors import ConfigError
from energon_mm.data.energon_internals import RawSample, register_fallback_sample_type
from energon_mm.data.sample_files import SharedFileStore
from energon_mm.formats.schemas.megatron_bridge import CONVERSATION_PART, read_field_map
from energon_mm.formats.stored import FORMAT_VERSION
from energon_mm.pipeline.examples import Example


@edataclass
class VisionAudioQASample(VQASample):
    """Questions and answers, as strings or equal-length lists, about media given as bytes or lists of bytes."""

    image: object = None
    audio: object = None


@edataclass
class Qwen2VLSample(Sample):
    """Turns in any input format, with any number of images and videos as bytes."""

    messages: object
    images: object = None
    videos: object = None


@edataclass
class StreamSample(Sample):
    """Turns that include `stream` ones, and one source of their frames as bytes."""

    messages: object
    images: object = None
    video: object = None
    embeddings: object = None
    video_start: float = 0.0


@edataclass
class RecordSample(Sample):
    """A record in any input format, and the files that are stored with it."""

    record: object
    files: dict[str, bytes] = field(default_factory=dict)
    #: Auxiliary datasets or directories that hold the record's media.
    stores: tuple[FileStore, ...] = ()


@edataclass
class UnreadableSample(Sample):
    """Replaces a sample that its dataset could not load, so that it is counted like any other drop."""

    cause: str


@edataclass
class EncodedSample(Sample):
    """One example, or the examples of one pack."""

    examples: list[Example]
    #: The tokens that it occupies in a pack, and the bytes that it holds while it is buffered.
    length: int = 0
    byte_count: int = 0
    #: The compute that it adds to a training step.
    cost: float = 0.0


# Datasets of Megatron's AVLM example name this type in a module of that example.
register_fallback_sample_type(VisionAudioQASample)


def split_record_parts(raw: RawSample, record_part: str = "json") -> dict[str, object]:
    """Return the fields of a `RecordSample`."""
    files = {name: data for name, data in raw.items() if not name.startswith("__")}
    return {"record": files.pop(record_part if record_part in files else CONVERSATION_PART, None), "files": files}


def _load_converted_sample(stores: tuple[FileStore, ...], raw: RawSample) -> dict[str, object]:
    return {**split_record_parts(raw), "stores": stores}


class ConvertedDataset(StandardWebdatasetFactory):
    """The output of `convert`. Its dataset.yaml names this class, with these arguments."""

    def __init__(
        self, path: EPath, *, format_version: int, checksum: str, sample_type: type[Sample], **settings: object
    ) -> None:
        if not 1 <= format_version <= FORMAT_VERSION:
            raise ConfigError(
                f"{path} has format version {format_version}, "
                f"and this release reads up to {FORMAT_VERSION}; upgrade energon-mm"
            )
        sample_loader = partial(_load_converted_sample, (SharedFileStore(path),) if format_version >= 2 else ())
        super().__init__(path, sample_type=sample_type, sample_loader=sample_loader, part_filter=bool, **settings)
        self.checksum = checksum


class ChatMLWebdataset(StandardWebdatasetFactory):
    """Opens a dataset whose dataset.yaml names Megatron-Bridge's class of this name."""

    def __init__(self, path: EPath, *, field_map: dict[str, str], **settings: object) -> None:
        sample_loader = partial(split_record_parts, record_part=read_field_map(field_map, str(path)))
        part_filter = frozenset(field_map.values()).__contains__
        super().__init__(
            path, sample_type=RecordSample, sample_loader=sample_loader, part_filter=part_filter, **settings
        )


register_fallback_sample_type(ChatMLWebdataset)
