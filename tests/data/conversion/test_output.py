"""`convert` deletes only what it wrote, and keeps finished shards until they are published."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from energon_mm.core.errors import ConfigError
from energon_mm.data.conversion.convert import convert_records
from tests.support.builders import make_chat
from tests.support.conversion import read_files, write_records

USER_FILES = ("train-000000-of-000128.tar", "train-202401-backup.tar.gz")

# The Multi-Storage Client reads its profiles once in each process.
REMOTE_PROGRAM = """
import pathlib, pytest
from energon_mm.core.errors import ConfigError
from energon_mm.data.conversion.output import open_output

with pytest.raises(KeyboardInterrupt), open_output("msc://store/interrupted", overwrite=False):
    raise KeyboardInterrupt
pathlib.Path("store/interrupted/notes.txt").write_text("user")
with pytest.raises(ConfigError, match="not empty"), open_output("msc://store/interrupted", overwrite=False):
    pass

with pytest.raises(ConfigError, match="another command"), open_output("msc://store/contended", False) as earlier:
    with open_output("msc://store/contended", overwrite=False) as later:
        later.data.write_file("train-000000-000.tar", b"later")
        later.data_sizes["train-000000-000.tar"] = 5
    earlier.data.write_file("train-000000-000.tar", b"earlier")
assert pathlib.Path("store/contended/train-000000-000.tar").read_bytes() == b"later"
"""


@pytest.fixture
def source(tmp_path):
    return write_records(tmp_path, [make_chat("Q", index) for index in range(5)])


def test_overwrite_keeps_files_whose_names_only_resemble_shards(source, tmp_path):
    (output_directory := tmp_path / "out").mkdir()
    for name in USER_FILES:
        (output_directory / name).write_text("user")
    convert_records([source], output_directory, overwrite=True, workers=1)
    assert all((output_directory / name).read_text() == "user" for name in USER_FILES)


def test_a_staging_directory_that_is_a_link_is_refused(source, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.partial").symlink_to(tmp_path)
    with pytest.raises(ConfigError, match="symbolic link"):
        convert_records([source], tmp_path / "out", workers=1)
    assert source.exists()


def test_an_interrupt_while_the_old_dataset_is_deleted_keeps_the_new_shards(source, tmp_path):
    output_directory, unlink = tmp_path / "out", Path.unlink
    convert_records([source], output_directory, workers=1)
    expected = read_files(output_directory)

    def unlink_and_interrupt(path, **options):
        unlink(path, **options)
        if path.parent == output_directory and path.suffix == ".tar":
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", unlink_and_interrupt)
        convert_records([source], output_directory, overwrite=True, workers=1)
    assert len(list(output_directory.glob(".partial/*.tar"))) == 3
    convert_records([source], output_directory, overwrite=True, workers=1)
    assert read_files(output_directory) == expected


@pytest.mark.slow
def test_a_remote_output_is_not_taken_from_the_user_or_from_a_later_command(tmp_path, monkeypatch):
    (tmp_path / "store").mkdir()
    provider = {"type": "file", "options": {"base_path": str(tmp_path / "store")}}
    (tmp_path / "msc.json").write_text(json.dumps({"profiles": {"store": {"storage_provider": provider}}}))
    monkeypatch.setenv("MSC_CONFIG", str(tmp_path / "msc.json"))
    result = subprocess.run([sys.executable, "-c", REMOTE_PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
