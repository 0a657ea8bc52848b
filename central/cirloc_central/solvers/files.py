"""`cirloc solve`: from CSV files of anchors and ranges to one of positions."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cirloc_central.solvers import METHODS, UNITS_M
from cirloc_central.solvers.file_checks import Checker, suspects, without
from cirloc_central.solvers.pooled import PooledSolver
from cirloc_central.solvers.range_files import Anchors, RangeFile, open_ranges
from cirloc_central.solvers.refit import Floats
from cirloc_central.solvers.solver import Solutions, Solver
from cirloc_shared.columns import REFUSALS
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import check_output
from cirloc_shared.tables import write_table

SAMPLE_CELLS = 1 << 20
"""How much of a file is searched for values that mean "not heard"."""
POOLED_EPOCHS = 2000
LEVEL = 0.05
"""Of the anchors' spread: if their heights vary less, ranges cannot tell above from below."""


@dataclass(frozen=True, slots=True)
class Options:
    height_m: float | None = None
    above: bool = False  # the tag is above the anchors
    unit: str | None = None  # of the ranges; else what their columns' names state, or metres
    anchor_unit: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    reasons: Counter[str]  # how many epochs have each; a located one has ""
    notes: list[str]  # what was assumed or left out


def solve_files(
    anchors_path: Path,
    ranges_path: Path,
    out: Path,
    solver: Solver,
    options: Options,
    force: bool = False,
) -> Outcome:
    """Look at the ranges as a whole, and then write a row for each epoch."""
    check_output(out, force)
    anchors = Anchors.read(anchors_path, options.anchor_unit)
    file = open_ranges(ranges_path, anchors)
    height_m, notes = _height(anchors, options)
    # Solvers look for the tag below the anchors, so a site with the tag above is turned over.
    mirror = np.array([1, 1, -1 if options.above else 1])
    anchors_m = anchors.position_m[file.anchors] * mirror
    height_m = None if height_m is None else height_m * mirror[2]
    unit_m = np.full_like(file.unit_m, UNITS_M[options.unit]) if options.unit else file.unit_m

    if not len(sample := _sample(file)):
        raise CirlocError(f"{ranges_path} has a header but no rows")
    checker, markers = Checker(anchors_m, height_m, Solver()), suspects(sample)
    rest_m = without(markers, sample) * unit_m
    if problem := checker.wrong_unit(rest_m, bool(options.unit), bool(options.anchor_unit)):
        raise CirlocError(f"{ranges_path}: {problem}")
    if not options.anchor_unit and checker.both_in_small_units(rest_m):
        raise CirlocError(
            f"{anchors_path}: the anchors are hundreds of metres apart and the ranges are whole "
            "numbers, so both may be in mm or cm; give --anchor-unit and --unit, also for metres"
        )
    markers = [each for each in markers if checker.is_marker(each, sample, rest_m, unit_m)]
    locate: Callable[[Floats], Solutions] = partial(solver, anchors_m, height_m=height_m)
    if solver.method == METHODS[0]:
        sample_m = without(markers, sample[:POOLED_EPOCHS]) * unit_m
        locate = PooledSolver(solver, anchors_m, sample_m, height_m)

    z_is = pa.array(["estimated" if height_m is None else "assumed", ""])
    counts, unheard = np.zeros(len(REFUSALS), np.int64), Counter[float]()

    def chunks() -> Iterator[dict[str, Any]]:
        for block in file.blocks():
            found = locate(without(markers, block.values) * unit_m)
            numbered = counts.sum() + np.arange(len(found))
            counts[:] += np.bincount(found.refusal, minlength=len(REFUSALS))
            for marker in markers:
                unheard[marker.value] += int(marker.cells(block.values).sum())
            yield {
                "epoch": numbered,
                **dict(zip("xyz", (found.position * mirror).T, strict=True)),
                "radius_m": found.radius_m,
                "z_is": z_is.take(np.sign(found.refusal)),
                "anchors": found.anchors,
                "reason": pa.array(REFUSALS).take(found.refusal),
            } | block.labels

    write_table(out, chunks(), force)
    notes += [
        f"{ranges_path}: {value:.12g} fits no position, so its {count:,} cells count as not heard"
        for value, count in unheard.items()
    ]
    return Outcome(+Counter(dict(zip(REFUSALS, counts.tolist(), strict=True))), notes)


def _height(anchors: Anchors, options: Options) -> tuple[float | None, list[str]]:
    """The tag's z if it is known, and a note of what is assumed about it."""
    notes = [] if anchors.has_z else [f"{anchors.path} has no z, so the anchors are at z = 0"]
    if options.height_m is not None or options.above:
        return options.height_m, notes
    if not anchors.has_z:
        return 0.0, [f"{notes[0]}, and so is the tag unless you give --height"]
    variance = anchors.position_m.var(axis=0)
    if variance[2] > LEVEL**2 * variance.sum():
        return None, []
    return None, [
        "the anchors are level, so each z has a twin on their other side; the tag is taken to be "
        "below them, unless you give --above or --height"
    ]


def _sample(file: RangeFile) -> Floats:
    """[epoch, anchor] values from all over the file, in random order."""
    rng, most = np.random.default_rng(0), SAMPLE_CELLS // len(file.anchors)
    lots, kept = np.empty(0), np.empty((0, len(file.anchors)))
    for block in file.blocks():
        lots = np.append(lots, rng.random(len(block.values)))
        chosen = np.argsort(lots, kind="stable")[:most]
        lots, kept = lots[chosen], np.concatenate([kept, block.values])[chosen]
    return kept
