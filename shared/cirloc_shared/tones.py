"""Finds a DC offset or an interfering tone in CIR windows."""

import numpy as np

from cirloc_shared.first_path import Floats, Taps

LEAST_TAPS = 24
"""A shorter window has too few quiet taps to show a tone."""
HARMLESS = 0.04
"""Of the peak. A weaker tone does not move the first path."""

_COHERENCE = 0.7  # of the quiet taps with the tone; noise alone reaches about 0.45
_STEPS = 8  # frequencies that are tried, for each tap


def find(taps: Taps, floor: Floats) -> Taps:
    """The tone in each of [window, tap], or zeros where there is none.

    `floor` [window] is the magnitude of the quietest stretch. The tone is the strongest line in
    the spectrum of the taps near that floor, if it explains most of them.
    """
    size = np.abs(taps)
    quiet = size < 2 * floor[:, None]
    length = _STEPS * taps.shape[1]
    spectrum = np.fft.fft(taps * quiet, length, norm="forward")  # with a norm, it stays in float32
    line = np.abs(spectrum).argmax(axis=1)
    total = spectrum[np.arange(len(taps)), line] * length
    total *= np.abs(total) > _COHERENCE * (size * quiet).sum(axis=1)
    amplitude = (total / np.maximum(quiet.sum(axis=1), 1)).astype(np.complex64)
    turns = np.exp(2j * np.pi / length * np.arange(length)).astype(np.complex64)
    tone: Taps = amplitude[:, None] * turns[np.outer(line, np.arange(taps.shape[1])) % length]
    return tone
