import json
from itertools import islice
from unittest.mock import patch

import pytest
import torch

from energon_mm import BadSample, ConfigError, build_loader, sum_sample_losses
from energon_mm.formats.records import read_record
from tests.support.builders import (
    MODEL_OPTIONS,
    assert_tensors_equal,
    get_encoder,
    get_trained_text,
    make_chat,
    make_jpeg,
    write_dataset,
)
from tests.support.loaders import get_record_numbers, save_and_load
from tests.support.records import make_model_records
from tests.support.routes import encode_on_every_route

USER, GOOD, BAD = make_chat("Q", "Good")["messages"] + make_chat("", "Bad")["messages"][1:]
HISTORY = make_chat("Earlier?", "Yes.")["messages"]


def get_pair_encoder(*arguments, **options):
    return get_encoder(*arguments, objective="preference", **options)


def split_views(batch):
    return {key: value for key, value in batch.items() if key != "rejected"}, batch["rejected"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "Good", "rejected": "Bad"},
        {"Question": "Q", "Chosen": "Good", "Rejected": "Bad", "answer": "A reference."},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": json.dumps([USER]), "chosen": json.dumps([GOOD]), "rejected": json.dumps([BAD])},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD], "score_chosen": 8},
        {"instruction": "Q", "input": "", "chosen": "Good", "rejected": "Bad"},
        {
            "conversations": [{"from": "human", "value": "<image>Q"}],
            "chosen": {"from": "gpt", "value": "Good"},
            "rejected": {"from": "gpt", "value": "Bad"},
        },
        {"chosen_messages": [USER, GOOD], "rejected_messages": [USER, BAD]},
        {"messages": [USER, GOOD], "rejected_response": "Bad"},
        {"messages": [USER, GOOD], "rejected_response": [BAD]},
        {"messages": [USER, GOOD], "rejected_messages": [USER, BAD], "rejected_images": [make_jpeg()]},
        {"query": "Q", "response": "Good", "rejected_response": "Bad"},
        {"input": {"messages": [USER], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_each_schema_gives_the_two_supervised_batches(record):
    views = split_views(get_pair_encoder().encode_records([{**record, "images": [make_jpeg()]}]))
    expected = [get_encoder().encode_records([make_chat("Q", answer, image=make_jpeg())]) for answer in ("Good", "Bad")]
    assert_tensors_equal(list(views), expected)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*HISTORY, USER, GOOD], "rejected_response": "Bad"},
        {"chosen": [*HISTORY, USER, GOOD], "rejected": [*HISTORY, USER, BAD]},
        {"messages": HISTORY, "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": [*HISTORY, USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"messages": [*HISTORY, USER, GOOD], "chosen": "Good", "rejected": "Bad"},
        {"messages": [*HISTORY, {"role": "tool", "content": "Result"}], "chosen": GOOD, "rejected": BAD},
        {"instruction": "Q", "input": "Yes.", "chosen": GOOD, "rejected": BAD},
        {"query": "Q", "history": [["Earlier?", "Yes."]], "chosen": "Good", "rejected": "Bad"},
    ],
)
def test_the_shared_history_is_context_and_both_views_get_the_system_prompt(record):
    encoder = get_pair_encoder(system_prompt="Be brief.")
    for view, answer in zip(split_views(encoder.encode_records([record])), ("Good", "Bad"), strict=True):
        assert get_trained_text(encoder, view) == [f"{answer}<|im_end|>"]
        assert all(text in encoder.tokenizer.decode(view["input_ids"][0]) for text in ("Be brief.", "Yes."))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_OPTIONS)
def test_every_model_type_decodes_and_finishes_a_pairs_media_once(model_type, tmp_path):
    encoder = get_pair_encoder(model_type)
    records = [record | {"rejected_response": "A bad answer"} for record in make_model_records(model_type)]
    chosen, rejected = split_views(encode_on_every_route(encoder, records, tmp_path))
    assert_tensors_equal(
        chosen["modality_inputs"],
        get_encoder(model_type).encode_records(make_model_records(model_type))["modality_inputs"],
    )
    assert all("A bad answer" in get_trained_text(encoder, rejected, row)[-1] for row in range(len(records)))
    for name, inputs_by_encoder in chosen["modality_inputs"].items():
        for encoder_name, inputs in inputs_by_encoder.items():
            assert all(rejected["modality_inputs"][name][encoder_name][key] is inputs[key] for key in inputs)


def test_the_answers_may_have_different_boxes_or_be_json_with_a_role():
    record = {"prompt": "Q", "image": make_jpeg(), "chosen": "<bbox>", "rejected": '{"role": "cat", "box": <bbox>}'}
    record |= {"objects": {"bbox": [[12, 9]]}, "rejected_objects": {"bbox": [[24, 18]]}}
    encoder = get_pair_encoder()
    chosen, rejected = (get_trained_text(encoder, view)[0] for view in split_views(encoder.encode_records([record])))
    assert "(100,100)" in chosen and "[200, 200]" in rejected
    assert (
        read_record({"prompt": "Q", "chosen": '{"role": "cat"}', "rejected": "B"}, {}.get).turns[1].text
        == '{"role": "cat"}'
    )


