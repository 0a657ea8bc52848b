"""The CIR paper's classical baseline: inflection-point ToA and Levenberg-Marquardt (section 6)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cirloc_central.locating.fusion import unbounded_z
from cirloc_central.solvers.epochs import MARGIN_M
from cirloc_shared.columns import HOPELESS_GEOMETRY, LOCATED, TOO_FEW, Cir, Fixes
from cirloc_shared.geometry import gauss_newton, residuals
from cirloc_shared.recording import Measurements
from cirloc_shared.site import Radio
from cirloc_shared.timebase import TimeBase
from cirloc_training.ranges import Matrix, Ranges

THRESHOLD = 0.3
"""Of the peak: the edge that crosses it first is the first path's, and side lobes stay below."""
ITERATIONS = 20
BLOCK_RANGES = 50_000
REFERENCE_WEIGHT = 1e8
"""The common offset follows the heaviest receiver, so this makes residuals TDoAs against it."""

_REACH = 10
_FINE = np.arange(-40, 25) / 16  # taps from the first one over the threshold
_LAG = _FINE - np.arange(-_REACH, _REACH + 1)[:, None]
_INTERPOLATE = (np.sinc(_LAG) * np.cos(np.pi * _LAG / (2 * _REACH + 6)) ** 2).astype(np.complex64)


def inflection_taps(cir: Cir) -> NDArray[np.float32]:
    """Where the first rising edge of each of [window, tap, 2] is steepest, in taps."""
    taps = np.ascontiguousarray(cir, np.float32).view(np.complex64)[..., 0]
    size, rows = np.abs(taps), np.arange(len(cir))
    least = THRESHOLD * size.max(axis=1, keepdims=True)
    first = (size >= least).argmax(axis=1)
    around = sliding_window_view(np.pad(taps, [(0, 0), (_REACH, _REACH)]), len(_LAG), axis=1)
    fine = np.abs(around[rows, first] @ _INTERPOLATE)
    slope = np.diff(fine, axis=1)
    past_peak = np.logical_or.accumulate((slope < 0) & (fine[:, :-1] >= least), axis=1)
    steepest = np.where(past_peak, -np.inf, slope).argmax(axis=1)
    return np.asarray(first + (_FINE[steepest] + _FINE[steepest + 1]) / 2, np.float32)


def inflection_ranges_m(measurements: Measurements, radio: Radio, offset_s: Matrix) -> Ranges:
    """The calibrated arrivals of the windows that hold anything."""
    links = measurements.only(np.asarray(measurements.windows.any(axis=(1, 2))))
    return Ranges.at_taps(links, TimeBase.of(radio), inflection_taps(links.windows), offset_s)


def levenberg_marquardt(ranges: Ranges, receivers: Matrix, height_m: float | None) -> Fixes:
    """Fit the TDoAs against each receiver in turn, and keep the fit with the least error.

    z is estimated if `height_m` is None. As in the paper, nothing weighs an outlier down. Late
    arrivals can draw such a fit off by kilometres, so it stays near the receivers' box.
    """
    middle = np.tile(receivers.mean(axis=0), (len(ranges), 1))
    position = ranges.middles(receivers) if ranges.is_sparse else middle
    # Tags are below their receivers; from the receivers' own plane, z would have no slope.
    position[:, 2] = receivers[:, 2].min() - 1 if height_m is None else height_m
    step, dims = max(1, BLOCK_RANGES // ranges.slots**2), 3 if height_m is None else 2
    for rows in (slice(start, start + step) for start in range(0, len(ranges), step)):
        position[rows] = _best_fit(ranges[rows], receivers, position[rows], dims)
    refusal = np.where(np.isfinite(position).all(axis=1), LOCATED, HOPELESS_GEOMETRY)
    refusal[ranges.heard.sum(axis=1) <= dims] = TOO_FEW
    position[refusal != LOCATED] = np.nan
    no_radius = np.full(len(position), np.nan, np.float32)
    z_radius_m = unbounded_z(height_m, len(position))
    return Fixes.without_links(
        position.astype(np.float32), no_radius, z_radius_m, refusal.astype(np.uint8)
    )


def _best_fit(block: Ranges, receivers: Matrix, start: Matrix, dims: int) -> Matrix:
    (bursts, count), heard = block.range_m.shape, block.heard
    anchors, position = receivers[block.receiver].repeat(count, axis=0), start.repeat(count, axis=0)
    ranges, present = (
        np.nan_to_num(block.range_m).repeat(count, axis=0),
        heard.repeat(count, axis=0),
    )
    weight = present * np.tile(1 + REFERENCE_WEIGHT * np.eye(count), (bursts, 1))
    low, high = receivers.min(axis=0) - MARGIN_M, receivers.max(axis=0) + MARGIN_M
    low[2] = min(low[2], 0)  # the floor may lie far below the receivers

    def cost(at: Matrix) -> Matrix:
        total: Matrix = np.sum(residuals(np, at, anchors, ranges, weight) ** 2 * present, axis=1)
        return total

    least, damping = cost(position), np.full((len(ranges), 1), 0.1)
    for _ in range(ITERATIONS):
        trial, _ = gauss_newton(np, position, anchors, ranges, weight, dims, damping)
        trial[:, :dims] = np.clip(trial, low, high)[:, :dims]
        error = cost(trial)
        better = (error < least)[:, None]
        position, least = np.where(better, trial, position), np.fmin(error, least)
        damping *= np.where(better, 1 / 3, 10)
    best = np.where(heard, least.reshape(bursts, count), np.inf).argmin(axis=1)
    chosen: Matrix = position[np.arange(bursts) * count + best]
    return chosen
