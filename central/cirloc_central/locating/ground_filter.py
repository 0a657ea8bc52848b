"""Tracks x and y with three interacting Kalman filters: for a still, a steady and an agile tag.

Each *mode* has a probability, and a mean and a covariance of (x, y, vx, vy). At each burst, the
modes are mixed by the chance that the tag has changed between them, moved on, and corrected by
the fix. A mode gains probability as far as it foresaw that fix. The track is their weighted mean.

The constants were fitted together, as docs/tracking.md describes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compiled

Record = Any  # one element of a structured array
Pair = tuple[float, float]
Symmetric = tuple[float, float, float]  # xx, xy and yy of a 2 x 2 matrix

STILL, STEADY, AGILE, MODES = 0, 1, 2, 3
RADIUS_SIGMAS = 2.448  # the circle that holds 95% of a round Gaussian
RADIUS_RANGE_M = (1e-3, 1e4)

# How tags move. White noise of these densities drives the velocity, which fades in FADE_S.
STEADY_M2_PER_S3 = 0.00032
AGILE_M2_PER_S3 = 1.2
STEADY_FADE_S = 16.0
AGILE_FADE_S = 2.7
SWAY_M2_PER_S = 0.0028  # a moving tag also sways, and its echoes change
CREEP_M2_PER_S = 0.0002  # a still one may be nudged
START_M2_PER_S2 = 0.74  # the variance of a new track's velocity
# How often tags change their mode. They start and stop only through the agile one.
START_HZ = 0.2
STOP_HZ = 26.0
TURN_HZ = 0.052
SETTLE_HZ = 1.2

# How fixes err. Most of the error lasts for metres of the way, and no filter can take it out.
NOISE_SHARE = 0.064  # of a fix's variance, the part that is new at each burst
NOISE_S = 0.019  # bursts that are closer in time than this share that part too
LEAST_GAP_S = 0.002
SHAPE_SHARE = 0.94  # how far the error's ellipse follows the links, and not a circle
FREEDOM = 2.2  # of Student's t, by which a fix that is far from a mode moves it less
MODE_FREEDOM = 7.7  # of Student's t, by which the modes' probabilities are judged

# When a track starts afresh.
STALE_S = 60.0
JUMP_RADII = 2.0  # a fix contradicts the track if it is this many of its radii outside the track's
JUMP_BURSTS = 3  # so many such fixes in a row are a jump, if they also take JUMP_S
JUMP_S = 0.15

# The radius. Its variance is the sum of three parts, with these factors.
LASTING_FACTOR = 0.52  # the variance of the fixes that the track rests on
FILTER_FACTOR = 3.7  # the filters' own variance
LAG_FACTOR = 0.66  # the square of how far recent fixes have been to one side of the track
LAG_S = 2.3  # the memory of that

MODE = np.dtype([("probability", "f8"), ("mean", "f8", 4), ("covariance", "f8", (4, 4))])
TRACK = np.dtype(
    [
        ("lasting_m", "f8"),  # the fixes' deviations, averaged with the weight that each fix got
        ("lag_x_m", "f8"),
        ("lag_y_m", "f8"),
        ("contradictions", "i8"),
        ("contradicted_s", "f8"),
    ]
)


class GroundFilter:
    def __init__(self, rows: int) -> None:
        self._tracks, self._modes = np.zeros(rows, TRACK), np.zeros((rows, MODES), MODE)
        self._mixed = np.zeros(MODES, MODE)

    def __call__(
        self,
        row: NDArray[np.int32],
        gap_s: NDArray[np.float64],
        position: NDArray[np.float32],
        radius_m: NDArray[np.float32],
        shape: NDArray[np.float64],
        out: tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]],
    ) -> None:
        """Write x and y of `out`'s position and velocity, and its radius.

        Where a track starts afresh, `gap_s` is made infinite.
        """
        _follow(self._tracks, self._modes, self._mixed, row, gap_s, position, radius_m, shape, *out)


@compiled
def _follow(
    tracks: NDArray[Any],
    modes: NDArray[Any],
    mixed: NDArray[Any],
    row: NDArray[np.int32],
    gap_s: NDArray[np.float64],
    position: NDArray[np.float32],
    radius_m: NDArray[np.float32],
    shape: NDArray[np.float64],
    tracked: NDArray[np.float32],
    velocity: NDArray[np.float32],
    tracked_radius_m: NDArray[np.float32],
) -> None:
    foreseen = (mixed[STILL], mixed[STEADY], mixed[AGILE])
    for burst in range(len(row)):
        track, dt = tracks[row[burst]], max(gap_s[burst], 0.0)
        own = (modes[row[burst], STILL], modes[row[burst], STEADY], modes[row[burst], AGILE])
        fix: Pair = (np.float64(position[burst, 0]), np.float64(position[burst, 1]))
        radius = max(min(RADIUS_RANGE_M[1], radius_m[burst]), RADIUS_RANGE_M[0])
        sigma = radius / RADIUS_SIGMAS
        noise = _noise(sigma, (shape[burst, 0], shape[burst, 1], shape[burst, 2]), dt)
        fresh = abs(gap_s[burst]) > STALE_S
        if not fresh:
            gain = _step(own, foreseen, dt, fix, noise)
            miss = (fix[0] - _mean(own, 0), fix[1] - _mean(own, 1))
            distance = math.sqrt(miss[0] ** 2 + miss[1] ** 2)
            settled, lag = _radius_parts(track, own, dt, gain, sigma, miss)
            off_m2 = (fix[0] - _mean(foreseen, 0)) ** 2 + (fix[1] - _mean(foreseen, 1)) ** 2
            fresh = _has_jumped(track, dt, off_m2 > (JUMP_RADII * radius + settled) ** 2)
            fresh |= not math.isfinite(settled + lag)  # absurd fixes have used up the precision
            # The tag is within the fix's radius of the fix, which bounds the track's error too.
            own_radius = min(math.sqrt(settled**2 + lag**2), distance + radius)
        if fresh:
            _start(track, own, fix, sigma)
            gap_s[burst], own_radius = np.inf, radius
        for axis in range(2):
            tracked[burst, axis], velocity[burst, axis] = _mean(own, axis), _mean(own, 2 + axis)
        tracked_radius_m[burst] = own_radius


@compiled
def _noise(sigma: float, shape: Symmetric, dt: float) -> Symmetric:
    """The covariance of the part of a fix's error that the earlier fixes do not share."""
    variance = NOISE_SHARE * sigma * sigma * (1 + NOISE_S / max(dt, LEAST_GAP_S))
    shaped, plain = variance * SHAPE_SHARE, variance * (1 - SHAPE_SHARE)
    return plain + shaped * shape[0], shaped * shape[1], plain + shaped * shape[2]


