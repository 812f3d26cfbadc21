"""The sample against which unused fields are checked."""

from energon_mm.core.conversation import Conversation, Media
from energon_mm.media.audio import read_recording_header
from energon_mm.media.range_reader import read_without_retaining
from energon_mm.media.video import VideoHeader, read_stated_duration, read_stated_header, read_video_header

# The frames of a file of up to this size are counted.
_MAX_MEASURED_BYTES = 1 << 18


class SampleContext:
    """A conversation, and a cache of its video headers, which the frame rate and time range checks share."""

    __slots__ = ("_header_by_data_id", "conversation")

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self._header_by_data_id: dict[int, VideoHeader] = {}

    def get_video_header(self, video: Media) -> VideoHeader:
        """Return the header of a whole video file, whatever its options. A large file's is as its container states."""
        if (data_id := id(video.content)) not in self._header_by_data_id:
            self._header_by_data_id[data_id] = (
                read_stated_header(video.content)
                if len(video.content) > _MAX_MEASURED_BYTES
                else read_video_header(
                    Media("video", video.name, read_without_retaining(video.content)), frame_list_fps=1
                )
            )
        return self._header_by_data_id[data_id]

    def get_duration_seconds(self, media: Media) -> float:
        """Return the duration of a whole audio or video file."""
        if media.kind == "audio":
            audio_header = read_recording_header(media.content)
            return audio_header.sample_count / audio_header.sample_rate
        if len(media.content) > _MAX_MEASURED_BYTES:
            return read_stated_duration(media.content)
        video_header = self.get_video_header(media)
        return video_header.frame_count / video_header.fps
