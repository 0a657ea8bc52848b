"""The edge agent: reads a source, and hands each shard's batches to its uplink."""

import math
import threading
import time
import uuid
from collections import Counter
from collections.abc import Sequence

import numpy as np

from cirloc_edge.batcher import Batched, Batcher
from cirloc_edge.changeover import Changeover
from cirloc_edge.encoder import Encoder
from cirloc_edge.heard_addresses import HeardAddresses
from cirloc_edge.outbox import Outbox
from cirloc_edge.pace import Pace
from cirloc_edge.recorder import Recorder
from cirloc_edge.sources import Reading, Source, UdpSource
from cirloc_edge.uplink import Uplink
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import schema
from cirloc_shared.address import Address
from cirloc_shared.budget import Budget
from cirloc_shared.bundle import Bundle
from cirloc_shared.channels import Security
from cirloc_shared.columns import Windows
from cirloc_shared.status import AgentStatus, Books
from cirloc_shared.timebase import TimeBase

HEARTBEAT_S = 0.006
"""An FPGA sends something every 5 ms, so a period's last watermark is waited for so long."""
READ_S = 0.1
FULL_RATE_HZ = 50_000
FAREWELL_S = 2.0
CLIPPED = 32767


class Agent:
    """`servers` has one address per shard; a tag's shard is its id modulo their number."""

    def __init__(
        self,
        bundle: Bundle,
        receiver: str,
        servers: Sequence[Address],
        security: Security | None = None,
        backlog_s: float = 30.0,
    ) -> None:
        self._receiver, self._changed = receiver, threading.Condition()
        encoder, boot_id = Encoder(bundle, receiver), uuid.uuid4().hex
        changeovers = [Changeover(encoder, receiver) for _ in servers]
        capacity = round(backlog_s * FULL_RATE_HZ * 1.15)  # the batches' own weight is on top
        self._pace = Pace(TimeBase.of(bundle.manifest.site.radio), len(servers))
        self._batcher = Batcher(changeovers, self._pace, Budget())
        self._heard = HeardAddresses()
        self._recorder = Recorder(receiver, security or Security())
        self._uplinks = [
            Uplink(
                address,
                security or Security(),
                pb.Hello(
                    receiver=receiver,
                    boot_id=boot_id,
                    shard=shard,
                    shards=len(servers),
                    backlog_s=math.ceil(backlog_s),
                ),
                changeovers[shard],
                self._pace,
                Outbox(capacity),
                self._heard,
                self._changed,
                lambda: schema.to_json(self.status()).encode(),
                self._recorder.start,
            )
            for shard, address in enumerate(servers)
        ]
        self._received = self._datagrams = self._lost = 0
        self._bad = Counter[str]()
        self._latest: Windows | None = None
        self._stopping = False

    def run(self, source: Source) -> None:
        """Work until `stop` is called."""
        for uplink in self._uplinks:
            uplink.start()
        try:
            pace, asked_ns = self._pace, time.monotonic_ns()
            while not self._stopping:
                # What this turn gets had not yet arrived when the last one began.
                since_ns, asked_ns = asked_ns, time.monotonic_ns()
                if isinstance(source, UdpSource):
                    if not pace.resting:
                        source.hold_until(pace.ends_period, HEARTBEAT_S)
                    elif source.hold_heartbeats(READ_S) and not pace.wants_watermark(asked_ns):
                        continue
                reading = source.read(READ_S)
                now_ns = time.monotonic_ns()
                self._queue(reading, self._batcher(reading, since_ns, now_ns), now_ns)
                if reading:
                    self._recorder.add(reading, now_ns)
                if reading and not pace.resting:
                    time.sleep(max(0, pace.due_ns - time.monotonic_ns()) * 1e-9)
        finally:
            deadline = time.monotonic() + FAREWELL_S
            for uplink in self._uplinks:
                uplink.close(deadline)

    def stop(self) -> None:
        """Safe to call from a signal handler or another thread."""
        self._stopping = True

    def status(self) -> AgentStatus:
        level_db, clipped = _signal(self._latest)
        with self._changed:
            boxes = [uplink.outbox for uplink in self._uplinks]
            books = Books(
                self._received,
                sum(box.acknowledged for box in boxes),
                sum(box.waiting for box in boxes),
                dict(sum((box.dropped for box in boxes), Counter[str]())),
            )
            connected = {str(uplink.address): uplink.connected for uplink in self._uplinks}
            counts = (self._datagrams, dict(self._bad), self._lost)
        return AgentStatus(self._receiver, books, *counts, level_db, clipped, connected)

    def _queue(self, reading: Reading | None, results: list[Batched], now_ns: int) -> None:
        with self._changed:
            if reading:
                self._datagrams += reading.datagrams
                self._lost += reading.lost_datagrams
                if reading.bad_datagrams:
                    self._bad.update(reading.bad_datagrams)
                if reading.addresses:
                    self._heard.note(reading.addresses, now_ns)
                self._latest = reading.windows if len(reading.windows) else self._latest
            for uplink, result in zip(self._uplinks, results, strict=False):
                self._received += result.windows
                for reason, count in result.dropped.items():
                    uplink.outbox.dropped[reason] += count
                for batch in result.batches:
                    uplink.outbox.put(batch, now_ns)
            if results:
                self._changed.notify_all()


def _signal(windows: Windows | None) -> tuple[float | None, float]:
    """The mean peak of the latest windows in dB, and the share of them that are clipped."""
    if windows is None:
        return None, 0.0
    cir = windows.cir[-256:].astype(np.float32)
    peak = float(np.hypot(cir[..., 0], cir[..., 1]).max(axis=1).mean())
    clipped = (np.abs(cir).max(axis=(1, 2)) >= CLIPPED) & (windows.cir.dtype == np.int16)
    return 20 * math.log10(peak) if peak else None, float(clipped.mean())
