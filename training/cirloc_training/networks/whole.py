"""A site's whole network, from every receiver's features to a position and its error radius."""

from typing import Any

import keras
import numpy as np
from keras import ops

from cirloc_shared.geometry import Array
from cirloc_training.card import Card
from cirloc_training.centralized.networks import SIDE_WEIGHT, build
from cirloc_training.centralized.table import DESIGNS
from cirloc_training.examples import Exemplifier
from cirloc_training.networks.encoders import Encoders, default_trunk, paper_trunk, user_trunk
from cirloc_training.networks.fingerprint import Estimate, FingerprintHead
from cirloc_training.networks.geometric import GeometricHead
from cirloc_training.networks.losses import distance_m
from cirloc_training.networks.radius import Doubt, outside_m, quantile_loss


class CentralizedHead(keras.Layer):
    """One of the paper's networks on the correlation image. Its error radius is a constant."""

    def __init__(self, card: Card, shape: Any) -> None:
        super().__init__(name="head")
        self._size_m, self._dims = card.frame.size_m, card.dims
        self.network = build(DESIGNS[card.manifest.arch].blocks, shape, card.dims)

    def call(self, x: dict[str, Any], truth: Array | None = None) -> Estimate:
        positions = self.network(x["features"]) * self._size_m
        positions = ops.pad(positions, [(0, 0), (0, 0), (0, 3 - self._dims)])
        loss = None
        if truth is not None:
            errors = distance_m(positions, truth[:, None])
            loss = errors[:, -1] + SIDE_WEIGHT * ops.sum(errors[:, :-1], axis=1)
        return Estimate(positions[:, -1], [], loss)


class Network(keras.Model):
    """In: `Examples.inputs`. Out: `position` [burst, 3] and `radius_m` [burst].

    Given `truth` [burst, 3] as well, it gives its loss instead; see `Augmenter`.
    """

    def __init__(self, card: Card) -> None:
        super().__init__(name="network")
        manifest, shape = card.manifest, Exemplifier(card.manifest).shape
        self._card, self._centre = card, np.array(card.frame.centre, np.float32)
        self._surveyed = np.array([1, 1, card.dims == 3], np.float32)
        self.encoders: Any = None  # where there are no latents
        if card.latents:
            builtin = paper_trunk if manifest.arch == "paper" else default_trunk
            trunk = user_trunk(card.encoder, shape[1:]) if card.encoder else builtin(shape[1:])
            self.encoders = Encoders(trunk, shape, card.latents)
        if manifest.arch in DESIGNS:
            self.head = CentralizedHead(card, shape)
        elif manifest.arch == "default" and manifest.site.positions is not None:
            self.head = GeometricHead(card)
        else:
            self.head = FingerprintHead(card)
        self.doubt = None if manifest.arch in DESIGNS else Doubt()
        self.radius_scale = self.add_weight((), "ones", trainable=False, name="radius_scale")
        self.built = True
        links = np.ones((2, shape[0]), np.float32)
        self({"features": np.zeros((2, *shape), np.float32), "range_m": links, "heard": links})

    def call(self, x: dict[str, Any], training: bool = False) -> Any:
        if self.encoders is not None:
            features = _faded(x["features"], x["fading"]) if "fading" in x else x["features"]
            x = x | {"latents": self.encoders(features, training=training) * x["heard"][..., None]}
        if "truth" not in x:
            return self.fuse(x)
        truth = (x["truth"] - self._centre) * self._surveyed
        estimate = self.head.call(x, truth)
        loss = estimate.loss * x.get("sound", 1.0)
        if self.doubt is not None:
            error_m = distance_m(estimate.position[:, :2], truth[:, :2])
            loss += 0.1 * quantile_loss(self.doubt(ops.stack(estimate.evidence, 1)), error_m)
        return ops.mean(loss)

    def fuse(self, x: dict[str, Any]) -> dict[str, Array]:
        """The head alone, on `latents`, `range_m` and `heard`."""
        estimate = self.head.call(x)
        radius_m = self.radius_scale
        if self.doubt is not None:
            radius_m = radius_m * self.doubt.radius_m(ops.stack(estimate.evidence, 1))
        radius_m = radius_m + outside_m(self._card, estimate.position)
        return {"position": estimate.position + self._centre, "radius_m": radius_m}

    def compute_loss(self, x: Any, y: Any, y_pred: Array, sample_weight: Any) -> Array:
        return ops.sum([y_pred, *self.losses])


def _faded(features: Array, factor: Array) -> Array:
    """The product of two complex arrays, each given as size, I and Q along its last axis."""
    (size, i, q), (gain, cos, sin) = (ops.unstack(x, axis=-1) for x in (features, factor))
    return ops.stack([size * gain, i * cos - q * sin, i * sin + q * cos], axis=-1)
