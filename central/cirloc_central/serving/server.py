"""The central server: one event loop that reads the agents, fuses on a timer and publishes."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cirloc_central.engine import Engine
from cirloc_central.joining.assembler import Sender
from cirloc_central.outputs import Output
from cirloc_central.serving.access import Access
from cirloc_central.serving.erasure import Erasure
from cirloc_central.serving.ingest import Ingest
from cirloc_central.serving.monitor import Monitor
from cirloc_central.serving.recordings import Recordings
from cirloc_central.serving.state import State
from cirloc_central.serving.subscribers import Subscribers
from cirloc_central.serving.upgrades import Upgrades
from cirloc_central.serving.zone_events import ZoneEvents
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos import cirloc_pb2_grpc as rpc
from cirloc_shared import wire
from cirloc_shared.status import Alarm, ServerStatus

if TYPE_CHECKING:  # pyarrow is slow to import
    from cirloc_central.outputs.history import History

log = logging.getLogger(__name__)

LEAST_GAP_S = 0.002
"""Between rounds of fusion. A round costs as much as some 50 bursts, however few it has."""
PATIENCE_PERIODS = 1.2
MONITOR_S = 0.5


class Server:
    """Make it inside the event loop."""

    def __init__(
        self, engine: Engine, access: Access, state: State, history: "History | None"
    ) -> None:
        self.outputs: list[Output] = [history] if history else []
        self._engine, self._state, self._history, self._access = engine, state, history, access
        self._loop = asyncio.get_running_loop()
        self._ingest = Ingest(engine, access, self._arrived)
        self.events = ZoneEvents(engine, history, self.outputs)
        self.zones = self.events.watcher
        self._subscribers = Subscribers(
            access, lambda: engine.current.bundle, engine.address_book, self._status, self.events
        )
        self._upgrades = Upgrades(engine, state, access)
        self._erasure = Erasure(engine, self.events, self.outputs, history, access)
        self._monitor = Monitor(engine, self._other_alarms, time.monotonic_ns())
        self.status = self._status()  # half a second old at most; other threads may read it
        self._timer: asyncio.TimerHandle | None = None
        self._awaited: set[tuple[str, int]] = set()
        self._earliest_s = self._due_s = 0.0
        self._published = asyncio.Event()

    async def run(self, server: Any, stop: asyncio.Event) -> None:
        """Serve on the `grpc.aio.Server` until `stop` is set."""
        rpc.add_IngestServicer_to_server(self._ingest, server)
        rpc.add_LocationsServicer_to_server(self._subscribers, server)
        rpc.add_AdminServicer_to_server(self._upgrades, server)
        rpc.add_ErasureServicer_to_server(self._erasure, server)
        rpc.add_RecordingsServicer_to_server(Recordings(self._engine, self._access), server)
        healthy = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
        names = [service.full_name for service in pb.DESCRIPTOR.services_by_name.values()]
        for name in names:
            await healthy.set(name, health_pb2.HealthCheckResponse.SERVING)
        listed = [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, server)
        await server.start()
        work = (self._watch(), self._acknowledge(), self._upgrades.calibrate_newcomers())
        jobs = [asyncio.create_task(job) for job in (*work, self.events.run())]
        jobs.append(asyncio.create_task(self._access.follow_revocations()))
        for job in jobs:
            job.add_done_callback(lambda _: stop.set())
        await stop.wait()
        await healthy.enter_graceful_shutdown()
        # What is still open is not acknowledged, so the agents will send it again.
        await server.stop(0.1)
        if self._timer:
            self._timer.cancel()
        log.info("stopped: %s", self._engine.assembler.books())
        for job in jobs:
            if not job.cancel():
                job.result()
        # gRPC prints a traceback for each call that the loop's own shutdown has to cancel.
        await asyncio.wait([*jobs, *asyncio.all_tasks() - {asyncio.current_task()}], timeout=2)

    def _arrived(self, sender: Sender) -> None:
        """Fuse as soon as every busy agent has sent its batch, or after a wait."""
        if not self._awaited:  # a burst's other records are on their way
            self._schedule(self._loop.time() + LEAST_GAP_S)
        elif self._timer is None:
            self._schedule(self._loop.time() + self._patience_s())
        if sender in self._awaited:
            self._awaited.remove(sender)
            if not self._awaited:
                self._schedule(0.0)

    def _schedule(self, when_s: float) -> None:
        """Have a round by then, or as soon after it as one is allowed."""
        when_s = max(when_s, self._earliest_s)
        if self._timer and self._due_s <= when_s:
            return
        if self._timer:
            self._timer.cancel()
        self._timer, self._due_s = self._loop.call_at(when_s, self._round), when_s

    def _round(self) -> None:
        engine, started_s, self._timer = self._engine, self._loop.time(), None
        assembler = engine.assembler
        for positions, bundle in engine.step(time.monotonic_ns, _to_utc_ns()):
            self._subscribers.publish(positions, bundle)
            self.zones.take(positions)
            self._published.set()
            for output in self.outputs:
                output.publish(positions, bundle.manifest)
        # However long fusing takes, reading gets its share, so that overload is shed and counted.
        now_s, self._awaited = self._loop.time(), assembler.awaited(engine.pacer.period_ns)
        self._earliest_s = max(started_s + LEAST_GAP_S, now_s + (now_s - started_s) / 2)
        if assembler.unfinished:
            self._schedule(now_s)
        elif assembler.waiting or assembler.catching_up:
            self._schedule(now_s + self._patience_s())

    def _patience_s(self) -> float:
        """The time after which a round no longer waits for the busy agents."""
        return self._engine.pacer.period_ns * PATIENCE_PERIODS * 1e-9

    async def _pause(self, seconds: float) -> None:
        """Sleep, and then until a round has published, so that chores fall between two periods."""
        await asyncio.sleep(seconds)
        self._published.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience_s()):
                await self._published.wait()
        await asyncio.sleep(0)  # the subscribers' streams go first

    async def _acknowledge(self) -> None:
        while True:
            # A busy agent is answered in passing within this time, and needs no message of its own.
            await self._pause(1.25 * wire.READ_ACK_EVERY * self._engine.pacer.period_ns * 1e-9)
            self._engine.acknowledge(self._history.stored if self._history else None, _to_utc_ns())

    async def _watch(self) -> None:
        saved, saving = self._engine.current.drift.drift_m.tolist(), None
        while True:
            since_s, used_s = time.monotonic(), time.process_time()
            await self._pause(MONITOR_S)
            cpu_share = (time.process_time() - used_s) / (time.monotonic() - since_s)
            self._engine.tidy(time.monotonic_ns(), cpu_share)
            if self._history:
                self._history.site = self._engine.current.manifest.site
            self._monitor.update(time.monotonic_ns())
            self.status = self._status()
            if saving and saving.done():
                saved, saving = saving.result() or saved, None
            if saving is None and self._engine.current.drift.drift_m.tolist() != saved:
                saving = asyncio.create_task(self._save_drift())  # a slow disk delays no alarm

    async def _save_drift(self) -> list[float] | None:
        async with self._upgrades.changing:
            pipeline = self._engine.current
            drift_m: list[float] = pipeline.drift.drift_m.tolist()
            saved = await asyncio.to_thread(self._state.save_drift, pipeline.bundle, drift_m)
        return drift_m if saved else None

    def _other_alarms(self) -> Iterator[Alarm]:
        for source in (self._ingest, self._state, self._upgrades, self._history, self._access):
            yield from source.alarms() if source else ()

    def _status(self) -> ServerStatus:
        unsent = {output.name: output.unsent for output in self.outputs}
        unsent["subscribers"] = self._subscribers.unsent
        status = self._monitor.status(self._subscribers.count, unsent, time.monotonic_ns())
        return replace(status, history=self._history.status) if self._history else status


def _to_utc_ns() -> int:
    """UTC less the monotonic clock. A pause between the two readings would spoil it."""
    while True:
        before_ns, utc_ns, after_ns = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        if after_ns - before_ns < 1_000_000:
            return utc_ns - after_ns
