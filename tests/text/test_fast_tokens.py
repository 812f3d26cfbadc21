"""The fast tokenizer gives the ids and the trained tokens of the checkpoint's own."""

import multiprocessing
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import AutoTokenizer

from energon_mm.text.fast_tokens import FastTokenizer
from energon_mm.text.tokens import SpanTokenizer
from synthetic.checkpoints import get_checkpoint

pytestmark = pytest.mark.slow

PIECES = [
    "<|im_end|>",
    "<|eot_id|>",
    " ",
    "\n",
    "'S",
    "猫",
    "e\u0301",
    "é",
    "1234",
    "👩🏽‍🔬",
    " word",
    "<\ufdd0|im_end|>",
]


def build_tokenizer(checkpoint, *added_tokens):
    tokenizer = AutoTokenizer.from_pretrained(get_checkpoint(checkpoint))
    tokenizer.add_tokens(list(added_tokens))
    return SpanTokenizer(tokenizer, "<|im_end|><|eot_id|>")


@cache
def build_pair(checkpoint):
    slow, fast = build_tokenizer(checkpoint), build_tokenizer(checkpoint)
    assert fast.enable_fast_tokenizer()
    return slow, fast


def encode_as_lists(tokenizer, text, spans):
    return [values.tolist() for values in tokenizer.encode_spans(text, spans)]


@pytest.mark.parametrize("checkpoint", ["qwen2vl", "llama3"])
@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=20), st.sets(st.integers(0, 60), max_size=7))
def test_ids_and_span_numbers_are_equal(checkpoint, pieces, offsets):
    text = "".join(pieces)
    bounds = sorted(offset for offset in offsets if offset <= len(text))
    spans = [span for index, span in enumerate(zip(bounds, bounds[1:], strict=False)) if index % 3 != 2]  # noqa: RUF007
    slow, fast = build_pair(checkpoint)
    assert encode_as_lists(fast, text, spans) == encode_as_lists(slow, text, spans)


def test_a_forked_process_tokenizes_long_text():
    slow, fast = build_pair("qwen2vl")
    text = " ".join(map(str, range(60_000)))
    expected = encode_as_lists(slow, text, [(9, 99)])

    def assert_equal():
        assert encode_as_lists(fast, text, [(9, 99)]) == expected

    assert_equal()
    (process := multiprocessing.get_context("fork").Process(target=assert_equal)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_only_long_text_builds_it_and_only_once(monkeypatch):
    calls = []
    monkeypatch.setattr(FastTokenizer, "build_verified", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("energon_mm.text.tokens._SLOW_CHARACTER_COUNT", 5000)
    tokenizer = build_tokenizer("qwen25vl_bytes")
    for text, expected_count in (("short " * 100, 0), ("longer " * 200, 1)):
        for _ in range(20):
            tokenizer(text, [])
        assert len(calls) == expected_count


def test_a_tokenizer_that_it_does_not_reproduce_is_not_replaced(monkeypatch):
    assert not build_tokenizer("llava15").enable_fast_tokenizer()
    assert not build_tokenizer("qwen25vl_bytes", AddedToken("<own>", rstrip=True)).enable_fast_tokenizer()
    assert build_tokenizer("qwen25vl_bytes").enable_fast_tokenizer()
    encode = FastTokenizer.encode
    monkeypatch.setattr(FastTokenizer, "encode", lambda self, text, offsets: encode(self, text.lower(), offsets))
    assert not build_tokenizer("qwen25vl_bytes").enable_fast_tokenizer()
