"""Writing a command's output directory so that it can be opened only once it is complete."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from energon_mm.core.errors import ConfigError

STAGING_NAME = ".partial"


@contextmanager
def create_staging_directory(
    output_directory: Path,
    overwrite: bool,
    marker_name: str,
    stale_patterns: Iterable[str],
    progress_name: str | None = None,
) -> Iterator[Path]:
    """Yield a directory whose entries replace those of `output_directory` on success. Other files are kept.

    Args:
        output_directory: It must be empty or absent, unless `overwrite` is set.
        overwrite: Whether to replace an earlier output.
        marker_name: The entry without which readers cannot open the output.
        stale_patterns: Globs of the files of an earlier output that the new one may not have.
        progress_name: A subdirectory to create for records of completed work, which is not part of the output. If it
            has any after a failure or a kill, the next call yields the staging directory with its content.
    """
    is_new = not output_directory.exists()
    if not is_new and not output_directory.is_dir():
        raise ConfigError(f"{output_directory} is a file; the last argument must be the output directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    staging_directory = output_directory / STAGING_NAME
    with _lock_directory(output_directory):
        if not overwrite and any(entry.name != STAGING_NAME for entry in output_directory.iterdir()):
            raise make_not_empty_error(output_directory)
        if staging_directory.is_symlink():
            raise ConfigError(f"{staging_directory} is a symbolic link, whose target would be emptied; remove it")
        _remove_unless_resumable(staging_directory, progress_name)
        (staging_directory / (progress_name or "")).mkdir(parents=True, exist_ok=True)
        try:
            yield staging_directory
            entries = [entry for entry in staging_directory.iterdir() if entry.name != progress_name]
            _move_entries(entries, output_directory, marker_name, stale_patterns)
            shutil.rmtree(staging_directory)
        finally:
            _remove_unless_resumable(staging_directory, progress_name)
            if is_new and not any(output_directory.iterdir()):
                output_directory.rmdir()


def make_not_empty_error(output_directory: Path | str) -> ConfigError:
    return ConfigError(f"{output_directory} is not empty; choose another directory, or pass --overwrite")


def _remove_unless_resumable(staging_directory: Path, progress_name: str | None) -> None:
    if not progress_name or not any(staging_directory.glob(f"{progress_name}/*")):
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another command is writing {directory}; wait, or choose another directory") from None
        except OSError:  # Some cluster file systems do not support locks.
            pass
        yield
    finally:
        os.close(descriptor)


def _move_entries(entries: list[Path], output_directory: Path, marker_name: str, patterns: Iterable[str]) -> None:
    """Remove the old marker first and move the new marker last, so an incomplete output cannot be opened."""
    entries = sorted(entries, key=lambda entry: entry.name == marker_name)
    old_entries = [output_directory / entry.name for entry in reversed(entries)]
    for old_entry in (*old_entries, *(file for pattern in patterns for file in output_directory.glob(pattern))):
        if old_entry.is_dir() and not old_entry.is_symlink():
            shutil.rmtree(old_entry)
        else:
            old_entry.unlink(missing_ok=True)
    for entry in entries:
        entry.replace(output_directory / entry.name)
