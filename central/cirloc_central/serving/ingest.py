"""The agents' streams: batches in; acknowledgements and new encoders out."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from cirloc_central.engine import Engine, Sender
from cirloc_central.serving.access import Access, Context
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import schema, wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import AgentStatus

log = logging.getLogger(__name__)

ANSWER_S = 5.0
MAX_HEALTH_BYTES = 1 << 14


class AgentStream:
    """One connected agent."""

    def __init__(self, hello: pb.Hello) -> None:
        self.receiver, self.boot_id = hello.receiver, hello.boot_id
        self.sender = Sender(hello.receiver, hello.shard)
        self.encoder_id = hello.encoder_id  # the one it uses, or has been told to
        self.health: AgentStatus | None = None
        self.ack = pb.Ack()
        self.unsettled = (deque[tuple[int, int]](), deque[tuple[int, int]]())  # live, backlog
        self.outgoing = asyncio.Queue[pb.Down | None]()  # None stands for the latest `ack`
        self.owes_ack = self._ack_queued = False
        self.ended = asyncio.Future[str]()  # with a problem, or ""
        self._verdict: asyncio.Future[pb.Verdict] | None = None

    def end(self, problem: str) -> None:
        if not self.ended.done():
            self.ended.set_result(problem)

    def note_ack(self, **sequences: int) -> None:
        """It goes with the next one that is sent."""
        self.ack.MergeFrom(pb.Ack(**sequences))  # a zero leaves its field as it is
        self.owes_ack = True

    def send_ack(self, **sequences: int) -> None:
        self.note_ack(**sequences)
        if not self._ack_queued:
            self._ack_queued = True
            self.outgoing.put_nowait(None)

    async def next_down(self) -> pb.Down:
        if (message := await self.outgoing.get()) is None:
            message, self._ack_queued = pb.Down(ack=self.ack), False
            self.owes_ack = False
        return message

    async def offer(self, bundle: Bundle) -> str | None:
        """Have the agent test its encoder: "" if it passes, the problem, or None for no answer."""
        verdict = self._verdict = asyncio.Future[pb.Verdict]()
        self.outgoing.put_nowait(pb.Down(offer=wire.pack_bundle(bundle.part(self.receiver))))
        either: list[asyncio.Future[Any]] = [verdict, self.ended]
        await asyncio.wait(either, timeout=ANSWER_S, return_when=asyncio.FIRST_COMPLETED)
        if not verdict.done():
            self.end("the agent did not answer an offer")
            return None
        return verdict.result().problem

    def answered(self, verdict: pb.Verdict) -> None:
        if self._verdict and not self._verdict.done():
            self._verdict.set_result(verdict)

    def switch(self, encoder_id: str, counter: int | None = None) -> None:
        self.encoder_id = encoder_id
        self.outgoing.put_nowait(pb.Down(switch=pb.Switch(encoder_id=encoder_id, counter=counter)))


class Ingest:
    def __init__(self, engine: Engine, access: Access, arrived: Callable[[Sender], None]) -> None:
        self.streams: dict[Sender, AgentStream] = {}
        self.refused: dict[str, tuple[float, str]] = {}  # by receiver: when last, and why
        self.changing = asyncio.Lock()  # held while agents are given encoders
        self._engine, self._access, self._arrived = engine, access, arrived

    async def Stream(self, _: object, context: Context) -> None:
        await self._access.require(context, "agent")
        first = await context.read()
        hello = first.hello if isinstance(first, pb.Up) else pb.Hello()
        await self._access.require(context, f"agent:{hello.receiver}")
        if problem := self._objection(hello):
            await self._refuse(context, hello.receiver, problem)
        stream = AgentStream(hello)
        if old := self.streams.get(stream.sender):
            old.end("")  # the agent has given it up
        self.streams[stream.sender] = stream
        self._engine.connect(stream.sender, hello.has_backlog, time.monotonic_ns())
        log.info("receiver %s is connected", stream.receiver)
        jobs = (self._read(stream, context), self._write(stream, context), self._greet(stream))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            problem = await stream.ended
        finally:
            for task in tasks:
                task.cancel()
            stream.end("")
            if self.streams.get(stream.sender) is stream:
                del self.streams[stream.sender]
                self._engine.disconnect(stream.sender, time.monotonic_ns())
                log.info("receiver %s is disconnected", stream.receiver)
        if problem:
            await self._refuse(context, stream.receiver, problem)

    def stream_of(self, receiver: str) -> AgentStream | None:
        return next((s for s in self.streams.values() if s.receiver == receiver), None)

    def settle(self) -> list[Callable[[], None]]:
        """The acknowledgements to note once all that has been published so far is stored."""
        acks: list[Callable[[], None]] = []
        for stream in self.streams.values():
            done = [0, 0]
            for lane, unsettled in enumerate(stream.unsettled):
                oldest_ns = self._engine.oldest_ns(stream.sender, bool(lane)) if unsettled else 0
                while unsettled and unsettled[0][0] < oldest_ns:
                    done[lane] = unsettled.popleft()[1]
            if done[1]:
                stream.send_ack(backlog_joined=done[1])
            if any(done):
                acks.append(partial(stream.note_ack, live=done[0], backlog=done[1]))
        return acks

    def flush(self) -> None:
        """Send what is owed to agents that are too quiet to be answered in passing."""
        for stream in self.streams.values():
            if stream.owes_ack:
                stream.send_ack()

    def _objection(self, hello: pb.Hello) -> str | None:
        bundle = self._engine.current.bundle
        if hello.protocol != wire.PROTOCOL:
            return f"the agent speaks protocol {hello.protocol}, and the server {wire.PROTOCOL}"
        if hello.receiver not in self._engine.current.index:
            return f"the server's bundle has no receiver {hello.receiver[:64]!r}"
        latents = (bundle.manifest.latents, bundle.manifest.latent_type)
        if hello.encoder_id == bundle.encoder_id and (hello.latents, hello.latent_type) != latents:
            return "the agent's latents are not those of its encoder"
        if hello.shard >= wire.MAX_SHARDS:
            return f"there can be {wire.MAX_SHARDS} shards at most"
        old = self.stream_of(hello.receiver)
        if old and old.boot_id != hello.boot_id:
            return f"another agent already speaks for receiver {hello.receiver!r}"
        return None

    async def _refuse(self, context: Context, receiver: str, problem: str) -> None:
        known = receiver in self._engine.current.index
        self.refused[receiver if known else "unknown"] = (time.monotonic(), problem)
        await asyncio.sleep(0.5)  # the agent would be back at once
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)

    async def _greet(self, stream: AgentStream) -> None:
        """Let the agent begin, with the current encoder if it has another."""
        try:
            async with self.changing:
                bundle = self._engine.current.bundle
                if stream.encoder_id == bundle.encoder_id:
                    stream.send_ack()
                elif (problem := await stream.offer(bundle)) == "":
                    stream.switch(bundle.encoder_id)
                elif problem:
                    stream.end(problem[:500])
        except CirlocError as error:
            stream.end(f"the agent has another encoder, and cannot be given ours: {error}")

    async def _write(self, stream: AgentStream, context: Context) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            while True:
                await context.write(await stream.next_down())

    async def _read(self, stream: AgentStream, context: Context) -> None:
        unpacker, problem = wire.Unpacker(), ""
        live = self._engine.current.index.get(stream.receiver, 0)  # so that answers take turns
        try:
            while isinstance(message := await context.read(), pb.Up) and not stream.ended.done():
                kind = message.WhichOneof("kind")
                if kind == "batch":
                    batch, now_ns = message.batch, time.monotonic_ns()
                    self._engine.add(stream.sender, batch, unpacker, now_ns)
                    stream.unsettled[batch.backlog].append((now_ns, batch.sequence))
                    self._arrived(stream.sender)
                    if not batch.backlog and (live := live + 1) % wire.READ_ACK_EVERY == 0:
                        stream.send_ack(live_read=batch.sequence)
                elif kind == "health":
                    text = message.health.text[:MAX_HEALTH_BYTES]
                    stream.health = schema.parse(AgentStatus, text, "json", "an agent's health")
                elif kind == "verdict":
                    stream.answered(message.verdict)
        except (CirlocError, DecodeError) as error:
            problem = str(error)
        finally:
            stream.end(problem)
