"""The delay and the noise of each path from a beacon to a receiver."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.calibration import Calibration, nan_median
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site
from cirloc_shared.timebase import LIGHT_M_PER_S

Floats = NDArray[np.float64]

NOISE_TAPS, LEAST_NOISE_M = 0.15, 0.01
"""A path's noise is taken to be the first until it has been learned, and never under the second."""
UNSURVEYED_TAPS, NO_COORDINATES_M = 2.0, 30.0
"""By about so much, a path's delay differs from the straight line's, or from the tag's others."""
SURVEYED_BURSTS, MEMORY_BURSTS = 30, 100
"""A bundle's delay counts as so many bursts, and no more than the second number are averaged."""
NOISE_GAIN = 0.05
LATE_PULL, EARLY_PULL = 0.1, 0.15
"""In standard deviations: how hard a delay is drawn back to where it began.

Beacons cannot tell a clock's offset from a delay of all its paths. This settles it for the fewest
changes, and in a tie for paths that have become late, as blocked ones do.
"""


class BeaconPaths:
    """All arrays are [reference tag, receiver]. Delays are known up to a constant for each tag."""

    def __init__(self, site: Site, surveyed_m: Floats | None = None) -> None:
        """Where `surveyed_m` is NaN or not given, the straight line's delay is the start."""
        if not site.reference_tags:
            raise CirlocError("free clocks need beacons: add [[reference_tags]] to the site file")
        places = np.array([tag.position for tag in site.reference_tags])
        straight_m = np.zeros((len(places), len(site.receivers)))
        if site.positions is not None:
            straight_m = np.linalg.norm(places[:, None] - site.positions, axis=2)
        if surveyed_m is None:
            surveyed_m = np.full(straight_m.shape, np.nan)
        surveyed = ~np.isnan(surveyed_m)
        straight_m += np.nan_to_num(nan_median(surveyed_m - straight_m, 1))[:, None]
        self._first_m = np.where(surveyed, surveyed_m, straight_m)
        self.delay_m = self._first_m.copy()
        tap_m = LIGHT_M_PER_S / site.radio.sample_rate_hz
        unsurveyed_m = NO_COORDINATES_M if site.positions is None else UNSURVEYED_TAPS * tap_m
        self.variance = np.where(surveyed, NOISE_TAPS * tap_m, unsurveyed_m) ** 2
        self._bursts = np.where(surveyed, SURVEYED_BURSTS, 3)

    @classmethod
    def of(cls, site: Site, calibration: Calibration) -> "BeaconPaths":
        """With these, site time keeps the timing offsets that `calibration` takes off."""
        return cls(site, calibration.baselines(site) + calibration.offsets(site) * LIGHT_M_PER_S)

    @property
    def change_m(self) -> Floats:
        return self.delay_m - self._first_m

    def learn(self, tag: int, receiver: NDArray[np.intp], late_m: Floats, variance: Floats) -> None:
        """These links were `late_m` late. `variance` is what the filter expected of that."""
        at = tag, receiver
        noise, deviation_m = self.variance[at], np.sqrt(variance)
        sigmas = (late_m / deviation_m).clip(-2.5, 2.5)
        own_share = noise / variance  # the rest is the clocks' doubt
        pull = np.where(self.delay_m[at] > self._first_m[at], LATE_PULL, -EARLY_PULL)
        self.delay_m[at] += (sigmas - pull) * deviation_m * own_share / self._bursts[at]
        gain = np.maximum(NOISE_GAIN, 1 / self._bursts[at]) * own_share
        self.variance[at] = np.maximum(noise * (1 + gain * (sigmas**2 - 1)), LEAST_NOISE_M**2)
        self._bursts[at] = np.minimum(self._bursts[at] + 1, MEMORY_BURSTS)
