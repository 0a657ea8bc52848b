"""Finds a DC offset or an interfering tone in CIR windows."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.first_path import Floats, Taps

LEAST_TAPS = 24
"""A shorter window has too few quiet taps to show a tone."""
HARMLESS = 0.04
"""Of the peak. A weaker tone does not move the first path."""

_COHERENCE = 0.7  # of the quiet taps with the tone; noise alone reaches about 0.45
_STEPS = 8  # frequencies that are tried, for each tap
_ROUGH_STEPS, _ROUGH_COHERENCE = 2, 0.6  # a first look; between its steps, a line loses a tenth


def find(taps: Taps, floor: Floats) -> tuple[NDArray[np.intp], Taps]:
    """Which of [window, tap] have a tone, and those tones.

    `floor` [window] is the magnitude of the quietest stretch. The tone is the strongest line in
    the spectrum of the taps near that floor, if it explains most of them.
    """
    size, count = np.abs(taps), taps.shape[1]
    quiet = size < 2 * floor[:, None]
    taps, total = taps * quiet, (size * quiet).sum(axis=1)
    rough = np.abs(_spectrum(taps, _ROUGH_STEPS)).max(axis=1)
    rows = np.flatnonzero(rough > _ROUGH_COHERENCE * total)
    if not len(rows):
        return rows, taps[:0]
    spectrum = _spectrum(taps[rows], _STEPS)
    line = np.abs(spectrum).argmax(axis=1)
    strength = spectrum[np.arange(len(rows)), line]
    found = np.abs(strength) > _COHERENCE * total[rows]
    amplitude = strength[found] / quiet[rows[found]].sum(axis=1)
    turns = np.outer(line[found], np.arange(count)) / (_STEPS * count)
    return rows[found], (amplitude[:, None] * np.exp(2j * np.pi * turns)).astype(np.complex64)


def _spectrum(taps: Taps, steps: int) -> Taps:
    """Without a norm, numpy would work in double precision."""
    length = steps * taps.shape[1]
    return np.asarray(np.fft.fft(taps, length, norm="forward") * np.float32(length))
