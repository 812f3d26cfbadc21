"""Byte-level BPE with fastokens, which gives the ids of `tokenizers` many times faster, but no offsets."""

import os
import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from tokenizers import Tokenizer

# Scripts, digits, contractions and runs of whitespace, on which the pre-tokenizers' regular expressions branch.
_PROBE_TEXT = (
    "It's WE'LL x1 1234567 3.14 -- (a) [b]{c}!? \t\tdef f():\r\n\n\n    pass  \n naïve Ünï İstanbul ſ привет "
    "猫がいる。 고양이 قطة बिल्ली แมว ½ ٣ \u00a0\u2028\u3000\u200d\x00\x1f\x85 👩🏽‍🔬   "
)


class FastTokenizer:
    """Each token stands for a fixed number of bytes, so its offset is a running sum."""

    def __init__(self, reference: Tokenizer, requires_nfc: bool) -> None:
        # Each worker has one core, and the library's default is a thread for each core of the machine.
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        import fastokens

        self._backend, self._requires_nfc = fastokens.Tokenizer.from_json_str(reference.to_str()), requires_nfc
        vocabulary = reference.get_vocab()
        self._byte_counts = np.zeros(max(vocabulary.values()) + 1, np.int32)
        self._byte_counts[list(vocabulary.values())] = list(map(len, vocabulary))  # A character for each byte.
        for token_id, token in reference.get_added_tokens_decoder().items():
            self._byte_counts[token_id] = len(token.content.encode())

    @classmethod
    def build_verified(cls, reference: Tokenizer, requires_nfc: bool, sample_text: str) -> Self | None:
        """Return a tokenizer that gives the ids and offsets of `reference` for probe texts, or else None.

        Args:
            reference: It has no normalizer.
            requires_nfc: Whether the checkpoint's tokenizer applies NFC, so that only such text is accepted.
            sample_text: A text of the data, which is a further probe.
        """
        added_tokens = reference.get_added_tokens_decoder().values()
        if any(token.lstrip or token.rstrip or token.single_word for token in added_tokens):
            return None
        try:
            tokenizer = cls(reference, requires_nfc)
        except ValueError:  # A model or a pre-tokenizer that fastokens does not have.
            return None
        contents = [token.content for token in added_tokens]
        for raw_text in (_PROBE_TEXT, "".join(contents), " a ".join(contents), sample_text[:20_000]):
            text = unicodedata.normalize("NFC", raw_text)
            expected = reference.encode(text, add_special_tokens=False)
            ends = [end for _, end in expected.offsets]
            result = tokenizer.encode(text, ends)
            if result is None or result[0].tolist() != expected.ids:
                return None
            if text.isascii() and result[1].tolist() != ends:
                return None
        return tokenizer

    def encode(self, text: str, offsets: Sequence[int]) -> tuple[np.ndarray, np.ndarray, Sequence[int]] | None:
        """Return the ids, the byte offset of each token's end, and the ascending character `offsets` in bytes.

        The result is None if the text needs the checkpoint's own tokenizer.
        """
        byte_count = len(text)
        if not text.isascii():
            if self._requires_nfc and not unicodedata.is_normalized("NFC", text):
                return None
            segments = (text[start:end] for start, end in pairwise([0, *offsets, len(text)]))
            *offsets, byte_count = accumulate(len(segment.encode()) for segment in segments)
        try:
            ids = np.frombuffer(self._backend.encode_batch_flat([text])[0], np.uint32).astype(np.int64)
        except ValueError:  # A limit of its regular expression engine.
            return None
        ends = self._byte_counts[ids].cumsum()
        return (ids, ends, offsets) if ends[-1:].sum() == byte_count else None
