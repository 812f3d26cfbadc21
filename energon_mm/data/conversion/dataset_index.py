"""Energon's `.nv-meta` for converted shards, from the offsets at which their samples were written.

Energon's own `prepare_dataset` would read every shard again, and block forever if one of its processes were killed.
"""

import hashlib
import random
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from megatron.energon.epathlib import EPath

from energon_mm.core.splits import SPLITS
from energon_mm.data.conversion.output import METADATA_DIRECTORY_NAME
from energon_mm.data.conversion.shard_writer import WrittenShard
from energon_mm.data.energon_internals import (
    IndexSample,
    IndexSamplePart,
    ShardInfo,
    SqliteIndexWriter,
    write_manifest_dataset_metadata,
)
from energon_mm.formats.stored import FORMAT_VERSION

_DATASET_DEFINITION = {
    "__module__": "energon_mm.samples",
    "__class__": "ConvertedDataset",
    "sample_type": {"__module__": "energon_mm.samples", "__class__": "RecordSample"},
    "format_version": FORMAT_VERSION,
}


class DatasetIndex:
    """A writer of `.nv-meta`: call `add_shard` for each shard, and then `finalize`."""

    def __init__(self, directory: Path) -> None:
        self._path, self._metadata_directory = (
            EPath(directory.absolute()),
            directory.absolute() / METADATA_DIRECTORY_NAME,
        )
        self._shards: list[ShardInfo] = []
        self._shard_names: dict[str, list[str]] = {split: [] for split in SPLITS}
        shutil.rmtree(self._metadata_directory, ignore_errors=True)  # An interrupted attempt may have left one.
        with _translate_sqlite_errors():
            self._database = SqliteIndexWriter(EPath(self._metadata_directory / "index.sqlite"))

    def add_shard(self, shard: WrittenShard) -> None:
        shard_id, samples, parts = len(self._shards), [], []
        for index, (key, offset, size, members) in enumerate(shard["samples"]):
            position = {"tar_file_id": shard_id, "sample_index": index}
            samples.append(IndexSample(**position, sample_key=key, byte_offset=offset, byte_size=size))
            parts += [
                IndexSamplePart(**position, part_name=name, content_byte_offset=start, content_byte_size=length)
                for name, start, length in members
            ]
        with _translate_sqlite_errors():
            self._database.append_samples(samples)
            self._database.append_parts(parts)
        self._shards.append(ShardInfo(name=shard["name"], path=self._path / shard["name"], count=len(samples)))
        self._shard_names[shard["split"]].append(shard["name"])

    def close(self) -> None:
        """Abandon the database, unless `finalize` has completed it."""
        if self._database.db is not None:
            self._database.db.close()

    def finalize(self, checksum: str, seed: int) -> None:
        with _translate_sqlite_errors():
            self._database.close()
        # It is derived from the index, so equal inputs give equal bytes in every file.
        with (self._metadata_directory / "index.sqlite").open("rb") as file:
            index_id = uuid.UUID(bytes=hashlib.file_digest(file, "sha256").digest()[:16], version=4)
        (self._metadata_directory / "index.uuid").write_text(str(index_id))
        # Without the prefix, YAML would parse an all-digit checksum as a number.
        definition = {**_DATASET_DEFINITION, "checksum": f"sha256:{checksum}"}
        write_manifest_dataset_metadata(
            self._path,
            shards=self._shards,
            split_config="split.yaml",
            split_parts_patterns=[],
            dataset_definition=definition,
        )
        # Each worker reads a range of adjacent shards, and source files are often sorted by task.
        random.Random(seed).shuffle(self._shard_names["train"])
        splits = {"split_parts": self._shard_names, "exclude": []}
        (self._metadata_directory / "split.yaml").write_text(yaml.safe_dump(splits, sort_keys=False))


@contextmanager
def _translate_sqlite_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(f"index.sqlite: {error}") from None
