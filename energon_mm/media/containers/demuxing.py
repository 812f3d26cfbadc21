"""Opening containers with FFmpeg, and reading their packets."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import av
import filetype
from av.container import InputContainer
from av.index import IndexEntry
from av.stream import Discard, Stream

from energon_mm.media.containers.integrity import require_intact
from energon_mm.media.containers.mp4 import find_oversized_table
from energon_mm.media.containers.mpeg_systems import check_program_stream, check_transport_stream
from energon_mm.media.containers.structure import MATROSKA_SIGNATURE, StructureError
from energon_mm.media.decoding import make_media_error

# FFmpeg also reads playlists, which name further files and URLs. Only self-contained formats may open.
SELF_CONTAINED_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,ogg,mpegts,mpeg,flv,asf,gif,mp3,aac,ac3,eac3,flac,amr,wav,w64,aiff,caf,au",
    "protocol_whitelist": "none",
}
# These are read in blocks of a fixed size, so a valid file of unstated length ends in a short block.
_BLOCK_FORMATS = ("wav", "w64", "aiff", "caf", "au")
_PLAYLIST_FORMATS = ("hls", "dash", "concat", "sdp", "imf", "vobsub")
#: The number of packets between two checks of a limit. Their bit rate is representative of the stream's.
LIMIT_CHECK_INTERVAL = 16_384


class _ByteRangeReader:
    """A file object that reads a `memoryview` without copying all of it."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._offset = view, 0

    def read(self, size: int = -1, /) -> bytes:
        chunk = bytes(self._view[self._offset : None if size < 0 else self._offset + size])
        self._offset += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        new_offset = (0, self._offset, len(self._view))[whence] + offset
        if new_offset < 0:  # FFmpeg's error convention. A corrupt offset must not raise from the callback.
            return -1
        self._offset = new_offset
        return new_offset

    def tell(self) -> int:
        return self._offset


def open_container(
    data: bytes, media_kind: str, *, probe: bool = True, byte_range: slice = slice(None), format_name: str | None = None
) -> InputContainer:
    """Open `data[byte_range]` with FFmpeg, or raise `BadSample`.

    Args:
        data: The file's bytes.
        media_kind: "audio" or "video", for error messages.
        probe: Whether to decode some frames to determine the stream parameters. False has an effect only on MP4 and
            Matroska, whose headers describe the streams.
        byte_range: The part of `data` to read.
        format_name: The demuxer to use. None detects it.
    """
    has_stream_headers = data[4:8] == b"ftyp" or data.startswith(MATROSKA_SIGNATURE)
    options = SELF_CONTAINED_OPTIONS | ({"codec_whitelist": "none"} if has_stream_headers and not probe else {})
    try:
        return av.open(_ByteRangeReader(memoryview(data)[byte_range]), "r", format_name, container_options=options)
    except av.ArgumentError, av.InvalidDataError, av.EOFError:
        require_intact(data, media_kind)
        raise make_media_error(f"cannot be read as {media_kind} ({_describe_unreadable_format(data)})") from None
    except av.MemoryError:
        # FFmpeg also gives this error for an invalid size in a header. Otherwise, memory is exhausted.
        if table_name := find_oversized_table(data):
            raise make_media_error(f"damaged {media_kind}: the MP4 table {table_name} is larger than its box") from None
        raise


def _describe_unreadable_format(data: bytes) -> str:
    demuxer_name = _find_excluded_demuxer(data)
    if demuxer_name in _PLAYLIST_FORMATS or data.startswith(b"#EXTM3U"):
        return "it is a playlist, and the files that it names are never opened"
    if demuxer_name is not None:
        description = av.ContainerFormat(demuxer_name, "r").long_name
        return f"format {demuxer_name}, {description}, is not supported; convert it to MP4, Matroska or FLAC"
    if (mime_type := filetype.guess_mime(data)) is not None:
        return f"the content is {mime_type}, which is damaged or not supported"
    return "the format is unknown"


