"""What the assembler remembers of the bursts that it has dealt with."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import BurstIds, BurstLog
from cirloc_central.joining.join import FAR
from cirloc_shared.tag_table import MAX_TAGS, TagTable
from cirloc_shared.timebase import TimeBase

MOST_DEFERRED = 200_000
"""They matter only while a burst could still be live: three seconds at the full rate."""
CLOCK_STEP_NS = 60_000_000_000
"""By so much the server's wall clock may be set between two runs, as after a power cut."""


class Recalled(NamedTuple):
    """The last bursts in the history of an earlier run."""

    ids: BurstIds
    forgotten_ns: int = -FAR  # the history may hold other bursts up to this time

    def shifted(self, by_ns: int) -> "Recalled":
        ids = BurstIds(self.ids.tag, self.ids.counter, self.ids.when_ns + by_ns)
        return Recalled(ids, self.forgotten_ns + by_ns)


class Memory:
    """Times are on the server's monotonic clock. This run began at `started_ns`."""

    def __init__(self, base: TimeBase, started_ns: int, recalled: Recalled | None = None) -> None:
        self._fused, self._deferred = BurstLog(base), BurstLog(base, MOST_DEFERRED)
        same_ns = min(CLOCK_STEP_NS, round(0.45 * base.wrap_ns))
        self._recalled, self._recalled_until_ns = BurstLog(base, FAR, same_ns), -FAR
        self._forgotten_ns = -FAR
        if recalled and len(recalled.ids):
            self._recalled.add(recalled.ids)
            self._recalled_until_ns = started_ns
            # A wall clock that has been set back must not make new bursts look forgotten.
            self._forgotten_ns = min(recalled.forgotten_ns, started_ns - CLOCK_STEP_NS)
        self._tags, self._latest = TagTable(), np.full(MAX_TAGS, -FAR)  # of the live positions

    def note_fused(self, ids: BurstIds, start: NDArray[np.int64], late: NDArray[np.bool_]) -> None:
        """The bursts are in the order of `start`, their site time."""
        self._fused.add(ids)
        self._latest[self._rows(ids.tag[~late])] = start[~late]

    def note_deferred(self, ids: BurstIds) -> None:
        self._deferred.add(ids)

    def in_order(self, tag: NDArray[np.uint32], start: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which bursts are later than their tag's latest live position."""
        return start > self._latest[self._rows(tag)]

    def deferred(self, ids: BurstIds, asked: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which of the `asked` bursts have other links that are being held."""
        return self._held(self._deferred, ids, asked)

    def repeats(
        self, ids: BurstIds, asked: NDArray[np.bool_]
    ) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Which of the `asked` bursts must not be fused, by reason."""
        found = [("already fused", self._held(self._fused, ids, asked))]
        forgotten_ns = max(self._forgotten_ns, self._fused.forgotten_ns)
        if ids.when_ns.min() <= max(self._recalled_until_ns, forgotten_ns):
            earlier = asked & (ids.when_ns <= self._recalled_until_ns)
            found.append(("already fused", self._held(self._recalled, ids, earlier)))
            found.append(("too old", ids.when_ns <= forgotten_ns))
        return ((reason, chosen) for reason, chosen in found if chosen.any())

    @staticmethod
    def _held(log: BurstLog, ids: BurstIds, asked: NDArray[np.bool_]) -> NDArray[np.bool_]:
        held = np.zeros(len(ids), bool)
        if log and asked.all():
            held = log.holds(ids)
        elif log:
            held[asked] = log.holds(ids[asked])
        return held

    def _rows(self, tag: NDArray[np.uint32]) -> NDArray[np.uint16]:
        rows, _, emptied = self._tags.look_up(tag)
        if emptied:
            self._latest[:] = -FAR
        return rows
