"""Assigns the media that a record lists to the tags and typed parts of its messages."""

import re
from collections.abc import Mapping

from energon_mm.core.conversation import MediaKind
from energon_mm.core.errors import BadSample
from energon_mm.formats.fields import Fields, ensure_list, is_absent, make_conflict_error
from energon_mm.formats.media_values import MEDIA_KIND_BY_SUFFIX, detect_kind, get_suffix
from energon_mm.formats.parts import MediaSlot
from energon_mm.formats.turns import Message

#: The references to media that are not inside a turn, by kind.
type ListedMedia = dict[MediaKind, list[object]]

MEDIA_KEYS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("image", "images"),
    "video": ("video", "videos"),
    "audio": ("audio", "audios"),
    "embeddings": ("embeddings",),
}
# Other trainers' tags: <speech>, <image_1>, <|image|>, <ImageHere>, <image_placeholder>, <start_of_image>.
_UNSUPPORTED_TAG = re.compile(
    r"<\|?(start_of_)?(image|audio|video|speech|sound)([-_ ]?(\d+|here|placeholder))?\|?>", re.IGNORECASE
)


def read_listed_media(record: Fields) -> ListedMedia:
    """Return the references under the `MEDIA_KEYS` of `record`."""
    listed: ListedMedia = {}
    for kind, keys in MEDIA_KEYS.items():
        for key in keys:
            if record.get(key) is None:
                continue
            references = [entry for entry in ensure_list(record[key]) if not is_absent(entry)]
            if references and listed.setdefault(kind, references) != references:
                raise make_conflict_error(keys[0], key, reason="bad record")
    if videos := listed.get("video"):
        kinds = {MEDIA_KIND_BY_SUFFIX.get(get_suffix(entry)) if isinstance(entry, str) else None for entry in videos}
        if kinds == {"embeddings"} and "embeddings" not in listed:
            listed["embeddings"] = listed.pop("video")
        elif kinds == {"image"} and not str(videos[0]).lower().endswith(".gif"):
            listed["video"] = [videos]  # One video, as a list of frames.
    return listed


def list_attached_media(attached_files: Mapping[str, bytes]) -> ListedMedia:
    """Return references to the media among `attached_files`."""
    listed: ListedMedia = {}
    for name in sorted(attached_files, key=lambda name: (len(name), name)):  # 2.jpg comes before 10.jpg.
        if kind := MEDIA_KIND_BY_SUFFIX.get(get_suffix(name)) or detect_kind(attached_files[name]):
            listed.setdefault(kind, []).append({"stored": name, "name": name})
    return listed


def fill_slots(messages: list[Message], slots: list[MediaSlot], listed: ListedMedia) -> None:
    """Set the `reference` of each slot. Media of a kind that has no slot are prepended to the first user turn."""
    if "embeddings" in listed:
        raise BadSample("found `embeddings` and no stream turn; add a stream turn, or remove the embeddings")
    if "video" in listed and "image" not in listed and not any(slot.kind == "video" for slot in slots):
        for slot in slots:  # LLaVA-Video marks its video with <image>.
            if slot.kind == "image" and slot.tagged and slot.reference is None:
                slot.kind = "video"
    untagged_slots: list[str | MediaSlot] = []
    for kind in MEDIA_KEYS:
        references = listed.get(kind, [])
        if slots_of_kind := [slot for slot in slots if slot.kind == kind]:
            _assign_references(kind, slots_of_kind, references)
        else:
            untagged_slots += [MediaSlot(kind, reference) for reference in references]
    if untagged_slots:
        _refuse_unsupported_tags(messages)
        user_message = next((message for message in messages if message.role == "user"), None)
        if user_message is None and len(messages) == 1 and messages[0].role == "assistant" and not messages[0].extras:
            user_message = messages[0]  # A caption.
        if user_message is None:
            raise BadSample("found media with no tag and no user turn; add a user turn")
        user_message.parts[:0] = untagged_slots


def _assign_references(kind: MediaKind, slots: list[MediaSlot], references: list[object]) -> None:
    empty_slots = [slot for slot in slots if slot.reference is None]
    if len(empty_slots) == len(references):
        indices = [position if slot.index is None else slot.index for position, slot in enumerate(empty_slots)]
        if sorted(indices) != list(range(len(references))):
            raise BadSample(
                f"the parts' `index` values, {indices[:20]}, do not select each {kind} once; "
                f"use each index from 0 to {len(references) - 1}",
                "tags and media differ",
            )
        for slot, index in zip(empty_slots, indices, strict=True):
            slot.reference = references[index]
    elif references != [slot.reference for slot in slots]:
        raise BadSample(
            f"found {_format_count(len(empty_slots), f'<{kind}> tag')} and {_format_count(len(references), kind)}; "
            f"list one file under `{kind}s` for each tag, or put a literal tag in a typed text part",
            "tags and media differ",
        )


def _refuse_unsupported_tags(messages: list[Message]) -> None:
    for message in messages:
        if (
            (message.role != "assistant" or len(messages) == 1)
            and message.is_string
            and (tag := _UNSUPPORTED_TAG.search(message.text))
        ):
            raise BadSample(
                f"the tag {tag[0]} is not supported, so the media would not be inserted at its position; "
                "write <image>, <audio> or <video>, or put a literal tag in a typed text part",
                "unsupported field",
            )


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
