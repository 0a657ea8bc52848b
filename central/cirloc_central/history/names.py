"""The names of the history's files. Each gives the span of its rows, so no index is needed.

    positions-0000000007-20270115T075900Z-20270115T080500Z.parquet
    _events/events-0000000003-20270115T075900Z-20270115T090000Z.parquet

pandas skips a folder whose name begins with "_". Release 0.1.0 gave a file only the time at which
it was begun.
"""

import os
import re
import time
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from cirloc_central.history.selection import END_NS

Kind = Literal["positions", "events"]
KINDS: tuple[Kind, ...] = ("positions", "events")

_STAMP = "([0-9]{8}T[0-9]{6}Z)"
_NAME = re.compile(rf"(positions|events)-([0-9]{{10}})-{_STAMP}(?:-{_STAMP})?\.parquet")


class Name(NamedTuple):
    """The file's rows are from `from_ns` up to `to_ns`, which is None if the name does not say."""

    text: str
    number: int  # files are numbered in the order of writing
    from_ns: int
    to_ns: int | None

    @property
    def end_ns(self) -> int:
        """`to_ns`, or a time that is near it. A file's own times do not outlast a copy."""
        return self.to_ns or self.from_ns

    @classmethod
    def new(cls, kind: Kind, number: int, first_ns: int, last_ns: int) -> "Name":
        span_s = first_ns // 10**9, last_ns // 10**9 + 1
        text = f"{kind}-{number:010}-{_stamp(span_s[0])}-{_stamp(span_s[1])}.parquet"
        return cls(text, number, span_s[0] * 10**9, span_s[1] * 10**9)


def folder_of(history: Path, kind: Kind) -> Path:
    return history / "_events" if kind == "events" else history


def listed(history: Path, kind: Kind, from_ns: int = 0, to_ns: int = END_NS) -> list[Name]:
    """In the order of writing, without those whose names put them outside the two times."""
    try:
        texts = sorted(os.listdir(folder_of(history, kind)))  # noqa: PTH208 (five times as fast)
    except FileNotFoundError:
        return []
    first, last = _stamp(from_ns // 10**9), _stamp(to_ns // 10**9)  # they sort as times do
    return [
        Name(found[0], int(found[2]), _ns(found[3]), _ns(found[4]) if found[4] else None)
        for found in map(_NAME.fullmatch, texts)
        if found and found[1] == kind and (not found[4] or (found[3] <= last and found[4] > first))
    ]


def _stamp(seconds: int) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(seconds))


def _ns(stamp: str) -> int:
    return int(datetime.fromisoformat(stamp).timestamp()) * 10**9
