"""Records of completed tasks, by which a later run reuses their files if none of their inputs changed."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict, cast

from energon_mm.data.conversion.storage import Storage


class InputFiles:
    """The status of each path that a task looked up, including those that do not exist."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._statuses: dict[str, tuple[int | None, ...]] = {}
        for path in paths:
            self.add_path(path)

    def add_path(self, path: str) -> None:
        """Call this before the file is read, so that a change during the read is detected."""
        if path in self._statuses:
            return
        try:
            status = os.stat(path)  # noqa: PTH116 - building a Path is slower than the call.
            # `cp -p` and rsync preserve the modification time of a file that they replace, but not its change time.
            self._statuses[path] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except (OSError, ValueError) as error:
            self._statuses[path] = (getattr(error, "errno", None),)

    def list_paths(self) -> list[str]:
        return list(self._statuses)

    def compute_digest(self) -> str:
        return compute_digest(self._statuses)


class _Record(TypedDict):
    task_digest: str
    input_paths: list[str]
    input_digest: str
    output_sizes: dict[str, int]
    result: object


@dataclass
class TaskFiles:
    """The files that one task reads and writes."""

    inputs: InputFiles = field(default_factory=InputFiles)
    output_sizes: dict[str, int] = field(default_factory=dict)


class TaskOutcome[Result](NamedTuple):
    result: Result
    #: The size of each file that the task wrote, by name.
    output_sizes: dict[str, int]
    is_reused: bool


@dataclass(frozen=True)
class TaskRunner:
    data: Storage
    progress: Storage
    #: A hash of the source files' statuses and of every option that affects the output.
    run_digest: str

    def has_record(self, name: str) -> bool:
        return self.progress.get_size(f"{name}.json") is not None

    def delete_records(self) -> None:
        self.progress.delete_files(list(self.progress.list_files()))

    def run_once[Result](
        self, name: str, arguments: object, write: Callable[[TaskFiles], Result]
    ) -> TaskOutcome[Result]:
        """Return the outcome of `write`, from an earlier run if possible.

        Args:
            name: The task's name. No other task writes the same files.
            arguments: What determines the task's output, besides `run_digest` and the files that it adds as inputs.
            write: Performs the task. Its result must be JSON, in which a tuple may come back as a list.
        """
        record_name, task_digest = f"{name}.json", compute_digest([self.run_digest, arguments])
        if (text := self.progress.read_file(record_name)) is not None:
            if record := self._parse_valid_record(text, task_digest):
                return TaskOutcome(cast("Result", record["result"]), record["output_sizes"], is_reused=True)
            self.progress.delete_files([record_name])  # It must not outlive the files that `write` replaces.
        result = write(files := TaskFiles())
        if files.output_sizes:
            record = {
                "task_digest": task_digest,
                "input_paths": files.inputs.list_paths(),
                "input_digest": files.inputs.compute_digest(),
                "output_sizes": files.output_sizes,
                "result": result,
            }
            self.progress.write_file(record_name, json.dumps(record).encode())
        return TaskOutcome(result, files.output_sizes, is_reused=False)

    def _parse_valid_record(self, text: bytes, task_digest: str) -> _Record | None:
        try:
            record: _Record = json.loads(text)
        except ValueError:  # A power failure can truncate it.
            return None
        is_valid = (
            record["task_digest"] == task_digest
            and record["input_digest"] == InputFiles(record["input_paths"]).compute_digest()
            and all(self.data.get_size(name) == size for name, size in record["output_sizes"].items())
        )
        return record if is_valid else None


def compute_digest(value: object) -> str:
    """Return a hash of `value`, which must be JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
