"""Frame counts and frame selection for the `fps` and `nframes` options of one video."""

from collections.abc import Sequence

from energon_mm.core.conversation import Media
from energon_mm.core.errors import BadSample
from energon_mm.media.video import VideoHeader


def get_requested_frame_count(video: Media, header: VideoHeader) -> int | None:
    """Return `nframes` if it is set. A list of frames that is shorter is used whole, and a shorter file is refused."""
    if (frame_count := video.options.nframes) is None:
        return None
    if frame_count > header.frame_count and not video.frames:
        raise BadSample(
            f"`nframes` is {frame_count:,} but there are {header.frame_count:,} frames; lower it", "too few frames"
        )
    return min(frame_count, header.frame_count)


def sample_requested_frames(video: Media, header: VideoHeader) -> Sequence[int] | None:
    """Return evenly spaced frame indices for `fps` or `nframes`, or None if `video` sets neither."""
    if (fps := video.options.fps) is not None:
        return header.sample_frame_indices(max(1, int(header.frame_count * (fps / header.fps) + 1e-6)))
    frame_count = get_requested_frame_count(video, header)
    return None if frame_count is None else header.sample_frame_indices(frame_count)
