from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from energon_mm import BadSample, ConfigError
from synthetic.checkpoints import read_template
from tests.support.builders import MODEL_OPTIONS, get_encoder, make_chat, make_jpeg, write_dataset
from tests.support.routes import encode_on_every_route, load_first_batch, write_tagged_blend


def make_weighted_chat(*answers, **fields):
    """Each of `answers` is a text and its turn's fields. A user turn precedes each."""
    turns = [
        [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text, **keys}] for text, keys in answers
    ]
    return {"messages": [turn for pair in turns for turn in pair], **fields}


def make_split_answer(*fragments):
    turns = [{"role": "assistant", "content": text, "loss_scale": weight} for text, weight in fragments]
    return {"messages": [{"role": "user", "content": "Q"}, *turns]}


def get_weighted_text(encoder, batch):
    """Return each run of targets that has one weight, as its text and that weight."""
    assert torch.equal(batch["loss_mask"] > 0, batch["labels"] != -100)
    runs = groupby(
        zip(batch["labels"].flatten().tolist(), batch["loss_mask"].flatten().tolist(), strict=True),
        lambda pair: pair[1],
    )
    return [(encoder.tokenizer.decode([label for label, _ in run]), weight) for weight, run in runs if weight]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_OPTIONS)
def test_the_weights_of_turns_and_samples_multiply_on_every_route(model_type, tmp_path):
    encoder = get_encoder(model_type)
    records = [
        make_weighted_chat(("One", {"sample_weight": 0.5}), ("Two", {"loss_scale": 0}), ("Three", {}), weight="3"),
        make_split_answer(("Four", 0.25), (" five", 2)),
        {"text": "A six", "loss_weight": 4},
    ]
    runs = get_weighted_text(encoder, encode_on_every_route(encoder, records, tmp_path))
    assert [weight for _, weight in runs] == [1.5, 3, 0.25, 2, 4]
    assert all(word in text for (text, _), word in zip(runs, ["One", "Three", "Four", "five", "six"], strict=True))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([0.125, 1, 2]), st.booleans()), min_size=1, max_size=4), st.booleans())
def test_weights_stay_on_their_targets_beside_media_padding_and_packing(samples, packing):
    encoder = get_encoder(sequence={"packing": packing, "pad_to_multiple_of": 8})
    records = [
        make_chat("Q", f"A{index}", image=make_jpeg() if has_image else None, sample_weight=weight)
        for index, (weight, has_image) in enumerate(samples)
    ]
    expected = [(f"A{index}<|im_end|>", weight) for index, (weight, _) in enumerate(samples)]
    assert get_weighted_text(encoder, encoder.encode_records(records)) == expected


@pytest.mark.parametrize("reasoning_weight", [0, 0.5])
def test_reasoning_and_answer_have_their_own_weights(reasoning_weight):
    encoder = get_encoder(checkpoint="qwen3vl", chat_template=read_template("qwen3"))
    # The answer's text also occurs in the reasoning and in the stop token.
    record = make_split_answer(("<think>\nthe end\n</think>\n", reasoning_weight), ("end", 2))
    expected = [("<think>\nthe end\n</think>\n\n", 0.5)] * bool(reasoning_weight) + [("end<|im_end|>", 2)]
    assert get_weighted_text(encoder, encoder.encode_records([record])) == expected


def test_the_frames_of_a_stream_have_the_samples_weight():
    encoder = get_encoder("videollm_online")
    turns = [{"role": "stream", "num_frames": 2, "learn": True}, {"role": "assistant", "content": "A", "weight": 4}]
    batch = encoder.encode_records([{"messages": turns, "images": [make_jpeg()] * 2, "weight": 0.5}])
    assert [weight for _, weight in get_weighted_text(encoder, batch)] == [0.5, 0.5, 2]


def test_a_sources_weight_multiplies_and_an_invalid_one_stops_the_run(tmp_path):
    encoder = get_encoder()
    path = write_dataset(tmp_path, [make_weighted_chat(("A", {"weight": 3}), ("B", {}))], split=(0, 1, 0))
    batch = load_first_batch(encoder, write_tagged_blend(tmp_path, path, loss_weight=0.5, origin="own tag"))
    assert get_weighted_text(encoder, batch) == [("A<|im_end|>", 1.5), ("B<|im_end|>", 0.5)]
    with pytest.raises(ConfigError, match=r"`tags` of .*shards.*`loss_weight` is -1"):
        load_first_batch(encoder, write_tagged_blend(tmp_path, path, loss_weight=-1))


def test_the_transformers_format_takes_only_weights_of_0_and_1():
    encoder = get_encoder(batch_format="transformers")
    batch = encoder.encode_records([make_split_answer(("No", 0), (" yes", 1))])
    assert encoder.tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == " yes<|im_end|>"
    with pytest.raises(BadSample, match=r"loss weight 0\.5.*batch_format: megatron"):
        encoder.encode_records([make_chat("Q", "A", weight=0.5)])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        *((make_chat("Q", "A", weight=value), "`weight` is .*a loss weight") for value in (-1, "3 kg", float("inf"))),
        (make_weighted_chat(("A", {"loss_scale": [1, 2]})), "turn 2: `loss_scale` is"),
        (make_weighted_chat(("A", {"train": 0.5})), "`train` is 0.5"),
        (make_chat("Q", "A", weight=2, loss_weight=3), "both `weight` and `loss_weight`"),
        (make_chat("Q", "A", weight=0), "the weight of the sample or its source is 0"),
    ],
)
def test_an_invalid_weight_names_the_field(record, message):
    with pytest.raises(BadSample, match=message):
        get_encoder().encode_records([record])
