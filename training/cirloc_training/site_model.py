"""A model that knows nothing but one site's survey, and has an input for each of its receivers.

These are the paper's networks, the default for a site without coordinates, and all models of
format 1.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.fusion import judged, refuse_too_few
from cirloc_shared.columns import Fixes
from cirloc_shared.recording import Measurements
from cirloc_training.card import Card
from cirloc_training.examples import Examples, Exemplifier
from cirloc_training.model import EncoderPart, Model
from cirloc_training.networks.whole import Network

BATCH = 256


class SiteModel(Model):
    def __init__(self, card: Card) -> None:
        self.card, self.network = card, Network(card)
        self.windows = np.empty(0, np.float32)  # [window, tap, channel], for the int8 scales

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {f"arr_{i}": v for i, v in enumerate([self.windows, *self.network.get_weights()])}

    def load(self, arrays: dict[str, NDArray[Any]]) -> None:
        self.windows, *weights = arrays.values()
        self.network.set_weights(weights)

    def __call__(self, measurements: Measurements, tag: NDArray[np.uint32] | None = None) -> Fixes:
        examples = Exemplifier(self.manifest)(measurements)
        fixes = judged(self.manifest, *self.estimate(examples))
        return refuse_too_few(self.manifest, fixes, examples.heard)

    def estimate(self, examples: Examples) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Positions [burst, 3] and error radii [burst], with no burst refused."""
        starts = range(0, len(examples), BATCH)
        parts = [self.network(examples[i : i + BATCH].inputs()) for i in starts]
        position, radius_m = (
            np.concatenate([p[k] for p in parts]) for k in ("position", "radius_m")
        )
        return position, radius_m

    def encoder_parts(self) -> list[EncoderPart]:
        encoders, examples = self.network.encoders, {"features": self.windows}
        return [
            EncoderPart(f"encoder-{i}.tflite", {name: ()}, partial(encoders.of, i), examples)
            for i, name in enumerate(self.manifest.site.names)
        ]

    def head_part(self) -> tuple[Any, Any, dict[str, tuple[int | None, ...]]]:
        receivers, latents = len(self.manifest.site.names), self.card.latents
        shapes: dict[str, tuple[int | None, ...]] = {"range_m": (receivers,), "heard": (receivers,)}
        if latents:
            shapes["latents"] = (receivers, latents)
        return "tflite", self.network.fuse, shapes
