"""Tokenizes rendered text in one call, and maps its trained character spans to tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer, normalizers

from energon_mm.core.errors import ConfigError
from energon_mm.text.control_tokens import select_control_tokens
from energon_mm.text.fast_tokens import FastTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

#: A half-open range of character offsets.
type Span = tuple[int, int]

# Added tokens are matched before normalization. This character, inserted into one, prevents the match.
# A normalizer then deletes it, so the token's text is tokenized as plain text.
_ESCAPE_CHARACTER = "\ufdd0"
#: Further noncharacters, which locate answers in rendered text. The record reader refuses all six.
MARKERS = "\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5"
_QUOTED_ESCAPE = re.compile(r"(?<=[<\[])\\ufdd0")
# The fast tokenizer takes over a second and about 100 MB to build. So a process builds it only once long texts
# have cost about that time.
_MIN_LONG_TEXT_CHARACTERS, _SLOW_CHARACTER_COUNT = 1000, 1_000_000


class SpanTokenizer:
    """A tokenizer that returns a loss mask, and that can escape control tokens in content.

    Args:
        tokenizer: A tokenizer with a `tokenizers` backend.
        structure: All text that a renderer writes around content. The added tokens in it are control tokens, as are
            reserved, padding and fill-in-the-middle tokens.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, structure: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConfigError(f"{type(tokenizer).__name__} returns no offsets; use a checkpoint with a tokenizer.json")
        self.structure = structure
        self._source_backend = tokenizer.backend_tokenizer
        self._added_token_by_id = dict(sorted(self._source_backend.get_added_tokens_decoder().items()))
        self._control_tokens = select_control_tokens(
            (token.content for token in self._added_token_by_id.values()), tokenizer, structure
        )
        self._control_literals = {token.removeprefix("▁") for token in self._control_tokens}
        # Thousands of numbered tokens share a few patterns.
        patterns = {re.sub(r"\d+", r"\\d+", re.escape(literal)) for literal in self._control_literals}
        self._control_pattern = re.compile("|".join(sorted(patterns)) or "(?!)")
        self._default_backend = self._build_backend(self._source_backend.normalizer, raw_tokens=())
        # NFC does not change ASCII text, so skipping it saves time.
        is_nfc = isinstance(self._source_backend.normalizer, normalizers.NFC)
        self._ascii_backend = self._build_backend(None, raw_tokens=()) if is_nfc else self._default_backend
        self._fast_tokenizer: FastTokenizer | None = None
        self._remaining_slow_characters = _SLOW_CHARACTER_COUNT
        self._bos_id = tokenizer.bos_token_id
        self._adds_bos = self._bos_id is not None and tokenizer("a")["input_ids"][0] == self._bos_id

    def escape(self, text: str) -> str:
        """Return `text` with each control token escaped, so that it is tokenized as plain text."""
        if "<" not in text and "[" not in text:
            return text
        return self._control_pattern.sub(self._escape_match, text)

    def _escape_match(self, match: re.Match[str]) -> str:
        literal = match[0]
        return literal[0] + _ESCAPE_CHARACTER + literal[1:] if literal in self._control_literals else literal

    @staticmethod
    def restore_escapes(rendered: str) -> str:
        """Restore the escape characters that a template rendered as `\\ufdd0`, in a Python repr or in ASCII JSON."""
        return _QUOTED_ESCAPE.sub(_ESCAPE_CHARACTER, rendered)

    def encode_fragment(self, text: str) -> list[int]:
        """Return the token ids of `text`, with no BOS."""
        return self._encode(text).ids

    def __call__(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids, int64 [S], and whether each token overlaps one of `spans`, bool [S]."""
        ids, span_numbers = self.encode_spans(text, spans)
        return ids, span_numbers > 0

    def encode_spans(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids, and for each the number of the last span that it overlaps, from 1, or else 0."""
        ids, token_spans = self._encode_fast(text, spans) or self._encode_with_offsets(text, spans)
        bos_count = int(self._adds_bos and ids[:1].tolist() != [self._bos_id])
        span_numbers = np.zeros(bos_count + len(ids), np.int32)
        for number, (start_index, end_index) in enumerate(token_spans, 1):
            span_numbers[bos_count + start_index : bos_count + end_index] = number
        return np.concatenate([[self._bos_id], ids]) if bos_count else ids, span_numbers

    def _encode_fast(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, list[Span]] | None:
        """Return the result of `_encode_with_offsets`, or None if the fast tokenizer does not apply."""
        if self._remaining_slow_characters > 0 and len(text) >= _MIN_LONG_TEXT_CHARACTERS:
            self._remaining_slow_characters -= len(text)
            if self._remaining_slow_characters <= 0:
                self.enable_fast_tokenizer(text)
        if self._fast_tokenizer is None or _ESCAPE_CHARACTER in text:
            return None
        if (result := self._fast_tokenizer.encode(text, [offset for span in spans for offset in span])) is None:
            return None
        ids, ends, offsets = result
        start_indices, last_indices = ends.searchsorted(offsets[::2], "right"), ends.searchsorted(offsets[1::2])
        return ids, list(zip(start_indices.tolist(), (last_indices + 1).tolist(), strict=True))

    def enable_fast_tokenizer(self, sample_text: str = "") -> bool:
        """Build the fast tokenizer now, and return whether it reproduces this one."""
        self._remaining_slow_characters = 0
        if self._ascii_backend.normalizer is None:
            requires_nfc = self._ascii_backend is not self._default_backend
            self._fast_tokenizer = FastTokenizer.build_verified(self._ascii_backend, requires_nfc, sample_text)
        return self._fast_tokenizer is not None

    def _encode_with_offsets(self, text: str, spans: Sequence[Span]) -> tuple[np.ndarray, list[Span]]:
        """Return the token ids, and the range of the tokens that overlap each of `spans`."""
        encoding = self._encode(text)
        token_indices, get_offsets = range(len(encoding)), encoding.token_to_chars
        token_spans, end_index = [], 0
        for start, end in spans:
            start_index = bisect_right(
                token_indices, start, max(0, end_index - 1), key=lambda index: get_offsets(index)[1]
            )
            end_index = bisect_left(token_indices, end, start_index, key=lambda index: get_offsets(index)[0])
            token_spans.append((start_index, end_index))
        return np.array(encoding.ids, np.int64), token_spans

    def _encode(self, text: str) -> Encoding:
        if text.isascii():
            backend = self._ascii_backend
        else:
            backend = self._escaping_backend if _ESCAPE_CHARACTER in text else self._default_backend
        return backend.encode(text, add_special_tokens=False)

    @cached_property
    def _escaping_backend(self) -> Tokenizer:
        steps = [normalizers.Replace(_ESCAPE_CHARACTER, ""), self._source_backend.normalizer]
        return self._build_backend(
            normalizers.Sequence([step for step in steps if step is not None]), raw_tokens=self._control_tokens
        )

    def _build_backend(self, normalizer: normalizers.Normalizer | None, raw_tokens: Collection[str]) -> Tokenizer:
        """Return a backend that shares the vocabulary, and matches `raw_tokens` before normalization.

        It has no post-processor, which would trim offsets, and none of the padding or truncation that a caller of
        the public tokenizer leaves enabled.
        """
        backend = Tokenizer(self._source_backend.model)
        backend.normalizer, backend.pre_tokenizer = normalizer, self._source_backend.pre_tokenizer
        backend.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and token.content not in raw_tokens,
                )
                for token in self._added_token_by_id.values()
            ]
        )
        if any(backend.token_to_id(token.content) != token_id for token_id, token in self._added_token_by_id.items()):
            raise ConfigError("the tokenizer's added tokens have gaps in their ids; save it again with transformers")
        return backend
