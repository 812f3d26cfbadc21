"""Video files and frame lists: `read_video_header` validates and measures one, and `decode_frames` decodes it."""

from energon_mm.media.video.frames import decode_frames
from energon_mm.media.video.header import VideoHeader, read_stated_duration, read_stated_header, read_video_header

__all__ = ["VideoHeader", "decode_frames", "read_stated_duration", "read_stated_header", "read_video_header"]
