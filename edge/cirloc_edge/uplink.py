"""An agent's stream to one server: it carries a session over gRPC, and reconnects by itself."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from cirloc_edge.changeover import Changeover
from cirloc_edge.heard_addresses import HeardAddresses
from cirloc_edge.outbox import BACKLOG_GAP_NS, Outbox
from cirloc_edge.pace import MOST_HEALTH_S, Pace, health_period_s
from cirloc_edge.session import Session
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import IngestStub
from cirloc_shared import channels
from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from cirloc_shared.lasting_channel import LastingChannel

log = logging.getLogger(__name__)


class Uplink:
    """`changed` is the agent's one lock. It guards `outbox` and `heard`, and nothing slow."""

    def __init__(
        self,
        address: Address,
        security: channels.Security,
        identity: pb.Hello,
        changeover: Changeover,
        pace: Pace,
        outbox: Outbox,
        heard: HeardAddresses,
        changed: threading.Condition,
        health: Callable[[], bytes],
        record: Callable[[Address, pb.RecordOrder], None],
    ) -> None:
        self.address, self.outbox, self.connected = address, outbox, False
        self._identity, self._changeover, self._heard = identity, changeover, heard
        self._pace, self._changed, self._health = pace, changed, health
        self._record = record
        self._session: Session | None = None  # gRPC's thread for an older one must take nothing
        self._channel = LastingChannel(address, security, IngestStub)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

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
        reported = None
        while not self._closed.is_set():
            session = Session(
                self._identity, self.outbox, self._changeover, self._pace, self._heard
            )
            self._session = session
            problem = "the server ended the stream"
            try:
                replies = self._channel.stub().Stream(self._requests(session))
                try:
                    for reply in replies:
                        self._handle(reply, session)
                finally:
                    replies.cancel()
            except grpc.RpcError as error:
                problem = error.details() or error.code().name
            except (CirlocError, ValueError) as error:  # ValueError: the channel is closed
                problem = str(error)
            with self._changed:
                reported = None if self.connected else reported
                self._session, self.connected = None, False
                self._changed.notify_all()
            if problem != reported and not self._closed.is_set():
                log.warning("no stream to %s, trying on: %s", self.address, problem)
                reported = problem
            self._closed.wait(channels.RECONNECT_S)

    def _handle(self, reply: pb.Down, session: Session) -> None:
        now_ns = time.monotonic_ns()
        if reply.HasField("record"):
            self._record(self.address, reply.record)
        if reply.HasField("offer"):
            session.verdicts.append(self._changeover.check(reply.offer))
        with self._changed:
            session.receive(reply, now_ns)
            if session.greeted and not self.connected:
                log.info("connected to %s", self.address)
                self.connected = True
            self._changed.notify_all()

    def _requests(self, session: Session) -> Iterator[pb.Up]:
        with self._changed:
            hello = session.hello(time.monotonic_ns())
        yield hello
        health_due = 0.0
        while self._session is session:
            if session.greeted and time.monotonic() > health_due:
                health_due = time.monotonic() + health_period_s(self._pace.period_ns)
                yield pb.Up(health=pb.Json(text=self._health()))
            elif message := self._next(session, health_due if session.greeted else math.inf):
                yield message

    def _next(self, session: Session, until_s: float) -> pb.Up | None:
        """The next message; or None, after waiting for one, at most until that time."""
        with self._changed:
            if self._session is not session:
                return None
            if message := session.next(time.monotonic_ns()):
                return message
            catching_up = self.connected and self.outbox.has_backlog
            most_s = BACKLOG_GAP_NS * 1e-9 if catching_up else MOST_HEALTH_S
            self._changed.wait(min(most_s, until_s - time.monotonic()))
        return None
