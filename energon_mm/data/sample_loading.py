"""Loading raw samples so that a failure is a counted drop, where Energon would log it and continue."""

import json
from collections.abc import Callable
from functools import partial

from megatron.energon import CrudeSample, Sample

from energon_mm.core.limits import MAX_RECORD_BYTES
from energon_mm.data.energon_internals import BaseIndexedDatasetFactory, FatalSampleError, RawSample, wrap_sample_loader
from energon_mm.data.samples import RecordSample, UnreadableSample
from energon_mm.data.storage_retries import install_storage_retries

# Sources are opened before they are guarded, and opening them reads from storage too.
install_storage_retries()


def guard_loading(factory: BaseIndexedDatasetFactory) -> None:
    """Make `factory` return a sample that the reader refuses, in place of one that it cannot load."""
    wrap_sample_loader(factory, partial(_load_guarded, factory.__sample_type__))


def _load_guarded(sample_type: type[Sample], load: Callable[[RawSample], Sample], raw: RawSample) -> Sample:
    try:
        if sample_type is CrudeSample and len(raw.get("json", b"")) > MAX_RECORD_BYTES:
            return CrudeSample(raw)  # Not parsed. The record reader refuses it.
        return load(raw) if sample_type in (CrudeSample, RecordSample) else _load_typed(load, raw)
    except (LookupError, ValueError, RecursionError) as error:
        if sample_type is CrudeSample:  # An invalid line of JSON Lines. The record reader names the cause.
            return CrudeSample(raw)
        keys = {key: raw[key] for key in ("__key__", "__restore_key__", "__sources__")}
        return UnreadableSample(**keys, cause=f"the dataset cannot load it: {error!r:.200}")
    except Exception as error:
        raise FatalSampleError(f"loading sample {raw['__key__']} failed: {error!r}") from error


def _load_typed(load: Callable[[RawSample], Sample], raw: RawSample) -> Sample:
    """Most sample loaders and field maps expect text parts as Energon's default decoder returns them."""
    decoded = dict(raw)
    for name, data in raw.items():
        if (suffix := name.rpartition(".")[2]) in ("json", "txt", "text") and isinstance(data, bytes):
            decoded[name] = json.loads(data) if suffix == "json" else data.decode("utf-8-sig")
    try:
        return load(decoded)
    except TypeError, AttributeError:  # This loader was written for no decoder, and parses the bytes itself.
        return load(raw)
