"""From raw CIR windows to an encoder's input. Training and the edge both call this.

Interpolation and the DFT are matrix products, which at these sizes are faster than an FFT.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Cir
from cirloc_shared.site import Radio

LEAD_TAPS = 4
"""The first path's rising edge lies at this tap of the features."""

_MARGIN = 4  # taps cut out on each side of the features, which interpolation needs
_NEAR = 18  # taps from which the rising edge is interpolated
_GRID = np.arange(-12, 13) / 8  # where it is interpolated, in taps from the first strong tap
_PHASES = 128  # the edge's time is rounded to this fraction of a tap
_WEAKEST = 0.12  # of the peak; a weaker first path cannot be told from the peak's side lobes
_SIDE_LOBE = 0.3  # of the next four taps' largest
_OVER_NOISE = 5.0
_CLIPPED = 3  # I and Q values that are all the largest
_TINY = np.float32(1e-30)


@dataclass(frozen=True, slots=True)
class Preparation:
    """The settings, which travel with a model.

    `first_path` moves t_CIR to the first path and aligns the window on it; `timing` finds the same
    time and makes no features; `paper` leaves t_CIR at the window's start.
    """

    kind: Literal["first_path", "timing", "paper"] = "first_path"


@dataclass(frozen=True, slots=True)
class Prepared:
    features: NDArray[np.float32]  # [window, *Preparer.shape]
    shift_taps: NDArray[np.float32]  # [window], what to add to the window's start to get t_CIR
    usable: NDArray[np.bool_]  # [window], false where a window holds no signal or is clipped


