"""The paper's head: fully connected layers from all latents and times to a position."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

from cirloc_shared.geometry import Array, centred
from cirloc_training.card import Card
from cirloc_training.networks.layers import AllReceivers, PerReceiver, spread
from cirloc_training.networks.losses import distance_m, misfit_loss


@dataclass(frozen=True, slots=True)
class Estimate:
    """What a head makes of its bursts. Positions are relative to the frame's centre."""

    position: Array  # [burst, 3]
    evidence: list[Array]  # each [burst] and positive; the first is about the error in metres
    loss: Array | None  # [burst], where the truth was given


class Regressor(keras.Layer):
    def __init__(self, card: Card, widths: tuple[int, ...]) -> None:
        super().__init__(name="regressor")
        self._size_m, self._dims = card.frame.size_m, card.dims
        receivers = len(card.manifest.site.names)
        self.first = AllReceivers(receivers, card.latents + 2, widths[0], "first")
        self.hidden = [
            layers.Dense(units, "relu", kernel_initializer=spread(1.4)) for units in widths[1:]
        ]
        self.last = layers.Dense(card.dims, kernel_initializer=spread(0.1))

    def call(self, inputs: dict[str, Any]) -> tuple[Array, Array]:
        """A position [burst, 3], and the last hidden layer."""
        times = ops.clip(inputs["range_m"] / (self._size_m + 4), -5, 5)
        x = ops.stack([times, inputs["heard"]], axis=2)
        if "latents" in inputs:
            x = ops.concatenate([inputs["latents"], x], axis=2)
        x = ops.relu(self.first(x))
        for layer in self.hidden:
            x = layer(x)
        return ops.pad(self.last(x) * self._size_m, [(0, 0), (0, 3 - self._dims)]), x


class FingerprintHead(keras.Layer):
    """Needs no coordinates of receivers.

    Its evidence is a learned guess at its own error, and how far the arrival times are from those
    that the survey had at the estimated place. Nothing of that changes the position.
    """

    def __init__(self, card: Card) -> None:
        super().__init__(name="head")
        self._size_m = card.frame.size_m
        self.regressor = Regressor(card, (256, 256, 256))
        self.doubt = keras.Sequential([layers.Dense(32, "relu"), layers.Dense(1)])
        self.map = keras.Sequential([layers.Dense(64, "relu"), layers.Dense(32, "relu")])
        self.times = PerReceiver(len(card.manifest.site.names), 32, 2, 0.1, "times")

    def call(self, x: dict[str, Any], truth: Array | None = None) -> Estimate:
        position, hidden = self.regressor(x)
        log_error = ops.clip(self.doubt(ops.stop_gradient(hidden))[:, 0], -6, 4)
        heard = ops.transpose(x["heard"])
        place = self.map(ops.stop_gradient(position) * (2 / self._size_m))
        expected = self.times(ops.expand_dims(place, 0))
        misfit = ops.transpose(x["range_m"]) - expected[..., 0] * (self._size_m + 4)
        log_sigma = ops.clip(2 * expected[..., 1], -4, 3)
        weight = ops.exp(-2 * log_sigma) * heard
        squares = ops.square(centred(ops, misfit, weight, 0)) * weight
        surprise = ops.sum(squares, axis=0) / ops.maximum(ops.sum(heard, axis=0) - 1, 1)
        evidence = [ops.exp(log_error), surprise, ops.max(squares, axis=0), ops.sum(heard, axis=0)]
        if truth is None:
            return Estimate(position, evidence, None)
        error = distance_m(position, truth)
        laplace = log_error + ops.stop_gradient(error) * ops.exp(-log_error)
        loss = error + 0.02 * laplace + 0.05 * misfit_loss(misfit, log_sigma, heard)
        return Estimate(position, evidence, loss)
