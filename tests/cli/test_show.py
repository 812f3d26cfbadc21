import base64
import io
import re
from html.parser import HTMLParser

import pytest
from PIL import Image

from synthetic.media import encode_image
from tests.support.builders import MODEL_OPTIONS, make_chat, make_jpeg, make_wav, write_config, write_dataset
from tests.support.records import make_model_records

TEXT_TO_ESCAPE = "<script>alert(1)</script>\x1b]0;title\x07[bold]\u202e"


def test_trained_tokens_are_marked_and_placeholders_are_collapsed(tmp_path, run_cli, monkeypatch):
    dataset = write_dataset(tmp_path, [make_chat(TEXT_TO_ESCAPE, "A cat.", image=make_jpeg(), audio=make_wav())])
    config_file = write_config(tmp_path, "llava_avlm", data={"path": dataset})
    text = run_cli("show", config_file).out
    assert "<image>×576" in text and "<audio>×51" in text and "ASSISTANT:⟦ A cat.</s>⟧" in text
    assert "\\x1b]0;title\\x07[bold]\\u202e" in text
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[1;32m A cat.</s>\x1b[0m" in run_cli("show", config_file).out


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_OPTIONS)
def test_the_html_page_is_self_contained_and_escapes_text(tmp_path, run_cli, model_type):
    dataset = write_dataset(tmp_path, [make_chat(TEXT_TO_ESCAPE, TEXT_TO_ESCAPE), *make_model_records(model_type)])
    config_file = write_config(tmp_path, model_type, data={"path": dataset}, sequence={"packing": True})
    run_cli("show", config_file, "--html", tmp_path / "page.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    media_uris = [dict(attributes)["src"] for name, attributes in tags if name in ("img", "audio")]
    assert media_uris and all(uri.startswith("data:") for uri in media_uris)
    assert "script" not in dict(tags) and "<script>alert(1)</script>" in "".join(texts) and "Pack 1" in "".join(texts)


def test_weights_and_both_answers_of_a_pair_are_shown(tmp_path, run_cli):
    dataset = write_dataset(tmp_path, [{"prompt": "Q", "chosen": "Good", "rejected": "Bad", "weight": 0.5}])
    config_file = write_config(tmp_path, data={"path": dataset}, objective="preference")
    _, chosen, rejected = run_cli("show", config_file).out.split("-----")
    assert ", chosen: " in chosen and "⟦Good<|im_end|>⟧⟨weight 0.5⟩" in chosen
    assert ", rejected: " in rejected and "⟦Bad<|im_end|>⟧⟨weight 0.5⟩" in rejected
    run_cli("show", config_file, "--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count('<span class="weight">weight 0.5</span>') == 2


@pytest.mark.parametrize(
    ("model_type", "size", "corners"),
    [("llava_avlm", (336, 336), (42, 67, 168, 168)), ("transformers", (300, 200), (75, 40, 150, 100))],
)
def test_boxes_are_drawn_on_the_image_that_the_model_receives(tmp_path, run_cli, model_type, size, corners):
    image = encode_image(Image.new("RGB", (300, 200)))
    dataset = write_dataset(tmp_path, [make_chat("Q", "<bbox>", image=image, objects={"bbox": [[75, 40, 150, 100]]})])
    run_cli("show", write_config(tmp_path, model_type, data={"path": dataset}), "--html", tmp_path / "page.html")
    (encoded,) = re.findall('image/jpeg;base64,([^"]+)', (tmp_path / "page.html").read_text())
    drawn = Image.open(io.BytesIO(base64.b64decode(encoded)))
    assert drawn.size == size
    assert drawn.convert("L").point(lambda level: level > 60).getbbox() == pytest.approx(corners, abs=1)
