"""What an agent holds for one server until it is acknowledged. No I/O, no clock, no locks."""

from collections import Counter, deque
from dataclasses import dataclass, field

from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import wire
from cirloc_shared.columns import Records

STALE_NS = 2_000_000_000
"""A batch that could not be sent for this long is no longer live."""
BACKLOG_WINDOW = 8
"""Batches of the backlog in flight, which bounds what the server must hold and read first."""
BACKLOG_GAP_NS = 3_000_000
"""The least time between two batches of the backlog, so that live ones never queue behind many."""
MERGED_RECORDS = 512
OVERHEAD = 32
"""A batch takes about as much memory as this many records, beside its own."""


@dataclass(slots=True)
class Batch:
    """As `cirloc.proto` describes it, but with unwrapped times, and on the agent's clock."""

    encoder_id: str
    records: Records
    watermark: int
    watermark_ns: int
    epoch: int = 0
    in_doubt: bool = False
    silent: bool = False
    resting: bool = False
    sequence: int = 0  # given by the outbox

    @property
    def weight(self) -> int:
        return len(self.records) + OVERHEAD

    def followed_by(self, later: "Batch") -> "Batch | None":
        """One batch that stands for both, if there can be one."""
        if not len(self.records):
            return later
        if later.silent or (self.epoch, self.in_doubt) != (later.epoch, later.in_doubt):
            return None
        records = self.records
        if len(later.records):
            size = len(records) + len(later.records)
            if self.encoder_id != later.encoder_id or size > MERGED_RECORDS:
                return None
            records = Records.concatenate([records, later.records])
        if not wire.fits(records, later.watermark):
            return None
        timing = (later.watermark, later.watermark_ns, later.epoch, later.in_doubt)
        return Batch(self.encoder_id, records, *timing, False, later.resting, later.sequence)


@dataclass(slots=True)
class _Lane:
    window: int
    queued: deque[Batch] = field(default_factory=deque)
    sent: deque[Batch] = field(default_factory=deque)  # with records, and not yet acknowledged
    unread: deque[int] = field(default_factory=deque)  # sequence numbers, `window` at most

    @property
    def ready(self) -> bool:
        return bool(self.queued) and len(self.unread) < self.window


class Outbox:
    """Two lanes: live batches go first, and the backlog of an outage fills the gaps."""

    def __init__(self, capacity: int) -> None:
        self.acknowledged = self.waiting = 0  # records
        self.dropped = Counter[str]()
        self._capacity, self._weight = capacity, 0
        self._live, self._backlog = _Lane(wire.LIVE_WINDOW), _Lane(BACKLOG_WINDOW)
        self._sequence = self._backlog_due_ns = 0

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog.queued)

    def put(self, batch: Batch, now_ns: int) -> None:
        """It joins a batch that still waits, so a slow server gets fewer, larger ones."""
        self._age(now_ns)
        self._sequence += 1
        batch.sequence = self._sequence
        self._append(self._live.queued, batch)
        # What has been sent is lost only if the server dies too, so that goes first.
        for held in (self._backlog.sent, self._live.sent, self._backlog.queued):
            while held and self._weight > self._capacity:
                self.dropped["backlog full"] += self._release(held.popleft())

    def take(self, now_ns: int) -> tuple[Batch, bool] | None:
        """The next batch to send, and whether it is of the backlog."""
        self._age(now_ns)
        lane = self._live
        if not lane.ready:
            if lane.queued or not self._backlog.ready or now_ns < self._backlog_due_ns:
                return None
            lane, self._backlog_due_ns = self._backlog, now_ns + BACKLOG_GAP_NS
        batch = lane.queued.popleft()
        lane.unread.append(batch.sequence)
        self._keep(lane.sent, batch)
        return batch, lane is self._backlog

    def withdraw(self) -> None:
        """The live batch that was just taken, which has no records, will not be sent after all."""
        self._live.unread.pop()

    def acknowledge(self, ack: pb.Ack) -> None:
        for lane, read, unstored, stored in (
            (self._live, ack.live_read, ack.live_unstored, ack.live),
            (self._backlog, ack.backlog_joined, ack.backlog_unstored, ack.backlog),
        ):
            while lane.unread and lane.unread[0] <= max(read, stored):
                lane.unread.popleft()
            while lane.sent and lane.sent[0].sequence <= unstored:
                self.dropped["not stored"] += self._release(lane.sent.popleft())
            while lane.sent and lane.sent[0].sequence <= stored:
                self.acknowledged += self._release(lane.sent.popleft())

    def restart(self) -> None:
        """A stream begins: all that is not acknowledged becomes backlog."""
        live, backlog = self._live, self._backlog
        held = [*backlog.sent, *backlog.queued, *live.sent, *live.queued]
        self._live, self._backlog = _Lane(wire.LIVE_WINDOW), _Lane(BACKLOG_WINDOW)
        self._weight = self.waiting = 0
        for batch in sorted(held, key=lambda batch: batch.sequence):
            if len(batch.records):
                self._append(self._backlog.queued, batch)

    def _append(self, queue: deque[Batch], batch: Batch) -> None:
        if queue and (merged := queue[-1].followed_by(batch)):
            self._release(queue.pop())
            batch = merged
        queue.append(batch)
        self._weight += batch.weight
        self.waiting += len(batch.records)

    def _age(self, now_ns: int) -> None:
        queued = self._live.queued
        while queued and now_ns - queued[0].watermark_ns > STALE_NS:
            self._keep(self._backlog.queued, queued.popleft())

    def _keep(self, queue: deque[Batch], batch: Batch) -> None:
        """A batch with no records is of no use later."""
        if len(batch.records):
            queue.append(batch)
        else:
            self._release(batch)

    def _release(self, batch: Batch) -> int:
        self._weight -= batch.weight
        self.waiting -= len(batch.records)
        return len(batch.records)
