"""Recordings: joined bursts in an HDF5 file, read and written in chunks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import NDArray

from cirloc_shared import schema
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic
from cirloc_shared.measurements import Measurements as Measurements
from cirloc_shared.schema import require
from cirloc_shared.site import MAX_TAG_ID, Radio, Receiver, ReferenceTag, Site, listed
from cirloc_shared.stored_windows import MAX_BURSTS as MAX_BURSTS
from cirloc_shared.stored_windows import DenseWindows, SparseWindows, checked_dataset

MAX_DENSE_RECEIVERS = 48
"""In a larger site most receivers miss a burst, so only the links that were heard are stored."""
CHUNK_TAPS = 2_000_000
DENSE_CHUNKS = 8
"""A chunk's dense `cir` has at most so many times CHUNK_TAPS."""
MAX_REFERENCE_TAPS = 20_000_000
MAX_REFERENCE_TAGS = 1024
MOVED_M = 0.05
"""A receiver this far from where a model has it is not that model's receiver."""


@dataclass(frozen=True, slots=True)
class Labels:
    """What is known of each burst beside its windows."""

    time_s: NDArray[np.float64]  # [burst]
    tag: NDArray[np.uint32]  # [burst]
    position: NDArray[np.float64] | None = None  # [burst, 3], metres
    segment: NDArray[np.int64] | None = None  # [burst]


@dataclass(frozen=True, slots=True)
class Reference:
    """Bursts of the reference tags. Only free clocks need their tags and times."""

    measurements: Measurements
    position: NDArray[np.float64]  # [burst, 3], metres
    tag: NDArray[np.uint32] | None = None  # [burst]
    time_s: NDArray[np.float64] | None = None  # [burst], on the clock of the labels' `time_s`


