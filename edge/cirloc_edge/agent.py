"""The edge agent: reads a source, and hands each shard's windows to its uplink."""

import math
import threading
import time
import uuid
from collections import Counter
from collections.abc import Sequence

import numpy as np

from cirloc_edge.encoder import Encoder
from cirloc_edge.sources import Reading, Source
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

PERIOD_S = 0.008
"""Under load, the time between batches: a gRPC message costs as much as a hundred records."""
PAUSE_S = 0.001
"""Below that, each window of a batch earns this pause, so that a quiet site gets low latency."""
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
        encoder, site = Encoder(bundle, receiver), bundle.manifest.site
        self._receiver, self._base = receiver, TimeBase.of(site.radio)
        self._changed = threading.Condition()
        capacity = round(backlog_s * FULL_RATE_HZ * 1.15)  # the batches' own weight is on top
        boot_id = uuid.uuid4().hex
        self._uplinks = [
            Uplink(
                address,
                security or Security(),
                encoder,
                pb.Hello(receiver=receiver, boot_id=boot_id, shard=shard),
                capacity,
                self._changed,
                lambda: schema.to_json(self.status()).encode(),
            )
            for shard, address in enumerate(servers)
        ]
        self._budget = Budget()
        self._received = self._shed = self._datagrams = self._lost = 0
        self._bad = Counter[str]()
        self._latest: Windows | None = None
        self._stopping = False

    def run(self, source: Source) -> None:
        """Work until `stop` is called."""
        for uplink in self._uplinks:
            uplink.start()
        try:
            due = 0.0
            while not self._stopping:
                if reading := source.read(0.1):
                    pause_s = min(PERIOD_S, PAUSE_S * (2 + len(reading.windows)))
                    # After a quiet spell, the next batch may follow this one sooner.
                    due = max(due, time.monotonic() - 3 * PAUSE_S) + pause_s
                    with self._changed:
                        self._forward(reading)
                    if (pause_s := due - time.monotonic()) > 0:
                        time.sleep(pause_s)
        finally:
            deadline = time.monotonic() + FAREWELL_S
            for uplink in self._uplinks:
                uplink.close(deadline)

    def stop(self) -> None:
        """Safe to call from a signal handler or another thread."""
        self._stopping = True

    def status(self) -> AgentStatus:
        with self._changed:
            boxes = [uplink.outbox for uplink in self._uplinks]
            books = Books(
                self._received,
                sum(box.acknowledged for box in boxes),
                sum(box.waiting for box in boxes),
                dict(sum((box.dropped for box in boxes), Counter(overload=self._shed))),
            )
            level_db, clipped = None, 0.0
            if self._latest is not None:
                cir = self._latest.cir[-256:].astype(np.float32)
                peak = float(np.hypot(cir[..., 0], cir[..., 1]).max(axis=1).mean())
                level_db = 20 * math.log10(peak) if peak else None
                if self._latest.cir.dtype == np.int16:
                    clipped = float(np.mean(np.abs(cir).max(axis=(1, 2)) >= CLIPPED))
            connected = {str(uplink.address): uplink.connected for uplink in self._uplinks}
            counts = (self._datagrams, dict(self._bad), self._lost)
            return AgentStatus(self._receiver, books, *counts, level_db, clipped, connected)

    def _forward(self, reading: Reading) -> None:
        read_ns, windows = time.monotonic_ns(), reading.windows
        self._datagrams += reading.datagrams
        self._lost += reading.lost_datagrams
        self._bad.update(reading.bad_datagrams)
        if len(windows):
            self._latest = windows
        elif reading.watermark is None:
            return
        ticks = int(windows.window_start[-1]) if reading.watermark is None else reading.watermark
        watermark = (ticks << self._base.shift) & self._base.mask
        if (excess := len(windows) - self._budget.items) > 0:
            self._received += excess
            self._shed += excess
            windows = windows[excess:]
        with self._budget.spent_on(len(windows)):
            for shard, uplink in enumerate(self._uplinks):
                part = windows
                if len(self._uplinks) > 1:
                    mine = windows.tag % len(self._uplinks) == shard
                    part = windows[mine | np.isin(windows.tag, uplink.reference_tags)]
                self._received += len(part)
                uplink.send(part, watermark, read_ns)
