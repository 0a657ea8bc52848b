"""The agent's side of one stream: what to say next, and what to make of the answers. No I/O."""

from collections import deque

from cirloc_edge.changeover import Changeover
from cirloc_edge.heard_addresses import HeardAddresses
from cirloc_edge.outbox import Outbox
from cirloc_edge.pace import Pace
from cirloc_edge.server_clock import ServerClock
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import wire
from cirloc_shared.timebase import TimeBase


class Session:
    """`identity` holds the receiver, the boot id, the shard and the backlog's length."""

    def __init__(
        self,
        identity: pb.Hello,
        outbox: Outbox,
        changeover: Changeover,
        pace: Pace,
        heard: HeardAddresses | None = None,
    ) -> None:
        self.greeted = False
        self.verdicts = deque[pb.Verdict]()  # of `Changeover.check`, which the caller runs
        self._identity, self._outbox, self._changeover = identity, outbox, changeover
        self._packer = wire.Packer(TimeBase.of(changeover.current.manifest.site.radio).mask)
        self._pace, self._clock = pace, ServerClock()
        self._heard, self._told_ns = heard or HeardAddresses(), 0

    def hello(self, now_ns: int) -> pb.Up:
        encoder, ping = self._changeover.newest, self._clock.ping(now_ns)
        has_backlog = bool(self._outbox.waiting)
        hello = wire.hello(encoder.manifest, encoder.id, has_backlog=has_backlog, ping=ping)
        hello.MergeFrom(self._identity)
        return pb.Up(hello=hello)

    def receive(self, reply: pb.Down, now_ns: int) -> None:
        kind = reply.WhichOneof("kind")
        if kind == "pong":
            self._clock.pong(reply.pong, now_ns)
            return
        if not self.greeted:
            self.greeted = True
            self._outbox.restart()
            self._pace.resting = False  # a new server has no watermark yet
        if kind == "switch":
            self._changeover.switch(reply.switch, now_ns)
        elif kind == "ack":
            self._outbox.acknowledge(reply.ack)
            self._pace.periods_ns[self._identity.shard] = min(reply.ack.period_us, 10**6) * 1000
        elif kind == "ask":
            self._pace.asked = True

    def next(self, now_ns: int) -> pb.Up | None:
        if self.verdicts:
            return pb.Up(verdict=self.verdicts.popleft())
        if not self.greeted:
            return None
        if ping := self._clock.ping(now_ns):
            return pb.Up(ping=ping)
        if self._heard.latest_ns > self._told_ns:  # before the records of those tags
            due, self._told_ns = self._heard.due_after(self._told_ns), self._heard.latest_ns
            return pb.Up(addresses=pb.Addresses(addresses=due))
        timed = self._clock.answers > 0  # a server of release 0.1.0 greets with no pong
        if timed and not self._clock.ready:
            return None
        while taken := self._outbox.take(now_ns):
            batch, backlog = taken
            if batch.silent and not timed:
                self._outbox.withdraw()
                continue
            message = pb.Up()
            header = message.batch
            header.sequence, header.encoder_id = batch.sequence, batch.encoder_id
            header.backlog, header.has_backlog = backlog, self._outbox.has_backlog
            header.age_us = max(0, now_ns - batch.watermark_ns) // 1000
            if timed:
                header.watermark_ns, unsure = self._clock.convert(batch.watermark_ns)
                header.in_doubt, header.silent = batch.in_doubt or unsure, batch.silent
                header.resting = batch.resting
            self._packer.pack(batch.records, batch.watermark, header)
            return message
        return None
