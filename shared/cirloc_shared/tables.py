"""CSV files as spreadsheets save them, read and written in chunks.

The separator may be a comma, a semicolon, a tab or a bar, and the decimal mark a point or a comma.
Title lines, blank rows and the letter case of column names do not matter. Rows are numbered as a
spreadsheet shows them.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic

BLOCK_BYTES = 1 << 20
"""The size of a chunk, and so of the longest row."""
MAX_TITLE_LINES = 100
MAX_COLUMNS = 10_000
MISSING = r"(?i)^(nan|na|#?n/a|null)?$"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"

Text = Any
"""A pyarrow array of strings. `to_pylist()` makes a list of it, and `write_table` takes it."""


def key(name: str) -> str:
    """What counts of a name: 'Time S' is 'time_s', and 'X (m)' is 'x'."""
    return "_".join(name.casefold().strip().removesuffix("(m)").removesuffix("[m]").split())


class Table:
    """A CSV file whose header has the `required` columns. `optional` ones help to find it."""

    def __init__(self, path: Path | str, required: Sequence[str], optional: Sequence[str] = ()):
        self.path = Path(path)
        with self.path.open("rb") as file:
            head = file.read(BLOCK_BYTES)
        raw = head.splitlines(keepends=True)[: -1 if len(head) == BLOCK_BYTES else None]
        try:
            lines = [line.decode("utf-8-sig") for line in raw]
            index, self._separator = _find_header(lines, {key(n) for n in (*required, *optional)})
            rows = csv.reader(lines[index:], delimiter=self._separator, skipinitialspace=True)
            header, *sample = ([cell.strip() for cell in row] for row in rows)
        except (ValueError, csv.Error) as error:
            problem = "is not CSV text; save it as 'CSV UTF-8'" if head.strip() else "is empty"
            raise CirlocError(f"{path} {problem}") from error
        self._start, self.header_row = sum(map(len, raw[: index + 1])), index + 1
        self.columns = tuple(name for name in header if name)  # as the user wrote them
        self._index = {key(name): i for i, name in enumerate(header) if name}
        self._header = header
        if lacking := [name for name in required if name not in self]:
            raise CirlocError(
                f"{path} has no column {lacking[0]!r}; its header, row {index + 1}, "
                f"has {', '.join(self.columns):.200}"
            )
        for name, count in Counter(map(key, self.columns)).items():
            if count > 1:
                raise CirlocError(f"{path}, row {index + 1}: {count} columns are named {name!r}")
        # A separator at the end of the header or of each row adds a column that holds nothing.
        first = next((row for row in sample if any(row) and row[0][:1] != "#"), header)
        named = max(self._index.values(), default=0) + 1
        self._width = len(first) if len(first) >= named and not any(first[named:]) else len(header)
        if self._width > MAX_COLUMNS:
            raise CirlocError(f"{path} has {self._width:,} columns; the limit is {MAX_COLUMNS:,}")
        self.decimal_mark = _decimal_mark(sample[:2000], self._separator)

    def __contains__(self, column: str) -> bool:
        return key(column) in self._index

    def chunks(self) -> Iterator["Chunk"]:
        """The rows that hold anything, about a megabyte at a time."""
        skipped: list[int] = []
        ragged: list[Any] = []

        def on_ragged(row: Any) -> str:
            if row.text.strip(f' \t"{self._separator}')[:1] in ("", "#"):
                skipped.append(row.number - len(skipped))
                return "skip"
            ragged.append(row)
            return "error"

        names, seen = [str(i) for i in range(self._width)], 0
        with pa.OSFile(str(self.path)) as file:
            if file.size() == self._start:
                return
            file.seek(self._start)
            try:
                for batch in pyarrow.csv.open_csv(
                    file,
                    pyarrow.csv.ReadOptions(
                        use_threads=False, block_size=BLOCK_BYTES, column_names=names
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self._separator,
                        newlines_in_values=True,
                        ignore_empty_lines=False,
                        invalid_row_handler=on_ragged,
                    ),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
                ):
                    rows = np.arange(seen + 1, (seen := seen + len(batch)) + 1)
                    rows += np.searchsorted(skipped, rows, side="right") + self.header_row
                    kept = ~_blank(batch)
                    if kept.any():
                        yield Chunk(self, batch if kept.all() else batch.filter(kept), rows[kept])
            except pa.ArrowInvalid as error:
                if not ragged:
                    raise CirlocError(f"{self.path} is not CSV in UTF-8: {error}") from error
                raise CirlocError(
                    f"{self.path}, row {ragged[0].number + self.header_row}: has "
                    f"{ragged[0].actual_columns} cells, not {self._width}: {ragged[0].text!r:.80}"
                ) from error

    def read(self, max_rows: int) -> "Chunk":
        """The whole file as one chunk."""
        parts, count = [], 0
        for chunk in self.chunks():
            parts.append(chunk)
            if (count := count + len(chunk)) > max_rows:
                raise CirlocError(f"{self.path} has more than {max_rows:,} rows, the limit")
        if not parts:
            raise CirlocError(f"{self.path} has a header but no rows")
        cells = pa.concat_batches([part.cells for part in parts])
        return Chunk(self, cells, np.concatenate([part.rows for part in parts]))


@dataclass(frozen=True, slots=True)
class Chunk:
    table: Table
    cells: Any  # a pyarrow batch of strings
    rows: NDArray[np.int64]  # [row], its number in the file

    def __len__(self) -> int:
        return len(self.rows)

    def error(self, row: int, column: str, problem: str) -> CirlocError:
        """An error about the cell of `column` in this chunk's `row`."""
        index = self.table._index[key(column)]
        return CirlocError(
            f"{self.table.path}, row {self.rows[row]}, column {self.table._header[index]!r}: "
            f"{self.cells[index][int(row)].as_py()!r:.60} {problem}"
        )

    def text(self, *columns: str) -> Text:
        """The cells without the spaces around them, one column after the other."""
        parts = [self.cells[self.table._index[key(column)]] for column in columns]
        return pc.utf8_trim_whitespace(pa.concat_arrays(parts))

    def numbers(
        self, columns: Sequence[str], gaps: bool = False, limit: float = np.inf
    ) -> NDArray[np.float64]:
        """[row, column] finite numbers; with `gaps`, NaN where a cell is empty or says so."""
        cells = self.text(*columns)
        if self.table.decimal_mark == ",":
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        missing = pc.equal(cells, "")
        try:
            values = pc.cast(pc.if_else(missing, None, cells), pa.float64())
        except pa.ArrowInvalid:  # a regular expression is too slow for the usual case
            cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
            missing = pc.match_substring_regex(cells, MISSING)
            numeric = pc.match_substring_regex(cells, _NUMBER)
            values = pc.cast(pc.if_else(numeric, cells, "inf"), pa.float64())
        numbers: NDArray[np.float64] = np.where(_mask(missing), np.nan, values.to_numpy(False))
        mark = f"with {self.table.decimal_mark!r} as its decimal mark and no digit groups"
        self.require(~np.isinf(numbers), columns, f"is not a number {mark}")
        self.require(gaps | ~np.isnan(numbers), columns, "is missing a number")
        self.require(~(np.abs(numbers) > limit), columns, f"is beyond {limit:g}")
        return numbers.reshape(len(columns), -1).T

    def integers(self, column: str) -> NDArray[np.int64]:
        """[row] whole numbers, decimal or 0x..., exact to all their 64 bits."""
        cells = self.text(column)
        try:
            values = pc.cast(cells, pa.int64())
        except pa.ArrowInvalid:
            zeros = re.escape(self.table.decimal_mark) + "0*$"
            cells = pc.replace_substring_regex(cells, rf"^\+|{zeros}", "")
            whole = pc.match_substring_regex(cells, r"^(-?\d{1,30}|0[xX][[:xdigit:]]{1,16})$")
            self.require(_mask(whole), [column], "is not a whole number with all its digits")
            exact = [int(cell, 16 if "x" in cell.lower() else 10) for cell in cells.to_pylist()]
            fits = np.array([-(2**63) <= value < 2**63 for value in exact])
            self.require(fits, [column], "does not fit a signed 64-bit integer")
            return np.array(exact, np.int64)
        return np.array(values, np.int64)

    def require(self, good: NDArray[np.bool_], columns: Sequence[str], problem: str) -> None:
        if not good.all():
            row, column = np.argwhere(~good.reshape(len(columns), -1).T)[0]
            raise self.error(row, columns[column], problem)