def _find_excluded_demuxer(data: bytes) -> str | None:
    """Return the detected demuxer if it is not on the whitelist. FFmpeg names it only in a log entry."""
    level = av.logging.get_level()
    skip_repeated = av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as entries:
            av.open(_ByteRangeReader(memoryview(data)), "r", container_options=SELF_CONTAINED_OPTIONS).close()
    except av.ArgumentError, av.InvalidDataError, av.EOFError:
        pass
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skip_repeated)
    return next((name for _, name, message in entries if message.startswith("Format not on whitelist")), None)


@contextmanager
def check_structure_afterwards(data: bytes, container: InputContainer, media_kind: str) -> Iterator[None]:
    """Check the container's structure after the enclosed pass over its packets.

    The pass over the packets comes first because it rejects a file that exceeds a limit sooner.
    """
    try:
        yield
    except av.FFmpegError:  # ENOMEM is a fault of the file only if the check finds an invalid chunk size.
        require_intact_container(data, container, media_kind)
        raise
    require_intact_container(data, container, media_kind)


def require_intact_container(data: bytes, container: InputContainer, media_kind: str) -> None:
    """Run `require_intact`, and the checks for MPEG-TS and MPEG-PS, which have no signature."""
    require_intact(data, media_kind)
    try:
        if container.format.name == "mpegts":
            check_transport_stream(data)
        elif container.format.name == "mpeg":
            check_program_stream(data)
    except StructureError as error:
        raise error.to_bad_sample(media_kind) from None


def get_format_label(container: InputContainer) -> str:
    """Return a short name for messages. One demuxer reads MP4, HEIC and AVIF, which differ by their brand."""
    return container.metadata.get("major_brand", container.format.name).strip()


def require_decoder(stream: Stream) -> None:
    """Raise `BadSample` if FFmpeg has no decoder for `stream`."""
    if stream.codec_context is None:
        raise make_media_error(
            f"the {stream.type} codec in this {stream.container.format.long_name} file has no decoder"
        )


def iter_packets(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    """Yield the non-empty packets of `stream`, and raise `BadSample` if the file ends inside one."""
    for other_stream in container.streams:
        if other_stream.index != stream.index:
            other_stream.discard = Discard.all
    entries = stream.index_entries if container.format.name.startswith("mov") else ()
    if len(entries):
        _require_entries_inside([entries[len(entries) - 1]], container, stream)
    last_packet = None
    try:
        for packet in container.demux(stream):
            if packet.size:
                yield (last_packet := packet)
    except av.MemoryError:  # FFmpeg also gives this error for an invalid packet size.
        _require_entries_inside(entries, container, stream)
        raise
    if last_packet is not None and last_packet.is_corrupt and container.format.name not in _BLOCK_FORMATS:
        raise make_media_error(f"truncated {stream.type}: the last packet is incomplete")


def _require_entries_inside(entries: Iterable[IndexEntry], container: InputContainer, stream: Stream) -> None:
    for entry in entries:
        if not 0 <= entry.size <= (container.size or 0) - entry.pos:
            raise make_media_error(
                f"truncated {stream.type}: the index lists a packet at byte {entry.pos:,} that ends after the file"
            )


def copy_to_packet(data: bytes) -> av.Packet:
    """Return a packet with its own buffer, which has the padding that decoders read."""
    packet = av.Packet(len(data))
    packet.update(data)
    return packet


def estimate_length_multiple(container: InputContainer, stream: Stream, packet: av.Packet) -> float:
    """Return an estimate of the stream's length, as a multiple of the part that ends at `packet`.

    It lets a caller reject a stream without reading up to a limit. The estimate comes from the stated duration, which
    can be incorrect, so it is capped at the length that the file's size allows at half of the bit rate so far.
    """
    seconds_read = ((packet.pts or 0) - (stream.start_time or 0)) * float(stream.time_base or 0)
    if container.duration_estimation_method == "bitrate" or seconds_read <= 0 or not packet.pos:
        return 1.0
    duration_multiple = (container.duration or 0) / av.time_base / seconds_read
    return max(1.0, min(duration_multiple, 2 * (container.size or 0) / packet.pos))
