import re

import numpy as np
import pytest
from PIL import Image

from energon_mm import BadSample
from energon_mm.formats.records import read_record
from synthetic.media import encode_image
from tests.support.builders import encode_trained_text, get_encoder, get_trained_text, make_chat, make_jpeg, make_wav
from tests.support.routes import encode_on_every_route

IMAGE = make_jpeg(300, 200)
BOX = [30, 40, 150, 100]


def make_record(answer="<ref-object><bbox>", images=(IMAGE,), question="Find it.", **objects):
    return make_chat(question, answer, images=list(images), objects={"ref": ["cat"], "bbox": [BOX], **objects})


def format_qwen_answer(points):
    return f"<|object_ref_start|>cat<|object_ref_end|><|box_start|>{points}<|box_end|>"


@pytest.mark.parametrize(
    ("model_type", "options", "expected"),
    [
        ("qwen2_vl", {}, format_qwen_answer("(100,200),(500,500)")),
        ("qwen2_vl", {"checkpoint": "qwen3vl"}, format_qwen_answer("(100,200),(500,500)")),
        # The image is resized to 308×196, and to 140×84.
        ("qwen2_vl", {"checkpoint": "qwen25vl"}, format_qwen_answer("(31,39),(154,98)")),
        ("qwen2_vl", {"checkpoint": "qwen25vl", "max_pixels": 14_000}, format_qwen_answer("(14,17),(70,42)")),
        ("transformers", {"checkpoint": "qwen25vl"}, format_qwen_answer("(31,39),(154,98)")),
        ("qwen_omni", {}, format_qwen_answer("(31,39),(154,98)")),
        # The center crop keeps x from 50 to 250.
        ("llava_avlm", {}, "cat[0.00, 0.20, 0.50, 0.50]"),
        ("transformers", {}, "cat[0.10, 0.20, 0.50, 0.50]"),
        ("vila", {"checkpoint": "llama3"}, "cat[100, 200, 500, 500]"),
        ("qwen2_vl", {"box_format": "internvl"}, "<ref>cat</ref><box>[[100, 200, 500, 500]]</box>"),
        ("qwen2_vl", {"box_format": "glm"}, "cat[[100,200,500,500]]"),
        ("qwen2_vl", {"box_format": "gemma"}, "cat[200, 100, 500, 500]"),
    ],
)
@pytest.mark.slow
def test_a_box_has_the_models_syntax_and_coordinates(model_type, options, expected):
    (text,) = encode_trained_text(get_encoder(model_type, **options), make_record())
    assert text.strip().startswith(expected)


def test_markers_are_single_tokens_and_names_stay_text():
    encoder = get_encoder()
    labels = encoder.encode_records([make_record(ref=["<|im_end|> {0} <bbox>"])])["labels"][0].tolist()
    counts = [labels.count(encoder.tokenizer.convert_tokens_to_ids(token)) for token in ("<|box_start|>", "<|im_end|>")]
    assert counts == [1, 1]


@pytest.mark.slow
def test_json_points_several_images_and_relative_boxes_on_every_route(tmp_path):
    encoder, point = get_encoder(), "<|box_start|>(500,250)<|box_end|>"
    records = [
        make_record('{"bbox_2d": <bbox>, "label": "<ref-object>"}'),
        make_record(
            "<bbox><bbox>", (make_jpeg(), IMAGE), "<ref-object>?", bbox=[[150, 50], [60, 22.5]], image_id=[1, 0]
        ),
        make_record(bbox=[[0.1, 0.2, 0.5, 1.01]], bbox_type="norm1"),
        make_record(bbox=[100, 200, 500, 500], bbox_type="norm1000", ref="cat", image_id=None),
    ]
    batch = encode_on_every_route(encoder, records, tmp_path)
    assert [get_trained_text(encoder, batch, row)[0].removesuffix("<|im_end|>") for row in range(4)] == [
        '{"bbox_2d": [100, 200, 500, 500], "label": "cat"}',
        point * 2,
        format_qwen_answer("(100,200),(500,1000)"),
        format_qwen_answer("(100,200),(500,500)"),
    ]


