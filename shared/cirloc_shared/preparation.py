"""From raw CIR windows to an encoder's input. Training and the edge both call this."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import first_path, tones
from cirloc_shared.columns import Cir
from cirloc_shared.first_path import OVER_NOISE, TINY, WEAKEST, Aligner, Floats
from cirloc_shared.schema import OMIT_DEFAULT, require
from cirloc_shared.site import Radio

LEAD_TAPS = 4
"""The first path's rising edge lies at this tap of the `first_path` features."""
LINK_LEAD_TAPS, LINK_TAPS = 7, 24
"""The same for the `link` features, and how many taps they have."""
FACTS = 4
"""Numbers that describe a whole window, beside the `link` features."""
LEVEL_RANGE_DB = 40.0
"""A level so far from the site's usual one is given as -1 or 1."""
MAX_STRIDE = 16
SHORT_TAPS = 16
"""So short a window may hold no quiet tap, and is taken for a signal all the same."""

_CLIPPED = 3  # I and Q values that are all the largest


@dataclass(frozen=True, slots=True)
class Preparation:
    """The settings, which travel with a model.

    `link` and `first_path` move t_CIR to the first path and align the window on it. `timing`
    finds the same time and makes no features. `paper` leaves t_CIR at the window's start.
    """

    kind: Literal["link", "first_path", "timing", "paper"] = "first_path"
    # For `link`: so many taps are filtered down to one, and the usual peak in dB of one count.
    stride: int = field(default=1, metadata=OMIT_DEFAULT)
    level_db: float = field(default=0.0, metadata=OMIT_DEFAULT)

    def __post_init__(self) -> None:
        require(1 <= self.stride <= MAX_STRIDE, "stride", f"must be from 1 to {MAX_STRIDE}")

    def preparer(self, radio: Radio) -> "Preparer":
        if self.kind == "link":
            return LinkPreparer(radio.taps, self.stride, self.level_db)
        if self.kind == "paper":
            return PaperPreparer(radio.taps)
        span = min(96, max(16, radio.taps // 10 * 8))
        return FirstPathPreparer(radio.taps, span if self.kind == "first_path" else 0)


@dataclass(frozen=True, slots=True)
class Prepared:
    inputs: dict[str, Floats]  # by name, for the encoder; `features` is [window, *Preparer.shape]
    shift_taps: Floats  # [window], what to add to the window's start to get t_CIR
    usable: NDArray[np.bool_]  # [window], false where a window is of no use to the model

    @property
    def features(self) -> Floats:
        return self.inputs["features"]


class Preparer(Protocol):
    shape: tuple[int, ...]  # of one window's features: taps and channels

    def __call__(self, cir: Cir) -> Prepared:
        """Prepare [window, tap, 2] taps of I and Q."""


class LinkPreparer:
    """The default model's preparation, which brings the windows of any radio into one form.

    The features are those of `Aligner`. The `facts` [window, FACTS] lie between -1 and 1. They
    are the peak's level, the noise and the window's mean magnitude against that peak, and how
    many taps the window has before its first path. Only the first depends on a receiver's gain.
    A window is of no use if it is seen to hold nothing but noise.
    """

    def __init__(self, taps: int, stride: int, level_db: float) -> None:
        self.shape: tuple[int, ...] = (LINK_TAPS, 3)
        self._stride, self._level_db = stride, level_db
        self._decimate = None
        if stride > 1:
            lag = (np.arange(taps)[:, None] - np.arange(0, taps, stride)) / stride
            low_pass = np.sinc(lag) * np.cos(np.pi / 8 * lag.clip(-4, 4)) ** 2 / stride
            self._decimate, taps = low_pass.astype(np.complex64), lag.shape[1]
        self._block_means = first_path.block_means(taps, max(1, min(8, taps // 2)))
        self._align = Aligner(LINK_LEAD_TAPS, LINK_TAPS)

    def __call__(self, cir: Cir) -> Prepared:
        taps = np.array(cir, np.float32, order="C").view(np.complex64)[..., 0]
        if self._decimate is not None:
            taps = taps @ self._decimate
        size = np.abs(taps).T.copy()
        peak, blocks = size.max(axis=0), self._block_means @ size

        noisy = (blocks.min(axis=0) > tones.HARMLESS * peak).nonzero()[0]
        if len(noisy) and len(size) >= tones.LEAST_TAPS:
            rows, found = tones.find(taps[noisy], blocks[:, noisy].min(axis=0))
            if len(rows := noisy[rows]):
                taps[rows] -= found
                size[:, rows] = cleaned = np.abs(taps[rows]).T
                peak[rows], blocks[:, rows] = cleaned.max(axis=0), self._block_means @ cleaned

        noise = blocks.min(axis=0)
        if len(size) <= SHORT_TAPS:
            noise = np.minimum(noise, 0.99 * peak / OVER_NOISE)
        usable = (peak > OVER_NOISE * noise) & (peak > TINY) & (peak < np.inf)
        scale = np.divide(1, peak, out=np.zeros_like(peak), where=usable)
        first = first_path.first_strong_tap(size, np.maximum(WEAKEST * peak, OVER_NOISE * noise))
        edge_taps, features = self._align(taps, first, scale)

        facts = np.empty((FACTS, len(cir)), np.float32)
        facts[0] = (20 * np.log10(peak + TINY) - self._level_db) / LEVEL_RANGE_DB
        facts[1] = np.log10(noise * scale + 1e-4) / 1.5 + 1.4  # from -72 to -12 dB
        facts[2] = np.log10(blocks.mean(axis=0) * scale + 1e-4) + 1  # from -40 to 0 dB
        facts[3] = np.minimum(first, LINK_LEAD_TAPS) * (2 / LINK_LEAD_TAPS) - 1
        facts[:, ~usable] = 0
        inputs = {"features": features, "facts": facts.clip(-1, 1).T}
        return Prepared(inputs, edge_taps * self._stride, usable)


class FirstPathPreparer:
    """`span` taps of `Aligner`'s features, or none. Noise and clipped windows are of no use."""

    def __init__(self, taps: int, span: int) -> None:
        self.shape: tuple[int, ...] = (span, 3) if span else (0,)
        self._screen, self._align = _Screen(taps), Aligner(LEAD_TAPS, span)

    def __call__(self, cir: Cir) -> Prepared:
        taps, size, peak, noise, usable = self._screen(cir)
        scale = np.divide(1, peak, out=np.zeros_like(peak), where=usable & (peak > TINY))
        first = first_path.first_strong_tap(size, np.maximum(WEAKEST * peak, OVER_NOISE * noise))
        edge_taps, features = self._align(taps, first, scale)
        return Prepared({"features": features}, edge_taps, usable)


class PaperPreparer:
    """One channel: each tap's absolute value, less the window's mean, over its deviation."""

    def __init__(self, taps: int) -> None:
        self.shape: tuple[int, ...] = (taps, 1)
        self._screen = _Screen(taps)

    def __call__(self, cir: Cir) -> Prepared:
        _, size, peak, _, usable = self._screen(cir)
        size[:, ~usable] = 0
        size -= size.mean(axis=0)
        size /= np.sqrt(np.square(size).mean(axis=0)) + TINY
        return Prepared({"features": size.T[..., None]}, np.zeros_like(peak), usable)


class _Screen:
    def __init__(self, taps: int) -> None:
        self._block_means = first_path.block_means(taps, min(8, taps // 4))

    def __call__(self, cir: Cir) -> tuple[NDArray[Any], ...]:
        """Complex taps, their [tap, window] magnitudes, and each window's peak, noise and use."""
        parts = np.ascontiguousarray(cir, np.float32)
        taps = parts.view(np.complex64)[..., 0]
        size = np.abs(taps).T.copy()
        peak, noise = size.max(axis=0), (self._block_means @ size).min(axis=0)
        # Clipping lifts side lobes over the threshold, and so moves the first path by metres.
        usable = (peak > OVER_NOISE * noise) & (peak < np.inf) & ~has_flat_peak(parts)
        return taps, size, peak, noise, usable


def has_flat_peak(cir: Cir) -> NDArray[np.bool_]:
    """[window], whether several values are the largest, as they are when it is clipped."""
    parts = np.ascontiguousarray(cir, np.float32)
    values = np.abs(parts.reshape(len(cir), 2 * cir.shape[1]).T, order="C")
    return np.asarray((values == values.max(axis=0)).sum(0, np.uint16) >= _CLIPPED)
