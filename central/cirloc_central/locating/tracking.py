"""A constant-velocity Kalman filter for each tag, vectorized over the tags."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Fixes, Tracks
from cirloc_shared.tag_table import MAX_TAGS, TagTable

ACCELERATION_M2_PER_S3 = 1.0  # the density of the white noise that drives the velocity
START_SPEED_M_PER_S = 3.0
STALE_S = 2.0
JUMP_SIGMAS = 6.0
RADIUS_SIGMAS = 2.448  # the circle that holds 95% of a round Gaussian
SLOT_S = 0.025
"""A tag's bursts within one slot and one call make one update, so that fast tags cost no more."""


class Tracker:
    """The axes share one covariance, since a fix has one radius.

    A track starts afresh from a fix that contradicts it, so it is never far from the raw fixes.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._tags = TagTable()
        # A tag's row: time, position [3], velocity [3], and the covariance's pp, pv and vv.
        self._state = np.zeros((MAX_TAGS, 10))

    def __call__(
        self, tag: NDArray[np.uint32], time_s: NDArray[np.float64], fixes: Fixes
    ) -> Tracks:
        """The track at each of these located bursts, which come in the order of time."""
        position, radius_m = fixes.position, fixes.radius_m
        tracks = Tracks(np.empty_like(position), np.empty_like(position), np.empty_like(radius_m))
        start = 0
        while start < len(tag):
            end = min(int(time_s.searchsorted(time_s[start] + SLOT_S)), start + MAX_TAGS)
            rows = slice(start, end)
            tracks.position[rows], tracks.velocity[rows], tracks.radius_m[rows] = self._update(
                tag[rows], time_s[rows], position[rows], radius_m[rows]
            )
            start = end
        return tracks

    def _update(
        self,
        tag: NDArray[np.uint32],
        time_s: NDArray[np.float64],
        position: NDArray[np.float32],
        radius_m: NDArray[np.float32],
    ) -> tuple[NDArray[np.float64], ...]:
        index, _, emptied = self._tags.look_up(tag)
        if emptied:
            self._state[:] = 0
        rows, group = np.unique(index, return_inverse=True)
        weight = (RADIUS_SIGMAS / np.maximum(radius_m, 1e-3, dtype=np.float64)) ** 2
        noise = 1 / np.bincount(group, weight)
        columns = (time_s - time_s[0], *position.T)
        mean = np.array([np.bincount(group, weight * column) for column in columns]) * noise
        now, seen = mean[0] + time_s[0], mean[1:]

        state = self._state[rows].T
        then, place, speed, (pp, pv, vv) = state[0], state[1:4], state[4:7], state[7:]
        dt = now - then
        step = np.maximum(dt, 0)
        noise_vv = ACCELERATION_M2_PER_S3 * step
        pp = pp + step * (2 * pv + step * (vv + noise_vv / 3))
        pv = pv + step * (vv + noise_vv / 2)
        place = place + speed * dt
        miss, spread = seen - place, pp + noise
        fresh = (vv == 0) | (abs(dt) > STALE_S)
        fresh |= miss[0] ** 2 + miss[1] ** 2 > JUMP_SIGMAS**2 * spread
        gain_p, gain_v = np.where(fresh, 1, pp / spread), np.where(fresh, 0, pv / spread)
        state[0] = now
        state[1:4] = place + gain_p * miss
        state[4:7] = np.where(fresh, 0, speed + gain_v * miss)
        state[9] = np.where(fresh, START_SPEED_M_PER_S**2, vv + noise_vv - gain_v * pv)
        state[7], state[8] = gain_p * noise, gain_v * noise
        self._state[rows] = state.T

        each = state.T[group]
        place = each[:, 1:4] + each[:, 4:7] * (time_s - each[:, 0])[:, None]
        return place, each[:, 4:7], RADIUS_SIGMAS * np.sqrt(each[:, 7])
