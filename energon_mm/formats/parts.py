"""Reads the content of one message: a string with media tags, or a list of typed parts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from energon_mm.core.conversation import MediaKind
from energon_mm.core.errors import BadSample
from energon_mm.formats.fields import Fields, get_first_non_null, is_absent, read_count, read_text
from energon_mm.formats.media_values import get_path_kind
from energon_mm.formats.unused import UnusedField, collect_unused_fields

_MEDIA_KIND_BY_TAG: dict[str, MediaKind] = {
    "<image>": "image",
    "<audio>": "audio",
    "<|audio|>": "audio",
    "<video>": "video",
}
MEDIA_TAG = re.compile(f"({'|'.join(map(re.escape, _MEDIA_KIND_BY_TAG))})")
# Qwen-VL and Qwen-Audio write a file's path between two tags.
_MEDIA_KIND_BY_ELEMENT: dict[str, MediaKind] = {
    **dict.fromkeys(["img", "image"], "image"),
    **dict.fromkeys(["vid", "video"], "video"),
    "audio": "audio",
}
_INLINE_PATH = re.compile(rf"<({'|'.join(_MEDIA_KIND_BY_ELEMENT)})>([^<>\n]+)</\1>", re.IGNORECASE | re.ASCII)
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_MEDIA_KIND_BY_PART_TYPE: dict[str, MediaKind] = {
    **dict.fromkeys(["image", "image_url", "input_image"], "image"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "audio"),
    **dict.fromkeys(["video", "video_url"], "video"),
}
_TEXT_PART_KEYS = frozenset(["type", "text"])
# The keys of a media part, and of an object that refers to a file.
_MEDIA_PART_KEYS = frozenset(["type", "tagged", "transcript", "index"])
_REFERENCE_KEYS = frozenset(
    ["url", "path", "bytes", "base64", "data", "format", "array", "sampling_rate", "stored", "name"]
)


@dataclass(slots=True)
class MediaSlot:
    """A position for media. If `reference` is None, the next entry of the record's media key fills it."""

    kind: MediaKind
    reference: object = None
    #: Written as a tag such as `<image>`.
    tagged: bool = False
    transcript: object = None
    #: The part's explicit index into the record's media key.
    index: int | None = None
    #: The part's other fields, which may set options for the file.
    other_fields: list[UnusedField] = field(default_factory=list)


def read_parts(content: object, allows_media: bool, unused: list[UnusedField]) -> list[str | MediaSlot]:
    """Return the text and media slots of `content`, and append the unused fields of its text parts to `unused`."""
    if isinstance(content, (list, tuple)):
        return [_read_typed_part(part, allows_media, unused) for part in content]
    if not isinstance(content, str) and isinstance(content, Mapping) and "type" in content:
        return [_read_typed_part(content, allows_media, unused)]
    text = read_text(content, "the content")
    if not allows_media or "<" not in text:
        return [text]
    parts: list[str | MediaSlot] = []
    offset = 0
    for match in _INLINE_PATH.finditer(text):
        if get_path_kind(match[2]) or "/" in match[2]:
            parts += _split_at_tags(text[offset : match.start()])
            parts.append(MediaSlot(_MEDIA_KIND_BY_ELEMENT[match[1].lower()], match[2].strip(), tagged=True))
            offset = match.end()
    return parts + _split_at_tags(text[offset:])


def _split_at_tags(text: str) -> list[str | MediaSlot]:
    return [
        MediaSlot(_MEDIA_KIND_BY_TAG[segment], tagged=True) if segment in _MEDIA_KIND_BY_TAG else segment
        for segment in MEDIA_TAG.split(text)
        if segment
    ]


def collect_unused_reference_fields(reference: object) -> list[UnusedField]:
    """Return the unused fields of an object that refers to a file, or of a list of such frames."""
    if isinstance(reference, list):
        return [entry for frame in reference for entry in collect_unused_reference_fields(frame)]
    return collect_unused_fields(reference, _REFERENCE_KEYS, "part") if isinstance(reference, Mapping) else []


def _read_typed_part(part: object, allows_media: bool, unused: list[UnusedField]) -> str | MediaSlot:
    if not isinstance(part, (dict, Mapping)):
        return read_text(part, "a part")
    part_type = part.get("type") or _infer_part_type(part)
    if part_type in _TEXT_PART_TYPES:
        if part.keys() != _TEXT_PART_KEYS:
            unused += collect_unused_fields(part, _TEXT_PART_KEYS, "part")
        return read_text(part.get("text"), "a text part")
    if (kind := _MEDIA_KIND_BY_PART_TYPE.get(str(part_type))) is None:
        raise BadSample(f"unknown part type {repr(part_type)[:40]}; use text, image, audio or video")
    if not allows_media:
        raise BadSample(f"an assistant turn has a part of type {kind}; move it to a user turn")
    key = next((key for key in (part_type, kind, f"{kind}_url", "url", "path") if not is_absent(part.get(key))), None)
    reference = None if key is None else part[key]
    if reference is None and get_first_non_null(part, "base64", "bytes") is not None:
        reference = {key: value for key, value in part.items() if key in _REFERENCE_KEYS}
        other_fields = collect_unused_fields(part, _MEDIA_PART_KEYS | _REFERENCE_KEYS, "part")
    else:
        other_fields = collect_unused_fields(part, _MEDIA_PART_KEYS.union([key] if key else []), "part")
    index = None if is_absent(part.get("index")) else read_count(part["index"], "index")
    return MediaSlot(kind, reference, part.get("tagged") is True, part.get("transcript"), index, other_fields)


def _infer_part_type(part: Fields) -> str:
    present_keys = [key for key in (*_MEDIA_KIND_BY_PART_TYPE, "text") if not is_absent(part.get(key))]
    if len(present_keys) > 1:
        raise BadSample(
            f"one part has both {' and '.join(present_keys)}, so their order is undefined; use one part for each"
        )
    if present_keys:
        return present_keys[0]
    return next((key for key in _MEDIA_KIND_BY_PART_TYPE if part.get(key) is not None), "text")
