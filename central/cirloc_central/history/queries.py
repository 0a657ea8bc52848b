"""Questions to a history, which a server may be writing meanwhile. Memory stays bounded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from cirloc_central.history import names
from cirloc_central.history.names import Kind, Name
from cirloc_central.history.selection import END_NS, Selection
from cirloc_central.history.tables import EVENTS, POSITIONS, TIME, Table, numbers
from cirloc_shared.errors import CirlocError

BATCH_ROWS = 250_000
LONGEST_STAY_S = 60.0
"""A tag whose next position comes later than this was away, and did not stay."""
TRACK = {"x": "tracked_x", "y": "tracked_y", "z": "tracked_z", "radius_m": "tracked_radius_m"}
"""Answers give the track under these names."""


def files(history: Path, kind: Kind, selection: Selection) -> list[Name]:
    """Those that may hold selected rows, in the order of writing, and each with its span."""
    listed = names.listed(history, kind, selection.from_ns, selection.to_ns)
    spanned = (name if name.to_ns else _with_span(history, name) for name in listed)
    return [
        name
        for name in spanned
        if name.from_ns < selection.to_ns and name.end_ns > selection.from_ns
    ]


def positions(history: Path, selection: Selection, columns: Sequence[str]) -> Iterator[Table]:
    """In the order of time, in batches that are never empty."""
    found = sorted(files(history, "positions", selection), key=lambda name: name.from_ns)
    held, count = [], 0
    for name, following in zip(found, [*found[1:], None], strict=False):
        held.append(_read(history / name.text, POSITIONS, selection, columns))
        if (count := count + len(held[-1])) >= BATCH_ROWS or not following:
            rows = pa.concat_tables(held)
            rows = rows.take(np.argsort(numbers(rows, "time"), kind="stable"))
            # Late positions make files overlap, so the next one may still have earlier rows.
            done = numbers(rows, "time").searchsorted(following.from_ns) if following else len(rows)
            held, count = [rows[done:]], 0
            if done:
                yield rows[:done]


def tracks(history: Path, selection: Selection) -> Iterator[Table]:
    for rows in positions(history, selection, ["time", "tag", *TRACK.values()]):
        yield rows.rename_columns(["time", "tag", *TRACK])


def thinned(batches: Iterator[Table], from_ns: int, step_ns: int) -> Iterator[Table]:
    """The last row of each tag in each step."""
    held = None  # the latest step's rows, which the next batch may outdate
    for batch in batches:
        rows = batch if held is None else pa.concat_tables([held, batch])
        step = (numbers(rows, "time") - from_ns) // step_ns
        keys = pa.table({"tag": rows["tag"], "step": step, "row": np.arange(len(rows))})
        lasts = keys.group_by(["tag", "step"], use_threads=False).aggregate([("row", "max")])
        last = np.sort(numbers(lasts, "row_max"))
        is_done = step[last] < step[-1]
        yield rows.take(last[is_done])
        held = rows.take(last[~is_done])
    if held is not None:
        yield held


def heat(batches: Iterator[Table], cell_m: float, z_m: tuple[float, float]) -> Iterator[Table]:
    """The centres of the cells, and the seconds that tags spent in each: the totals so far."""
    held: list[Table] = []  # each tag's last row, whose stay the next batch ends
    cells: list[Table] = []
    for batch in batches:
        rows = pa.concat_tables([*held, batch]).sort_by("tag")  # the sort is stable
        tag, time_ns, x, y, z = (numbers(rows, key) for key in ("tag", "time", *"xyz"))
        goes_on, seconds = np.append(tag[1:] == tag[:-1], False), np.diff(time_ns, append=0) / 1e9
        held = [rows.filter(~goes_on)]
        stays = goes_on & (seconds <= LONGEST_STAY_S) & (z >= z_m[0]) & (z < z_m[1])
        x, y = ((np.floor(each[stays] / np.float64(cell_m)) + 0.5) * cell_m for each in (x, y))
        both = pa.concat_tables([*cells, pa.table({"x": x, "y": y, "seconds": seconds[stays]})])
        sums = both.group_by(["x", "y"], use_threads=False).aggregate([("seconds", "sum")])
        cells = [sums.rename_columns({"seconds_sum": "seconds"}).select(["x", "y", "seconds"])]
        yield cells[0]


def events(history: Path, selection: Selection, newest_first: bool = False) -> Iterator[Table]:
    """In the order of their ids."""
    order = -1 if newest_first else 1
    for name in files(history, "events", selection)[::order]:
        path = names.folder_of(history, "events") / name.text
        if len(rows := _read(path, EVENTS, selection, EVENTS.names)):
            yield rows[::order]


def span_ns(history: Path) -> tuple[int, int] | None:
    """The times of the first and the last position."""
    found = files(history, "positions", Selection())
    first_ns = last_ns = None
    for name in sorted(found, key=lambda name: name.from_ns):
        if first_ns is None or name.from_ns < first_ns:
            first_ns = min(filter(None, [first_ns, *_times_ns(history / name.text)]), default=None)
    for name in sorted(found, key=lambda name: -name.end_ns):
        if last_ns is None or name.end_ns > last_ns:
            last_ns = max(filter(None, [last_ns, *_times_ns(history / name.text)]), default=None)
    return (first_ns, last_ns) if first_ns and last_ns else None


def named(rows: Table, tag_names: Mapping[int, str]) -> Table:
    """With `name` after `tag`."""
    place = pc.index_in(rows["tag"], pa.array(tag_names, pa.uint32()))
    column = pa.array(tag_names.values(), pa.string()).take(place)
    return rows.add_column(rows.column_names.index("tag") + 1, "name", column)


def iso_times(rows: Table) -> Any:
    return np.datetime_as_string(numbers(rows, "time").view("M8[ns]"), "us", "UTC")


def _read(path: Path, schema: Any, selection: Selection, columns: Sequence[str]) -> Table:
    """Columns that an older file lacks are null."""
    time = pc.field("time")
    wanted = (time >= pa.scalar(selection.from_ns, TIME)) & (
        time < pa.scalar(selection.to_ns, TIME)
    )
    if selection.tags:
        wanted &= pc.field("tag").isin(pa.array(selection.tags, pa.uint32()))
    if selection.zones:
        wanted &= pc.field("zone").isin(selection.zones)
    if selection.after_id:
        wanted &= pc.field("id") > selection.after_id
    with _opened(path) as file:
        if file is not None:
            fragment = ds.ParquetFileFormat().make_fragment(file)
            return fragment.to_table(schema, list(columns), wanted, use_threads=False)
    return schema.empty_table().select(columns)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Opened once, since the server may replace it. It is None if the server has deleted it."""
    try:
        file = None
        with suppress(FileNotFoundError):
            file = pa.OSFile(str(path))
        yield file
    except PermissionError as error:
        raise CirlocError(f"only the server's user and group may read {path}") from error
    except (OSError, pa.ArrowException) as error:
        raise CirlocError(f"{path} is damaged; take it out of the history: {error}") from error
    finally:
        if file is not None:
            file.close()


def _times_ns(path: Path) -> list[int]:
    """The first and the last time of each row group, from the file's footer."""
    with _opened(path) as file:
        if file is None:
            return []
        footer = pq.read_metadata(file)
    column = footer.schema.names.index("time")
    found = (footer.row_group(i).column(column).statistics for i in range(footer.num_row_groups))
    return [time_ns for each in found if each for time_ns in (each.min_raw, each.max_raw)]


@cache
def _with_span(history: Path, name: Name) -> Name:
    """For a file of release 0.1.0. It no longer grows."""
    times_ns = _times_ns(history / name.text) or [0, END_NS - 1]
    return name._replace(from_ns=min(times_ns), to_ns=max(times_ns) + 1)
