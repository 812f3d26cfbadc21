"""RGB pixels from an image file, using the fastest CPU decoder that supports it."""

import imagecodecs
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from energon_mm.media.decoding import translate_decoder_errors
from energon_mm.media.image.header import ImageHeader
from energon_mm.media.image.jpeg import ends_in_gray_fill, require_complete_scan
from energon_mm.media.image.pillow import decode_to_rgb, open_image
from energon_mm.media.image.png import PNG_SIGNATURE, split_png_chunks


def decode_image(data: bytes, header: ImageHeader) -> np.ndarray:
    """Return uint8 [H,W,3] pixels in their stored orientation. The caller applies `header.orientation`.

    Args:
        data: The file's bytes.
        header: The result of `read_image_header(data)`.
    """
    with translate_decoder_errors("an image"):
        if header.fast_path_codec == "jpeg":
            pixels = imagecodecs.jpeg_decode(data, outcolorspace="RGB", scale=header.jpeg_scale)
            if ends_in_gray_fill(pixels, is_scaled=header.jpeg_scale > 1):
                require_complete_scan(data)
            return pixels
        if data.startswith(PNG_SIGNATURE):
            data = split_png_chunks(data).image_data
        if header.fast_path_codec == "png":
            return imagecodecs.spng_decode(data)
        with open_image(data) as image:
            if isinstance(image, JpegImageFile):
                require_complete_scan(data)
            return decode_to_rgb(image, data)
