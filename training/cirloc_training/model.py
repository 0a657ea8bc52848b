"""A trained model: its folder, and its positions before it is split."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.fusion import judged, refuse_too_few
from cirloc_shared import schema
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Fixes
from cirloc_shared.errors import CirlocError
from cirloc_shared.quiet import silenced
from cirloc_shared.recording import Measurements, Recording
from cirloc_training.card import CARD, WEIGHTS, Card, read_card
from cirloc_training.examples import Examples, Exemplifier
from cirloc_training.splits import Rows

with silenced():
    from cirloc_training.networks.whole import Network

BATCH = 256


@dataclass
class Model:
    card: Card
    network: Network
    windows: NDArray[np.float32]  # [window, tap, channel]: features that set the int8 scales

    @classmethod
    def untrained(cls, card: Card, windows: NDArray[np.float32]) -> "Model":
        with silenced():  # TensorFlow's first operation reports on its search for a GPU
            return cls(card, Network(card), windows)

    @classmethod
    def read(cls, path: Path | str) -> "Model":
        card = read_card(Path(path))
        try:
            with np.load(Path(path, WEIGHTS)) as saved:
                windows, *weights = saved.values()
            if not all(np.isfinite(each).all() for each in (windows, *weights)):
                raise ValueError("it holds NaN or infinity")
            model = cls.untrained(card, windows)
            model.network.set_weights(weights)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise CirlocError(f"the model {path} is damaged: {WEIGHTS}: {error!s:.200}") from error
        return model

    def write(self, folder: Path) -> None:
        (folder / CARD).write_text(schema.to_json(self.card))
        np.savez(folder / WEIGHTS, self.windows, *self.network.get_weights())

    @property
    def manifest(self) -> Manifest:
        return self.card.manifest

    def __call__(self, measurements: Measurements, tag: NDArray[np.uint32] | None = None) -> Fixes:
        """Locate the bursts of a recording that was opened through `manifest.site`."""
        examples = Exemplifier(self.manifest)(measurements)
        fixes = judged(self.manifest, *self.estimate(examples))
        return refuse_too_few(self.manifest, fixes, examples.heard)

    def over(self, recording: Recording, rows: Rows | None = None) -> Fixes:
        return Fixes.concatenate([self(chunk) for _, chunk in recording.chunks(rows)])

    def estimate(self, examples: Examples) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Positions [burst, 3] and error radii [burst], with no burst refused."""
        starts = range(0, len(examples), BATCH)
        parts = [self.network(examples[i : i + BATCH].inputs()) for i in starts]
        position, radius_m = (
            np.concatenate([p[k] for p in parts]) for k in ("position", "radius_m")
        )
        return position, radius_m
