"""The tracker on made-up fixes."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.locating import ground_filter, height_filter, link_geometry, track_rows
from cirloc_central.locating.track_rows import ROWS, TrackRows
from cirloc_central.locating.tracking import Tracker
from cirloc_shared import link_error
from cirloc_shared.columns import Tracks
from tests.made_up_fixes import MANIFEST, fixes_from, range_errors, roaming


def noisy(truth, sigma_m=0.3, links=True):
    return fixes_from(truth, range_errors(truth, sigma_m), sigma_m, links)


def error_m(found, truth):
    return np.hypot(*(found.position - truth)[:, :2].T)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(
    ("rate_hz", "tags", "speed", "most"),
    [(10, 30, 1.2, 0.95), (350, 12, 1.2, 0.9), (10, 200, 0, 0.9), (0.1, 200, 1.2, 1.02)],
    ids=["walking", "fast blinks", "parked", "slow blinks"],
)
def test_tracks_beat_single_bursts_and_their_radius_holds(rate_hz, tags, speed, most, links):
    tag, time_s, truth = roaming(tags, rate_hz, 40_000, speed)
    fixes = noisy(truth, links=links)
    tracks = Tracker(MANIFEST)(tag, time_s, fixes)
    error = error_m(tracks, truth)
    assert error.mean() < most * error_m(fixes, truth).mean()
    assert 0.92 < (error < tracks.radius_m).mean() < 0.99
    assert (error > 3 * tracks.radius_m).mean() < 0.001


def test_each_tag_gets_its_own_velocity():
    time_s, index = 1.8e9 + np.arange(3000) / 200, np.arange(3000) % 10
    velocity = np.stack([index / 5 - 1, 1 - index / 10, 0 * index], axis=1)
    truth = (20, 10, 1.3) + velocity * (time_s - time_s[0])[:, None]
    tracks = Tracker(MANIFEST)(np.uint32(index * 400_000_000), time_s, noisy(truth, 0.05))
    assert np.abs((tracks.velocity - velocity)[1000:].reshape(-1, 10, 3).mean(axis=0)).max() < 0.15


def test_neither_the_calls_nor_other_tags_change_a_track():
    tag, time_s, truth = roaming(7, 20, 3000)
    fixes = noisy(truth)
    whole = Tracker(MANIFEST)(tag, time_s, fixes)
    cuts = np.sort(np.random.default_rng(0).integers(0, 3000, 600))
    by_tag, tracker = np.argsort(tag, kind="stable"), Tracker(MANIFEST)
    parts = [tracker(tag[rows], time_s[rows], fixes[rows]) for rows in np.split(by_tag, cuts)]
    for name in Tracks.names():
        assert (getattr(Tracks.concatenate(parts), name) == getattr(whole[by_tag], name)).all()


def test_outliers_are_removed_even_if_their_radius_does_not_show_them():
    tag, time_s, truth = roaming(5, 10, 5000)
    fixes = noisy(truth, 0.1)
    fixes.position[103::37, 0] += 5
    tracks = Tracker(MANIFEST)(tag, time_s, fixes)
    assert error_m(tracks, truth).max() < 0.5


@pytest.mark.parametrize(("rate_hz", "bursts"), [(0.1, 1), (10, 3), (350, 70)])
@pytest.mark.parametrize("jump_m", [2, 20])
def test_a_track_soon_follows_a_real_jump(rate_hz, bursts, jump_m):
    truth = np.repeat([[10.0, 10, 1.3], [10 + jump_m, 10, 1.3]], 200, axis=0)
    tracks = Tracker(MANIFEST)(
        np.zeros(400, np.uint32), np.arange(400) / rate_hz, noisy(truth, 0.1)
    )
    assert error_m(tracks, truth)[199 + bursts :].max() < 0.3


@pytest.mark.parametrize("gap_s", [100, -100])
def test_a_track_starts_afresh_after_a_long_silence_or_a_step_of_the_clock(gap_s):
    tag, time_s, truth = roaming(1, 10, 100)
    fixes = noisy(truth)
    tracks = Tracker(MANIFEST)(tag, time_s + gap_s * (np.arange(100) >= 50), fixes)
    as_the_fix = (tracks.position == fixes.position)[:, :2].all(axis=1)
    assert np.flatnonzero(as_the_fix).tolist() == [0, 50]
    assert (tracks.radius_m == fixes.radius_m)[as_the_fix].all()


@pytest.mark.parametrize("height_m", [0.2, 1.3, 4.5])
def test_a_track_finds_a_height_that_the_heads_prior_hides(height_m):
    tag, time_s, truth = roaming(6, 10, 6000)
    truth[:, 2] = height_m
    fixes = noisy(truth)
    tracks = Tracker(MANIFEST)(tag, time_s, fixes)
    single, tracked = (np.abs(f.position - truth)[3000:, 2].mean() for f in (fixes, tracks))
    assert tracked < min(0.3, single)


@pytest.mark.parametrize("links", [True, False])
def test_a_track_follows_a_fork_up_and_down(links):
    tag, time_s, truth = roaming(1, 10, 1200, speed=0.3)
    truth[:, 2] = np.interp(time_s, (0, 40, 50, 80, 90), (0.5, 0.5, 4.5, 4.5, 0.5))
    tracks = Tracker(MANIFEST)(tag, time_s, noisy(truth, 0.05, links))
    assert np.abs(tracks.position - truth)[:, 2].mean() < 0.3
    assert tracks.velocity[460:500, 2].mean() > 0.2 > -0.2 > tracks.velocity[860:900, 2].mean()


def test_a_known_height_is_kept_and_others_stay_between_floor_and_ceiling():
    tag, time_s, truth = roaming(3, 10, 900)
    truth[:, 2] = np.array([-2, -2, 12])[tag - 1]
    fixes = noisy(truth, 0.05)
    fixes.z_radius_m[tag == 1] = 0
    tracks = Tracker(MANIFEST)(tag, time_s, fixes)
    assert (tracks.position == fixes.position)[tag == 1, 2].all()
    assert not tracks.velocity[tag == 1, 2].any()
    assert set(tracks.position[tag == 2, 2]) == {0}
    assert set(tracks.position[tag == 3, 2]) == {9}


def test_a_surveyed_height_counts_even_below_the_assumed_floor():
    tag, time_s, truth = roaming(1, 10, 100)
    truth[:, 2] = -2
    tracker = Tracker(replace(MANIFEST, area=((0, 0, -3), (40, 30, -1))))
    tracks = tracker(tag, time_s, noisy(truth, 0.02, links=False))
    assert np.abs(tracks.position[:, 2] + 2).max() < 0.3


@pytest.mark.parametrize("seed", range(3))
def test_wild_fixes_give_finite_tracks_and_are_soon_forgotten(seed):
    random = np.random.default_rng(seed)
    tag, _, truth = roaming(4, 10, 20_000)
    fixes, wild = noisy(truth), slice(18_000)
    gap_s = np.full(20_000, 0.025)
    gap_s[wild] = random.choice([0, 1e-9, 0.003, 0.1, 10, -0.5], 18_000)
    fixes.position[wild] += random.choice([0, 1, 1e5], (18_000, 1)) * random.normal(
        size=(18_000, 3)
    )
    fixes.radius_m[wild] = random.choice([0, 1e-6, 0.3, 1e9, np.inf, np.nan], 18_000)
    fixes.links.weight[wild] *= random.choice([0, 0, 0, 0, 1, 1e6], (18_000, 12))
    fixes.links.residual_m[fixes.links.weight == 0] = np.nan
    tracks = Tracker(MANIFEST)(tag, gap_s.cumsum(), fixes)
    for name in Tracks.names():
        assert np.isfinite(getattr(tracks, name)).all()
    assert np.abs(tracks.position - truth)[-1000:].mean(axis=0).max() < 0.5


def test_the_links_geometry_is_that_of_least_squares():
    links = noisy(roaming(50, 1, 50)[2]).links
    links.weight[:] *= np.random.default_rng(0).uniform(0.1, 3, (50, 12)) * (np.arange(12) % 5 > 0)
    rows = np.dstack([links.slope[..., :2], np.ones((50, 12))])  # x, y and the common offset
    weighted = rows.transpose(0, 2, 1) * links.weight[:, None]
    covariance = np.linalg.inv(weighted @ rows)
    left = links.slope[..., 2:] - rows @ covariance @ weighted @ links.slope[..., 2:]
    level = covariance[:, (0, 0, 1), (0, 1, 1)]
    shape, z_slope = link_geometry.link_geometry(links.slope, links.weight)
    np.testing.assert_allclose(shape, level / level[:, ::2].mean(axis=1)[:, None], atol=0.001)
    np.testing.assert_allclose(z_slope, left[..., 0], atol=0.001)


def test_the_compiled_weight_of_a_link_is_the_models():
    error, early_m2, late_m2 = np.random.default_rng(0).uniform((-3, 0, 0), 3, (100, 3)).T
    found = list(map(height_filter.link_weight, error, early_m2, late_m2))
    np.testing.assert_allclose(found, link_error.weight(np, error, early_m2, late_m2))


def test_a_stream_of_passing_tags_takes_no_row_from_65536_live_ones():
    ids = np.random.default_rng(0).choice(1 << 32, 65_536 + 3 * ROWS, False).astype(np.uint32)
    live, rows = ids[:65_536], TrackRows()
    first, gap_s = rows(live, np.zeros(len(live)))
    assert sorted(first) == list(range(len(live)))
    assert np.isinf(gap_s).all()
    for second, passing in enumerate(np.split(ids[65_536:], 48), 1):
        row, gap_s = rows(passing, np.full(len(passing), second - 0.5))
        assert np.isinf(gap_s).all()
        assert row.max() < ROWS
        row, gap_s = rows(live, np.full(len(live), float(second)))
        assert (row == first).all()
        assert (gap_s == 1).all()


def test_no_burst_waits_for_the_compiler():
    tag, time_s, truth = roaming(3, 10, 60)
    fixes, tracker = noisy(truth), Tracker(MANIFEST)
    fixes.radius_m.flags.writeable = False
    tracker(tag, time_s, fixes)
    tracker(tag[::2].astype(int), time_s[::2], fixes[::2])
    loops = track_rows._look_up, link_geometry._fill, ground_filter._follow
    assert [len(loop.signatures) for loop in (*loops, height_filter._follow)] == [1] * 4


def test_loops_compile_where_no_folder_can_keep_them(tmp_path):
    code = "from cirloc_central.compiled import compiled\nprint(compiled(lambda x: x + 1)(1))"
    (script := tmp_path / "script.py").write_text(code)
    (blocked := tmp_path / "__pycache__").touch()  # not even root can make a folder there
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    done = subprocess.run([sys.executable, script], env=os.environ | folders, capture_output=True)
    assert done.stdout == b"2\n", done.stderr.decode()
