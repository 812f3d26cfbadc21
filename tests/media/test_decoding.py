"""Only a fault of the sample becomes `BadSample`."""

import errno
import io

import av
import imagecodecs
import numpy as np
import pytest
import safetensors.torch
import soundfile
from PIL import Image

from energon_mm import BadSample
from energon_mm.media.audio import read_audio_header
from energon_mm.media.decoding import translate_decoder_errors
from synthetic.media import encode_audio, encode_image, generate_photo, generate_speech


@pytest.mark.parametrize(
    "error",
    [
        ImportError("No module named 'codec'"),
        imagecodecs.DelayedImportError("jpeg_decode"),
        OSError("libcodec.so.1: cannot open shared object file: No such file or directory"),
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.EIO, "Input/output error"),
        MemoryError(),
        av.error.MemoryError(errno.ENOMEM, "Cannot allocate memory"),
        av.error.OSError(errno.EMFILE, "Too many open files"),
        *(
            error_type("bug")
            for error_type in (NameError, AttributeError, TypeError, IndexError, ValueError, AssertionError)
        ),
    ],
    ids=repr,
)
def test_environment_errors_and_bugs_propagate(error, monkeypatch):
    data = encode_audio(generate_speech(0.2), format="M4A")

    def raise_error(*args, **kwargs):
        raise error

    monkeypatch.setattr(av, "open", raise_error)
    with pytest.raises(type(error)) as raised:
        read_audio_header(data)
    assert raised.value is error


def test_a_codec_that_pillow_lacks_propagates(monkeypatch):
    data = encode_image(generate_photo(16, 16))
    monkeypatch.delattr(Image.core, "jpeg_decoder")
    with pytest.raises(OSError, match="decoder jpeg not available"), translate_decoder_errors("an image"):
        Image.open(io.BytesIO(data)).load()


def test_a_wrong_argument_to_a_decoder_propagates():
    with pytest.raises(TypeError), translate_decoder_errors("audio"):
        soundfile.SoundFile(None)


@pytest.mark.parametrize(
    "decode",
    [
        lambda: Image.open(io.BytesIO(encode_image(generate_photo(64, 64))[:-200])).load(),
        lambda: Image.Exif().load(b"not a TIFF header"),
        lambda: imagecodecs.jpeg_decode(b"not a JPEG"),
        lambda: imagecodecs.spng_decode(b"not a PNG"),
        lambda: imagecodecs.jpeg_decode(encode_image(generate_photo(16, 16)), out=np.empty((1, 1, 3), np.uint8)),
        lambda: soundfile.SoundFile(io.BytesIO(b"not audio")),
        lambda: av.open(io.BytesIO(b"not video"), "r"),
        lambda: safetensors.torch.load(b"not tensors"),
        lambda: np.lib.format.read_array_header_1_0(io.BytesIO(b"\x03\x00{(\n")),
    ],
)
def test_input_that_a_decoder_rejects_is_a_bad_sample(decode):
    with pytest.raises(BadSample, match="cannot be read as media") as raised, translate_decoder_errors("media"):
        decode()
    assert raised.value.reason == "broken media"
    assert "<none>" not in str(raised.value)
