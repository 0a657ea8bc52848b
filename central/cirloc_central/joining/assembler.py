"""Takes in the streams' batches, runs the rounds, and says what may be acknowledged. No I/O."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.counts import Counts
from cirloc_central.joining.join import load_loops
from cirloc_central.joining.locator import Fused, Locator
from cirloc_central.joining.memory import Memory
from cirloc_central.joining.order import FAR
from cirloc_central.joining.progress import LATE_NS, Progress
from cirloc_central.joining.receipts import Receipts, Stored
from cirloc_central.joining.round import Round
from cirloc_central.joining.store import Origin, Store
from cirloc_central.joining.timeline import SAME_SHIFT_NS, Stamp, Timeline, Trust
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.budget import Budget
from cirloc_shared.status import Books
from cirloc_shared.wire import LINK_DELAY_NS, Unpacker

MAX_HELD_BYTES = 256 << 20
"""Half a minute of two receivers at the full rate. Beyond it, the oldest bursts are shed."""
BATCH_SPAN_NS = 200_000_000
"""No record is so much older than its batch's watermark."""
MOST_AHEAD_S = 5.0
"""Records that lie further after their own watermark are on a wild clock."""


class Sender(NamedTuple):
    """Where one stream comes from. After a failover, a server may hold several shards."""

    receiver: str
    shard: int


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
        self.counts = Counts()
        self.unfinished = False  # the last round left work that could have been done
        self.to_ask: list[Sender] = []  # resting agents that the last round began to wait for
        self.progress: dict[int, Progress] = {}  # by shard
        self._timeline, self._locators, self._memory = timeline, locators, memory
        self._deadline_ns, self._budget = deadline_ns, budget
        self._base, self._most_ahead = timeline.base, timeline.base.ticks(MOST_AHEAD_S)
        self._stores: dict[tuple[int, str], tuple[Store, NDArray[np.intp]]] = {}
        self._receipts: dict[Sender, Receipts] = {}
        self._swept_until: dict[int, int] = {}  # by shard
        self._batches = 0
        load_loops()

    def connect(self, sender: Sender, backlog_ns: int, now_ns: int) -> Receipts:
        progress = self.progress.setdefault(sender.shard, Progress(self._deadline_ns))
        for locator in self._locators.values():
            progress.rows(locator.names)
        progress.connect(sender.receiver, backlog_ns, now_ns)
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
                self.counts.received[receiver] += count
                if locator is None or (index := locator.index.get(receiver)) is None:
                    self.counts.dropped["retired encoder"] += count
                elif first - time > self._most_ahead:
                    self.counts.dropped["wild clock"] += count
                else:
                    arrival = (index, self._batches, progress.listened_ns, live)
                    origin = Origin(*arrival, trust, clock.shift, clock.origin_ns)
                    if shed := self._store(sender.shard, encoder_id).add(records, first, origin):
                        self.counts.dropped["overload"] += shed
            through = time if trust is Trust.AGREED else self._credible(time, stamp, live)
            if live:
                progress.report_live(receiver, through, stamp, batch.resting, now_ns)
            if stamp.in_doubt:
                through -= self._base.ticks(LINK_DELAY_NS * 1e-9)
        progress.report_through(receiver, None if live and batch.has_backlog else through, now_ns)
        if batch.tag_index or not live:  # an agent keeps no empty live batch, and needs no answer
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
        rounds = {key: self._round(*key, now_ns) for key in self._stores}
        allowed = self.counts.published + self._budget.items
        for (_, encoder_id), each in rounds.items():
            if fused := each.first_try(clock):
                yield encoder_id, fused
        self.to_ask = [Sender(name, s) for (s, _), each in rounds.items() for name in each.to_ask]
        for (shard, encoder_id), each in rounds.items():
            if not each.store.held_links:
                continue
            if fused := each.last_try(allowed - self.counts.published):
                yield encoder_id, fused
            if fused := each.second_try():
                yield encoder_id, fused
            each.shed_owed()
            self._swept_until[shard] = min(self._swept_until[shard], each.swept_until)
            self.unfinished |= each.swept_until < each.complete
        self._shed_beyond_memory()
        for progress in self.progress.values():
            progress.end_round(clock())

    def release_backlogs(self) -> list[Sender]:
        """The senders that may now send more of their backlog."""
        return [
            sender
            for sender, receipts in self._receipts.items()
            if receipts.backlog_marks
            and receipts.release_backlog(self._swept_until.get(sender.shard, -FAR))
        ]

    def settle(self, stored: Stored | None) -> list[Sender]:
        """The senders that have more acknowledged now. `stored` is None if there is no history."""
        stores = [store for store, _ in self._stores.values()]
        recent = min((store.oldest_recent_batch() for store in stores), default=FAR)
        holding = [store for store in stores if store.held_bytes]

        def is_open(batch: int) -> bool:
            return batch >= recent or any(store.holds_batch(batch) for store in holding)

        published = self.counts.published
        stored = stored or Stored(published)
        return [s for s, r in self._receipts.items() if r.settle(is_open, published, stored)]

    def retire(self, encoder_id: str) -> None:
        for key in [key for key in self._stores if key[1] == encoder_id]:
            store, _ = self._stores.pop(key)
            self.counts.dropped["retired encoder"] += store.recent_links + store.held_links

    @property
    def waiting(self) -> int:
        return sum(store.recent_links + store.held_links for store, _ in self._stores.values())

    @property
    def catching_up(self) -> bool:
        """Whether an agent waits for leave to send more of its backlog."""
        return any(receipts.backlog_marks for receipts in self._receipts.values())

    def is_behind(self, now_ns: int) -> bool:
        """Whether late positions are on their way from agents that are connected."""
        due = self._timeline.site_time(now_ns - LATE_NS) or 0
        marks = (each.complete_until(now_ns, True) for each in self.progress.values())
        return self.catching_up or self.unfinished or min(marks, default=FAR) < due

    def awaited(self, period_ns: int) -> set[tuple[str, int]]:
        """The senders whose next batches are worth waiting for, before the next round."""
        period, shards = self._base.ticks(period_ns * 1e-9), self.progress.items()
        return set(self.to_ask) or {(n, s) for s, each in shards for n in each.next_to_send(period)}

    @property
    def has_deadline(self) -> bool:
        """Whether a live burst is waiting."""
        return any(store.recent_links for store, _ in self._stores.values())

    def books(self) -> Books:
        counts = self.counts
        return Books(counts.received.total(), counts.fused, self.waiting, dict(+counts.dropped))

    def _store(self, shard: int, encoder_id: str) -> Store:
        if (shard, encoder_id) not in self._stores:
            rows = self.progress[shard].rows(self._locators[encoder_id].names)
            self._stores[shard, encoder_id] = Store(self._base), rows
        return self._stores[shard, encoder_id][0]

    def _round(self, shard: int, encoder_id: str, now_ns: int) -> Round:
        store, rows = self._stores[shard, encoder_id]
        own = (store, self._locators[encoder_id], self.progress[shard], rows)
        common = (self._timeline, self._memory, self._budget, self.counts)
        return Round(*own, *common, now_ns, self._swept_until[shard])

    def _shed_beyond_memory(self) -> None:
        stores = [store for store, _ in self._stores.values()]
        while sum(store.held_bytes for store in stores) > MAX_HELD_BYTES:
            largest = max(stores, key=lambda store: store.held_bytes)
            self.counts.dropped["overload"] += largest.shed_oldest()

    def _credible(self, watermark: int, stamp: Stamp, live: bool) -> int:
        """A wild watermark must neither close bursts early nor hold them up for ever."""
        latest = self._timeline.site_time(stamp.when_ns) or 0
        earliest = latest - self._base.ticks(SAME_SHIFT_NS * 1e-9) if live else -FAR
        return max(earliest, min(watermark, latest))
