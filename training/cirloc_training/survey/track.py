"""The reference track: true positions by its own clock, moved into the site's frame."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Point
from cirloc_shared.tables import Chunk, Table

MAX_ROWS = 10_000_000
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
SEGMENT_M = 10.0
MIN_SEGMENTS = 12

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class TrackFormat:
    """How to read a track. In the site's frame a point is `shift_m + rotation(scale * point)`."""

    columns: tuple[str, ...] | None = None  # time, x, y and perhaps z; "-name" reverses an axis
    time_unit: str = "s"
    scale: float = 1.0  # metres a unit
    rotate_deg: float = 0.0  # anticlockwise about z
    shift_m: Point = (0.0, 0.0, 0.0)
    height_m: float | None = None  # the tag's z in the site's frame, in place of the track's
    max_gap_s: float | None = None  # by default 1.5 times the usual interval, and 0.1 s at least


@dataclass(frozen=True)
class Track:
    time_s: Floats  # [row], rising
    position: Floats  # [row, 3], metres; NaN where the reference system had lost the tag
    max_gap_s: float
    segment: NDArray[np.int64] | None = None  # [row]

    def at(self, time_s: Floats) -> Floats:
        """[time, 3] positions; NaN in a gap, before the track's start and after its end."""
        row = self._row(time_s)
        share = (time_s - self.time_s[row]) / self._span_s[row]
        share[(share < 0) | (share > 1)] = np.nan
        before = self.position[row]
        position: Floats = before + share[:, None] * (self.position[row + 1] - before)
        return position

    def segments(self, time_s: Floats) -> NDArray[np.int64]:
        """The track's own segments at these times, or else equal stretches of its way."""
        if self.segment is not None:
            return self.segment[self._row(time_s)]
        marks_s = np.linspace(time_s.min(), time_s.max(), len(self._strides_m) + 1)
        way_m = np.append(0, np.cumsum(np.nan_to_num(_steps_m(self.at(marks_s))) + 1e-9))
        count = max(MIN_SEGMENTS, round(way_m[-1] / SEGMENT_M))
        share = np.interp(time_s, marks_s, way_m) / way_m[-1]
        return np.asarray(np.minimum(share * count, count - 1), np.int64)

    @cached_property
    def speed_m_per_s(self) -> float:
        """A brisk speed of this track."""
        stride_s = np.ptp(self.time_s) / len(self._strides_m)
        strides_m = self._strides_m[~np.isnan(self._strides_m)]
        return float(np.quantile(strides_m, 0.9) / stride_s) if len(strides_m) else 0.0

    @cached_property
    def _strides_m(self) -> Floats:
        """The way in each quarter of a second; from row to row, jitter would count as movement."""
        count = min(MAX_ROWS // 10, math.ceil(np.ptp(self.time_s) * 4))
        return _steps_m(self.at(np.linspace(self.time_s[0], self.time_s[-1], count + 1)))

    @cached_property
    def _span_s(self) -> Floats:
        span_s = np.diff(self.time_s)
        return np.where(span_s <= self.max_gap_s, span_s, np.nan)

    def _row(self, time_s: Floats) -> NDArray[np.int64]:
        return (np.searchsorted(self.time_s, time_s, "right") - 1).clip(0, len(self.time_s) - 2)


def _steps_m(position: Floats) -> Floats:
    steps: Floats = np.linalg.norm(np.diff(position, axis=0), axis=1)
    return steps


def read_track(path: Path, form: TrackFormat) -> Track:
    numbers = (form.scale, form.rotate_deg, *form.shift_m, form.height_m or 0, form.max_gap_s or 0)
    if not np.isfinite(numbers).all():
        raise CirlocError("the track's scale, rotation, shift, height and gap must be finite")
    table, time, axes = _open(path, form)
    times, points, segments, rows = [], [], [], 0
    for chunk in table.chunks():
        times.append(_times(chunk, time, SECONDS[form.time_unit]))
        points.append(chunk.numbers([axis.removeprefix("-") for axis in axes], gaps=True))
        if "segment" in table:
            segments.append(chunk.integers("segment"))
        if (rows := rows + len(chunk)) > MAX_ROWS:
            raise CirlocError(f"{path} has more than {MAX_ROWS:,} rows, the limit")
    time_s, first, again = np.unique(np.concatenate([[], *times]), True, True)
    if len(time_s) < 2:
        raise CirlocError(f"{path} needs positions at two times or more")
    position = np.zeros((rows, 3))
    position[:, : len(axes)] = np.concatenate(points) * [-1 if a[0] == "-" else 1 for a in axes]
    cos, sin = math.cos(math.radians(form.rotate_deg)), math.sin(math.radians(form.rotate_deg))
    position = form.scale * position @ [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]] + form.shift_m
    if (apart := np.linalg.norm(position - position[first][again], axis=1) > 0.02).any():
        raise CirlocError(
            f"{path} has two places at the time {time_s[again[apart.argmax()]]:.3f} s; give one "
            "tag's track, and its times with all their decimals"
        )
    position = position[first]
    if form.height_m is not None:
        position[:, 2] = form.height_m
    position[np.isnan(position).any(axis=1)] = np.nan
    max_gap_s = form.max_gap_s or max(0.1, 1.5 * float(np.median(np.diff(time_s))))
    return Track(time_s, position, max_gap_s, np.concatenate(segments)[first] if segments else None)


def _open(path: Path, form: TrackFormat) -> tuple[Table, str, list[str]]:
    if form.columns:
        if len(form.columns) not in (3, 4) or not all(name.strip("-") for name in form.columns):
            raise CirlocError("--columns takes the names of time, x, y and perhaps z")
        table = Table(path, [name.removeprefix("-") for name in form.columns])
        time, *axes = form.columns
    else:
        names = ("time_s", "time", "time (s)", "timestamp", "t")
        table = Table(path, ["x", "y"], ["z", *names])
        time, axes = (
            next((n for n in names if n in table), ""),
            ["x", "y", "z"][: 2 + ("z" in table)],
        )
        if not time:
            raise CirlocError(f"{path} has no column 'time_s'; name its columns with --columns")
    if len(axes) < 3 and form.height_m is None:
        raise CirlocError(f"{path} has no column 'z'; give the tag's height with --height")
    return table, time, axes


def _times(chunk: Chunk, column: str, unit_s: float) -> Floats:
    cells = chunk.text(column)
    if ":" not in cells[0].as_py():
        return chunk.numbers([column])[:, 0] * unit_s
    # A time with no zone is read as UTC. The offset that this leaves is found like any other.
    zone = "UTC" if any(mark in cells[0].as_py()[10:] for mark in "Z+-") else None
    try:
        stamps = cells.cast(pa.timestamp("ns", zone)).cast(pa.int64())
    except pa.ArrowInvalid as error:
        raise CirlocError(
            f"{chunk.table.path}, column {column!r}: give seconds, or ISO 8601 such as "
            f"2031-05-17T09:30:00.250Z ({error})"
        ) from error
    return np.asarray(stamps).astype(np.float64) * 1e-9
