import pytest
from PIL import ExifTags, Image

from energon_mm.core.conversation import Media
from synthetic.media import encode_image
from tests.support.builders import get_encoder


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen2_vl", {"checkpoint": "qwen25vl_bytes", "image_scale": 0.7}),
        ("llava_avlm", {}),
        ("vila", {"pad_to_square": True}),
        ("videollm_online", {}),
    ],
)
def test_placement_locates_a_rectangle_on_the_previewed_pixels(model_type, options):
    image, exif = Image.new("RGB", (300, 200)), Image.Exif()
    image.paste((255, 0, 0), (90, 40, 180, 120))
    exif[ExifTags.Base.Orientation] = 6
    media = Media("image", "a.png", encode_image(image.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif))
    modality = get_encoder(model_type, **options).pipeline.spec.modalities["image"]
    plan = modality.plan(media)
    height, width, placement = modality.get_image_geometry(media, plan)
    (pixels,) = modality.preview(media, modality.load(media, plan))
    assert (height, width, *placement[:2]) == (200, 300, *pixels.shape[:2])
    rows, columns = (pixels[..., 0] > 200).nonzero().T.tolist()
    expected = [placement.left + x / width * placement.width for x in (90, 180)]
    expected += [placement.top + y / height * placement.height for y in (40, 120)]
    assert [min(columns), max(columns) + 1, min(rows), max(rows) + 1] == pytest.approx(expected, abs=1.5)
