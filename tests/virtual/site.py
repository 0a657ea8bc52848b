"""A whole site in virtual time: the real agents' and server's logic, with no socket or thread.

This file plays the parts of gRPC, the event loop, the disk and the hosts' clocks.
"""

import heapq
import itertools
import random
from collections import deque
from unittest.mock import patch

from cirloc_central.engine import Engine
from cirloc_central.joining import assembler
from cirloc_central.joining.burst_log import BurstIds
from cirloc_central.joining.memory import Recalled
from cirloc_central.locating.pipeline import Pipeline
from cirloc_central.outputs.write_queue import WriteQueue
from cirloc_central.serving.monitor import Monitor
from cirloc_edge.batcher import Batcher
from cirloc_edge.changeover import Changeover
from cirloc_edge.outbox import BACKLOG_GAP_NS, Outbox
from cirloc_edge.pace import Pace
from cirloc_edge.session import Session
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from tests.virtual import stand_ins
from tests.virtual.checks import UTC_NS, Witness
from tests.virtual.world import Air

KEEPALIVE_S = 2.5
ROUND_S = 0.012


class SlowPace(Pace):
    """Readings are far apart here. Against this period they are close, and keep an agent busy."""

    period_ns = 10**9


class Host:
    """Its monotonic clock has an origin and a rate of its own."""

    def __init__(self, site):
        self.site, self.frozen_until = site, 0.0
        self._origin_ns = site.rng.randrange(10**9, 10**15)
        self._rate = 1e9 * (1 + site.rng.uniform(-40e-6, 40e-6))

    def now_ns(self):
        return self._origin_ns + int(self.site.now * self._rate)


class Pipe:
    """One direction of a stream: messages keep their order, and wait while it is held up."""

    def __init__(self, stream, direction, host, deliver):
        self._stream, self._direction, self._host, self._deliver = stream, direction, host, deliver
        self._messages = deque()

    def send(self, message):
        site = self._stream.site
        if not self._messages:
            site.after(site.rng.uniform(0.2, 1) * site.plan.latency, self._pump)
        self._messages.append(message)

    def _pump(self):
        stream, site = self._stream, self._stream.site
        if stream.broken:
            return
        until = max(stream.agent.stalled_until[self._direction], self._host.frozen_until)
        if until > site.now:  # the streams then get going one after another
            site.after(until - site.now + site.rng.uniform(0, 0.04), self._pump)
            return
        messages, self._messages = self._messages, deque()
        for message in messages:
            if not stream.broken:
                self._deliver(message)


class Stream:
    def __init__(self, agent, shard):
        self.agent, self.shard, self.site, self.server = agent, shard, agent.site, agent.site.server
        self.broken, self._served, self._retrying = False, None, False
        self._up = Pipe(self, "up", self.server, self._at_server)
        self._down = Pipe(self, "down", agent, self._at_agent)
        self._session = Session(
            agent.identity(shard), agent.outboxes[shard], agent.changeovers[shard], agent.pace
        )
        hello = self._session.hello(agent.now_ns())
        if agent.index in self.site.plan.untimed:
            hello.hello.ClearField("ping")
        self._up.send(hello)

    def flush(self):
        """Send all that the agent has to say now."""
        agent = self.agent
        while not self.broken and (message := self._session.next(agent.now_ns())):
            self._up.send(message)
            if message.batch.backlog and message.batch.has_backlog and not self._retrying:
                self._retrying = True
                self.site.after(BACKLOG_GAP_NS * 1.1e-9, self._retry)

    def cut(self, noticed_s=0.0):
        """The server notices after `noticed_s`, and the agent at a time of its own."""
        if not self.broken:
            self.broken = True
            self.site.after(noticed_s, self._end_at_server)
            self.site.after(self.site.rng.uniform(0.1, 0.35), self.agent.connect, self.shard)

    def _retry(self):
        self._retrying = False
        if self.agent.frozen_until <= self.site.now:
            self.flush()

    def _end_at_server(self):
        if self._served and self.server.alive:
            self.server.engine.disconnect(self._served)

    def _at_server(self, message):
        server = self.server
        if self._served is None:
            try:
                self._served = server.engine.connect(message.hello, server.now_ns())
            except CirlocError as error:
                assert "another agent already speaks" in str(error)
                self.cut()
                return
            self._served.notify = self._answer
            self._answer()
            return
        self.site.witness.received(self, message.batch)
        if server.engine.receive(self._served, message, server.now_ns()):
            server.schedule_round(ROUND_S)

    def _answer(self):
        while not self.broken and (message := self._served.next()):
            self.site.witness.answered(self, message.ack)
            if message.HasField("ack") and self.agent.index in self.site.plan.untimed:
                message.ack.ClearField("period_us")  # such an agent never rests
            self._down.send(message)
        if self._served.ended is not None:
            self.cut()

    def _at_agent(self, message):
        if message.HasField("offer"):
            self._session.verdicts.append(self.agent.changeovers[self.shard].check(message.offer))
        self._session.receive(message, self.agent.now_ns())
        self.flush()


