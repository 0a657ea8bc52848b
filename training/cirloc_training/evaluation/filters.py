"""The CIR paper's filters over a tag's bursts (section 6.6): an EKF on ToAs, and a median."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.fusion import unbounded_z
from cirloc_shared.calibration import nan_median
from cirloc_shared.columns import LOCATED, TOO_FEW, Fixes
from cirloc_shared.geometry import centred, linearize, split
from cirloc_training.evaluation.classical import levenberg_marquardt
from cirloc_training.ranges import Matrix, Ranges

GAP_S = 1.0
"""A filter starts afresh after a tag has been silent for this long."""
JERK_M2_PER_S5 = 1.0
START_SIGMAS = (5.0, 2.0, 1.0)  # of position, velocity and acceleration


@dataclass(frozen=True, slots=True)
class Runs:
    """Stretches of one tag's bursts without a gap: `order[start[i] : stop[i]]`, in time."""

    order: NDArray[np.int64]
    start: NDArray[np.int64]
    stop: NDArray[np.int64]

    @classmethod
    def of(cls, tag: NDArray[np.uint32], time_s: Matrix, usable: NDArray[np.bool_]) -> "Runs":
        order = np.lexsort((time_s, tag))
        order = order[usable[order]]
        first = np.diff(time_s[order], prepend=-np.inf) > GAP_S
        first[1:] |= np.diff(tag[order]) != 0
        start = np.flatnonzero(first)
        return cls(order, start, np.append(start, len(order))[1:])


def median_filter(fixes: Fixes, tag: NDArray[np.uint32], time_s: Matrix, width: int) -> Fixes:
    """Each coordinate's median over the `width` (odd) located bursts of a tag about each one."""
    runs, position = Runs.of(tag, time_s, fixes.located), fixes.position.copy()
    for at in np.array_split(np.arange(len(runs.order)), len(fixes) * width // 1_000_000 + 1):
        run = np.searchsorted(runs.stop, at, side="right")[:, None]
        near = (at[:, None] + np.arange(width) - width // 2).clip(
            runs.start[run], runs.stop[run] - 1
        )
        position[runs.order[at]] = np.median(fixes.position[runs.order[near]], axis=1)
    no_radius = np.full_like(fixes.radius_m, np.nan)
    return replace(fixes, position=position, radius_m=no_radius, z_radius_m=no_radius)


def kalman_filter(
    ranges: Ranges,
    tag: NDArray[np.uint32],
    time_s: Matrix,
    receivers: Matrix,
    height_m: float | None,
    sigma_m: float,
) -> Fixes:
    """An extended Kalman filter with constant acceleration, on ToAs with an unknown common offset.

    `sigma_m` is the noise of the ranges. Each run starts from Levenberg-Marquardt's fix, and all
    runs advance together.
    """
    dims = 3 if height_m is None else 2
    usable = ranges.heard.sum(axis=1) > dims
    position = np.full((len(ranges), 3), np.nan, np.float32)
    fixes = Fixes.without_links(
        position,
        position[:, 0].copy(),
        unbounded_z(height_m, len(position)),
        np.where(usable, LOCATED, TOO_FEW).astype(np.uint8),
    )
    if not usable.any():
        return fixes
    runs = Runs.of(tag, time_s, usable)
    longest = np.argsort(runs.start - runs.stop)
    start, length = runs.start[longest], (runs.stop - runs.start)[longest]
    fixed = levenberg_marquardt(ranges[runs.order[start]], receivers, height_m).position
    place = np.nan_to_num(fixed).astype(np.float64)
    place[:, :2] = place[:, :2].clip(receivers.min(axis=0)[:2], receivers.max(axis=0)[:2])
    state = np.pad(place[:, :dims], [(0, 0), (0, 2 * dims)])[..., None]
    covariance = np.tile(np.diag(np.repeat(START_SIGMAS, dims) ** 2), (len(start), 1, 1))
    for step in range(length[0]):
        live = np.count_nonzero(length > step)
        rows, before = runs.order[start[:live] + step], runs.order[start[:live] + max(step - 1, 0)]
        motion, noise = _constant_acceleration(time_s[rows] - time_s[before], dims)
        state, covariance = (
            motion @ state[:live],
            motion @ covariance[:live] @ _turned(motion) + noise,
        )
        place = np.column_stack([state[:, :dims, 0], place[:live, dims:]])
        normal, pull = _evidence(ranges[rows], place, receivers, dims, sigma_m)
        # The update in information form, which needs a matrix of dims x dims only.
        cross = covariance[:, :, :dims]
        gain = cross @ np.linalg.inv(np.eye(dims) + normal @ cross[:, :dims])
        state, covariance = state + gain @ pull, covariance - gain @ normal @ _turned(cross)
        covariance = (covariance + _turned(covariance)) / 2
        position[rows] = np.column_stack([state[:, :dims, 0], place[:, dims:]])
    return fixes


def _turned(matrices: Matrix) -> Matrix:
    return matrices.swapaxes(1, 2)


def _constant_acceleration(dt_s: Matrix, dims: int) -> tuple[Matrix, Matrix]:
    """The transition and the noise of white jerk, each [run, 3 dims, 3 dims]."""
    dt, (i, j) = dt_s[:, None, None], np.indices((3 * dims, 3 * dims))
    same_axis, (i, j), factorial = i % dims == j % dims, (i // dims, j // dims), np.array([1, 1, 2])
    motion = (same_axis & (j >= i)) * dt ** abs(j - i) / factorial[abs(j - i)]
    noise = same_axis * dt ** (5 - i - j) / ((5 - i - j) * factorial[2 - i] * factorial[2 - j])
    return motion, JERK_M2_PER_S5 * noise


def _evidence(
    ranges: Ranges, place: Matrix, receivers: Matrix, dims: int, sigma_m: float
) -> tuple[Matrix, Matrix]:
    """H'WH and H'W innovation, with the common offset eliminated.

    Huber's weights stand in for a gate, behind which a filter locks on to blocked paths.
    """
    distance, slopes = linearize(np, *split(place, receivers[ranges.receiver]), dims)
    innovation = ranges.range_m - distance
    innovation -= nan_median(innovation, 1)[:, None]
    weight = np.nan_to_num(1 / (sigma_m * np.maximum(np.abs(innovation), sigma_m)))
    jacobian = np.stack([centred(np, slope, weight) for slope in slopes], axis=1)
    weighted = jacobian * weight[:, None]
    return weighted @ _turned(jacobian), weighted @ np.nan_to_num(innovation)[..., None]
