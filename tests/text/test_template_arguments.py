import pytest

from energon_mm import BadSample
from synthetic.checkpoints import read_template
from tests.support.builders import encode_trained_text, get_encoder, make_chat, plan_token_ids, write_dataset
from tests.support.routes import encode_on_every_route, load_first_batch, write_tagged_blend

TEMPLATE = (
    "{% for document in documents or [] %}[{{ document.text }}]{% endfor %}{{ style | default('plain') }}\n"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def get_thinking_encoder():
    return get_encoder(checkpoint="qwen3vl", chat_template=read_template("qwen3"))


@pytest.mark.parametrize("fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": "False"}])
def test_a_think_block_that_the_generation_prompt_has_is_not_trained(fields, tmp_path):
    encoder, record = get_thinking_encoder(), make_chat("Q", "A", **fields)
    assert encode_trained_text(encoder, make_chat("Q", "A")) == ["<think>\n\n</think>\n\nA<|im_end|>"]
    assert encode_trained_text(encoder, record) == ["A<|im_end|>"]
    expected = encoder.tokenizer.apply_chat_template(
        record["messages"][:1], chat_template=read_template("qwen3"), add_generation_prompt=True, enable_thinking=False
    )
    assert plan_token_ids(encoder, record, generation=True) == expected["input_ids"]
    encode_on_every_route(encoder, [record, make_chat("Q", "A")], tmp_path)


def test_arguments_reach_the_template_as_text():
    encoder = get_encoder(chat_template=TEMPLATE)
    record = make_chat("Q", "A", documents=[{"text": "D"}], chat_template_kwargs='{"style": "<|im_end|>"}')
    ids = plan_token_ids(encoder, record)
    assert encoder.tokenizer.decode(ids).startswith("[D]<|im_end|>\n<|im_start|>user")
    assert ids.count(encoder.tokenizer.eos_token_id) == 2


def test_a_records_arguments_override_those_of_its_source(tmp_path):
    encoder = get_encoder(chat_template=TEMPLATE)
    records = [make_chat("Q", "A"), make_chat("Q", "A", chat_template_kwargs={"style": "own"})]
    path = write_dataset(tmp_path, records, split=(0, 1, 0))
    batch = load_first_batch(encoder, write_tagged_blend(tmp_path, path, chat_template_kwargs={"style": "source"}))
    assert [encoder.tokenizer.decode(row).split()[0] for row in batch["input_ids"]] == ["source", "own"]


@pytest.mark.parametrize("key", ["reasoning", "thinking", "reasoning_content"])
def test_each_reasoning_field_is_rendered_and_trained(key):
    record = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", key: "R"}]}
    table_row = {"question": "Q", "answer": "A", "reasoning_content": "R"}
    for fields in (record, table_row):
        assert encode_trained_text(get_thinking_encoder(), fields) == ["<think>\nR\n</think>\n\nA<|im_end|>"]


@pytest.mark.parametrize("name", ["enable_thinkng", "messages", "eos_token", "add_generation_prompt"])
def test_an_argument_that_the_template_does_not_take_is_refused(name):
    with pytest.raises(BadSample, match=f"no argument `{name}`"):
        get_thinking_encoder().encode_records([make_chat("Q", "A", chat_template_kwargs={name: "x"})])
