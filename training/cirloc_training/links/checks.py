"""Whether traffic can teach anything, and whether training has made a model better."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from cirloc_central.locating.link_head import uwb_share
from cirloc_training.links import smoothing
from cirloc_training.links.fits import CorrectedLinks, Floats, place_shares
from cirloc_training.links.model import LinkModel
from cirloc_training.links.observations import Observations

LEAST_COVERED = 0.4
"""Traffic that covers less of the floor teaches that part's quirks as if they held everywhere."""
NEAR_SHARE = 0.15
"""Of the distance between neighbouring receivers: a place so near to a track is covered."""
PROBES = 4000
MOST_CREDIT = 0.15
"""Less scatter makes up for so much misfit. A model that puts all tags in one place has none."""
ERROR_OF_RADIUS = 0.4
"""The mean error over the mean 95% radius, as measured on a ray-traced plant."""
ERROR_OF_SCATTER = 1.3
"""Over the fixes' mean distance from their tracks, it is 1.1 to 1.5 on simulated UWB plants.

Their mean radius tells less: it is mostly that of a few wide ones.
"""
QUICK_S, MOVING_M_PER_S, LEAST_MOVING = 0.25, 0.3, 1 / 3
"""Scatter shows the error only if this share of the bursts is of tags that send often and move."""


@dataclass(frozen=True, slots=True)
class Scores:
    """On bursts that training has not learned. Lower is better, and None is not measured."""

    survey_error_m: float | None
    traffic_misfit: float | None  # the links' mean negative log-likelihood on smoothed tracks
    traffic_error_m: float | None  # what the radii or the scatter let one expect
    traffic_scatter_m: float = 1.0  # the fixes' mean distance from those tracks

    @classmethod
    def of(cls, model: LinkModel, validation: Observations, left_out: Observations) -> "Scores":
        error_m = misfit = expected_m = None
        scatter_m = 1.0
        if len(validation):
            miss = model.locate(validation).position - validation.position
            error_m = float(np.hypot(miss[:, 0], miss[:, 1]).mean())
        if len(left_out):
            fixes, tag = model.locate(left_out), left_out.bursts.tag
            position = smoothing.smooth(tag, left_out.time_s, fixes)
            receivers = model.manifest.site.positions
            assert receivers is not None
            each = CorrectedLinks.of(fixes, receivers).unlikelihood(position)
            apart_m = np.hypot(*(fixes.position - position)[:, :2].T) + 1e-3
            shares = place_shares(tag, position)
            misfit, scatter_m = np.average([each, apart_m], 1, shares).tolist()
            located = fixes.radius_m[fixes.located]
            expected_m = ERROR_OF_RADIUS * float(located.mean()) if len(located) else None
            if uwb_share(model.manifest) == 1 and _moving_share(left_out, position) > LEAST_MOVING:
                expected_m = ERROR_OF_SCATTER * float(apart_m.mean())
        return cls(error_m, misfit, expected_m, scatter_m)

    def beat(self, earlier: "Scores") -> bool:
        calmer = min(math.log(earlier.traffic_scatter_m / self.traffic_scatter_m), MOST_CREDIT)
        pairs = [
            (self.survey_error_m, earlier.survey_error_m),
            (self.traffic_misfit and self.traffic_misfit - calmer, earlier.traffic_misfit),
        ]
        return all(new < old for new, old in pairs if new is not None and old is not None)


def _moving_share(seen: Observations, position: Floats) -> float:
    order = np.lexsort((seen.time_s, seen.bursts.tag))
    step_s, step_m = np.diff(seen.time_s[order]), np.hypot(*np.diff(position[order, :2], axis=0).T)
    quick = (np.diff(seen.bursts.tag[order]) == 0) & (step_s < QUICK_S)
    return np.count_nonzero(quick & (step_m > MOVING_M_PER_S * step_s)) / len(seen)


def covered_share(receivers: Floats, position: Floats) -> float:
    """How much of the floor among [receiver, 3] lies near to one of the [burst, 3] places."""
    ground, random = receivers[:, :2], np.random.default_rng(0)
    # Places between a receiver and its neighbours: a box would span the yards between halls too.
    _, neighbours = KDTree(ground).query(ground, min(12, len(ground)))
    own = random.integers(len(ground), size=PROBES)
    other = neighbours[own, random.integers(1, neighbours.shape[1], size=PROBES)]
    way = ground[other] - ground[own]
    probes = ground[own] + way * random.uniform(0.1, 0.9, (PROBES, 1))
    apart_m, _ = KDTree(position[:, :2]).query(probes)
    return float(np.mean(apart_m < NEAR_SHARE * np.median(np.linalg.norm(way, axis=1))))
