"""Passes the agents' raw windows on to an admin, at a bounded rate. The server keeps none."""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field

import grpc

from cirloc_central.engine import Engine
from cirloc_central.serving.access import Access, Context
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import schema
from cirloc_shared.capture import MAX_RECORD_MB_PER_S, MAX_RECORD_S

log = logging.getLogger(__name__)

MOST_AGENT_BYTES_PER_S = 1_000_000
UPLOADS_PER_S, LEAST_PERIOD_S = 50, 0.5
"""The agents of a large site upload less often, since each call costs the server."""
SILENCE_S = 10.0
"""After the end, the last agents are awaited until none has sent anything for so long."""
LEAST_RECEIVERS = 3


@dataclass(slots=True)
class _Order:
    id: str
    awaited: set[str]  # the receivers that have not sent their last part
    tag_share: float = 1.0
    # An agent sends its next part only once this one is taken, which bounds the queue.
    parts: asyncio.Queue[tuple[pb.RawPart, asyncio.Event]] = field(default_factory=asyncio.Queue)


class Recordings:
    def __init__(self, engine: Engine, access: Access) -> None:
        self._engine, self._access = engine, access
        self._order: _Order | None = None

    async def Record(self, request: pb.RecordRequest, context: Context) -> None:
        await self._access.require(context, "admin")
        site = self._engine.current.manifest.site
        sessions = {each.receiver: each for each in self._engine.sessions.values()}
        if problem := self._problem(request, len(sessions)):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        self._order = order = _Order(uuid.uuid4().hex, set(sessions))
        told = pb.RecordOrder(
            id=order.id,
            seconds=request.seconds,
            bytes_per_s=min(MOST_AGENT_BYTES_PER_S, request.bytes_per_s / len(sessions)),
            period_s=max(LEAST_PERIOD_S, len(sessions) / UPLOADS_PER_S),
            taps=site.radio.taps,
            tags=[*request.tags, *(tag.id for tag in site.reference_tags)],
        )
        try:
            await context.write(pb.RawPart(site=schema.to_json(site).encode()))
            if request.seconds:
                log.info("recording %d receivers for %g s", len(sessions), request.seconds)
                for session in sessions.values():
                    session.order(told)
                await self._pass_on(order, told, request.bytes_per_s, context)
        finally:
            self._order = None
            while not order.parts.empty():
                order.parts.get_nowait()[1].set()

    async def Upload(self, part: pb.RawPart, context: Context) -> pb.RawReceipt:
        await self._access.require(context, f"agent:{part.receiver}")
        order = self._order
        if order is None or part.order != order.id or part.receiver not in order.awaited:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it is no longer wanted")
        order.tag_share = min(order.tag_share, part.tag_share)
        if part.blocks or part.last:
            order.parts.put_nowait((part, taken := asyncio.Event()))
            await taken.wait()
        return pb.RawReceipt(utc_ns=time.time_ns(), tag_share=order.tag_share)

    def _problem(self, request: pb.RecordRequest, connected: int) -> str:
        if not 0 <= request.seconds <= MAX_RECORD_S:
            return f"a recording takes {MAX_RECORD_S} s at most"
        if not 0 < request.bytes_per_s <= MAX_RECORD_MB_PER_S * 1e6:
            return f"the rate must be above 0, up to {MAX_RECORD_MB_PER_S} MB a second"
        if connected < LEAST_RECEIVERS:
            return f"a recording needs {LEAST_RECEIVERS} agents, and {connected} are connected"
        return "another recording is being made" if self._order else ""

    async def _pass_on(
        self, order: _Order, told: pb.RecordOrder, bytes_per_s: float, context: Context
    ) -> None:
        end_s = time.monotonic() + told.seconds
        with suppress(TimeoutError):
            while order.awaited:
                patience_s = max(0, end_s - time.monotonic()) + told.period_s + SILENCE_S
                part, taken = await asyncio.wait_for(order.parts.get(), patience_s)
                taken.set()
                next_s = time.monotonic() + len(part.blocks) / bytes_per_s
                await context.write(part)
                if part.last:
                    order.awaited.discard(part.receiver)
                await asyncio.sleep(next_s - time.monotonic())
