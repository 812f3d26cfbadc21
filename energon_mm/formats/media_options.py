"""Reads the clip, frame sampling and resolution that a part or a record sets for its media."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields as list_dataclass_fields
from dataclasses import replace
from functools import lru_cache
from typing import Any

from energon_mm.core.conversation import Media
from energon_mm.core.errors import BadSample, add_error_context
from energon_mm.core.media_options import TIME_RANGE_OPTIONS, MediaOptions
from energon_mm.formats.fields import make_conflict_error, parse_number
from energon_mm.formats.sample_context import SampleContext
from energon_mm.formats.time_ranges import read_time_ranges
from energon_mm.formats.unused import UnusedField, make_field_error, normalize_key

#: The key of a part in a converted dataset, whose value has the fields of `MediaOptions`.
STORED_OPTIONS_KEY = "media_options"

_OPTION_KEY = re.compile(
    r"((?P<kind>image|video)_)?(?P<pixels>(min|max)_pixels)"
    r"|(?P<sampled>(sample|sampling|target)_)?(video_)?(?P<fps>fps|frame_rate)"
    r"|(?P<count>nframes|num_frames)"
)
_INTEGER_OPTIONS = ("nframes", "min_pixels", "max_pixels")
_SAMPLING_OPTIONS = frozenset(["fps", "nframes"])
_OPTION_NAMES = frozenset(field.name for field in list_dataclass_fields(MediaOptions))


@lru_cache(maxsize=1024)
def _match_option_key(key: str) -> re.Match[str] | None:
    return _OPTION_KEY.fullmatch(normalize_key(key))


def is_option_key(key: str) -> bool:
    return _match_option_key(key) is not None


def apply_options(fields: list[UnusedField], media: Sequence[Media], sample: SampleContext) -> dict[Media, Media]:
    """Return each of `media` for which `fields` set options, with those options. Remove the fields that were used.

    An option that an item already has takes precedence.
    """
    values: dict[Media, dict[str, float]] = {}
    used_fields: list[UnusedField] = []
    for start, end, clips, time_fields in read_time_ranges(fields, media, sample):
        used_fields += time_fields
        for clip in clips:
            if clip in values:
                raise make_conflict_error(used_fields[0].key, time_fields[0].key)
            values[clip] = {"start_seconds": start} | ({} if end is None else {"end_seconds": end})
    for field in fields:
        if field.key == STORED_OPTIONS_KEY and field.level == "part":
            values[media[0]] = _read_stored_options(field)
            used_fields.append(field)
        elif field.level != "turn" and (match := _match_option_key(field.key)):
            for item in media:
                if name := _get_option_name(match, field, item, sample):
                    value = read_option_value(name, field)
                    if values.setdefault(item, {}).setdefault(name, value) != value:
                        raise make_field_error(field, f"and another key set different values of `{name}`; keep one")
                    used_fields.append(field)
    if used_fields:
        used_ids = set(map(id, used_fields))
        fields[:] = [field for field in fields if id(field) not in used_ids]
    return {item: add_default_options(item, defaults) for item, defaults in values.items()}


def _get_option_name(match: re.Match[str], field: UnusedField, media: Media, sample: SampleContext) -> str | None:
    """Return the option that a field sets for `media`, or None if it does not apply or is metadata."""
    if match["pixels"]:
        return match["pixels"] if media.kind in ([match["kind"]] if match["kind"] else ["image", "video"]) else None
    if media.kind != "video":
        return None
    if match["count"]:  # On a record, `num_frames` is the length of the file.
        return "nframes" if field.level == "part" or match["count"] == "nframes" else None
    if media.frames:
        return "frame_rate"
    if match["sampled"] or (field.level == "part" and match["fps"] == "fps"):
        return "fps"
    with add_error_context(media.name):
        file_fps = sample.get_video_header(media).fps
    if math.isclose(fps := read_option_value("fps", field), file_fps, rel_tol=0.02):
        return None
    if fps > file_fps or match["fps"] == "frame_rate":
        raise make_field_error(
            field,
            f"is {fps:g}, but {media.name} has {file_fps:g} frames a second; to set the sampling, use `sample_fps`",
        )
    return "fps"


def read_option_value(name: str, field: UnusedField) -> float:
    number = None if isinstance(field.value, bool) else parse_number(field.value)
    is_integer = name in _INTEGER_OPTIONS
    if number is None or not 0 < number < 1e12 or (is_integer and not number.is_integer()):
        expected = "integer" if is_integer else "number"
        raise make_field_error(field, f"must be a positive {expected}, not {repr(field.value)[:60]}")
    return int(number) if is_integer else number


def _read_stored_options(field: UnusedField) -> dict[str, float]:
    if not isinstance(field.value, Mapping) or field.value.keys() - _OPTION_NAMES:
        raise make_field_error(field, f"must be an object with keys from {', '.join(sorted(_OPTION_NAMES))}")
    return {
        name: 0.0 if (name, value) == ("start_seconds", 0) else read_option_value(name, field._replace(value=value))
        for name, value in field.value.items()
    }


def add_default_options(media: Media, defaults: Mapping[str, float]) -> Media:
    """Return `media` with those of `defaults` that its own options do not override."""
    if defaults.keys() >= _SAMPLING_OPTIONS:
        raise BadSample(f"{media.name}: both `fps` and `nframes` are set; keep one", "unsupported field")
    own = media.options.to_dict()
    overridden = {name for group in (_SAMPLING_OPTIONS, TIME_RANGE_OPTIONS) if group & own.keys() for name in group}
    values: dict[str, Any] = {name: value for name, value in defaults.items() if name not in overridden} | own
    if values.get("min_pixels", 0) > values.get("max_pixels", math.inf):
        raise BadSample(
            f"{media.name}: `min_pixels` {values['min_pixels']:,} is over `max_pixels` {values['max_pixels']:,}; "
            "lower it",
            "unsupported field",
        )
    return replace(media, options=MediaOptions(**values)) if values != own else media
