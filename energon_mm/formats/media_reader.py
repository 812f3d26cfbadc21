"""Resolves a media reference to bytes: a path, a URI, base64, a Hugging Face struct or an in-memory object."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import soundfile
from PIL import ExifTags, Image

from energon_mm.core.conversation import Media, MediaKind
from energon_mm.core.errors import BadSample
from energon_mm.core.limits import MAX_SAMPLE_FILES, MAX_SAMPLE_IMAGE_BYTES, MAX_SAMPLE_MEDIA_BYTES, require_within
from energon_mm.core.media_file import MediaFile, has_equal_content
from energon_mm.formats.fields import get_one_of
from energon_mm.formats.files import DirectoryPathError, FileReader
from energon_mm.formats.frame_directories import list_frame_paths
from energon_mm.formats.media_values import SIGNATURE_BYTES, URL_PREFIX, detect_kind
from energon_mm.media.decoding import translate_decoder_errors

# Filtered float samples exceed 1 slightly; integer PCM samples exceed this bound.
_MAX_AMPLITUDE = 16
# Base64 text that begins with the signature of a media format.
_BASE64_MEDIA = re.compile(r"(/9j/|iVBOR|R0lGOD|UklGR|ZkxhQ|T2dnU|SUQz|SUkq|TU0A|AAAA|GkXf|Qk|//)[\w+/\r\n]{40,}=*\s*")


class LocatedMedia(NamedTuple):
    """Media whose size is known, and whose local file has not been read yet."""

    kind: MediaKind
    name: str
    content: bytes | MediaFile = b""
    frames: tuple[LocatedMedia, ...] = ()

    def read(self, *, tagged: bool = False, transcript: str | None = None, start_seconds: float = 0.0) -> Media:
        return Media(
            self.kind,
            self.name,
            frames=tuple(frame.read() for frame in self.frames),
            content=self.content,
            tagged=tagged,
            transcript=transcript,
            start_seconds=start_seconds,
        )


class MediaReader:
    """Locates one sample's media, and checks the limits on their totals before any local file is read."""

    def __init__(self, file_reader: FileReader) -> None:
        self._file_reader = file_reader
        self._content_by_path: dict[str, bytes | MediaFile] = {}
        self._file_count = self._media_bytes = self._image_bytes = 0

    def locate(self, kind: MediaKind, reference: object) -> LocatedMedia:
        """Resolve `reference`, which for a video may be a list or directory of frames, and add up its size."""
        if kind == "video" and isinstance(reference, list) and reference:
            frames = tuple(self.locate("image", frame) for frame in reference)
            return LocatedMedia(kind, frames[0].name, frames=frames)
        try:
            name, content = _resolve_reference(kind, reference, self._get_file)
        except DirectoryPathError as error:
            if kind != "video":
                raise
            return self.locate(kind, list_frame_paths(error.path, error.directory))
        if not len(content):
            raise BadSample(f"{name}: the file is empty; replace or remove it", "broken media")
        self._file_count += 1
        # Audio and video files count once their time ranges are known, in `require_sample_bytes`.
        self._media_bytes += len(content) * (kind not in ("audio", "video") or isinstance(content, bytes))
        self._image_bytes += len(content) * (kind == "image")
        require_within(self._file_count, MAX_SAMPLE_FILES, "media files in one sample", "split the sample")
        require_within(self._media_bytes, MAX_SAMPLE_MEDIA_BYTES, "bytes of media in one sample", "split the sample")
        require_within(self._image_bytes, MAX_SAMPLE_IMAGE_BYTES, "bytes of images in one sample", "split the sample")
        return LocatedMedia(kind, name, content)

    def is_other_file(self, location: str, known_media: Sequence[Media]) -> bool:
        """Return whether `location` is an existing file whose content differs from all of `known_media`."""
        content = self._find_file(location)
        return content is not None and not any(has_equal_content(media.content, content) for media in known_media)

    def detect_file_kind(self, location: str) -> MediaKind | None:
        """Return the kind of media in the file at `location`, or None if there is no such file."""
        content = self._find_file(location)
        if isinstance(content, MediaFile):
            content = content.read_range(0, SIGNATURE_BYTES)
        return None if content is None else detect_kind(content)

    def _find_file(self, location: str) -> bytes | MediaFile | None:
        try:
            return _resolve_reference("image", location, self._file_reader)[1]
        except BadSample:
            return None

    def _get_file(self, path: str) -> bytes | MediaFile:
        if path not in self._content_by_path:
            self._content_by_path[path] = self._file_reader(path)
        return self._content_by_path[path]


def _resolve_reference(kind: MediaKind, reference: object, file_reader: FileReader) -> tuple[str, bytes | MediaFile]:
    inline_name = f"inline {kind}"
    match reference:
        case str() if reference.startswith("data:"):
            return inline_name, _decode_base64(reference.partition(",")[2])
        case str() if reference.startswith("file://"):
            path = unquote(reference.removeprefix("file://").removeprefix("localhost"))
            return path, file_reader(path)
        case str() if URL_PREFIX.match(reference):
            raise BadSample(f"{reference[:200]} is a URL; download it first and use its local path", "URL")
        case str() if _BASE64_MEDIA.fullmatch(reference):
            return inline_name, _decode_base64(reference)
        case str() | PurePath():
            return str(reference), file_reader(str(reference))
        case bytes() | bytearray() | memoryview():
            return inline_name, bytes(reference)
        case Mapping() if isinstance(data := reference.get("bytes"), bytes):
            return str(reference.get("path") or inline_name), data
        case {"stored": str(part_name), "name": str(name)}:
            return name, file_reader(part_name)
        case {"base64": str(text)} | {"data": str(text)}:
            return inline_name, _decode_base64(text.rpartition(",")[2])
        case {"array": samples, "sampling_rate": int(sample_rate)} if samples is not None:
            return inline_name, _encode_waveform(samples, sample_rate)
        case Mapping() if isinstance(location := get_one_of(reference, "url", "path"), str):
            return _resolve_reference(kind, location, file_reader)
        case Image.Image():
            with translate_decoder_errors("an image"):
                reference.save(buffer := io.BytesIO(), "TIFF", exif=_extract_orientation_exif(reference))
            return inline_name, buffer.getvalue()
    raise BadSample(f"{repr(reference)[:80]} is not a valid {kind} reference; use a path, a data URI or bytes")


def _encode_waveform(samples: object, sample_rate: int) -> bytes:
    """Return `samples` as a float32 WAV file."""
    try:
        waveform = np.asarray(samples, np.float32)
    except TypeError, ValueError, OverflowError:
        waveform = None
    if waveform is None or waveform.ndim not in (1, 2) or not 0 < sample_rate < 1 << 31:
        raise BadSample("inline audio needs an `array` of numbers and a positive `sampling_rate`", "broken media")
    # Hugging Face and torchaudio put the channels first, and soundfile last.
    if waveform.ndim == 2 and waveform.shape[0] < waveform.shape[1]:
        waveform = waveform.T
    if waveform.size and np.abs(waveform).max() > _MAX_AMPLITUDE:
        raise BadSample("inline audio has samples far outside -1 to 1; scale integer samples to floats", "broken media")
    with translate_decoder_errors("audio"):
        soundfile.write(buffer := io.BytesIO(), waveform, sample_rate, "FLOAT", format="WAV")
    return buffer.getvalue()


def _extract_orientation_exif(image: Image.Image) -> Image.Exif:
    image.load()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return exif


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except ValueError as error:
        raise BadSample(f"inline media is not valid base64 ({error})", "broken media") from None
