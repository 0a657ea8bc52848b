"""Reads the files of anchors and ranges that `cirloc solve` takes."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from cirloc_central.solvers import UNITS_M
from cirloc_central.solvers.solver import MAX_ANCHORS, MAX_METRES
from cirloc_shared.errors import CirlocError
from cirloc_shared.tables import Chunk, Table, Text, key

ANCHOR = ("anchor", "anchor_id", "to_id", "id", "name")
RANGE = ("range", "distance", "dist")
TIME = ("time", "time_s", "time_(s)", "time_[s]", "time_ms", "time_ns", "timestamp", "t")
TAG = ("tag", "tag_id", "from_id")
MAX_RANGE_ROWS = 10_000_000
"""Of a file with a row for each range, which is read whole."""
BLOCK_CELLS = 1 << 18
PAUSE_STEPS = 20
"""A pause of so many usual steps of time ends a round of ranges."""
_NUMERIC = r"^[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$"


@dataclass(frozen=True, slots=True)
class Anchors:
    path: Path
    names: list[str]
    position_m: NDArray[np.float64]  # [anchor, 3]
    has_z: bool  # if not, z is 0

    @classmethod
    def read(cls, path: Path, unit: str | None) -> "Anchors":
        table = Table(path, [], [*ANCHOR, *_spellings("xyz")])
        name, x, y, z = (_find(table, names) for names in (ANCHOR, *map(_spellings, "xyz")))
        if name is None or x is None or y is None:
            raise CirlocError(
                f"{path} needs the columns anchor, x and y; its header, row {table.header_row}, "
                f"has {', '.join(table.columns):.200}"
            )
        chunk = table.read(MAX_ANCHORS)
        names, seen = chunk.text(name).to_pylist(), {"epoch"}
        for row, each in enumerate(names):
            if not each or key(each) in seen:
                raise chunk.error(row, name, "is empty or taken; each anchor needs its own name")
            seen.add(key(each))
        axes = [x, y, z] if z and any(chunk.text(z).to_pylist()) else [x, y]
        position_m = np.zeros((len(names), 3))
        position_m[:, : len(axes)] = chunk.numbers(axes, limit=MAX_METRES) * [
            UNITS_M[unit] if unit else _spellings("xyz")[key(axis)] for axis in axes
        ]
        return cls(path, names, position_m, len(axes) == 3)

    def lacks(self, name: str) -> str:
        """The end of a message about a name that is no anchor's."""
        near = difflib.get_close_matches(name, self.names, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(self.names):.200}"
        return f"{self.path} has no such anchor; {hint}"


@dataclass(frozen=True, slots=True)
class Block:
    """Some epochs of a file."""

    labels: dict[str, Text]  # [epoch] each: the epoch, time and tag, as far as the file has them
    values: NDArray[np.float64]  # [epoch, anchor], as written; NaN where there is none


class ColumnPerAnchor:
    """A file with a row for each epoch. It is read in blocks, so it may be of any length."""

    def __init__(self, table: Table, anchors: Anchors, labels: dict[str, str]) -> None:
        self._table, self._anchors, self._labels = table, anchors, labels
        found = [_find(table, _spellings([name])) for name in anchors.names]
        self._columns = [column for column in found if column]
        self.anchors = np.flatnonzero([bool(column) for column in found])
        stated = _spellings(anchors.names)
        self.unit_m = np.array([stated[key(column)] for column in self._columns])

    def blocks(self) -> Iterator[Block]:
        table, used = self._table, set(map(key, [*self._columns, *self._labels.values()]))
        for chunk in table.chunks():
            for name in (name for name in table.columns if key(name) not in used):
                # Remarks do no harm, but numbers may be a misspelt anchor's.
                if pc.any(pc.match_substring_regex(chunk.text(name), _NUMERIC)).as_py():
                    raise CirlocError(
                        f"{table.path}, row {table.header_row}, column {name!r:.80}: "
                        f"{self._anchors.lacks(name)}"
                    )
            yield Block(
                {label: chunk.text(column) for label, column in self._labels.items()},
                chunk.numbers(self._columns, gaps=True, limit=MAX_METRES),
            )


class RowPerRange:
    """A file whose rows each name an anchor and give its range, in any order."""

    def __init__(
        self, table: Table, anchors: Anchors, labels: dict[str, str], name: str, value: str
    ) -> None:
        if not labels.keys() - {"tag"}:
            raise CirlocError(
                f"{table.path} has a row for each range, so it needs a column 'epoch' or 'time' "
                "that tells which ranges belong together"
            )
        chunk = table.read(MAX_RANGE_ROWS)
        written = pc.dictionary_encode(chunk.text(name))
        index = {key(each): i for i, each in enumerate(anchors.names)}
        known = [index.get(key(each), -1) for each in written.dictionary.to_pylist()]
        anchor = np.array(known)[np.asarray(written.indices)]
        if anchor.min() < 0:
            row = int(anchor.argmin())
            raise chunk.error(row, name, f"is unknown: {anchors.lacks(written[row].as_py())}")
        order, first = _epochs(chunk, labels, anchor, name)
        # Number the epochs as they begin in the file, and sort the rows by that.
        begins, epoch = np.unique(order[first][np.cumsum(first) - 1], return_inverse=True)
        by_epoch = np.argsort(epoch, kind="stable")
        self._epoch, rows = epoch[by_epoch], order[by_epoch]
        self.anchors, self._slot = np.unique(anchor[rows], return_inverse=True)
        self._values = chunk.numbers([value], gaps=True, limit=MAX_METRES)[rows, 0]
        self._labels = {label: chunk.text(column).take(begins) for label, column in labels.items()}
        self.unit_m = np.full(len(self.anchors), _spellings(RANGE)[key(value)])

    def blocks(self) -> Iterator[Block]:
        count, step = self._epoch[-1] + 1, BLOCK_CELLS // len(self.anchors)
        for start in range(0, count, step):
            stop = min(start + step, count)
            rows = slice(*np.searchsorted(self._epoch, [start, stop]))
            values = np.full((stop - start, len(self.anchors)), np.nan)
            values[self._epoch[rows] - start, self._slot[rows]] = self._values[rows]
            yield Block({label: text[start:stop] for label, text in self._labels.items()}, values)


