"""Reading each Energon sample type as a `Conversation`."""

from collections.abc import Mapping
from dataclasses import fields

import numpy as np
from megatron.energon import (
    CaptioningSample,
    CrudeSample,
    FileStore,
    InterleavedSample,
    Sample,
    SystemFileStore,
    VQASample,
    basic_sample_keys,
    stateless,
)
from PIL import Image

from energon_mm.core.conversation import Conversation
from energon_mm.core.errors import BadSample, ConfigError, add_error_context
from energon_mm.data.sample_files import build_sample_reader
from energon_mm.data.samples import Qwen2VLSample, RecordSample, StreamSample, UnreadableSample, split_record_parts
from energon_mm.formats.columns import TEXT_KEYS, has_any_value
from energon_mm.formats.fields import ensure_list, parse_json
from energon_mm.formats.files import make_missing_file_error
from energon_mm.formats.media_values import detect_kind
from energon_mm.formats.records import read_record
from energon_mm.formats.schemas.megatron_bridge import wrap_bare_turns
from energon_mm.formats.source_settings import apply_source_tags


@stateless
def cook_record(crude: CrudeSample, **stores: FileStore) -> Sample:
    """Convert a sample of a crude dataset. The media of a JSON Lines file with no `stores` are in its directory."""
    dataset = get_source_name(crude)
    if not stores and dataset.endswith(".jsonl"):
        stores = {"beside": SystemFileStore(dataset.rpartition("/")[0])}
    return RecordSample(**basic_sample_keys(crude), **split_record_parts(crude), stores=tuple(stores.values()))


def get_source_name(sample: Sample | CrudeSample) -> str:
    sources = sample["__sources__"] if isinstance(sample, dict) else sample.__sources__
    return str(sources[0].dataset_path) if sources else "samples"


def read_sample(sample: Sample) -> tuple[Conversation, str]:
    """Return the sample's conversation, and its name in error messages."""
    name = f"sample {sample.__key__}"
    with add_error_context(name):
        record = _extract_record(sample)
    if isinstance(record, Mapping) and isinstance(origin := record.get("origin"), str):
        name = f"{origin} ({name})"
    with add_error_context(name):
        if isinstance(sample, RecordSample):
            files = sample.files
            if "txt" in files and isinstance(record, Mapping) and not has_any_value(record, TEXT_KEYS):
                files = dict(files)
                record = {**record, "txt": files.pop("txt")}  # A caption, beside JSON with only metadata.
            conversation = read_record(record, build_sample_reader(files, sample.stores), files)
        else:
            conversation = read_record(record, _refuse_file_path)
        if sample.__tags__:
            conversation = apply_source_tags(conversation, sample.__tags__, get_source_name(sample))
    return conversation, name


def _extract_record(sample: Sample) -> object:
    match sample:
        case RecordSample(record=None) if "txt" not in sample.files:
            raise BadSample(f"there is no .json or .txt part (found: {', '.join(sample.files)})")
        case RecordSample():
            record = parse_json(sample.record) if isinstance(sample.record, bytes | str) else sample.record
            return wrap_bare_turns({} if sample.record is None else record)
        case Qwen2VLSample() | StreamSample():
            return _get_fields(sample)
        case VQASample():
            return {
                **_get_fields(sample, "context", "answers", "answer_weights"),
                "messages": _build_vqa_messages(sample),
            }
        case CaptioningSample():
            return {**_get_fields(sample, "caption"), "messages": [_make_document([sample.caption])]}
        case InterleavedSample():
            return {**_get_fields(sample, "sequence"), "messages": [_make_document(ensure_list(sample.sequence))]}
        case UnreadableSample():
            raise BadSample(sample.cause)
    raise ConfigError(f"{type(sample).__name__} is not a sample type that energon-mm reads; see docs/data.md")


def _get_fields(sample: Sample, *excluded: str) -> dict[str, object]:
    """Return the fields as a record, with any that a subclass adds, and without Energon's own."""
    names = (entry.name for entry in fields(sample))
    return {name: getattr(sample, name) for name in names if not name.startswith("__") and name not in excluded}


def _make_document(sequence: list[object]) -> dict[str, object]:
    """Return the turn for a sequence of texts, files as bytes, and PIL images."""
    parts = []
    for item in sequence:
        kind = detect_kind(item) if isinstance(item, bytes) else "image" if isinstance(item, Image.Image) else None
        parts.append({"type": kind, kind: item} if kind else {"type": "text", "text": item})
    return {"role": "assistant", "content": parts}


def _build_vqa_messages(sample: VQASample) -> list[dict[str, object]]:
    questions, answers = (
        list(value) if isinstance(value, list | tuple) else [value] for value in (sample.context, sample.answers)
    )
    if type(sample) is VQASample and len(questions) == 1 and answers:
        # Energon's own type lists alternative answers to one question.
        weights = ensure_list(np.asarray(sample.answer_weights).tolist())  # Energon declares a tensor.
        answers = [answers[weights.index(max(weights)) if len(weights) == len(answers) else 0]]
    if len(questions) != len(answers):
        raise BadSample(f"{len(questions)} questions but {len(answers)} answers; give one answer for each")
    return [
        {"role": role, "content": text}
        for pair in zip(questions, answers, strict=True)
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _refuse_file_path(path: str) -> bytes:
    raise make_missing_file_error(path, "this sample type takes media as bytes")
