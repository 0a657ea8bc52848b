"""The ids of events: 47 bits of time, and 16 that tell the servers of a site apart.

Being made from the clock, they rise over a restart too, with nothing kept for that.
"""

import secrets

import numpy as np
from numpy.typing import NDArray

MARKS = 1 << 16
TICK_NS = 50_000


def mark_of(event_id: int) -> int:
    """The number of the server that gave it out."""
    return event_id % MARKS


class EventIds:
    """A server keeps the mark of its history's last id. With none, it draws one."""

    def __init__(self, stored_id: int, utc_ns: int) -> None:
        self.mark = mark_of(stored_id) or 1 + secrets.randbelow(MARKS - 1)
        self.last = max(stored_id, self._at(utc_ns))

    def take(self, count: int, utc_ns: int) -> NDArray[np.int64]:
        ids = max(self.last + MARKS, self._at(utc_ns)) + MARKS * np.arange(count)
        self.last = int(ids[-1])
        return ids

    def before(self, event_id: int) -> int:
        """An id with this server's mark from just before another server's id."""
        return max(0, event_id // MARKS - 1) * MARKS + self.mark

    def _at(self, utc_ns: int) -> int:
        return utc_ns // TICK_NS * MARKS + self.mark
