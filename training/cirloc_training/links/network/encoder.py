"""The edge's part: one encoder that all receivers share, told which radio it listens to."""

import math

import keras
from keras import layers, ops

from cirloc_shared.geometry import Array
from cirloc_shared.preparation import LINK_LEAD_TAPS
from cirloc_training.networks.layers import Convolution, spread

WIDTHS = (128, 96, 64)
NEAR_TAPS = 2 * LINK_LEAD_TAPS
"""So many taps, which hold the first path's shape, pass the convolution by."""
ECHO_FROM_TAP = 4


class LinkEncoder(keras.Layer):
    """From a window's `features`, `facts` and `radio` to [window, latent], each from -1 to 1.

    Latent 0 is the window's level, as the facts give it. The network does not see that, so no
    other latent depends on a receiver's gain. A user's `trunk` replaces all but the last layer.
    """

    def __init__(self, latents: int, trunk: keras.Model | None) -> None:
        super().__init__(name="encoder")
        self.trunk = trunk
        if trunk is None:
            self.convolution = Convolution(16, 8, 4)
            self.hidden = [layers.Dense(n, "relu", kernel_initializer=spread(1.4)) for n in WIDTHS]
        self._latents = latents
        self.last = layers.Dense(max(1, latents - 1), kernel_initializer=spread(0.1))
        self.built = True

    def call(self, features: Array, facts: Array, radio: Array, training: bool = False) -> Array:
        level, facts = ops.split(facts, [1], axis=1)
        if self.trunk is None:
            # All that is concatenated lies within -1 and 1, since in int8 it shares one scale.
            echoes = ops.minimum(
                self.convolution(features[:, ECHO_FROM_TAP:], training=training), 1
            )
            x = ops.concatenate([_flat(echoes), _flat(features[:, :NEAR_TAPS]), facts, radio], 1)
            for layer in self.hidden:
                x = layer(x)
        else:
            x = self.trunk(features, training=training)
            x = ops.concatenate([x, facts, radio], axis=1)
        learned = ops.clip(self.last(x), -1, 1)
        return ops.concatenate([level, learned], axis=1)[:, : self._latents]


def _flat(x: Array) -> Array:
    return ops.reshape(x, (-1, math.prod(x.shape[1:])))
