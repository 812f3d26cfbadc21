"""The dataset format that `convert` writes. docs/data.md describes it."""

from collections.abc import Callable, Mapping
from typing import NotRequired, TypedDict, cast

from energon_mm.core.conversation import Conversation, Media, MediaKind, Role, Turn
from energon_mm.core.json_types import JsonObject
from energon_mm.core.media_options import NO_OPTIONS
from energon_mm.formats.fields import Fields, ensure_list
from energon_mm.formats.media_values import MEDIA_KIND_BY_SUFFIX, get_suffix

FORMAT_VERSION = 2

#: Stores a file outside the sample and returns the name that reads it back, or returns None to leave it in the sample.
type SharedFileWriter = Callable[[Media], str | None]


class StoredFile(TypedDict):
    #: The name of the sample's part in the tar.
    stored: str
    #: The name in the source record.
    name: str


#: A file, or the frames of a video.
type StoredReference = StoredFile | list[StoredReference]


class StoredPart(TypedDict, total=False):
    """A typed part. Its content is under the key that `type` names."""

    type: str
    text: str
    image: StoredReference
    audio: StoredReference
    video: StoredReference
    embeddings: StoredReference
    tagged: bool
    transcript: str
    #: The fields of `MediaOptions` that are set.
    media_options: dict[str, float]


class StoredMessage(TypedDict, total=False):
    """A stream turn has `num_frames`. Any other has `content`, and the keys of `Turn.extras`."""

    role: Role
    content: list[StoredPart]
    num_frames: int
    #: For a stream turn, the number of trained frames.
    learn: bool | int
    weight: float
    #: In place of `weight`, on each of the consecutive messages of an answer whose weight changes.
    loss_scale: float


class StoredRecord(TypedDict):
    origin: str
    messages: list[StoredMessage]
    tools: NotRequired[list[JsonObject]]
    #: The frames of stream turns are under the key of their media kind.
    image: NotRequired[list[StoredReference]]
    audio: NotRequired[list[StoredReference]]
    video: NotRequired[list[StoredReference]]
    embeddings: NotRequired[list[StoredReference]]
    video_start: NotRequired[float]
    unused_keys: NotRequired[tuple[str, ...]]
    weight: NotRequired[float]
    chat_template_kwargs: NotRequired[JsonObject]
    objects: NotRequired[JsonObject]
    rejected_record: NotRequired[StoredRecord]


def serialize_conversation(
    conversation: Conversation, origin: str, write_shared: SharedFileWriter = lambda media: None
) -> tuple[StoredRecord, dict[str, bytes]]:
    """Convert `conversation` to the stored format, from which `read_record` restores it.

    Args:
        conversation: The conversation to store.
        origin: The source file and row, as `FILE row NUMBER`. Error messages quote it.
        write_shared: Is offered each file before it is added to the result.

    Returns:
        The record, and the content of each file that it references, by part name.
    """
    serializer = _Serializer(write_shared)
    record = serializer.serialize_record(conversation, origin)
    if conversation.unused_keys:
        record["unused_keys"] = conversation.unused_keys
    return record, serializer.files


def has_stored_media(record: Fields, kind: MediaKind) -> bool:
    """Return whether `record` lists media of `kind` in the form that `serialize_conversation` writes."""
    return any(isinstance(reference, Mapping) and "stored" in reference for reference in ensure_list(record.get(kind)))


class _Serializer:
    def __init__(self, write_shared: SharedFileWriter) -> None:
        self._write_shared = write_shared
        self.files: dict[str, bytes] = {}
        self._part_name_by_data_id: dict[int, str] = {}

    def serialize_record(self, conversation: Conversation, origin: str) -> StoredRecord:
        messages = [message for turn in conversation.turns for message in self._serialize_turn(turn)]
        record: StoredRecord = {"origin": origin, "messages": messages}
        if conversation.tools:
            record["tools"] = conversation.tools
        if conversation.stream:
            record[conversation.stream[0].kind] = list(map(self.store_media, conversation.stream))
            record["video_start"] = conversation.stream[0].start_seconds
        if conversation.weight != 1:
            record["weight"] = conversation.weight
        if conversation.template_arguments:
            record["chat_template_kwargs"] = conversation.template_arguments
        if conversation.boxes or conversation.object_names:
            record["objects"] = {
                "ref": list(conversation.object_names),
                "bbox": [list(box.coordinates) for box in conversation.boxes],
                "image_id": [box.image_index for box in conversation.boxes],
                "bbox_type": "norm1",
                "exif_applied": True,
            }
        if conversation.rejected:
            record["rejected_record"] = self.serialize_record(conversation.rejected, origin)
        return record

    def _serialize_turn(self, turn: Turn) -> list[StoredMessage]:
        messages: list[StoredMessage]
        if turn.role == "stream":
            return [{"role": "stream", "num_frames": turn.num_frames, "learn": turn.learned_frames}]
        if turn.weight_changes:
            messages = [
                {"role": turn.role, "content": [self._serialize_part(text)], "loss_scale": weight}
                for text, weight in turn.split_by_weight()
            ]
        else:
            messages = [{"role": turn.role, "content": list(map(self._serialize_part, turn.parts))}]
            if turn.role == "assistant" and not turn.learn:
                messages[0]["learn"] = False
            elif turn.weight != 1:
                messages[0]["weight"] = turn.weight
        if turn.extras:
            messages[0] = cast("StoredMessage", {**messages[0], **turn.extras})
        return messages

    def store_media(self, media: Media) -> StoredReference:
        """Add the bytes of `media` to `files`, and return the reference to them."""
        if media.frames:
            return [self.store_media(frame) for frame in media.frames]
        if shared_name := self._write_shared(media):
            return {"stored": shared_name, "name": media.name}
        suffix = get_suffix(media.name)
        # References to one file share its bytes, which are stored once.
        part_name = self._part_name_by_data_id.setdefault(
            id(media.content), f"{len(self.files)}.{suffix if suffix in MEDIA_KIND_BY_SUFFIX else media.kind}"
        )
        self.files[part_name] = media.data
        return {"stored": part_name, "name": media.name}

    def _serialize_part(self, part: str | Media) -> StoredPart:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        stored_part: StoredPart = {"type": part.kind}
        stored_part[part.kind] = self.store_media(part)
        if part.tagged:
            stored_part["tagged"] = True
        if part.transcript:
            stored_part["transcript"] = part.transcript
        if part.options is not NO_OPTIONS:
            stored_part["media_options"] = part.options.to_dict()
        return stored_part
