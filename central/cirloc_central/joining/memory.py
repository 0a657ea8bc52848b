"""What the assembler remembers of the bursts that it has dealt with."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import BLOCK, BurstIds, BurstLog, TimeLog
from cirloc_central.joining.order import FAR
from cirloc_central.joining.store import OpenBursts
from cirloc_shared.tag_table import MAX_TAGS, TagTable
from cirloc_shared.timebase import TimeBase

MOST_DEFERRED = 200_000
"""They matter only while a burst could still be live: three seconds at the full rate."""
DOUBT_S = 5.0
"""The site time of a burst whose clock is in doubt may be so far from that of its other links."""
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
    """Times are on the server's monotonic clock. This run began at `started_ns`.

    Nearly all bursts are later than any that came before, and then nothing needs looking up.
    """

    def __init__(self, base: TimeBase, started_ns: int, recalled: Recalled | None = None) -> None:
        self._fused, self._deferred = BurstLog(base), BurstLog(base, MOST_DEFERRED)
        same_ns = min(CLOCK_STEP_NS, round(0.45 * base.wrap_ns))
        self._recalled = TimeLog(FAR) if base.free_clocks else BurstLog(base, FAR, same_ns)
        self._recalled_until_ns = self._forgotten_ns = -FAR
        if recalled and len(recalled.ids):
            self._recalled.add(recalled.ids)
            self._recalled_until_ns = started_ns
            # A wall clock that has been set back must not make new bursts look forgotten.
            self._forgotten_ns = min(recalled.forgotten_ns, started_ns - CLOCK_STEP_NS)
        self._tags, self._latest = TagTable(), np.full(MAX_TAGS, -FAR)  # of the live positions
        self._gate, self._doubt = base.gate, base.ticks(DOUBT_S)
        self._fused_until = self._deferred_until = -FAR  # site time
        self._unfiled: list[tuple[BurstIds, NDArray[np.int64], NDArray[np.bool_]]] = []
        self._unfiled_count = 0

    def note_fused(
        self, ids: BurstIds, start: NDArray[np.int64], late: NDArray[np.bool_], in_doubt: bool
    ) -> None:
        """The bursts are in the order of `start`, their site time."""
        until = int(start[-1]) + (self._doubt if in_doubt else self._gate)
        self._fused_until = max(self._fused_until, until)
        self._unfiled.append((ids, start, late))
        self._unfiled_count += len(start) + 64  # small parts must not pile up either
        if self._unfiled_count > BLOCK:
            self._file()

    def note_deferred(self, bursts: OpenBursts, chosen: NDArray[np.bool_]) -> None:
        last = int(bursts.join.start.max(initial=-FAR, where=chosen))
        self._deferred_until = max(self._deferred_until, last + self._gate)
        self._deferred.add(bursts.ids[chosen])

    def in_order(self, bursts: OpenBursts) -> NDArray[np.bool_] | bool:
        """Which bursts are later than their tag's latest live position."""
        if bursts.earliest > self._fused_until:
            return True
        self._file()
        return bursts.join.start > self._latest[self._rows(bursts.join.tag)]

    def deferred(self, bursts: OpenBursts) -> NDArray[np.bool_] | bool:
        """Which bursts have other links that are being held."""
        return bursts.earliest <= self._deferred_until and self._deferred.holds(bursts.ids)

    def repeats(self, bursts: OpenBursts) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Which bursts must not be fused, by reason."""
        ids = bursts.ids
        if bursts.earliest <= self._fused_until or bursts.in_doubt.any():
            self._file()
            yield "already fused", self._fused.holds(ids)
        forgotten_ns = max(self._forgotten_ns, self._fused.forgotten_ns)
        if ids.when_ns.min() <= max(self._recalled_until_ns, forgotten_ns):
            earlier = ids.when_ns <= self._recalled_until_ns
            yield "already fused", earlier & self._recalled.holds(ids)
            yield "too old", ids.when_ns <= forgotten_ns

    def _file(self) -> None:
        if self._unfiled:
            ids, starts, lates = zip(*self._unfiled, strict=True)
            self._unfiled, self._unfiled_count = [], 0
            self._fused.add(fused := BurstIds.concatenate(ids))
            live = ~np.concatenate(lates)
            self._latest[self._rows(fused.tag[live])] = np.concatenate(starts)[live]

    def _rows(self, tag: NDArray[np.uint32]) -> NDArray[np.uint16]:
        rows, _, emptied = self._tags.look_up(tag)
        if emptied:
            self._latest[:] = -FAR
        return rows
