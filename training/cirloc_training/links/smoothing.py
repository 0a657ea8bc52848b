"""Labels for ordinary traffic: each tag's whole track, smoothed forwards and backwards.

The track minimizes

    sum (p - fix)' H (p - fix) + integral |acceleration|^2 / q + integral (dz/dt)^2 / qz

in which H is what a burst's links say of its position. That is one banded linear system. It is
solved a few times, with the fixes that contradict the track weighted down.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solveh_banded

from cirloc_central.locating.ground_filter import RADIUS_SIGMAS
from cirloc_shared.columns import Fixes
from cirloc_training.links.fits import Floats

GAP_S = 1.5
"""A longer silence ends a track."""
LEAST_STEP_S = 0.005
ACCELERATION_M2_PER_S3 = 0.3  # q
CLIMB_M2_PER_S = 0.002  # qz
INDEPENDENT_S = 0.2
"""Fixes that are closer in time err alike, so they share the weight of one."""
FREEDOM = 4.0  # of Student's t, which the fixes follow about the track
PASSES = 4


def on_tracks(tag: NDArray[np.uint32], time_s: Floats) -> NDArray[np.bool_]:
    """[burst], true where the same tag was also heard shortly before and shortly after."""
    order = np.lexsort((time_s, tag))
    joined = _joined(tag[order], time_s[order])
    inside = np.zeros(len(tag), bool)
    inside[order[1:-1]] = joined[:-1] & joined[1:]
    return inside


def smooth(tag: NDArray[np.uint32], time_s: Floats, fixes: Fixes) -> Floats:
    """[burst, 3] positions. `fixes` come straight from a `LinkHead`, and may be in any order."""
    order = np.lexsort((time_s, tag))
    fixes, joined = fixes[order], _joined(tag[order], time_s[order])
    step_s = np.maximum(np.diff(time_s[order]), LEAST_STEP_S)
    motion = _motion_bands(step_s, joined)
    information = _information(fixes)
    own = np.minimum(np.append(np.where(joined, step_s, np.inf), np.inf) / INDEPENDENT_S, 1)

    fix = position = fixes.position.astype(np.float64)
    for _ in range(PASSES):
        miss = (position - fix)[:, :2]
        surprise = np.einsum("bi,bij,bj->b", miss, information[:, :2, :2], miss)
        weighted = information * (own * (FREEDOM + 2) / (FREEDOM + surprise))[:, None, None]
        bands = motion.copy()
        for row, column in zip(*np.tril_indices(3), strict=True):
            bands[row - column, :, column] += weighted[:, row, column]
        right = (weighted @ fix[..., None]).ravel()
        position = solveh_banded(bands.reshape(len(bands), -1), right, lower=True).reshape(-1, 3)
    smoothed: Floats = position[np.argsort(order)]
    return smoothed


def _joined(tag: NDArray[np.uint32], time_s: Floats) -> NDArray[np.bool_]:
    """Whether each of these sorted bursts is on one track with the next."""
    joined: NDArray[np.bool_] = (tag[1:] == tag[:-1]) & (np.diff(time_s) < GAP_S)
    return joined


def _information(fixes: Fixes) -> Floats:
    """[burst, 3, 3]: the shape that the links give x and y, at the size that the radii give."""
    weight, slope = fixes.links.weight[..., None].astype(np.float64), fixes.links.slope[..., :2]
    slope = slope - (weight * slope).sum(axis=1, keepdims=True) / weight.sum(axis=1, keepdims=True)
    shape = (weight * slope).swapaxes(1, 2) @ slope
    shape += (1e-3 * np.trace(shape, axis1=1, axis2=2)[:, None, None] + 1e-9) * np.eye(2)
    variance = np.trace(np.linalg.inv(shape), axis1=1, axis2=2) / 2
    information = np.zeros((len(fixes), 3, 3))
    information[:, :2, :2] = (
        shape * (variance * (RADIUS_SIGMAS / fixes.radius_m) ** 2)[:, None, None]
    )
    information[:, 2, 2] = (2 / np.maximum(fixes.z_radius_m, 0.01)) ** 2
    return information


def _motion_bands(step_s: Floats, joined: NDArray[np.bool_]) -> Floats:
    """The motion's part of the system, as [diagonal, burst, axis] in LAPACK's lower form."""
    count = len(step_s) + 1
    bands = np.zeros((7, count, 3))
    # The change of velocity over three bursts in a row is a sum of their positions, times these.
    before, after = 1 / step_s[:-1], 1 / step_s[1:]
    terms = (before, -before - after, after)
    stiffness = joined[:-1] * joined[1:] * 2 / (ACCELERATION_M2_PER_S3 * (step_s[:-1] + step_s[1:]))
    for row, column in zip(*np.tril_indices(3), strict=True):
        part = stiffness * terms[row] * terms[column]
        bands[3 * (row - column), column : column + len(part), :2] += part[:, None]
    climb = joined / (CLIMB_M2_PER_S * step_s)
    bands[0, :-1, 2] += climb
    bands[0, 1:, 2] += climb
    bands[3, :-1, 2] -= climb
    return bands
