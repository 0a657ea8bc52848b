"""One round of work on one store: which of its bursts are fused, held or dropped. No I/O.

1. A burst has its *first try* when the receivers that keep up are past it, or at its deadline. If
   it is refused there, or is not live to begin with, it is held.
2. While an agent is away, it has a *second try* once the connected ones are past it.
3. It has its *last try* when every receiver has delivered all that it has of that time. Only then
   is a refusal final.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.counts import Counts
from cirloc_central.joining.locator import REASONS, REFERENCE_TAG, Fused, Locator
from cirloc_central.joining.memory import Memory
from cirloc_central.joining.order import FAR
from cirloc_central.joining.progress import LATE_NS, Progress
from cirloc_central.joining.store import OpenBursts, Store
from cirloc_central.joining.timeline import Timeline
from cirloc_shared.budget import Budget
from cirloc_shared.columns import LOCATED

SWEEP_LINKS = 16_384
"""About so many held links are looked at in one round, so that live bursts wait little."""
LINKS_A_BURST = 8
MOST_OWED_ROUNDS = 15
"""Bursts beyond a round's budget are held for later, until so many rounds of work have piled up."""
SHEDDING_NS = 1_000_000_000
"""For so long after that, they are shed at once."""
WATERMARK_LAG_S = 0.02
"""A receiver may have reported bursts up to so far beyond its watermark."""


