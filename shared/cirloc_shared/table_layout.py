"""Finds a table's header and separator in the first lines of its file."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

MAX_TITLE_LINES = 100
SEPARATORS = ",;\t| "
_WORD = re.compile(r"\S+(?:\s+[(\[][^)\]]*[)\]])?")  # 'x (mm)' is one


@dataclass(frozen=True, slots=True)
class Layout:
    separator: str  # a space stands for any run of spaces and tabs
    titles: list[list[str]]  # the rows above the header
    header: list[str]
    body: int  # the index of the first line after the header


def split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """The cells of each row, without the spaces around them."""
    if separator == " ":
        return map(_WORD.findall, lines)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in rows)


def find_header(lines: list[str], names: Iterable[str], key: Callable[[str], str]) -> Layout:
    """The first line with the most of these `names`, or else with two cells. It may begin with #.

    Two names are the same if their `key` is.
    """
    known, choices = set(map(key, names)), []
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        if "\0" in line:
            raise ValueError("binary data")
        for separator in SEPARATORS:
            cells = next(split([line], separator))
            if not known.intersection(map(key, cells[:1])):
                cells = next(split([re.sub(r"^# *(?=\w)", "", line)], separator))
            # A title has spaces too, but the rows below it do not have as many words.
            spaced, below = separator == " ", split(lines[index + 1 : index + 4], separator)
            if not spaced or len(cells) in map(len, below):
                found = set(map(key, cells)) - {""}
                rank = len(known & found), len(found) > 1, not spaced, -index, len(found)
                choices.append((rank, index, separator, cells))
        if max(choices)[0][0] == len(known):
            break
    _, index, separator, header = max(choices)
    titles = [next(split([line], separator)) for line in lines[:index]]
    return Layout(separator, titles, header, index + 1)
