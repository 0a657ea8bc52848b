"""An agent's stream to one server: it sends the outbox, and reconnects by itself."""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import grpc
import numpy as np

from cirloc_edge.changeover import Changeover
from cirloc_edge.encoder import Encoder
from cirloc_edge.outbox import BACKLOG_GAP_NS, Outbox
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import IngestStub
from cirloc_shared import channels, wire
from cirloc_shared.address import Address
from cirloc_shared.columns import Records, Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.timebase import TimeBase, unwrap

log = logging.getLogger(__name__)

HEALTH_S = 0.7
"""Give or take 0.2 s, so that agents which connected together do not report together."""


class _Call:
    """All that belongs to one call. gRPC's thread for an old call can take nothing of a new one."""

    def __init__(self, mask: int) -> None:
        self.open = True
        self.packer = wire.Packer(mask)
        self.verdicts = deque[pb.Verdict]()
        self.health_due = 0.0


class Uplink:
    """`identity` holds the receiver, the boot id and the shard."""

    def __init__(
        self,
        address: Address,
        security: channels.Security,
        encoder: Encoder,
        identity: pb.Hello,
        capacity: int,
        changed: threading.Condition,
        health: Callable[[], bytes],
    ) -> None:
        self.address, self.connected = address, False
        self.outbox = Outbox(capacity)
        self._changed = changed  # the agent's one lock, which guards the outbox
        self._identity, self._health = identity, health
        self._changeover = Changeover(encoder, identity.receiver)
        self._base = TimeBase.of(encoder.manifest.site.radio)
        self._channel = channels.open_channel(address, security)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def reference_tags(self) -> list[int]:
        """Every shard needs their bursts, to follow the drift."""
        return [tag.id for tag in self._changeover.current.manifest.site.reference_tags]

    def start(self) -> None:
        self._thread.start()

    def send(self, windows: Windows, watermark: int, read_ns: int) -> None:
        """Encode windows and queue them. `watermark` is a counter. The caller holds the lock."""
        dropped = self.outbox.dropped
        for encoder, part in self._changeover.divide(windows, watermark, dropped):
            records, usable = encoder(part)
            if silent := len(records) - int(np.count_nonzero(usable)):
                dropped["no signal"] += silent
                records = records[usable]
            t_cir = unwrap(records.t_cir, watermark, self._base.bits)
            for piece, mark in wire.cut(Records(records.tag, t_cir, records.latents), watermark):
                self.outbox.put(encoder.id, piece, mark, read_ns)
        self._changed.notify_all()

    def close(self, deadline: float) -> None:
        """Wait until all is acknowledged, or until `deadline` on the monotonic clock."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self.connected and self.outbox.waiting), deadline - time.monotonic()
            )
        self._closed.set()
        self._channel.close()
        self._thread.join()

    def _run(self) -> None:
        stub, reported = IngestStub(self._channel), None
        while not self._closed.is_set():
            call, problem = _Call(self._base.mask), "the server ended the stream"
            try:
                replies = stub.Stream(self._requests(call))
                try:
                    for reply in replies:
                        self._handle(reply, call)
                finally:
                    replies.cancel()
            except grpc.RpcError as error:
                problem = error.details() or error.code().name
            except (CirlocError, ValueError) as error:  # ValueError: the channel is closed
                problem = str(error)
            with self._changed:
                reported = None if self.connected else reported
                call.open = self.connected = False
                self._changed.notify_all()
            if problem != reported and not self._closed.is_set():
                log.warning("no stream to %s, trying on: %s", self.address, problem)
                reported = problem
            self._closed.wait(channels.RECONNECT_S)

    def _handle(self, reply: pb.Down, call: _Call) -> None:
        verdict = None
        if reply.HasField("offer"):
            verdict = pb.Verdict()
            try:
                bundle = wire.unpack_bundle(reply.offer)
                verdict.encoder_id = bundle.encoder_id
                self._changeover.offer(bundle)
            except CirlocError as error:
                verdict.problem = str(error)
                log.warning("refused the bundle of %s: %s", self.address, error)
        with self._changed:
            if verdict is not None:
                call.verdicts.append(verdict)
            elif reply.HasField("switch"):
                counter = reply.switch.counter if reply.switch.HasField("counter") else None
                self._changeover.switch(reply.switch.encoder_id, counter)
                log.info("changing to encoder %s", reply.switch.encoder_id)
            else:
                self.outbox.acknowledge(reply.ack)
            if not self.connected:
                log.info("connected to %s", self.address)
                self.connected = True
            self._changed.notify_all()

    def _requests(self, call: _Call) -> Iterator[pb.Up]:
        with self._changed:
            if not call.open:
                return
            self.outbox.restart()
            encoder = self._changeover.current
            hello = wire.hello(encoder.manifest, encoder.id, has_backlog=self.outbox.has_backlog)
        hello.MergeFrom(self._identity)
        yield pb.Up(hello=hello)
        while message := self._next(call):
            yield message

    def _next(self, call: _Call) -> pb.Up | None:
        with self._changed:
            while call.open:
                if call.verdicts:
                    return pb.Up(verdict=call.verdicts.popleft())
                if self.connected and time.monotonic() > call.health_due:
                    call.health_due = time.monotonic() + HEALTH_S + random.uniform(-0.2, 0.2)
                    return pb.Up(health=pb.Json(text=self._health()))
                now_ns = time.monotonic_ns()
                if self.connected and (taken := self.outbox.take(now_ns)):
                    (batch, backlog), message = taken, pb.Up()
                    header = message.batch
                    header.sequence, header.encoder_id = batch.sequence, batch.encoder_id
                    header.backlog, header.has_backlog = backlog, self.outbox.has_backlog
                    header.age_us = (now_ns - batch.read_ns) // 1000
                    call.packer.pack(batch.records, batch.watermark, header)
                    return message
                catching_up = self.connected and self.outbox.has_backlog
                self._changed.wait(BACKLOG_GAP_NS * 1e-9 if catching_up else HEALTH_S / 3)
        return None