class Agent(Host):
    def __init__(self, site, index, conditions=None):
        super().__init__(site)
        plan, self.index, self.alive = site.plan, index, True
        self.stalled_until = conditions.stalled_until if conditions else {"up": 0.0, "down": 0.0}
        self.cut_until = conditions.cut_until if conditions else [0.0]
        encoder = stand_ins.Encoder(site.bundle(0), str(index))
        self.changeovers = [Changeover(encoder, str(index)) for _ in range(plan.shards)]
        self.outboxes = [Outbox(10**6) for _ in self.changeovers]
        self.streams, self.received, self.full_at = {}, 0, None
        self.pace = (Pace if plan.rests else SlowPace)(site.air.base, plan.shards)
        self._batcher = Batcher(self.changeovers, self.pace, stand_ins.Budget())
        self._boot_id, self._read_s, self._read_ns = (
            str(next(site.numbers)),
            site.now,
            self.now_ns(),
        )
        for shard in range(plan.shards):
            site.after(site.rng.uniform(0, 0.1), self.connect, shard)
        self._read_again()

    def identity(self, shard):
        backlog_s = self.site.plan.backlog
        return pb.Hello(
            receiver=str(self.index), boot_id=self._boot_id, shard=shard, backlog_s=backlog_s
        )

    def connect(self, shard):
        site = self.site
        until = max(self.cut_until[0], self.frozen_until, site.server_back_at)
        if self.alive and until > site.now:
            site.after(until - site.now + site.rng.uniform(0, 0.35), self.connect, shard)
        elif self.alive:
            self.streams[shard] = Stream(self, shard)

    def cut(self, noticed_s):
        for stream in self.streams.values():
            stream.cut(noticed_s)

    def _read_again(self):
        site, period = self.site, self.site.plan.period
        self._tick = (max(site.now, self.frozen_until) // period + 1) * period  # the FPGAs send
        site.after(self._tick - site.now + site.rng.uniform(1e-4, 0.003), self._read)

    def _read(self):
        site = self.site
        if self.alive and self.frozen_until <= site.now:
            until_s, self.full_at = self.full_at or self._tick, None  # a full socket takes no more
            reading, now_ns = site.air.reading(self.index, self._read_s, until_s), self.now_ns()
            for shard, result in enumerate(self._batcher(reading, self._read_ns, now_ns)):
                self.received += result.windows
                self.outboxes[shard].dropped.update(result.dropped)
                for batch in result.batches:
                    site.witness.queued(self, batch.records)
                    self.outboxes[shard].put(batch, now_ns)
            self._read_s, self._read_ns = self._tick, now_ns
            for stream in self.streams.values():
                stream.flush()
        if self.alive:
            self._read_again()


class Server(Host):
    def __init__(self, site):
        super().__init__(site)
        plan, now_ns, recalled = site.plan, self.now_ns(), None
        if site.disk:
            rows = Positions.concatenate(site.disk)
            recalled = Recalled(BurstIds(rows.tag, rows.counter, rows.utc_ns))
            recalled = recalled.shifted(-self._to_utc_ns())
        *earlier, pipeline = (Pipeline(site.bundle(version)) for version in site.versions[-2:])
        self.engine = Engine(pipeline, round(plan.deadline * 1e9), now_ns, recalled, site.budget)
        for each in earlier:
            self.engine.keep_for_backlogs(each, now_ns)
        self.monitor = Monitor(self.engine, tuple, now_ns)
        self.queue = WriteQueue(plan.history_limit) if plan.history else None
        self.alive, self._round_due, self._changing = True, None, False
        self._every(max(0.2, plan.period), self._acknowledge)
        self._every(1.0, self._watch)

    def schedule_round(self, after_s):
        due = self.site.now + after_s
        if self._round_due is None or due < self._round_due:
            self._round_due = due
            self.later(after_s, self._round, due)

    def later(self, after_s, action, *arguments):
        def when_running():
            if self.alive and self.frozen_until > self.site.now:
                self.site.after(self.frozen_until - self.site.now + 1e-6, when_running)
            elif self.alive:
                action(*arguments)

        self.site.after(after_s, when_running)

    def upgrade(self):
        """To the next bundle, or back to the one before."""
        site = self.site
        if self._changing:
            return
        back = len(site.versions) > 1 and site.rng.random() < 0.5
        version = site.versions[-2] if back else max(site.versions) + 1
        self._changing, asked = True, self.engine.propose(site.bundle(version), self.now_ns())

        def when_answered():
            if any(each.verdict is None and each.ended is None for each in asked):
                self.later(0.05, when_answered)
                return
            site.versions.append(version)
            self.engine.use(Pipeline(site.bundle(version)), self.now_ns())
            self.later(2.0, setattr, self, "_changing", False)

        when_answered()

    def _every(self, period_s, action):
        def again():
            action()
            self.later(period_s, again)

        self.later(period_s * self.site.rng.random(), again)

    def _to_utc_ns(self):
        return UTC_NS + int(self.site.now * 1e9) - self.now_ns()

    def _round(self, due):
        if due != self._round_due:
            return
        self._round_due, assembler, plan = None, self.engine.assembler, self.site.plan
        for positions, loaded in self.engine.step(self.now_ns, self._to_utc_ns()):
            self.site.witness.published(self, positions, stand_ins.version_of(loaded))
            if self.queue:
                self.queue.put(positions)
        if assembler.has_deadline or assembler.unfinished:
            self.schedule_round(max(ROUND_S, plan.deadline / 2))
        elif assembler.waiting or assembler.catching_up:
            self.schedule_round(1.5 * plan.period)

    def _acknowledge(self):
        self.engine.acknowledge(self.queue.stored if self.queue else None, self._to_utc_ns())

    def _watch(self):
        self.engine.tidy(self.now_ns())
        self.monitor.update(self.now_ns())
        self.site.witness.alarms(self)
        if self.queue:
            try:
                self.queue.flush(self._write, 50)
            except OSError:
                assert self.site.now < self.site.disk_full_until

    def _write(self, parts):
        if self.site.now < self.site.disk_full_until:
            raise OSError("No space left on device")
        self.site.disk += parts
        for part in parts:
            self.site.witness.stored(part)


class Site:
    def __init__(self, plan):
        self.plan, self.rng, self.numbers = plan, random.Random(plan.seed), itertools.count()
        self.now, self._events = 0.0, []
        self.air, self.budget = Air(plan), stand_ins.Budget()
        self.witness = Witness(self)
        self.disk, self.versions = [], [0]  # what outlasts a server: its history and its state
        self.disk_full_until = self.server_back_at = 0.0
        self.server = Server(self)
        self.agents = [Agent(self, index) for index in range(plan.receivers)]
        for fault in plan.faults:
            if begin := getattr(self, "_" + fault.kind.replace(" ", "_"), None):
                self.after(fault.start, begin, fault)

    def bundle(self, version):
        return stand_ins.bundle(self.plan.radio, self.plan.receivers, version)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self.numbers), action, arguments))

    def run(self):
        """Until the traffic and the faults are over, and nothing waits any more."""
        end_s = max([self.plan.seconds + self.plan.blink, *(f.end for f in self.plan.faults)]) + 0.5
        give_up_s = end_s + self.plan.backlog + 15
        while self.now < end_s or (self.waiting() and self.now < give_up_s):
            self._run_for(0.25)

    def _run_for(self, seconds):
        until, events = self.now + seconds, self._events
        while events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = until

    def waiting(self):
        held = sum(outbox.waiting for agent in self.agents for outbox in agent.outboxes)
        return held or not self.server.alive or self.server.engine.assembler.waiting

    def _stall(self, fault):
        for index in fault.receivers:
            stalled = self.agents[index].stalled_until
            for direction in ("up", "down") if fault.variant in ("both", "") else [fault.variant]:
                stalled[direction] = max(stalled[direction], fault.end)
            if fault.variant == "both" and fault.length > KEEPALIVE_S:
                self.after(KEEPALIVE_S, self._cut_off, index, fault.end, 0.0)

    def _cut(self, fault):
        for index in fault.receivers:
            self._cut_off(index, fault.end, self.rng.choice([0, KEEPALIVE_S]))

    def _cut_off(self, index, until_s, noticed_s):
        agent = self.agents[index]
        agent.cut_until[0] = max(agent.cut_until[0], until_s)
        agent.cut(noticed_s)

    def _agent_freeze(self, fault):
        for index in fault.receivers:
            agent = self.agents[index]
            agent.frozen_until = max(agent.frozen_until, fault.end)
            if fault.variant == "overflow":
                agent.full_at = agent.full_at or fault.start + fault.length / 3
            if fault.length > KEEPALIVE_S:
                self.after(KEEPALIVE_S, agent.cut, 0.0)

    def _agent_crash(self, fault):
        for index in fault.receivers:
            if (agent := self.agents[index]).alive:
                self.witness.agent_ended(agent, crashed=True)
                agent.alive = False
                agent.cut(self.rng.choice([0, KEEPALIVE_S]))
                self.after(fault.length, self._restart_agent, agent)

    def _restart_agent(self, old):
        self.agents[old.index] = Agent(self, old.index, old)

    def _server_crash(self, fault):
        if self.server.alive:
            self.witness.server_crashed(self.server)
            self.server.alive, self.server_back_at = False, fault.end
            for agent in self.agents:
                agent.cut(0.0)
            self.after(fault.length - 1e-6, lambda: setattr(self, "server", Server(self)))

    def _server_freeze(self, fault):
        server = self.server
        server.frozen_until = max(server.frozen_until, fault.end)

    def _starvation(self, fault):
        """The server gets the processor for a moment, now and then."""
        if self.now < fault.end:
            pause_s = min(self.rng.uniform(0.05, 0.6), fault.end - self.now)
            self.server.frozen_until = max(self.server.frozen_until, self.now + pause_s)
            self.after(pause_s + 0.03, self._starvation, fault)

    def _upgrade(self, _):
        self.server.later(0, self.server.upgrade)

    def _full_disk(self, fault):
        self.disk_full_until = max(self.disk_full_until, fault.end)

    def _overload(self, fault):
        self.budget.items = 1
        self.after(fault.length, setattr, self.budget, "items", stand_ins.Budget.items)


def simulate(plan):
    """Run a plan and check the promises. The result tells what was published."""
    limit = plan.held_bytes or assembler.MAX_HELD_BYTES
    with stand_ins.installed(), patch.object(assembler, "MAX_HELD_BYTES", limit):
        site = Site(plan)
        site.run()
    site.witness.check_all()
    return site.witness
