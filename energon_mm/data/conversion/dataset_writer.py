"""The stages of a conversion: the shards, the archives of shared media if there are any, and the index."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from energon_mm.core.errors import ConfigError
from energon_mm.data.conversion.archive_writer import iter_archive_tasks, write_archive
from energon_mm.data.conversion.chunks import Chunk
from energon_mm.data.conversion.media_usage import MediaCatalog, SharedMediaFound, survey_chunk
from energon_mm.data.conversion.output import REJECTS_FILE_NAME, Output
from energon_mm.data.conversion.process_pool import ProcessPool
from energon_mm.data.conversion.progress import TaskRunner
from energon_mm.data.conversion.shard_writer import ShardOptions, ShardTask, write_chunk
from energon_mm.data.ray_pool import RayPool
from energon_mm.formats.shared_files import get_archive_name

if TYPE_CHECKING:
    from energon_mm.data.conversion.dataset_index import DatasetIndex


@dataclass
class ConversionResult:
    #: Converted rows by split.
    sample_counts: Counter[str] = field(default_factory=Counter)
    #: Rejected rows by reason.
    reject_counts: Counter[str] = field(default_factory=Counter)
    #: The first error message for each reason.
    reject_examples: dict[str, str] = field(default_factory=dict)
    #: For each key that was not used, the number of converted rows that have it.
    unused_keys: Counter[str] = field(default_factory=Counter)
    #: The splits other than train that the sources define.
    held_out_splits: frozenset[str] = frozenset()
    #: The files whose path names one of those splits.
    held_out_files: dict[Path, str] = field(default_factory=dict)
    file_count: int = 0
    #: The CSV and TSV files of source directories that were not read.
    skipped_tables: list[Path] = field(default_factory=list)
    #: The path or `msc://` URL by which a loader opens the dataset.
    location: str = ""
    #: The media files that are stored once, outside the shards.
    shared_file_count: int = 0
    #: The shards that an interrupted run had completed.
    reused_shard_count: int = 0


@dataclass
class DatasetWriter:
    output: Output
    pool: ProcessPool | RayPool
    runner: TaskRunner
    options: ShardOptions
    #: Each call reads the sources from their start.
    iter_chunks: Callable[[], Iterator[Chunk]]

    def write_in_one_pass(self) -> ConversionResult:
        """Write the dataset with all media in the shards, for sources that cannot be read twice."""
        return self._write_shards(ShardTask(chunk, {}) for chunk in self.iter_chunks())

    def write(self) -> ConversionResult:
        """Write the dataset with its shared media stored once.

        Most datasets have none, so the first attempt assumes that, and reads the sources once. It ends at the first
        file to share. Those of its shards that use no shared file are kept.
        """
        if not self.runner.has_record(get_archive_name(0)):
            with suppress(SharedMediaFound), closing(MediaCatalog()) as catalog:
                return self._write_shards((ShardTask(chunk, None) for chunk in self.iter_chunks()), catalog)
        with closing(MediaCatalog()) as catalog:
            self._survey_media(catalog)
            shared_file_count = self._write_archives(catalog)
            tasks = (ShardTask(chunk, catalog.get_stored_files(chunk.number)) for chunk in self.iter_chunks())
            return replace(self._write_shards(tasks), shared_file_count=shared_file_count)

    def _survey_media(self, catalog: MediaCatalog) -> None:
        survey = partial(survey_chunk, options=self.options.read_options)
        with closing(self.pool.map(survey, self.iter_chunks())) as results:
            for chunk_number, usages in enumerate(tqdm(results, "Finding shared media", unit=" chunks")):
                catalog.add_usages(usages)
                catalog.add_chunk_keys(chunk_number, usages)

    def _write_archives(self, catalog: MediaCatalog) -> int:
        """Return the number of stored files."""
        write = partial(write_archive, runner=self.runner, options=self.options.read_options)
        tasks, file_count = iter_archive_tasks(catalog.iter_shared_files(), self.iter_chunks()), 0
        with closing(self.pool.map(write, tasks)) as outcomes:
            for outcome in tqdm(outcomes, "Storing shared media", unit=" archives"):
                catalog.add_stored_files(outcome.result)
                self.output.data_sizes |= outcome.output_sizes
                file_count += sum(file["reference"] is not None for file in outcome.result.values())
        return file_count

    def _write_shards(self, tasks: Iterator[ShardTask], catalog: MediaCatalog | None = None) -> ConversionResult:
        """Write the shards, the index and the rejected rows, and return their totals.

        Raises:
            SharedMediaFound: `catalog` is given, and two chunks use a file that is worth sharing.
        """
        result, digest, index = ConversionResult(), hashlib.sha256(), None
        found_sources: set[str] = set()
        file_sizes: dict[str, int] = {}
        write = partial(write_chunk, runner=self.runner, options=self.options)
        with (
            closing(self.pool.map(write, tasks)) as outcomes,
            (self.output.local_directory / REJECTS_FILE_NAME).open("w", encoding="utf-8") as rejects_file,
            tqdm(desc="Converting", unit=" rows") as progress,
            ExitStack() as cleanup,
        ):
            for chunk, output_sizes, is_reused in outcomes:
                if catalog:
                    catalog.add_usages(chunk["file_usages"])
                    if catalog.has_shared_file():
                        raise SharedMediaFound
                digest.update(bytes.fromhex(chunk["checksum"]))
                file_sizes |= output_sizes
                found_sources.update(chunk["found_sources"])
                result.unused_keys.update(chunk["unused_keys"])
                result.reused_shard_count += is_reused * len(chunk["shards"])
                for shard in chunk["shards"]:
                    index = index or cleanup.enter_context(closing(_create_index(self.output.local_directory)))
                    index.add_shard(shard)
                    result.sample_counts[shard["split"]] += len(shard["samples"])
                for reject in chunk["rejects"]:
                    rejects_file.write(json.dumps(reject) + "\n")
                    result.reject_counts[reject["reason"]] += 1
                    result.reject_examples.setdefault(reject["reason"], "{file} row {row}: {message}".format(**reject))
                progress.update(result.sample_counts.total() + result.reject_counts.total() - progress.n)
            if problem := self._describe_unusable_result(result, found_sources):
                self.runner.delete_records()  # The same command would fail again, so there is nothing to continue.
                raise ConfigError(problem)
            assert index is not None
            index.finalize(digest.hexdigest(), self.options.seed)
        self.output.data_sizes |= file_sizes
        return result

    def _describe_unusable_result(self, result: ConversionResult, found_sources: set[str]) -> str | None:
        for target, source in self.options.read_options.field_mappings:
            if source not in found_sources and (result.sample_counts or result.reject_counts):
                return f"--field {target}={source}: no row has `{source}`; name a column, or a nested one as COLUMN.KEY"
        if result.sample_counts:
            return None
        causes = "; ".join(result.reject_examples.values()) or "there are no rows"
        return f"none of the {result.reject_counts.total():,} rows can be converted: {causes}"


def _create_index(directory: Path) -> DatasetIndex:
    # Importing Energon takes seconds and hundreds of megabytes, so it follows the fork of the workers.
    from energon_mm.data.conversion.dataset_index import DatasetIndex

    return DatasetIndex(directory)
