"""Simulated files of ranges: one site each, with errors that last from epoch to epoch.

The solver's network never saw such errors. It is trained on epochs that share nothing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

# The least and the most of a site's length in metres, its anchors, the noise and the antennas' bias
# in metres, the share of blocked paths and their detour in metres. Then the largest stretch.
KINDS = {
    "clear room": ((6, 15), (5, 9), (0.01, 0.05), (0.02, 0.08), (0, 0.05), (0.1, 0.5), 0.01),
    "metal hall": ((15, 40), (6, 21), (0.02, 0.08), (0.03, 0.1), (0.3, 0.8), (0.1, 0.8), 0.01),
    "wi-fi office": ((20, 50), (6, 11), (0.3, 1.0), (0.2, 0.8), (0.1, 0.6), (1, 4), 0.3),
    "small array": ((0.7, 2), (4, 7), (0.003, 0.02), (0, 0.005), (0, 0), (0, 0), 0),
    "four anchors": ((4, 12), (4, 5), (0.01, 0.05), (0.02, 0.08), (0.05, 0.4), (0.1, 0.8), 0.01),
    "rough hall": ((15, 40), (6, 21), (0.02, 0.08), (0.05, 0.2), (0.2, 0.6), (0.1, 0.4), -0.02),
}


@dataclass(frozen=True)
class RangeSite:
    anchors_m: NDArray  # [anchor, 3]
    range_m: NDArray  # [epoch, anchor], with an offset for each epoch; NaN where not heard
    tag_m: NDArray  # [epoch, 3], at one height

    def errors_m(self, position):
        return np.linalg.norm((position - self.tag_m)[:, :2], axis=1)

    def scipy_cauchy(self, scale_m):
        """[epoch, 3] by Huber's and then Cauchy's loss, within the anchors' box plus 5 m."""
        found = self.tag_m.copy()
        low, high = self.anchors_m.min(axis=0) - 5, self.anchors_m.max(axis=0) + 5
        bounds = [*low[:2], -np.inf], [*high[:2], np.inf]
        for position, ranges in zip(found, self.range_m, strict=True):
            heard = ~np.isnan(ranges)
            given = self.anchors_m[heard], ranges[heard], position[2]
            x = np.array([*given[0].mean(axis=0)[:2], 0])
            x[2] = -np.median(_residuals(x, *given))
            for loss in ("huber", "cauchy"):
                x = least_squares(
                    _residuals, x, bounds=bounds, loss=loss, f_scale=scale_m, args=given
                ).x
            position[:2] = x[:2]
        return found


def _residuals(x, anchors_m, range_m, height_m):
    return np.linalg.norm(anchors_m - [x[0], x[1], height_m], axis=1) + x[2] - range_m


def range_site(kind, seed, epochs=300):
    rng = np.random.default_rng([list(KINDS).index(kind), seed])
    length, count, noise_m, bias_m, blocked, detour_m, stretch = KINDS[kind]
    count = rng.integers(*count)
    size = rng.uniform(*length) * np.array([1, rng.uniform(0.35, 1)])
    turn = 2 * np.pi * (np.arange(count) + rng.uniform(-0.3, 0.3, count)) / count + np.pi / 4
    walls = np.column_stack([np.cos(turn), np.sin(turn)])
    walls *= size / 2 / np.abs(walls).max(axis=1, keepdims=True)
    walls[8::2] *= rng.uniform(0.2, 1, walls[8::2].shape)  # a large site has anchors inside too
    z = 2.6 - rng.choice([0.05, 2.2]) * rng.random(count)
    anchors = np.column_stack([walls, np.full(count, 1.2) if kind == "small array" else z])
    reach = size / 2 + 4 if kind == "small array" else size / 2 * rng.uniform(0.6, 1.05)
    tag = np.column_stack([rng.uniform(-reach, reach, (epochs, 2)), np.full(epochs, 1.2)])

    towards = tag[:, None] - anchors
    distance = np.linalg.norm(towards, axis=2)
    shape, farness = distance.shape, distance / distance.mean()
    # An antenna's delay differs from unit to unit, and with the direction at both ends.
    bearing, bias_m = np.arctan2(towards[..., 1], towards[..., 0]), rng.uniform(*bias_m)
    error = bias_m * (rng.standard_normal(count) + np.cos(2 * bearing + rng.uniform(0, 7, count)))
    error += bias_m * rng.random() * np.cos(bearing + rng.uniform(0, 7, (epochs, 1)))
    error += rng.uniform(*noise_m) * rng.standard_normal(shape)
    error += rng.random() * stretch * distance * rng.lognormal(0, 0.4, shape)
    late = rng.random(shape) < rng.uniform(*blocked) * farness ** rng.random()
    error += late * rng.uniform(*detour_m) * rng.lognormal(-0.3, rng.uniform(0.6, 1.2), shape)
    if kind == "rough hall":  # some anchors are not where the file says, so ranges are early too
        anchors = anchors + 0.1 * rng.standard_t(2, anchors.shape)
    lost = rng.random(shape) < rng.uniform(0, 0.3) * farness
    lost &= (~lost).sum(axis=1, keepdims=True) >= 5
    offset = rng.uniform(-50, 50, (epochs, 1))
    return RangeSite(anchors, np.where(lost, np.nan, distance + error + offset), tag)
