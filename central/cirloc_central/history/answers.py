"""The API's answers from the history, as JSON, within its limits. They run in `worker`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cirloc_central.history import queries, tables
from cirloc_central.history.limits import MAX_READ_BYTES, MAX_ROWS
from cirloc_central.history.selection import Selection
from cirloc_central.history.tables import Table
from cirloc_shared.errors import CirlocError

Names = dict[int, str]


def span(history: Path) -> bytes:
    times: list[Any] = [None, None]
    if span_ns := queries.span_ns(history):
        first_us, last_us = span_ns[0] // 1000, span_ns[1] // 1000 + 1  # `to` is exclusive
        times = np.datetime_as_string(np.array([first_us, last_us], "M8[us]"), "us", "UTC").tolist()
    return _json(dict(zip(("from", "to"), times, strict=True)))


def positions(history: Path, selection: Selection, step_s: float | None, names: Names) -> bytes:
    batches = _tracks(history, selection)
    if step_s:
        batches = queries.thinned(batches, selection.from_ns, round(step_s * 1e9))
    parts, count = [], 0
    for rows in batches:
        if (count := count + len(rows)) > MAX_ROWS:
            raise CirlocError(
                f"that is over {MAX_ROWS:,} positions; ask for a shorter time, or a larger step_s"
            )
        parts.append(rows)
    return _json({"positions": [row for p in parts for row in _rows(queries.named(p, names))]})


def heat(history: Path, selection: Selection, cell_m: float, z_m: tuple[float, float]) -> bytes:
    cells = None
    for cells in queries.heat(_tracks(history, selection), cell_m, z_m):
        if len(cells) > MAX_ROWS:
            raise CirlocError(f"that is over {MAX_ROWS:,} cells; ask for a larger cell_m")
    return _json({"cell_m": cell_m, "cells": [] if cells is None else _rows(cells)})


def events(history: Path, selection: Selection, limit: int, newest: bool, names: Names) -> bytes:
    parts, count = [tables.EVENTS.empty_table()], 0
    for rows in queries.events(history, selection, newest):
        parts.append(rows)
        if (count := count + len(rows)) > limit:
            break
    found = tables.to_events(pa.concat_tables(parts)[:limit].sort_by("id"))
    return _json({"events": found.documents(names), "more": count > limit})


def _tracks(history: Path, selection: Selection) -> Iterator[Table]:
    size = 0
    for name in queries.files(history, "positions", selection):
        with suppress(FileNotFoundError):
            size += (history / name.text).stat().st_size
        if size > MAX_READ_BYTES:
            raise CirlocError(
                f"that time covers over {MAX_READ_BYTES / 1e9:g} GB of the history; "
                "ask for a shorter one, or use `cirloc history`"
            )
    return queries.tracks(history, selection)


def _rows(rows: Table) -> list[dict[str, Any]]:
    columns = {}
    for key, column in zip(rows.column_names, rows.columns, strict=True):
        if key == "time":
            column = queries.iso_times(rows)
        elif pa.types.is_floating(column.type):
            values = column.to_numpy().astype(float).round(3)
            column = pa.array(values, mask=~np.isfinite(values))
        columns[key] = column
    return list(pa.table(columns).to_pylist())


def _json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
