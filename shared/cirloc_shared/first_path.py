"""Finds the first path in CIR windows, and aligns the windows on it.

Interpolation and the DFT are matrix products, which at these sizes are faster than an FFT.
Magnitudes are [tap, window], since numpy reduces far faster over the first axis.
"""

import numpy as np
from numpy.typing import NDArray

Taps = NDArray[np.complex64]
Floats = NDArray[np.float32]

OVER_NOISE = 5.0
"""A path must be so many times the noise's mean magnitude."""
WEAKEST = 0.12
"""Of the peak. A weaker first path cannot be told from the peak's side lobes."""
TINY = np.float32(1e-30)

_SIDE_LOBE = 0.3  # of the next four taps' largest
_MARGIN = 4  # taps cut out on each side of the aligned ones, which interpolation needs
_NEAR, _NEAR_LEAD = 18, 8  # taps from which the rising edge is interpolated; those before it
_GRID = np.arange(-12, 13) / 8  # where it is interpolated, in taps from the first strong tap
_PHASES = 128  # the edge's time is rounded to this fraction of a tap


def block_means(taps: int, blocks: int) -> Floats:
    """The [block, tap] matrix that averages each of `blocks` equal stretches of a window."""
    member = np.arange(taps) * blocks // taps == np.arange(blocks)[:, None]
    means: Floats = (member / member.sum(axis=1, keepdims=True)).astype(np.float32)
    return means


def first_strong_tap(size: Floats, least: Floats) -> NDArray[np.intp]:
    """The first of [tap, window] magnitudes that reaches `least` [window] and is no side lobe."""
    ahead = size.copy()
    for step in (1, 2, 1):
        ahead[:-step] = np.maximum(ahead[:-step], ahead[step:])
    first: NDArray[np.intp] = (size >= np.maximum(_SIDE_LOBE * ahead, least)).argmax(axis=0)
    return first


class Aligner:
    """Resamples windows to `span` taps, with the first path's rising edge at tap `lead` >= 4.

    With a `span` of 0 it only finds the edge.
    """

    def __init__(self, lead: int, span: int) -> None:
        self._lead, self._span = lead, span
        self._before = lead + _MARGIN
        self._near = slice(self._before - _NEAR_LEAD, self._before - _NEAR_LEAD + _NEAR)
        self._width = max(span + 2 * _MARGIN, self._near.stop)

        lag = _GRID + _NEAR_LEAD - np.arange(_NEAR)[:, None]
        self._interpolate = (np.sinc(lag) * np.cos(np.pi * lag / 22) ** 2).astype(np.complex64)
        taps, turns = np.arange(self._width), 2j * np.pi * np.fft.fftfreq(self._width)
        self._dft = np.exp(-np.outer(taps, turns)).astype(np.complex64)
        self._inverse = np.exp(np.outer(turns, _MARGIN + np.arange(span))).astype(np.complex64)
        shifts = np.arange(_GRID[0] * _PHASES, _GRID[-1] * _PHASES + 1) / _PHASES
        self._ramps = np.exp(np.outer(shifts, turns)).astype(np.complex64)

    def __call__(self, taps: Taps, first: NDArray[np.intp], scale: Floats) -> tuple[Floats, Floats]:
        """Where the edge lies in each of [window, tap], in taps, and [window, span, 3] features.

        `first` is each window's first strong tap, and `scale` is one over its peak, or 0 if it is
        of no use. With z the aligned window over its peak and without the first path's phase,
        the features are sqrt|z| and the I and Q of z / sqrt|z|.
        """
        window = self._cut(taps, first)
        window *= scale[:, None]
        window[scale == 0] = 0
        steps = self._rising_edge(window)
        edge_taps = (first + _GRID[0] + steps / _PHASES).astype(np.float32)
        if not self._span:
            return edge_taps, np.empty((len(taps), 0), np.float32)
        spectrum = window @ self._dft
        spectrum *= self._ramps.take(steps, axis=0)
        return edge_taps, self._compressed(spectrum @ self._inverse)

    def _cut(self, taps: Taps, first: NDArray[np.intp]) -> Taps:
        """Each window's taps around `first`, padded with zeros."""
        count, length = taps.shape
        padded = np.zeros((count, length + self._width), np.complex64)
        padded[:, self._before : self._before + length] = taps
        strides = (padded.strides[0], padded.itemsize, padded.itemsize)
        cuts = np.ndarray((count, length, self._width), np.complex64, padded, strides=strides)
        window: Taps = cuts[np.arange(count), first]
        return window

    def _rising_edge(self, window: Taps) -> NDArray[np.intp]:
        """Where the first path reaches half of its height, in 1 / _PHASES taps along _GRID."""
        size = np.abs(window[:, self._near] @ self._interpolate).T.copy()
        half = 0.5 * size.max(axis=0)
        after = np.maximum((size >= half).argmax(axis=0), 1)
        columns = np.arange(len(half))
        low, high = size[after - 1, columns], size[after, columns]
        part = np.maximum(half - low, 0) / np.maximum(high - low, half / 64 + TINY)
        steps: NDArray[np.intp] = ((after - 1 + part) * (_PHASES / 8) + 0.5).astype(np.intp)
        return steps

    def _compressed(self, aligned: Taps) -> Floats:
        pilot = aligned[:, self._lead] + aligned[:, self._lead + 1]
        size = np.abs(aligned)
        scale = 1 / (size.T.copy().max(axis=0) + TINY)
        aligned *= (pilot.conj() / (np.abs(pilot) + TINY) * scale)[:, None]
        root = np.sqrt(size * scale[:, None] + TINY)
        features = np.empty((*aligned.shape, 3), np.float32)
        features[..., 0] = root
        np.divide(aligned.real, root, out=features[..., 1])
        np.divide(aligned.imag, root, out=features[..., 2])
        return features
