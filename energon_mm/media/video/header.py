"""The frame size, timestamps and orientation of a video file or a frame list."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from energon_mm.core.conversation import Media
from energon_mm.core.errors import BadSample, add_error_context
from energon_mm.core.limits import MAX_INDEXED_FRAMES, MAX_PIXELS, require_within
from energon_mm.core.media_file import MediaFile
from energon_mm.core.media_options import MediaOptions
from energon_mm.media.cache import LruCache
from energon_mm.media.containers.demuxing import (
    get_format_label,
    iter_packets,
    open_container,
    require_decoder,
    require_intact_container,
)
from energon_mm.media.containers.mp4 import iter_tracks, read_track_lengths
from energon_mm.media.containers.seeking import open_seekable_container
from energon_mm.media.decoding import make_media_error, translate_decoder_errors
from energon_mm.media.image import read_image_header
from energon_mm.media.range_reader import open_range_reader, read_without_retaining
from energon_mm.media.time_range import make_range_error, require_range_inside
from energon_mm.media.video.excerpt import VideoExcerpt
from energon_mm.media.video.frame_decoder import FrameIndex
from energon_mm.media.video.frame_index import build_frame_index, require_frame_count
from energon_mm.media.video.seeking import index_time_range

# The EXIF orientation for the signs of (a, b, c, d) in the container's display matrix.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
# Containers round timestamps, Matroska to a millisecond.
_TIMESTAMP_TOLERANCE_SECONDS = 1e-3
# A clip whose first frame would be later than this starts with the frame that is still displayed.
_MAX_START_GAP_SECONDS = 0.25
# Cover art, chapter thumbnails, and the still images and their tiles in HEIF and AVIF.
_STILL_IMAGE_DISPOSITIONS = (
    Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image | Disposition.dependent
)
_STILL_IMAGE_BRANDS = ("avif", "heic", "heix", "mif1")


@dataclass(frozen=True, slots=True)
class VideoHeader:
    #: The display size, after `orientation` is applied.
    height: int
    width: int
    #: The average frame rate.
    fps: float
    #: Each frame's timestamp, in seconds from the first frame.
    times: np.ndarray
    #: The EXIF orientation of the decoded frames, 1 to 8.
    orientation: int = 1
    #: None for a frame list.
    index: FrameIndex | None = None
    #: For a time range: the number of its first frame, in `index` or in the frame list.
    first_frame: int = 0
    #: For a time range of a file that can seek: the packets that `index` describes.
    excerpt: VideoExcerpt | None = None

    @property
    def byte_count(self) -> int:
        """The bytes that it holds in memory."""
        return self.times.nbytes + sum(part.byte_count for part in (self.index, self.excerpt) if part)

    @property
    def frame_count(self) -> int:
        return len(self.times)

    def get_timestamp_seconds(self, frame_index: int) -> float:
        """Return a frame's timestamp in seconds, without the container's rounding if the frame rate is constant."""
        nominal_seconds, stored_seconds = frame_index / self.fps, float(self.times[frame_index])
        return (
            nominal_seconds if abs(nominal_seconds - stored_seconds) <= _TIMESTAMP_TOLERANCE_SECONDS else stored_seconds
        )

    def find_frame_indices(self, seconds: np.ndarray) -> list[int]:
        """Return the index of the frame displayed at each of `seconds`, which samples a variable frame rate evenly."""
        return (np.searchsorted(self.times, seconds + _TIMESTAMP_TOLERANCE_SECONDS, side="right") - 1).tolist()

    def sample_frame_indices(self, max_count: int) -> Sequence[int]:
        """Return `max_count` evenly spaced indices from the first frame to the last, or all if there are no more."""
        if max_count >= self.frame_count:
            return range(self.frame_count)
        return self.find_frame_indices(np.linspace(0, self.frame_count - 1, max_count).round() / self.fps)


# The indexes of files that cannot seek, and the stated lengths of those that can.
_INDEX_CACHE = LruCache[VideoHeader](32 << 20, lambda header: header.byte_count)
_STATED_HEADER_CACHE = LruCache[VideoHeader](16 << 20, lambda header: header.byte_count)


def read_video_header(video: Media, frame_list_fps: float) -> VideoHeader:
    """Return the frame size and timestamps. The stream is decoded only if its packets do not determine its frames.

    With a time range in `video.options`, the header describes that range as if it were the whole video.

    Args:
        video: A video file or a frame list.
        frame_list_fps: The frame rate of a frame list whose options state none. A file has its own.

    Raises:
        BadSample: `video` is damaged, in an unsupported format or over a limit, or its range is outside it.
    """
    (options := video.options).validate()
    if video.frames:
        return _read_frame_list_header(video, frame_list_fps)
    if options.frame_rate is not None:
        raise BadSample(
            f"a frame rate of {options.frame_rate:g} applies to a list of frames, and a video file has its own; "
            "remove the key, or set `fps` to sample at that rate",
            "unsupported field",
        )
    if not options.has_time_range:
        return _fit_frame_rate(_index_file(video.data))
    header = _index_range(content := video.content, options) or _INDEX_CACHE.get_or_compute(
        content, lambda: _index_file(read_without_retaining(content))
    )
    return _fit_frame_rate(_select_range(header, options))


def read_stated_header(content: bytes | MediaFile) -> VideoHeader:
    """Return the header of a whole file from its container's stated length and mean rate, without a frame index."""

    def read_header() -> VideoHeader:
        with open_range_reader(content, "video") as reader, open_seekable_container(reader, "video") as container:
            if container and container.duration and (stream := _find_only_video_stream(container)):
                header = _describe_stream(stream)
                seconds = stream.duration * stream.time_base if stream.duration and stream.time_base else None
                frame_count = max(1, round((seconds or container.duration / av.time_base) * header.fps))
                if frame_count <= MAX_INDEXED_FRAMES:
                    return replace(header, times=np.arange(frame_count) / header.fps)
        return _fit_frame_rate(
            _INDEX_CACHE.get_or_compute(content, lambda: _index_file(read_without_retaining(content)))
        )

    return _STATED_HEADER_CACHE.get_or_compute(content, read_header)


