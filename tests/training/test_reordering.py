import tracemalloc

import numpy as np
import pytest

from cirloc_shared.columns import Records
from cirloc_training.reordering import BLOCK_ROWS, reordered


def numbered(rows, width=2):
    return Records(rows.astype(np.uint32), -rows, np.repeat(rows[:, None], width, axis=1))


@pytest.mark.parametrize("count", [1, 100, BLOCK_ROWS, 3 * BLOCK_ROWS + 7])
def test_every_row_comes_out_at_its_new_place(count, tmp_path):
    random = np.random.default_rng(count)
    new_place = random.permutation(count)
    parts = np.split(np.arange(count), np.sort(random.integers(0, count + 1, 20)))
    result = Records.concatenate(list(reordered(map(numbered, parts), new_place, tmp_path)))
    expected = numbered(np.argsort(new_place))
    for name in Records.names():
        assert np.array_equal(getattr(result, name), getattr(expected, name))


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak_bytes(blocks):
        new_place = np.random.default_rng(0).permutation(blocks * BLOCK_ROWS)
        parts = (numbered(rows, 8) for rows in np.split(np.arange(len(new_place)), 8 * blocks))
        tracemalloc.start()
        assert sum(map(len, reordered(parts, new_place, tmp_path))) == len(new_place)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(16) < 1.2 * peak_bytes(4)
