"""The error radius: learned from a head's evidence, and larger away from the survey."""

import keras
import numpy as np
from keras import layers, ops

from cirloc_shared.geometry import Array
from cirloc_training.card import Card
from cirloc_training.networks.layers import spread

COVERAGE = 0.95
MARGIN_M = 0.3
"""Further from the survey than this, the error radius grows by OUTSIDE_RATE metres a metre."""
OUTSIDE_RATE = 2.0


class Doubt(keras.Layer):
    """From a head's evidence to the logarithm of an error radius. It moves no position."""

    def __init__(self) -> None:
        super().__init__(name="doubt")
        hidden = [layers.Dense(32, "relu", kernel_initializer=spread(1.0)) for _ in range(2)]
        self.network = keras.Sequential([*hidden, layers.Dense(1, kernel_initializer=spread(0.1))])

    def call(self, evidence: Array) -> Array:
        logs = ops.log(ops.stop_gradient(evidence) + 0.01)
        return ops.clip(logs[:, 0] + self.network(logs / 2)[:, 0], -6, 6)

    def radius_m(self, evidence: Array) -> Array:
        """Large radii are doubled: training has shown only a few of the ways to go wrong."""
        radius_m = ops.exp(self(evidence))
        return radius_m + ops.relu(radius_m - 0.3)


def quantile_loss(log_radius: Array, error_m: Array) -> Array:
    """Least where COVERAGE of the errors lie within the radius, and no large one far beyond it."""
    excess = ops.log(ops.stop_gradient(error_m)) - log_radius
    wrong = ops.cast(error_m > 0.7, "float32") * ops.relu(excess - 0.5)
    return ops.maximum(COVERAGE * excess, (COVERAGE - 1) * excess) + 10 * wrong


def outside_m(card: Card, position: Array) -> Array:
    """What is added to the radius of [burst, 3] positions that are relative to the frame."""
    centre, xy = np.array(card.frame.centre[:2], np.float32), position[:, :2]
    low, high = np.array(card.manifest.area, np.float32)[:, :2] - centre
    beyond = ops.max(ops.maximum(low - xy, xy - high), axis=1)
    if card.landmarks:
        x, y = (np.array(card.landmarks, np.float32) - centre).T
        squares = ops.square(xy[:, :1] - x) + ops.square(xy[:, 1:] - y)
        beyond = ops.maximum(beyond, ops.sqrt(ops.min(squares, axis=1)) - card.reach_m)
    return OUTSIDE_RATE * ops.relu(beyond - MARGIN_M)
