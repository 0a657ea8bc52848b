"""One agent's stream, without its encoder and its process, so that hundreds fit on one core."""

import random
import time
from collections import deque
from typing import Any

import grpc
import numpy as np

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
        # A lap's columns are made once, or this process would be slower than the server.
        heard, self._sequence = traffic.heard[receiver], 0
        tags, index = np.unique(heard.tag, return_inverse=True)
        self._new_tags, self._index = tags.astype("<u4").tobytes(), index.astype("<u2")
        self._t_cir, self._time = heard.t_cir, heard.t_cir.astype("<u4")
        self._most = wire.MAX_BATCH_BYTES // wire.record_bytes(bundle.manifest)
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
        messages = []
        while self.sent_until < until:
            messages.append(message := pb.Up())
            self._pack(message.batch, until)
            mark = watermark if self.sent_until == until else self.sent_until
            message.batch.watermark = mark & self._traffic.base.mask
            # The server is on this host, so its monotonic clock is ours.
            message.batch.watermark_ns = started_ns + round(mark / self._traffic.base.rate_hz * 1e9)
        if (now_s := time.monotonic()) > self._health_due_s:
            self._health_due_s = now_s + health_period_s(self.period_ns)
            messages.append(self._health)
        return messages

    async def send(self, messages: list[pb.Up]) -> None:
        for message in messages:
            await self._call.write(message)

    def _pack(self, batch: pb.Batch, until: int) -> None:
        """As many of the next records as a batch can hold."""
        traffic, since = self._traffic, self.sent_until % self._traffic.lap
        lap_start = self.sent_until - since
        until = min(until - lap_start, traffic.lap, since + wire.MAX_SPAN)
        first, end = self._t_cir.searchsorted((since, until)).tolist()
        if end > first + self._most:
            end, until = first + self._most, int(self._t_cir[first + self._most])
        self._sequence += 1
        self._unread.append(self._sequence)
        batch.sequence, batch.encoder_id = self._sequence, self._bundle.encoder_id
        drifted = round(traffic.drift[self._receiver] * self.sent_until)
        batch.base = (self.sent_until + drifted) & traffic.base.mask
        batch.new_tags, self._new_tags = self._new_tags, b""
        batch.tag_index = self._index[first:end].tobytes()
        batch.time = (self._time[first:end] - (since & 0xFFFFFFFF)).tobytes()
        batch.latents = traffic.heard[self._receiver].latents[first:end].tobytes()
        self.sent_until = lap_start + until

    def _note(self, reply: pb.Down) -> None:
        if reply.HasField("ack"):
            self.period_ns = reply.ack.period_us * 1000
            while self._unread and self._unread[0] <= max(reply.ack.live_read, reply.ack.live):
                self._unread.popleft()
