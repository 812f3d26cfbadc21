"""What identifies the data of a saved state, and how a state differs from the current loader."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from energon_mm.core.errors import DataError
from energon_mm.data.energon_internals import LoadedDataset
from energon_mm.data.state.schema import DATA_KEY, RANK_KEY, LoaderState, SourceDescription, get_world_size


class NamedSource(NamedTuple):
    #: Its path.
    name: str
    description: SourceDescription


def describe_source(source: LoadedDataset) -> SourceDescription:
    """Return what identifies the content of `source`, wherever it is stored, and its settings in the blend."""
    factory = source.dataset
    digest = hashlib.sha256(repr([(shard.name, shard.count) for shard in factory.shards]).encode())
    if checksum := getattr(factory, "checksum", None):
        digest.update(checksum.encode())
    else:
        with factory.shards[0].path.open("rb") as first_shard:
            digest.update(first_shard.read(1 << 16))
    subset = factory.subset and factory.subset.config()
    digest.update(repr((sorted(factory.sample_excludes), subset)).encode())
    return {
        "samples": len(factory),
        "weight": source.weight,
        "repetitions": source.repetitions,
        "content": digest.hexdigest()[:16],
        "tags": json.dumps(factory.tags or {}, sort_keys=True, default=str),
        "file_size": factory.path.size() if factory.path.name.endswith(".jsonl") else None,
    }


def list_sources(names: Sequence[str], fingerprint: Mapping[str, object]) -> list[NamedSource]:
    descriptions = cast(list[SourceDescription], fingerprint[DATA_KEY])
    return [NamedSource(*pair) for pair in zip(names, descriptions, strict=True)]


def match_sources(saved: Sequence[NamedSource], current: Sequence[NamedSource]) -> dict[int, int]:
    """Return the current index of each saved source that is still in the blend, by its saved index.

    A source is identified by its content, so it may move. Among equal ones, its path and its tags decide, and then the
    order. A source with no equal matches one at its path, which has other content.
    """
    matches: dict[int, int] = {}
    content = ("content", "file_size") if all("file_size" in source.description for source in saved) else ("content",)
    for keys in ((*content, "name", "tags"), (*content, "name"), (*content, "tags"), content, ("name",)):
        candidates: dict[tuple[object, ...], list[int]] = {}
        for index in sorted(set(range(len(current))).difference(matches.values())):
            candidates.setdefault(_select_values(current[index], keys), []).append(index)
        for index, source in enumerate(saved):
            if index not in matches and (indices := candidates.get(_select_values(source, keys))):
                matches[index] = indices.pop(0)
    return dict(sorted(matches.items()))


def _select_values(source: NamedSource, keys: Sequence[str]) -> tuple[object, ...]:
    return tuple(map({"name": source.name, **source.description}.get, keys))


def list_blend_changes(
    saved: Sequence[NamedSource], current: Sequence[NamedSource], matches: Mapping[int, int]
) -> list[str]:
    changes = []
    for index, (saved_name, saved_description) in enumerate(saved):
        if index not in matches:
            changes.append(f"{saved_name} was removed")
            continue
        name, description = current[matches[index]]
        values: Mapping[str, object] = description
        changes += [
            f"{name} has other content" if key == "content" else f"{name} had {key} {value} and now has {values[key]}"
            for key, value in saved_description.items()
            if values[key] != value and key != "file_size"  # The checksums report a changed size.
        ]
    added_indices = sorted(set(range(len(current))).difference(matches.values()))
    changes += [f"{current[index].name} was added" for index in added_indices]
    if not changes and any(saved_index != index for saved_index, index in matches.items()):
        return [f"the sources were in the order {', '.join(source.name for source in saved)}"]
    return changes


def refuse_renamed_files(
    saved: Sequence[NamedSource], current: Sequence[NamedSource], matches: Mapping[int, int]
) -> None:
    """A state names the files of a source, so a renamed one would restart as if it had been added."""
    keys, matched_indices = ("samples", "file_size"), set(matches.values())
    removed_names = {
        _select_values(source, keys): source.name
        for index, source in enumerate(saved)
        if index not in matches and source.description.get("file_size")
    }
    for index, source in enumerate(current):
        saved_name = None if index in matched_indices else removed_names.get(_select_values(source, keys))
        if saved_name and (file_name := saved_name.rpartition("/")[2]) != source.name.rpartition("/")[2]:
            raise DataError(f"{source.name} has the size of {saved_name}, and would repeat it; name it {file_name}")


def has_same_samples(saved: NamedSource, current: NamedSource) -> bool:
    return _select_values(saved, ("content", "samples")) == _select_values(current, ("content", "samples"))


def list_setting_changes(saved: Mapping[str, object], current: Mapping[str, object]) -> dict[str, str]:
    """Describe each entry but the sources in which two fingerprints differ, by its key."""
    # An option that a later release adds is not in an earlier state, and is no mismatch.
    return {
        key: f"{key} was {value!r} and is now {current.get(key)!r}"
        for key, value in saved.items()
        if key != DATA_KEY and current.get(key) != value
    }


def sort_by_rank(states: Sequence[LoaderState]) -> list[LoaderState]:
    """Return the states in the order of their ranks. Raise `DataError` unless there is one of each rank of one run."""
    if not states:
        raise DataError("the list of saved loader states is empty")
    states = sorted(states, key=lambda state: cast(int, state["fingerprint"][RANK_KEY]))
    first_state = states[0]
    for state in states:
        keys = [
            key
            for key, value in first_state["fingerprint"].items()
            if key != RANK_KEY and state["fingerprint"].get(key) != value
        ]
        if keys or state["generation"] != first_state["generation"]:
            difference = ", ".join(keys) or "how often the topology or the blend had changed"
            raise DataError(f"the saved loader states are of different runs: they differ in {difference}")
    ranks = [state["fingerprint"][RANK_KEY] for state in states]
    world_size = get_world_size(first_state)
    if ranks != list(range(world_size)):
        missing_ranks = set(range(world_size)).difference(ranks)
        problem = f"lacks that of rank {min(missing_ranks)}" if missing_ranks else f"has {len(states)}"
        raise DataError(f"the run that saved the loader states had {world_size} ranks, and the list {problem}")
    return states
