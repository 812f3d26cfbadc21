"""The check of a clip's time range against the duration of its file."""

from energon_mm.core.errors import BadSample
from energon_mm.core.media_options import MediaOptions

#: Annotations round a file's duration up, at most to a whole second.
END_TOLERANCE_SECONDS = 1.0


def require_range_inside(options: MediaOptions, duration: float, tolerance: float = END_TOLERANCE_SECONDS) -> None:
    """Raise `BadSample` unless the range starts before `duration` seconds, and ends at most `tolerance` after it."""
    if (options.start_seconds or 0) >= duration or (options.end_seconds or 0) > duration + tolerance:
        raise make_range_error(options, f"is outside the duration of {duration:.10g} s")


def make_range_error(
    options: MediaOptions, cause: str, remedy: str = "correct the times, which are in seconds"
) -> BadSample:
    end = "the end" if options.end_seconds is None else f"{options.end_seconds:.10g} s"
    return BadSample(
        f"the range from {options.start_seconds or 0:.10g} s to {end} {cause}; {remedy}",
        "bad time range",
    )
