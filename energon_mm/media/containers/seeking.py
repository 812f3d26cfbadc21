"""Opening a part of an MP4 or Matroska file, whose indexes let FFmpeg seek to a timestamp."""

from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from energon_mm.core.limits import MAX_INDEXED_FRAMES, require_within
from energon_mm.media.containers.demuxing import SELF_CONTAINED_OPTIONS
from energon_mm.media.containers.integrity import require_stated_size
from energon_mm.media.containers.mp4 import count_edits, iter_tracks, read_track_length
from energon_mm.media.containers.structure import MATROSKA_SIGNATURE
from energon_mm.media.range_reader import RangeReader

_HANDLER_TYPES = {"video": b"vide", "audio": b"soun"}


@contextmanager
def open_seekable_container(reader: RangeReader, media_kind: str) -> Iterator[InputContainer | None]:
    """Yield the container, or None if only reading the whole file gives exact results or names the file's fault."""
    container = None
    if reader.read_range(0, 4) == MATROSKA_SIGNATURE:
        require_stated_size(reader, media_kind)
        container = _open_with_demuxer(reader, "matroska")
    elif _prepare_mp4(reader, _HANDLER_TYPES[media_kind]):
        container = _open_with_demuxer(reader, "mov")
    try:
        yield container
    finally:
        if container is not None:
            container.close()


def _open_with_demuxer(reader: RangeReader, format_name: str) -> InputContainer | None:
    reader.seek(0)
    try:
        return av.open(reader, "r", format_name, container_options=SELF_CONTAINED_OPTIONS)
    except av.FFmpegError:
        return None


def _prepare_mp4(reader: RangeReader, handler_type: bytes) -> bool:
    """Hide the tracks of other types, which FFmpeg would index too. Return whether the file is a seekable MP4."""
    has_track = False
    for track in iter_tracks(reader):
        if track.handler_type != handler_type:
            if not track.is_fragmented:
                reader.overrides[track.box.type_offset] = b"free"
            continue
        payload = track.read_payload()
        if handler_type == b"vide":
            frame_count = read_track_length(payload).sample_count
            require_within(frame_count, MAX_INDEXED_FRAMES, "frames in the file's index", "split the video")
        if count_edits(payload) > 1:  # The timestamps of their packets overlap.
            return False
        has_track = True
    return has_track
