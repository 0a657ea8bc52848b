"""Tracks x and y with three interacting Kalman filters: for a still, a steady and an agile tag.

Each *mode* has a probability, and a mean and a covariance of (x, y, vx, vy). At each burst, the
modes are mixed by the chance that the tag has changed between them, moved on, and corrected by
the fix. A mode gains probability as far as it foresaw that fix. The track is their weighted mean.
"""

import math

import numpy as np

from cirloc_central.compiled import Record, compilable
from cirloc_central.locating.link_refit import Pair, Refit

Modes = tuple[Record, Record, Record]
Symmetric = tuple[float, float, float]  # xx, xy and yy of a 2 x 2 matrix

STILL, STEADY, AGILE = range(MODES := 3)
X, Y, VX, VY = range(4)
RADIUS_SIGMAS = 2.448  # the circle that holds 95% of a round Gaussian

# How tags move. A steady one keeps its velocity. White noise drives an agile one's, which fades.
AGILE_M2_PER_S3 = 0.23
AGILE_FADE_S = 3.0
SWAY_M2_PER_S = 0.021  # a moving tag also sways, and its echoes change
CREEP_M2_PER_S = 0.0002  # a still one may be nudged
START_M2_PER_S2 = 0.14  # the variance of a new track's velocity
# How often tags change their mode. They start and stop only through the agile one.
START_HZ = 0.09
STOP_HZ = 8.3
TURN_HZ = 0.54
SETTLE_HZ = 0.13

# How fixes err. Most of the error lasts for metres of the way, and no filter can take it out.
# The noise is the rest: NOISE_SHARE * (1 + NOISE_S / dt) of the fix's variance.
NOISE_SHARE = 0.004
NOISE_S = 0.29
WIDENING_POWER = 1.8  # it grows with this power of `Refit.widening`
SHAPE_SHARE = 0.85  # how far its ellipse follows the links, and not a circle
FREEDOM = 4.0  # of Student's t, by which a fix that is far from a mode moves it less
MODE_FREEDOM = 14  # of Student's t, by which the modes' probabilities are judged; an even number

# When a track starts afresh.
JUMP_RADII = 3.5  # a fix contradicts the track if it is this many of its radii outside the track's
JUMP_BURSTS = 3  # so many such fixes in a row are a jump, if they also take JUMP_S
JUMP_S = 0.15

# The radius has three parts, with these factors.
LASTING_MOVING = 0.42  # the variance of the fixes that the track rests on, for a moving tag
LASTING_STILL = 0.8  # and for a still one, whose echoes do not change at all
FILTER_FACTOR = 0.48  # the filters' own variance
LAG_FACTOR = 1.4  # how far recent fixes have been to one side of the track
LAG_S = 0.65  # the memory of that

MODE = np.dtype([("probability", "f8"), ("mean", "f8", 4), ("covariance", "f8", (4, 4))])
GROUND = np.dtype(
    [
        ("radius_m", "f8"),
        ("lasting_m", "f8"),  # the fixes' deviations, averaged with the weight that each fix got
        ("lag_x_m", "f8"),  # how far recent fixes have been from the track, on average
        ("lag_y_m", "f8"),
        ("contradictions", "i8"),  # in a row
        ("contradicted_s", "f8"),
    ]
)


@compilable
def start(ground: Record, modes: Modes, fix: Pair, radius_m: float) -> None:
    sigma = radius_m / RADIUS_SIGMAS
    ground.radius_m, ground.lasting_m, ground.lag_x_m, ground.lag_y_m = radius_m, sigma, 0.0, 0.0
    ground.contradictions = 0
    for mode in modes:
        mode.probability = 1 / MODES
        for i in range(4):
            mode.mean[i] = fix[i] if i < 2 else 0.0
            for j in range(4):
                mode.covariance[i, j] = 0.0
            mode.covariance[i, i] = sigma * sigma if i < 2 else START_M2_PER_S2


@compilable
def foresee(modes: Modes, dt: float, foreseen: Modes) -> None:
    """Mix `modes` and move them on by `dt`, into `foreseen`."""
    go, turn = _chance(START_HZ, dt), _chance(TURN_HZ, dt)
    change = _chance(STOP_HZ + SETTLE_HZ, dt) / (STOP_HZ + SETTLE_HZ)
    stop, settle = change * STOP_HZ, change * SETTLE_HZ
    still, steady, agile = foreseen
    _mix(modes, (1 - go, 0.0, stop), still)
    _mix(modes, (0.0, 1 - turn, settle), steady)
    _mix(modes, (go, turn, 1 - stop - settle), agile)
    _predict(still, dt, 0.0, 0.0, CREEP_M2_PER_S)
    _predict(steady, dt, 1.0, 0.0, SWAY_M2_PER_S)
    _predict(agile, dt, AGILE_FADE_S / (AGILE_FADE_S + dt), AGILE_M2_PER_S3, SWAY_M2_PER_S)


@compilable
def correct(
    ground: Record,
    foreseen: Modes,
    modes: Modes,
    dt: float,
    fix: Pair,
    radius_m: float,
    refit: Refit,
) -> bool:
    """Correct `foreseen` by a burst, into `modes`. False if the track must start afresh."""
    sigma = radius_m / RADIUS_SIGMAS
    noise = _noise(sigma * sigma * refit.widening**WIDENING_POWER, refit.shape, dt)
    shift_x, shift_y, _ = refit.shift_m
    share = radius_m / max(radius_m, _length(shift_x, shift_y))  # stay within the head's radius
    refitted = fix[0] + share * shift_x, fix[1] + share * shift_y
    total = gain = 0.0
    for index in range(MODES):
        own_gain = _update(foreseen[index], refitted, noise, modes[index])
        total += modes[index].probability
        gain += modes[index].probability * own_gain
    for mode in modes:
        mode.probability /= total

    miss = fix[0] - mean(modes, X), fix[1] - mean(modes, Y)
    settled_m = _settled_radius_m(ground, modes, gain / total, sigma)
    lag_m = _lag_radius_m(ground, dt, miss, settled_m / radius_m)
    # The tag is within the fix's radius of the fix, which bounds the track's error too.
    ground.radius_m = min(_length(settled_m, lag_m), _length(*miss) + radius_m)
    off_m = _length(fix[0] - mean(foreseen, X), fix[1] - mean(foreseen, Y))
    jumped = _has_jumped(ground, dt, off_m > JUMP_RADII * radius_m + settled_m)
    return not jumped and math.isfinite(settled_m + lag_m)  # absurd fixes use up the precision


