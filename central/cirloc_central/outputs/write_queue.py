"""Positions on their way to the disk. They wait through its failures, up to a limit."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from cirloc_central.joining.order import FAR
from cirloc_central.joining.receipts import Stored
from cirloc_shared.columns import Positions

PART_WEIGHT = 20
"""A part takes about as much memory as this many positions, beside its own."""


class _Part(NamedTuple):
    first: int  # so many positions were put before it
    positions: Positions


class WriteQueue:
    """One thread puts, and never waits; another writes. Beyond `limit`, the oldest are given up."""

    def __init__(self, limit: int) -> None:
        self.given_up = 0
        self._limit, self._lock = limit, threading.Lock()
        self._parts = deque[_Part]()
        self._writing: list[_Part] = []
        self._count = self._weight = 0
        self._lost_ns = -FAR

    @property
    def stored(self) -> Stored:
        """With its time in UTC."""
        with self._lock:
            waiting = self._writing or self._parts
            return Stored(waiting[0].first if waiting else self._count, self._lost_ns)

    def put(self, positions: Positions) -> None:
        with self._lock:
            self._parts.append(_Part(self._count, positions))
            self._count += len(positions)
            self._weight += len(positions) + PART_WEIGHT
            while self._weight > self._limit and len(self._parts) > 1:
                lost = self._pop().positions
                self.given_up += len(lost)
                self._lost_ns = max(self._lost_ns, int(lost.utc_ns.max()))

    def flush(self, write: Callable[[list[Positions]], None], most: int) -> None:
        """Write what waits now, `most` positions a call. What a call raises on goes on waiting."""
        end = self._count
        while parts := self._take(most, end):
            try:
                write([part.positions for part in parts])
                parts = []
            finally:
                with self._lock:
                    self._put_back(parts)
                    self._writing = []

    def _take(self, room: int, end: int) -> list[_Part]:
        with self._lock:
            while room and self._parts and self._parts[0].first < end:
                first, positions = self._pop()
                if len(positions) > room:
                    self._put_back([_Part(first + room, positions[room:])])
                    positions = positions[:room]
                self._writing.append(_Part(first, positions))
                room -= len(positions)
            return self._writing

    def _pop(self) -> _Part:
        self._weight -= len(self._parts[0].positions) + PART_WEIGHT
        return self._parts.popleft()

    def _put_back(self, parts: list[_Part]) -> None:
        self._parts.extendleft(reversed(parts))
        self._weight += sum(len(part.positions) + PART_WEIGHT for part in parts)