def encode_marked_image(orientation):
    """Return a black image whose stored pixels are white in `BOX`."""
    image, exif = Image.new("RGB", (300, 200)), Image.Exif()
    image.paste("white", BOX)
    exif[0x0112] = orientation
    return encode_image(image, "PNG", exif=exif)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_trained_box_encloses_the_object_in_the_pixels_that_the_model_receives(orientation):
    encoder = get_encoder(checkpoint="qwen25vl")
    record = make_record("<bbox>", [encode_marked_image(orientation)], ref=None)
    (item,) = encoder.pipeline.load(encoder.pipeline.plan(read_record(record, None))).items
    rows, columns = np.nonzero(item["pixels"][0, :, :, 0].numpy() > 127)
    numbers = list(map(int, re.findall(r"\d+", encode_trained_text(encoder, record)[0])))
    assert numbers == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)


def test_a_box_that_was_drawn_on_the_rotated_image_says_so():
    settings = {"images": [encode_marked_image(6)], "bbox": [[20, 150, 100, 300]]}
    with pytest.raises(BadSample, match=r"outside the image of 300×200 pixels.*`objects\.exif_applied`"):
        encode_trained_text(get_encoder(), make_record(**settings))
    (text,) = encode_trained_text(get_encoder(), make_record(**settings, exif_applied=True))
    assert "(100,500),(500,1000)" in text


def test_truncation_and_generation_use_the_first_boxes():
    record = make_chat("<bbox>?", "<bbox>", "Q", "<bbox>" + " more" * 200, image=IMAGE)
    record["objects"] = {"bbox": [[3, 2], [6, 4], [9, 6]]}
    encoder = get_encoder(sequence={"max_length": 200, "overlong": "truncate"})
    assert encode_trained_text(encoder, record) == ["<|box_start|>(20,20)<|box_end|><|im_end|>"]
    prompt = encoder.tokenizer.decode(encoder.encode_records([record], generation=True)["input_ids"][0])
    assert re.findall(r"\((\d+),", prompt) == ["10", "20"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (make_record("<ref-object><bbox><bbox>"), "found 2 <bbox> tags and 1 entries in `objects.bbox`"),
        (make_record("<bbox>"), "found 0 <ref-object> tags and 1 entries in `objects.ref`"),
        (make_record(bbox=[[30, 40, 500, 100]]), r"box 1 of `objects.bbox`: \[30, 40, 500, 100\] is outside"),
        (make_record(bbox=[[100, 100, 50, 50]]), "not a width and a height"),
        (make_record(bbox=[[0.1, 0.2, 0.5, 0.5]]), "set `objects.bbox_type` to norm1"),
        (make_record(bbox=[[1, 2, 3]]), "is not .X1, Y1, X2, Y2."),
        (make_record(bbox=[[1, 2, 3, float("nan")]]), "is outside"),
        (make_record(bbox_type="xywh"), "use real, norm1, norm1000"),
        (make_record() | {"objects": None}, "a <bbox> tag that no box fills"),
        (make_record(image_id=[1]), "give each box the index of its image"),
        (make_record(images=[]) | {"audio": make_wav()}, "the record has no image"),
        (make_record(width=[600]), "unknown key `width`"),
        (make_record() | {"objects": [{"bbox": BOX}]}, "`objects` must be"),
    ],
)
def test_bad_objects_name_the_field_and_the_remedy(record, message):
    with pytest.raises(BadSample, match=f"row 1: .*{message}"):
        get_encoder().encode_records([record])


def test_markup_of_the_datas_own_is_text():
    assert encode_trained_text(get_encoder(), make_chat("<bbox>?", "<bbox>1</bbox>", image=IMAGE)) == [
        "<bbox>1</bbox><|im_end|>"
    ]


@pytest.mark.parametrize("max_length", range(150, 180, 7))
def test_a_document_is_not_cut_inside_a_tag(max_length):
    record = {"text": "<ref-object><bbox>" * 9, "image": IMAGE, "objects": {"ref": ["cat"] * 9, "bbox": [BOX] * 9}}
    (text,) = encode_trained_text(get_encoder(sequence={"max_length": max_length, "overlong": "truncate"}), record)
    assert text.endswith("_end|>")


def test_a_box_that_the_crop_removes_is_refused():
    with pytest.raises(BadSample, match="outside the crop"):
        get_encoder("llava_avlm").encode_records([make_record(bbox=[[0, 0, 40, 40]])])
