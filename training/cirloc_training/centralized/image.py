"""The correlation image of the CIR paper (sections 4.1, 4.2 and 5.3), and its ablations (6.4)."""

from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cirloc_shared.recording import Measurements
from cirloc_shared.site import Radio
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase

ImageKind = Literal["padded", "timing", "stacked"]
"""The image itself; ones in place of the CIRs; the CIRs with no timing and no padding."""

STEPS = 100
"""Windows are placed to this fraction of a tap."""
_REACH = 10

# Resampling by STEPS, shifting and decimating touches one phase of the low-pass filter only.
_LAGS = np.arange(-_REACH * STEPS, (_REACH + 1) * STEPS) / STEPS
_KAISER = np.pad(np.kaiser(2 * _REACH * STEPS + 1, 5.0), (0, STEPS - 1))
_PHASES = (np.sinc(_LAGS) * _KAISER).reshape(-1, STEPS).T.astype(np.float32)


def image_shape(radio: Radio, receivers: int, kind: ImageKind) -> tuple[int, int, int]:
    return receivers, radio.taps * (1 if kind == "stacked" else 2), 2


def correlation_image(
    measurements: Measurements,
    radio: Radio,
    offset_s: NDArray[np.float64],
    kind: ImageKind = "padded",
) -> NDArray[np.float32]:
    """[burst, receiver, column, 2] from 0 to 1: the absolute I and Q on a common time axis.

    `offset_s` [receiver] is taken off each window's start. The median window lies in the middle,
    and a receiver that heard nothing has a row of zeros.
    """
    heard, taps = measurements.heard, radio.taps
    windows = measurements.cir.transpose(0, 1, 3, 2).astype(np.float32)  # taps last, for speed
    if kind == "stacked":
        return _scaled(windows, heard).transpose(0, 1, 3, 2)
    base = TimeBase.of(radio)
    start_m = base.relative_m(measurements.dense(measurements.counters(base)), heard, offset_s)
    start = (start_m * (radio.sample_rate_hz / LIGHT_M_PER_S) + taps / 2).clip(-taps, 2 * taps)
    column, fraction = np.divmod(np.rint(start * STEPS).astype(np.int64), STEPS)
    if kind == "timing":
        values = np.ones_like(windows) * heard[..., None, None]
    else:
        padded = np.pad(windows, [(0, 0)] * 3 + [(_REACH, _REACH)])
        delayed = sliding_window_view(padded, taps, axis=3)
        values = _scaled(np.einsum("brclt,brl->brct", delayed, _PHASES[fraction]), heard)
    canvas = np.zeros((*heard.shape, 2, 4 * taps), np.float32)
    burst, receiver = np.indices(heard.shape)
    places = sliding_window_view(canvas, taps, axis=3, writeable=True)
    places[burst, receiver, :, column + taps] = values
    return np.ascontiguousarray(canvas[..., taps : 3 * taps].transpose(0, 1, 3, 2))


def _scaled(windows: NDArray[np.float32], heard: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Absolute values of [burst, receiver, 2, tap], from 0 to 1 over each burst's I, and its Q."""
    size, there = np.abs(windows), heard[..., None, None]
    size -= np.where(there, size.min(axis=3, keepdims=True), np.inf).min(axis=1, keepdims=True)
    size = np.where(there, size, 0)
    scaled: NDArray[np.float32] = size / np.maximum(size.max(axis=(1, 3), keepdims=True), 1e-30)
    return scaled
