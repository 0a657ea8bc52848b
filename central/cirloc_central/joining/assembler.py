"""Decides when a burst is finished, and what becomes of each record. It does no I/O.

A burst has one try at its live deadline. If it is refused there, or is not live to begin with, it
is held until every receiver has delivered all that it has of that time, and is then fused from all
of its records. Only then is a refusal final.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import BurstIds
from cirloc_central.joining.join import FAR
from cirloc_central.joining.memory import Memory
from cirloc_central.joining.progress import Progress
from cirloc_central.joining.receipts import Receipts, Stored
from cirloc_central.joining.store import OpenBursts, Origin, Store
from cirloc_central.joining.timeline import SAME_SHIFT_NS, Stamp, Timeline, Trust
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.budget import Budget
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import LOCATED, REFUSALS, Bursts, Columns, Fixes
from cirloc_shared.status import Books
from cirloc_shared.timebase import GATE_S
from cirloc_shared.wire import LINK_DELAY_NS, Unpacker

LATE_NS = 1_000_000_000
"""A position is late if it comes so long after its deadline, and after any lasting lag."""
MAX_HELD_BYTES = 256 << 20
"""Half a minute of two receivers at the full rate. Beyond it, the oldest bursts are shed."""
SWEEP_LINKS = 16_384
"""About so many held links are looked at in one round, so that live bursts wait little."""
LINKS_A_BURST = 8
MOST_OWED_ROUNDS = 15
"""Bursts beyond a round's budget are held for later, until so many rounds of work have piled up."""
SHEDDING_NS = 1_000_000_000
"""For so long after that, they are shed at once."""
BATCH_SPAN_NS = 200_000_000
"""No record is so much older than its batch's watermark."""
WATERMARK_LAG_S = 0.02
"""A receiver may have reported bursts up to so far beyond its watermark."""
MOST_AHEAD_S = 5.0
"""Records that lie further after their own watermark are on a wild clock."""

REASONS = (*REFUSALS, "reference tag", "no model")
"""Why a burst has no position. No further record can change the last two."""
REFERENCE_TAG, NO_MODEL = range(len(REFUSALS), len(REASONS))


class Sender(NamedTuple):
    """Where one stream comes from. After a failover, a server may hold several shards."""

    receiver: str
    shard: int


class Located(NamedTuple):
    reason: NDArray[np.uint8]  # [burst], an index into REASONS
    bursts: Bursts  # those that are LOCATED, with the links that were used
    fixes: Fixes | None  # of those


class Locator(Protocol):
    """The head of one set of encoders."""

    manifest: Manifest
    names: tuple[str, ...]
    index: dict[str, int]

    def locate(self, bursts: Bursts, working: float | None) -> Located:
        """`working` is the share of the receivers that keep up; None after a burst's first try."""


@dataclass(frozen=True, slots=True)
class Fused(Columns):
    """Located bursts, in the order of time."""

    bursts: Bursts
    fixes: Fixes
    start: NDArray[np.int64]  # [burst], site time
    ids: BurstIds  # with times on the server's clock
    in_doubt: NDArray[np.bool_]  # [burst]
    late: NDArray[np.bool_]  # [burst]


class _Work(NamedTuple):
    """One store, and what goes with it in one round."""

    shard: int
    encoder_id: str
    locator: Locator
    store: Store
    progress: Progress
    rows: NDArray[np.intp]  # of the locator's receivers in `progress`
    complete: int  # the site time before which no more records are to be expected
    now_ns: int
    deadline_ns: int

    @property
    def live_since_ns(self) -> int:
        """Earlier bursts are late."""
        return self.now_ns - self.deadline_ns - LATE_NS - self.progress.lasting_lag_ns


