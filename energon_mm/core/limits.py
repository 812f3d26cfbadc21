"""Limits on one sample. They exceed real use, and are checked before memory is allocated."""

from energon_mm.core.errors import BadSample

MAX_RECORD_BYTES = 64 << 20
MAX_JSON_DEPTH = 100
#: About twice the text of a million tokens.
MAX_TEXT_CHARACTERS = 8_000_000
#: What is read of one file: all of it, or a clip.
MAX_FILE_BYTES = 2 << 30
#: Totals over a sample. A file counts once for each reference to it, and a frame of a frame list is an image.
MAX_SAMPLE_FILES = 20_000
MAX_SAMPLE_MEDIA_BYTES = 4 << 30
MAX_SAMPLE_IMAGE_BYTES = 1 << 30
MAX_PIXELS = 150_000_000
#: The largest `min_pixels` of one file. It is twice the largest area that Qwen-VL takes.
MAX_UPSCALED_PIXELS = 1 << 25
#: For one clip, and for all clips of a sample.
MAX_AUDIO_SECONDS = 7200
MAX_VIDEO_FRAMES = 2_000_000
#: For a file that clips are taken from: the frames in an MP4 index, and audio in a format that cannot seek.
MAX_INDEXED_FRAMES = 10_000_000
MAX_RECORDING_SECONDS = 86_400


def require_within(amount: float, limit: int, unit: str, remedy: str) -> None:
    if amount > limit:
        raise BadSample(f"{amount:,.0f} {unit} is over the limit of {limit:,}; {remedy}", "over a limit")
