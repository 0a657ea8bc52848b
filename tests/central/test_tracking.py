"""The tracker on made-up fixes."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.locating import link_refit, track_rows, tracking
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
    [(10, 30, 1.2, 0.95), (350, 12, 1.2, 0.9), (10, 200, 0, 0.99), (0.1, 200, 1.2, 1.02)],
    ids=["walking", "fast blinks", "parked", "slow blinks"],
)
def test_tracks_beat_single_bursts_and_their_radius_holds(rate_hz, tags, speed, most, links):
    tag, time_s, truth = roaming(tags, rate_hz, 40_000, speed)
    errors = range_errors(truth, 0.3, lasting_share=0.5 if speed else 0.85)
    fixes = fixes_from(truth, errors, 0.3, links)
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
    assert np.abs((tracks.velocity - velocity)[1000:].reshape(-1, 10, 3).mean(axis=0)).max() < 0.1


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


def test_a_forgotten_track_leaves_no_trace_and_spares_the_others():
    tag, time_s, truth = roaming(2, 10, 100)
    fixes, tracker, gone = noisy(truth), Tracker(MANIFEST), tag[50:] == tag[0]
    tracker(tag[:50], time_s[:50], fixes[:50])
    tracker.forget(int(tag[0]))
    found = tracker(tag[50:], time_s[50:], fixes[50:]).position
    assert (found == Tracker(MANIFEST)(tag[50:], time_s[50:], fixes[50:]).position)[gone].all()
    assert (found == Tracker(MANIFEST)(tag, time_s, fixes).position[50:])[~gone].all()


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
    assert tracked < min(0.4, 0.7 * single)


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("speed", [0, 0.3])
def test_a_track_follows_a_fork_up_and_down(speed, links):
    tag, time_s, truth = roaming(1, 10, 1200, speed)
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


def test_a_refit_is_least_squares_with_the_weights_at_the_track(monkeypatch):
    for name in ("HEAD_SHARE", "LEAST_INFORMATION"):
        monkeypatch.setattr(link_refit, name, 0)
    random, fits = np.random.default_rng(0), noisy(roaming(20, 1, 20)[2]).links
    fits.weight[:] *= random.uniform(0.1, 3, (20, 12)) * (np.arange(12) % 5 > 0)
    fits.residual_m[:] = random.normal(0, 0.3, (20, 12))
    links = link_refit.Links(fits.slope, fits.residual_m, fits.early_m, fits.late_m, fits.weight)
    for burst, move in enumerate(random.normal(0, 0.3, (20, 3))):
        slope, residual, early, late, weight = (np.float64(column[burst]) for column in links)
        moved = residual - (slope - np.average(slope, 0, weight)) @ move
        at_track, at_fix = (link_error.weight(np, e, early**2, late**2) for e in (moved, residual))
        rows = np.column_stack([np.ones(12), slope])  # the common offset, x, y and z
        weighted = rows.T * weight * at_track / at_fix
        level, whole = (np.linalg.inv(weighted[:n] @ rows[:, :n]) for n in (3, 4))
        at_height = level @ weighted[:3] @ (residual - slope[:, 2] * move[2])
        shift = *at_height[1:], (whole @ weighted @ residual)[3]
        shape = level[(1, 1, 2), (1, 2, 2)] / level.diagonal()[1:].mean()

        found = link_refit.refit(links, burst, tuple(move), 0.0, np.empty((1, 12)))
        np.testing.assert_allclose([*found.shift_m, *found.shape], [*shift, *shape], atol=0.001)
        assert found.z_variance_m2 == pytest.approx(whole[3, 3], rel=0.001)


def test_links_take_out_a_blocked_path_that_the_head_trusted():
    tag, time_s, truth = roaming(12, 10, 12_000)
    errors = range_errors(truth, 0.1)
    errors[(time_s + tag) % 5 < 1, 3] += 1.5
    with_links, without = (
        error_m(Tracker(MANIFEST)(tag, time_s, fixes_from(truth, errors, 0.1, links)), truth)
        for links in (True, False)
    )
    assert with_links.mean() < 0.9 * without.mean()


def test_three_links_give_a_track_at_the_usual_height():
    tag, time_s, truth = roaming(6, 10, 3000)
    fixes = noisy(truth)
    fixes.links.weight[:, np.arange(12) % 4 > 0] = fixes.links.residual_m[:] = 0
    tracks = Tracker(MANIFEST)(tag, time_s, fixes)
    assert error_m(tracks, truth).mean() < error_m(fixes, truth).mean()
    assert np.abs(tracks.position - truth)[:, 2].max() < 0.3


def test_the_compiled_weight_of_a_link_is_the_models():
    error, early_m2, late_m2 = np.random.default_rng(0).uniform((-3, 0, 0), 3, (100, 3)).T
    found = list(map(link_refit.link_weight, error, early_m2, late_m2))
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
    assert len(track_rows._look_up.signatures) == len(tracking._follow.signatures) == 1


def test_loops_compile_where_no_folder_can_keep_them(tmp_path):
    code = "from cirloc_central.compiled import compiled\nprint(compiled(lambda x: x + 1)(1))"
    (script := tmp_path / "script.py").write_text(code)
    (blocked := tmp_path / "__pycache__").touch()  # not even root can make a folder there
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    done = subprocess.run([sys.executable, script], env=os.environ | folders, capture_output=True)
    assert done.stdout == b"2\n", done.stderr.decode()


def test_a_kept_loop_is_renewed_when_a_function_in_another_file_changes(tmp_path):
    header = "from cirloc_central.compiled import compilable, compiled\n"
    (script := tmp_path / "script.py").write_text(
        f"{header}from part import part\nprint(compiled(lambda: part())())"
    )
    for result in ("1", "22"):
        (tmp_path / "part.py").write_text(f"{header}part = compilable(lambda: {result})")
        assert subprocess.check_output([sys.executable, script], text=True).strip() == result
