import pytest
from PIL import Image

from energon_mm import BadSample
from energon_mm.formats.records import read_record
from synthetic.media import encode_image, generate_photo
from tests.support.builders import assert_tensors_equal, get_encoder, make_chat


def load_image(image, model_type="llava_avlm", **options):
    pipeline = get_encoder(model_type, **options).pipeline
    example = pipeline.load(pipeline.plan(read_record(make_chat("Q", "A", image=image), None)))
    return example.media_spans[0].plan.recipe.header.jpeg_scale, example.items[0]["pixels"]


@pytest.mark.parametrize(
    ("size", "orientation", "model_type", "options", "expected_scale"),
    [
        ((1403, 701), 1, "llava_avlm", {}, 2),
        ((1403, 1361), 6, "llava_avlm", {}, 4),
        ((1403, 701), 8, "qwen2_vl", {"max_pixels": 12_000}, 8),
    ],
)
def test_a_large_jpeg_is_decoded_at_the_smallest_size_that_covers_the_resize(
    size, orientation, model_type, options, expected_scale
):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = encode_image(generate_photo(*size), exif=exif)
    default_scale, expected = load_image(image, model_type, **options)
    scale, pixels = load_image(image, model_type, scaled_jpeg_decoding=True, **options)
    assert (default_scale, scale, pixels.shape) == (1, expected_scale, expected.shape)
    assert 0 < (pixels.float() - expected).abs().mean() < 4


@pytest.mark.parametrize(("size", "image_format"), [((900, 600), "JPEG"), ((1400, 700), "PNG")])
def test_other_images_are_unchanged(size, image_format):
    image = encode_image(generate_photo(*size), image_format)
    assert_tensors_equal(load_image(image, scaled_jpeg_decoding=True), load_image(image))


def test_a_truncated_jpeg_with_an_end_marker_is_still_refused():
    image = encode_image(generate_photo(1403, 1361))
    with pytest.raises(BadSample, match="truncated"):
        load_image(image[: len(image) // 2] + b"\xff\xd9", scaled_jpeg_decoding=True)
