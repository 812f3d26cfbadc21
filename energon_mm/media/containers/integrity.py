"""Detection of truncated and concatenated files from the container's structure.

FFmpeg and libsndfile read a truncated file as a shorter one, and most concatenated files as their first part.
"""

import re
from collections.abc import Callable
from contextlib import suppress

from energon_mm.media.containers.amr import check_amr
from energon_mm.media.containers.asf import check_asf
from energon_mm.media.containers.avi import check_avi
from energon_mm.media.containers.flac import check_flac
from energon_mm.media.containers.flv import check_flv
from energon_mm.media.containers.gif import check_gif
from energon_mm.media.containers.matroska import check_matroska, find_segment_end
from energon_mm.media.containers.mp4 import check_mp4
from energon_mm.media.containers.ogg import check_ogg
from energon_mm.media.containers.pcm import (
    check_aiff,
    check_au,
    check_caf,
    check_nist,
    check_w64,
    check_wav,
    find_wav_bounds,
)
from energon_mm.media.containers.structure import (
    ASF_SIGNATURE,
    MATROSKA_SIGNATURE,
    W64_SIGNATURE,
    StructureError,
    make_truncation_error,
    skip_id3_tags,
)
from energon_mm.media.range_reader import RangeReader

# The bytes that are read at one end of a file. They hold the largest Ogg page.
_EDGE_BYTES = 1 << 17

_CHECKS_BY_SIGNATURE: list[tuple[re.Pattern[bytes], Callable[[bytes], None]]] = [
    (re.compile(signature, re.DOTALL), check_structure)
    for signature, check_structure in (
        (rb"fLaC", check_flac),
        (rb"(?:RIF[FX]|RF64|BW64)....WAVE", check_wav),
        (rb"....(?:ftyp|moov|mdat|free|wide|skip)", check_mp4),
        (re.escape(MATROSKA_SIGNATURE), check_matroska),
        (rb"OggS", check_ogg),
        (rb"RIFF....AVI ", check_avi),
        (rb"FORM....AIF[FC]", check_aiff),
        (re.escape(W64_SIGNATURE), check_w64),
        (rb"\.snd|dns\.", check_au),
        (rb"caff", check_caf),
        (rb"NIST_1A", check_nist),
        (rb"#!AMR", check_amr),
        (rb"FLV", check_flv),
        (re.escape(ASF_SIGNATURE), check_asf),
        (rb"GIF8", check_gif),
    )
]


def require_intact(data: bytes, media_kind: str) -> None:
    """Raise `BadSample` if the container shows that it is truncated, or that another file follows it."""
    start = skip_id3_tags(data, 0)
    for signature, check_structure in _CHECKS_BY_SIGNATURE:
        if signature.match(data, start):
            try:
                return check_structure(data[start:])
            except StructureError as error:
                raise error.to_bad_sample(media_kind) from None


def require_stated_size(reader: RangeReader, media_kind: str) -> None:
    """Raise `BadSample` if the first or last bytes of a WAV, Matroska or Ogg file show that it is truncated."""
    file_start, end = reader.read_range(0, _EDGE_BYTES), None
    try:
        if file_start.startswith(MATROSKA_SIGNATURE):
            end = find_segment_end(file_start)
        elif file_start.startswith(b"WAVE", 8):
            with suppress(StructureError):  # The samples start after `_EDGE_BYTES` of metadata.
                end = find_wav_bounds(file_start, reader.size)[1]
        elif file_start.startswith(b"OggS"):
            file_end = reader.read_range(max(0, reader.size - _EDGE_BYTES), _EDGE_BYTES)
            try:
                check_ogg(file_end[file_end.rfind(b"OggS\0") :])
            except StructureError:
                raise StructureError("truncated", "the file does not end with the last page of an Ogg stream") from None
        if end is not None and end > reader.size:
            raise make_truncation_error(reader.size, end)
    except StructureError as error:
        raise error.to_bad_sample(media_kind) from None