class Preparer:
    """Prepares one radio's windows. No result depends on a receiver's gain.

    The features are [tap, channel]. For `first_path`, with z the aligned window over its peak and
    without the first path's phase, the channels are sqrt|z| and the I and Q of z / sqrt|z|. For
    `paper` the one channel is each tap's absolute value, less the window's mean and over its
    standard deviation.
    """

    def __init__(self, settings: Preparation, radio: Radio) -> None:
        self.settings = settings
        span = min(96, max(16, radio.taps // 10 * 8))
        shapes = {"first_path": (span, 3), "timing": (0,), "paper": (radio.taps, 1)}
        self.shape: tuple[int, ...] = shapes[settings.kind]
        self._width = span + 2 * _MARGIN if settings.kind == "first_path" else _NEAR
        blocks = np.arange(radio.taps) * min(8, radio.taps // 4) // radio.taps
        member = blocks == np.arange(blocks[-1] + 1)[:, None]
        self._block_means = (member / member.sum(axis=1, keepdims=True)).astype(np.float32)
        lag = _GRID + LEAD_TAPS + _MARGIN - np.arange(_NEAR)[:, None]
        self._interpolate = (np.sinc(lag) * np.cos(np.pi * lag / 22) ** 2).astype(np.complex64)
        taps, turns = np.arange(self._width), 2j * np.pi * np.fft.fftfreq(self._width)
        self._dft = np.exp(-np.outer(taps, turns)).astype(np.complex64)
        self._inverse = np.exp(np.outer(turns, _MARGIN + np.arange(span))).astype(np.complex64)
        shifts = np.arange(_GRID[0] * _PHASES, _GRID[-1] * _PHASES + 1) / _PHASES
        self._ramps = np.exp(np.outer(shifts, turns)).astype(np.complex64)

    def __call__(self, cir: Cir) -> Prepared:
        """Prepare [window, tap, 2] taps of I and Q."""
        parts = np.ascontiguousarray(cir, np.float32)
        taps = parts.view(np.complex64)[..., 0]
        size = np.abs(taps).T.copy()  # numpy reduces far faster over the first axis
        peak, noise = size.max(axis=0), (self._block_means @ size).min(axis=0)
        usable = (peak > _OVER_NOISE * noise) & (peak < np.inf) & ~_clipped(parts)
        scale = np.divide(1, peak, out=np.zeros_like(peak), where=usable & (peak > _TINY))
        if self.settings.kind == "paper":
            return Prepared(_standardized(size, usable), np.zeros_like(peak), usable)
        first = _first_strong_tap(size, np.maximum(_WEAKEST * peak, _OVER_NOISE * noise))
        window = self._cut(taps, first)
        window *= scale[:, None]
        window[~usable] = 0
        steps = self._rising_edge(window)
        shift_taps = (first + _GRID[0] + steps / _PHASES).astype(np.float32)
        if self.settings.kind == "timing":
            return Prepared(np.empty((len(cir), 0), np.float32), shift_taps, usable)
        spectrum = window @ self._dft
        spectrum *= self._ramps.take(steps, axis=0)
        return Prepared(_compressed(spectrum @ self._inverse), shift_taps, usable)

    def _cut(self, taps: NDArray[np.complex64], first: NDArray[np.intp]) -> NDArray[np.complex64]:
        """Each window's taps from LEAD_TAPS + _MARGIN before `first`, padded with zeros."""
        (count, length), before = taps.shape, LEAD_TAPS + _MARGIN
        padded = np.zeros((count, length + self._width), np.complex64)
        padded[:, before : before + length] = taps
        strides = (padded.strides[0], padded.itemsize, padded.itemsize)
        cuts = np.ndarray((count, length, self._width), np.complex64, padded, strides=strides)
        window: NDArray[np.complex64] = cuts[np.arange(count), first]
        return window

    def _rising_edge(self, window: NDArray[np.complex64]) -> NDArray[np.intp]:
        """Where the first path reaches half of its height, in 1 / _PHASES taps along _GRID."""
        size = np.abs(window[:, :_NEAR] @ self._interpolate).T.copy()
        half = 0.5 * size.max(axis=0)
        after = np.maximum((size >= half).argmax(axis=0), 1)
        columns = np.arange(len(half))
        low, high = size[after - 1, columns], size[after, columns]
        part = np.maximum(half - low, 0) / np.maximum(high - low, half / 64 + _TINY)
        steps: NDArray[np.intp] = ((after - 1 + part) * (_PHASES / 8) + 0.5).astype(np.intp)
        return steps


def _clipped(cir: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Clipping lifts side lobes over the threshold, and so moves the first path by metres."""
    parts = np.abs(cir.reshape(len(cir), 2 * cir.shape[1]).T, order="C")
    clipped: NDArray[np.bool_] = (parts == parts.max(axis=0)).sum(0, np.uint16) >= _CLIPPED
    return clipped


def _first_strong_tap(size: NDArray[np.float32], least: NDArray[np.float32]) -> NDArray[np.intp]:
    """The first of [tap, window] magnitudes that reaches `least` and is no side lobe."""
    ahead = size.copy()
    for step in (1, 2, 1):
        ahead[:-step] = np.maximum(ahead[:-step], ahead[step:])
    first: NDArray[np.intp] = (size >= np.maximum(_SIDE_LOBE * ahead, least)).argmax(axis=0)
    return first


def _compressed(aligned: NDArray[np.complex64]) -> NDArray[np.float32]:
    pilot = aligned[:, LEAD_TAPS] + aligned[:, LEAD_TAPS + 1]
    size = np.abs(aligned)
    scale = 1 / (size.max(axis=1) + _TINY)
    aligned *= (pilot.conj() / (np.abs(pilot) + _TINY) * scale)[:, None]
    root = np.sqrt(size * scale[:, None] + _TINY)
    features = np.empty((*aligned.shape, 3), np.float32)
    features[..., 0] = root
    features[..., 1] = aligned.real / root
    features[..., 2] = aligned.imag / root
    return features


def _standardized(size: NDArray[np.float32], usable: NDArray[np.bool_]) -> NDArray[np.float32]:
    size[:, ~usable] = 0
    size -= size.mean(axis=0)
    size /= np.sqrt(np.square(size).mean(axis=0)) + _TINY
    return size.T[..., None]
