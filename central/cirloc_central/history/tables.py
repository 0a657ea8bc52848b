"""Positions and events as Arrow tables, and those as Parquet.

Arrays are made from buffers. `pyarrow.array` and `to_numpy` would import pandas, if it is there,
and stall the server as they do.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute  # or the first `Table.filter` would import it while the server fuses
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cirloc_shared.columns import Positions
from cirloc_shared.events import KINDS, Events

Table = Any
FORMAT = 2
TIME = pa.timestamp("ns", "UTC")

_METRES = ("x", "y", "z", "radius_m", "tracked_x", "tracked_y", "tracked_z", "vx", "vy", "vz")
POSITIONS = pa.schema(
    {"time": TIME, "tag": pa.uint32()}
    | dict.fromkeys(_METRES, pa.float32())
    | {"receivers": pa.uint16(), "late": pa.bool_(), "counter": pa.int64()}
    | {"z_radius_m": pa.float32(), "tracked_radius_m": pa.float32(), "time_in_doubt": pa.bool_()},
    {"cirloc_history_format": str(FORMAT)},
)
EVENTS = pa.schema(
    {"id": pa.int64(), "time": TIME, "event": pa.string(), "tag": pa.uint32(), "zone": pa.string()},
    {"cirloc_events_format": "1"},
)


def from_positions(parts: list[Positions]) -> Table:
    def column(key: str) -> NDArray[Any]:
        return np.concatenate([getattr(part, key) for part in parts])

    def axes(prefix: str, key: str) -> dict[str, NDArray[Any]]:
        return dict(zip((prefix + axis for axis in "xyz"), column(key).T.copy(), strict=True))

    as_they_are = ("tag", "radius_m", "late", "counter", "z_radius_m", "tracked_radius_m")
    columns = {
        "time": column("utc_ns"),
        **axes("", "position"),
        **axes("tracked_", "tracked"),
        **axes("v", "velocity"),
        "receivers": np.concatenate([p.used.sum(axis=1, dtype=np.uint16) for p in parts]),
        **{key: column(key) for key in (*as_they_are, "time_in_doubt")},
    }
    return _table(columns, POSITIONS)


def from_events(events: Events) -> Table:
    columns = events.id, events.time_ns, np.array(KINDS, object)[events.kind], events.tag
    return _table(dict(zip(EVENTS.names, (*columns, events.zone), strict=True)), EVENTS)


def to_events(table: Table) -> Events:
    kind = np.array(list(map(KINDS.index, table["event"].to_pylist())), np.uint8)
    zone = np.array(table["zone"].to_pylist(), object)
    return Events(numbers(table, "id"), numbers(table, "time"), kind, numbers(table, "tag"), zone)


def numbers(table: Table, key: str) -> NDArray[Any]:
    """A column without nulls. Times are in nanoseconds."""
    column = table[key].cast(pa.int64()) if key == "time" else table[key]
    if not len(column):
        return np.empty(0, column.type.to_pandas_dtype())
    return np.from_dlpack(column.combine_chunks())


def rows_where(table: Table, mask: NDArray[np.bool_]) -> Table:
    return table if mask.all() else table.filter(_array(mask))


def parquet(row_groups: Sequence[Table], gap_bytes: int = 0) -> bytes:
    """A whole file, with a gap before the first row group. The same rows give the same bytes."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        row_groups[0].schema,
        compression="none",
        use_dictionary=["tag", "receivers", "event", "zone"],
        write_statistics=["time", "tag", "id"],
    ) as writer:
        sink.write(bytes(gap_bytes))
        for rows in row_groups:
            writer.write_table(rows.combine_chunks())
    return bytes(sink.getvalue())


def _table(columns: dict[str, NDArray[Any]], schema: Any) -> Table:
    arrays = [_array(columns[field.name]).cast(field.type) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def _array(values: NDArray[Any]) -> Any:
    if values.dtype == object:
        texts = list(map(str.encode, values))
        offsets = pa.py_buffer(np.cumsum([0, *map(len, texts)], dtype=np.int32))
        return pa.StringArray.from_buffers(len(texts), offsets, pa.py_buffer(b"".join(texts)))
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(
        kind, len(values), [None, pa.py_buffer(np.ascontiguousarray(data))]
    )
