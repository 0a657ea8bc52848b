"""Bursts as a network takes them, and the file in which they wait during training."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Columns
from cirloc_shared.recording import Measurements
from cirloc_shared.timebase import TimeBase
from cirloc_training.centralized.image import correlation_image, image_shape
from cirloc_training.centralized.table import DESIGNS


@dataclass(frozen=True, slots=True)
class Examples(Columns):
    features: NDArray[np.floating]  # [burst, receiver, tap, channel]
    range_m: NDArray[np.float32]  # [burst, receiver], calibrated t_CIR less the burst's median
    heard: NDArray[np.bool_]  # [burst, receiver]
    position: NDArray[np.float32]  # [burst, 3], the truth; zero where it is not known

    def inputs(self) -> dict[str, NDArray[Any]]:
        heard = self.heard.astype(np.float32)
        return {"features": self.features, "range_m": self.range_m * heard, "heard": heard}


class Exemplifier:
    """Turns measurements into examples, as the agents and the server will before the network."""

    def __init__(self, manifest: Manifest) -> None:
        self._radio, self._design = manifest.site.radio, DESIGNS.get(manifest.arch)
        self._prepare = manifest.preparation.preparer(self._radio)
        self._base = TimeBase.of(self._radio)
        self._offset_s = manifest.calibration.offsets(manifest.site)
        self.shape = (len(manifest.site.names), *self._prepare.shape)
        if self._design:
            self.shape = image_shape(self._radio, self.shape[0], self._design.image)

    def __call__(self, bursts: Measurements, position: NDArray[Any] | None = None) -> Examples:
        shape = bursts.heard.shape
        prepared = self._prepare(bursts.cir.reshape(-1, self._radio.taps, 2))
        heard = bursts.heard & prepared.usable.reshape(shape)
        shift_taps = prepared.shift_taps[bursts.heard.ravel()]
        t_cir = bursts.dense(bursts.counters(self._base, shift_taps))
        features = prepared.features
        if self._design:
            features = correlation_image(bursts, self._radio, self._offset_s, self._design.image)
        return Examples(
            features.reshape(len(bursts), *self.shape),
            self._base.relative_m(t_cir, heard, self._offset_s),
            heard,
            (np.zeros((len(bursts), 3)) if position is None else position).astype(np.float32),
        )


class ExampleFile:
    """Examples on disk, so that memory does not grow with the survey. It goes when it is closed."""

    def __init__(self, shape: tuple[int, ...], folder: Path) -> None:
        shapes = (shape, shape[:1], shape[:1], (3,))
        kinds = (np.float16, np.float32, bool, np.float32)
        self._row = np.dtype(list(zip(Examples.names(), kinds, shapes, strict=True)), True)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: NDArray[np.int64]) -> Examples:
        size = self._row.itemsize
        raw = np.empty((len(rows), size), np.uint8)
        for row, into in zip(rows.tolist(), raw, strict=True):
            self._file.seek(row * size)
            self._file.readinto(into.data)
        table = raw.view(self._row)[:, 0]
        return Examples(*(table[name].copy() for name in Examples.names()))

    def append(self, examples: Examples) -> None:
        table = np.zeros(len(examples), self._row)
        for name in Examples.names():
            table[name] = getattr(examples, name)
        self._file.seek(self._count * self._row.itemsize)
        table.tofile(self._file)
        self._count += len(examples)

    def close(self) -> None:
        self._file.close()
