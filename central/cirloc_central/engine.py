"""From the agents' batches to positions, with every record accounted for. It does no I/O."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import BurstLog
from cirloc_central.joining.join import FAR, Joined
from cirloc_central.joining.progress import BacklogProgress, Mark, Progress
from cirloc_central.locating.pipeline import Pipeline
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Fixes, Positions, Tracks
from cirloc_shared.status import Books
from cirloc_shared.timebase import GATE_S, RadioClock, TimeBase, unwrap
from cirloc_shared.wire import Unpacker

MAX_WAITING_BYTES = 32 << 20
MAX_AGE_US = 10**13

Stored = tuple[NDArray[np.uint32], NDArray[np.int64], NDArray[np.int64]]
"""The tag, counter and UTC of bursts that an earlier run has fused."""


class Sender(NamedTuple):
    """Where one stream comes from. After a failover, a server may hold several shards."""

    receiver: str
    shard: int


class Engine:
    """Times called `_ns` are readings of one monotonic clock, except for `utc_ns`."""

    def __init__(self, pipeline: Pipeline, deadline_ns: int, stored: Stored | None = None) -> None:
        self.current = pipeline
        self.pipelines = {pipeline.bundle.encoder_id: pipeline}  # two during a changeover
        self.base = TimeBase.of(pipeline.bundle.manifest.site.radio)
        self.clock: RadioClock | None = None
        self.progress = defaultdict[int, Progress](lambda: Progress(self.base, deadline_ns))
        self._backlog_progress = defaultdict[int, BacklogProgress](BacklogProgress)  # by shard
        self.received = Counter[str]()  # records, by receiver
        self.positions = self.late_positions = 0
        self.latencies_ns: deque[NDArray[np.int64]] = deque(maxlen=250)
        self._deadline_ns, self._stored = deadline_ns, stored
        self._fused, self._dropped = 0, Counter[str]()
        self._log = BurstLog(self.base.ticks(GATE_S))

    def connect(self, sender: Sender, has_backlog: bool, now_ns: int) -> None:
        self.progress[sender.shard].marks[sender.receiver] = Mark()
        self._backlog_progress[sender.shard].connect(sender.receiver, has_backlog, now_ns)

    def disconnect(self, sender: Sender, now_ns: int) -> None:
        del self.progress[sender.shard].marks[sender.receiver]
        self._backlog_progress[sender.shard].disconnect(sender.receiver, now_ns)

    def add(self, sender: Sender, batch: pb.Batch, unpacker: Unpacker, now_ns: int) -> None:
        receiver, shard = sender
        pipeline = self.pipelines.get(batch.encoder_id)
        if pipeline and receiver not in pipeline.index:
            pipeline = None
        read_ns, backlog = now_ns - min(batch.age_us, MAX_AGE_US) * 1000, batch.backlog
        self.clock = self.clock or RadioClock(self.base, batch.watermark & self.base.mask, read_ns)
        watermark = self.clock.unwrap(batch.watermark, read_ns)
        base = unwrap(batch.base, watermark, self.base.bits)
        records = unpacker.unpack(batch, base, pipeline.bundle.manifest if pipeline else None)
        self.received[receiver] += len(records)
        mark = watermark if backlog else None
        self._backlog_progress[shard].report(receiver, mark, batch.has_backlog, now_ns)
        if pipeline is None:
            self._dropped["retired encoder"] += len(records)
            return
        if not backlog:
            self.progress[shard].marks[receiver] = Mark(watermark, read_ns)
        join = pipeline.lanes[shard].backlog if backlog else pipeline.lanes[shard].live
        if join.waiting * (records.latents[:1].nbytes + 64) > MAX_WAITING_BYTES:
            self._dropped["overload"] += len(records)
        else:
            join.add(pipeline.index[receiver], records, now_ns)

    def step(self, clock: Callable[[], int], utc_ns: int) -> Iterator[tuple[Positions, Bundle]]:
        """Fuse what is ready now, at `utc_ns`: the live bursts first."""
        now_ns = clock()
        for progress in self.progress.values():
            if progress.advance(now_ns):  # the same times will come again
                self._log = BurstLog(self.base.ticks(GATE_S))
        if self.clock and (first := next((p for p in self.progress.values() if p.marks), None)):
            first.steer(self.clock)
        work = [(p, *item) for p in self.pipelines.values() for item in p.lanes.items()]
        for pipeline, shard, lanes in work:
            retry = partial(lanes.retry, self.progress[shard])
            least = pipeline.bundle.manifest.min_receivers
            joined = lanes.take_live(self.progress[shard], now_ns - self._deadline_ns, least)
            if joined and (out := pipeline.fuse(joined, self._log, self._dropped, retry)):
                yield self._positions(pipeline, *out, False, utc_ns - now_ns), pipeline.bundle
                self.latencies_ns.append(clock() - out[0].arrival_ns[::8])
        for pipeline, shard, lanes in work:
            for joined in lanes.take_late(
                self.progress[shard], self._backlog_progress[shard], now_ns
            ):
                self._recall(now_ns, utc_ns)
                if out := pipeline.fuse(joined, self._log, self._dropped):
                    yield self._positions(pipeline, *out, True, utc_ns - now_ns), pipeline.bundle

    def waited_for(self) -> set[Sender]:
        return {
            Sender(name, shard) for shard, p in self.progress.items() for name in p.waited_for()
        }

    def oldest_ns(self, sender: Sender, backlog: bool) -> int:
        """What arrived from `sender` before this time has all been fused or dropped."""
        oldest_ns = FAR
        for pipeline in self.pipelines.values():
            if (index := pipeline.index.get(sender.receiver)) is not None:
                oldest_ns = min(oldest_ns, pipeline.lanes[sender.shard].oldest_ns(index, backlog))
        return oldest_ns

    @property
    def waiting(self) -> int:
        return sum(join.waiting for p in self.pipelines.values() for join in p.joins)

    def use(self, pipeline: Pipeline) -> None:
        """Make `pipeline` the current one. With the same encoders, it takes over the joins."""
        if old := self.pipelines.get(pipeline.bundle.encoder_id):
            pipeline.lanes.update(old.lanes)
        self.current = self.pipelines[pipeline.bundle.encoder_id] = pipeline

    def retire(self, encoder_id: str) -> None:
        for join in self.pipelines.pop(encoder_id).joins:
            self._dropped.update({"retired encoder": join.waiting, "duplicate": join.duplicates})

    def books(self) -> Books:
        duplicates = sum(join.duplicates for p in self.pipelines.values() for join in p.joins)
        dropped = self._dropped + Counter(duplicate=duplicates)
        return Books(self.received.total(), self._fused, self.waiting, dict(dropped))

    def _recall(self, now_ns: int, utc_ns: int) -> None:
        """Log what an earlier run has fused. It takes the radio's clock to unwrap its counters."""
        if self._stored and (clock := self.clock):
            (tag, counter, then), self._stored = self._stored, None
            near = clock.at(now_ns) + ((then - utc_ns) * 1e-9 * self.base.rate_hz).astype(np.int64)
            self._log.add(tag, near + unwrap(counter - near, 0, self.base.bits))

    def _positions(
        self, pipeline: Pipeline, joined: Joined, fixes: Fixes, late: bool, to_utc_ns: int
    ) -> Positions:
        assert self.clock
        tag, count = joined.bursts.tag, len(fixes)
        self._fused += int(np.count_nonzero(joined.bursts.heard))
        self.positions += count
        if late:
            self.late_positions += count
            tracks = Tracks(fixes.position, np.zeros_like(fixes.position), fixes.radius_m)
        else:
            time_s = joined.start / self.base.rate_hz
            tracks = pipeline.tracker(tag, time_s, fixes)
        return Positions(
            tag,
            self.clock.host_time_ns(joined.start) + to_utc_ns,
            joined.start & self.base.mask,
            fixes.position,
            fixes.radius_m,
            fixes.z_radius_m,
            tracks.position,
            tracks.radius_m,
            tracks.velocity,
            joined.bursts.dense(len(pipeline.names)).heard,
            np.full(count, late),
        )
