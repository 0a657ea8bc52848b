"""The latest arrivals of the reference tags. A *path* leads from one of them to one receiver."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.calibration import nan_median, receiver_effects

LEAST_BURSTS, MOST_BURSTS = 5, 64
"""A path's level is the median of the tag's new bursts, made up with older ones if they are few."""
LEAST_HEARD = 3
NEEDED_PERIOD_S = 2.0
"""Each reference tag should blink at least so often. At twice that, it raises an alarm."""
SILENT_S = 15.0


class Levels(NamedTuple):
    """Both are [tag, receiver] in metres, and NaN for a path that has been heard too seldom."""

    level_m: NDArray[np.float64]  # how late the first path is, up to one constant for each tag
    error_m: NDArray[np.float64]  # its standard error


class TagArrivals:
    """One reference tag's. Times count only while most receivers work."""

    def __init__(self, receivers: int) -> None:
        self.new = 0  # bursts since the levels were last taken
        self._late_m = np.empty((0, receivers))  # [burst, receiver]
        self._heard_s = 0.0
        self._gaps_s = deque[float](maxlen=3)

    def add(self, late_m: NDArray[np.float64], now_s: float) -> None:
        """`late_m` is [burst, receiver], with NaN where the burst was not heard."""
        if len(self._late_m) and now_s > self._heard_s:
            self._gaps_s.append(now_s - self._heard_s)
        self._late_m = np.concatenate([self._late_m, late_m])[-MOST_BURSTS:]
        self._heard_s, self.new = now_s, self.new + len(late_m)

    def is_due(self, now_s: float) -> bool:
        """Whether its next burst is worth waiting for."""
        return not self.new and now_s - self._heard_s < 2 * min(self._gaps_s, default=0)

    def problem(self, now_s: float) -> str | None:
        if len(self._gaps_s) >= 2 and min(self._gaps_s) > 2 * NEEDED_PERIOD_S:
            return f"blinks only every {min(self._gaps_s):.0f} s"
        return "is not heard" if now_s - self._heard_s > SILENT_S else None

    def take(self, drift_m: NDArray[np.float64]) -> Levels:
        """Its row of the levels, beyond the drift that is known."""
        levels, count = Levels(*np.full((2, len(drift_m)), np.nan)), max(self.new, LEAST_BURSTS)
        if not self.new:
            return levels
        paths = np.flatnonzero(np.isfinite(self._late_m).any(axis=0))  # few, in a large site
        late_m = self._late_m[:, paths] - drift_m[paths]
        self.new, heard = 0, np.isfinite(late_m[-count:]).sum(axis=0)
        level_m = receiver_effects(late_m[-count:])
        # For Gaussian noise, the median change from burst to burst is 0.95 sigma, whatever steps
        # there are; and the standard error of a median is 1.25 sigma / sqrt(count).
        sigma_m = nan_median(np.abs(centred(np.diff(late_m, axis=0))), 0) / 0.95
        error_m = 1.25 * sigma_m / np.sqrt(np.maximum(heard, 1))
        known = (heard >= LEAST_HEARD) & np.isfinite(error_m)
        levels.level_m[paths[known]], levels.error_m[paths[known]] = level_m[known], error_m[known]
        return levels


def centred(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each row, less its median."""
    return values - nan_median(values, 1)[:, None]
