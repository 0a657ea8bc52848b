"""How positions pass from the fusion to an output's own thread."""

import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Columns, Positions


class Inbox:
    """A queue that never blocks. Beyond `limit` positions, the oldest are given up and counted."""

    def __init__(self, limit: int) -> None:
        self.overflow = 0
        self._limit = limit
        self._lock = threading.Lock()
        self._parts: deque[Positions] = deque()
        self._count = 0

    def put(self, positions: Positions) -> None:
        if not (count := len(positions.tag)):
            return
        with self._lock:
            self._parts.append(positions)
            self._count += count
            while self._count > self._limit and len(self._parts) > 1:
                lost = len(self._parts.popleft())
                self._count -= lost
                self.overflow += lost

    def take(self) -> list[Positions]:
        """All that waits. An upgrade can change the width of `used` from one part to the next."""
        with self._lock:
            parts, self._parts, self._count = self._parts, deque(), 0
        return list(parts)


@dataclass(frozen=True, slots=True)
class Latest(Columns):
    """Each tag's newest live position."""

    tag: NDArray[np.uint32]  # [tag]
    utc_ns: NDArray[np.int64]  # [tag]
    tracked: NDArray[np.float32]  # [tag, 3], metres
    velocity: NDArray[np.float32]  # [tag, 3], metres a second
    radius_m: NDArray[np.float32]  # [tag], around `tracked`
    z_radius_m: NDArray[np.float32]  # [tag]
    time_in_doubt: NDArray[np.bool_]  # [tag]
    seen_s: NDArray[np.float64]  # [tag], this host's monotonic clock

    @classmethod
    def empty(cls) -> "Latest":
        flat, points = np.empty(0, np.float32), np.empty((0, 3), np.float32)
        tag, utc_ns, flag = np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, bool)
        return cls(tag, utc_ns, points, points, flat, flat, flag, np.empty(0))

    def updated(self, parts: list[Positions], now_s: float) -> "Latest":
        """With `parts` taken in. Late positions are left out: they would move a tag backwards."""
        tables = [self]
        for p in parts:
            seen_s = np.full(len(p), now_s)
            track = (p.tracked, p.velocity, p.tracked_radius_m)
            table = Latest(p.tag, p.utc_ns, *track, p.z_radius_m, p.time_in_doubt, seen_s)
            tables.append(table[~p.late] if p.late.any() else table)
        both = Latest.concatenate(tables)
        return both[len(both) - 1 - np.unique(both.tag[::-1], return_index=True)[1]]
