"""The server at full rate: a stream for each receiver in, one subscriber out."""

import asyncio
import gc
import time
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import uvloop

from cirloc_central import position_batches
from cirloc_deploy.rehearsal.bench.meter import Meter
from cirloc_deploy.rehearsal.bench.played_agent import PlayedAgent
from cirloc_deploy.rehearsal.bench.traffic import DRIFT, Pool, Traffic
from cirloc_deploy.rehearsal.processes import Process
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import IngestStub, LocationsStub
from cirloc_shared import channels
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.timebase import LIGHT_M_PER_S, unwrap

QUIET_S = 2.0
"""A position that has not come when the server has been quiet for so long is lost."""
WATERMARK_LAG_S = 1e-4


@dataclass(frozen=True, slots=True)
class CentralFigures:
    central_positions_per_cpu_s: float
    central_p99_ms: float  # from when a burst was due
    central_rss_mb: float  # at its peak
    central_lost: int  # bursts that `locate` places, and for which no position arrived
    central_wrong: int  # positions that are further from `locate`'s than its radius and the drift
    central_median_off_m: float  # from `locate`'s positions, which know no drift


class Load:
    """Plays all the agents, and the subscriber.

    `identities` gives the security for each receiver's name, and for the subscriber under "".
    """

    def __init__(
        self,
        bundle: Bundle,
        pool: Pool,
        rate_hz: float,
        tags: int,
        identities: dict[str, channels.Security] | None = None,
    ) -> None:
        self._bundle, self._rate_hz, self._identities = bundle, rate_hz, identities or {}
        self._traffic, self._started_ns = Traffic(bundle, pool, rate_hz, tags), 0
        self._arrived_ns: list[int] = []
        self._received: list[bytes] = []

    def measure(self, server: Process, seconds: float) -> CentralFigures:
        traffic, total = self._traffic, round(seconds * self._rate_hz)
        channels.allow_many_connections()
        gc.freeze()  # a full collection here would look like a stall of the agents
        gc.set_threshold(50_000)
        cpu_s, rss_mb = uvloop.run(self._run(server, total * traffic.spacing))
        if not self._received:
            raise CirlocError("no position arrived")
        base, fixes = traffic.base, traffic.pool.fixes
        legend, arrived = position_batches.legend(self._bundle), np.zeros(total, bool)
        latencies_s, offs_m, wrong = [], [], 0
        for arrived_ns, message in zip(self._arrived_ns, self._received, strict=True):
            positions = position_batches.unpack(pb.PositionBatch.FromString(message), legend)
            since_s = (arrived_ns - self._started_ns) * 1e-9
            ticks = unwrap(positions.counter, base.ticks(since_s), base.bits)
            arrived[number := ticks // traffic.spacing] = True
            rows = traffic.pool_rows(number)
            latencies_s.append(since_s - ticks / base.rate_hz)
            offs_m.append(np.hypot(*(positions.position - fixes.position[rows])[:, :2].T))
            allowed_m = fixes.radius_m[rows] + DRIFT * since_s * LIGHT_M_PER_S
            wrong += int(np.count_nonzero(offs_m[-1] > allowed_m))
        lost = fixes.located[traffic.pool_rows(np.arange(total))] & ~arrived
        return CentralFigures(
            int(arrived.sum()) / cpu_s,
            float(np.percentile(np.concatenate(latencies_s), 99)) * 1e3,
            rss_mb,
            int(lost.sum()),
            wrong,
            float(np.nanmedian(np.concatenate(offs_m))),
        )

    async def _run(self, server: Process, end: int) -> tuple[float, float]:
        address, names, plain = (
            server.address,
            self._bundle.manifest.site.names,
            channels.Security(),
        )
        links = [
            channels.open_channel(address, self._identities.get(name, plain), grpc.aio)
            for name in ("", *names)
        ]
        stubs: list[Any] = [LocationsStub(links[0]), *map(IngestStub, links[1:])]
        subscription = stubs[0].Subscribe(pb.Subscription(late=True))
        await subscription.read()
        agents = []
        for receiver, stub in enumerate(stubs[1:]):
            agents.append(PlayedAgent(self._bundle, receiver, self._traffic, stub.Stream()))
            await agents[-1].greet()
        readers = [self._subscribe(subscription), *(agent.listen() for agent in agents)]
        tasks = [asyncio.create_task(reader) for reader in readers]
        meter, self._started_ns = Meter(server), time.monotonic_ns()
        await self._play(agents, end, meter)
        cost, count = (meter.cpu_s(), meter.peak_mb()), -1
        while count < (count := len(self._received)):
            await asyncio.sleep(QUIET_S if count else 2 * QUIET_S)
            if len(self._received) > count:  # the time after the last position does not count
                cost = meter.cpu_s(), meter.peak_mb()
        for task in tasks:
            task.cancel()
        for link in links:
            await link.close()
        return cost

    async def _play(self, agents: list[PlayedAgent], end: int, meter: Meter) -> None:
        """All send when a period of radio time ends, as a wired site's agents do."""
        base, started_ns, due = self._traffic.base, self._started_ns, 0
        while any(agent.sent_until < end for agent in agents):
            period = base.ticks(agents[0].period_ns * 1e-9)
            now = base.ticks((time.monotonic_ns() - started_ns) * 1e-9)
            due = max(due // period + 1, now // period) * period
            until = due + base.ticks(WATERMARK_LAG_S)
            # They are packed ahead, since real agents would each do that on a host of their own.
            batches = [agent.prepare(min(until, end), until, started_ns) for agent in agents]
            meter.peak_mb()
            while (early_s := until / base.rate_hz - (time.monotonic_ns() - started_ns) * 1e-9) > 0:
                await asyncio.sleep(early_s)
            await asyncio.gather(*map(PlayedAgent.send, agents, batches))

    async def _subscribe(self, call: Any) -> None:
        while (message := await call.read()) is not grpc.aio.EOF:
            self._arrived_ns.append(time.monotonic_ns())
            self._received.append(message.SerializeToString())
