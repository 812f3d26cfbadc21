"""Refuses unused fields that contain media, because the sample would be trained without that media."""

import re
from collections.abc import Sequence

from energon_mm.core.conversation import Conversation, Media, MediaKind
from energon_mm.core.media_file import has_equal_content
from energon_mm.formats.media_reader import MediaReader
from energon_mm.formats.media_values import URL_PREFIX, MediaValue, iter_media_values
from energon_mm.formats.unused import UnusedField, format_field_flag, make_field_error, normalize_key

_KEY_PATTERN_BY_KIND: dict[MediaKind, str] = {
    "image": "image|img|photo|picture|screenshot",
    "audio": "audio|speech|sound|wav",
    "video": "video|vid|frame",
}
# `audio_filepath`, `image_url`, `frames_dir`: such a key refers to media, regardless of its value.
_LOCATION_KEY_BY_KIND = {
    kind: re.compile(rf"(input_)?({pattern})s?_?(path|file|filepath|file_path|url|uri|bytes|base64|b64|dir|folder)s?")
    for kind, pattern in _KEY_PATTERN_BY_KIND.items()
}
_MEDIA_KEY = re.compile("|".join([*_KEY_PATTERN_BY_KIND.values(), "media"]))
_POSSIBLE_PATH_KEY = re.compile(f"{_MEDIA_KEY.pattern}|file|path")
# Chat exports link to profile images.
_AVATAR_KEY = re.compile("avatar|favicon")
_PROVENANCE_KEY = re.compile(r"source|orig|thumbnail|(^|_)(uu|u)?ids?$")


def refuse_unread_media(
    unused: Sequence[UnusedField], conversation: Conversation, used_media: Sequence[Media], reader: MediaReader
) -> None:
    """Raise `BadSample` if a field of `unused` contains media that is not in `used_media`, which includes frames."""
    kinds = {media.kind for media in used_media}
    for field in unused:
        key = normalize_key(field.key)
        is_avatar_url = isinstance(field.value, str) and _AVATAR_KEY.search(key) and URL_PREFIX.match(field.value)
        if is_avatar_url or (used_media and _PROVENANCE_KEY.search(key)):
            continue
        key_kind = next((kind for kind, pattern in _LOCATION_KEY_BY_KIND.items() if pattern.fullmatch(key)), None)
        is_new_kind = key_kind is not None and key_kind not in kinds
        for value in iter_media_values(field.value):
            # A URL beside the sample's own media is provenance metadata.
            is_source_url = is_new_kind and used_media and URL_PREFIX.match(value.location or "")
            if (is_new_kind and not is_source_url) or _is_unread_media(value, key, conversation, used_media, reader):
                kind = value.kind or key_kind or "media"
                target_keys = "`image`, `audio` or `video`" if kind == "media" else f"`{kind}`"
                is_mappable = field.level == "record" and kind != "media"
                flag_hint = f" (convert {format_field_flag(kind, field.key)})" if is_mappable else ""
                raise make_field_error(
                    field,
                    f"contains {kind} data that would not be trained on; list it under the record's {target_keys}"
                    f"{flag_hint} or in a typed part, or remove it",
                )


def _is_unread_media(
    value: MediaValue, key: str, conversation: Conversation, used_media: Sequence[Media], reader: MediaReader
) -> bool:
    if value.location is None:
        return not any(has_equal_content(media.content, value.data or b"") for media in used_media)
    if value.kind is None:
        return (
            not used_media
            and bool(_POSSIBLE_PATH_KEY.search(key))
            and reader.detect_file_kind(value.location) is not None
        )
    if not used_media:
        # A path that does not resolve may have the wrong root. An id or a sentence may just end in a media suffix.
        is_sentence = " " in value.location.strip() and not _POSSIBLE_PATH_KEY.search(key)
        is_identifier = _PROVENANCE_KEY.search(key) and not _MEDIA_KEY.search(key)
        is_answer = any(turn.role == "assistant" and turn.text == value.location for turn in conversation.turns)
        if not (is_sentence or is_identifier or is_answer) or URL_PREFIX.match(value.location):
            return True
    is_used = any(media.name == value.location for media in used_media)
    return not is_used and reader.is_other_file(value.location, used_media)
