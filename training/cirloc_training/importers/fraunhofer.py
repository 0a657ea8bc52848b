"""The HDF5 layout of Fraunhofer IIS's fingerprinting data sets: a row per burst and anchor."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Cir
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import check_output
from cirloc_shared.site import MAX_RECEIVERS, Radio, Receiver, Site
from cirloc_shared.stored_windows import checked_dataset
from cirloc_training.importers.links import MAX_LINKS, METRES, Links, write_links

TICK_S = 16e-12
"""The file has seconds, so we choose the tick: a tap, halved until it is this short."""


def import_fraunhofer(
    source: Path,
    out: Path,
    sample_rate_hz: float,
    position_unit: str | None = None,
    height_m: float | None = None,
    site: Site | None = None,
    force: bool = False,
) -> int:
    """Write the recording `out`, and return the number of its bursts.

    `site` adds the anchors' coordinates, matched by name; its radio is not used.
    """
    check_output(out, force)
    if not math.isfinite(height_m or 0):
        raise CirlocError("--height must be a finite number")
    if not h5py.is_hdf5(source):
        raise CirlocError(f"{source} is not an HDF5 file")
    try:
        opened = h5py.File(source, "r")
    except OSError as error:
        raise CirlocError(f"{source} is not a whole HDF5 file ({error})") from error
    with opened:
        file = _File(source, opened)
        radio = Radio(sample_rate_hz, sample_rate_hz, file.taps)
        halvings = max(0, math.ceil(-math.log2(TICK_S * sample_rate_hz)))
        radio = replace(radio, tick_rate_hz=sample_rate_hz * 2**halvings)
        ids, receiver = np.unique(file.anchors(), return_inverse=True)
        if not 3 <= len(ids) <= MAX_RECEIVERS:
            raise CirlocError(f"{source}: A_ID has {len(ids)} anchors, not 3 to {MAX_RECEIVERS}")
        own = Site(radio, tuple(Receiver(str(each)) for each in ids.tolist()))
        if site:
            receiver = np.array([site.index(name) for name in own.names])[receiver]
            own = replace(site, radio=radio, reference_tags=())
        position = np.empty((file.rows, 0))
        if "POS_X" in file.names or "POS_Y" in file.names:
            if position_unit is None:
                raise CirlocError(
                    f"{source} does not say its positions' unit; give --position-unit"
                )
            if height_m is None and own.positions is not None:
                raise CirlocError(f"{source} has no z, which --site needs; give the tag's --height")
            flat = [file.column(name) * METRES[position_unit] for name in ("POS_X", "POS_Y")]
            position = np.column_stack([*flat, np.full(file.rows, height_m or 0.0)])
        ticks = np.rint((file.column("TD") - file.column("TD_OFFSET")) * radio.tick_rate_hz)
        if np.abs(ticks).max() > 2**53:
            raise CirlocError(f"{source}: TD is too large to be a time difference in seconds")
        links = Links(
            np.arange(file.rows),
            file.ids("B_ID"),
            np.zeros(file.rows, np.int64),
            receiver,
            ticks.astype(np.int64),
            file.column("TIME_STAMP"),
            position,
            np.empty((file.rows, 0), np.int64),
        )
        return write_links(source, links, file.cir, own, out, force)


class _File:
    """The datasets, whatever the letter case of their names."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file = path, file
        self.names = {name.upper(): name for name in file}
        real = self._dataset("CIR_R", (None, None))
        self.rows, self.taps = real.shape
        self._parts = real, self._dataset("CIR_I", real.shape)
        if not 0 < self.rows <= MAX_LINKS:
            raise CirlocError(f"{path} has {self.rows:,} rows, not 1 to {MAX_LINKS:,}")

    def column(self, name: str) -> NDArray[np.float64]:
        return self._values(name).astype(np.float64)

    def ids(self, name: str) -> NDArray[np.int64]:
        values = self._values(name)
        self._require((values % 1 == 0) & (np.abs(values) < 2.0**63), name, "is not a whole number")
        return values.astype(np.int64)

    def anchors(self) -> NDArray[Any]:
        """[row] whole numbers, or the anchors' names where the file has text."""
        data = self._column("A_ID", "iufSO")
        if data.dtype.kind in "iuf":
            return self.ids("A_ID")
        if not h5py.check_string_dtype(data.dtype):
            raise CirlocError(f"{self._path}: A_ID holds neither numbers nor text")
        texts, row = np.unique(data[...].ravel(), return_inverse=True)
        try:
            names = [text.decode().strip() for text in texts]
        except UnicodeDecodeError as error:
            raise CirlocError(f"{self._path}: A_ID is not text in UTF-8") from error
        self._require(np.array(names)[row] != "", "A_ID", "is empty")
        # Numbers that are written as text keep the order of numbers.
        plain = all(re.fullmatch(r"0|[1-9][0-9]{0,17}", name) for name in names)
        anchors: NDArray[Any] = np.array(list(map(int, names)) if plain else names)[row]
        return anchors

    def cir(self, rows: slice) -> Cir:
        cir = np.stack([part[rows] for part in self._parts], axis=2)
        if cir.dtype != np.int16:
            cir = cir.astype(np.float32)
            finite = np.isfinite(cir).all(axis=(1, 2))
            self._require(finite, "CIR_R or CIR_I", "holds NaN or infinity", rows.start)
        return cir

    def _values(self, name: str) -> NDArray[Any]:
        values: NDArray[Any] = self._column(name, "iuf")[...].ravel()
        self._require(np.isfinite(values), name, "is NaN or infinite")
        return values

    def _column(self, name: str, kinds: str) -> Any:
        nested = len(getattr(self._file.get(self.names.get(name, name)), "shape", None) or ()) == 2
        return self._dataset(name, (self.rows, 1)[: 1 + nested], kinds)

    def _dataset(self, name: str, shape: tuple[int | None, ...], kinds: str = "iuf") -> Any:
        if name not in self.names:
            raise CirlocError(
                f"{self._path} has no dataset {name}, so it is not in the Fraunhofer layout; "
                f"it has {', '.join(self.names.values()):.200}"
            )
        try:
            return checked_dataset(self._file, self.names[name], shape, kinds)
        except CirlocError as error:
            raise CirlocError(f"{self._path}: {error}") from error

    def _require(self, good: NDArray[np.bool_], name: str, problem: str, start: int = 0) -> None:
        if not good.all():
            raise CirlocError(f"{self._path}, row {start + good.argmin()}: {name} {problem}")