@compilable
def mean(modes: Modes, element: int) -> float:
    total = 0.0
    for mode in modes:
        total += mode.probability * mode.mean[element]
    return total


@compilable
def variance_m2(modes: Modes) -> float:
    """Of the position on one axis, within the modes and between them."""
    x, y, total = mean(modes, X), mean(modes, Y), 0.0
    for mode in modes:
        apart = (mode.mean[X] - x) ** 2 + (mode.mean[Y] - y) ** 2
        total += mode.probability * (mode.covariance[X, X] + mode.covariance[Y, Y] + apart) / 2
    return total


@compilable
def _noise(fix_m2: float, shape: Symmetric, dt: float) -> Symmetric:
    """The covariance of the part of a fix's error that the earlier fixes do not share."""
    new_m2 = NOISE_SHARE * fix_m2 * (1 + NOISE_S / dt)
    shaped, plain = new_m2 * SHAPE_SHARE, new_m2 * (1 - SHAPE_SHARE)
    return plain + shaped * shape[0], shaped * shape[1], plain + shaped * shape[2]


@compilable
def _chance(rate_hz: float, dt: float) -> float:
    """That something with this rate happens within `dt`."""
    return rate_hz * dt / (1 + rate_hz * dt)


@compilable
def _mix(modes: Modes, chance: tuple[float, float, float], into: Record) -> None:
    """The Gaussian with the moments of `modes`, each of which leads to `into` with its `chance`."""
    still, steady, agile = modes
    # a, b and c are their shares in it.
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


@compilable
def _away(mode: Record, other: Record) -> tuple[float, float, float, float]:
    a, b = mode.mean, other.mean
    return a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]


@compilable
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


@compilable
def _update(mode: Record, fix: Pair, noise: Symmetric, into: Record) -> float:
    """A Kalman update in which a surprising fix counts as a noisier one. Returns the fix's weight.

    With the miss e, and the position's covariance P:

        surprise = e^T (P + noise)^-1 e
        probability *= (1 + surprise / MODE_FREEDOM)^-(MODE_FREEDOM / 2 + 1) / sqrt|P + noise|
        S = P + noise * max(1, (FREEDOM + surprise) / (FREEDOM + 2))
        gain = covariance[:, :2] S^-1
    """
    covariance = mode.covariance
    ex, ey = fix[0] - mode.mean[0], fix[1] - mode.mean[1]
    (xx, xy, yy), determinant = _inverse_spread(mode, noise, 1.0)
    surprise = xx * ex * ex + 2 * xy * ex * ey + yy * ey * ey
    density = (1 + surprise / MODE_FREEDOM) ** -(MODE_FREEDOM // 2 + 1) / math.sqrt(determinant)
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


@compilable
def _inverse_spread(mode: Record, noise: Symmetric, factor: float) -> tuple[Symmetric, float]:
    """The inverse of P + factor * noise, and that sum's determinant."""
    xx, yy = mode.covariance[0, 0] + factor * noise[0], mode.covariance[1, 1] + factor * noise[2]
    xy = mode.covariance[0, 1] + factor * noise[1]
    determinant = xx * yy - xy * xy
    return (yy / determinant, -xy / determinant, xx / determinant), determinant


@compilable
def _settled_radius_m(ground: Record, modes: Modes, gain: float, sigma: float) -> float:
    """The track's radius if the fixes agree with it.

    The filters' variance shrinks with every burst, but a parked tag's echoes stay as they are.
    So the radius also has a part that no number of bursts takes away.
    """
    ground.lasting_m += gain * (sigma - ground.lasting_m)
    share = LASTING_MOVING + (LASTING_STILL - LASTING_MOVING) * modes[STILL].probability
    share += gain * gain * (1 - share)  # a track that rests on one fix has all of its error
    settled_m2 = share * ground.lasting_m**2 + FILTER_FACTOR * variance_m2(modes)
    return RADIUS_SIGMAS * math.sqrt(settled_m2)


@compilable
def _lag_radius_m(ground: Record, dt: float, miss: Pair, trust: float) -> float:
    """What fixes that keep to one side add. One that is less sure than the track counts less."""
    share, trust = dt / (dt + LAG_S), min(1.0, trust)
    ground.lag_x_m += share * (trust * miss[0] - ground.lag_x_m)
    ground.lag_y_m += share * (trust * miss[1] - ground.lag_y_m)
    return LAG_FACTOR * _length(ground.lag_x_m, ground.lag_y_m)


@compilable
def _has_jumped(ground: Record, dt: float, contradicted: bool) -> bool:
    if ground.contradictions == 0:
        ground.contradicted_s = 0.0
    ground.contradictions = ground.contradictions + 1 if contradicted else 0
    ground.contradicted_s += dt
    return bool(ground.contradictions >= JUMP_BURSTS and ground.contradicted_s >= JUMP_S)


@compilable
def _length(x: float, y: float) -> float:
    return math.sqrt(x * x + y * y)  # `math.hypot` is several times slower