def _mask(flags: Any) -> NDArray[np.bool_]:
    return np.asarray(flags.to_numpy(False))


def _blank(batch: Any) -> NDArray[np.bool_]:
    blank = np.ones(len(batch), bool)
    for index in range(batch.num_columns):
        blank &= _mask(pc.equal(pc.utf8_trim_whitespace(batch[index]), ""))
        if not blank.any():
            break
    return blank


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """The first line, and its separator, with the most known names or else with two cells."""
    choices = []
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        if "\0" in line:
            raise ValueError("binary data")
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = set(map(key, cells)) - {""}
            choices.append((len(known & names), len(names) > 1, -index, len(names), separator))
        if max(choices)[0] == len(known):
            break
    _, _, index, _, separator = max(choices)
    return -index, separator


def _decimal_mark(sample: list[list[str]], separator: str) -> str:
    """'1,234' alone could be a thousand, so it is a decimal only between semicolons."""
    text = "\n".join(cell for row in sample for cell in row)
    commas = re.findall(r"(?m)^[+-]?\d*,\d+(?:[eE][+-]?\d+)?$", text)
    if separator != ";":
        commas = [cell for cell in commas if not re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell)]
    points = re.findall(r"(?m)^(?![+-]?[1-9]\d{0,2}\.\d{3}$)[+-]?\d*\.\d+(?:[eE][+-]?\d+)?$", text)
    return "," if len(commas) > len(points) else "."


def write_table(
    path: Path, chunks: Iterable[Mapping[str, Any]], force: bool = False, decimals: int = 4
) -> int:
    """Write chunks of named columns, whole or not at all, and return the number of rows.

    A column is a numpy array, `Text` or a list of strings. NaN becomes an empty cell. Text that a
    spreadsheet would run as a formula gets an apostrophe in front.
    """
    count = 0
    with atomic(path, force) as draft, draft.open("wb") as file:
        for chunk in chunks:
            if not file.tell():
                _write_rows(file, [[name] for name in chunk], decimals)
            count += _write_rows(file, chunk.values(), decimals)
    return count


def _write_rows(file: Any, columns: Iterable[Any], decimals: int) -> int:
    arrays, quoting = [], "none"
    for column in columns:
        if isinstance(column, np.ndarray) and column.dtype.kind == "f":
            column = np.round(column.astype(np.float64), decimals) + 0.0
        cells = pa.array(column, from_pandas=True)
        if pa.types.is_string(cells.type):
            if pc.any(risky := pc.match_substring_regex(cells, r"^[=+\-@\t\r]")).as_py():
                risky = pc.and_not(risky, pc.match_substring_regex(cells, _NUMBER))
                cells = pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)
            if pc.any(pc.match_substring_regex(cells, r'[",;\t\r\n]')).as_py():
                quoting = "needed"
        arrays.append(cells)
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
    pyarrow.csv.write_csv(pa.table(arrays, list(map(str, range(len(arrays))))), file, options)
    return len(arrays[0])
