"""Tracks z, which changes seldom and which one burst measures badly.

A head draws its z towards the usual height of tags. Averaging such values would count that prior
again at each burst, and a lifted tag would never get to its height. So a Kalman filter averages
what the links say by themselves, and the prior is applied once, to the result.
"""

import math
from typing import NamedTuple

import numpy as np

from cirloc_central.compiled import Record, compilable
from cirloc_central.locating.link_refit import Refit

# How a burst's z errs. Its variance is the links' own, plus a share of the fix's squared radius.
RADIUS_SHARE = 1.6
PLAIN_SHARE = 0.25  # the same where there are no links
LEAST_M2 = 0.00019  # is added too
ALIKE_M = 0.79  # links err alike for this much of the way, so bursts within it count as one
ALIKE_S = 4.0  # and for this long where the tag stands

# How heights change.
DRIFT_M2_PER_S = 0.00034
LIFT_M2_PER_S = 0.05  # is added for each squared deviation by which bursts have been to one side
LIFT_S = 1.4  # the memory of that
MOST_DEVIATIONS = 4.0  # that one burst adds to it
SPEED_S = 1.0  # the memory of the vertical velocity

# The prior: two Gaussians around the usual height.
USUAL_M2 = 0.16
ODD_M2 = 4.0  # of tags on the ground, on a fork or on a mezzanine
ODD_ODDS = 0.06

HEIGHT = np.dtype(
    [
        ("mean_m", "f8"),  # the filter's, without the prior
        ("variance_m2", "f8"),
        ("lag", "f8"),  # how far recent bursts have been above the mean, in deviations
        ("z_m", "f8"),  # as it was last given out
        ("speed_m_per_s", "f8"),
    ]
)


class Heights(NamedTuple):
    usual_m: float
    floor_m: float
    ceiling_m: float


@compilable
def follow(
    height: Record,
    site: Heights,
    dt: float,
    ground_speed: float,
    fix_z_m: float,
    radius_m: float,
    refit: Refit,
) -> None:
    """Take in a burst, `dt` after the last. `dt` is infinite for a new track."""
    has_links = refit.z_variance_m2 > 0
    measured_m = fix_z_m + refit.shift_m[2]
    share = RADIUS_SHARE if has_links else PLAIN_SHARE
    variance_m2 = refit.z_variance_m2 + share * radius_m**2 + LEAST_M2
    if math.isinf(dt):
        height.mean_m, height.variance_m2, height.lag = measured_m, variance_m2, 0.0
    else:
        news = min(1.0, dt * (ground_speed / ALIKE_M + 1 / ALIKE_S))
        _average(height, dt, news, measured_m, variance_m2)
    z_m = _with_prior(height, site.usual_m) if has_links else height.mean_m
    z_m = min(max(z_m, site.floor_m), site.ceiling_m)
    speed = (height.speed_m_per_s * SPEED_S + z_m - height.z_m) / (SPEED_S + dt)
    height.z_m, height.speed_m_per_s = z_m, speed


@compilable
def hold(height: Record, z_m: float) -> None:
    """For a tag whose z the site file or the bundle gives."""
    height.z_m = height.mean_m = z_m
    height.variance_m2 = height.lag = height.speed_m_per_s = 0.0


@compilable
def _average(height: Record, dt: float, news: float, z_m: float, variance_m2: float) -> None:
    """A Kalman step for a random walk, which gets wider while the bursts keep to one side.

    The burst counts as the share `news` of an independent one.
    """
    predicted_m2 = height.variance_m2 + dt * (DRIFT_M2_PER_S + LIFT_M2_PER_S * height.lag**2)
    miss_m = z_m - height.mean_m
    deviations = miss_m / math.sqrt(predicted_m2 + variance_m2)
    deviations = min(max(deviations, -MOST_DEVIATIONS), MOST_DEVIATIONS)
    height.lag += (deviations - height.lag) * dt / (dt + LIFT_S)
    gain = predicted_m2 / (predicted_m2 + variance_m2 / news)
    height.mean_m += gain * miss_m
    height.variance_m2 = (1 - gain) * predicted_m2


@compilable
def _with_prior(height: Record, usual_m: float) -> float:
    """The posterior mean. Each Gaussian of the prior draws z in, and counts as well as it fits."""
    above = height.mean_m - usual_m
    usual, odd = height.variance_m2 + USUAL_M2, height.variance_m2 + ODD_M2
    odds_usual = math.sqrt(odd / usual) * math.exp(above**2 * (1 / odd - 1 / usual) / 2) / ODD_ODDS
    return float(
        usual_m + above * (odds_usual * USUAL_M2 / usual + ODD_M2 / odd) / (odds_usual + 1)
    )
