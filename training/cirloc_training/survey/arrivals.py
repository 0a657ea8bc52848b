"""How well positions explain the first paths' arrival times."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.calibration import nan_median
from cirloc_shared.geometry import gauss_newton
from cirloc_training.ranges import Ranges
from cirloc_training.survey.track import Floats


@dataclass(frozen=True, slots=True)
class Arrivals:
    """A sample of the survey tag's bursts, in the order of time."""

    time_s: Floats  # [burst], UTC
    ranges: Ranges  # of the first paths
    receivers: Floats | None  # [receiver, 3]

    def __getitem__(self, rows: slice | NDArray[np.bool_] | NDArray[np.int64]) -> "Arrivals":
        return replace(self, time_s=self.time_s[rows], ranges=self.ranges[rows])

    def thinned(self, most: int) -> "Arrivals":
        return self[:: len(self.time_s) // most + 1]

    def residuals(self, position: Floats) -> Floats:
        """What [burst, 3] positions leave unexplained, with each receiver's delay left free."""
        ranges = self.ranges
        if self.receivers is not None:
            expected_m = ranges.distances_m(position, self.receivers)
        else:
            expected_m = np.take_along_axis(
                _smooth_fit(position, ranges.dense()), ranges.receiver, 1
            )
        excess = ranges.range_m - expected_m
        excess -= nan_median(ranges.by_receiver(excess), 1)[ranges.receiver]
        excess -= nan_median(excess, 1)[:, None]
        excess -= nan_median(ranges.by_receiver(excess), 1)[ranges.receiver]
        return excess

    def agreement(self, position: Floats, scale_m: float) -> Floats:
        """[burst], the soft count of the receivers that fit. It needs no calibration."""
        count: Floats = np.nansum(1 / (1 + (self.residuals(position) / scale_m) ** 2), axis=1)
        return count

    def likelihood(self, position: Floats, scale_m: float) -> tuple[Floats, Floats]:
        """Each burst's log likelihood per receiver, and [burst, slot] how late each path is.

        A path is on time or, if blocked, late by any amount, but hardly ever early. So the time of
        transmission is that of one of the earliest paths. The ranges must be calibrated.
        """
        assert self.receivers is not None
        distance_m = self.ranges.distances_m(position, self.receivers)
        excess = (self.ranges.range_m - distance_m).astype(np.float32)
        late = excess[:, None] - np.sort(excess, axis=1)[:, :3, None]
        clear = 1 / (1 + (late / np.float32(scale_m)) ** 2) ** 2
        each = np.log(clear + 0.03 * np.where(late > 0, 1, clear) + 1e-4)
        heard = np.sum(~np.isnan(late), axis=2)
        mean = np.where(heard, np.nansum(each, axis=2) / np.maximum(heard, 1), np.log(1e-4))
        best = np.arange(len(mean)), mean.argmax(axis=1)
        return mean[best], late[best].astype(np.float64)

    def fixes(self, start: Floats, scale_m: float) -> Floats:
        """Where the calibrated arrivals alone put the tag, searching from [burst, 3] `start`."""
        assert self.receivers is not None
        anchors = self.receivers[self.ranges.receiver]
        range_m, fix = np.nan_to_num(self.ranges.range_m), start
        for width_m in np.geomspace(3, scale_m, 10):
            late = self.likelihood(fix, width_m)[1]
            weight = np.nan_to_num(
                1 / (1 + (np.where(late < 0, 1 / 3, 1) * late / width_m) ** 2) ** 2
            )
            fix = gauss_newton(np, fix, anchors, range_m, weight, 2, 0.05)[0]
        return fix


def _smooth_fit(position: Floats, range_m: Floats) -> Floats:
    """Without the receivers' coordinates, all we know is that ranges vary smoothly with place."""
    known = ~np.isnan(position[:, 0])
    if not known.any():
        return np.full_like(range_m, np.nan)
    x, y = ((position[:, :2] - position[known, :2].mean(0)) / (position[known, :2].std(0) + 1)).T
    terms = np.stack([x**i * y**j for i in range(4) for j in range(4 - i)], axis=1)
    inside, values = terms[known], range_m[known]
    inverse = np.linalg.solve(inside.T @ inside + 1e-6 * np.eye(terms.shape[1]), inside.T)
    fit = np.tile(np.nan_to_num(nan_median(values, 0)), (len(values), 1))
    for limit_m in (30, 10, 3, 2, 1, 1):
        error = values - fit
        error = np.nan_to_num(error - nan_median(error, 1)[:, None])
        fit += inside @ (inverse @ error.clip(-limit_m, limit_m))
    fitted = np.full_like(range_m, np.nan)
    fitted[known] = fit
    return fitted
