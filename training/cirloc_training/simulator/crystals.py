"""Free-running clocks that wander as the crystals of DWM1000 modules do."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.simulator.settings import Crystals

PERIODS_S = np.geomspace(0.1, 300, 40)
"""Waves of these periods add up to a rate that walks at random, and can be read at any time."""
WALK_M2_PER_S3 = (0.25, 3.0)
"""With these, a straight line through two readings 1.3 s apart errs by 2 to 7 ns at the next."""
WARMING_PPM, WARMING_PERIOD_S = 1.25, (600.0, 1200.0)


class FreeClocks:
    """Each of `count` counters has its own origin, rate and wander."""

    def __init__(self, crystals: Crystals, count: int, bits: int, random: np.random.Generator):
        self.origin = random.integers(1 << min(bits, 62), size=count)  # [receiver], in ticks
        self.rate = random.uniform(-1e-6, 1e-6, count) * crystals.rate_ppm  # [receiver]
        least, most = WALK_M2_PER_S3
        walk = least * (most / least) ** random.random((count, 1))
        band = np.log(PERIODS_S[1] / PERIODS_S[0])
        period_s = PERIODS_S * np.exp(band * random.uniform(-0.5, 0.5, (count, len(PERIODS_S))))
        swing = np.sqrt(walk * band * period_s) / np.pi / LIGHT_M_PER_S
        swing = np.column_stack([swing, random.uniform(0, WARMING_PPM * 1e-6, count)])
        period_s = np.column_stack([period_s, random.uniform(*WARMING_PERIOD_S, count)])
        self._angular = 2 * np.pi / period_s  # [receiver, wave], as are the next two
        self._swing_s = crystals.wander * swing / self._angular
        self._phase = random.uniform(0, 2 * np.pi, period_s.shape)

    def ahead_s(
        self, receiver: NDArray[np.integer], time_s: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """How far these receivers' clocks are ahead at these times, apart from their origins."""
        angle = self._angular[receiver] * time_s[..., None] + self._phase[receiver]
        wander_s = (self._swing_s[receiver] * np.sin(angle)).sum(axis=-1)
        return np.asarray(self.rate[receiver] * time_s + wander_s)
