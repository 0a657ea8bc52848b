"""Tracks z, which changes seldom and which one burst measures badly.

A head draws its z towards the usual height of tags. Averaging such values would count that prior
again at each burst, and a lifted tag would never get to its height. So a Kalman filter averages
what the links say by themselves, and the prior is applied once, to the result.

The constants were fitted together, as docs/tracking.md describes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compiled
from cirloc_shared.link_error import EARLY_FREEDOM, LATE_FREEDOM

Record = Any  # one element of a structured array
Floats = NDArray[np.float32]

# What a burst measures.
BLUR_SHARE = 0.016  # of the squared radius in x and y, which widens the law of each link's error
RADIUS_SHARE = 0.75  # of the same, which is added to the variance of the links' z
LEAST_M2 = 0.0004  # and so is this
PLAIN_FACTOR = 0.5  # without links, z's deviation is this many radii in x and y
ALIKE_M = 2.0  # links err alike for this much of the way, so bursts within it count as one
ALIKE_S = 7.1  # and for this long where the tag stands
LEAST_GAP_S = 0.002
LARGEST_RADIUS_M = 1e4
LEAST_INFORMATION = 1e-3  # in 1 / m^2; three links say nothing of z

# How heights change.
DRIFT_M2_PER_S = 8.9e-05
LIFT_M2_PER_S = 0.032  # is added for each squared deviation by which bursts have been to one side
LIFT_S = 1.6  # the memory of that
MOST_DEVIATIONS = 2.0  # that one burst adds to it
SPEED_S = 1.0  # the memory of the vertical velocity

# The prior: two Gaussians around the usual height.
USUAL_M2 = 0.12
ODD_M2 = 4.0  # of tags on the ground, on a fork or on a mezzanine
ODD_ODDS = 0.1

HEIGHT = np.dtype(
    [
        ("mean_m", "f8"),  # the filter's, without the prior
        ("variance_m2", "f8"),
        ("lag", "f8"),  # in deviations
        ("z_m", "f8"),  # as it was last given out
        ("speed_m_per_s", "f8"),
    ]
)


class HeightFilter:
    def __init__(self, rows: int, usual_m: float, range_m: tuple[float, float]) -> None:
        self._heights = np.zeros(rows, HEIGHT)
        self._site = float(usual_m), float(range_m[0]), float(range_m[1])

    def __call__(
        self,
        row: NDArray[np.int32],
        gap_s: NDArray[np.float64],
        fixes: tuple[Floats, Floats, Floats],
        links: tuple[Floats, Floats, Floats, Floats, Floats],
        out: tuple[Floats, Floats],
    ) -> None:
        """Write z of `out`'s position and velocity, whose x and y are there already.

        `fixes` are the position, the radius and the z radius. `links` are [burst, slot]: the z
        slope, and the residual, early scale, late scale and weight of `LinkFits`.
        """
        _follow(self._heights, self._site, row, gap_s, fixes, links, out)


@compiled
def _follow(
    heights: NDArray[Any],
    site: tuple[float, float, float],
    row: NDArray[np.int32],
    gap_s: NDArray[np.float64],
    fixes: tuple[Floats, Floats, Floats],
    links: tuple[Floats, Floats, Floats, Floats, Floats],
    out: tuple[Floats, Floats],
) -> None:
    usual_m, floor_m, ceiling_m = site
    position, radius_m, z_radius_m = fixes
    z_slope, residual_m, early_m, late_m, weight = links
    tracked, velocity = out
    for burst in range(len(row)):
        height = heights[row[burst]]
        z: float = np.float64(position[burst, 2])
        radius_m2 = min(LARGEST_RADIUS_M, radius_m[burst]) ** 2
        fresh, dt = math.isinf(gap_s[burst]), max(gap_s[burst], LEAST_GAP_S)
        ground_speed = math.sqrt(velocity[burst, 0] ** 2 + velocity[burst, 1] ** 2)
        news = min(1.0, dt * (ground_speed / ALIKE_M + 1 / ALIKE_S))

        # The links are weighed anew at the track's height. The head's weights favour its own z.
        rise = 0.0 if fresh else min(max(height.mean_m, floor_m), ceiling_m) - z
        information = pull = 0.0
        for slot in range(weight.shape[1]):
            if weight[burst, slot] > 0:
                slope = z_slope[burst, slot]
                error = residual_m[burst, slot] - slope * rise
                early_m2 = early_m[burst, slot] ** 2 + BLUR_SHARE * radius_m2
                late_m2 = late_m[burst, slot] ** 2 + BLUR_SHARE * radius_m2
                weighted = slope * link_weight(error, early_m2, late_m2)
                information, pull = information + weighted * slope, pull + weighted * error

        if z_radius_m[burst] == 0:
            fresh = True
            _average(height, fresh, dt, news, z, LEAST_M2)
        elif weight.shape[1] == 0:
            _average(height, fresh, dt, news, z, PLAIN_FACTOR**2 * radius_m2 + LEAST_M2)
            z = min(max(height.mean_m, floor_m), ceiling_m)
        else:
            variance = 1 / (information + LEAST_INFORMATION)
            measured = z + rise + pull * variance
            _average(
                height, fresh, dt, news, measured, variance + RADIUS_SHARE * radius_m2 + LEAST_M2
            )
            z = min(max(_with_prior(height, usual_m), floor_m), ceiling_m)
        speed = (height.speed_m_per_s * SPEED_S + z - height.z_m) / (SPEED_S + dt)
        height.z_m, height.speed_m_per_s = z, 0.0 if fresh else speed
        tracked[burst, 2], velocity[burst, 2] = z, height.speed_m_per_s


@compiled
def link_weight(error: float, early_m2: float, late_m2: float) -> float:
    """`link_error.weight` for one link. Numba cannot compile the form that Keras needs."""
    freedom, scale_m2 = (LATE_FREEDOM, late_m2) if error > 0 else (EARLY_FREEDOM, early_m2)
    return (freedom + 1) / (freedom * scale_m2 + error * error)


@compiled
def _average(
    height: Record, fresh: bool, dt: float, news: float, measured: float, variance: float
) -> None:
    """A Kalman step for a random walk, which gets wider while the bursts are to one side.

    The burst counts as the share `news` of an independent one.
    """
    if fresh:
        height.mean_m, height.variance_m2, height.lag = measured, variance, 0.0
        return
    predicted = height.variance_m2 + dt * (DRIFT_M2_PER_S + LIFT_M2_PER_S * height.lag**2)
    miss = measured - height.mean_m
    deviations = min(max(miss / math.sqrt(predicted + variance), -MOST_DEVIATIONS), MOST_DEVIATIONS)
    height.lag += (deviations - height.lag) * dt / (dt + LIFT_S)
    gain = predicted / (predicted + variance / news)
    height.mean_m += gain * miss
    height.variance_m2 = (1 - gain) * predicted


@compiled
def _with_prior(height: Record, usual_m: float) -> float:
    """The posterior mean. Each Gaussian of the prior draws z in, and counts as well as it fits."""
    above = height.mean_m - usual_m
    usual, odd = height.variance_m2 + USUAL_M2, height.variance_m2 + ODD_M2
    odds_usual = math.sqrt(odd / usual) * math.exp(above**2 * (1 / odd - 1 / usual) / 2) / ODD_ODDS
    return float(
        usual_m + above * (odds_usual * USUAL_M2 / usual + ODD_M2 / odd) / (odds_usual + 1)
    )