def test_an_image_is_loaded_once():
    encoder = get_pair_encoder()
    modality = type(encoder.pipeline.spec.modalities["image"])
    with patch.object(modality, "load", autospec=True, side_effect=modality.load) as load:
        encoder.encode_records([{"prompt": "Q", "chosen": "A", "rejected": "B", "image": make_jpeg()}])
    assert load.call_count == 1


@pytest.mark.parametrize("batch_format", ["megatron", "transformers"])
def test_the_rejected_view_may_have_other_images(batch_format, tmp_path):
    images = [make_jpeg(), make_jpeg(200, 60, 1)]
    records = [
        make_chat("Q", "A", images=images[:1], rejected_images=images[1:]),
        make_chat("Q", "A", images=images[:1], rejected_response="B"),
    ]
    batch = encode_on_every_route(get_pair_encoder(batch_format=batch_format), records, tmp_path)
    expected = [make_chat("Q", "A", images=images[1:]), make_chat("Q", "B", images=images[:1])]
    assert_tensors_equal(batch["rejected"], get_encoder(batch_format=batch_format).encode_records(expected))


def test_packed_pairs_stay_together_fit_and_resume(tmp_path):
    records = [
        {
            "prompt": "Q",
            "chosen": f"#{number}#" + " a" * (number % 9),
            "rejected": f"#{number}#" + " b" * (number * 7 % 90),
        }
        for number in range(60)
    ]
    encoder = get_pair_encoder(sequence={"packing": True, "max_length": 200})
    config = encoder.config.copy_with("data", path=str(write_dataset(tmp_path, records)))
    with build_loader(config, encoder=encoder) as loader:
        batches = list(islice(loader, 10))
        state, expected = save_and_load(loader.save_state()), list(islice(loader, 3))
    for batch in batches:
        assert get_record_numbers([batch]) == get_record_numbers([batch["rejected"]])
        assert max(view["input_ids"].shape[1] for view in split_views(batch)) <= 200
    assert max(len(get_record_numbers([batch])) for batch in batches) > 2
    with build_loader(config, encoder=encoder) as loader:
        loader.restore_state(state)
        assert_tensors_equal(list(islice(loader, 3)), expected)


@pytest.mark.parametrize("batch_format", ["megatron", "transformers"])
@pytest.mark.parametrize("packing", [False, True])
def test_losses_are_summed_for_each_sample(batch_format, packing):
    options = {"checkpoint": "qwen3vl_bytes", "batch_format": batch_format}
    weight = 2 if batch_format == "megatron" else 1
    records = [
        make_chat("Q", "a" * length, image=make_jpeg() if length == 5 else None, weight=weight) for length in (3, 5, 1)
    ]
    batch = get_encoder(sequence={"packing": packing, "pad_to_multiple_of": 8}, **options).encode_records(records)
    alone = [get_encoder(**options).encode_records([record])["labels"].clamp(min=0).sum() for record in records]
    losses = batch["labels"].float().masked_fill(batch["labels"] < 0, torch.nan)
    assert sum_sample_losses(losses, batch).tolist() == [weight * total.item() for total in alone]
    with pytest.raises(ValueError, match="shape of the labels"):
        sum_sample_losses(losses[:, 1:], batch)


def test_a_pair_needs_its_objective_and_ignoring_the_rejected_answer_trains_the_chosen_one():
    record = {"prompt": "Q", "chosen": "Good", "rejected": "Bad"}
    with pytest.raises(BadSample, match=r"set objective: preference.*--ignore-key"):
        get_encoder().encode_records([record])
    conversation = read_record(record, None, ignored_keys=["rejected"])
    assert (conversation.turns[-1].text, conversation.rejected) == ("Good", None)
    assert "rejected" not in get_pair_encoder().encode_records([record], generation=True)
    with pytest.raises(ConfigError, match="cannot be combined with the view alt"):
        get_pair_encoder("ultravox", distill=True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Q", "answer": "A", "rejected": "False"}, "needs two answers"),
        ({"prompt": "Q", "chosen": 4, "rejected": 4}, "are the same"),
        (make_chat("Q", "A", chosen="B", rejected="C"), "ends with an answer that is not the chosen one"),
        (make_chat("Other", chosen=[USER, GOOD], rejected=[USER, BAD]), "begin with another prompt"),
        (make_chat("Q", "A", rejected_response="B", reasoning_content="R"), "may belong to either answer"),
        ({"prompt": "Q", "chosen": "A", "rejected": None}, "no rejected one"),
        ({"prompt": "Q", "chosen": "", "rejected": "B"}, "no chosen answer"),
        ({"messages": [USER], "rejected_response": "B"}, "no chosen answer"),
        ({"chosen": "A", "rejected": "B"}, "no prompt"),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"}, "list of turns"),
        ({"prompt": "Q", "chosen": "A", "rejected": ["B", "C"]}, "`rejected` must be one text.*rejected=rejected.0"),
        ({"chosen": [USER, GOOD], "rejected": [USER]}, "the rejected answer: nothing to train"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B " * 100}, "never truncated"),
    ],
)
def test_a_bad_pair_names_the_cause(record, message):
    with pytest.raises(BadSample, match=f"row 1: .*{message}"):
        get_pair_encoder(sequence={"max_length": 64, "overlong": "truncate"}).encode_records([record])
