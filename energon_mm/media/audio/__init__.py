"""Audio: `read_clip_header` validates and measures a `Media`, and `decode_clip` decodes it.

`read_audio_header` and `decode_audio` do so for the bytes of a whole file.
"""

from energon_mm.media.audio.clips import decode_clip, read_clip_header, read_recording_header
from energon_mm.media.audio.header import AudioHeader, read_audio_header
from energon_mm.media.audio.waveform import decode_audio

__all__ = [
    "AudioHeader",
    "decode_audio",
    "decode_clip",
    "read_audio_header",
    "read_clip_header",
    "read_recording_header",
]
