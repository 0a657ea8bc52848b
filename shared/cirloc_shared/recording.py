"""Recordings: joined bursts in an HDF5 file, read and written in chunks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import NDArray

from cirloc_shared import schema
from cirloc_shared.columns import Cir, Columns
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic
from cirloc_shared.schema import require
from cirloc_shared.site import MAX_TAG_ID, Radio, Receiver, ReferenceTag, Site
from cirloc_shared.timebase import TimeBase

FORMAT = 1
CHUNK_TAPS = 2_000_000
MAX_BURSTS = 50_000_000
MAX_REFERENCE_TAPS = 20_000_000
MAX_REFERENCE_TAGS = 256
MOVED_M = 0.05
"""A receiver this far from where a model has it is not that model's receiver."""


@dataclass(frozen=True, slots=True)
class Measurements(Columns):
    """The raw windows of whole bursts. Where `heard` is false, the rest is zero."""

    cir: Cir  # [burst, receiver, tap, 2]
    window_start: NDArray[np.int64]  # [burst, receiver], hardware ticks
    heard: NDArray[np.bool_]  # [burst, receiver]

    def counters(
        self, base: TimeBase, taps: NDArray[np.float32] | float = 0.0
    ) -> NDArray[np.int64]:
        """[burst, receiver] the counter at `taps` taps into each window, in fine ticks."""
        return base.counter(self.window_start, taps)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return super(Measurements, type(parts[0])).concatenate(parts)


