"""Reads the start and end times that select a clip of a video or audio file."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from energon_mm.core.conversation import Media
from energon_mm.core.errors import add_error_context
from energon_mm.formats.columns import parse_nested_text
from energon_mm.formats.fields import make_conflict_error, parse_number
from energon_mm.formats.sample_context import SampleContext
from energon_mm.formats.unused import UnusedField, make_field_error, normalize_key

_TIME_KEY = re.compile(
    r"((?P<scope>video|audio|clip|segment|time)_)?"
    r"((?P<bound>start|begin|end|stop)(_?(time|timestamp))?(_?(?P<unit>s|secs?|seconds?|ms|frame))?"
    r"|(?P<offset>offset)|(?P<pair>(?<=_)range|bound))"
)
_CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
# Datasets round their timestamps, and a cut is aligned to a frame.
_TOLERANCE_SECONDS, _RELATIVE_TOLERANCE = 0.25, 0.05


class TimeRange(NamedTuple):
    start_seconds: float
    end_seconds: float | None
    #: The files that it applies to, and the fields that set it.
    media: Sequence[Media]
    fields: Sequence[UnusedField]


@lru_cache(maxsize=1024)
def _match_time_key(key: str) -> re.Match[str] | None:
    return _TIME_KEY.fullmatch(normalize_key(key))


def read_time_ranges(fields: Sequence[UnusedField], media: Sequence[Media], sample: SampleContext) -> list[TimeRange]:
    """Return the ranges that `fields` select in `media`. Those of a file that is already cut select none."""
    fields_by_kind: dict[str | None, list[UnusedField]] = {}
    for field in fields:
        if match := _match_time_key(field.key):
            kind = match["scope"] if match["scope"] in ("video", "audio") else None
            fields_by_kind.setdefault(kind, []).append(field)
            if match["offset"]:  # In NeMo's manifests, `duration` beside `offset` is the length of the segment.
                fields_by_kind[kind] += [other for other in fields if other.key == "duration"]
    ranges = []
    for kind, time_fields in fields_by_kind.items():
        clips = [item for item in media if item.kind in ("video", "audio")]
        clips = [item for item in clips if item.kind == kind] or clips
        if clips and (time_range := _read_range(time_fields, clips, sample, is_explicit=kind is not None)):
            ranges.append(time_range)
    return ranges


def _read_range(
    fields: list[UnusedField], clips: list[Media], sample: SampleContext, is_explicit: bool
) -> TimeRange | None:
    start, end = _read_bounds(fields)
    if sample.conversation.stream:  # Its end follows from its `num_frames`.
        end = None
    if not start and end is None:
        return None
    field, clip = fields[0], clips[0]
    explicit_keys = f"`{clip.kind}_start` and `{clip.kind}_end`"
    if sample.conversation.stream:
        raise make_field_error(field, "selects a time range of a stream; use `video_start`")
    if len({item.name for item in clips}) > 1:
        raise make_field_error(field, f"selects a time range, but there are {len(clips)} files; put it in a typed part")
    if not clip.frames and _is_already_trimmed(start, end, clip, sample):
        return None
    if any(other.level == "turn" for other in fields):
        raise make_field_error(field, "selects a time range, which a turn cannot; put it in the file's typed part")
    if not is_explicit and field.level == "record":
        has_both_bounds = len(fields) > 1 or isinstance(parse_nested_text(field.value), list | tuple)
        if end is None or not has_both_bounds or clip.frames:
            raise make_field_error(field, f"may be a time in another file; to select a clip, use {explicit_keys}")
        if "offset" not in field.key and _is_in_answer(start, end, sample):
            raise make_field_error(field, f"is also in the answer, as a label; to select a clip, use {explicit_keys}")
    if end is not None and end <= start:
        raise make_field_error(field, f"selects the empty range from {start:g} s to {end:g} s; correct the times")
    return TimeRange(start, end, clips, fields)


def _read_bounds(fields: list[UnusedField]) -> tuple[float, float | None]:
    bounds: dict[str, tuple[float, str]] = {}
    for field in fields:
        match = _match_time_key(field.key)
        if match is None:
            values = {"duration": field.value}
        elif match["pair"]:
            pair = parse_nested_text(field.value)
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise make_field_error(field, f"must be a start and an end in seconds, not {repr(pair)[:60]}")
            values = dict(zip(("start", "end"), pair, strict=True))
        else:
            values = {"end" if match["bound"] in ("end", "stop") else "start": field.value}
        for name, value in values.items():
            seconds = _read_seconds(field, value, match and match["unit"])
            if bounds.setdefault(name, (seconds, field.key))[0] != seconds:
                raise make_conflict_error(bounds[name][1], field.key)
    start = bounds["start"][0] if "start" in bounds else 0.0
    if "end" in bounds:
        return start, bounds["end"][0]
    return start, start + bounds["duration"][0] if "duration" in bounds else None


def _read_seconds(field: UnusedField, value: object, unit: str | None) -> float:
    if isinstance(value, str) and (clock := _CLOCK_TIME.fullmatch(value.strip())):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    number = None if isinstance(value, bool) else parse_number(value)
    if number is None or not 0 <= number < 1e12:
        raise make_field_error(field, f"must be a time in seconds or as H:MM:SS, not {repr(value)[:60]}")
    if unit == "frame" and number:
        raise make_field_error(field, "selects a range by frames, which is not supported; give it in seconds")
    return number / 1000 if unit == "ms" else number


def _is_already_trimmed(start: float, end: float | None, clip: Media, sample: SampleContext) -> bool:
    """Return whether the times are those of the whole file in the recording that it was cut from."""
    with add_error_context(clip.name):
        file_seconds = sample.get_duration_seconds(clip)
    if end is None:
        return start >= file_seconds
    return abs(end - start - file_seconds) <= min(_TOLERANCE_SECONDS, _RELATIVE_TOLERANCE * file_seconds)


def _is_in_answer(start: float, end: float, sample: SampleContext) -> bool:
    answers = " ".join(turn.text for turn in sample.conversation.turns if turn.learn)
    numbers = [float(text) for text in _NUMBER.findall(answers)]
    return all(any(abs(number - bound) <= 0.5 for number in numbers) for bound in (start, end))
