"""A site's default model, before it is split."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.fusion import refuse_too_few
from cirloc_central.locating.link_head import Arrays, LinkHead, slot_count
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Bursts, Fixes
from cirloc_shared.preparation import LINK_TAPS
from cirloc_shared.recording import Labels, Measurements
from cirloc_shared.site_changes import unmoved
from cirloc_training.card import WEIGHTS, Card
from cirloc_training.links import shipped
from cirloc_training.links.network.whole import ENCODER_SHAPES, LinkNetwork
from cirloc_training.links.observations import Observations, observe
from cirloc_training.locate import allow_for_clocks
from cirloc_training.model import EncoderPart, Model
from cirloc_training.networks.encoders import user_trunk

WINDOW_BATCH, BURST_BATCH = 4096, 512
LOCATE_BURSTS = 32 * BURST_BATCH
"""Bursts are located so many at a time, which bounds the memory for copies of their windows."""
_EXAMPLE = "example."  # starts the names of the encoder's inputs among the weights


class LinkModel(Model):
    network: LinkNetwork

    def __init__(self, card: Card) -> None:
        self.card = card
        trunk = user_trunk(card.encoder, (LINK_TAPS, 3)) if card.encoder else None
        self.network = LinkNetwork(card.latents, len(card.manifest.site.names), card.cell_m, trunk)
        self.examples: Arrays = {}  # inputs of the encoder, which set its int8 scales
        self._encode = _Graph(lambda x: {"latents": self.network.encoder(**x)})
        self._fuse = _Graph(self.network.head.outputs)

    def arrays(self) -> Arrays:
        examples = {_EXAMPLE + name: values for name, values in self.examples.items()}
        return self.network.named_weights() | examples

    def load(self, arrays: Arrays) -> None:
        self.network.load(arrays)
        self.examples = {name: arrays[_EXAMPLE + name] for name in ENCODER_SHAPES}

    def start_as_shipped(self) -> None:
        """With another number of latents or a user's encoder, only the parts that fit are taken."""
        with np.load(shipped.FOLDER / WEIGHTS) as saved:
            for name, variable in self.network.variables_by_name().items():
                if name in saved and not (self.card.encoder and name.startswith("encoder")):
                    value = variable.numpy()
                    both = tuple(
                        slice(min(pair))
                        for pair in zip(value.shape, saved[name].shape, strict=True)
                    )
                    value[both] = saved[name][both]
                    variable.assign(value)

    def start_as(self, parent: "LinkModel", head_only: bool) -> None:
        """Receivers are matched by name. An added or moved one starts from what all have in common.

        With `head_only`, every receiver keeps its encoder, and no encoder will be trained.
        """
        before, after = parent.manifest.site, self.manifest.site
        named = [name for name in after.names if name in before.names]
        weights = parent.network.named_weights()
        for name, variable in self.network.variables_by_name().items():
            if variable.name.startswith("own"):
                kept = named if name == "own_radio" and head_only else unmoved(before, after)
                value = np.zeros(variable.shape, np.float32)
                for receiver in kept if name in weights else ():
                    value[after.index(receiver)] = weights[name][before.index(receiver)]
                variable.assign(value)
            elif name in weights:
                variable.assign(weights[name])
        if head_only and self.card.latents:
            self.network.encoder.trainable = self.network.radio.trainable = False
        self.examples = parent.examples if head_only else {}

    def cover(self, surveyed: NDArray[np.float32]) -> None:
        """Let the place map count at these [burst, 3] places too."""
        place_map, receivers = self.network.head.place_map, self.card.manifest.site.positions
        assert place_map is not None and receivers is not None
        place_map.cover(receivers, surveyed)

    @property
    def radios(self) -> NDArray[np.float32]:
        """[receiver, trait], the encoder's input `radio`."""
        own: NDArray[np.float32] = np.array(self.card.radio, np.float32) + self.network.learned()[0]
        return own.clip(-1, 1)

    @property
    def manifest(self) -> Manifest:
        manifest, traits = self.card.manifest, self.network.learned()[1].tolist()
        return replace(
            manifest, traits=dict(zip(manifest.site.names, map(tuple, traits), strict=True))
        )

    def __call__(self, measurements: Measurements, tag: NDArray[np.uint32] | None = None) -> Fixes:
        manifest, count = self.manifest, len(measurements)
        labels = Labels(np.zeros(count), np.zeros(count, np.uint32) if tag is None else tag)
        seen = observe(manifest.site.radio, manifest.preparation, [(measurements, labels)], 0)
        fixes = refuse_too_few(manifest, self.locate(seen), seen.bursts.heard)
        return allow_for_clocks(fixes, measurements)

    def locate(self, seen: Observations) -> Fixes:
        """The head's own results, with no position blanked."""
        manifest = self.manifest
        head = LinkHead(manifest, self.run_head)
        offset_s, rows = manifest.calibration.offsets(manifest.site), np.arange(len(seen))
        blocks = np.split(rows, rows[LOCATE_BURSTS::LOCATE_BURSTS])
        return Fixes.concatenate([head(self.encode(seen[block]), offset_s) for block in blocks])

    def encode(self, seen: Observations) -> Bursts:
        bursts = seen.bursts
        latents = np.zeros((*bursts.heard.shape, self.card.latents), np.float32)
        if self.card.latents and bursts.heard.any():
            windows = seen.windows[bursts.latents[bursts.heard]]
            radio = self.radios[bursts.receiver[bursts.heard]]
            inputs: Arrays = {"features": windows.features, "facts": windows.facts, "radio": radio}
            latents[bursts.heard] = self._encode.in_batches(inputs, WINDOW_BATCH)["latents"]
        return replace(bursts, latents=latents)

    def run_head(self, **inputs: NDArray[Any]) -> Arrays:
        return self._fuse.in_batches(inputs, BURST_BATCH)

    def encoder_parts(self) -> list[EncoderPart]:
        names, radios = self.manifest.site.names, map(tuple, self.radios.tolist())
        radio_by_name = dict(zip(names, radios, strict=True))
        return [EncoderPart(shipped.ENCODER, radio_by_name, self.network.encoder, self.examples)]

    def head_part(self) -> tuple[str, Any, dict[str, tuple[int | None, ...]]]:
        shapes = self.network.head_shapes(slot_count(self.manifest))
        return "links", self.network.head.outputs, shapes


class _Graph(keras.Model):
    """A function of the network, which Keras runs as a graph on any backend."""

    def __init__(self, function: Any) -> None:
        super().__init__(name="graph")
        self._function = function
        self.built = True
        self.jit_compile = False

    def call(self, inputs: dict[str, Any]) -> Any:
        return self._function(inputs)

    def in_batches(self, inputs: Arrays, size: int) -> Arrays:
        """Every batch is filled up to `size`, since each new size would be traced anew."""
        count, parts = len(next(iter(inputs.values()))), []
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count
            batch = {name: values[rows].astype(np.float32) for name, values in inputs.items()}
            parts.append(self.predict_on_batch(batch))
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}
