"""Media files that record their reads, and builders of clips."""

from itertools import count

from energon_mm.core.conversation import Media
from energon_mm.core.media_file import MediaFile
from energon_mm.core.media_options import MediaOptions

_FILE_NUMBERS = count()


class RecordingFile(MediaFile):
    """`error` is raised by each read after the first `successful_read_count`."""

    def __init__(self, content, error=None, successful_read_count=0):
        self._content, self._number, self.read_sizes = content, next(_FILE_NUMBERS), []
        self._error, self._successful_read_count = error, successful_read_count

    @property
    def identity(self):
        return "recording", self._number

    def __len__(self):
        return len(self._content)

    def read_range(self, offset, size):
        if self._error and len(self.read_sizes) >= self._successful_read_count:
            raise self._error
        self.read_sizes.append(len(data := self._content[offset : offset + size]))
        return data


def make_clip(kind, content, start_seconds=None, end_seconds=None, **options):
    """Return a `Media` with options. `content` is a file, or a list of the bytes of frames."""
    options = MediaOptions(start_seconds, end_seconds, **options)
    if isinstance(content, list):
        return Media(kind, "clip", frames=tuple(Media("image", "frame", frame) for frame in content), options=options)
    return Media(kind, "clip", content, options=options)
