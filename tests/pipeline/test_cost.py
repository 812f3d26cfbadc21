"""The cost model, against the parameters and the counted FLOPs of transformers' networks."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from energon_mm.formats.records import read_record
from energon_mm.pipeline.cost import CostModel, compute_flops
from energon_mm.pipeline.dimensions import ModelDimensions, parse_model_dimensions, read_model_dimensions
from synthetic.checkpoints import edit_checkpoint
from synthetic.media import encode_video, generate_panning_frames
from synthetic.sample_mixes import MODEL_CONFIGS
from tests.support.builders import MODEL_OPTIONS, get_encoder, make_chat, make_config, make_jpeg, make_wav

DEFAULTS = ModelDimensions()


def plan_record(encoder, record):
    return encoder.pipeline.plan(read_record(record, None))


def count_flops(build_network, *inputs):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_network()(*inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize(("model_name", "parameter_count"), [("7B", 7.07e9), ("2B", 1.54e9)])
def test_qwen2_vl_has_its_published_sizes(model_name, parameter_count):
    language, vision, audio = parse_model_dimensions(MODEL_CONFIGS[model_name])
    assert (language.parameter_count, vision.parameter_count) == pytest.approx((parameter_count, 0.63e9), rel=0.01)
    assert (vision.attention_width, vision.positions_per_unit, audio) == (1280, 4, DEFAULTS.audio)


@pytest.mark.slow
def test_encoder_flops_equal_those_that_torch_counts():
    vision_config = transformers.CLIPVisionConfig(patch_size=16, num_hidden_layers=6, attn_implementation="eager")
    audio_config = transformers.WhisperConfig(attn_implementation="eager")
    _, vision, audio = parse_model_dimensions({}, vision_config.to_dict(), audio_config.to_dict())
    pixels, features = torch.empty(1, 3, 224, 224, device="meta"), torch.empty(1, 80, 3000, device="meta")
    expected = (
        count_flops(lambda: transformers.CLIPVisionModel(vision_config), pixels),
        count_flops(lambda: transformers.WhisperModel(audio_config).encoder, features),
    )
    # The model omits the convolutions at the input.
    assert [compute_flops(part, part.fixed_length) for part in (vision, audio)] == pytest.approx(expected, rel=0.06)


def test_only_active_experts_and_attended_positions_count():
    dense = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 128}
    experts = {**dense, "intermediate_size": 999, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    assert parse_model_dimensions(experts) == parse_model_dimensions(dense)
    windowed = {**dense, "layer_types": ["sliding_attention", "linear_attention"], "sliding_window": 100}
    language = parse_model_dimensions(windowed).language
    assert compute_flops(language, 4000, is_causal=True) == 2 * compute_flops(language, 2000, is_causal=True)


def test_a_checkpoint_without_dimensions_has_the_defaults(tmp_path):
    checkpoint = edit_checkpoint("qwen2vl", tmp_path, {})
    (tmp_path / "config.json").unlink()
    assert read_model_dimensions(make_config(checkpoint=checkpoint).model) == DEFAULTS
    (tmp_path / "config.json").write_text('{"model_type": "custom", "llm_config": {"d_model": 8, "num_layers": 3}}')
    assert read_model_dimensions(make_config(checkpoint=checkpoint).model).language.global_layer_count == 3


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_OPTIONS)
def test_each_model_type_has_the_dimensions_of_its_encoders(model_type):
    encoder = get_encoder(model_type)
    dimensions, kinds = read_model_dimensions(encoder.config.model), encoder.pipeline.spec.modalities
    assert (dimensions.vision != DEFAULTS.vision) == ("image" in kinds)
    assert (dimensions.audio != DEFAULTS.audio) == ("audio" in kinds)


@pytest.mark.parametrize(
    ("model_type", "kind", "encoder_lengths"),
    [
        ("qwen2_vl", "image", [6 * 8]),
        ("qwen2_vl", "video", None),
        ("llava_avlm", "image", [576]),
        ("vila", "image", [729]),
        ("transformers", "image", [16] * 5),
        ("ultravox", "audio", [1500] * 2),
    ],
)
def test_media_cost_what_the_encoder_computes(model_type, kind, encoder_lengths):
    encoder = get_encoder(model_type)
    make_media = {
        "image": make_jpeg,
        "audio": lambda: make_wav(31),
        "video": lambda: encode_video(generate_panning_frames(30)),
    }
    record = make_chat("Q", "A", **{kind: make_media[kind]()})
    if encoder_lengths is None:
        (inputs,) = next(iter(encoder.encode_records([record])["modality_inputs"].values())).values()
        ((step_count, rows, columns),) = next(value for key, value in inputs.items() if "grid" in key).tolist()
        encoder_lengths = [rows * columns] * step_count
        assert step_count > 1
    example, model = (
        plan_record(encoder, record),
        CostModel.from_checkpoints(encoder.pipeline.spec, encoder.config.model),
    )
    part = model.dimensions.audio if kind == "audio" else model.dimensions.vision
    encoder_cost = model.compute_cost(example) - model.compute_cost(replace(example, media_spans=()))
    assert encoder_cost == pytest.approx(sum(compute_flops(part, length) for length in encoder_lengths))


def test_views_add_their_cost():
    encoder = get_encoder("ultravox", distill=True)
    example, model = plan_record(encoder, make_chat("Q", "A")), CostModel(DEFAULTS, encoder.pipeline.spec.views)
    single = replace(example, views={})
    assert model.compute_cost(replace(single, views={"rejected": single})) == 2 * model.compute_cost(single)
    assert model.compute_cost(example) == pytest.approx(4 / 3 * model.compute_cost(single))
