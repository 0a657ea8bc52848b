"""CSV files as spreadsheets save them, read and written in chunks.

The separator may be a comma, a semicolon, a tab, a bar or spaces, and the decimal mark a point or a
comma. Title lines, blank rows and the letter case of column names do not matter. Rows are numbered
as a spreadsheet shows them.
"""

import csv
import logging
import re
from codecs import BOM_UTF8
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
from cirloc_shared.table_layout import Layout, find_header, split

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 20
"""The size of a chunk, and so of the longest row."""
MAX_COLUMNS = 10_000
MISSING = r"(?i)^(nan|na|#?n/a|null)?$"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_NO_SEPARATOR = "\x1f"

Column = str | int
"""A column's name, or its index."""
Text = Any
"""A pyarrow array of strings. `to_pylist()` makes a list of it, and `write_table` takes it."""


def key(name: str) -> str:
    """What counts of a name: 'Time S' is 'time_s', and 'X (m)' is 'x'."""
    return "_".join(name.casefold().strip().removesuffix("(m)").removesuffix("[m]").split())


class Table:
    """A CSV file whose header has the `required` columns. `optional` ones help to find it.

    A `logged` file may end in the middle of a row, which is then left out.
    """

    def __init__(
        self,
        path: Path | str,
        required: Sequence[str],
        optional: Sequence[str] = (),
        logged: bool = False,
    ):
        self.path, self._logged = Path(path), logged
        with self.path.open("rb") as file:
            head = file.read(BLOCK_BYTES)
        raw = head.splitlines(keepends=True)[: -1 if len(head) == BLOCK_BYTES else None]
        try:
            lines = [line.decode("utf-8-sig") for line in raw]
            self.layout = layout = self._find_layout(lines, (*required, *optional))
            sample = list(split(lines[layout.body :], layout.separator))
        except (ValueError, csv.Error) as error:
            problem = "is not CSV text; save it as 'CSV UTF-8'" if head.strip() else "is empty"
            raise CirlocError(f"{path} {problem}") from error
        header, self._separator, self.header_row = layout.header, layout.separator, layout.body
        self._start = sum(map(len, raw[: layout.body])) or 3 * head.startswith(BOM_UTF8)
        self.columns = tuple(name for name in header if name)  # as the user wrote them
        self._indices: dict[str, list[int]] = {}
        for index, name in enumerate(header):
            if name:
                self._indices.setdefault(key(name), []).append(index)
        if lacking := [name for name in required if name not in self]:
            raise CirlocError(
                f"{path} has no column {lacking[0]!r}; its header, row {self.header_row}, "
                f"has {', '.join(self.columns):.200}"
            )
        # A separator at the end of the header or of each row adds a column that holds nothing.
        first = next((row for row in sample if any(row) and row[0][:1] != "#"), header)
        named = max(map(max, self._indices.values()), default=0) + 1
        self._width = len(first) if len(first) >= named and not any(first[named:]) else len(header)
        if self._width > MAX_COLUMNS:
            raise CirlocError(f"{path} has {self._width:,} columns; the limit is {MAX_COLUMNS:,}")
        self.decimal_mark = _decimal_mark(sample[:2000], self._separator)

    def _find_layout(self, lines: list[str], names: Sequence[str]) -> Layout:
        return find_header(lines, names, key)

    def __contains__(self, column: str) -> bool:
        return key(column) in self._indices

    def index(self, column: Column) -> int:
        if isinstance(column, int):
            return column
        if len(found := self._indices[key(column)]) > 1:
            raise CirlocError(
                f"{self.path}, row {self.header_row}: {len(found)} columns are named "
                f"{key(column)!r}"
            )
        return found[0]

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

        # The library takes no runs of spaces as a separator, so such rows are read whole.
        spaced = self._separator == " "
        names, seen = [str(i) for i in range(1 if spaced else self._width)], 0
        with pa.OSFile(str(self.path)) as file:
            size = file.size() - self._start - (self._cut_bytes(file) if self._logged else 0)
            if not size:
                return
            try:
                for batch in pyarrow.csv.open_csv(
                    file.get_stream(self._start, size),
                    pyarrow.csv.ReadOptions(
                        use_threads=False, block_size=BLOCK_BYTES, column_names=names
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=_NO_SEPARATOR if spaced else self._separator,
                        quote_char=False if spaced else '"',
                        newlines_in_values=True,
                        ignore_empty_lines=False,
                        invalid_row_handler=on_ragged,
                    ),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
                ):
                    rows = np.arange(seen + 1, (seen := seen + len(batch)) + 1)
                    rows += np.searchsorted(skipped, rows, side="right") + self.header_row
                    kept = ~_blank(batch)
                    if spaced:
                        kept &= ~_mask(pc.match_substring_regex(batch[0], r"^\s*#"))
                    if kept.any():
                        cells, rows = batch if kept.all() else batch.filter(kept), rows[kept]
                        yield Chunk(self, self._split(cells[0], rows) if spaced else cells, rows)
            except pa.ArrowInvalid as error:
                if not ragged:
                    raise CirlocError(f"{self.path} is not CSV in UTF-8: {error}") from error
                row, count = ragged[0].number + self.header_row, ragged[0].actual_columns
                raise self._ragged(row, count, ragged[0].text) from error

    def _split(self, lines: Text, rows: NDArray[np.int64]) -> Any:
        words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
        counts = np.asarray(pc.list_value_length(words))
        if len(wrong := np.flatnonzero(counts != self._width)):
            raise self._ragged(rows[wrong[0]], counts[wrong[0]], lines[int(wrong[0])].as_py())
        return pa.record_batch({str(i): pc.list_element(words, i) for i in range(self._width)})

    def _ragged(self, row: int, count: int, text: str) -> CirlocError:
        return CirlocError(
            f"{self.path}, row {row}: has {count} cells, not {self._width}: {text!r:.80}"
        )

    def _cut_bytes(self, file: Any) -> int:
        """The size of the last row if it lacks cells, or else 0."""
        start = max(self._start, file.size() - BLOCK_BYTES)
        tail = file.read_at(file.size() - start, start)
        *before, last = tail.rstrip(b"\r\n").splitlines() or [b""]
        text = last.decode(errors="replace")
        cells = next(split([text[: csv.field_size_limit()]], self._separator))
        if not before or not any(cells) or text[0] == "#" or len(cells) >= self._width:
            return 0
        log.warning("%s: left out the last row, which is cut off: %.80r", self.path, text)
        return len(tail) - int(tail.rindex(last))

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

    def error(self, row: int, column: Column, problem: str) -> CirlocError:
        """An error about the cell of `column` in this chunk's `row`."""
        index = self.table.index(column)
        name = self.table.layout.header[index]
        return CirlocError(
            f"{self.table.path}, row {self.rows[row]}, column {name!r}: "
            f"{self.cells[index][int(row)].as_py()!r:.60} {problem}"
        )

    def text(self, *columns: Column) -> Text:
        """The cells without the spaces around them, one column after the other."""
        parts = [self.cells[self.table.index(column)] for column in columns]
        return pc.utf8_trim_whitespace(pa.concat_arrays(parts))

    def numbers(
        self, columns: Sequence[Column], gaps: bool = False, limit: float = np.inf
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

    def require(self, good: NDArray[np.bool_], columns: Sequence[Column], problem: str) -> None:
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


def _decimal_mark(sample: list[list[str]], separator: str) -> str:
    """'1,234' alone could be a thousand, so it is a decimal only between semicolons."""
    text = "\n".join(cell for row in sample for cell in row)
    commas = re.findall(r"(?m)^[+-]?\d*,\d+(?:[eE][+-]?\d+)?$", text)
    if separator != ";":
        commas = [cell for cell in commas if not re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell)]
    points = re.findall(r"(?m)^(?![+-]?[1-9]\d{0,2}\.\d{3}$)[+-]?\d*\.\d+(?:[eE][+-]?\d+)?$", text)
    return "," if len(commas) > len(points) else "."


def write_table(
    path: Path,
    chunks: Iterable[Mapping[str, Any]],
    force: bool = False,
    decimals: int = 4,
    private: bool = False,
) -> int:
    """Write chunks of named columns, whole or not at all, and return the number of rows.

    A column is a numpy array, `Text` or a list of strings. NaN becomes an empty cell. Text that a
    spreadsheet would run as a formula gets an apostrophe in front.
    """
    count = 0
    with atomic(path, force, private=private) as draft, draft.open("wb") as file:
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