class Recording:
    """An open recording. Labels and reference bursts are in memory; `chunks` reads the rest.

    Given a `site`, the recording must be from it, and is seen through it: the receiver axis is
    the site's, matched by name, and a receiver that the file lacks has heard nothing.

    Free clocks' counters are given as they are; `cirloc_training.free_clocks` puts them on one.
    """

    def __init__(self, path: Path | str, site: Site | None = None) -> None:
        self.path = Path(path)
        with self._blamed():
            self._file = h5py.File(path, "r")
        try:
            with self._blamed():
                self._load(site)
            self.reference = self._reference_sample()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self.labels.time_s)

    def truth(self) -> NDArray[np.float64]:
        """The true positions, [burst, 3] in metres."""
        if self.labels.position is None:
            raise CirlocError(f"{self.path} is unlabelled: it has no dataset 'position'")
        return self.labels.position

    def chunks(
        self, rows: NDArray[np.int64] | None = None
    ) -> Iterator[tuple[NDArray[np.int64], Measurements]]:
        """Yield the bursts in `rows` (ascending; all by default), each chunk with its rows."""
        return self._chunks(self._windows, np.arange(len(self)) if rows is None else rows)

    def reference_chunks(self) -> Iterator[Reference]:
        """All bursts of the reference tags, of which `reference` may be only a sample."""
        if self._reference_windows:
            for rows, chunk in self._chunks(self._reference_windows, np.arange(len(self._places))):
                yield self._reference(rows, chunk)

    def _chunks(
        self, stored: DenseWindows | SparseWindows, rows: NDArray[np.int64]
    ) -> Iterator[tuple[NDArray[np.int64], Measurements]]:
        step = chunk_bursts(self.site, stored.stored / max(1, stored.bursts))
        for part in np.split(rows, np.flatnonzero(np.diff(rows // step)) + 1):
            if len(part):
                with self._blamed():
                    chunk = stored.read(part[0], part[-1] + 1)
                chunk = chunk if len(part) == len(chunk) else chunk[part - part[0]]
                yield part, self._in_site(chunk)

    def _in_site(self, chunk: Measurements) -> Measurements:
        """With the site's receivers in place of the file's."""
        if self._in_site_index is None:
            return chunk
        chunk = chunk.only(self._in_site_index[chunk.receiver] >= 0)
        receiver, *others = chunk.link_columns()
        shape = len(chunk), len(self.site.receivers)
        return chunk.from_links(shape, chunk.burst, self._in_site_index[receiver], *others)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except CirlocError as error:
            raise CirlocError(f"{self.path}: {error}") from error
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            problem = "is not a whole HDF5 recording" if self.path.is_file() else "is not a file"
            raise CirlocError(f"{self.path} {problem} ({error})") from error

    def _load(self, site: Site | None) -> None:
        file = self._file
        found = file.attrs.get("format", DenseWindows.FORMAT)
        later = f"{found} is from a later cirloc; upgrade cirloc"
        require(found <= SparseWindows.FORMAT, "format", later)
        layout = SparseWindows if found == SparseWindows.FORMAT else DenseWindows
        self._windows = windows = layout(file)
        bursts, receivers, taps = windows.bursts, windows.receivers, windows.taps
        require(0 < bursts <= MAX_BURSTS, "cir", f"{bursts:,} bursts, not 1 to {MAX_BURSTS:,}")
        tag = _optional(file, "tag", (bursts,), np.int64)
        tag = np.zeros(bursts, np.int64) if tag is None else tag
        require(tag.min() >= 0 and tag.max() <= MAX_TAG_ID, "tag", "ids must fit 32 bits")
        self.labels = Labels(
            _finite(file, "time_s", (bursts,), np.float64),
            tag.astype(np.uint32),
            _optional(file, "position", (bursts, 3), np.float64),
            _optional(file, "segment", (bursts,), np.int64),
        )
        places, ids, self._reference_s = np.empty((0, 3)), None, None
        self._reference_windows = fixed = layout(file["reference"]) if "reference" in file else None
        if fixed:
            fits, count = (fixed.receivers, fixed.taps) == (receivers, taps), fixed.bursts
            require(fits, "reference/cir", "its receivers or taps are not those of cir")
            places = _finite(file["reference"], "position", (count, 3), np.float64)
            self._reference_s = _optional(file["reference"], "time_s", (count,), np.float64)
            if (ids := _optional(file["reference"], "tag", (count,), np.int64)) is not None:
                fit = ((ids >= 0) & (ids <= MAX_TAG_ID)).all()
                require(fit, "reference/tag", "ids must fit 32 bits")
        self._places, self._reference_ids = places, ids
        own = _read_site(file, receivers, taps, places, ids)
        self.site = site or own
        self._in_site_index = _match(own, self.site)

    def _reference_sample(self) -> Reference | None:
        stored = self._reference_windows
        if not stored or not stored.bursts:
            return None
        # An even stride could skip a tag that sends in turn with others; a sample cannot.
        step = stored.stored * stored.taps // MAX_REFERENCE_TAPS + 1
        rows = np.flatnonzero(np.random.default_rng(0).integers(step, size=stored.bursts) == 0)
        parts = [chunk for _, chunk in self._chunks(stored, rows)]
        return self._reference(rows, Measurements.concatenate(parts))

    def _reference(self, rows: NDArray[np.int64], measurements: Measurements) -> Reference:
        ids, time_s = self._reference_ids, self._reference_s
        return Reference(
            measurements,
            self._places[rows],
            None if ids is None else ids[rows].astype(np.uint32),
            None if time_s is None else time_s[rows],
        )


def chunk_bursts(site: Site, windows_a_burst: float) -> int:
    """How many bursts make a chunk of a few megabytes."""
    windows_a_burst = max(windows_a_burst, len(site.receivers) / DENSE_CHUNKS)
    return max(1, int(CHUNK_TAPS // (windows_a_burst * site.radio.taps)))


def _finite(group: Any, name: str, shape: tuple[int | None, ...], dtype: type) -> NDArray[Any]:
    data = checked_dataset(group, name, shape, "iu" if dtype is np.int64 else "iuf")
    values: NDArray[Any] = data[...].astype(dtype)
    bad = np.argwhere(~np.isfinite(values))
    if len(bad):
        raise CirlocError(f"{data.name[1:]}: NaN or infinity, first in row {bad[0, 0]}")
    return values


def _optional(
    group: Any, name: str, shape: tuple[int | None, ...], dtype: type
) -> NDArray[Any] | None:
    return _finite(group, name, shape, dtype) if name in group else None


def _read_site(
    file: Any, receivers: int, taps: int, places: NDArray[np.float64], ids: NDArray[np.int64] | None
) -> Site:
    if "site" in file.attrs:
        site = schema.parse(Site, file.attrs["site"].encode(), "json", "attribute site")
        fits = (len(site.receivers), site.radio.taps) == (receivers, taps)
        require(fits, "attribute site", "its receivers or taps are not those of cir")
        return site
    for key in ("sample_rate_hz", "tick_rate_hz"):
        require(key in file.attrs, key, "this attribute is missing")
    keys = ("sample_rate_hz", "tick_rate_hz", "carrier_hz", "bandwidth_hz")
    rates: Any = {key: float(file.attrs[key]) for key in keys if key in file.attrs}
    positions = _optional(file, "receiver_position", (receivers, 3), np.float64)
    boxes = _optional(file, "obstacles", (None, 2, 3), np.float64)
    named = file.attrs.get("clocks", "shared")
    clocks: Any = named.decode() if isinstance(named, bytes) else str(named)
    require(clocks in ("shared", "free"), "clocks", f"is {clocks!r:.60}, not 'shared' or 'free'")
    places, first = np.unique(places, axis=0, return_index=True)
    if ids is None or clocks == "shared":  # the reference tags get the last ids that there are
        ids, first = MAX_TAG_ID - np.arange(len(places)), np.arange(len(places))
    tags = list(zip(ids[first].tolist(), places.tolist(), strict=True))[:MAX_REFERENCE_TAGS]
    bits = int(file.attrs.get("counter_bits", 64))
    return Site(
        Radio(taps=taps, counter_bits=bits, clocks=clocks, **rates),
        tuple(
            Receiver(str(i), None if positions is None else tuple(positions[i].tolist()))
            for i in range(receivers)
        ),
        tuple(ReferenceTag(tag, tuple(place)) for tag, place in tags),
        obstacles=() if boxes is None else tuple((tuple(a), tuple(b)) for a, b in boxes.tolist()),
    )


def _match(own: Site, site: Site) -> NDArray[np.int64] | None:
    """For each receiver of the file, its index in `site` or -1; None if they are in order."""
    if differences := site.radio.differences(own.radio):
        raise CirlocError(f"is from another radio than expected: {'; '.join(differences)}")
    if own.radio.clocks != site.radio.clocks:
        raise CirlocError(f"its clocks are {own.radio.clocks}, not {site.radio.clocks} as expected")
    if own.radio.clocks == "free" and own.radio.counter_bits != site.radio.counter_bits:
        raise CirlocError(
            f"counter_bits is {own.radio.counter_bits}, not {site.radio.counter_bits}"
        )
    by_name = {name: index for index, name in enumerate(site.names)}
    indices = [by_name.get(name, -1) for name in own.names]
    if sum(index >= 0 for index in indices) < 3:
        raise CirlocError(
            f"is from another site: its receivers are {listed(own.names)}, not {listed(site.names)}"
        )
    for receiver, index in zip(own.receivers, indices, strict=True):
        here, there = receiver.position, site.receivers[index].position
        if index >= 0 and here and there and np.linalg.norm(np.subtract(here, there)) > MOVED_M:
            raise CirlocError(
                f"is from another site: receiver {receiver.name!r} is at {here}, not at {there}"
            )
    return None if own.names == site.names else np.array(indices)


def write_recording(
    path: Path,
    site: Site,
    chunks: Iterable[tuple[Measurements, Labels]],
    reference: Reference | Iterable[Reference] | None = None,
    force: bool = False,
) -> int:
    """Write a recording, whole or not at all, and return the number of its bursts.

    A `reference` that comes in parts is read after the `chunks`.
    """
    layout = DenseWindows if len(site.receivers) <= MAX_DENSE_RECEIVERS else SparseWindows
    with atomic(path, force, private=True) as draft, h5py.File(draft, "w") as file:
        file.attrs.update(format=layout.FORMAT, site=schema.to_json(site))
        if layout is SparseWindows:
            file.attrs["receivers"] = len(site.receivers)
        for key in ("sample_rate_hz", "tick_rate_hz", "carrier_hz", "bandwidth_hz"):
            if rate := getattr(site.radio, key):
                file.attrs[key] = rate
        if site.radio.clocks == "free":
            file.attrs.update(clocks="free", counter_bits=site.radio.counter_bits)
        if site.positions is not None:
            file["receiver_position"] = site.positions
        if site.obstacles:
            file["obstacles"] = np.array(site.obstacles)
        for measurements, labels in chunks:
            _append(file, layout.datasets(measurements) | _fields(labels))
        if "time_s" not in file or not len(file["time_s"]):
            raise CirlocError(f"there are no bursts to write to {path}")
        for each in [reference] if isinstance(reference, Reference) else reference or ():
            datasets = layout.datasets(each.measurements) | _fields(each)
            _append(file.require_group("reference"), datasets)
        return len(file["time_s"])


def _fields(part: Labels | Reference) -> dict[str, NDArray[Any]]:
    """Those that are arrays."""
    values = {name: getattr(part, name) for name in part.__match_args__}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _append(group: Any, datasets: dict[str, NDArray[Any]]) -> None:
    for name, values in datasets.items():
        if name not in group:
            row = values.shape[1:]
            block = (max(1, 32768 // int(np.prod(row))), *row)
            group.create_dataset(name, (0, *row), values.dtype, maxshape=(None, *row), chunks=block)
        data, start = group[name], len(group[name])
        data.resize(start + len(values), axis=0)
        data[start:] = values
