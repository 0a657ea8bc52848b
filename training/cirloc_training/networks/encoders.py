"""The edges' part of the network: a trunk that all receivers share, then each one's own layer."""

import json
import math
from dataclasses import replace
from typing import Any

import keras
from keras import layers, ops

from cirloc_shared.errors import CirlocError
from cirloc_shared.geometry import Array
from cirloc_training.card import Card
from cirloc_training.networks.layers import Convolution, PerReceiver, spread

LATENT_LIMIT = 3.0
"""All latents lie within this, so that one int8 scale suits them all."""

_NEAR_TAPS = 12


def default_trunk(shape: tuple[int, ...]) -> keras.Model:
    """A convolution over the echoes, beside the taps around the first path as they are."""
    features = keras.Input(shape)
    echoes = _flat(Convolution(32, 8, 4)(features))
    near = _flat(features[:, :_NEAR_TAPS])
    x = layers.Concatenate()([echoes, near])
    for units in (128, 96):
        x = layers.Dense(units, "relu", kernel_initializer=spread(1.4))(x)
    return keras.Model(features, x)


def paper_trunk(shape: tuple[int, ...]) -> keras.Model:
    x = features = keras.Input(shape)
    for filters, taps, stride in ((24, 8, 3), (32, 2, 2)):
        x = Convolution(filters, min(taps, x.shape[1]), stride)(x)
    x = layers.Dense(96, "relu", kernel_initializer=spread(1.4))(_flat(x))
    return keras.Model(features, x)


def _flat(x: Array) -> Array:
    """`Flatten` would compute the batch size, which keeps TFLite from its fastest kernels."""
    return ops.reshape(x, (-1, math.prod(x.shape[1:])))


def build_trunk(encoder: Any, shape: tuple[int, ...], card: Card) -> tuple[keras.Model, Card]:
    """A user's encoder for features of `shape`, and `card` with its latents and description."""
    keras.backend.clear_session()  # else the layers' names, and so the card, differ each time
    trunk = encoder(shape)
    description = json.dumps(keras.saving.serialize_keras_object(trunk))
    latents = user_trunk(description, shape)(keras.Input(shape)).shape[-1]
    return trunk, replace(card, latents=latents, encoder=description)


def user_trunk(description: str, shape: tuple[int, ...]) -> keras.Model:
    """Rebuild a user's encoder. Keras's safe mode admits only layers that it knows already."""
    try:
        trunk = keras.saving.deserialize_keras_object(json.loads(description), safe_mode=True)
        output = trunk(keras.Input(shape))
    except Exception as error:  # Keras raises whatever the layers do
        raise CirlocError(
            f"the encoder cannot be rebuilt for inputs of shape {shape}; it must be made of Keras "
            f"layers or registered ones, and no Lambda: {str(error).splitlines()[-1][:300]}"
        ) from error
    if len(getattr(output, "shape", ())) != 2:
        raise CirlocError("the encoder must give one vector of latents for each window")
    return trunk


class Encoders(keras.Layer):
    """[burst, receiver, tap, channel] features to [burst, receiver, latent]."""

    def __init__(self, trunk: keras.Model, shape: tuple[int, ...], latents: int) -> None:
        super().__init__(name="encoders")
        self.trunk, self._shape = trunk, shape
        self._width = trunk(keras.Input(shape[1:])).shape[1]
        self.own = PerReceiver(shape[0], self._width, latents, 0.3, "own")
        self.built = True

    def call(self, features: Array, training: bool = False) -> Array:
        x = self.trunk(ops.reshape(features, (-1, *self._shape[1:])), training=training)
        x = ops.transpose(ops.reshape(x, (-1, self._shape[0], self._width)), (1, 0, 2))
        return ops.transpose(_bounded(self.own(x)), (1, 0, 2))

    def of(self, receiver: int, features: Array) -> Array:
        """One receiver's encoder: [window, tap, channel] to [window, latent]."""
        return _bounded(self.own.of(receiver, self.trunk(features, training=False)))


def _bounded(latents: Array) -> Array:
    return ops.clip(latents, -LATENT_LIMIT, LATENT_LIMIT)
