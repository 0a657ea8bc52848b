import numpy as np

from cirloc_central.locating.tracking import RADIUS_SIGMAS, Tracker
from cirloc_shared.columns import Fixes, Tracks
from tests.outputs import MANIFEST

SIGMA_M = 0.1


def follow(tag, time_s, truth, call_size):
    seen = (truth + np.random.default_rng(0).normal(0, SIGMA_M, truth.shape)).astype(np.float32)
    radius, zeros = np.full(len(tag), SIGMA_M * RADIUS_SIGMAS, np.float32), np.zeros(len(tag))
    fixes, tracker = Fixes.without_links(seen, radius, zeros, zeros), Tracker(MANIFEST)
    calls = [slice(start, start + call_size) for start in range(0, len(tag), call_size)]
    tracks = Tracks.concatenate(
        [tracker(tag[s].astype(np.uint32), time_s[s], fixes[s]) for s in calls]
    )
    return tracks.position, tracks.velocity


def test_each_tag_gets_its_own_velocity_and_a_smaller_error():
    time_s, tag = 1e6 + np.arange(6000) / 1000, np.arange(6000) % 10
    velocity = np.stack([tag / 5 - 1, 1 - tag / 10, 0 * tag], axis=1)
    truth = tag[:, None] + velocity * (time_s - 1e6)[:, None]
    for call_size in (3, 250):
        tracked, speed = follow(tag * 400_000_000, time_s, truth, call_size)
        assert np.std((tracked - truth)[2000:]) < SIGMA_M / 2
        for each in range(10):
            assert np.abs((speed - velocity)[2000 + each :: 10].mean(axis=0)).max() < 0.05


def test_a_track_follows_a_jump_at_once():
    truth = np.repeat([[0.0, 0, 1], [9, 0, 1]], 50, axis=0)
    tracked, _ = follow(np.zeros(100), np.arange(100) / 20, truth, 1)
    assert np.abs(tracked - truth).max() < 5 * SIGMA_M