@dataclass(slots=True)
class Round:
    store: Store
    locator: Locator
    progress: Progress
    rows: NDArray[np.intp]  # of the locator's receivers in `progress`
    timeline: Timeline
    memory: Memory
    budget: Budget
    counts: Counts
    now_ns: int
    complete: int  # the site time before which no more records are to be expected
    newly_held: int = 0  # links, by the first try
    to_ask: list[str] = field(default_factory=list)  # resting receivers that bursts wait for
    swept_until: int = FAR  # the site time that the last try has reached

    def first_try(self, clock: Callable[[], int]) -> Fused | None:
        marks, held = self.progress.live_marks()[self.rows], self.store.held_links
        if not self.store.recent_links or (bursts := self._take_due(marks)) is None:
            return None
        self._drop_unwanted(bursts)
        timely = self._timely(bursts)
        self._defer(bursts, ~timely | self.memory.deferred(bursts))
        rows = self._newest_within_budget(bursts)
        working = np.count_nonzero(marks < FAR) / len(marks)
        # Free clocks may be better known at a later try, which waits for late beacons.
        final = self._before(bursts, self.complete) & (not self.timeline.base.free_clocks)
        if fused := self._fuse(bursts, rows, timely, final, working):
            waited_ns = self.progress.listened_ns - bursts.arrival_ns[rows[::8]]
            self.counts.latencies_ns.append(waited_ns + (clock() - self.now_ns))
        self._defer(bursts, bursts.undecided)
        self.newly_held = self.store.held_links - held
        return fused

    def second_try(self) -> Fused | None:
        """What the connected agents complete in time need not wait for one that is away."""
        store, until = self.store, self.progress.complete_until(self.now_ns, only_connected=True)
        if until == FAR or until <= self.complete:
            return None
        since = max(store.retried_until, until - self.timeline.base.ticks(LATE_NS * 1e-9))
        bursts, until = store.take_held(since, until, SWEEP_LINKS)
        store.retried_until = until - store.gate
        if bursts is None:
            return None
        whole = (since <= bursts.join.start) & self._before(bursts, until)
        store.hold(bursts.remove(~(whole & self._timely(bursts))))
        self._drop_unwanted(bursts)
        fused = self._fuse(bursts, _in_time_order(bursts), whole, np.zeros_like(whole), None)
        store.hold(bursts.remove(bursts.undecided))
        return fused

    def last_try(self, spare_bursts: int) -> Fused | None:
        """It takes links as fast as they are held, if `spare_bursts` of the budget allow."""
        least = min(SWEEP_LINKS, self.budget.items * LINKS_A_BURST)
        most = max(min(self.newly_held, spare_bursts * LINKS_A_BURST), least)
        bursts, self.swept_until = self.store.take_held(-FAR, self.complete, most)
        if bursts is None:
            return None
        whole = self._before(bursts, self.swept_until)
        self.store.hold(bursts.remove(~whole))
        self._drop_unwanted(bursts)
        return self._fuse(bursts, _in_time_order(bursts), self._timely(bursts), whole, None)

    def shed_owed(self) -> None:
        """Give up the oldest held bursts if too many could be fused but for lack of time."""
        store, most_owed = self.store, MOST_OWED_ROUNDS * self.budget.items * LINKS_A_BURST
        owed = store.held_before(self.complete) if store.held_links > most_owed else 0
        while owed > most_owed:
            links = store.shed_oldest()
            self.counts.dropped["overload"] += links
            owed, store.shedding_until_ns = owed - links, self.now_ns + SHEDDING_NS

    def _take_due(self, marks: NDArray[np.int64]) -> OpenBursts | None:
        """The recent bursts whose first try is due. `marks` are the receivers' live marks."""
        store, overdue_ns = self.store, self.progress.overdue_ns
        connected = self.progress.complete_until(self.now_ns, only_connected=True)
        resting = self.progress.resting()[self.rows]
        reached = max(int(marks.min(initial=FAR, where=~resting)), connected)
        reached += self.timeline.base.ticks(WATERMARK_LAG_S)
        bursts, until = store.take_recent(reached, overdue_ns)
        if bursts is None:
            return None
        waits, wanted = bursts.join.awaited(marks, resting, self.locator.neighbours)
        if wanted.any():
            self.to_ask = self.progress.ask(self.rows[wanted])
        due = ~waits | (bursts.arrival_ns < overdue_ns)
        due |= self._before(bursts, self.complete) | ~self._young(bursts)
        if until < FAR:
            due &= self._before(bursts, until)
        store.put_recent(bursts.remove(~due))
        return bursts if due.any() else None

    def _newest_within_budget(self, bursts: OpenBursts) -> NDArray[np.int64]:
        """The rows to fuse now. The older ones are held or, in a lasting overload, shed."""
        store, start, rows = self.store, bursts.join.start, _in_time_order(bursts)
        if len(rows) <= self.budget.items:
            return rows
        older = bursts.undecided & (start < start[rows[-self.budget.items]])
        if self.now_ns < store.shedding_until_ns and older.any():
            store.shed.add(int(start[rows[0]]), int(start[older].max()))
            self._drop("overload", bursts, older)
            store.shedding_until_ns = self.now_ns + SHEDDING_NS
        self._defer(bursts, older)
        return rows[bursts.undecided[rows]]

    def _before(self, bursts: OpenBursts, time: int) -> NDArray[np.bool_]:
        """Which bursts have ended by that site time."""
        return bursts.join.start < time - self.store.gate

    def _young(self, bursts: OpenBursts) -> NDArray[np.bool_]:
        """Bursts from before this server had the shard may have been published by another."""
        since_ns = max(self.progress.live_since_ns(self.now_ns), self.progress.since_ns)
        young: NDArray[np.bool_] = ~bursts.has_backlog & (bursts.ids.when_ns >= since_ns)
        return young

    def _timely(self, bursts: OpenBursts) -> NDArray[np.bool_]:
        """Which bursts would be published as live."""
        return self._young(bursts) & self.memory.in_order(bursts)

    def _fuse(
        self,
        bursts: OpenBursts,
        rows: NDArray[np.int64],
        timely: NDArray[np.bool_],
        final: NDArray[np.bool_],
        working: float | None,
    ) -> Fused | None:
        """Try to locate `rows`. Those that are refused stay undecided, unless that is `final`."""
        if not len(rows):
            return None
        with self.budget.spent_on(len(rows)):
            reason, used, fixes = self.locator.locate(bursts.join.bursts(rows), working)
        if reason.any():
            reasons = np.zeros(len(bursts.join), np.uint8)
            reasons[rows], rows = reason, rows[reason == LOCATED]
            for each in np.unique(reason[reason != LOCATED]).tolist():
                for_good = final | (each >= REFERENCE_TAG)
                self._drop(REASONS[each], bursts, (reasons == each) & for_good)
        if fixes is None:
            return None
        located = np.zeros(len(bursts.join), bool)
        located[rows] = True
        links, fused = bursts.close(located), int(np.count_nonzero(used.heard))
        distinct = int(bursts.join.size[rows].sum())
        self.counts.dropped["duplicate"] += links - distinct
        self.counts.dropped["left out"] += distinct - fused
        self.counts.fused += fused
        self.counts.published += len(rows)
        ids, start, late = bursts.ids[rows], bursts.join.start[rows], ~timely[rows]
        in_doubt = bursts.in_doubt[rows]
        self.memory.note_fused(ids, start, late, bool(in_doubt.any()))
        return Fused(used, fixes, start, ids, in_doubt, late)

    def _defer(self, bursts: OpenBursts, chosen: NDArray[np.bool_]) -> None:
        """Hold these bursts, and have any more of their links held with them."""
        chosen = chosen & bursts.undecided
        if chosen.any():
            since_ns = self.progress.live_since_ns(self.now_ns) - LATE_NS
            self.memory.note_deferred(bursts, chosen & (bursts.ids.when_ns >= since_ns))
            self.store.hold(bursts.remove(chosen))

    def _drop_unwanted(self, bursts: OpenBursts) -> None:
        """Drop what has been, or may have been, dealt with before."""
        for reason, chosen in self.memory.repeats(bursts):
            self._drop(reason, bursts, chosen)
        shed, gate = self.store.shed, self.store.gate
        if shed.end + gate >= bursts.earliest:
            self._drop("overload", bursts, shed.near(bursts.join.start, gate))
        if bursts.in_doubt.any():
            overruled = self.timeline.overruled(bursts.ids.counter, bursts.ids.when_ns)
            self._drop("wild clock", bursts, bursts.in_doubt & overruled)

    def _drop(self, reason: str, bursts: OpenBursts, chosen: NDArray[np.bool_]) -> None:
        self.counts.dropped[reason] += bursts.close(chosen)


def _in_time_order(bursts: OpenBursts) -> NDArray[np.int64]:
    """The rows of the undecided bursts."""
    return bursts.undecided.nonzero()[0]
