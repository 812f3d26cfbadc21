"""The settings that a part, a record or a blend source makes for one media file."""

import math
from collections.abc import Set
from dataclasses import dataclass, fields

from energon_mm.core.errors import BadSample
from energon_mm.core.limits import MAX_UPSCALED_PIXELS, MAX_VIDEO_FRAMES

#: Groups of fields, for `Modality.supported_options`.
TIME_RANGE_OPTIONS = frozenset({"start_seconds", "end_seconds"})
FRAME_OPTIONS = TIME_RANGE_OPTIONS | {"fps", "nframes", "frame_rate"}
PIXEL_OPTIONS = frozenset({"min_pixels", "max_pixels"})

_RATE_BOUNDS = (1e-6, 1e6)
_BOUNDS = {
    "start_seconds": (0, 1e9),
    "end_seconds": (0, 1e9),
    "fps": _RATE_BOUNDS,
    "nframes": (1, MAX_VIDEO_FRAMES),
    "min_pixels": (1, MAX_UPSCALED_PIXELS),
    "max_pixels": (1, 1e18),
    "frame_rate": _RATE_BOUNDS,
}


@dataclass(frozen=True, slots=True)
class MediaOptions:
    """A field that is None leaves the model's own setting in effect."""

    #: Audio and video: the time range to use, from the start of the file. The model's times count from its start.
    start_seconds: float | None = None
    end_seconds: float | None = None
    #: Video: the frames to sample for each second, or their total. At most one of the two is set.
    fps: float | None = None
    nframes: int | None = None
    #: Images, and each frame of a video: the bounds on the area after resizing.
    min_pixels: int | None = None
    max_pixels: int | None = None
    #: A video that is a list of frames: the rate at which they were extracted.
    frame_rate: float | None = None

    def to_dict(self) -> dict[str, float]:
        """Return the fields that are set."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    @property
    def has_time_range(self) -> bool:
        return self.start_seconds is not None or self.end_seconds is not None

    @property
    def has_pixel_range(self) -> bool:
        return self.min_pixels is not None or self.max_pixels is not None

    def validate(self) -> None:
        """Raise `BadSample` if a value is out of bounds, or contradicts another."""
        if self is NO_OPTIONS:
            return
        for name, value in self.to_dict().items():
            if not (bounds := _BOUNDS[name])[0] <= value <= bounds[1]:
                raise BadSample(f"`{name}` is {value}; set it between {bounds[0]:g} and {bounds[1]:g}")
        if self.end_seconds is not None and self.end_seconds <= (start := self.start_seconds or 0):
            raise BadSample(
                f"the range from {start:.10g} s to {self.end_seconds:.10g} s is empty; put its end after its start",
                "bad time range",
            )
        if self.fps is not None and self.nframes is not None:
            raise BadSample(f"`fps` is {self.fps} and `nframes` is {self.nframes}; set only one of them")
        if (self.min_pixels or 0) > (self.max_pixels or math.inf):
            raise BadSample(f"`min_pixels`, {self.min_pixels}, is over `max_pixels`, {self.max_pixels}; swap them")

    def require_only(self, names: Set[str], media_description: str) -> None:
        """Raise `BadSample` if a field other than `names` is set."""
        if self is not NO_OPTIONS and (other_names := self.to_dict().keys() - names):
            raise BadSample(
                f"`{min(other_names)}` does not apply to {media_description}; remove the key", "unsupported field"
            )

    def resolve_pixel_range(self, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """Return the bounds on the area, given the model's own. Those yield to a bound that is set here."""
        self.validate()
        max_pixels = self.max_pixels or max(max_pixels, self.min_pixels or 0)
        return self.min_pixels or min(min_pixels, max_pixels), max_pixels


NO_OPTIONS = MediaOptions()
