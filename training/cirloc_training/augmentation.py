"""Training batches, with the faults and the variety that a survey lacks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.preparation import LEAD_TAPS
from cirloc_training.card import Card
from cirloc_training.centralized.table import DESIGNS
from cirloc_training.examples import Examples

LOST_SHARE = 0.1
MISTIMED_SHARE = 0.05
JITTER_M = 0.15
_POOL = 4096


class Augmenter:
    def __init__(self, card: Card, shape: tuple[int, ...], batch: int) -> None:
        self._card, self._shape = card, (batch, *shape)
        rng, windows = np.random.default_rng(card.seed), _POOL + batch * shape[0]
        self._fading = None
        if card.manifest.preparation.kind == "first_path":
            self._fading = _fading(rng, windows, shape[1])

    def __call__(self, examples: Examples, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
        """The network's inputs for one step, with `truth`."""
        inputs = examples.inputs() | {"truth": examples.position}
        if self._card.manifest.arch in DESIGNS:
            return inputs
        count, receivers = examples.heard.shape
        share = 3 * LOST_SHARE * rng.random((count, 1)) ** 2
        heard = examples.heard & (rng.random((count, receivers)) >= share)
        enough = heard.sum(axis=1, keepdims=True) >= self._card.manifest.min_receivers
        heard = np.where(enough, heard, examples.heard)
        # The median that the times refer to moves as receivers come and go.
        range_m = examples.range_m + rng.normal(size=(count, 1))
        mistimed = rng.random((count, receivers)) < MISTIMED_SHARE / receivers
        range_m += mistimed * rng.standard_cauchy((count, 1)).clip(-30, 30) * 3
        jitter_m = rng.normal(scale=JITTER_M, size=(count, 3)) * [1, 1, self._card.dims == 3]
        drawn = {"heard": heard, "range_m": range_m * heard, "jitter_m": jitter_m}
        if self._fading is not None:
            start = rng.integers(_POOL)
            fading = self._fading[start : start + count * receivers]
            inputs["fading"] = fading.reshape(self._shape)
        return inputs | {name: values.astype(np.float32) for name, values in drawn.items()}


def _fading(rng: np.random.Generator, windows: int, taps: int) -> NDArray[np.float32]:
    """[window, tap, 3]: the size, I and Q of a factor that is 1 at the first path.

    Echoes change their phase within centimetres. Turning them at random keeps a network from
    learning the survey's track by heart.
    """
    tap = np.arange(taps)
    smooth = np.exp(-0.5 * ((tap[:, None] - tap) / 1.5) ** 2)
    smooth /= np.linalg.norm(smooth, axis=0)
    size, phase = rng.normal(size=(2, windows, taps)) @ smooth
    depth = np.clip((tap - LEAD_TAPS - 2) / 6, 0, 1) * rng.random((windows, 1)) * 1.5
    factor = np.exp((0.15 * size + 1j * phase) * depth)
    return np.stack([np.abs(factor), factor.real, factor.imag], axis=2).astype(np.float32)