class Assembler:
    """The caller keeps `locators` up to date. Times called `_ns` are of one monotonic clock."""

    def __init__(
        self,
        timeline: Timeline,
        locators: Mapping[str, Locator],
        memory: Memory,
        deadline_ns: int,
        budget: Budget,
    ) -> None:
        self.received = Counter[str]()  # records, by receiver
        self.dropped = Counter[str]()  # records, by reason
        self.published = 0  # bursts
        self.unfinished = False  # the last round left work that could have been done
        self.progress: dict[int, Progress] = {}  # by shard
        self.latencies_ns: deque[NDArray[np.int64]] = deque(maxlen=250)  # of some live bursts
        self._timeline, self._locators, self._memory = timeline, locators, memory
        self._deadline_ns, self._budget = deadline_ns, budget
        self._base, self._gate = timeline.base, timeline.base.ticks(GATE_S)
        self._most_ahead = timeline.base.ticks(MOST_AHEAD_S)
        self._stores: dict[tuple[int, str], tuple[Store, NDArray[np.intp]]] = {}
        self._receipts: dict[Sender, Receipts] = {}
        self._swept_until: dict[int, int] = {}  # by shard
        self._batches = self._fused = 0
        self._shedding_until_ns = -FAR

    def connect(self, sender: Sender, backlog_ns: int, has_backlog: bool, now_ns: int) -> Receipts:
        progress = self.progress.setdefault(sender.shard, Progress(self._deadline_ns))
        for locator in self._locators.values():
            progress.rows(locator.names)
        progress.connect(sender.receiver, backlog_ns, has_backlog, now_ns)
        self._receipts[sender] = Receipts()
        return self._receipts[sender]

    def disconnect(self, sender: Sender) -> None:
        self.progress[sender.shard].disconnect(sender.receiver)
        del self._receipts[sender]

    def add(
        self, sender: Sender, batch: pb.Batch, stamp: Stamp, unpacker: Unpacker, now_ns: int
    ) -> None:
        receiver, progress, live = sender.receiver, self.progress[sender.shard], not batch.backlog
        self._batches += 1
        if batch.silent:
            through = self._timeline.site_time(stamp.when_ns - LINK_DELAY_NS)
        else:
            clock, time, trust = self._timeline.place(receiver, stamp, live, now_ns)
            first = self._base.unwrap_before(batch.base + clock.shift, time)
            locator = self._locators.get(encoder_id := batch.encoder_id)
            records = unpacker.unpack(batch, first, locator.manifest if locator else None)
            if count := len(records.tag):
                self.received[receiver] += count
                if locator is None or (index := locator.index.get(receiver)) is None:
                    self.dropped["retired encoder"] += count
                elif first - time > self._most_ahead:
                    self.dropped["wild clock"] += count
                else:
                    arrival = (index, self._batches, progress.listened_ns, live)
                    origin = Origin(*arrival, trust, clock.shift, clock.origin_ns)
                    if shed := self._store(sender.shard, encoder_id).add(records, first, origin):
                        self.dropped["overload"] += shed
            through = time if trust is Trust.AGREED else self._credible(time, stamp, live)
            if live:
                progress.report_live(receiver, through, stamp.when_ns, now_ns)
            if stamp.in_doubt:
                through -= self._base.ticks(LINK_DELAY_NS * 1e-9)
        progress.report_through(receiver, None if live and batch.has_backlog else through, now_ns)
        backlog_mark, first_ns = None if live else through or 0, stamp.when_ns - BATCH_SPAN_NS
        self._receipts[sender].add(batch.sequence, self._batches, first_ns, backlog_mark)

    def note_silence(self, sender: Sender, since_ns: int, now_ns: int) -> None:
        """The agent is there, and has had nothing to send from before `since_ns`."""
        through = self._timeline.site_time(since_ns)
        self.progress[sender.shard].report_through(sender.receiver, through, now_ns)

    def step(self, clock: Callable[[], int]) -> Iterator[tuple[str, Fused]]:
        """Fuse what is ready, the live bursts first. Each part comes with its encoder id."""
        now_ns, self.unfinished = clock(), False
        for shard, progress in self.progress.items():
            progress.begin_round(now_ns)
            self._swept_until[shard] = progress.complete_until(now_ns)
        work = [self._work(shard, encoder_id, now_ns) for shard, encoder_id in self._stores]
        published, held = self.published, [each.store.held_links for each in work]
        for each in work:
            if each.store.recent_links:
                yield from self._first_try(each, clock)
        for each, before in zip(work, held, strict=True):
            if each.store.held_links:
                # As fast as they come in, if the budget allows.
                spare = (self._budget.items - self.published + published) * LINKS_A_BURST
                most = max(min(each.store.held_links - before, spare), self._least_sweep)
                yield from self._last_try(each, most)
                yield from self._second_try(each)
                self._shed_oldest(each)
        for progress in self.progress.values():
            progress.end_round(clock())

    def release_backlogs(self) -> list[Sender]:
        """The senders that may now send more of their backlog."""
        return [
            sender
            for sender, receipts in self._receipts.items()
            if receipts.release_backlog(self._swept_until.get(sender.shard, -FAR))
        ]

    def settle(self, stored: Stored | None) -> list[Sender]:
        """The senders that have more acknowledged now. `stored` is None if there is no history."""
        stores = [store for store, _ in self._stores.values()]
        recent = min((store.oldest_recent_batch() for store in stores), default=FAR)
        holding = [store for store in stores if store.held_bytes]

        def is_open(batch: int) -> bool:
            return batch >= recent or any(store.holds_batch(batch) for store in holding)

        stored = stored or Stored(self.published)
        return [s for s, r in self._receipts.items() if r.settle(is_open, self.published, stored)]

    def retire(self, encoder_id: str) -> None:
        for key in [key for key in self._stores if key[1] == encoder_id]:
            store, _ = self._stores.pop(key)
            self.dropped["retired encoder"] += store.recent_links + store.held_links

    @property
    def waiting(self) -> int:
        return sum(store.recent_links + store.held_links for store, _ in self._stores.values())

    @property
    def catching_up(self) -> bool:
        """Whether an agent waits for leave to send more of its backlog."""
        return any(receipts.catching_up for receipts in self._receipts.values())

    def awaited(self) -> set[Sender]:
        """The streams that live bursts wait for."""
        return {Sender(name, s) for s, each in self.progress.items() for name in each.keeping_up()}

    @property
    def has_deadline(self) -> bool:
        """Whether a live burst is waiting."""
        return any(store.recent_links for store, _ in self._stores.values())

    def books(self) -> Books:
        return Books(self.received.total(), self._fused, self.waiting, dict(+self.dropped))

    def _store(self, shard: int, encoder_id: str) -> Store:
        if (shard, encoder_id) not in self._stores:
            rows = self.progress[shard].rows(self._locators[encoder_id].names)
            self._stores[shard, encoder_id] = Store(self._base), rows
        return self._stores[shard, encoder_id][0]

    def _work(self, shard: int, encoder_id: str, now_ns: int) -> _Work:
        (store, rows), complete = self._stores[shard, encoder_id], self._swept_until[shard]
        parts = (self._locators[encoder_id], store, self.progress[shard], rows)
        return _Work(shard, encoder_id, *parts, complete, now_ns, self._deadline_ns)

    def _credible(self, watermark: int, stamp: Stamp, live: bool) -> int:
        """A wild watermark must neither close bursts early nor hold them up for ever."""
        latest = self._timeline.site_time(stamp.when_ns) or 0
        earliest = latest - self._base.ticks(SAME_SHIFT_NS * 1e-9) if live else -FAR
        return max(earliest, min(watermark, latest))

    def _first_try(self, work: _Work, clock: Callable[[], int]) -> Iterator[tuple[str, Fused]]:
        store, progress, marks = work.store, work.progress, work.progress.live_marks()[work.rows]
        reached = max(int(marks.min()), progress.complete_until(work.now_ns, only_connected=True))
        reached += self._base.ticks(WATERMARK_LAG_S)
        bursts, until = store.take_recent(reached, progress.overdue_ns)
        if bursts is None:
            return
        join, young = bursts.join, self._young(work, bursts)
        final = join.start < work.complete - self._gate
        due = final | ~young | join.complete(marks) | (bursts.arrival_ns < progress.overdue_ns)
        if until < FAR:
            due &= join.start < until - self._gate
        store.put_recent(bursts.remove(~due))
        if not due.any():
            return
        self._drop_unwanted(work, bursts)
        timely = young & self._memory.in_order(bursts)
        self._defer(work, bursts, ~timely | self._memory.deferred(bursts))
        rows = self._in_time_order(bursts, bursts.undecided)
        if len(rows) > self._budget.items:  # the newest go first
            older = bursts.undecided & (join.start < join.start[rows[-self._budget.items]])
            if work.now_ns < self._shedding_until_ns and older.any():
                store.shed.add(int(join.start[rows[0]]), int(join.start[older].max()))
                self._drop("overload", bursts, older)
                self._shedding_until_ns = work.now_ns + SHEDDING_NS
            self._defer(work, bursts, older)
            rows = rows[bursts.undecided[rows]]
        working = np.count_nonzero(marks < FAR) / len(marks)
        if fused := self._fuse(work, bursts, rows, timely, final, working):
            yield work.encoder_id, fused
            waited_ns = progress.listened_ns - bursts.arrival_ns[rows[::8]]
            self.latencies_ns.append(waited_ns + (clock() - work.now_ns))
        self._defer(work, bursts, bursts.undecided)

    def _second_try(self, work: _Work) -> Iterator[tuple[str, Fused]]:
        """While an agent is away, what the others complete in time need not wait for it."""
        store = work.store
        until = work.progress.complete_until(work.now_ns, only_connected=True)
        if until == FAR or until <= work.complete:
            return
        since = max(store.retried_until, until - self._base.ticks(LATE_NS * 1e-9))
        bursts, until = store.take_held(since, until, SWEEP_LINKS)
        store.retried_until = until - self._gate
        if bursts:
            start = bursts.join.start
            whole = (since <= start) & (start + self._gate < until)
            store.hold(bursts.remove(~(whole & self._timely(work, bursts))))
            self._drop_unwanted(work, bursts)
            rows = self._in_time_order(bursts, bursts.undecided)
            if fused := self._fuse(work, bursts, rows, whole, np.zeros_like(whole), None):
                yield work.encoder_id, fused
            store.hold(bursts.remove(bursts.undecided))

    def _last_try(self, work: _Work, most: int) -> Iterator[tuple[str, Fused]]:
        bursts, until = work.store.take_held(-FAR, work.complete, most)
        self._swept_until[work.shard] = min(self._swept_until[work.shard], until)
        self.unfinished |= until < work.complete
        if bursts:
            whole = bursts.join.start + self._gate < until
            work.store.hold(bursts.remove(~whole))
            self._drop_unwanted(work, bursts)
            rows = self._in_time_order(bursts, bursts.undecided)
            if fused := self._fuse(work, bursts, rows, self._timely(work, bursts), whole, None):
                yield work.encoder_id, fused

    @property
    def _least_sweep(self) -> int:
        return min(SWEEP_LINKS, self._budget.items * LINKS_A_BURST)

    def _shed_oldest(self, work: _Work) -> None:
        """Held bursts go when they could be fused but for lack of time, or fill the memory."""
        store, most_owed = work.store, MOST_OWED_ROUNDS * self._budget.items * LINKS_A_BURST
        owed = store.held_before(work.complete) if store.held_links > most_owed else 0
        while owed > most_owed:
            self.dropped["overload"] += (links := store.shed_oldest())
            owed, self._shedding_until_ns = owed - links, work.now_ns + SHEDDING_NS
        stores = [each for each, _ in self._stores.values()]
        while sum(each.held_bytes for each in stores) > MAX_HELD_BYTES:
            self.dropped["overload"] += max(stores, key=lambda each: each.held_bytes).shed_oldest()

    def _young(self, work: _Work, bursts: OpenBursts) -> NDArray[np.bool_]:
        """Bursts from before this server had the shard may have been published by another."""
        since_ns = max(work.live_since_ns, work.progress.since_ns)
        young: NDArray[np.bool_] = ~bursts.has_backlog & (bursts.ids.when_ns >= since_ns)
        return young

    def _timely(self, work: _Work, bursts: OpenBursts) -> NDArray[np.bool_]:
        """Which bursts would be published as live."""
        return self._young(work, bursts) & self._memory.in_order(bursts)

    @staticmethod
    def _in_time_order(bursts: OpenBursts, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        rows = chosen.nonzero()[0]
        return rows[bursts.join.start[rows].argsort()]

    def _fuse(
        self,
        work: _Work,
        bursts: OpenBursts,
        rows: NDArray[np.int64],
        timely: NDArray[np.bool_],
        final: NDArray[np.bool_],
        working: float | None,
    ) -> Fused | None:
        """Try to locate `rows`. Those that are refused stay undecided, unless that is `final`."""
        if not len(rows):
            return None
        with self._budget.spent_on(len(rows)):
            reason, used, fixes = work.locator.locate(bursts.join.bursts(rows), working)
        if reason.any():
            reasons = np.zeros(len(bursts.join), np.uint8)
            reasons[rows], rows = reason, rows[reason == LOCATED]
            for each in np.unique(reason[reason != LOCATED]).tolist():
                self._drop(
                    REASONS[each], bursts, (reasons == each) & (final | (each >= REFERENCE_TAG))
                )
        if fixes is None:
            return None
        located = np.zeros(len(bursts.join), bool)
        located[rows] = True
        links, fused = bursts.close(located), int(np.count_nonzero(used.heard))
        distinct = int(bursts.join.size[rows].sum())
        self.dropped["duplicate"] += links - distinct
        self.dropped["left out"] += distinct - fused
        self._fused += fused
        self.published += len(rows)
        ids, start, late = bursts.ids[rows], bursts.join.start[rows], ~timely[rows]
        in_doubt = bursts.in_doubt[rows]
        self._memory.note_fused(ids, start, late, bool(in_doubt.any()))
        return Fused(used, fixes, start, ids, in_doubt, late)

    def _defer(self, work: _Work, bursts: OpenBursts, chosen: NDArray[np.bool_]) -> None:
        chosen = chosen & bursts.undecided
        if chosen.any():
            could_be_live = bursts.ids.when_ns >= work.live_since_ns - LATE_NS
            self._memory.note_deferred(bursts, chosen & could_be_live)
            work.store.hold(bursts.remove(chosen))

    def _drop_unwanted(self, work: _Work, bursts: OpenBursts) -> None:
        """Drop what has been, or may have been, dealt with before."""
        for reason, chosen in self._memory.repeats(bursts):
            self._drop(reason, bursts, chosen)
        if work.store.shed.end + self._gate >= bursts.earliest:
            self._drop("overload", bursts, work.store.shed.near(bursts.join.start, self._gate))
        if bursts.in_doubt.any():
            overruled = self._timeline.overruled(bursts.ids.counter, bursts.ids.when_ns)
            self._drop("wild clock", bursts, bursts.in_doubt & overruled)

    def _drop(self, reason: str, bursts: OpenBursts, chosen: NDArray[np.bool_]) -> None:
        self.dropped[reason] += bursts.close(chosen)
