"""Checks and measurements of a `Media` that need no model, and do not read a long file whole for a clip."""

from collections.abc import Iterable

from energon_mm.core.conversation import Media
from energon_mm.core.limits import MAX_SAMPLE_MEDIA_BYTES, require_within
from energon_mm.media.audio import read_clip_header
from energon_mm.media.embeddings import read_embeddings
from energon_mm.media.image import read_image_header
from energon_mm.media.video import read_video_header


def validate_media(media: Media) -> None:
    """Raise `BadSample` if the header or the options of `media` are invalid, or its time range is outside the file."""
    media.options.validate()
    match media.kind:
        case "image":
            read_image_header(media.data)
        case "audio":
            read_clip_header(media)
        case "video":
            read_video_header(media, frame_list_fps=1)
        case "embeddings":
            read_embeddings(media.data)


def require_sample_bytes(all_media: Iterable[Media], clip_byte_count: int = 0) -> None:
    """Raise `BadSample` if the files that are read whole, plus `clip_byte_count`, exceed the limit for one sample."""
    byte_count = clip_byte_count + sum(len(media.content) for media in all_media if not media.options.has_time_range)
    require_within(byte_count, MAX_SAMPLE_MEDIA_BYTES, "bytes of media in one sample", "split the sample")
