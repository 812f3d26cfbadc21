"""The intermediate type between input formats and models."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple

from energon_mm.core.errors import BadSample
from energon_mm.core.json_types import JsonObject
from energon_mm.core.media_file import MediaFile
from energon_mm.core.media_options import NO_OPTIONS, MediaOptions

type MediaKind = Literal["image", "audio", "video", "embeddings"]
type Role = Literal["system", "user", "assistant", "tool", "stream"]

OBJECT_TAG, BOX_TAG = "<ref-object>", "<bbox>"


@dataclass(frozen=True, slots=True, eq=False)
class Media:
    """One file, not yet decoded. `data` is its bytes."""

    kind: MediaKind
    name: str
    content: bytes | MediaFile = field(default=b"", repr=False)
    #: Placed by a tag such as `<image>`, so the line break beside it is layout rather than text.
    tagged: bool = False
    transcript: str | None = None
    #: The images of a video that is given as a list of frames, in place of `data`.
    frames: tuple[Media, ...] = ()
    #: Where a stream begins in its video, and how many frames it consumes.
    start_seconds: float = 0.0
    stream_frames: int | None = None
    #: The time range, frame sampling and resolution that the sample sets for this file.
    options: MediaOptions = NO_OPTIONS

    @property
    def data(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.data

    @property
    def decoding_key(self) -> Hashable:
        """Equal for items that decode to the same result, as long as both exist."""
        frames = tuple(id(frame.content) for frame in self.frames)
        return self.kind, id(self.content), frames, self.start_seconds, self.stream_frames, self.options

    @property
    def byte_count(self) -> int:
        """The bytes that it holds in memory."""
        own_count = len(self.content) if isinstance(self.content, bytes) else self.content.resident_byte_count
        return own_count + sum(frame.byte_count for frame in self.frames)


@dataclass(frozen=True, slots=True)
class Turn:
    """One message. Its `role` is system, user, assistant, tool or stream."""

    role: Role
    parts: tuple[str | Media, ...] = ()
    #: Whether it is trained.
    learn: bool = False
    #: Passed to the chat template as they are: tool_calls, tool_call_id, name, reasoning_content.
    extras: dict[str, Any] = field(default_factory=dict)
    #: For a stream turn: its frames, and how many of the first are trained.
    num_frames: int = 0
    learned_frames: int = 0
    #: The loss weight of its targets, and each offset in `text` from which another weight applies.
    weight: float = 1.0
    weight_changes: tuple[tuple[int, float], ...] = ()

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    def split_by_weight(self) -> list[tuple[str, float]]:
        """Return the consecutive segments of `text`, each with its loss weight."""
        starts, weights = zip((0, self.weight), *self.weight_changes, strict=True)
        texts = [self.text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        return list(zip(texts, weights, strict=True))


class Box(NamedTuple):
    """A rectangle or a point in one of a sample's images."""

    image_index: int
    #: (x1, y1, x2, y2) or (x, y), as fractions of the image's size after its EXIF rotation.
    coordinates: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Conversation:
    """One sample, whatever its input format. It is immutable; use `dataclasses.replace`."""

    turns: tuple[Turn, ...]
    tools: list[JsonObject] | None = None
    #: What stream turns take their frames from: images, one video, or one file of embeddings.
    stream: tuple[Media, ...] = ()
    #: Keys that had a value and were not used: `KEY` of the record, `turn.KEY`, `part.KEY` and `file.NAME`.
    unused_keys: tuple[str, ...] = ()
    #: Multiplies the loss weights of the turns.
    weight: float = 1.0
    #: Variables for the chat template, such as `enable_thinking`.
    template_arguments: JsonObject | None = None
    #: What replaces each `<ref-object>` tag and each `<bbox>` tag in the turns, in order.
    object_names: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    #: The less preferred conversation of a preference pair. It shares its `Media` objects with this one.
    rejected: Conversation | None = None
    #: A document that was cut to fit, so no EOS follows it.
    is_truncated: bool = False

    @property
    def is_document(self) -> bool:
        """Whether it is text and media with no prompt, which are trained without a chat template."""
        return len(self.turns) == 1 and self.turns[0].role == "assistant" and not (self.turns[0].extras or self.tools)

    def list_input_media(self) -> list[Media]:
        """Return the media that the model receives, in the order of their placeholders."""
        turn_media = [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]
        frame_count = sum(turn.num_frames for turn in self.turns)
        if not frame_count:
            return turn_media
        if self.stream and self.stream[0].kind != "image":
            return [*turn_media, replace(self.stream[0], stream_frames=frame_count)]
        require_frames(frame_count, len(self.stream))
        return [*turn_media, *self.stream[:frame_count]]

    def count_tags(self, tag: str) -> int:
        return sum(part.count(tag) for turn in self.turns for part in turn.parts if isinstance(part, str))

    def list_images(self) -> list[Media]:
        """Return the images of the turns, which `Box.image_index` refers to."""
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Media) and part.kind == "image"]

    def iter_all_media(self) -> Iterator[Media]:
        """Yield all media that the record gave, including frames that no stream turn consumes."""
        yield from (part for turn in self.turns for part in turn.parts if isinstance(part, Media))
        yield from self.stream
        if self.rejected:
            yield from self.rejected.iter_all_media()

    def map_turn_media(self, transform: Callable[[Media], Media]) -> Conversation:
        """Return a copy with the media of the turns transformed. Each object is passed to `transform` once."""
        cached_transform = cache(transform)
        turns = tuple(
            replace(turn, parts=tuple(part if isinstance(part, str) else cached_transform(part) for part in turn.parts))
            for turn in self.turns
        )
        return replace(self, turns=turns, rejected=self.rejected and self.rejected.map_turn_media(cached_transform))

    def with_system_prompt(self, prompt: str | None) -> Conversation:
        """Return a copy with `prompt` as the system turn, unless there is one already."""
        if prompt is None or self.turns[0].role == "system" or self.is_document:
            return self
        return replace(self, turns=(Turn("system", (prompt,)), *self.turns))

    def without_answer(self) -> Conversation:
        """Return a copy without the final assistant turn, as a generation prompt. A document loses its last text."""
        if self.is_document:
            parts = self.turns[0].parts
            end = max((index + 1 for index, part in enumerate(parts) if isinstance(part, Media)), default=len(parts))
            return replace(self, turns=(replace(self.turns[0], parts=parts[:end]),))
        if self.turns[-1].role != "assistant":
            return self
        if len(self.turns) == 1:
            raise BadSample("there is no turn before the answer to make a prompt from")
        return replace(self, turns=self.turns[:-1])


def require_frames(required_count: int, available_count: int) -> None:
    if required_count > available_count:
        raise BadSample(
            f"too few frames: the stream turns need {required_count} but there are {available_count}; "
            "lower num_frames or add frames",
            "too few frames",
        )
