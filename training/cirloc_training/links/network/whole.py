"""Encoder and head as one network, with what a site has taught it of each receiver."""

from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from cirloc_central.locating.link_head import BURST_CHANNELS, LINK_CHANNELS, TRAITS
from cirloc_shared.bundle import HEAD_TRAITS, RADIO_TRAITS
from cirloc_shared.geometry import Array
from cirloc_shared.preparation import FACTS, LINK_TAPS
from cirloc_training.links.network import loss
from cirloc_training.links.network.encoder import LinkEncoder
from cirloc_training.links.network.head import Head, Links, Practice
from cirloc_training.links.network.layers import channels
from cirloc_training.links.network.place_map import GAIN, PlaceMap

ENCODER_SHAPES = {"features": (LINK_TAPS, 3), "facts": (FACTS,), "radio": (RADIO_TRAITS,)}
RADIUS_MARGIN = 1.22
"""The radius is learned on simulated tags and on a survey's own. Other tags err so much more."""
SELF_TAUGHT_MARGIN = 1.06
"""A model that learns from traffic alone has met the other tags."""
_OWN = ("own_radio", "own_traits")


class LinkNetwork(keras.Model):
    """Called on a batch from `links.batches`, it gives its loss.

    The shipped network has no `receivers` and no `cell_m`, the size of the place map's cells.
    """

    def __init__(
        self,
        latents: int,
        receivers: int = 0,
        cell_m: float | None = None,
        trunk: keras.Model | None = None,
    ) -> None:
        super().__init__(name="network")
        self.latents, self._receivers = latents, receivers
        self.encoder: Any = LinkEncoder(latents, trunk) if latents else None
        margin = SELF_TAUGHT_MARGIN if receivers and not cell_m else RADIUS_MARGIN
        self.head = Head(PlaceMap(receivers, cell_m) if cell_m else None, margin)
        if receivers:
            # Three axes each, since the optimizer takes a weight with two for a layer's matrix.
            shapes = (receivers, 1, RADIO_TRAITS), (receivers, 1, HEAD_TRAITS - 1)
            self.radio = self.add_weight(shapes[0], "zeros", name="own_radio")
            self.traits = self.add_weight(shapes[1], "zeros", name="own_traits")
        self.built = True
        if self.encoder is not None:
            self.encoder(*(np.zeros((1, *shape), np.float32) for shape in ENCODER_SHAPES.values()))
        shapes_by_name = self.head_shapes(3).items()
        self.head.outputs({name: ops.ones((1, *shape)) for name, shape in shapes_by_name})

    def head_shapes(self, slots: int | None = None) -> dict[str, tuple[int | None, ...]]:
        """Of the head's inputs, without the batch."""
        shapes = {"links": (slots, LINK_CHANNELS), "burst": (BURST_CHANNELS,)}
        return {**shapes, "latents": (slots, self.latents)} if self.latents else {**shapes}

    def variables_by_name(self) -> dict[str, Any]:
        """By the attributes that lead to each, since Keras's own names count layers as made."""
        found = {weight.name: weight for weight in self.weights if weight.name in _OWN}

        def walk(prefix: str, layer: Any) -> None:
            for attribute, value in vars(layer).items():
                parts = enumerate(value) if isinstance(value, list) else [("", value)]
                for index, part in parts if not attribute.startswith("_") else ():
                    name = f"{prefix}.{attribute}{index}"
                    if attribute == "trunk" and part is not None:
                        found.update({f"{name}.{i}": w for i, w in enumerate(part.weights)})
                    elif isinstance(part, keras.layers.Dense | keras.layers.Conv1D):
                        found.update({f"{name}.{w.name}": w for w in part.weights})
                    elif isinstance(part, keras.Layer):
                        walk(name, part)
                    elif isinstance(part, keras.Variable):
                        found[name] = part

        for name, part in (("encoder", self.encoder), ("head", self.head)):
            if part is not None:
                walk(name, part)
        return found

    def named_weights(self) -> dict[str, Any]:
        return {name: each.numpy() for name, each in self.variables_by_name().items()}

    def load(self, named_weights: dict[str, Any]) -> None:
        for name, variable in self.variables_by_name().items():
            variable.assign(named_weights[name])

    def learned(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """For each receiver, what is added to its `radio`, and its traits with its map's page."""
        radio, traits = (GAIN * each.numpy()[:, 0] for each in (self.radio, self.traits))
        page = np.arange(1, self._receivers + 1, dtype=np.float32)
        return radio, np.column_stack([page, traits])

    def call(self, x: dict[str, Array], training: bool = False) -> Array:
        slots, inputs = ops.shape(x["links"])[1], {"links": x["links"], "burst": x["burst"]}
        radio = x["radio"][:, None] + ops.zeros_like(x["links"][..., :1])
        if self._receivers:
            # `receiver` is -1 for a link that is to be treated as a stranger's.
            index, own = ops.maximum(x["receiver"], 0), ops.cast(x["receiver"] >= 0, "float32")
            gain = GAIN * own[..., None]
            radio = ops.clip(radio + gain * ops.take(self.radio[:, 0], index, axis=0), -1, 1)
            page = ops.cast(x["receiver"] + 1, "float32") * x["mapped"][:, None]
            traits = gain * ops.take(self.traits[:, 0], index, axis=0)
            inputs["links"] = ops.concatenate(
                [x["links"][..., :TRAITS], page[..., None], traits], 2
            )
        if self.latents:
            windows = (x["features"], x["facts"], radio)
            flat = (ops.reshape(each, (-1, *each.shape[2:])) for each in windows)
            latents = self.encoder(*flat, training=True)
            inputs["latents"] = ops.reshape(latents, (-1, slots, self.latents))

        def by_burst(name: str) -> list[Array]:
            return channels(ops.transpose(x[name])[None])

        links, truth = Links.of(inputs), by_burst("truth")
        position, link, radius, z_radius, blur_m2, teaches_map = by_burst("lesson")
        result = self.head.run(links, Practice(by_burst("jitter_m"), teaches_map))
        return ops.mean(
            position * loss.position_loss(links, result, truth)
            + link * loss.link_loss(links, result, truth, blur_m2)
            + radius * loss.radius_loss(result, truth)
            + z_radius * loss.z_radius_loss(links, result, truth)
        )

    def compute_loss(self, x: Any, y: Any, y_pred: Array, sample_weight: Any) -> Array:
        return ops.sum([y_pred, *self.losses])
