"""The whole server but its I/O: from the agents' messages to answers and positions."""

from collections.abc import Callable, Iterator

import numpy as np

from cirloc_central.address_book import AddressBook
from cirloc_central.clocks.intake import FreeIntake
from cirloc_central.joining.assembler import Assembler, Sender
from cirloc_central.joining.locator import Fused
from cirloc_central.joining.memory import Memory, Recalled
from cirloc_central.joining.pacer import Pacer
from cirloc_central.joining.receipts import Stored
from cirloc_central.joining.timeline import Timeline
from cirloc_central.locating.pipeline import Pipeline
from cirloc_central.session import Session
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import wire
from cirloc_shared.budget import Budget
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Positions, Tracks
from cirloc_shared.errors import CirlocError
from cirloc_shared.timebase import TimeBase

NOTICE_NS = 400_000_000
"""The agents hear of a change of encoders so long before its time."""
CHANGEOVER_NS = 2_000_000_000
"""By then, every connected agent has made the change."""
RETIRE_NS = 120_000_000_000
"""Replaced encoders keep their head for so long, for the backlogs that are still to come."""
MOST_REPLACED = 3
SILENT_NS = 2_000_000_000


class Engine:
    """Times called `_ns` are readings of one monotonic clock, except for `utc_ns`.

    `recalled` has times on that clock.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        deadline_ns: int,
        now_ns: int,
        recalled: Recalled | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.current = pipeline
        self.sessions: dict[Sender, Session] = {}
        self.address_book = AddressBook(pipeline.manifest.site)
        self.pacer = Pacer(len(pipeline.names))
        self.late_positions = 0
        self._pipelines = {pipeline.bundle.encoder_id: pipeline}
        self._replaced_ns: dict[str, int] = {}  # by encoder id, the earliest first
        self._base = TimeBase.of(pipeline.bundle.manifest.site.radio)
        self._timeline, memory = Timeline(self._base), Memory(self._base, now_ns, recalled)
        self.assembler = Assembler(
            self._timeline, self._pipelines, memory, deadline_ns, budget or Budget()
        )
        self._intake = None
        if pipeline.clocks:
            self._intake = FreeIntake(self.assembler, self._pipelines, pipeline.manifest.site)

    def connect(self, hello: pb.Hello, now_ns: int) -> Session:
        """Begin a session, or raise the reason why there can be none."""
        self._check(hello)
        if old := self.sessions.get(Sender(hello.receiver, hello.shard)):
            old.end("")  # the agent has given it up
        turn = self.current.index[hello.receiver]
        session = Session(
            hello, self.assembler, self._timeline, self.pacer, turn, now_ns, self._intake
        )
        if self._intake:
            self._intake.forget(session.sender)
        self.sessions[session.sender] = session
        if session.encoder_id == self.current.bundle.encoder_id:
            session.send_ack()
        self._update_encoder(session, now_ns)
        return session

    def disconnect(self, session: Session) -> bool:
        """Say whether the agent is gone, and not just on a newer session."""
        session.end("")
        if gone := self.sessions.get(session.sender) is session:
            del self.sessions[session.sender]
            self.assembler.disconnect(session.sender)
            if self._intake:
                self._intake.forget(session.sender)
        return gone

    def receive(self, session: Session, message: pb.Up, now_ns: int) -> bool:
        """Say whether the message was a batch, so that a round may be due."""
        kind = message.WhichOneof("kind") if session.ended is None else None
        if kind == "batch":
            session.add(message.batch, now_ns)
        elif kind == "ping":
            session.answer_ping(message.ping, now_ns)
        elif kind == "addresses":
            self.address_book.learn(message.addresses.addresses, now_ns)
        elif kind == "health":
            session.note_health(message.health, now_ns)
        elif kind == "verdict" and session.verdict is None:
            session.verdict = message.verdict.problem[:500]
            self._update_encoder(session, now_ns)
        return kind == "batch"

    def step(self, clock: Callable[[], int], to_utc_ns: int) -> Iterator[tuple[Positions, Bundle]]:
        """Fuse what is ready. Each part is all live or all late. UTC is `clock() + to_utc_ns`."""
        if self._intake:
            self._intake.step(clock())
        for progress in self.assembler.progress.values():
            progress.period_ns = self.pacer.longest_ns
        for encoder_id, fused in self.assembler.step(clock):
            pipeline, late = self._pipelines[encoder_id], fused.late
            for part in [fused[late], fused[~late]] if late.any() else [fused]:
                if len(part):
                    yield self._positions(pipeline, part, to_utc_ns), pipeline.bundle
        for sender in self.assembler.to_ask:
            self.sessions[sender].ask()
        for sender in self.assembler.release_backlogs():
            self.sessions[sender].send_ack()

    def acknowledge(self, stored: Stored | None, to_utc_ns: int) -> None:
        """Call it a few times a second. `stored` is None if there is no history."""
        if stored:
            stored = Stored(stored.handled, stored.lost_ns - to_utc_ns)
        for session in self.sessions.values():
            if session.owes_ack:  # the agent has been too quiet to be answered in passing
                session.send_ack()
        for sender in self.assembler.settle(stored):
            self.sessions[sender].owes_ack = True

    def tidy(self, now_ns: int, cpu_share: float = 0.0) -> None:
        """Set the pace, and end what has timed out. Call it about twice a second.

        `cpu_share` is how much of a core the server has used since the last call.
        """
        lag_ns = max((each.lag_ns for each in self.assembler.progress.values()), default=0)
        published = self.assembler.counts.published
        if self.pacer.update(len(self.current.names), published, lag_ns, cpu_share):
            for session in self.sessions.values():
                session.send_ack()
        changed_ns = max(self._replaced_ns.values(), default=0)
        for session in list(self.sessions.values()):
            session.check_answer(now_ns)
            if session.receiver not in self.current.index and now_ns > changed_ns + CHANGEOVER_NS:
                session.end("the receiver is not in the new bundle")
        for encoder_id, replaced_ns in list(self._replaced_ns.items()):
            if now_ns > replaced_ns + RETIRE_NS or len(self._replaced_ns) > MOST_REPLACED:
                self.assembler.retire(encoder_id)
                del self._pipelines[encoder_id], self._replaced_ns[encoder_id]
            else:
                self._pipelines[encoder_id].update(0.0, now_ns * 1e-9)

    def propose(self, bundle: Bundle, now_ns: int) -> list[Session]:
        """Have the agents test their encoders of `bundle`: the sessions whose verdicts count."""
        asked = [
            session
            for session in self.sessions.values()
            if session.encoder_id != bundle.encoder_id
            and session.receiver in bundle.manifest.site.names
            and session.verdict is not None  # one that is still being greeted is asked afterwards
        ]
        for session in asked:
            session.offer(bundle, now_ns)
        return asked

    def use(self, pipeline: Pipeline, now_ns: int) -> None:
        """Change over. The agents that have accepted the new encoders switch together."""
        self.keep_for_backlogs(self.current, now_ns)
        if self._intake and pipeline.clocks and self.current.clocks:
            self._intake.use(pipeline.manifest.site)
            pipeline.clocks.take_over(self.current.clocks)
        self.current = self._pipelines[pipeline.bundle.encoder_id] = pipeline
        self._replaced_ns.pop(pipeline.bundle.encoder_id, None)
        self.address_book.use(pipeline.manifest.site)
        clock = self._timeline.radio_clock(now_ns + NOTICE_NS)
        for session in list(self.sessions.values()):
            counter = clock.ticks & self._base.mask if clock else None
            if self._intake:
                counter = self._intake.own_counter(session.receiver, now_ns + NOTICE_NS)
            self._update_encoder(session, now_ns, counter)

    def keep_for_backlogs(self, pipeline: Pipeline, now_ns: int) -> None:
        """Fuse the records of encoders that have been replaced, for a while."""
        self._pipelines[pipeline.bundle.encoder_id] = pipeline
        self._replaced_ns[pipeline.bundle.encoder_id] = now_ns

    def forget(self, tag: int) -> None:
        """Drop a tag's places and address. The log of bursts stays, or they could come twice."""
        self.address_book.forget(tag)
        for pipeline in self._pipelines.values():
            pipeline.forget(tag)

    def state(self, session: Session, now_ns: int) -> str:
        """The `ReceiverStatus.state` of a receiver that has an agent."""
        name, progress = session.receiver, self.assembler.progress[session.sender.shard]
        if session.encoder_id != self.current.bundle.encoder_id:
            return "wrong encoder"
        if (self._intake or progress).heard_ns(name) < now_ns - SILENT_NS:
            return "silent"
        if self.current.clocks and not self.current.clocks.known[self.current.index[name]]:
            return "unknown clock"
        if self._timeline.is_wild(name):
            return "wild clock"
        return "left out" if self.current.drift.left_out[self.current.index[name]] else "ok"

    def _check(self, hello: pb.Hello) -> None:
        bundle, name = self.current.bundle, hello.receiver
        if hello.protocol != wire.PROTOCOL:
            raise CirlocError(
                f"the agent speaks protocol {hello.protocol}, and the server {wire.PROTOCOL}"
            )
        if name not in self.current.index:
            raise CirlocError(f"the server's bundle has no receiver {name[:64]!r}")
        if self._intake and not hello.HasField("ping"):
            raise CirlocError("free clocks need a later release of the agent; upgrade it")
        latents = (bundle.manifest.latents, bundle.manifest.latent_type)
        if hello.encoder_id == bundle.encoder_id and (hello.latents, hello.latent_type) != latents:
            raise CirlocError("the agent's latents are not those of its encoder")
        if hello.shard >= wire.MAX_SHARDS:
            raise CirlocError(f"there can be {wire.MAX_SHARDS} shards at most")
        others = (self.sessions.get(Sender(name, shard)) for shard in self.assembler.progress)
        if any(other and other.boot_id != hello.boot_id for other in others):
            raise CirlocError(f"another agent already speaks for receiver {name!r}")

    def _update_encoder(self, session: Session, now_ns: int, counter: int | None = None) -> None:
        """Take the next step towards the agent's using the current encoder."""
        bundle = self.current.bundle
        if session.encoder_id == bundle.encoder_id or session.verdict is None:
            return
        if session.offered == bundle.encoder_id and session.verdict:
            session.end(session.verdict)
        elif session.offered == bundle.encoder_id:
            session.switch(counter)
        elif session.receiver in self.current.index:
            try:
                session.offer(bundle, now_ns)
            except CirlocError as error:
                session.end(f"the agent has another encoder, and cannot be given ours: {error}")

    def _positions(self, pipeline: Pipeline, fused: Fused, to_utc_ns: int) -> Positions:
        bursts, fixes = fused.bursts, fused.fixes
        if fused.late[0]:
            self.late_positions += len(fused)
            tracks = Tracks(fixes.position, np.zeros_like(fixes.position), fixes.radius_m)
        else:
            tracks = pipeline.tracker(bursts.tag, fused.start / self._base.rate_hz, fixes)
        used = np.zeros((len(bursts), len(pipeline.names)), bool)
        used.ravel()[bursts.dense_index(len(pipeline.names))[bursts.heard]] = True
        return Positions(
            bursts.tag,
            fused.ids.when_ns + to_utc_ns,
            fused.ids.counter,
            fixes.position,
            fixes.radius_m,
            fixes.z_radius_m,
            tracks.position,
            tracks.radius_m,
            tracks.velocity,
            used,
            fused.late,
            fused.in_doubt,
        )
