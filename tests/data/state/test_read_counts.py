"""The arithmetic on index ranges, against counts of single samples."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from energon_mm.data.state.read_counts import compute_deficits, divide_deficits, find_count_range, sum_counts

INDICES = st.integers(0, 30)
ROWS = st.lists(st.tuples(INDICES, INDICES, st.integers(-3, 3)).map(lambda row: (*sorted(row[:2]), row[2])))


@given(ROWS, st.integers(1, 7), st.integers(0, 9))
def test_workers_share_each_pass_evenly_and_bring_all_samples_to_one_count(rows, worker_count, first_worker):
    expected = Counter(
        {index: sum(count for start, stop, count in rows if start <= index < stop) for index in range(30)}
    )
    counts = sum_counts([np.array(rows, np.int64).reshape(-1, 3)])
    target_count = max(expected.values())
    assert find_count_range(counts, (0, 30)) == (min(expected.values()), target_count)
    totals = np.zeros(worker_count)
    deficits = compute_deficits(counts, (0, 30), target_count)
    for parts in divide_deficits(deficits, range(worker_count), worker_count, first_worker):
        indices = [[index for run in runs for index in range(*run)] for runs in parts]
        least_read = [index for index, count in expected.items() if count == min(expected.values())]
        assert sorted(index for part in indices for index in part) == least_read
        expected.update(least_read)
        totals += (sizes := [len(part) for part in indices])
        assert np.ptp(sizes) <= 1 and np.ptp(totals) <= 1
    assert set(expected.values()) == {target_count}
