"""The size and orientation of an image, and the checks that need no decoding."""

import struct
from dataclasses import dataclass

from PIL import ExifTags, Image, ImageFile, TiffImagePlugin
from PIL.JpegImagePlugin import JpegImageFile

from energon_mm.core.errors import BadSample
from energon_mm.core.limits import MAX_PIXELS, require_within
from energon_mm.media.decoding import make_media_error, translate_decoder_errors
from energon_mm.media.image.jpeg import has_jpeg_end_marker
from energon_mm.media.image.pillow import END_OF_CODESTREAM, START_OF_CODESTREAM, load_pixels, open_image
from energon_mm.media.image.png import PNG_SIGNATURE, decode_png_metadata, split_png_chunks

_METADATA_ERRORS = (SyntaxError, ValueError, TypeError, LookupError, OSError, OverflowError, struct.error)
# Bits of TIFF's NewSubfileType: a thumbnail or pyramid level, and a mask.
_AUXILIARY_SUBFILE = 0b101


@dataclass(frozen=True, slots=True)
class ImageHeader:
    #: The display size, after `orientation` is applied.
    height: int
    width: int
    #: EXIF orientation of the stored pixels, 1 to 8.
    orientation: int = 1
    #: "jpeg" or "png" for a complete, opaque 8-bit file, which needs none of Pillow's conversions.
    fast_path_codec: str | None = None
    #: 1, 2, 4 or 8. A "jpeg" may be decoded at a size that is smaller by this factor.
    jpeg_scale: int = 1


def read_image_header(data: bytes) -> ImageHeader:
    """Return the display size and the orientation. Pixels are decoded only if the file lacks its end marker.

    Raises:
        BadSample: `data` is damaged, animated, in an unsupported format or over `MAX_PIXELS`.
    """
    with translate_decoder_errors("an image"):
        png_chunks = split_png_chunks(data) if data.startswith(PNG_SIGNATURE) else None
        data = png_chunks.image_data if png_chunks else data
        with open_image(data) as image:
            width, height = image.size
            require_within(width * height, MAX_PIXELS, "pixels", "scale the image down")
            fast_path_codec, has_end_marker = None, True
            if png_chunks:
                image.info.update(decode_png_metadata(png_chunks).items())
                has_end_marker = png_chunks.has_end_chunk
                fast_path_codec = (
                    "png" if image.mode == "RGB" and data[24] == 8 and not image.has_transparency_data else None
                )
            elif isinstance(image, JpegImageFile):
                has_end_marker = has_jpeg_end_marker(image, data)
                fast_path_codec = "jpeg" if image.mode in ("RGB", "L") else None
            elif image.format == "JPEG2000" and data.rfind(END_OF_CODESTREAM) < data.find(START_OF_CODESTREAM):
                raise make_media_error("the JPEG 2000 file is truncated")  # OpenJPEG would leave missing tiles blank.
            orientation = _read_orientation(image)
            if orientation > 4:
                width, height = height, width
            _require_single_frame(image, data)
            if not has_end_marker:  # Only decoding shows whether more than the end marker is missing.
                load_pixels(image)
            return ImageHeader(height, width, orientation, fast_path_codec if has_end_marker else None)


def _read_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself.
        return 1
    try:
        # PNG's own getexif decodes the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _METADATA_ERRORS:  # Viewers ignore damaged metadata.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _require_single_frame(image: ImageFile.ImageFile, data: bytes) -> None:
    """Raise `BadSample` for several frames or pages. An MPO's extra images are previews, depth maps or gain maps."""
    if isinstance(image, JpegImageFile):
        return
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if _has_multiple_pages(image):
            raise BadSample("the TIFF has several pages; save each page as a separate image", "unsupported media")
    elif getattr(image, "is_animated", False):
        raise BadSample(
            f"the {image.format} is animated; save one frame as the image, or pass a GIF or MP4 as a video",
            "unsupported media",
        )
    elif image.format == "GIF" and "loop" in image.info and not data.rstrip(b"\0\r\n").endswith(b"\0;"):
        raise make_media_error("the animated GIF is truncated")


def _has_multiple_pages(image: TiffImagePlugin.TiffImageFile) -> bool:
    while True:
        if image.tag_v2.next is None:  # Pillow only warns about a truncated IFD, and continues without its tags.
            raise make_media_error("the TIFF is truncated in its tags")
        subfile_type = image.tag_v2.get(ExifTags.Base.NewSubfileType)
        if image.tell() and not (isinstance(subfile_type, int) and subfile_type & _AUXILIARY_SUBFILE):
            return True
        try:
            image.seek(image.tell() + 1)
        except EOFError:
            return False
