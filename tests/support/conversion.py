"""Running `convert`, and reading what it writes."""

import json
import subprocess
import sys
import tarfile
import time

from energon_mm.cli import main


def write_records(directory, records, name="rows.jsonl"):
    """Write JSON Lines and return the path. A record that is a string is written verbatim."""
    path = directory / name
    path.write_text("\n".join(record if isinstance(record, str) else json.dumps(record) for record in records))
    return path


def run_convert(*arguments):
    return main(["convert", *map(str, arguments), "--workers", "1"])


def build_convert_command(*arguments, chunk_rows):
    """Return the command line of a `convert` whose chunks have `chunk_rows` rows."""
    program = (
        "import sys; from energon_mm.cli import main; from energon_mm.data.conversion import convert; "
        f"convert._MAX_CHUNK_ROWS = {chunk_rows}; sys.exit(main(['convert', *sys.argv[1:]]))"
    )
    return [sys.executable, "-c", program, *map(str, arguments)]


def kill_when(command, condition, **options):
    """Start `command`, and send it SIGKILL once `condition()` is true."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
        while not condition():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.kill()
        process.stderr.read()  # The pipe closes when the workers have exited too.


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_shard_members(dataset_directory, split):
    """Return the content of each tar member of `split`, by name."""
    members = {}
    for shard in dataset_directory.glob(f"{split}-*.tar"):
        with tarfile.open(shard) as tar:
            members |= {member.name: tar.extractfile(member).read() for member in tar}
    return members