@compiled
def _start(track: Record, modes: tuple[Record, ...], fix: Pair, sigma: float) -> None:
    track.lasting_m, track.lag_x_m, track.lag_y_m, track.contradictions = sigma, 0.0, 0.0, 0
    for index in range(MODES):
        mode = modes[index]
        mode.probability = 1 / MODES
        for i in range(4):
            mode.mean[i] = fix[i] if i < 2 else 0.0
            for j in range(4):
                mode.covariance[i, j] = 0.0
            mode.covariance[i, i] = sigma * sigma if i < 2 else START_M2_PER_S2


@compiled
def _step(
    modes: tuple[Record, ...], mixed: tuple[Record, ...], dt: float, fix: Pair, noise: Symmetric
) -> float:
    """Take `modes` through one burst, with `mixed` as room to work. Returns the fix's weight."""
    start, turn = _chance(START_HZ, dt), _chance(TURN_HZ, dt)
    change = _chance(STOP_HZ + SETTLE_HZ, dt) / (STOP_HZ + SETTLE_HZ)
    stop, settle = change * STOP_HZ, change * SETTLE_HZ
    _mix(modes, (1 - start, 0.0, stop), mixed[STILL])
    _mix(modes, (0.0, 1 - turn, settle), mixed[STEADY])
    _mix(modes, (start, turn, 1 - stop - settle), mixed[AGILE])
    _predict(mixed[STILL], dt, 0.0, 0.0, CREEP_M2_PER_S)
    _predict(
        mixed[STEADY], dt, STEADY_FADE_S / (STEADY_FADE_S + dt), STEADY_M2_PER_S3, SWAY_M2_PER_S
    )
    _predict(mixed[AGILE], dt, AGILE_FADE_S / (AGILE_FADE_S + dt), AGILE_M2_PER_S3, SWAY_M2_PER_S)
    total = gain = 0.0
    for index in range(MODES):
        own_gain = _correct(mixed[index], fix, noise, modes[index])
        total += modes[index].probability
        gain += modes[index].probability * own_gain
    for index in range(MODES):
        modes[index].probability /= total
    return gain / total


