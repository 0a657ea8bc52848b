"""Reads a reference system's export as a track in the site's frame."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Point
from cirloc_shared.tables import Chunk
from cirloc_training.survey.exports import AXES, METRES, SECONDS, TIMES, Export
from cirloc_training.survey.track import Floats, Track

log = logging.getLogger(__name__)

MAX_ROWS = 10_000_000
MAX_COORDINATE = 1e15
"""Larger values are cut to this, so that their squares stay finite until they are left out."""
DAY_S = 86_400
_TIME_OF_DAY = (
    r"(?i)^(?P<date>.*\s|)(?P<h>\d\d?):(?P<m>\d\d):(?P<s>\d\d(?:\.\d+)?) ?(?P<half>[AP]M|)$"
)


@dataclass(frozen=True, slots=True)
class TrackFormat:
    """How to read a track. In the site's frame a point is `shift_m + rotation(scale * point)`."""

    columns: tuple[str, ...] | None = None  # time, x, y and perhaps z; "-name" reverses an axis
    time_unit: str | None = None  # by default the file's, or seconds
    scale: float | None = None  # metres a unit; by default the file's, or 1
    rotate_deg: float = 0.0  # anticlockwise about z
    shift_m: Point = (0.0, 0.0, 0.0)
    height_m: float | None = None  # the tag's z in the site's frame, in place of the track's
    max_gap_s: float | None = None  # by default 1.5 times the usual interval, and 0.1 s at least
    rate_hz: float | None = None  # if the times are frame numbers; by default the file's


def read_track(path: Path, form: TrackFormat) -> Track:
    options = (form.scale, form.rotate_deg, *form.shift_m, form.height_m, form.max_gap_s)
    if not all(math.isfinite(value or 0) for value in (*options, form.rate_hz)):
        raise CirlocError("the track's scale, rotation, shift, height, gap and rate must be finite")
    table = Export(path, [name.removeprefix("-") for name in form.columns or ()])
    time, *axes = _columns(table, form)
    times, points, segments, rows = [], [], [], 0
    for chunk in table.chunks():
        times.append(_times(table, chunk, time, form))
        points.append(chunk.numbers(axes, gaps=True).clip(-MAX_COORDINATE, MAX_COORDINATE))
        if "segment" in table:
            segments.append(chunk.integers("segment"))
        if (rows := rows + len(chunk)) > MAX_ROWS:
            raise CirlocError(f"{path} has more than {MAX_ROWS:,} rows, the limit")
    if rows < 2:
        raise CirlocError(f"{path} needs positions at two times or more")
    time_s, of_day = np.concatenate([seconds for seconds, _ in times]), times[0][1]
    if of_day:
        time_s = np.unwrap(time_s, period=DAY_S)
    if _ends_within_a_cell(chunk, [time, *axes]):
        log.warning("%s: left out the last row, which is cut off", path)
        time_s = time_s[:-1]
    position = _in_site_frame(table, axes, np.concatenate(points)[: len(time_s)], form)
    time_s, first, again = np.unique(time_s, True, True)
    if (apart := np.linalg.norm(position - position[first][again], axis=1) > 0.02).any():
        raise CirlocError(
            f"{path} has two places at the time {time_s[again[apart.argmax()]]:.3f} s; give one "
            "tag's track, and its times with all their decimals"
        )
    if len(time_s) < 2:
        raise CirlocError(f"{path} needs positions at two times or more")
    max_gap_s = form.max_gap_s or max(0.1, 1.5 * float(np.median(np.diff(time_s))))
    segment = np.concatenate(segments)[first] if segments else None
    return Track(time_s, position[first], max_gap_s, segment)


def _columns(table: Export, form: TrackFormat) -> list[int]:
    """The indices of time, x, y and perhaps z."""
    wanted: list[tuple[str, ...]] = [TIMES, *AXES]
    if form.columns:
        if len(form.columns) not in (3, 4) or not all(name.strip("-") for name in form.columns):
            raise CirlocError("--columns takes the names or numbers of time, x, y and perhaps z")
        wanted = [(name.removeprefix("-"),) for name in form.columns]
    found = [table.find(names) for names in wanted]
    for names, index in zip(wanted[: 4 if form.columns else 3], found, strict=False):
        if index is None:
            has = f"has no column {names[0]!r}, but {', '.join(table.columns):.200}"
            raise CirlocError(
                f"{table.path} {'has no header' if table.columns[:1] == ('1',) else has}; give the "
                "names or numbers of time, x, y and z with --columns, such as 1,2,3,4"
            )
    return [index for index in found if index is not None]


def _ends_within_a_cell(chunk: Chunk, columns: list[int]) -> bool:
    """Whether the file stops in a cell that is read, and is shorter than the ten above it."""
    last = chunk.cells.num_columns - 1
    lengths = np.asarray(pc.utf8_length(chunk.text(last)[-11:]))
    with chunk.table.path.open("rb") as file:
        file.seek(-1, 2)
        unended = file.read() not in b"\r\n"
    return unended and last in columns and len(lengths) > 10 and lengths[-1] < lengths[:-1].min()


