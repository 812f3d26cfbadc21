"""Migrations of saved loader state from earlier format versions. docs/data.md describes each version."""

from collections.abc import Callable
from typing import Any, cast

from energon_mm.core.errors import DataError
from energon_mm.data.state.schema import DATA_KEY, STATE_VERSION, LoaderState
from energon_mm.data.state.serialization import serialize_position

#: A saved state of any format version.
type StoredState = dict[str, Any]


def migrate_state(state: object) -> LoaderState:
    """Return `state` in the current format version. The argument is not modified."""
    if not isinstance(state, dict) or "format_version" not in state:
        raise DataError("this is not a state from an energon-mm loader")
    while (version := state["format_version"]) != STATE_VERSION:
        if version not in _MIGRATIONS:
            raise DataError(
                f"the loader state has format version {version}, "
                f"and this release reads versions up to {STATE_VERSION}; upgrade energon-mm"
            )
        state = {**_MIGRATIONS[version](state), "format_version": version + 1}
    return cast(LoaderState, state)


def _migrate_version_1(state: StoredState) -> StoredState:
    """Version 1 names types by their module path, and may lack source names and file checksums."""
    source_count = len(state["fingerprint"][DATA_KEY])
    return {
        "file_checksums": [[] for _ in range(source_count)],
        "source_names": [f"source {index + 1}" for index in range(source_count)],
        **state,
        "position": _replace_module_paths(state["position"]),
    }


def _replace_module_paths(value: object) -> object:
    if isinstance(value, list | tuple):
        return type(value)(map(_replace_module_paths, value))
    if not isinstance(value, dict):
        return value
    fields = {key: _replace_module_paths(item) for key, item in value.items()}
    module, _, class_name = value.get("__type__", "").partition(":")
    if (module, class_name) == ("energon_mm.stages", "TallyKey"):
        return {"__type__": "drop_counts_key", "inner": fields["inner"], "drop_counts": fields["tally"]}
    if module.startswith("megatron.energon."):
        return {**fields, "__type__": f"energon:{class_name}"}
    return fields


def _migrate_version_2(state: StoredState) -> StoredState:
    """Version 2 has an uncompressed position, and nothing about other topologies."""
    return {
        **state,
        "position": serialize_position(state["position"]),
        "generation": 0,
        "plans": None,
        "progress": None,
    }


_MIGRATIONS: dict[int, Callable[[StoredState], StoredState]] = {1: _migrate_version_1, 2: _migrate_version_2}
