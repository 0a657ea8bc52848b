"""Tells the user of receivers whose signal is too strong."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.measurements import Measurements
from cirloc_shared.preparation import has_flat_peak
from cirloc_shared.site import Site

LEAST_FULL_SCALE = 31
"""That of six bits. Faint noise in whole numbers has a flat peak too, but a lower one."""
ADVICE = "lower the receiver's gain, or move the tag further away"


def clipped_counts(measurements: Measurements, site: Site) -> NDArray[np.int64]:
    """[receiver], how many of its windows are clipped."""
    flat = has_flat_peak(measurements.windows)
    windows = measurements.windows[flat]
    peak = np.abs(windows, dtype=np.float32).max(axis=(1, 2))
    loud = peak >= LEAST_FULL_SCALE if windows.dtype.kind == "i" else peak > 0
    return np.bincount(measurements.receiver[flat][loud], minlength=len(site.names))


def mostly_clipped(measurements: Measurements, site: Site) -> list[str]:
    """The names of the receivers that clip over half of their windows."""
    heard = np.bincount(measurements.receiver, minlength=len(site.names))
    return [site.names[i] for i in np.flatnonzero(clipped_counts(measurements, site) > heard / 2)]
