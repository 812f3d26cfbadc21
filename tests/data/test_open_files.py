"""The files that a loader keeps open."""

from itertools import islice

import psutil
import pytest

from energon_mm.data import open_files
from tests.support.builders import write_dataset
from tests.support.energon import prepare_jsonl_dataset
from tests.support.loaders import build_test_loader, get_record_numbers, make_text_records, write_blend


@pytest.mark.slow
def test_open_files_are_bounded_and_the_batches_stay_the_same(tmp_path, monkeypatch):
    paths = [write_dataset(tmp_path / str(index), make_text_records(9, 100 * index)) for index in range(4)]
    paths += [prepare_jsonl_dataset(tmp_path / f"{index}.jsonl", make_text_records(9, 100 * index)) for index in (4, 5)]
    blend_path = write_blend(tmp_path, *((path, 1) for path in paths))

    def read_batches():
        numbers, file_counts = [], []
        with build_test_loader(blend_path, shuffle_buffer=0) as loader:
            for batch in islice(loader, 20):
                numbers += get_record_numbers([batch])
                file_counts.append(sum(str(tmp_path) in file.path for file in psutil.Process().open_files()))
        return numbers, max(file_counts)

    expected, unbounded_count = read_batches()
    monkeypatch.setattr(open_files, "_MAX_OPEN_FILES", 6)
    numbers, file_count = read_batches()
    assert numbers == expected and file_count <= 6 < unbounded_count
