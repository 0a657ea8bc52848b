"""`cirloc solve`: from CSV files of anchors and ranges to one of positions."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cirloc_central.solvers.solver import MAX_ANCHORS, MAX_METRES, Solver
from cirloc_shared.columns import REFUSALS
from cirloc_shared.errors import CirlocError
from cirloc_shared.tables import Table, key, write_table

_NUMERIC = r"^[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$"


def read_anchors(path: Path) -> dict[str, NDArray[np.float64]]:
    """Each anchor's x, y and z, by its name."""
    chunk = Table(path, ["anchor", "x", "y", "z"]).read(MAX_ANCHORS)
    names, seen = chunk.text("anchor").to_pylist(), {"epoch"}
    for row, name in enumerate(names):
        if not name or key(name) in seen:
            raise chunk.error(row, "anchor", "is empty or taken; each anchor needs its own name")
        seen.add(key(name))
    return dict(zip(names, chunk.numbers(["x", "y", "z"], limit=MAX_METRES), strict=True))


def solve_files(
    anchors: Path,
    ranges: Path,
    out: Path,
    solver: Solver,
    height_m: float | None = None,
    force: bool = False,
) -> Counter[str]:
    """Write a row for each epoch, and count them by their reason; a located one has none."""
    known = read_anchors(anchors)
    places = {key(name): place for name, place in known.items()}
    table = Table(ranges, [], ["epoch", *places])
    names = [name for name in table.columns if key(name) in places]
    others = [name for name in table.columns if key(name) not in ("epoch", *places)]
    if not names:
        raise _unknown(table, (table.columns or ("",))[-1], anchors, known)
    anchors_m = np.array([places[key(name)] for name in names])
    z_is = pa.array(["estimated" if height_m is None else "assumed", ""])
    counts = np.zeros(len(REFUSALS), np.int64)

    def chunks() -> Iterator[dict[str, Any]]:
        for chunk in table.chunks():
            for name in others:  # remarks do no harm, but numbers may be a misspelt anchor's
                if pc.any(pc.match_substring_regex(chunk.text(name), _NUMERIC)).as_py():
                    raise _unknown(table, name, anchors, known)
            found = solver(anchors_m, chunk.numbers(names, gaps=True, limit=MAX_METRES), height_m)
            numbered = counts.sum() + np.arange(len(chunk))
            counts[:] += np.bincount(found.refusal, minlength=len(REFUSALS))
            yield {
                "epoch": chunk.text("epoch") if "epoch" in table else numbered,
                **dict(zip("xyz", found.position.T, strict=True)),
                "radius_m": found.radius_m,
                "z_is": z_is.take(np.sign(found.refusal)),
                "anchors": found.anchors,
                "reason": pa.array(REFUSALS).take(found.refusal),
            }
        if not counts.any():
            raise CirlocError(f"{ranges} has a header but no rows")

    write_table(out, chunks(), force)
    return +Counter(dict(zip(REFUSALS, counts.tolist(), strict=True)))


def _unknown(table: Table, column: str, anchors: Path, known: Iterable[str]) -> CirlocError:
    near = difflib.get_close_matches(column, ["epoch", *known], 1)
    hint = f"did you mean {near[0]!r}?" if near else "the only other column of numbers is 'epoch'"
    return CirlocError(
        f"{table.path}, row {table.header_row}, column {column!r:.80}: "
        f"{anchors} has no such anchor; {hint}"
    )