@compiled
def _chance(rate_hz: float, dt: float) -> float:
    """That something with this rate happens within `dt`. It is never quite 0 or 1."""
    return (rate_hz * dt + 1e-9) / (1 + rate_hz * dt + 2e-9)


@compiled
def _mix(modes: tuple[Record, ...], chance: tuple[float, float, float], into: Record) -> None:
    """The Gaussian with the moments of `modes`, each of which leads to `into` with its `chance`."""
    still, steady, agile = modes
    a, b = chance[STILL] * still.probability, chance[STEADY] * steady.probability
    c = chance[AGILE] * agile.probability
    into.probability = total = a + b + c
    a, b, c = a / total, b / total, c / total
    for i in range(4):
        into.mean[i] = a * still.mean[i] + b * steady.mean[i] + c * agile.mean[i]
    from_a, from_b, from_c = _away(still, into), _away(steady, into), _away(agile, into)
    for i in range(4):
        for j in range(4):
            into.covariance[i, j] = (
                a * (still.covariance[i, j] + from_a[i] * from_a[j])
                + b * (steady.covariance[i, j] + from_b[i] * from_b[j])
                + c * (agile.covariance[i, j] + from_c[i] * from_c[j])
            )


@compiled
def _away(mode: Record, other: Record) -> tuple[float, float, float, float]:
    a, b = mode.mean, other.mean
    return a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]


@compiled
def _predict(mode: Record, dt: float, kept: float, drive: float, sway: float) -> None:
    """Move on by `dt`, in which the velocity fades to the share `kept`. With h = kept * dt:

        F = [[1, h], [0, kept]]
        Q = drive * [[dt h^2 / 3, h^2 / 2], [h^2 / 2, h]] + [[sway dt, 0], [0, 0]]
        mean = F mean
        covariance = F covariance F^T + Q

    on each of the two axes.
    """
    mean, covariance, h = mode.mean, mode.covariance, kept * dt
    for p in range(2):
        mean[p] += h * mean[p + 2]
        mean[p + 2] *= kept
        for j in range(4):
            covariance[p, j] += h * covariance[p + 2, j]
            covariance[p + 2, j] *= kept
    for p in range(2):
        for i in range(4):
            covariance[i, p] += h * covariance[i, p + 2]
            covariance[i, p + 2] *= kept
        covariance[p, p] += (drive * h * h / 3 + sway) * dt
        covariance[p, p + 2] += drive * h * h / 2
        covariance[p + 2, p] += drive * h * h / 2
        covariance[p + 2, p + 2] += drive * h


