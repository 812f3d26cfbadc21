"""Energon's position as compressed built-in values, which `torch.load` opens with `weights_only=True`."""

import dataclasses
import io
import lzma
import pickle
from typing import Any, NoReturn

import numpy as np
import torch

from energon_mm.core.errors import DataError
from energon_mm.data.drops.datasets import DropCountsKey
from energon_mm.data.energon_internals import FlexState, RankState, list_state_types

#: The dataclasses that a position may hold. No tag names a module, so a class is free to move.
_TYPES_BY_TAG = {"drop_counts_key": DropCountsKey, **{f"energon:{cls.__name__}": cls for cls in list_state_types()}}
_TAGS_BY_TYPE = {cls: tag for tag, cls in _TYPES_BY_TAG.items()}


def compress_value(value: object) -> bytes:
    """Encode built-in values. Most of a position is copies of a few RNG states, 5 kB for each source and worker."""
    return lzma.compress(pickle.dumps(value, protocol=5), preset=1)


class _BuiltinUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def decompress_value(data: bytes) -> Any:
    """Decode a result of `compress_value`. It imports and calls nothing."""
    try:
        return _BuiltinUnpickler(io.BytesIO(lzma.decompress(data))).load()
    except (lzma.LZMAError, pickle.UnpicklingError) as error:
        raise DataError(f"the saved loader state is damaged: {error}") from None


def serialize_position(position: object) -> bytes:
    """Encode a `RankState`, or its tagged values as format version 2 stores them."""
    return compress_value(_convert_to_builtins(position))


def deserialize_position(data: bytes) -> RankState:
    return _convert_from_builtins(decompress_value(data))


def _convert_to_builtins(value: object) -> object:
    if dataclasses.is_dataclass(value):
        fields = {field.name: _convert_to_builtins(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"__type__": _TAGS_BY_TYPE[type(value)], **fields}
    match value:
        case dict():
            items = {key: _convert_to_builtins(item) for key, item in value.items()}
            return {"__type__": "state", **items} if isinstance(value, FlexState) else items
        case list() | tuple():
            return type(value)(map(_convert_to_builtins, value))
        case np.ndarray():
            return {"__type__": "array", "dtype": str(value.dtype), "values": value.tolist()}
        case torch.Tensor():
            return {"__type__": "tensor", "array": _convert_to_builtins(value.numpy())}
        case np.generic():
            return value.item()
    return value


def _convert_from_builtins(value: object) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_convert_from_builtins, value))
    if not isinstance(value, dict):
        return value
    items = {key: _convert_from_builtins(item) for key, item in value.items() if key != "__type__"}
    match value.get("__type__"):
        case None:
            return items
        case "state":
            return FlexState(items)
        case "array":
            return np.array(value["values"], value["dtype"])
        case "tensor":
            return torch.from_numpy(items["array"])
        case tag if tag in _TYPES_BY_TAG:
            return _TYPES_BY_TAG[tag](**items)
        case tag:
            raise DataError(f"the saved loader state names the unknown type {tag}")
