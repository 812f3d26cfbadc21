"""Fixtures of the tests of saved state."""

import gc

import pytest

from energon_mm.data.conversion import convert as converter
from tests.support.builders import write_dataset
from tests.support.loaders import make_text_records


@pytest.fixture(scope="package", autouse=True)
def freeze_objects():
    """Each worker starts with two scans of all objects that are not frozen, which takes longer than these tests."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def sharded_path(tmp_path, monkeypatch):
    """A training split of records 0 to 119, in three shards."""
    monkeypatch.setattr(converter, "_MAX_CHUNK_ROWS", 40)
    return write_dataset(tmp_path / "dataset", make_text_records(120))
