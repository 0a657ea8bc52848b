import numpy as np
import pytest

from cirloc_training.importers.frame_matching import Run, common_times


def runs(seed, spans_s, tags=4, ppm=15):
    """Tags at one nominal rate, heard by a board in each span: its runs, and their true times."""
    rng, count = np.random.default_rng(seed), np.arange(6000)[:, None]
    true_s = ((count + rng.random(tags)) / 10 * (1 + 1e-6 * rng.uniform(-ppm, ppm, tags))).ravel()
    tag = np.tile(np.arange(tags, dtype=np.uint32), len(count))
    content = (count % 256 * tags + np.arange(tags)).ravel()
    found = []
    for start_s, end_s in spans_s:
        heard = (start_s < true_s) & (true_s < end_s) & (rng.random(len(tag)) < 0.8)
        rows = np.flatnonzero(heard)[np.argsort(true_s[heard])]
        own_s = true_s[rows] * (1 + rng.uniform(-20e-6, 20e-6)) + rng.uniform(0, 1000)
        own_s += rng.uniform(0, 3e-7, tags)[tag[rows]] + 2e-5 * np.sin(true_s[rows] / 40)
        found.append((Run(own_s, content[rows], tag[rows]), true_s[rows]))
    return zip(*found, strict=True)


@pytest.mark.parametrize("seed", range(8))
def test_runs_are_tied_at_the_true_round_of_the_sequence_numbers(seed):
    # One lies within another, one overlaps by less than a round, and one only through that.
    boards, true_s = runs(seed, [(0, 300), (100, 105), (290, 400), (380, 450), (500, 600)])
    common_s = common_times(list(boards))
    assert set(common_s) == {0, 1, 2, 3}
    assert np.ptp(np.concatenate([common_s[i] - true_s[i] for i in common_s])) < 0.02


@pytest.mark.parametrize("options", [{"tags": 1}, {"ppm": 0}])
def test_a_run_that_fits_several_rounds_is_not_guessed_at(options):
    boards, _ = runs(0, [(0, 300), (100, 160)], **options)
    assert set(common_times(list(boards))) == {0}
