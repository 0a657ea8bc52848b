import numpy as np

from cirloc_shared import link_error
from cirloc_shared.columns import Fixes, LinkFits
from cirloc_training.links.smoothing import RADIUS_SIGMAS, on_tracks, smooth

SIGMA_M = 0.3


def fixes_at(position):
    count, angle = len(position), np.arange(6)
    slope = np.tile(np.column_stack([np.cos(angle), np.sin(angle), 0 * angle]), (count, 1, 1))
    ones, radius = np.ones((count, 6)), np.full(count, SIGMA_M * RADIUS_SIGMAS)
    links = LinkFits(ones.astype(np.int16), slope, 0 * ones, ones, ones, ones)
    return Fixes(position, radius, radius, np.zeros(count, np.uint8), links)


def test_shuffled_tags_with_outliers_are_smoothed_each_on_its_own_track():
    random = np.random.default_rng(0)
    time_s, tag = random.uniform(0, 60, 1800), random.integers(3, size=1800).astype(np.uint32)
    truth = np.column_stack([time_s + 50 * tag, 5 * np.sin(time_s / 4), 1 + tag / 2])
    seen = truth + random.normal(scale=SIGMA_M, size=truth.shape)
    seen[::50, 0] += 8
    error = np.linalg.norm(smooth(tag, time_s, fixes_at(seen)) - truth, axis=1)
    assert error.mean() < 0.5 * SIGMA_M
    assert error.max() < 1


def test_a_tag_that_blinks_seldom_has_no_track_and_stays_where_it_was_seen():
    time_s, tag = np.arange(20) * 10.0, np.zeros(20, np.uint32)
    seen = np.random.default_rng(0).uniform(0, 30, (20, 3))
    assert not on_tracks(tag, time_s).any()
    assert on_tracks(tag, time_s / 100)[1:-1].all()
    np.testing.assert_allclose(smooth(tag, time_s, fixes_at(seen)), seen, atol=1e-6)


def test_the_law_of_a_links_error_sums_to_one_and_its_weight_is_its_slope():
    error = np.sinh(np.linspace(-9, 9, 200_000))
    cost = link_error.negative_log(np, error, 0.04, 0.25, 0.0)
    assert abs(np.trapezoid(np.exp(-cost), error) - 1) < 1e-3
    slope, clear = np.gradient(cost, error), np.abs(error) > 0.01
    weight = link_error.weight(np, error, 0.04, 0.25)
    np.testing.assert_allclose((weight * error)[clear], slope[clear], rtol=1e-3)


def test_the_common_offset_is_that_of_the_few_links_that_are_on_time():
    excess = np.array([7.0, 7.05, 6.95, 9, 11, 12, 15, 20, -99])[:, None, None]
    heard = (excess > -99) * 1.0
    offset, _ = link_error.common_offset(np, excess, heard, 0.01 + 0 * heard, 0.04 + 0 * heard)
    assert abs(offset.item() - 7) < 0.05