@dataclass(frozen=True, slots=True)
class Synchronised(Measurements):
    """Windows from free clocks, in site time. One whose clock was not known is not `heard`."""

    fine_ticks: NDArray[np.int32]  # [burst, receiver], by which it starts after `window_start`
    doubt_m: NDArray[np.float32]  # [burst, receiver], the standard error of that time

    def counters(
        self, base: TimeBase, taps: NDArray[np.float32] | float = 0.0
    ) -> NDArray[np.int64]:
        return (base.counter(self.window_start, taps) + self.fine_ticks) & base.mask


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
                self._load(site)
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
        rows = np.arange(len(self)) if rows is None else rows
        for part in np.split(rows, np.flatnonzero(np.diff(rows // self._step)) + 1):
            if len(part):
                with self._blamed():
                    chunk = self._measurements(self._file, slice(part[0], part[-1] + 1))
                yield part, chunk if len(part) == len(chunk) else chunk[part - part[0]]

    def reference_chunks(self) -> Iterator[Reference]:
        """All bursts of the reference tags, of which `reference` may be only a sample."""
        for start in range(0, len(self._places), self._step):
            with self._blamed():
                part = self._reference(slice(start, start + self._step))
            yield part

    @property
    def _step(self) -> int:
        return max(1, CHUNK_TAPS // (len(self.site.receivers) * self.site.radio.taps))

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
        found = file.attrs.get("format", FORMAT)
        require(found <= FORMAT, "format", f"{found} is from a later cirloc; upgrade cirloc")
        bursts, receivers, taps = _check_windows(file, None, None)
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
        places, step, ids, self._reference_s = np.empty((0, 3)), 1, None, None
        if "reference" in file:
            count = _check_windows(file["reference"], receivers, taps)[0]
            places = _finite(file["reference"], "position", (count, 3), np.float64)
            step = count * receivers * taps // MAX_REFERENCE_TAPS + 1
            self._reference_s = _optional(file["reference"], "time_s", (count,), np.float64)
            if (ids := _optional(file["reference"], "tag", (count,), np.int64)) is not None:
                fit = ((ids >= 0) & (ids <= MAX_TAG_ID)).all()
                require(fit, "reference/tag", "ids must fit 32 bits")
        self._places, self._reference_ids = places, ids
        own = _read_site(file, receivers, taps, places, ids)
        self.site = site or own
        self._columns = _match(own, self.site)
        self.reference = None
        if len(places):
            # An even stride could skip a tag that sends in turn with others; a sample cannot.
            kept = np.flatnonzero(np.random.default_rng(0).integers(step, size=len(places)) == 0)
            self.reference = self._reference(kept if step > 1 else slice(None))

    def _reference(self, rows: slice | NDArray[np.int64]) -> Reference:
        ids, time_s = self._reference_ids, self._reference_s
        return Reference(
            self._measurements(self._file["reference"], rows),
            self._places[rows],
            None if ids is None else ids[rows].astype(np.uint32),
            None if time_s is None else time_s[rows],
        )

    def _measurements(self, group: Any, rows: slice | NDArray[np.int64]) -> Measurements:
        cir, start, heard = (group[name][rows] for name in ("cir", "window_start", "heard"))
        heard = heard.astype(bool)
        if self._columns is not None:
            cir, start = cir[:, self._columns], start[:, self._columns]
            heard = heard[:, self._columns] & (self._columns >= 0)
        cir[~heard], start[~heard] = 0, 0
        if cir.dtype != np.int16:
            cir = cir.astype(np.float32, copy=False)
            require(np.isfinite(cir).all(), "cir", "a window that was heard holds NaN or infinity")
        columns = np.ascontiguousarray(cir), start.astype(np.int64), heard
        if "fine_ticks" in group and self._columns is None:  # the sample in a model's folder
            return Synchronised(*columns, group["fine_ticks"][rows], group["doubt_m"][rows])
        return Measurements(*columns)


def checked_dataset(group: Any, name: str, shape: tuple[int | None, ...], kinds: str) -> Any:
    key = f"{group.name}/{name}".lstrip("/")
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


def _check_windows(group: Any, receivers: int | None, taps: int | None) -> tuple[int, int, int]:
    shape = checked_dataset(group, "cir", (None, receivers, taps, 2), "if").shape
    checked_dataset(group, "window_start", shape[:2], "iu")
    checked_dataset(group, "heard", shape[:2], "biu")
    return shape[0], shape[1], shape[2]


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
    """For each receiver of `site`, its column in the file or -1; None if they are in order."""
    if differences := site.radio.differences(own.radio):
        raise CirlocError(f"is from another radio than expected: {'; '.join(differences)}")
    if own.radio.clocks != site.radio.clocks:
        raise CirlocError(f"its clocks are {own.radio.clocks}, not {site.radio.clocks} as expected")
    if own.radio.clocks == "free" and own.radio.counter_bits != site.radio.counter_bits:
        raise CirlocError(
            f"counter_bits is {own.radio.counter_bits}, not {site.radio.counter_bits}"
        )
    columns = [own.names.index(name) if name in own.names else -1 for name in site.names]
    if sum(column >= 0 for column in columns) < 3:
        raise CirlocError(
            f"is from another site: its receivers are {', '.join(own.names)}, "
            f"not {', '.join(site.names)}"
        )
    for receiver, column in zip(site.receivers, columns, strict=True):
        here, there = own.receivers[column].position, receiver.position
        if column >= 0 and here and there and np.linalg.norm(np.subtract(here, there)) > MOVED_M:
            raise CirlocError(
                f"is from another site: receiver {receiver.name!r} is at {here}, not at {there}"
            )
    return None if own.names == site.names else np.array(columns)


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
    with atomic(path, force) as draft, h5py.File(draft, "w") as file:
        file.attrs.update(format=FORMAT, site=schema.to_json(site))
        for key in ("sample_rate_hz", "tick_rate_hz", "carrier_hz", "bandwidth_hz"):
            if rate := getattr(site.radio, key):
                file.attrs[key] = rate
        if site.radio.clocks == "free":
            file.attrs.update(clocks="free", counter_bits=site.radio.counter_bits)
        if site.positions is not None:
            file["receiver_position"] = site.positions
        if site.obstacles:
            file["obstacles"] = np.array(site.obstacles)
        for chunk in chunks:
            for part in chunk:
                _append(file, part)
        if "cir" not in file or not len(file["cir"]):
            raise CirlocError(f"there are no bursts to write to {path}")
        for each in [reference] if isinstance(reference, Reference) else reference or ():
            _append(file.require_group("reference"), each.measurements)
            _append(file["reference"], each, each.__match_args__[1:])
        return len(file["cir"])


def _append(group: Any, part: Measurements | Labels | Reference, names: Sequence[str] = ()) -> None:
    for name in names or part.__match_args__:
        if (values := getattr(part, name)) is None:
            continue
        if name not in group:
            row = values.shape[1:]
            block = (max(1, 32768 // int(np.prod(row))), *row)
            group.create_dataset(name, (0, *row), values.dtype, maxshape=(None, *row), chunks=block)
        data, start = group[name], len(group[name])
        data.resize(start + len(values), axis=0)
        data[start:] = values
