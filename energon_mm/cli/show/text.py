"""Encoded samples as text, with trained tokens marked and runs of placeholders collapsed."""

from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, islice
from typing import Literal, NamedTuple

from energon_mm.core.batch import IGNORE_INDEX, REJECTED_VIEW
from energon_mm.core.errors import ConfigError, escape_unprintable
from energon_mm.data.single_pass import iter_single_pass
from energon_mm.data.task_encoder import MultimodalTaskEncoder
from energon_mm.pipeline.examples import Example

_COLOR_FORMATS = {
    "trained": "\x1b[1;32m{}\x1b[0m",
    "media": "\x1b[36m{}\x1b[0m",
    "context": "{}",
    "weight": "\x1b[33m⟨weight {:g}⟩\x1b[0m",
}
_PLAIN_FORMATS = {"trained": "⟦{}⟧", "media": "{}", "context": "{}", "weight": "⟨weight {:g}⟩"}


class Segment(NamedTuple):
    style: Literal["context", "trained", "media"]
    text: str
    #: The loss weight of trained tokens.
    weight: float = 1.0


def read_first_rows(encoder: MultimodalTaskEncoder, split: str, count: int) -> list[list[Example]]:
    """Return up to `count` rows of `split`, each of which is one sample or one pack."""
    with closing(iter_single_pass(encoder, split, workers=0, batch_size=None)) as samples:
        rows = [sample.examples for sample in islice(samples, count)]
    if not rows:
        raise ConfigError(f"every {split} sample is dropped; `energon-mm check` lists the reasons")
    return rows


def split_segments(encoder: MultimodalTaskEncoder, example: Example) -> Iterator[Segment]:
    """Yield the runs of context, trained and placeholder tokens in `example`."""
    tokenizer = encoder.tokenizer
    placeholders = {
        token_id: modality.placeholder.token
        for modality, token_id in encoder.pipeline.vocabulary.placeholder_ids.items()
    }
    # SentencePiece drops a leading space, so each run is decoded after a prefix, which is then removed.
    prefix_ids = encoder.renderer.span_tokenizer.encode_fragment("a")
    prefix = tokenizer.decode(prefix_ids)

    def decode_ids(ids: list[int]) -> str:
        return tokenizer.decode(prefix_ids + ids, clean_up_tokenization_spaces=False).removeprefix(prefix)

    weights = (example.labels != IGNORE_INDEX) * (1.0 if example.weights is None else example.weights)
    tokens = zip(example.ids.tolist(), example.labels.tolist(), weights.tolist(), strict=True)
    for (placeholder, weight), group in groupby(tokens, lambda token: (placeholders.get(token[0]), token[2])):
        ids, labels, _ = map(list, zip(*group, strict=True))
        if placeholder is None:
            yield Segment("trained", decode_ids(ids), weight) if weight else Segment("context", decode_ids(ids))
        elif weight:
            yield Segment("trained", f"{placeholder}×{len(ids)}→{decode_ids(labels[:1])}", weight)
        else:
            yield Segment("media", f"{placeholder}×{len(ids)}")


def list_answers(example: Example) -> list[tuple[str, Example]]:
    """Return the title and the example of a sample, or of both answers of a preference pair."""
    if rejected := example.views.get(REJECTED_VIEW):
        return [(f"{example.name}, chosen", example), (f"{example.name}, rejected", rejected)]
    return [(example.name, example)]


def describe_example(example: Example) -> str:
    suffix = ", truncated" if example.truncated else ""
    return f"{len(example.ids):,} tokens, {example.trained_token_count:,} trained{suffix}"


def describe_pack(encoder: MultimodalTaskEncoder, number: int, row: list[Example]) -> str:
    token_count, capacity = sum(len(example.ids) - 1 for example in row), encoder.config.sequence.max_length
    return f"Pack {number}: {len(row)} samples, {token_count:,} of {capacity:,} tokens"


def format_rows(encoder: MultimodalTaskEncoder, rows: list[list[Example]], use_color: bool) -> str:
    formats = _COLOR_FORMATS if use_color else _PLAIN_FORMATS
    lines = [f"{formats['trained'].format('Trained tokens')} are marked. A placeholder is followed by its count."]
    for number, row in enumerate(rows, 1):
        if encoder.config.sequence.packing:
            lines += ["", f"===== {describe_pack(encoder, number, row)}"]
        for title, example in (answer for sample in row for answer in list_answers(sample)):
            texts = (
                formats[style].format(escape_unprintable(text)) + formats["weight"].format(weight) * (weight != 1)
                for style, text, weight in split_segments(encoder, example)
            )
            lines += ["", f"----- {escape_unprintable(title)}: {describe_example(example)}", "".join(texts)]
    return "\n".join(lines)
