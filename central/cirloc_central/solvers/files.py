"""`cirloc solve`: from CSV files of anchors and ranges to one of positions."""

import difflib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cirloc_central.solvers.solver import MAX_ANCHORS, MAX_METRES, Solver
from cirloc_shared.columns import REFUSALS
from cirloc_shared.errors import CirlocError
from cirloc_shared.tables import Table, key, write_table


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
    places = {key(name): (name, place) for name, place in read_anchors(anchors).items()}
    table = Table(ranges, [], ["epoch", *places])
    names = [name for name in table.columns if key(name) != "epoch"]
    for name in names:
        if key(name) not in places:
            near = difflib.get_close_matches(key(name), ["epoch", *places], 1)
            hint = f"; did you mean {places.get(near[0], near)[0]!r}?" if near else ""
            raise CirlocError(
                f"{ranges}, row {table.header_row}, column {name!r:.80}: "
                f"{anchors} has no such anchor{hint}"
            )
    if not names:
        raise CirlocError(f"{ranges} has no column that is named after an anchor of {anchors}")
    anchors_m = np.array([places[key(name)][1] for name in names])
    z_is = pa.array(["estimated" if height_m is None else "assumed", ""])
    counts = np.zeros(len(REFUSALS), np.int64)

    def chunks() -> Iterator[dict[str, Any]]:
        for chunk in table.chunks():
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