def read_stated_duration(content: bytes | MediaFile) -> float:
    """Return the duration in seconds that the container states. For MP4, FFmpeg need not build its index."""
    with open_range_reader(content, "video") as reader:
        tracks = [track for track in iter_tracks(reader) if track.handler_type == b"vide" and not track.is_fragmented]
        if len(tracks) == 1 and (seconds := tracks[0].read_duration()):
            return seconds
    header = read_stated_header(content)
    return header.frame_count / header.fps


def _read_frame_list_header(video: Media, default_fps: float) -> VideoHeader:
    options = video.options
    if (fps := options.frame_rate or options.fps) is None and options.has_time_range:
        raise make_range_error(options, "needs the frame rate of the list of frames", "set `sample_fps`")
    header = VideoHeader(0, 0, fps or default_fps, np.arange(len(video.frames)) / (fps or default_fps))
    header = _select_range(header, options) if options.has_time_range else header
    with add_error_context((first_frame := video.frames[header.first_frame]).name):
        image_header = read_image_header(first_frame.data)
    return replace(header, height=image_header.height, width=image_header.width)


def _index_file(data: bytes) -> VideoHeader:
    """Return the header of a whole file, with the frame rate that the container states."""
    for track in read_track_lengths(data, b"vide"):
        require_frame_count(track.sample_count)
    with translate_decoder_errors("video"), open_container(data, "video") as container:
        stream = _select_video_stream(data, container)
        header, (coded_width, coded_height) = _describe_stream(stream), _get_coded_size(stream)
        index, timestamps = build_frame_index(data, container, stream)
    if not coded_width * coded_height:
        raise make_media_error(f"the video's frame size is {coded_width}x{coded_height}")
    return replace(header, times=timestamps, index=index)