@compiled
def _correct(mode: Record, fix: Pair, noise: Symmetric, into: Record) -> float:
    """A Kalman update in which a surprising fix counts as a noisier one. Returns the fix's weight.

    With the miss e, and the position's covariance P:

        surprise = e^T (P + noise)^-1 e
        S = P + noise * max(1, (FREEDOM + surprise) / (FREEDOM + 2))
        gain = covariance[:, :2] S^-1
    """
    covariance = mode.covariance
    ex, ey = fix[0] - mode.mean[0], fix[1] - mode.mean[1]
    (xx, xy, yy), determinant = _inverse_spread(mode, noise, 1.0)
    surprise = xx * ex * ex + 2 * xy * ex * ey + yy * ey * ey
    density = (1 + surprise / MODE_FREEDOM) ** (-MODE_FREEDOM / 2 - 1) / math.sqrt(determinant)
    into.probability = mode.probability * density + 1e-200
    (xx, xy, yy), _ = _inverse_spread(mode, noise, max(1.0, (FREEDOM + surprise) / (FREEDOM + 2)))
    for i in range(4):
        gain_x = covariance[i, 0] * xx + covariance[i, 1] * xy
        gain_y = covariance[i, 0] * xy + covariance[i, 1] * yy
        into.mean[i] = mode.mean[i] + gain_x * ex + gain_y * ey
        for j in range(i + 1):
            left = covariance[i, j] - gain_x * covariance[j, 0] - gain_y * covariance[j, 1]
            into.covariance[i, j] = into.covariance[j, i] = left
    return float(covariance[0, 0] * xx + 2 * covariance[0, 1] * xy + covariance[1, 1] * yy) / 2


@compiled
def _inverse_spread(mode: Record, noise: Symmetric, factor: float) -> tuple[Symmetric, float]:
    """The inverse of P + factor * noise, and that sum's determinant."""
    xx, yy = mode.covariance[0, 0] + factor * noise[0], mode.covariance[1, 1] + factor * noise[2]
    xy = mode.covariance[0, 1] + factor * noise[1]
    determinant = xx * yy - xy * xy
    return (yy / determinant, -xy / determinant, xx / determinant), determinant


@compiled
def _mean(modes: tuple[Record, ...], i: int) -> float:
    total = 0.0
    for index in range(MODES):
        total += modes[index].probability * modes[index].mean[i]
    return total


@compiled
def _radius_parts(
    track: Record, modes: tuple[Record, ...], dt: float, gain: float, sigma: float, miss: Pair
) -> Pair:
    """The track's radius if the fixes agree with it, and what their disagreement adds.

    The filters' variance shrinks with every burst, but a parked tag's echoes stay as they are.
    So the radius also has a part that no number of bursts takes away.
    """
    track.lasting_m += gain * (sigma - track.lasting_m)
    x, y, variance = _mean(modes, 0), _mean(modes, 1), 0.0
    for index in range(MODES):
        mode = modes[index]
        apart = (mode.mean[0] - x) ** 2 + (mode.mean[1] - y) ** 2
        variance += mode.probability * (mode.covariance[0, 0] + mode.covariance[1, 1] + apart) / 2
    settled = LASTING_FACTOR * track.lasting_m**2 + FILTER_FACTOR * variance
    # A fix that is less sure than the track says less about the track's lag.
    step_s = max(dt, LEAST_GAP_S)
    share, trust = step_s / (step_s + LAG_S), min(1.0, math.sqrt(settled) / sigma)
    track.lag_x_m += share * (trust * miss[0] - track.lag_x_m)
    track.lag_y_m += share * (trust * miss[1] - track.lag_y_m)
    lag = LAG_FACTOR * (track.lag_x_m**2 + track.lag_y_m**2)
    return RADIUS_SIGMAS * math.sqrt(settled), RADIUS_SIGMAS * math.sqrt(lag)


@compiled
def _has_jumped(track: Record, dt: float, contradicted: bool) -> bool:
    if track.contradictions == 0:
        track.contradicted_s = 0.0
    track.contradictions = track.contradictions + 1 if contradicted else 0
    track.contradicted_s += max(dt, LEAST_GAP_S)
    return bool(track.contradictions >= JUMP_BURSTS and track.contradicted_s >= JUMP_S)
