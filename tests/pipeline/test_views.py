"""Views other than Ultravox's `alt`: under any name, with media, and with other targets."""

from dataclasses import replace

import pytest

from energon_mm import BadSample, ConfigError, MultimodalTaskEncoder, build_loader
from energon_mm.extension import View
from energon_mm.formats.records import read_record
from energon_mm.media.image.decoders import CpuImageDecoder, DeviceJpegDecoder
from energon_mm.pipeline import pipeline
from energon_mm.pipeline.compact_batch import select_modalities
from tests.support.builders import assert_tensors_equal, get_encoder, make_chat, make_config, make_jpeg, write_dataset


def replace_answer(conversation):
    return replace(conversation, turns=(*conversation.turns[:-1], replace(conversation.turns[-1], parts=("No idea.",))))


def make_records(answer):
    return [make_chat("Q", answer, image=make_jpeg(60 + 40 * seed, 90, seed) if seed else None) for seed in range(3)]


@pytest.fixture
def build_encoder(monkeypatch):
    """Return a function that builds a Qwen2-VL encoder with the given views."""
    model_type = pipeline.load_model_type("qwen2_vl")

    def build(views, **settings):
        with monkeypatch.context() as patch:
            with_views = replace(model_type, build=lambda options: replace(model_type.build(options), views=views))
            patch.setattr(pipeline, "load_model_type", lambda name: with_views)
            return MultimodalTaskEncoder.from_config(make_config(**settings))

    return build


@pytest.mark.parametrize("settings", [{}, {"sequence": {"packing": True}}, {"batch_format": "transformers"}], ids=str)
def test_each_view_equals_the_batch_of_its_own_records(build_encoder, settings):
    batch = build_encoder({"other": View(replace_answer)}, **settings).encode_records(make_records("Yes."))
    expected, other = (get_encoder(**settings).encode_records(make_records(text)) for text in ("Yes.", "No idea."))
    is_flat = settings.get("batch_format") == "transformers"
    assert_tensors_equal(
        batch, expected | ({f"other_{key}": value for key, value in other.items()} if is_flat else {"other": other})
    )


def test_media_that_views_share_are_decoded_once(build_encoder, monkeypatch):
    encoder, calls, decode = build_encoder({"other": View(replace_answer)}), [], CpuImageDecoder.decode
    monkeypatch.setattr(CpuImageDecoder, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    encoder.encode_records(make_records("Yes."))
    assert len(calls) == 2


def test_a_view_that_requires_the_same_targets_refuses_others(build_encoder):
    encoder = build_encoder({"other": View(replace_answer, requires_same_targets=True)})
    assert "other" in encoder.encode_records(make_records("No idea."))
    with pytest.raises(BadSample, match="other tokens in the view other"):
        encoder.encode_records(make_records("Yes."))


def test_a_text_only_view_that_keeps_media_stops_the_run(build_encoder):
    with pytest.raises(ConfigError, match="keeps media"):
        build_encoder({"other": View(replace_answer, is_text_only=True)}).encode_records(make_records("Yes."))


def test_a_view_cannot_have_the_name_of_a_batch_key(build_encoder):
    with pytest.raises(ConfigError, match="view name labels"):
        build_encoder({"labels": View(replace_answer)})


def test_a_generation_prompt_has_no_views(build_encoder):
    assert "other" not in build_encoder({"other": View(replace_answer)}).encode_records(
        make_records("A"), generation=True
    )


def test_selecting_modalities_applies_to_every_view(build_encoder):
    def replace_image(conversation):
        return conversation.map_turn_media(lambda media: replace(media, content=make_jpeg(seed=5)))

    steps = build_encoder({"other": View(replace_image)}).pipeline
    batch = steps.collate([steps.load(steps.plan(read_record(make_records("Yes.")[1], None)))])
    assert list(select_modalities(batch, ["images"])["views"]["other"]["media"]) == ["images"]
    assert select_modalities(batch, [])["views"]["other"]["media"] == {}


def test_a_corrupt_deferred_image_is_one_drop_and_trains_in_no_view(build_encoder, tmp_path):
    records, data = make_records("Yes."), make_jpeg(100, 90, 1)
    start = data.index(b"\xff\xc4")  # An invalid Huffman table, which only decoding finds.
    records[1]["image"] = data[: start + 5] + b"\xff" * 16 + data[start + 21 :]
    path = write_dataset(tmp_path, records, split=(0, 1, 0))
    encoder = build_encoder(
        {"other": View(replace_answer)}, data={"path": path, "batch_size": 3, "decode_jpeg_on_device": True}
    )
    with build_loader(encoder.config, "val", encoder=encoder) as loader:
        (batch,) = loader
    assert loader.drops.dropped == {str(path): {"broken media": 1}}
    for view in (batch, batch["other"]):
        assert view["loss_mask"].any(1).tolist() == [True, False, True]


def test_a_pack_holds_its_longest_view(build_encoder, tmp_path):
    path = write_dataset(tmp_path, [make_chat("Q", "A")] * 40, split=(0, 1, 0))
    encoder = build_encoder(
        {"other": View(replace_answer)}, data={"path": path}, sequence={"packing": True, "max_length": 256}
    )
    with build_loader(encoder.config, "val", encoder=encoder) as loader:
        lengths = [(batch["input_ids"].shape[1], batch["other"]["input_ids"].shape[1]) for batch in loader]
    assert loader.usage.samples == 40 and all(length < other_length <= 256 for length, other_length in lengths)


def test_a_deferred_image_that_views_share_is_decoded_once(build_encoder, tmp_path, monkeypatch):
    counts, decode_batch = [], DeviceJpegDecoder.decode_batch
    monkeypatch.setattr(
        DeviceJpegDecoder,
        "decode_batch",
        lambda decoder, images: counts.append(len(images)) or decode_batch(decoder, images),
    )
    path = write_dataset(tmp_path, make_records("Yes."), split=(0, 1, 0))
    data = {"path": path, "batch_size": 3, "workers": 1, "decode_jpeg_on_device": True}
    encoder = build_encoder({"other": View(replace_answer)}, data=data)
    with build_loader(encoder.config, "val", encoder=encoder) as loader:
        assert_tensors_equal(list(loader), [encoder.encode_records(make_records("Yes."))])
    assert counts == [2]
