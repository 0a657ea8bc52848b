"""The server's side of one agent's stream: batches in; answers and encoders out. No I/O."""

from collections import deque
from collections.abc import Callable

from cirloc_central.clocks.intake import FreeIntake
from cirloc_central.joining.assembler import Assembler, Sender
from cirloc_central.joining.pacer import Pacer
from cirloc_central.joining.timeline import Stamp, Timeline
from cirloc_central.joining.untimed import UntimedStream
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import schema, wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.status import AgentStatus

ANSWER_NS, OFFER_NS = 5_000_000_000, 40_000_000
"""An agent may take the first to test an encoder, and the second for each offer before its own."""
DEFAULT_BACKLOG_S, MOST_BACKLOG_S = 30, 50
MAX_HEALTH_BYTES = 1 << 14
MOST_QUEUED = 16
"""Messages for an agent that does not read. A sound one has one ping and one offer at a time."""
UNTIMED_SILENCE_NS = 3_000_000_000
"""An agent of release 0.1.0 that sends health but no batch for so long has a silent source."""
MOST_AGE_TICKS = 1 << 59
"""Weeks. It keeps site time inside an int64, whatever a batch claims."""

_ASK = pb.Down(ask=pb.Empty())


class Session:
    """`notify` is called whenever there is a message to send, or the session has ended."""

    def __init__(
        self,
        hello: pb.Hello,
        assembler: Assembler,
        timeline: Timeline,
        pacer: Pacer,
        turn: int,
        now_ns: int,
        intake: FreeIntake | None = None,
    ) -> None:
        self.notify: Callable[[], None] = lambda: None
        self.receiver, self.boot_id = hello.receiver, hello.boot_id
        self.sender = Sender(hello.receiver, hello.shard)
        self.shards = hello.shards  # how many the site has; 0 from an agent of release 0.1.0
        self.encoder_id = hello.encoder_id  # the one it uses, or has been told to
        self.health: AgentStatus | None = None
        self.ended: str | None = None  # a problem, or ""
        self.offered: str | None = None  # the id of the last encoder that it was offered ...
        self.verdict: str | None = ""  # ... and its problem, or ""; None until it has answered
        self.owes_ack = False
        backlog_s = min(hello.backlog_s or DEFAULT_BACKLOG_S, MOST_BACKLOG_S)
        self._receipts = assembler.connect(self.sender, backlog_s * 10**9, now_ns)
        self._assembler, self._pacer, self._unpacker = assembler, pacer, wire.Unpacker()
        self._add = (intake or assembler).add
        self._untimed = None if hello.HasField("ping") else UntimedStream(timeline)
        self._most_age_ns = round(MOST_AGE_TICKS / timeline.base.rate_hz * 1e9)
        self._live_batches = turn  # so that the agents are answered in turns
        self._batch_ns, self._has_backlog = now_ns, hello.has_backlog
        self._answer_by_ns = 0
        self._outgoing = deque[pb.Down | None]()  # None stands for the latest acknowledgement
        if hello.HasField("ping"):
            self.answer_ping(hello.ping, now_ns)

    def next(self) -> pb.Down | None:
        if not self._outgoing:
            return None
        if (message := self._outgoing.popleft()) is None:
            self._receipts.ack.period_us = self._pacer.period_ns // 1000
            message, self.owes_ack = pb.Down(ack=self._receipts.ack), False
        return message

    def end(self, problem: str) -> None:
        if self.ended is None:
            self.ended = problem
            self.notify()

    def add(self, batch: pb.Batch, now_ns: int) -> None:
        self._add(self.sender, batch, self._stamp(batch, now_ns), self._unpacker, now_ns)
        self._batch_ns, self._has_backlog = now_ns, batch.has_backlog
        if not batch.backlog:
            self._live_batches += 1
            if self._live_batches % wire.READ_ACK_EVERY == 0:
                self._receipts.ack.live_read = batch.sequence
                self.send_ack()

    def note_health(self, health: pb.Json, now_ns: int) -> None:
        text = health.text[:MAX_HEALTH_BYTES]
        self.health = schema.parse(AgentStatus, text, "json", "an agent's health")
        since_ns = now_ns - UNTIMED_SILENCE_NS
        if self._untimed and self._batch_ns < since_ns and not self._has_backlog:
            self._assembler.note_silence(self.sender, since_ns, now_ns)

    def answer_ping(self, ping: pb.Ping, now_ns: int) -> None:
        self._send(pb.Down(pong=pb.Ping(agent_ns=ping.agent_ns, server_ns=now_ns)))

    def send_ack(self) -> None:
        if all(message is not None for message in self._outgoing):
            self._send(None)

    def ask(self) -> None:
        """Have a resting agent send its watermark."""
        if _ASK not in self._outgoing:
            self._send(_ASK)

    def offer(self, bundle: Bundle, now_ns: int) -> None:
        """Have the agent test its encoder of `bundle`. The answer will be in `verdict`."""
        self._send(pb.Down(offer=wire.pack_bundle(bundle.part(self.receiver))))
        self.offered, self.verdict = bundle.encoder_id, None
        self._answer_by_ns = now_ns + ANSWER_NS + OFFER_NS * len(bundle.manifest.site.receivers)

    def order(self, recording: pb.RecordOrder) -> None:
        self._send(pb.Down(record=recording))

    def check_answer(self, now_ns: int) -> None:
        if self.verdict is None and now_ns > self._answer_by_ns:
            self.end("the agent did not answer an offer")

    def switch(self, counter: int | None) -> None:
        """To the encoder that it has accepted, at that radio time or at once."""
        assert self.offered
        self.encoder_id = self.offered
        self._send(pb.Down(switch=pb.Switch(encoder_id=self.offered, counter=counter)))

    def _send(self, message: pb.Down | None) -> None:
        if len(self._outgoing) >= MOST_QUEUED:
            self.end("the agent does not read its answers")
        else:
            self._outgoing.append(message)
            self.notify()

    def _stamp(self, batch: pb.Batch, now_ns: int) -> Stamp:
        if self._untimed:
            latest_ns = now_ns - min(batch.age_us * 1000, self._most_age_ns)
            return self._untimed.stamp(batch.watermark, latest_ns, not batch.backlog)
        when_ns = max(now_ns - self._most_age_ns, min(batch.watermark_ns, now_ns))
        return Stamp(batch.watermark, when_ns, batch.in_doubt)
