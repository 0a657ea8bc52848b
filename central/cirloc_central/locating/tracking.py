"""Follows each tag from burst to burst.

1. `ground_filter` foresees the tag's x and y.
2. `link_refit` solves the burst's links again, with weights that suit the track.
3. The new fix corrects x and y, and in `height_filter` z.

The constants of all three were fitted together, as docs/tracking.md describes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import Record, compilable, compiled
from cirloc_central.locating import ground_filter, height_filter
from cirloc_central.locating.ground_filter import RADIUS_SIGMAS, VX, VY, Modes, X, Y, mean
from cirloc_central.locating.height_filter import Heights
from cirloc_central.locating.link_refit import Floats, Links, Triple, refit
from cirloc_central.locating.track_rows import ROWS, TrackRows
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Fixes, Tracks

STALE_S = 60.0
"""After a longer silence, or such a step back of the clock, a track starts afresh."""
LEAST_GAP_S = 0.002
LEAST_RADIUS_M, LARGEST_RADIUS_M = 1e-3, 1e4
BLUR_FACTOR = 16.0
"""The links' laws are widened by this many times the variance of the place they are weighed at."""


class Tracker:
    """A track depends only on its tag's bursts so far, however they were cut into calls."""

    def __init__(self, manifest: Manifest) -> None:
        floor_m, ceiling_m = manifest.site.z_range_m
        if manifest.area:  # a survey shows where tags can be, whatever the site file assumes
            low, high = manifest.area
            floor_m, ceiling_m = min(floor_m, low[2]), max(ceiling_m, high[2])
        self._site = float(manifest.usual_height_m), float(floor_m), float(ceiling_m)
        self._rows = TrackRows()
        self._state = (
            np.zeros(ROWS, ground_filter.GROUND),
            np.zeros((ROWS + 1, ground_filter.MODES), ground_filter.MODE),  # one to work in
            np.zeros(ROWS, height_filter.HEIGHT),
        )
        # Load the compiled loops now, so that the first burst does not wait for them.
        none = np.empty(0, np.float32)
        fixes = Fixes.without_links(none.reshape(0, 3), none, none, np.empty(0, np.uint8))
        self(np.empty(0, np.uint32), np.empty(0), fixes)

    def __call__(
        self, tag: NDArray[np.uint32], time_s: NDArray[np.float64], fixes: Fixes
    ) -> Tracks:
        """The track at each of these located bursts. Each tag's come in the order of time."""
        row, gap_s = self._rows(np.array(tag, np.uint32), np.array(time_s, np.float64))
        position, radius_m = _plain(fixes.position), _plain(fixes.radius_m)
        fits = fixes.links
        links = tuple(
            map(_plain, (fits.slope, fits.residual_m, fits.early_m, fits.late_m, fits.weight))
        )
        out = np.empty_like(position), np.empty_like(position), np.empty_like(radius_m)
        bursts = row, gap_s, position, radius_m, fixes.z_radius_m == 0
        room = np.empty((1, fits.weight.shape[1]), np.float32)
        _follow(self._state, self._site, bursts, links, room, out)
        return Tracks(*out)

    def forget(self, tag: int) -> None:
        row = self._rows.forget(tag)
        for part in self._state:
            part[row] = 0


def _plain(column: NDArray[np.floating]) -> Floats:
    """Any other type or layout, or a read-only array, would have the loop compiled again."""
    plain = column.flags.carray and column.dtype == np.float32
    return np.asarray(column) if plain else np.array(column, np.float32, order="C")


@compiled
def _follow(
    state: tuple[NDArray[Any], NDArray[Any], NDArray[Any]],
    site_m: Triple,
    bursts: tuple[NDArray[np.int32], NDArray[np.float64], Floats, Floats, NDArray[np.bool_]],
    link_columns: tuple[Floats, ...],
    room: Floats,
    out: tuple[Floats, Floats, Floats],
) -> None:
    """The tuples are plain, since Numba is slow to recognize named ones at each call."""
    (grounds, all_modes, heights), site, links = state, Heights(*site_m), Links(*link_columns)
    rows, gap_s, position, radius_m, z_is_known = bursts
    tracked, velocity, tracked_radius_m = out
    foreseen = all_modes[-1, 0], all_modes[-1, 1], all_modes[-1, 2]
    for burst, row in enumerate(rows):
        ground, height = grounds[row], heights[row]
        modes = all_modes[row, 0], all_modes[row, 1], all_modes[row, 2]
        x, y, z = position[burst, 0], position[burst, 1], position[burst, 2]
        fix = np.float64(x), np.float64(y), np.float64(z)
        radius = max(min(LARGEST_RADIUS_M, radius_m[burst]), LEAST_RADIUS_M)
        dt = max(gap_s[burst], LEAST_GAP_S)

        goes_on = abs(gap_s[burst]) <= STALE_S
        move, blur_m2 = (0.0, 0.0, 0.0), 0.0
        if goes_on:
            ground_filter.foresee(modes, dt, foreseen)
            move, blur_m2 = _towards_track(foreseen, height, fix, radius)
        found = refit(links, burst, move, blur_m2, room)
        if goes_on:
            goes_on = ground_filter.correct(ground, foreseen, modes, dt, fix[:2], radius, found)
        if not goes_on:
            ground_filter.start(ground, modes, fix[:2], radius)
            dt = math.inf

        vx, vy = mean(modes, VX), mean(modes, VY)
        if z_is_known[burst]:
            height_filter.hold(height, fix[2])
        else:
            height_filter.follow(height, site, dt, math.sqrt(vx**2 + vy**2), fix[2], radius, found)

        tracked[burst, 0], tracked[burst, 1] = mean(modes, X), mean(modes, Y)
        velocity[burst, 0], velocity[burst, 1] = vx, vy
        tracked[burst, 2], velocity[burst, 2] = height.z_m, height.speed_m_per_s
        tracked_radius_m[burst] = ground.radius_m


@compilable
def _towards_track(
    foreseen: Modes, height: Record, fix: Triple, radius_m: float
) -> tuple[Triple, float]:
    """The move from the fix to where fix and track together put the tag, and the links' blur."""
    fix_m2, track_m2 = (radius_m / RADIUS_SIGMAS) ** 2, ground_filter.variance_m2(foreseen)
    share = fix_m2 / (fix_m2 + track_m2)
    x, y = mean(foreseen, X) - fix[0], mean(foreseen, Y) - fix[1]
    return (share * x, share * y, height.z_m - fix[2]), BLUR_FACTOR * share * track_m2