def _in_site_frame(table: Export, axes: list[int], points: Floats, form: TrackFormat) -> Floats:
    """[row, 3] in metres, from the [row, axis] `points` of the columns `axes`."""
    stated = [table.unit(axis, METRES) for axis in axes]
    usual = next(filter(None, stated), 1.0)
    position = np.full((len(points), 3), np.nan)
    position[:, : len(axes)] = points * [form.scale or unit or usual for unit in stated]
    for axis, name in enumerate((form.columns or ())[1:]):
        position[:, axis] *= -1 if name.startswith("-") else 1
    for axis in np.flatnonzero(np.isnan(position).all(axis=0)).tolist():
        if axis < 2:
            raise CirlocError(f"{table.path}: column {table.layout.header[axes[axis]]!r} is empty")
        if form.height_m is None:
            lack = "has an empty column for z" if len(axes) == 3 else "has no column 'z'"
            raise CirlocError(f"{table.path} {lack}; give the tag's height with --height")
    if table.is_motive() and not form.columns and not np.isnan(position[:, 2]).all():
        # Motive has y upwards unless the export was told otherwise, which the file does not say.
        _, y_m, z_m = np.ptp(np.nanquantile(position, [0.25, 0.75], axis=0), axis=0)
        if y_m < z_m:
            log.warning("%s has y upwards, so it is read as with --columns Time,X,-Z,Y", table.path)
            position = position[:, [0, 2, 1]] * [1, -1, 1]
    cos, sin = math.cos(math.radians(form.rotate_deg)), math.sin(math.radians(form.rotate_deg))
    position[:, :2] = position[:, :2] @ [[cos, sin], [-sin, cos]]
    position += form.shift_m
    if form.height_m is not None:
        position[:, 2] = form.height_m
    position[np.isnan(position).any(axis=1)] = np.nan
    return position


def _times(table: Export, chunk: Chunk, column: int, form: TrackFormat) -> tuple[Floats, bool]:
    """[row] seconds, and whether they begin anew at midnight."""
    cells = chunk.text(column)
    if ":" not in (first := cells[0].as_py()):
        return chunk.numbers([column])[:, 0] * _unit_s(table, column, form), False
    cells = pc.replace_substring(cells, ",", ".")
    if first[4:5] != "-":
        return _times_of_day(chunk, column, pc.extract_regex(cells, _TIME_OF_DAY)), True
    dated = pc.match_substring_regex(cells, r"^\d{4}-")
    chunk.require(np.asarray(dated), [column], "is not a time such as 2031-05-17T09:30:00.250Z")
    # A time with no zone is read as UTC. The offset that this leaves is found like any other.
    zone = "UTC" if any(mark in first[10:] for mark in "Z+-") else None
    try:
        stamps = cells.cast(pa.timestamp("ns", zone)).cast(pa.int64())
    except pa.ArrowInvalid as error:
        raise CirlocError(
            f"{table.path}, column {table.layout.header[column]!r}: give seconds, or ISO 8601 "
            f"such as 2031-05-17T09:30:00.250Z ({error})"
        ) from error
    return np.asarray(stamps).astype(np.float64) * 1e-9, False


def _unit_s(table: Export, column: int, form: TrackFormat) -> float:
    if form.rate_hz:
        return 1 / form.rate_hz
    if form.time_unit:
        return SECONDS[form.time_unit]
    if stated := table.unit(column, SECONDS):
        return stated
    name = table.layout.header[column]
    if not name.casefold().startswith("frame") or "time" in name.casefold():
        return 1.0
    if rate_hz := table.rate_hz():
        return 1 / rate_hz
    raise CirlocError(f"{table.path} counts frames, but does not say their rate; give --rate-hz")


def _times_of_day(chunk: Chunk, column: int, parts: pa.StructArray) -> Floats:
    """A date such as 01/02/2031 is ambiguous, so it only has to stay the same until midnight."""
    problem = "is not a time such as 09:30:00.250 or 2031-05-17T09:30:00.250Z"
    chunk.require(np.asarray(parts.is_valid()), [column], problem)
    hour, minute, second = (np.asarray(parts.field(name).cast(pa.float64())) for name in "hms")
    half = np.asarray(pc.utf8_upper(parts.field("half")))
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "PM"))
    time_s: Floats = (hour * 60 + minute) * 60 + second
    date = np.asarray(chunk.text("date") if "date" in chunk.table else parts.field("date"))
    same_day = (date[1:] == date[:-1]) | (np.abs(np.diff(time_s)) > DAY_S / 2)
    problem = "is on another day than the row above; merge each day apart, or give ISO 8601 times"
    chunk.require(np.append(True, same_day), [column], problem)
    return time_s