RangeFile = ColumnPerAnchor | RowPerRange
"""Its blocks have a column for each of its `anchors`, which are indices, in units of `unit_m`."""


def open_ranges(path: Path, anchors: Anchors) -> RangeFile:
    named = _spellings(anchors.names)
    table = Table(path, [], ["epoch", *TIME, *TAG, *ANCHOR, *_spellings(RANGE), *named])

    def find(names: Iterable[str]) -> str | None:
        return _find(table, [name for name in names if name not in named])

    time = find(TIME)
    columns = {"epoch": find(["epoch"]), key(time or ""): time, "tag": find(TAG)}
    labels = {label: column for label, column in columns.items() if column}
    if (name := find(ANCHOR)) and (value := find(_spellings(RANGE))):
        return RowPerRange(table, anchors, labels, name, value)
    is_data = any(re.match(_NUMERIC, cell) and key(cell) not in named for cell in table.columns)
    if not _find(table, named) or (is_data and not labels):
        raise CirlocError(
            f"{path} has no header that names the anchors of {anchors.path}; row "
            f"{table.header_row} has {', '.join(table.columns):.100}. It needs a column for each "
            "anchor, or the columns time, anchor and range"
        )
    return ColumnPerAnchor(table, anchors, labels)


def _epochs(
    chunk: Chunk, labels: dict[str, str], anchor: NDArray[np.int64], name: str
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """An order of the rows that keeps each epoch together, and where in it an epoch begins."""

    def codes(column: str) -> NDArray[np.int64]:
        folded = pc.utf8_lower(pc.utf8_normalize(chunk.text(column), "NFKC"))
        return np.asarray(pc.dictionary_encode(folded).indices, np.int64)

    column = next(iter(labels.values()))  # the epoch, or else the time
    chunk.require(np.asarray(pc.not_equal(chunk.text(column), "")), [column], "is empty")
    tag = codes(labels["tag"]) if "tag" in labels else np.zeros_like(anchor)
    group = tag * len(chunk) + codes(column)
    if "epoch" not in labels and len(np.unique(group)) > len(chunk) / 2:
        return _rounds(chunk.numbers([column])[:, 0], tag, anchor)
    order = np.argsort(group, kind="stable")
    if len(again := np.flatnonzero(_next_of_same(group * MAX_ANCHORS + anchor) < len(chunk))):
        problem = f"comes again with the same {column!r}; several tags need a column 'tag'"
        raise chunk.error(again[0], name, problem)
    return order, np.diff(group[order], prepend=-1) != 0


def _rounds(
    time: NDArray[np.float64], tag: NDArray[np.int64], anchor: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """`_epochs` for tags that ask their anchors in turn, so that each range has its own time.

    A round ends before an anchor comes again, and at a pause.
    """
    order, count = np.lexsort((time, tag)), len(time)
    step, same_tag = np.diff(time[order]), np.diff(tag[order]) == 0
    steps = step[same_tag & (step > 0)]
    goes_on = same_tag & (step <= PAUSE_STEPS * (np.median(steps) if len(steps) else 0))
    ends = _next_of_same(anchor[order])
    ends[:-1] = np.where(goes_on, ends[:-1], np.arange(1, count))
    ends = np.minimum.accumulate(ends[::-1])[::-1]  # of a round that would begin at each row
    # Follow `ends` from row 0. Each pass doubles the rounds that one jump covers.
    jump, first = np.append(ends, count), np.arange(count + 1) == 0
    while not first[count]:
        first[jump[first]] = True
        jump = jump[jump]
    return order, first[:count]


def _next_of_same(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """The index at which each value comes next, or else the length of `values`."""
    order, following = np.argsort(values, kind="stable"), np.full(len(values), len(values))
    same = np.diff(values[order]) == 0
    following[order[:-1][same]] = order[1:][same]
    return following


def _spellings(names: Iterable[str]) -> dict[str, float]:
    """The keys of columns with these names, such as 'x', 'x_mm' and 'x (mm)', and their metres."""
    plain = dict.fromkeys(map(key, names), 1.0)
    stated = {
        key(form.format(name, unit)): metres
        for name in plain
        for unit, metres in UNITS_M.items()
        for form in ("{}_{}", "{} ({})", "{}({})", "{} [{}]", "{}[{}]")
    }
    return stated | plain


def _find(table: Table, names: Iterable[str]) -> str | None:
    """The first of these keys that is a column of the table."""
    return next((name for name in names if name in table), None)
