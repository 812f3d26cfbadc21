"""Conversion of record files to a prepared Energon dataset, in parallel chunks."""

import hashlib
import os
import sqlite3
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from energon_mm.core.errors import ConfigError
from energon_mm.data.conversion.chunks import Chunk, ReadOptions, SourceRow
from energon_mm.data.conversion.dataset_writer import ConversionResult, DatasetWriter
from energon_mm.data.conversion.output import open_output
from energon_mm.data.conversion.process_pool import open_process_pool
from energon_mm.data.conversion.progress import InputFiles, TaskRunner, compute_digest
from energon_mm.data.conversion.shard_writer import ShardOptions
from energon_mm.data.conversion.source_files import list_source_files
from energon_mm.data.conversion.source_splits import RowReader, SourceSplits, find_source_splits
from energon_mm.data.ray_pool import open_ray_pool
from energon_mm.formats.columns import SPLIT_KEY
from energon_mm.formats.containers import read_rows
from energon_mm.formats.field_map import list_source_columns, parse_field_mappings

_MAX_CHUNK_ROWS, _CHUNK_BYTES = 4000, 32 << 20


def convert_records(
    sources: Sequence[Path],
    output_directory: Path | str,
    media_root: Path | None = None,
    split: Sequence[float] | None = None,
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    ignore_source_splits: bool = False,
    ignored_keys: Collection[str] = (),
    fields: Sequence[str] = (),
    ray_address: str | None = None,
) -> ConversionResult:
    """Write the records in `sources` as an Energon dataset, and list the invalid rows in its rejects.jsonl.

    After an interruption, the same call reuses the shards whose sources, media and options are unchanged.

    Args:
        sources: JSON, JSON Lines, Parquet, CSV or TSV files, or directories of them.
        output_directory: Where the shards and the index are written: a path, or an `msc://` or `s3://` URL.
        media_root: The base of relative media paths. The default is each file's directory.
        split: The train, val and test ratios. The default keeps the sources' splits, or else is 98, 1, 1.
        seed: The seed of the split assignment and the shard order.
        workers: The process count. The default is one per core, up to 16, or one per CPU of a Ray cluster.
        overwrite: Whether to replace a dataset in `output_directory`.
        ignore_source_splits: Whether to divide all rows by `split`, regardless of file names and `split` keys.
        ignored_keys: Record keys to treat as metadata instead of rejecting their rows.
        fields: `TARGET=SOURCE` strings, each of which reads a column as a key of a schema.
        ray_address: The Ray cluster whose workers write the shards. The default is processes on this machine.

    Raises:
        ConfigError: A source cannot be read, no row is valid, or `fields` or `output_directory` cannot be used.
        DataError: A worker process was killed.
        OSError: Writing failed.
    """
    field_mappings = parse_field_mappings(fields)
    files, skipped_tables = list_source_files(sources)
    read_file_rows = partial(read_rows, expected_columns=list_source_columns(field_mappings))
    if media_root is not None and not media_root.is_dir():
        raise ConfigError(f"--media-root {media_root} is not a directory")
    has_pipe = not all(file.is_file() for file in files)
    source_digest = (
        uuid.uuid4().hex if has_pipe else InputFiles(str(file.absolute()) for file in files).compute_digest()
    )
    settings = [
        media_root and str(media_root.absolute()),
        seed,
        ignore_source_splits,
        sorted(ignored_keys),
        list(fields),
    ]
    try:
        with (
            open_output(output_directory, overwrite) as output,
            open_process_pool(workers) if ray_address is None else open_ray_pool(ray_address, workers) as pool,
        ):
            splits = SourceSplits() if ignore_source_splits else find_source_splits(files, read_file_rows)
            metadata_keys = {*ignored_keys, *([SPLIT_KEY] if splits.held_out else [])}
            options = ShardOptions(ReadOptions(metadata_keys, field_mappings), splits.compute_ratios(split), seed)
            run_digest = compute_digest([_hash_own_code(), source_digest, _list_names(files), options.ratios, settings])
            runner = TaskRunner(output.data, output.progress, run_digest)
            iter_chunks = partial(_iter_chunks, files, read_file_rows, media_root, splits)
            writer = DatasetWriter(output, pool, runner, options, iter_chunks)
            try:
                result = writer.write_in_one_pass() if has_pipe else writer.write()
            except ConfigError as error:
                hint = f". {skipped_tables[0]} was skipped; name it as a SOURCE to read it" if skipped_tables else ""
                raise ConfigError(f"{error}{hint}") from None
    except OSError as error:
        raise OSError(f"cannot convert to {output_directory}: {error}") from None
    except sqlite3.OperationalError as error:
        raise OSError(
            f"cannot write the temporary catalog of media files: {error}; set TMPDIR to a larger disk"
        ) from None
    held_out_files = {file: name for file, name in splits.by_file.items() if name in splits.held_out}
    return replace(
        result,
        location=output.location,
        file_count=len(files),
        held_out_splits=splits.held_out,
        held_out_files=held_out_files,
        skipped_tables=skipped_tables,
    )


def _hash_own_code() -> str:
    """An upgrade may change how a row is stored, so shards of two versions must not be mixed."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _list_names(files: Sequence[Path]) -> list[str]:
    """Return the name of each file in stored records and error messages."""
    name_counts = Counter(file.name for file in files)
    return [file.name if name_counts[file.name] == 1 else str(file) for file in files]


def _iter_chunks(
    files: Sequence[Path], read_file_rows: RowReader, media_root: Path | None, splits: SourceSplits
) -> Iterator[Chunk]:
    chunk, byte_count = Chunk(), 0
    for file, name in zip(files, _list_names(files), strict=True):
        root = os.path.abspath(media_root or file.parent)  # noqa: PTH100 - resolve() would follow symlinks.
        for row, split in splits.iter_rows(file, read_file_rows):
            chunk.rows.append(SourceRow(name, root, row, split))
            byte_count += row.size
            if len(chunk.rows) == _MAX_CHUNK_ROWS or byte_count >= _CHUNK_BYTES:
                yield chunk
                chunk, byte_count = chunk.make_next(), 0
    if chunk.rows:
        yield chunk
