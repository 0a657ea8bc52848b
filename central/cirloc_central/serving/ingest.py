"""The agents' gRPC streams, each of which carries one session of the engine."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError

from cirloc_central.engine import Engine
from cirloc_central.joining.assembler import Sender
from cirloc_central.serving.access import Access, Context
from cirloc_central.session import Session
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import Alarm

log = logging.getLogger(__name__)

REFUSAL_S = 10.0
"""How long the alarm for a refused agent lasts."""


class Ingest:
    def __init__(self, engine: Engine, access: Access, arrived: Callable[[Sender], None]) -> None:
        self._refused: dict[str, tuple[float, str]] = {}  # by receiver: when last, and why
        self._engine, self._access, self._arrived = engine, access, arrived

    async def Stream(self, _: object, context: Context) -> None:
        await self._access.require(context, "agent")
        first = await context.read()
        hello = first.hello if isinstance(first, pb.Up) else pb.Hello()
        await self._access.require(context, f"agent:{hello.receiver}")
        try:
            session = self._engine.connect(hello, time.monotonic_ns())
        except CirlocError as error:
            await self._refuse(context, hello.receiver, str(error))
        log.info("receiver %s is connected", session.receiver)
        has_output, ended = asyncio.Event(), asyncio.Event()
        session.notify = lambda: (has_output if session.ended is None else ended).set()
        session.notify()
        jobs = (self._read(session, context), self._write(session, context, has_output))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await ended.wait()
        finally:
            for task in tasks:
                task.cancel()
            if self._engine.disconnect(session):
                log.info("receiver %s is disconnected", session.receiver)
        if session.ended:
            await self._refuse(context, session.receiver, session.ended)

    def alarms(self) -> Iterator[Alarm]:
        for name, (when_s, problem) in self._refused.items():
            if time.monotonic() - when_s < REFUSAL_S:
                yield Alarm("refused agent", name, f"an agent was refused: {problem}")

    async def _refuse(self, context: Context, receiver: str, problem: str) -> NoReturn:
        known = receiver in self._engine.current.index
        self._refused[receiver if known else "unknown"] = (time.monotonic(), problem)
        await asyncio.sleep(0.5)  # the agent would be back at once
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)

    async def _write(self, session: Session, context: Context, has_output: asyncio.Event) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            while await has_output.wait():
                has_output.clear()
                while message := session.next():
                    await context.write(message)

    async def _read(self, session: Session, context: Context) -> None:
        problem = ""
        try:
            while isinstance(message := await context.read(), pb.Up) and session.ended is None:
                if self._engine.receive(session, message, time.monotonic_ns()):
                    self._arrived(session.sender)
        except (CirlocError, DecodeError) as error:
            problem = str(error)
        finally:
            session.end(problem)
