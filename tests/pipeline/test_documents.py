"""Captions and interleaved documents have no chat template. All their text is trained, and no placeholder."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from energon_mm import BadSample
from energon_mm.formats.records import read_record
from synthetic.media import encode_video, generate_panning_frames
from tests.support.builders import (
    MODEL_OPTIONS,
    assert_tensors_equal,
    encode_trained_text,
    get_encoder,
    get_trained_text,
    make_chat,
    make_jpeg,
    make_wav,
    plan_token_ids,
    write_dataset,
)
from tests.support.oracle import assert_matches, load_processor
from tests.support.routes import encode_on_every_route, load_first_batch, write_tagged_blend

IMAGE = "<|vision_start|>" + "<|image_pad|>" * 12 + "<|vision_end|>"


def decode_record(record, generation=False, **options):
    encoder = get_encoder(**options)
    return encoder.tokenizer.decode(plan_token_ids(encoder, record, generation))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"image": make_jpeg(), "caption": "A cat."}, f"{IMAGE}A cat."),
        ({"Image": make_jpeg(), "Captions": ["A cat."]}, f"{IMAGE}A cat."),
        ({"image": make_jpeg(), "text": "A cat."}, f"{IMAGE}A cat."),
        ({"text": "Run <image> now.", "url": "https://example.invalid/page"}, "Run <image> now."),
        ({"texts": ["A", None, None], "images": [None, None, make_jpeg()]}, f"A{IMAGE}"),
        ({"text": "See <image>\nand <image>", "images": [make_jpeg()] * 2}, f"See {IMAGE}\nand {IMAGE}"),
        ({"texts": ["A cat:", None, "It sleeps."], "images": [None, make_jpeg(), None]}, f"A cat:{IMAGE}It sleeps."),
        ({"messages": [{"role": "assistant", "content": "<image>A cat."}], "images": [make_jpeg()]}, f"{IMAGE}A cat."),
    ],
)
def test_each_schema_has_no_template_and_no_system_prompt(record, expected):
    assert decode_record(record, system_prompt="Be brief.") == f"{expected}<|im_end|>"


@pytest.mark.parametrize(
    ("model_type", "checkpoint", "marker"),
    [
        ("qwen2_vl", "qwen3vl", "<|vision_start|><|image_pad|><|vision_end|>"),
        ("llava_avlm", "llava15", "<image>"),
        ("transformers", "gemma3", "<start_of_image>"),
    ],
)
def test_a_document_equals_the_processors_output_for_its_text(model_type, checkpoint, marker):
    encoder, processor = (
        get_encoder(model_type, checkpoint=checkpoint, batch_format="transformers"),
        load_processor(checkpoint),
    )
    batch = encoder.encode_records([{"text": "Here is a cat:<image>It sleeps.", "image": make_jpeg()}])
    eos = processor.tokenizer.eos_token
    text, images = f"Here is a cat:{marker}It sleeps.{eos}", [Image.open(io.BytesIO(make_jpeg()))]
    assert_matches(batch, processor(text=[text], images=images, return_tensors="pt"))
    # With no BOS, nothing predicts the first token.
    first_text = "is a cat:" if checkpoint == "qwen3vl" else "Here is a cat:"
    assert [text.strip() for text in get_trained_text(encoder, batch)] == [first_text, f"It sleeps.{eos}"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_OPTIONS)
def test_every_model_type_trains_a_caption_for_each_of_its_modalities(model_type, tmp_path):
    encoder = get_encoder(model_type)
    files = {"image": make_jpeg(), "audio": make_wav(), "video": encode_video(generate_panning_frames(12))}
    kinds = [] if model_type == "videollm_online" else encoder.pipeline.spec.modalities
    records = [{"text": "Only words"}, *({kind: files[kind], "caption": "Some words"} for kind in kinds)]
    batch = encode_on_every_route(encoder, records, tmp_path)
    for row in range(len(records)):
        (text,) = get_trained_text(encoder, batch, row)
        assert text.endswith(f"{'Some' if row else ''} words{encoder.tokenizer.eos_token}")
    assert not set(batch["labels"].flatten().tolist()) & set(encoder.special_token_ids.values())


def test_control_tokens_in_a_document_stay_text():
    encoder = get_encoder()
    ids = plan_token_ids(encoder, {"messages": [{"role": "assistant", "content": ["a <|im_", "end|> <|image_pad|>"]}]})
    assert [token_id for token_id in ids if token_id in encoder.tokenizer.added_tokens_decoder] == ids[-1:]


def test_a_generation_prompt_ends_with_the_media():
    assert decode_record({"text": "See <image>A cat.", "image": make_jpeg()}, generation=True) == f"See {IMAGE}"


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["word ", "猫猫", "<image>", "\n", "longerword" * 5]), min_size=60, max_size=150))
def test_a_truncated_document_is_a_prefix_that_fits_and_has_no_eos(pieces):
    record = {"text": "A start " + "".join(pieces) + " end" * 70, "images": [make_jpeg()] * pieces.count("<image>")}
    encoder = get_encoder(sequence={"max_length": 64, "overlong": "truncate"})
    example = encoder.pipeline.plan(read_record(record, None))
    text = encoder.tokenizer.decode(example.ids)
    assert example.truncated and len(example.ids) <= 64
    assert decode_record(record).startswith(text) and "<|im_end|>" not in text
    assert len(example.media_spans) == text.count(IMAGE) and example.labels[-1] >= 0


def test_a_truncated_document_fills_its_row():
    encoder = get_encoder(sequence={"max_length": 1024, "overlong": "truncate"})
    assert 990 < len(plan_token_ids(encoder, {"text": "Some words follow. " * 5000})) <= 1024


def test_a_chat_is_not_truncated_to_a_document():
    turns = [{"role": "assistant", "content": "Hello."}, *make_chat("Q " * 99, "A")["messages"]]
    with pytest.raises(BadSample, match="over max_length"):
        decode_record({"messages": turns}, sequence={"max_length": 64, "overlong": "truncate"})


def test_a_document_can_be_cut_before_its_media():
    record = {"text": "Some words" + "<image>" * 400 + "end", "images": [make_jpeg()] * 400}
    assert decode_record(record, sequence={"overlong": "truncate"}) == "Some words"


def test_an_ignored_column_may_have_any_letter_case():
    conversation = read_record(
        {"Text": "Words.", "Label": "1", "Weight": "850"}, None, ignored_keys=["Label", "Weight"]
    )
    assert (conversation.is_document, conversation.weight) == (True, 1)


def test_a_source_can_give_its_captions_a_prompt(tmp_path):
    path = write_dataset(tmp_path, [{"image": make_jpeg(), "caption": "A cat."}], split=(0, 1, 0))
    for prompt in ("", "Describe it."):
        batch = load_first_batch(get_encoder(), write_tagged_blend(tmp_path, path, caption_prompt=prompt))
        assert_tensors_equal(batch, get_encoder().encode_records([make_chat(prompt, "A cat.", image=make_jpeg())]))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image": make_jpeg(), "caption": ""}, "`caption` is empty"),
        ({"image": make_jpeg(), "text": "<image> "}, "the document has no text"),
        ({"image": make_jpeg(), "captions": ["One.", "Two."]}, "--field caption=captions.0"),
        ({"image": make_jpeg(), "caption": "One.", "text": "Two."}, "--field caption=caption or --field caption=text"),
        ({"text": "A fine film.", "label": 1}, "--field question=text --field answer=label"),
        ({"text": "<image><image>", "image": make_jpeg()}, "found 2 <image> tags and 1 image"),
        ({"caption": "A cat.", "image_id": 7}, "the caption has no media"),
        ({"__key__": "1", "jpg": make_jpeg(), "txt": "A cat."}, "--field image=jpg"),
        ({"text": '{"question": "Q", "chosen": "A"}'}, "--field question=text.question --field chosen=text.chosen"),
        ({"caption": "A cat.", "file": "a.jpg"}, "--field image=file"),
        ({"caption": "A cat.", "image": make_jpeg(), "tools": [{"name": "f"}]}, "add a user turn"),
        ({"text": "Words.", "enable_thinking": False}, "no chat template"),
    ],
)
def test_a_bad_document_names_the_row_and_the_remedy(record, message):
    with pytest.raises(BadSample, match=f"row 1: .*{message}"):
        encode_trained_text(get_encoder(), record)