def _index_range(content: bytes | MediaFile, options: MediaOptions) -> VideoHeader | None:
    """Return the header of the frames around the range, with their times in the file, or None if it cannot seek."""
    with open_range_reader(content, "video") as reader, open_seekable_container(reader, "video") as container:
        if container is None or (stream := _find_only_video_stream(container)) is None:
            return None
        header = _describe_stream(stream)
        indexed = index_time_range(reader, container, stream, options)
        return indexed and replace(header, times=indexed.times, index=indexed.frame_index, excerpt=indexed.excerpt)


def _select_range(header: VideoHeader, options: MediaOptions) -> VideoHeader:
    """Return the frames from the start of the range up to, and not including, its end."""
    times, start_seconds, end_seconds = header.times, options.start_seconds or 0, options.end_seconds or math.inf
    require_range_inside(options, float(times[-1]) + 1 / header.fps)
    first, end = np.searchsorted(times, np.array([start_seconds, end_seconds]) - _TIMESTAMP_TOLERANCE_SECONDS).tolist()
    origin = float(times[min(first, len(times) - 1)])
    if first and origin - start_seconds > max(_MAX_START_GAP_SECONDS, 1 / header.fps) + _TIMESTAMP_TOLERANCE_SECONDS:
        first, origin = first - 1, start_seconds
    if first >= end:
        raise make_range_error(options, f"has no frame at {header.fps:g} frames per second")
    return replace(header, times=np.maximum(0, times[first:end] - origin), first_frame=first)


def _fit_frame_rate(header: VideoHeader) -> VideoHeader:
    """Replace the stated frame rate with the measured one if it is off by more than one frame."""
    last_seconds, interval_count = float(header.times[-1]), header.frame_count - 1
    if last_seconds > 0 and abs(last_seconds * header.fps - interval_count) > 1:
        return replace(header, fps=interval_count / last_seconds)
    return header


def _describe_stream(stream: av.VideoStream) -> VideoHeader:
    """Return the size, the stated frame rate and the orientation, without frames."""
    coded_width, height = _get_coded_size(stream)
    width = max(1, round(coded_width * float(stream.sample_aspect_ratio or 1)))
    require_within(max(width, coded_width) * height, MAX_PIXELS, "pixels per frame", "scale the video down")
    if (orientation := _read_orientation(stream)) > 4:
        width, height = height, width
    return VideoHeader(height, width, float(stream.average_rate or stream.guessed_rate or 1), np.zeros(0), orientation)


def _get_coded_size(stream: av.VideoStream) -> tuple[int, int]:
    return stream.codec_context.width, stream.codec_context.height


def _list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    return [stream for stream in container.streams.video if not stream.disposition & _STILL_IMAGE_DISPOSITIONS]


def _find_only_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the video track if there is exactly one, and it has a decoder and a frame size."""
    streams = _list_video_streams(container)
    is_usable = len(streams) == 1 and streams[0].codec_context is not None and all(_get_coded_size(streams[0]))
    return streams[0] if is_usable and get_format_label(container) not in _STILL_IMAGE_BRANDS else None


def _select_video_stream(data: bytes, container: InputContainer) -> av.VideoStream:
    """Return the first video track that is not a still image."""
    streams = _list_video_streams(container)
    format_label = get_format_label(container)
    if format_label in _STILL_IMAGE_BRANDS or (container.streams.video and not streams):
        raise make_media_error(f"this {format_label} file has no video track, only a still image")
    if not streams:
        require_intact_container(data, container, "video")
        raise make_media_error("the file has no video track")
    stream = streams[0]
    if len(streams) > 1:  # Cover art is often muxed as an ordinary track of one frame.
        stream = next((stream for stream in streams if _has_several_packets(data, stream.index)), stream)
    require_decoder(stream)
    return stream


def _has_several_packets(data: bytes, stream_index: int) -> bool:
    with open_container(data, "video", probe=False) as container:
        return len(list(islice(iter_packets(container, container.streams[stream_index]), 2))) == 2


def _read_orientation(stream: av.VideoStream) -> int:
    matrix = stream.codec_context.coded_side_data.get("display_matrix")
    if matrix is None:
        return 1
    signs = np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]])
    return _ORIENTATIONS.get(tuple(signs.tolist()), 1)
