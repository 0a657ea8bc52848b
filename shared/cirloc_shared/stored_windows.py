"""The two ways in which an HDF5 group holds windows: by burst and receiver, or by link."""

from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from cirloc_shared.measurements import Measurements, Synchronised
from cirloc_shared.schema import require
from cirloc_shared.site import MAX_RECEIVERS

MAX_BURSTS = 50_000_000
CLOCK_COLUMNS = ("fine_ticks", "doubt_m")
"""Of `Synchronised` windows. Only the sample in a model's folder has them."""


class DenseWindows:
    """Format 1: a window for every burst and receiver, heard or not."""

    FORMAT = 1

    def __init__(self, group: Any) -> None:
        shape = checked_dataset(group, "cir", (None, None, None, 2), "if").shape
        checked_dataset(group, "window_start", shape[:2], "iu")
        checked_dataset(group, "heard", shape[:2], "biu")
        self._group = group
        self.bursts: int = shape[0]
        self.receivers: int = shape[1]
        self.taps: int = shape[2]
        self.stored = self.bursts * self.receivers  # windows

    def read(self, start: int, stop: int) -> Measurements:
        group = self._group
        heard = group["heard"][start:stop].astype(bool)
        names = ("window_start", "cir", *(name for name in CLOCK_COLUMNS if name in group))
        columns = (group[name][start:stop][heard] for name in names)
        return _measurements(self.receivers, heard.sum(axis=1), np.nonzero(heard)[1], *columns)

    @staticmethod
    def datasets(part: Measurements) -> dict[str, NDArray[Any]]:
        spread = {name: part.dense(column) for name, column in _common_datasets(part).items()}
        return spread | {"heard": part.heard}


class SparseWindows:
    """Format 2: a row for each link that was heard, one burst's after another's."""

    FORMAT = 2

    def __init__(self, group: Any) -> None:
        require("receivers" in group.file.attrs, "receivers", "this attribute is missing")
        self.receivers = int(group.file.attrs["receivers"])
        problem = f"{self.receivers}, not 3 to {MAX_RECEIVERS}"
        require(3 <= self.receivers <= MAX_RECEIVERS, "receivers", problem)
        shape = checked_dataset(group, "cir", (None, None, 2), "if").shape
        for name in ("window_start", "receiver"):
            checked_dataset(group, name, shape[:1], "iu")
        counts, key = checked_dataset(group, "link_count", (None,), "iu"), _key(group, "link_count")
        require(len(counts) <= MAX_BURSTS, key, f"{len(counts):,} bursts, over {MAX_BURSTS:,}")
        count = counts[:].astype(np.int64)
        fits = ((count >= 0) & (count <= self.receivers)).all()
        require(fits, key, f"must be from 0 to {self.receivers}, the number of receivers")
        self._group, self._first_link = group, np.append(0, np.cumsum(count))
        self.bursts = len(count)
        self.stored: int = shape[0]
        self.taps: int = shape[1]
        problem = f"adds up to {self._first_link[-1]:,}, but cir has {self.stored:,} rows"
        require(self._first_link[-1] == self.stored, key, problem)

    def read(self, start: int, stop: int) -> Measurements:
        group, first = self._group, self._first_link[start : stop + 1]
        names = ("receiver", "window_start", "cir", *(n for n in CLOCK_COLUMNS if n in group))
        receiver, *columns = (group[name][first[0] : first[-1]] for name in names)
        key, known = _key(group, "receiver"), (receiver >= 0) & (receiver < self.receivers)
        require(known.all(), key, f"must be from 0 to {self.receivers - 1}")
        found = _measurements(self.receivers, np.diff(first), receiver, *columns)
        rising = (np.diff(found.receiver) > 0) | (np.diff(found.burst) > 0)
        require(rising.all(), key, "must rise within each burst, and name no receiver twice")
        return found

    @staticmethod
    def datasets(part: Measurements) -> dict[str, NDArray[Any]]:
        own = {"link_count": part.link_count.astype(np.int16), "receiver": part.receiver}
        return _common_datasets(part) | own


def _common_datasets(part: Measurements) -> dict[str, NDArray[Any]]:
    clocks = {name: getattr(part, name) for name in CLOCK_COLUMNS if hasattr(part, name)}
    return {"cir": part.windows, "window_start": part.start} | clocks


def _measurements(
    receivers: int, link_count: NDArray[np.int64], *columns: NDArray[Any]
) -> Measurements:
    """From [link] columns in whatever types the file has."""
    receiver, start, cir, *clocks = columns
    if cir.dtype != np.int16:
        cir = cir.astype(np.float32, copy=False)
        require(np.isfinite(cir).all(), "cir", "a window that was heard holds NaN or infinity")
    kind = Synchronised if clocks else Measurements
    return kind(
        receivers, link_count, receiver.astype(np.int16), start.astype(np.int64), cir, *clocks
    )


def _key(group: Any, name: str) -> str:
    return f"{group.name}/{name}".lstrip("/")


def checked_dataset(group: Any, name: str, shape: tuple[int | None, ...], kinds: str) -> Any:
    key = _key(group, name)
    inside = isinstance(group.get(name, getlink=True), h5py.HardLink)
    require(inside, key, "this dataset is missing; `cirloc import` converts other layouts")
    data = group[name]
    require(isinstance(data, h5py.Dataset), key, "is a group, not a dataset")
    require(not (data.external or data.is_virtual), key, "its values lie in another file")
    fits = data.ndim == len(shape) and all(n in (None, data.shape[i]) for i, n in enumerate(shape))
    wanted = ", ".join("any" if n is None else str(n) for n in shape)
    require(fits, key, f"has shape {list(data.shape or ())}, not [{wanted}]")
    numbers = "numbers" if "f" in kinds else "whole numbers"
    require(data.dtype.kind in kinds, key, f"holds {data.dtype}, not {numbers}")
    return data
