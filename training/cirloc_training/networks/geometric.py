"""The default head: a first guess, then learned corrections to the TDoA equations.

1. Fully connected layers give a first position.
2. Latent 0 corrects each arrival time, latent 1 weights it, and one Gauss-Newton step follows.
3. A small network for each receiver sees that position, its latents and its misfit. It corrects
   time and weight again, and the direction too: a blocked path's echo acts as a receiver that
   stands somewhere else. A second step follows.

Arrays are [receiver, burst] here, along which sums and products are fastest.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from cirloc_shared.geometry import Array, centred, least_squares, linearize
from cirloc_training.card import Card
from cirloc_training.networks.fingerprint import Estimate, Regressor
from cirloc_training.networks.layers import PerReceiver
from cirloc_training.networks.losses import distance_m, misfit_loss, robust

_WAVES = 12
# Ground and ceiling echoes make the timing error ripple with distance, others with place.
_RANGE_WAVES = np.geomspace(0.2, 2.8, _WAVES, dtype=np.float32)  # radians a metre
_PLACE_WAVES = np.geomspace(0.2, 1.4, _WAVES) * np.exp(2.4j * np.arange(_WAVES))
_WIDTH = 48
_LINK_WEIGHT = 0.06  # of the single receivers' timing in the loss, beside the positions' metres


class Corrector(keras.Layer):
    """Step 3's networks. They give a time, a log sigma and a slope along each coordinate."""

    def __init__(self, card: Card) -> None:
        super().__init__(name="corrector")
        receivers, self._size_m = len(card.manifest.site.names), card.frame.size_m
        inputs = max(card.latents, 1) + 5 + 4 * _WAVES
        self.first = PerReceiver(receivers, inputs, _WIDTH, 1.4, "first")
        self.second = PerReceiver(receivers, _WIDTH, _WIDTH, 1.4, "second")
        self.last = PerReceiver(receivers, _WIDTH, 2 + card.dims, 0.1, "last")

    def call(self, latents: Array, position: Array, distance: Array, misfit: Array) -> Array:
        waves = np.array([_PLACE_WAVES.real, _PLACE_WAVES.imag, np.zeros(_WAVES)], np.float32)
        place = ops.concatenate([position / self._size_m, *_waves(ops.matmul(position, waves))], 1)
        misfits = [misfit * ops.rsqrt(0.25 + misfit * misfit), ops.clip(misfit / 5, -4, 4)]
        parts = [
            latents,
            ops.stack(misfits, axis=2),
            ops.tile(ops.expand_dims(place, 0), (distance.shape[0], 1, 1)),
            *_waves(ops.expand_dims(distance, 2) * _RANGE_WAVES),
        ]
        x = ops.relu(self.first(ops.concatenate(parts, axis=2)))
        return ops.transpose(self.last(ops.relu(self.second(x))), (2, 0, 1))


def _waves(phase: Array) -> list[Array]:
    return [ops.sin(phase), ops.cos(phase)]


class GeometricHead(keras.Layer):
    def __init__(self, card: Card) -> None:
        super().__init__(name="head")
        anchors = (np.array(card.manifest.site.positions) - card.frame.centre).astype(np.float32)
        self._anchors, self._dims = [anchors[:, i : i + 1] for i in range(3)], card.dims
        self._latents = card.latents
        self.regressor = Regressor(card, (128, 128))
        self.corrector = Corrector(card)

    def call(self, x: dict[str, Any], truth: Array | None = None) -> Estimate:
        guess, _ = self.regressor(x)
        heard = ops.transpose(x["heard"])
        latents = ops.transpose(x["latents"], (1, 0, 2)) if "latents" in x else heard[..., None]
        # `heard - 1` is zero where it counts. TFLite would fold `0 * heard` to a fixed batch size.
        delay, doubt = (latents[..., i] if i < self._latents else heard - 1 for i in (0, 1))
        range_m, log_sigma = ops.transpose(x["range_m"]) - delay, 1.2 * doubt - 0.3
        start = ops.stop_gradient(guess)
        rough, rough_weight = self._rough_step(start, range_m, ops.exp(-2 * log_sigma) * heard)

        start = ops.stop_gradient(rough) + x.get("jitter_m", 0.0)
        distance, slopes = self._linearize(start)
        misfit = ops.stop_gradient(centred(ops, range_m - distance, rough_weight, 0)) * heard
        out = self.corrector(latents, start, distance, misfit)
        misfit = range_m - distance - out[0] * (0.3 + ops.stop_gradient(ops.exp(log_sigma)))
        fine_sigma = 5 * ops.tanh((log_sigma + out[1]) / 5) - 0.3
        slopes = [slope + out[2 + i] for i, slope in enumerate(slopes)]
        prior = ops.exp(-2 * fine_sigma) * heard
        position, weight, evidence = self._fine_step(
            start, slopes, misfit, prior, ops.sum(heard, 0)
        )
        evidence += [ops.sum(each, axis=0) for each in (rough_weight, prior, weight)]
        pairs = (position, guess), (position, start), (rough, guess)
        evidence += [distance_m(*pair) for pair in pairs]
        if truth is None:
            return Estimate(position, evidence, None)

        earlier = distance_m(guess, truth) + distance_m(rough, truth)
        links = misfit_loss(range_m - self._linearize(truth)[0], log_sigma, heard)
        links += misfit_loss(
            misfit - _along(slopes, _coordinates(truth - start)), fine_sigma, heard
        )
        loss = distance_m(position, truth) + 0.3 * earlier + _LINK_WEIGHT * links
        return Estimate(position, evidence, loss)

    def _rough_step(self, start: Array, range_m: Array, weight: Array) -> tuple[Array, Array]:
        """Step 2's position, and the weights that it used."""
        distance, slopes = self._linearize(start)
        misfit = centred(ops, range_m - distance, weight, 0)
        weight = robust(weight, misfit * ops.rsqrt(1 + 0.1 * weight))  # `start` is off too
        step = least_squares(ops, slopes, misfit, weight, [2.0] * self._dims, 0)
        return self._moved(start, step.move), weight

    def _fine_step(
        self, start: Array, slopes: list[Array], misfit: Array, prior: Array, count: Array
    ) -> tuple[Array, Array, list[Array]]:
        """Step 3's position, solved again with outliers weighted down; its weights; its fit."""
        weight = prior
        for _ in range(2):
            step = least_squares(ops, slopes, misfit, weight, [1.0] * self._dims, 0)
            left = centred(ops, misfit - _along(slopes, step.move), weight, 0)
            weight = robust(prior, left)
        surprise = ops.sum(left * left * weight, axis=0) / ops.maximum(count - self._dims - 1, 1)
        sigma_m = ops.sqrt(step.variance[0] * (0.3 + surprise))
        worst = ops.max(left * left * prior, axis=0)
        return self._moved(start, step.move), weight, [sigma_m, surprise, count, worst]

    def _linearize(self, position: Array) -> tuple[Array, list[Array]]:
        return linearize(ops, _coordinates(position), self._anchors, self._dims)

    def _moved(self, position: Array, move: tuple[Array, ...]) -> Array:
        move = ops.transpose(ops.concatenate(move, axis=0))
        return position + ops.pad(move, [(0, 0), (0, 3 - self._dims)])


def _coordinates(position: Array) -> list[Array]:
    """[burst, 3] as three [1, burst]."""
    return list(ops.split(ops.transpose(position), 3))


def _along(slopes: list[Array], move: Any) -> Array:
    terms = [slope * each for slope, each in zip(slopes, move, strict=False)]
    return sum(terms[1:], terms[0])
