"""The server at full rate: a stream for each receiver in, one subscriber out."""

import asyncio
import gc
import time
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import uvloop
from numpy.typing import NDArray

from cirloc_central import position_batches
from cirloc_deploy.rehearsal.bench.meter import Meter
from cirloc_deploy.rehearsal.processes import Process
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import IngestStub, LocationsStub
from cirloc_shared import channels, wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Bursts, Records
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.timebase import TimeBase, unwrap
from cirloc_training.locate import Chain

PERIOD_S = 0.01
POOL = 8192
QUIET_S = 2.0
"""A position that has not come when the server has been quiet for so long is lost."""


@dataclass(frozen=True, slots=True)
class CentralFigures:
    central_positions_per_cpu_s: float
    central_p99_ms: float
    central_rss_mb: float
    central_lost: int  # bursts for which no position arrived


def locatable(bundle: Bundle, recording: Recording) -> Bursts:
    """Encoded bursts that the bundle locates, dense, with times from each one's first."""
    chain, rows = Chain(bundle), np.arange(min(len(recording), POOL))
    bursts = Bursts.concatenate([chain.encode(chunk) for _, chunk in recording.chunks(rows)])
    bursts = bursts[chain.fuse(bursts).located].dense(len(bundle.manifest.site.names))
    if not len(bursts):
        raise CirlocError(f"the bundle locates no burst of {recording.path}")
    one = bursts.t_cir[np.arange(len(bursts)), bursts.heard.argmax(axis=1), None]
    delay = unwrap(bursts.t_cir - one, 0, TimeBase.of(recording.site.radio).bits) * bursts.heard
    bursts.t_cir[:] = delay - delay.min(axis=1, keepdims=True)
    return bursts


class Load:
    """Plays all the agents, out of step with each other as real ones are, and the subscriber.

    `identities` gives the security for each receiver's name, and for the subscriber under "".
    """

    def __init__(
        self,
        bundle: Bundle,
        pool: Bursts,
        rate_hz: float,
        tags: int,
        identities: dict[str, channels.Security] | None = None,
    ) -> None:
        self._bundle, self._pool, self._rate_hz, self._tags = bundle, pool, rate_hz, tags
        self._identities, self._legend = identities or {}, position_batches.legend(bundle)
        self._base = TimeBase.of(bundle.manifest.site.radio)
        self._spacing = self._base.ticks(1 / rate_hz)
        self._received: list[tuple[float, NDArray[np.int64]]] = []  # when, and which bursts

    def measure(self, server: Process, seconds: float) -> CentralFigures:
        total = round(seconds * self._rate_hz)
        gc.freeze()  # a full collection here would look like a stall of the agents
        sent, cpu_s, rss_mb = uvloop.run(self._run(server, total))
        if not self._received:
            raise CirlocError("no position arrived")
        burst = np.concatenate([bursts for _, bursts in self._received])
        arrived_s = np.concatenate([np.full(len(b), when_s) for when_s, b in self._received])
        last_s = np.zeros(len(burst))
        for receiver, (when_s, through) in enumerate(log.T for log in sent):
            heard = self._pool.heard[burst % len(self._pool), receiver]
            np.maximum(last_s, when_s[through.searchsorted(burst, "right")] * heard, out=last_s)
        p99_ms = float(np.percentile(arrived_s - last_s, 99)) * 1e3
        return CentralFigures(len(burst) / cpu_s, p99_ms, rss_mb, total - len(burst))

    async def _run(self, server: Process, total: int) -> tuple[list[Any], float, float]:
        manifest, address = self._bundle.manifest, server.address
        links = [
            channels.open_channel(
                address, self._identities.get(name, channels.Security()), grpc.aio
            )
            for name in ("", *manifest.site.names)
        ]
        stubs: list[Any] = [LocationsStub(links[0]), *map(IngestStub, links[1:])]
        calls = [
            stubs[0].Subscribe(pb.Subscription(late=True)),
            *(stub.Stream() for stub in stubs[1:]),
        ]
        for name, call in zip(manifest.site.names, calls[1:], strict=True):
            hello = wire.hello(manifest, self._bundle.encoder_id, receiver=name, ping=pb.Ping())
            await call.write(pb.Up(hello=hello))
        for call in calls:
            await call.read()
        readers = [asyncio.create_task(self._read(call)) for call in calls]
        meter, self._started_s = Meter(server), time.monotonic()
        sent = await asyncio.gather(*(self._send(r, c, total) for r, c in enumerate(calls[1:])))
        await self._wait_for(total)
        cost = meter.cpu_s(), meter.rss_mb()
        for reader in readers:
            reader.cancel()
        for link in links:
            await link.close()
        return sent, *cost

    async def _wait_for(self, total: int) -> None:
        count, changed_s = 0, time.monotonic()
        while count < total and time.monotonic() < changed_s + QUIET_S:
            await asyncio.sleep(0.05)
            before, count = count, sum(len(bursts) for _, bursts in self._received)
            if count > before:
                changed_s = time.monotonic()

    async def _read(self, call: Any) -> None:
        while (message := await call.read()) is not grpc.aio.EOF:
            if isinstance(message, pb.PositionBatch):
                now_s = time.monotonic()
                counter = position_batches.unpack(message, self._legend).counter
                near = self._base.ticks(now_s - self._started_s)
                bursts = unwrap(counter, near, self._base.bits) // self._spacing
                self._received.append((now_s, bursts))

    async def _send(self, receiver: int, call: Any, total: int) -> NDArray[np.float64]:
        """When each batch was sent, and how many bursts had been sent by then."""
        pool, packer, done = self._pool, wire.Packer(self._base.mask), 0
        log: list[tuple[float, int]] = []
        heard, delay, latents = (
            c[:, receiver].copy() for c in (pool.heard, pool.t_cir, pool.latents)
        )
        phase_s = 0
        while done < total:
            await asyncio.sleep((self._started_s + phase_s - time.monotonic()) % PERIOD_S)
            due = int((time.monotonic() - self._started_s) * self._rate_hz)
            burst = np.arange(done, done := min(total, due))
            burst = burst[heard[burst % len(pool)]]
            row, tag = burst % len(pool), (burst % self._tags + 1).astype(np.uint32)
            records = Records(tag, burst * self._spacing + delay[row], latents[row])
            for part, watermark in wire.cut(records, due * self._spacing):
                message = pb.Up()
                message.batch.sequence = len(log) + 1
                message.batch.encoder_id = self._bundle.encoder_id
                # The server is on this host, so its monotonic clock is ours.
                when_s = self._started_s + watermark / self._base.rate_hz
                message.batch.watermark_ns = round(when_s * 1e9)
                packer.pack(part, watermark, message.batch)
                log.append((time.monotonic(), done))
                await call.write(message)
        return np.array(log)
