"""A part of the history as one CSV or Parquet file, with the tags' names."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cirloc_central.history import names, queries
from cirloc_central.history.selection import Selection
from cirloc_central.history.tables import EVENTS, POSITIONS, Table
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic
from cirloc_shared.site import Site
from cirloc_shared.tables import write_table

What = Literal["tracks", "all columns", "events"]


def export(
    history: Path, site: Site, what: What, selection: Selection, out: Path, force: bool = False
) -> int:
    """Return the number of rows. The name of `out` gives its format."""
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise CirlocError(f"--out {out} must end in .csv or .parquet")
    if history.resolve() in out.resolve().parents:
        raise CirlocError(f"--out {out} would become part of the history; choose another folder")
    if not any(names.listed(history, kind) for kind in names.KINDS):
        raise CirlocError(f"{history} holds no history; give the folder of a server's --history")
    batches = (queries.named(rows, site.tag_names) for rows in _batches(history, what, selection))
    if out.suffix.lower() == ".csv":
        return write_table(out, map(_cells, batches), force, private=True)
    schema, count = next(batches).schema.remove_metadata(), 0
    with atomic(out, force, private=True) as draft, pq.ParquetWriter(draft, schema) as writer:
        for rows in batches:
            writer.write_table(rows)
            count += len(rows)
    return count


def _batches(history: Path, what: What, selection: Selection) -> Iterator[Table]:
    """The first is empty, so that there are columns even without rows."""
    if what == "events":
        return chain([EVENTS.empty_table()], queries.events(history, selection))
    empty = POSITIONS.empty_table()
    if what == "tracks":
        columns = ["time", "tag", *queries.TRACK]
        return chain([empty.select(columns)], queries.tracks(history, selection))
    return chain([empty], queries.positions(history, selection, POSITIONS.names))


def _cells(rows: Table) -> dict[str, Any]:
    def cells(column: Any) -> Any:
        return column.to_numpy() if pa.types.is_floating(column.type) else column.combine_chunks()

    columns = dict(zip(rows.column_names, map(cells, rows.columns), strict=True))
    return columns | {"time": pc.cast(pa.array(queries.iso_times(rows)), pa.string())}
