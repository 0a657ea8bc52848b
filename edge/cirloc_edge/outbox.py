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


@dataclass(frozen=True, slots=True)
class Batch:
    sequence: int
    encoder_id: str
    records: Records
    watermark: int
    read_ns: int

    @property
    def weight(self) -> int:
        return len(self.records) + OVERHEAD


@dataclass(slots=True)
class _Lane:
    window: int
    queued: deque[Batch] = field(default_factory=deque)
    sent: deque[Batch] = field(default_factory=deque)
    consumed: int = 0  # the server is through with the batches up to this one

    @property
    def ready(self) -> bool:
        full = len(self.sent) >= self.window and self.sent[-self.window].sequence > self.consumed
        return bool(self.queued) and not full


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

    def put(self, encoder_id: str, records: Records, watermark: int, read_ns: int) -> None:
        """Records join a batch that still waits, so a slow server gets fewer, larger ones."""
        queued = self._live.queued
        if queued and queued[-1].encoder_id == encoder_id:
            last = queued[-1].records
            if len(last) + len(records) <= MERGED_RECORDS:
                both = Records.concatenate([last, records])
                if wire.fits(both):
                    self._release(queued.pop())
                    records = both
        self._sequence += 1
        queued.append(Batch(self._sequence, encoder_id, records, watermark, read_ns))
        self.waiting += len(records)
        self._weight += queued[-1].weight
        self._age(read_ns)
        for held in (self._backlog.queued, self._backlog.sent, self._live.sent):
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
        lane.sent.append(lane.queued.popleft())
        return lane.sent[-1], lane is self._backlog

    def acknowledge(self, ack: pb.Ack) -> None:
        self._live.consumed, self._backlog.consumed = ack.live_read, ack.backlog_joined
        for lane, sequence in ((self._live, ack.live), (self._backlog, ack.backlog)):
            while lane.sent and lane.sent[0].sequence <= sequence:
                self.acknowledged += self._release(lane.sent.popleft())

    def restart(self) -> None:
        """A stream begins: all that is not acknowledged becomes backlog."""
        live, backlog = self._live, self._backlog
        held = [*backlog.sent, *backlog.queued, *live.sent, *live.queued]
        self._live, self._backlog = _Lane(wire.LIVE_WINDOW), _Lane(BACKLOG_WINDOW)
        for batch in sorted(held, key=lambda batch: batch.sequence):
            self._defer(batch)

    def _age(self, now_ns: int) -> None:
        queued = self._live.queued
        while queued and now_ns - queued[0].read_ns > STALE_NS:
            self._defer(queued.popleft())

    def _defer(self, batch: Batch) -> None:
        if len(batch.records):
            self._backlog.queued.append(batch)
        else:
            self._release(batch)

    def _release(self, batch: Batch) -> int:
        self._weight -= batch.weight
        self.waiting -= len(batch.records)
        return len(batch.records)
