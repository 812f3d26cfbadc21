"""The saved state of a loader. docs/data.md describes its format versions."""

from typing import Any, NotRequired, TypedDict, cast

from energon_mm.core.drops import PlainDropCounts

STATE_VERSION = 3
#: The fingerprint's entry for the list of `SourceDescription`s.
DATA_KEY = "the data"
#: The fingerprint's entries that describe the topology.
RANK_KEY, WORLD_SIZE_KEY, WORKERS_KEY = TOPOLOGY_KEYS = ("the rank", "the number of ranks", "data.workers")


class SourceDescription(TypedDict):
    samples: int
    weight: float | None
    repetitions: float | None
    #: A hash of the shard list, the subset, and the dataset's checksum or first bytes.
    content: str
    #: As JSON. States before version 3 have none.
    tags: NotRequired[str]
    #: The size of a JSON Lines file, and else None. States before version 3 have none.
    file_size: NotRequired[int | None]


class LoaderState(TypedDict):
    """Built-in types only. Each `bytes` is a result of `compress_value`."""

    format_version: int
    #: The data and the settings of the loader, by their name in error messages.
    fingerprint: dict[str, object]
    #: For each source: its path, and the `FileChecksum`s of this rank as plain tuples.
    source_names: list[str]
    file_checksums: list[list[tuple[object, ...]]]
    usage: dict[str, Any]
    drops: PlainDropCounts
    #: Energon's `RankState`, from `serialize_position`.
    position: bytes
    #: How often the run has changed its topology or blend, and the `SourcePlan`s that the last change made.
    generation: int
    plans: bytes | None
    #: The `RankProgress` at `position`. For a migrated state it is None, and is computed from the data when needed.
    progress: bytes | None


def get_world_size(state: LoaderState) -> int:
    """Return the number of ranks of the run that saved a state of any version."""
    return cast(int, state["fingerprint"][WORLD_SIZE_KEY])
