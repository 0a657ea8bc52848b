"""Measures a site's radio from some of its windows, so that one encoder serves all radios."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.preparation import MAX_STRIDE, Preparation
from cirloc_shared.site import Radio
from cirloc_shared.timebase import LIGHT_M_PER_S

WINDOWS = 3000
"""More than these tell no more."""
LEAST_OVERSAMPLING = 1.2
"""Taps are thinned out as long as their rate stays so many times the bandwidth."""
BAND_EDGES = (0, 0.15, 0.25, 0.32, 0.37, 0.42, 0.46, 0.51)
"""In cycles a prepared tap. The power in these bands shows the pulse's shape."""


def describe_radio(radio: Radio, cir: NDArray[Any]) -> tuple[Preparation, tuple[float, ...]]:
    """The preparation that suits [window, tap, 2] taps, and the encoder's input `radio`.

    That input is the mean spectrum in six bands against the first, the length of a tap, and
    the length of a window. Each is scaled to lie between -1 and 1.
    """
    taps = np.ascontiguousarray(cir[:: len(cir) // WINDOWS + 1], np.float32).view(np.complex64)
    taps = taps[taps.any(axis=(1, 2)), :, 0].astype(np.complex128)
    if not len(taps):
        taps = np.eye(1, radio.taps, dtype=np.complex128)
    level_db = float(np.median(20 * np.log10(np.abs(taps).max(axis=1))))
    taps /= np.linalg.norm(taps, axis=1, keepdims=True)
    power = np.mean(np.abs(np.fft.fft(taps, max(512, radio.taps))) ** 2, axis=0)

    occupied = float(np.mean(power > power.max() / 4))
    occupied = radio.bandwidth_hz / radio.sample_rate_hz if radio.bandwidth_hz else occupied
    stride = max(1, min(int(1 / (occupied * LEAST_OVERSAMPLING)), radio.taps // 8, MAX_STRIDE))
    band = np.digitize(np.abs(np.fft.fftfreq(len(power))) * stride, BAND_EDGES)
    bands = np.array([power[band == each].mean() for each in range(1, len(BAND_EDGES))]) + 1e-12

    tap_m = LIGHT_M_PER_S / radio.sample_rate_hz * stride
    sizes = [np.log(tap_m) / 3, np.log(radio.taps / stride / 48) / 2]
    traits = np.append(np.log10(bands[1:] / bands[0]) / 2 + 0.3, sizes).clip(-1, 1)
    return Preparation("link", stride, round(level_db, 1)), tuple(traits.round(3).tolist())
