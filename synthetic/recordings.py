"""Long recordings, made by repeating the packets of a short one."""

import heapq
import io
from contextlib import ExitStack

import av


def repeat_tracks(file, format, tracks, seconds, **muxer_options):
    """Write `seconds` of each of `tracks` to `file`. A track is the first stream of a file's bytes, and is repeated."""
    with ExitStack() as stack:
        target = stack.enter_context(av.open(file, "w", format, container_options=muxer_options))
        sources = [stack.enter_context(av.open(io.BytesIO(data), "r")).streams[0] for data in tracks]
        streams = [
            _repeat_packets(source, target.add_stream_from_template(source, opaque=True), seconds) for source in sources
        ]
        for packet in heapq.merge(*streams, key=lambda packet: packet.dts * float(packet.time_base)):
            target.mux(packet)


def _repeat_packets(source, stream, seconds):
    originals = [packet for packet in source.container.demux(source) if packet.size]
    if source.type == "audio":  # The last packet is short.
        originals.pop()
    period = sum(packet.duration for packet in originals)
    for offset in range(0, round(seconds / source.time_base), period):
        for original in originals:
            if source.type == "audio" and (original.pts + offset) * source.time_base >= seconds:
                return
            packet = av.Packet(bytes(original))
            packet.pts, packet.dts, packet.duration = original.pts + offset, original.dts + offset, original.duration
            packet.time_base, packet.is_keyframe, packet.stream = source.time_base, original.is_keyframe, stream
            yield packet


def make_recording(format, tracks, seconds, **muxer_options):
    """Return the bytes that `repeat_tracks` writes."""
    repeat_tracks(file := io.BytesIO(), format, tracks, seconds, **muxer_options)
    return file.getvalue()
