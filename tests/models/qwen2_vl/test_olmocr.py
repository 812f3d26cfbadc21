"""`configs/olmocr.yaml`. `olmocr.jsonl` holds token ids and labels that the original olmOCR code produced."""

import base64
from pathlib import Path

import pytest
import yaml
from PIL import Image
from transformers import AutoImageProcessor

from synthetic import media
from synthetic.checkpoints import REPOSITORY_ROOT, get_checkpoint
from tests.support.builders import get_encoder
from tests.support.records import read_jsonl

pytestmark = pytest.mark.slow

GOLDENS = read_jsonl(Path(__file__).with_name("olmocr.jsonl"))


def get_olmocr_encoder():
    config = yaml.safe_load((REPOSITORY_ROOT / "configs/olmocr.yaml").read_text())
    options = {key: value for key, value in config["model"].items() if key not in ("type", "checkpoint")}
    return get_encoder(config["model"]["type"], sequence=config["sequence"], batch_format="transformers", **options)


def make_page_record(page, prompt="Read.", response="Text."):
    return {
        "input_prompt_image_base64": base64.b64encode(media.encode_image(page, "PNG")).decode(),
        "input_prompt_text": prompt,
        "response": response,
    }


@pytest.mark.parametrize("golden", GOLDENS)
def test_ids_labels_and_pixels_match_olmocr(golden):
    page = media.generate_page(*golden["page_size"])
    batch = get_olmocr_encoder().encode_records(
        [make_page_record(page, golden["input_prompt_text"], golden["response"])]
    )
    expected_ids = golden["ids_before_image"] + [151655] * golden["image_tokens"] + golden["ids_after_image"]
    assert batch["input_ids"][0].tolist() == expected_ids
    assert batch["labels"][batch["labels"] != -100].tolist() == golden["trained_ids"]
    assert batch["image_grid_thw"].tolist() == [golden["image_grid_thw"]]
    half_size_page = page.resize((page.width // 2, page.height // 2), Image.Resampling.LANCZOS)
    expected = AutoImageProcessor.from_pretrained(get_checkpoint("qwen2vl"))(half_size_page, return_tensors="pt")
    levels = (batch["pixel_values"] - expected["pixel_values"]).abs() * 255 * 0.26
    assert levels.max() <= 2 and levels.mean() < 0.05


@pytest.mark.parametrize(("size", "grid"), [((4400, 2200), [1, 40, 78]), ((500, 1000), [1, 64, 32])])
def test_pages_of_other_sizes_are_scaled_to_the_configured_size(size, grid):
    batch = get_olmocr_encoder().encode_records([make_page_record(Image.new("RGB", size))])
    assert batch["image_grid_thw"].tolist() == [grid]
