"""Training batches, with the faults and the variety that a survey lacks."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.preparation import LEAD_TAPS
from cirloc_training.calibration import ranges_m
from cirloc_training.card import Card
from cirloc_training.centralized.table import DESIGNS
from cirloc_training.examples import Examples

LOST_SHARE = 0.1  # of the windows
MISTIMED_SHARE = 0.1  # of the bursts, which have a receiver with a wrong time
JITTER_M = 0.15  # of the rough position, from which the second step starts
STRAY_SHARE, STRAY_M = 0.15, 0.7  # of the paper's labels, which are moved off the track
FADING = 1.5  # the most by which echoes' phases scatter, in radians
_POOL = 4096  # noise is drawn once, and each step takes a slice that starts at random
_SPOILED = 5  # bursts of each kind in a batch


class Augmenter:
    def __init__(self, card: Card, shape: tuple[int, ...], batch: int) -> None:
        self._card, self._shape = card, (batch, *shape)
        rng, windows = np.random.default_rng(card.seed), _POOL + batch * shape[0]
        self._paper, self._anchors = card.manifest.arch == "paper", card.manifest.site.positions
        # The paper's head has no geometry to lean on, so faults cost it more of its accuracy.
        self._harshness = 0.3 if self._paper else 1.0
        if self._paper:
            self._noise = rng.standard_normal(_POOL * 16 + math.prod(self._shape), np.float32)
        self._fading = None
        if card.manifest.preparation.kind == "first_path":
            self._fading = _fading(rng, windows, shape[1])

    def __call__(self, examples: Examples, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
        """The network's inputs for one step, and what only training adds to them.

        That is `truth`; `sound`, which is 0 for bursts that train the error radius alone;
        `jitter_m`, which moves the rough position; and `fading`, which multiplies the features.
        """
        inputs = examples.inputs() | {"truth": examples.position}
        if self._card.manifest.arch in DESIGNS:
            return inputs
        count, receivers = examples.heard.shape
        share = 3 * LOST_SHARE * self._harshness * rng.random((count, 1)) ** 2
        share[-_SPOILED:] = rng.uniform(0.4, 0.8, (_SPOILED, 1))
        heard = examples.heard & (rng.random((count, receivers)) >= share)
        enough = heard.sum(axis=1, keepdims=True) >= self._card.manifest.min_receivers
        heard = np.where(enough, heard, examples.heard)
        # The median that the times refer to moves as receivers come and go.
        range_m = examples.range_m + rng.normal(scale=self._harshness, size=(count, 1))
        mistimed = rng.random((count, receivers)) < MISTIMED_SHARE * self._harshness / receivers
        range_m += mistimed * rng.standard_cauchy((count, 1)).clip(-30, 30) * 3
        if self._paper:
            self._blur(inputs, range_m, rng)
        self._spoil(inputs, range_m, rng)
        jitter_m = rng.normal(scale=JITTER_M, size=(count, 3)) * [1, 1, self._card.dims == 3]
        drawn = {"heard": heard, "range_m": range_m * heard, "jitter_m": jitter_m}
        if self._fading is not None:
            start = rng.integers(_POOL)
            fading = self._fading[start : start + count * receivers]
            inputs["fading"] = fading.reshape(self._shape)
        return inputs | {name: values.astype(np.float32) for name, values in drawn.items()}

    def _blur(self, inputs: dict[str, Any], range_m: Any, rng: np.random.Generator) -> None:
        """Keep the paper's head from learning the track's lines, and putting every tag on one."""
        features, start = inputs["features"].astype(np.float32), rng.integers(_POOL * 16)
        noise = self._noise[start : start + features.size].reshape(self._shape)
        echo = np.arange(features.shape[2])[:, None] > features.argmax(axis=2, keepdims=True) + 1
        inputs["features"] = features + noise * (0.05 + np.float32(0.2) * echo * (features + 0.5))
        if self._anchors is not None:
            truth = inputs["truth"]
            strays = rng.random((len(truth), 1)) < STRAY_SHARE
            range_m -= ranges_m(truth, self._anchors)
            truth[:, :2] += strays * rng.normal(scale=STRAY_M, size=(len(truth), 2))
            range_m += ranges_m(truth, self._anchors)

    def _spoil(self, inputs: dict[str, Any], range_m: Any, rng: np.random.Generator) -> None:
        """Make the first bursts unlike the survey, so that the error radius learns of such."""
        features, truth = inputs["features"], inputs["truth"]
        inputs["sound"] = (np.arange(len(truth)) >= 2 * _SPOILED).astype(np.float32)
        size_m = np.exp(rng.uniform(-1, 2.5, (2, _SPOILED, 1)))
        wild, moved = slice(_SPOILED), slice(_SPOILED, 2 * _SPOILED)
        hit = rng.random(range_m[wild].shape) < rng.random((_SPOILED, 1))
        range_m[wild] += hit * rng.normal(size=hit.shape) * size_m[0]
        anchors = self._anchors
        if anchors is None:
            features[moved] = features[-_SPOILED:]
            return
        # A tag somewhere else, with echoes that are partly those of yet other places.
        delay_m = np.where(inputs["heard"], range_m - ranges_m(truth, anchors), np.inf)
        delay_m -= np.sort(delay_m, axis=1)[:, 1:2]
        donor = rng.integers(len(truth), size=hit.shape), np.arange(len(anchors))
        taken = (rng.random(hit.shape) < 2 * rng.random((_SPOILED, 1))) & (delay_m[donor] < np.inf)
        features[moved][taken] = features[donor][taken]
        delay_m = np.where(taken, delay_m[donor], np.nan_to_num(delay_m[moved], posinf=0))
        truth[moved, :2] += rng.normal(size=(_SPOILED, 2)) * size_m[1]
        range_m[moved] = ranges_m(truth[moved], anchors) + delay_m
        range_m[moved] -= np.median(range_m[moved], axis=1, keepdims=True)


def _fading(rng: np.random.Generator, windows: int, taps: int) -> NDArray[np.float32]:
    """[window, tap, 3]: the size, I and Q of a factor that is 1 at the first path.

    Echoes change their phase within centimetres. Turning them at random keeps a network from
    learning the survey's track by heart.
    """
    tap = np.arange(taps)
    smooth = np.exp(-0.5 * ((tap[:, None] - tap) / 1.5) ** 2)
    smooth /= np.linalg.norm(smooth, axis=0)
    size, phase = rng.normal(size=(2, windows, taps)) @ smooth
    depth = np.clip((tap - LEAD_TAPS - 2) / 6, 0, 1) * rng.random((windows, 1)) ** 2 * FADING
    factor = np.exp((0.15 * size + 1j * phase) * depth)
    return np.stack([np.abs(factor), factor.real, factor.imag], axis=2).astype(np.float32)
