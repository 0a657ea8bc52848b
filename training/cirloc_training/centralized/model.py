"""A trained centralized network, and its folder."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import schema
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import LOCATED, TOO_FEW, Fixes
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Measurements
from cirloc_training.centralized.image import correlation_image, image_shape
from cirloc_training.centralized.networks import build
from cirloc_training.centralized.table import DESIGNS, MARKER

WEIGHTS = "weights.npz"
BATCH = 50


@dataclass(frozen=True, slots=True)
class Centralized:
    """The network's outputs are positions from the area's centre, in units of `scale_m`."""

    manifest: Manifest
    network: Any

    @classmethod
    def untrained(cls, manifest: Manifest) -> "Centralized":
        design, site = DESIGNS[manifest.arch], manifest.site
        shape = image_shape(site.radio, len(site.receivers), design.image)
        return cls(manifest, build(design.blocks, shape, 3 if manifest.height_m is None else 2))

    @classmethod
    def read(cls, folder: Path) -> "Centralized":
        manifest = schema.read(Manifest, folder / MARKER, "json")
        if manifest.arch not in DESIGNS or manifest.area is None:
            raise CirlocError(f"the model {folder} is damaged: {MARKER} names no network and area")
        model = cls.untrained(manifest)
        try:
            with np.load(folder / WEIGHTS, allow_pickle=False) as weights:
                model.network.set_weights(list(weights.values()))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise CirlocError(
                f"the model {folder} is damaged: {WEIGHTS}: {error!s:.200}"
            ) from error
        return model

    def write(self, folder: Path) -> None:
        (folder / MARKER).write_text(schema.to_json(self.manifest), encoding="utf-8")
        np.savez(folder / WEIGHTS, *self.network.get_weights())

    @property
    def centre(self) -> NDArray[np.float64]:
        centre: NDArray[np.float64] = np.array(self.manifest.area).mean(axis=0)
        return centre

    @property
    def scale_m(self) -> float:
        return max(1.0, float(np.ptp(np.array(self.manifest.area), axis=0).max()) / 4)

    def images(self, measurements: Measurements) -> NDArray[np.float32]:
        manifest = self.manifest
        offset_s, kind = manifest.calibration.offsets(manifest.site), DESIGNS[manifest.arch].image
        return correlation_image(measurements, manifest.site.radio, offset_s, kind)

    def __call__(self, measurements: Measurements) -> Fixes:
        """These networks state no error radius."""
        found = self.network.predict(self.images(measurements), BATCH, verbose=0)[:, -1]
        position = np.full((len(found), 3), self.manifest.height_m or 0, np.float32)
        position[:, : found.shape[1]] = found * self.scale_m + self.centre[: found.shape[1]]
        few = measurements.heard.sum(axis=1) < self.manifest.min_receivers
        position[few] = np.nan
        no_radius = np.full(len(found), np.nan, np.float32)
        return Fixes(position, no_radius, np.where(few, TOO_FEW, LOCATED).astype(np.uint8))
