"""RGB frames from a video file or a frame list."""

from collections.abc import Iterator, Sequence

import numpy as np
from av.video.reformatter import VideoReformatter

from energon_mm.core.conversation import Media
from energon_mm.core.errors import add_error_context
from energon_mm.media.decoding import translate_decoder_errors
from energon_mm.media.image import decode_image, read_image_header
from energon_mm.media.range_reader import read_without_retaining
from energon_mm.media.video.frame_decoder import iter_selected_frames
from energon_mm.media.video.header import VideoHeader


def decode_frames(video: Media, header: VideoHeader, indices: Sequence[int]) -> Iterator[tuple[np.ndarray, int]]:
    """Decode selected frames.

    Args:
        video: A video file or a frame list.
        header: The result of `read_video_header(video, ...)`.
        indices: Non-decreasing frame indices.

    Yields:
        For each index, uint8 [H,W,3] pixels and the EXIF orientation that the caller must apply to them.
    """
    if video.frames:
        for index in indices:
            image = video.frames[header.first_frame + index]
            with add_error_context(image.name):
                image_header = read_image_header(image.data)
                pixels = decode_image(image.data, image_header)
            yield pixels, image_header.orientation
        return
    assert header.index is not None
    frame_numbers, repeat_counts = np.unique(np.asarray(indices, np.int64) + header.first_frame, return_counts=True)
    source = header.excerpt or (read_without_retaining(video.content) if video.options.has_time_range else video.data)
    reformatter = VideoReformatter()
    with translate_decoder_errors("video"):
        frames = iter_selected_frames(source, header.index, frame_numbers)
        for frame, repeat_count in zip(frames, repeat_counts, strict=True):
            pixels = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            for _ in range(repeat_count):
                yield pixels, header.orientation
