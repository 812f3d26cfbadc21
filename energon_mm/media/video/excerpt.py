"""The packets that a clip needs, copied out of their file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import av
from av.video.codeccontext import VideoCodecContext

from energon_mm.media.containers.demuxing import copy_to_packet

# What a decoder takes from the container where the bitstream does not state it.
_CODEC_PARAMETERS = (
    *("extradata", "width", "height", "pix_fmt", "codec_tag", "bits_per_coded_sample"),
    *("colorspace", "color_range", "color_primaries", "color_trc"),
)


@dataclass(frozen=True, slots=True)
class VideoExcerpt:
    decoder_name: str
    codec_parameters: Mapping[str, object]
    #: The stream's first packet, if `packets` start later. It can hold parameter sets and the encoder's version.
    preamble: bytes
    #: Consecutive packets in decoding order. The first is a SYNC packet.
    packets: list[bytes]

    @classmethod
    def from_packets(cls, codec: VideoCodecContext, preamble: bytes, packets: list[bytes]) -> VideoExcerpt:
        parameters = {name: value for name in _CODEC_PARAMETERS if (value := getattr(codec, name)) is not None}
        return cls(codec.name, parameters, preamble, packets)

    @property
    def byte_count(self) -> int:
        return len(self.preamble) + sum(map(len, self.packets))

    def create_decoder(self) -> VideoCodecContext:
        codec = av.CodecContext.create(self.decoder_name, "r")
        assert isinstance(codec, VideoCodecContext)
        for name, value in self.codec_parameters.items():
            setattr(codec, name, value)
        return codec

    def iter_packets(self, codec: VideoCodecContext) -> Iterator[av.Packet]:
        """Pass the preamble to `codec`, then yield the packets for it."""
        if self.preamble:
            codec.decode(copy_to_packet(self.preamble))
            codec.decode(None)
            codec.flush_buffers()
        yield from map(copy_to_packet, self.packets)
