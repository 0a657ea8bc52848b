"""The central server: one event loop that reads the agents, fuses on a timer and publishes."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cirloc_central.engine import Engine, Sender
from cirloc_central.outputs import Output
from cirloc_central.serving.access import Access
from cirloc_central.serving.ingest import Ingest
from cirloc_central.serving.monitor import Monitor
from cirloc_central.serving.state import State
from cirloc_central.serving.subscribers import Subscribers
from cirloc_central.serving.upgrades import Upgrades
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos import cirloc_pb2_grpc as rpc
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import ServerStatus

log = logging.getLogger(__name__)

LEAST_GAP_S = 0.002
"""Between rounds of fusion. A round costs as much as some 50 bursts, however few it has."""
MOST_WAIT_S = 0.010
ACK_S, BACKLOG_ACK_S, MONITOR_S = 0.2, 0.015, 0.5

AfterWrite = Callable[[Callable[[], object]], object]


class Server:
    """Make it inside the event loop. `after_write` calls back once the history is up to date."""

    def __init__(
        self, engine: Engine, access: Access, state: State, after_write: AfterWrite | None
    ) -> None:
        self.outputs: list[Output] = []
        self._engine, self._state, self._after_write = engine, state, after_write
        self._loop = asyncio.get_running_loop()
        self._ingest = Ingest(engine, access, self._arrived)
        self._subscribers = Subscribers(access, lambda: engine.current.bundle, self._status)
        self._upgrades = Upgrades(engine, self._ingest, state, access)
        self._monitor = Monitor(engine, self._ingest, access)
        self.status = self._status()  # half a second old at most; other threads may read it
        self._timer: asyncio.TimerHandle | None = None
        self._awaited: set[Sender] = set()
        self._earliest_s = self._acked_s = 0.0

    async def run(self, server: Any, stop: asyncio.Event) -> None:
        """Serve on the `grpc.aio.Server` until `stop` is set."""
        rpc.add_IngestServicer_to_server(self._ingest, server)
        rpc.add_LocationsServicer_to_server(self._subscribers, server)
        rpc.add_AdminServicer_to_server(self._upgrades, server)
        healthy = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
        names = [service.full_name for service in pb.DESCRIPTOR.services_by_name.values()]
        for name in names:
            await healthy.set(name, health_pb2.HealthCheckResponse.SERVING)
        listed = [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, server)
        await server.start()
        watching = asyncio.create_task(self._watch())
        watching.add_done_callback(lambda _: stop.set())
        await stop.wait()
        await healthy.enter_graceful_shutdown()
        # What is still in the joins is not acknowledged, so the agents will send it again.
        await server.stop(0.1)
        if self._timer:
            self._timer.cancel()
        log.info("stopped: %s", self._engine.books())
        if not watching.cancel():
            watching.result()
        # gRPC prints a traceback for each call that the loop's own shutdown has to cancel.
        await asyncio.wait([watching, *asyncio.all_tasks() - {asyncio.current_task()}], timeout=2)

    def _arrived(self, sender: Sender) -> None:
        """Fuse as soon as every receiver that keeps up has sent something, or after a wait."""
        if self._timer is None:
            self._schedule(self._loop.time() + MOST_WAIT_S)
        if sender in self._awaited:
            self._awaited.remove(sender)
            if not self._awaited:
                self._schedule(0.0)

    def _schedule(self, when_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(max(when_s, self._earliest_s), self._round)

    def _round(self) -> None:
        engine, started_s, self._timer = self._engine, self._loop.time(), None
        for positions, bundle in engine.step(time.monotonic_ns, time.time_ns()):
            self._subscribers.publish(positions, bundle)
            for output in self.outputs:
                output.publish(positions, bundle.manifest)
        self._awaited = engine.waited_for()
        catching_up = any(stream.unsettled[1] for stream in self._ingest.streams.values())
        if started_s > self._acked_s + (BACKLOG_ACK_S if catching_up else ACK_S):
            self._acknowledge()
        # However long fusing takes, reading gets its share, so that overload is shed and counted.
        now_s = self._loop.time()
        self._earliest_s = max(started_s + LEAST_GAP_S, now_s + (now_s - started_s) / 2)
        if catching_up or engine.waiting:
            self._schedule(now_s + MOST_WAIT_S)

    def _acknowledge(self) -> None:
        self._acked_s = self._loop.time()
        if acks := self._ingest.settle():
            if self._after_write:
                self._after_write(lambda: self._note_soon(acks))
            else:
                self._note_soon(acks)

    def _note_soon(self, acks: Sequence[Callable[[], None]]) -> None:
        for ack in acks:
            self._loop.call_soon_threadsafe(ack)

    async def _watch(self) -> None:
        saved, failing = self._engine.current.drift.drift_m.tolist(), False
        while True:
            await asyncio.sleep(MONITOR_S)
            self._ingest.flush()
            self._acknowledge()
            self._monitor.update()
            self.status = self._status()
            pipeline, changing = self._engine.current, self._ingest.changing
            if (drift_m := pipeline.drift.drift_m.tolist()) == saved or changing.locked():
                continue
            try:
                async with changing:  # an upgrade writes the same file
                    await asyncio.to_thread(self._state.save_drift, pipeline.bundle, drift_m)
                saved, failing = drift_m, False
            except (CirlocError, OSError) as error:
                if not failing:
                    log.error("cannot keep the drift for a restart (see --state): %s", error)
                failing = True

    def _status(self) -> ServerStatus:
        unsent = {output.name: output.unsent for output in self.outputs}
        unsent["subscribers"] = self._subscribers.unsent
        return self._monitor.status(len(self._subscribers.all), unsent)
