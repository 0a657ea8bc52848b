"""One agent's stream, without its encoder and its process, so that hundreds fit on one core."""

import random
import time
from collections import deque
from typing import Any

import grpc

from cirloc_deploy.rehearsal.bench.traffic import Traffic
from cirloc_edge.pace import health_period_s
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import schema, wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.status import AgentStatus, Books


class PlayedAgent:
    """Like a busy agent, it keeps the server's period and its flow control, and reports health."""

    def __init__(self, bundle: Bundle, receiver: int, traffic: Traffic, call: Any) -> None:
        self.period_ns = wire.LEAST_PERIOD_NS
        self.sent_until = 0  # fine ticks
        self._bundle, self._receiver, self._traffic, self._call = bundle, receiver, traffic, call
        self._packer, self._sequence = wire.Packer(traffic.base.mask), 0
        self._unread = deque[int]()
        self._name = bundle.manifest.site.receivers[receiver].name
        status = AgentStatus(self._name, Books(), 0, {}, 0, 60.0, 0.0, {"server": True})
        self._health = pb.Up(health=pb.Json(text=schema.to_json(status).encode()))
        self._health_due_s = time.monotonic() + random.random()

    async def greet(self) -> None:
        manifest, encoder_id = self._bundle.manifest, self._bundle.encoder_id
        hello = wire.hello(manifest, encoder_id, receiver=self._name, ping=pb.Ping())
        await self._call.write(pb.Up(hello=hello))
        for _ in ("pong", "ack"):
            self._note(await self._call.read())

    async def listen(self) -> None:
        while (reply := await self._call.read()) is not grpc.aio.EOF:
            self._note(reply)

    def prepare(self, until: int, watermark: int, started_ns: int) -> list[pb.Up]:
        """Its records before `until`, or nothing while the server has too much unread."""
        if len(self._unread) >= wire.LIVE_WINDOW:
            return []
        records, messages = self._traffic.records(self._receiver, self.sent_until, until), []
        self.sent_until = until
        for part, mark in wire.cut(records, watermark):
            self._sequence += 1
            self._unread.append(self._sequence)
            messages.append(pb.Up())
            batch = messages[-1].batch
            batch.sequence, batch.encoder_id = self._sequence, self._bundle.encoder_id
            # The server is on this host, so its monotonic clock is ours.
            batch.watermark_ns = started_ns + round(mark / self._traffic.base.rate_hz * 1e9)
            self._packer.pack(part, mark, batch)
        if (now_s := time.monotonic()) > self._health_due_s:
            self._health_due_s = now_s + health_period_s(self.period_ns)
            messages.append(self._health)
        return messages

    async def send(self, messages: list[pb.Up]) -> None:
        for message in messages:
            await self._call.write(message)

    def _note(self, reply: pb.Down) -> None:
        if reply.HasField("ack"):
            self.period_ns = reply.ack.period_us * 1000
            while self._unread and self._unread[0] <= max(reply.ack.live_read, reply.ack.live):
                self._unread.popleft()
