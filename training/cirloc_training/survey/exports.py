"""Tables as trackers export them: which column is which, and in what unit."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from cirloc_shared.errors import CirlocError
from cirloc_shared.table_layout import MAX_TITLE_LINES, SEPARATORS, Layout, find_header, split
from cirloc_shared.tables import Table, key

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "in": 0.0254}
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SPELLINGS = {
    "m": "met(er|re)s?",
    "cm": "centimet(er|re)s?",
    "mm": "millimet(er|re)s?",
    "ft": "feet|foot",
    "in": "inch(es)?",
    "s": "sec(ond)?s?",
    "ms": "msec|milliseconds?",
    "us": "\N{GREEK SMALL LETTER MU}s|usec|microseconds?",
    "ns": "nsec|nanoseconds?",
}
TIMES = ("time_s", "time", "timestamp", "t", "time_stamp", "date_time", "datetime", "frame")
AXES = (
    ("x", "tx", "easting", "east", "e"),
    ("y", "ty", "northing", "north", "n"),
    ("z", "tz", "elevation", "height", "h"),
)
TUM = ["timestamp", "tx", "ty", "tz", "qx", "qy", "qz", "qw"]
_VALUE = re.compile(r"[+-]?\d[\d:/TZ+-]*(\.[\d.]*|,\d+)?([eE][+-]?\d+|Z|[+-]\d\d:\d\d)?")


class Export(Table):
    """It may state units, repeat names, or have no header. `names` help to find the header."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._unit_row: dict[int, str] = {}
        words = [name for name in names if not name.isdecimal()]
        super().__init__(path, [], [*words, *TIMES, *(n for axis in AXES for n in axis)], True)

    def _find_layout(self, lines: list[str], names: Sequence[str]) -> Layout:
        layout = find_header(lines, names, _bare)
        if len(set(map(_bare, names)).intersection(map(_bare, layout.header))) < 2:
            layout = _above_first_values(lines) or layout
        for index, row in enumerate(split(lines[layout.body : layout.body + 3], layout.separator)):
            if any(map(_unit, row)) and not any(map(_VALUE.fullmatch, row)):
                self._unit_row = dict(enumerate(map(_unit, row)))
                return replace(layout, body=layout.body + index + 1)
        return layout

    def find(self, names: Sequence[str]) -> int | None:
        """The index of the first of `names` that is a column, with or without its unit."""
        header = self.layout.header
        for name in names:
            found = [i for i, cell in enumerate(header) if key(cell) == key(name)]
            found = found or [i for i, cell in enumerate(header) if _bare(cell) == key(name)]
            if not found and name.isdecimal() and 0 < int(name) <= len(header):
                return int(name) - 1
            # Motive has X, Y and Z for a body's rotation, its position, and each of its markers.
            for title in ("position", "rigid_body"):
                found = [i for i in found if title in self._titles_above(i)] or found
            if len(found) > 1:
                numbers = ", ".join(str(index + 1) for index in found)
                raise CirlocError(
                    f"{self.path}: the columns {numbers:.100} are all named {name!r}; "
                    "give the tag's by their numbers in --columns"
                )
            if found:
                return found[0]
        return None

    def unit(self, column: int, sizes: dict[str, float]) -> float | None:
        """The size of the unit in a column's name, in the row below it, or in a title."""
        stated = [_name_and_unit(self.layout.header[column])[1], self._unit_row.get(column, "")]
        stated += map(_unit, self._settings("(length_)?units?"))
        return next((sizes[unit] for unit in stated if unit in sizes), None)

    def rate_hz(self) -> float | None:
        """The frame rate, which Motive names, and Vicon puts alone in a row above the header."""
        alone = [row[0] for row in self.layout.titles if row and not any(row[1:])]
        texts = (text.replace(",", ".") for text in self._settings(".*frame_rate") or alone)
        rates = {float(text) for text in texts if re.fullmatch(r"\d+(\.\d+)?", text)} - {0}
        return rates.pop() if len(rates) == 1 else None

    def is_motive(self) -> bool:
        return bool(self._settings("format_version"))

    def _settings(self, pattern: str) -> list[str]:
        """What follows such a name in the titles, as in 'Length Units,Meters' or 'Unit: mm'."""
        rows = (re.split("[:=,]", ",".join(row)) for row in self.layout.titles)
        pairs = (pair for row in rows for pair in pairwise(row))
        return [text.strip() for name, text in pairs if re.fullmatch(pattern, key(name.strip("#")))]

    def _titles_above(self, column: int) -> list[str]:
        return [key(row[column]) for row in self.layout.titles if column < len(row)]


def _above_first_values(lines: list[str]) -> Layout | None:
    """For names that are not known: the header is the line above the first values, if it fits."""
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        # Commas come last, as they may be decimal marks.
        for separator in sorted(SEPARATORS, key=lambda mark: mark == ","):
            cells = next(split([line], separator))
            if sum(bool(_VALUE.fullmatch(cell)) for cell in cells) >= 3:
                above = next(split([lines[index - 1].lstrip("# ")], separator)) if index else []
                if len(above) != len(cells):
                    above = [str(i + 1) if cell else "" for i, cell in enumerate(cells)]
                    above = TUM if separator == " " and len(cells) == len(TUM) else above
                return Layout(separator, list(split(lines[:index], separator)), above, index)
    return None


def _unit(text: str) -> str:
    """The symbol of the unit that `text` spells, or nothing."""
    word = text.strip("()[] ").casefold()
    return next((s for s, long in _SPELLINGS.items() if re.fullmatch(f"{s}|{long}", word)), "")


def _name_and_unit(cell: str) -> tuple[str, str]:
    """'X (mm)', 'X [mm]', 'x/mm' and 'x_mm' are all ('x', 'mm')."""
    if match := re.fullmatch(r"(.+?)([(\[][^(\[]*[)\]])", cell[:200]):
        return key(match[1]), _unit(match[2])
    name, _, last = key(cell).replace("/", "_").rpartition("_")
    return (name, _unit(last)) if name and _unit(last) else (key(cell).replace("/", "_"), "")


def _bare(cell: str) -> str:
    return _name_and_unit(cell)[0]
