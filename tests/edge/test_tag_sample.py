import numpy as np
import pytest

from cirloc_edge.tag_sample import TagSample
from cirloc_shared.columns import Windows

WINDOW_BYTES, BYTES_PER_S = 252, 100_000


@pytest.mark.parametrize("tags", [10, 300, 20_000])
def test_whole_tags_are_kept_up_to_the_rate(tags):
    random, sample, kept = np.random.default_rng(tags), TagSample(BYTES_PER_S, [7]), []
    for block in range(200):  # ten seconds, of tags that send twice a second
        tag = random.integers(1, tags + 1, tags // 10, np.uint32)
        windows = Windows(tag, np.zeros(len(tag), np.int64), np.zeros((len(tag), 60, 2), np.int16))
        kept.append((tag, sample(windows, block * 50_000_000).tag))
    sent, kept = (np.concatenate(each[100:]) for each in zip(*kept, strict=True))
    wanted_per_s = min(BYTES_PER_S, 2 * tags * WINDOW_BYTES)
    assert 0.75 * wanted_per_s < len(kept) * WINDOW_BYTES / 5 <= wanted_per_s
    assert np.sum(kept == 7) == np.sum(sent == 7)
    assert len(kept) > 0.9 * np.isin(sent, kept).sum()


def test_one_tag_stays_however_fast_it_sends():
    tag = np.tile(np.uint32([1, 2, 3]), 1000)
    windows = Windows(tag, np.zeros(len(tag), np.int64), np.zeros((len(tag), 60, 2), np.int16))
    assert np.unique(TagSample(1000, [])(windows, 0).tag, return_counts=True)[1].tolist() == [1000]
