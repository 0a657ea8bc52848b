"""The promises of a live site, checked against the truth of what was sent."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from cirloc_shared.epochs import SETTLE_NS
from tests.virtual.plan import OF_CLOCKS, OF_FREE_CLOCKS, OF_THE_SERVER, OUTAGES
from tests.virtual.stand_ins import BURST, CABLE_TICKS, FIRST_BEACON, VERSION

UTC_NS = 1_800_000_000 * 10**9
UTC_ERROR_S = 0.05
SETTLE_S = SETTLE_NS * 1e-9
NOT_SENT = -1
LIKE_STEPS = (*OF_CLOCKS, "late datagrams")


class Publication(NamedTuple):
    server: object
    at_s: float
    version: int
    used: np.ndarray
    late: bool
    in_doubt: bool
    utc_error_s: float
    counter: int


class Witness:
    """It sees what enters the agents' outboxes, crosses the wire, is published and is stored."""

    def __init__(self, site):
        self._site, self._plan, self._air = site, site.plan, site.air
        self.publications = defaultdict(list)  # by burst
        self.batches_s = []  # when each batch arrived
        self.dropped, self.raised = Counter(), set()
        # [burst, receiver]: the encoder of each record that an agent took and did not lose itself
        self._sent = np.full(site.air.heard.shape, NOT_SENT)
        self._unacknowledged = defaultdict(set)  # bursts, by agent
        self._in_flight = defaultdict(deque)  # (sequence, bursts), by stream and lane
        self._acknowledged = np.zeros(site.air.heard.shape, bool)
        self._stored, self._given_up = Counter(), 0
        self._arrived = Counter()  # records, by server
        self._first_s = {}  # the time of the earliest record, by server and receiver

    def time_s(self, burst):
        return self._air.time_s[burst]

    def queued(self, agent, records):
        if len(records):
            bursts = records.latents[:, BURST].astype(int)
            self._sent[bursts, agent.index] = records.latents[:, VERSION]
            self._unacknowledged[agent].update(bursts.tolist())

    def received(self, stream, batch):
        self.batches_s += [self._site.now] * bool(batch.sequence)
        if batch.latents:
            latents = np.frombuffer(batch.latents, np.float32).reshape(-1, 4)
            bursts, receiver = latents[:, BURST].astype(int), stream.agent.index
            self._in_flight[stream, batch.backlog].append((batch.sequence, bursts))
            self._acknowledged[bursts, receiver] = False
            self._arrived[stream.server] += len(bursts)
            key, first_s = (stream.server, receiver), self._air.time_s[bursts.min()]
            self._first_s[key] = min(first_s, self._first_s.get(key, np.inf))
            if latents[0, VERSION] not in self._site.versions[-2:]:
                self._sent[bursts, receiver] = NOT_SENT  # a restarted server keeps two bundles

    def answered(self, stream, ack):
        lanes = [(False, ack.live_unstored, ack.live), (True, ack.backlog_unstored, ack.backlog)]
        for backlog, unstored, stored in lanes:
            batches = self._in_flight.get((stream, backlog), ())
            while batches and batches[0][0] <= max(unstored, stored):
                sequence, bursts = batches.popleft()
                if sequence <= unstored:
                    assert stream.server.queue.given_up, "stored records are reported as lost"
                    continue
                self._acknowledged[bursts, stream.agent.index] = True
                self._unacknowledged[stream.agent].difference_update(bursts.tolist())
                for burst in bursts.tolist() if self._plan.history else ():
                    for each in self.publications.get(burst, ()):
                        if each.server is stream.server and each.used[stream.agent.index]:
                            assert self._stored[burst], f"burst {burst}: acknowledged, not stored"

    def published(self, server, positions, version):
        bursts = positions.position[:, 0].astype(int)
        early = (self._acknowledged[bursts] & positions.used).any(axis=1)
        assert not early.any(), f"bursts {bursts[early]}: acknowledged before they were fused"
        error_s = (positions.utc_ns - UTC_NS) * 1e-9 - self._air.time_s[bursts]
        columns = (positions.late, positions.time_in_doubt, error_s, positions.counter)
        rows = zip(bursts.tolist(), positions.used, *(c.tolist() for c in columns), strict=True)
        for burst, *facts in rows:
            self.publications[burst].append(Publication(server, self._site.now, version, *facts))

    def stored(self, positions):
        self._stored.update(positions.position[:, 0].astype(int).tolist())

    def alarms(self, server):
        self.raised |= {kind for kind, _ in server.monitor.raised}

    def agent_ended(self, agent, crashed=False):
        held = sum(box.acknowledged + box.waiting + box.dropped.total() for box in agent.outboxes)
        assert agent.received == held, "an agent's books do not balance"
        if crashed:
            self._sent[list(self._unacknowledged[agent]), agent.index] = NOT_SENT

    def server_crashed(self, server):
        """What it shed and acknowledged is gone, though other agents may send their part again."""
        self.server_ended(server)
        if server.engine.assembler.books().dropped.get("overload"):
            unpublished = ~np.isin(np.arange(len(self._sent)), list(self.publications))
            self._sent[self._acknowledged & unpublished[:, None]] = NOT_SENT

    def server_ended(self, server):
        books = server.engine.assembler.books()
        # With free clocks, a batch may wait outside the books until its stream ends.
        uncounted = self._arrived[server] - books.received
        assert uncounted >= 0 if self._plan.free else not uncounted, (
            "received records are miscounted"
        )
        assert books.received == books.done + books.waiting + sum(books.dropped.values()), books
        own = (p for each in self.publications.values() for p in each if p.server is server)
        assert books.done == sum(each.used.sum() for each in own), "fused records are miscounted"
        self.dropped += books.dropped
        self._given_up += server.queue.given_up if server.queue else 0

    def check_all(self):
        for agent in self._site.agents:
            self.agent_ended(agent)
        self.server_ended(self._site.server)
        self._sent[self._air.wild] = NOT_SENT
        broken = ["records wait for ever"] * bool(self._site.waiting())
        for check in (self._check_once, self._check_times, self._check_whole):
            try:
                check()
            except AssertionError as error:
                broken.append(str(error))
        assert not broken, "; ".join(broken)

    def _check_once(self):
        for burst, (first, *repeats) in self.publications.items():
            runs = {each.server for each in (first, *repeats)}
            assert len(runs) == 1 + len(repeats), f"burst {burst}: published twice by one run"
            assert all(each.late for each in repeats), f"burst {burst}: a repeat is not marked late"
            assert self._stored[burst] <= 1, f"burst {burst}: twice in the history"

    def _check_times(self):
        air, spans = self._air, []
        silences = self._plan.of_kind("silent fpga")
        for fault in self._plan.of_kind(*LIKE_STEPS, "restart"):
            # A silent FPGA shows its step later, and its new clock cannot settle meanwhile.
            shown = [f.end for f in silences if f.start < fault.end + SETTLE_S]
            spans.append((fault.start, max([fault.end, *shown]) + 2 * SETTLE_S + 1))
        for burst, publications in self.publications.items():
            for each in publications:
                if each.in_doubt:
                    time_s = air.time_s[burst]
                    excused = any(a <= each.at_s and time_s <= b for a, b in spans)
                    assert excused, f"burst {burst}: in doubt for no reason"
                else:
                    error_s = each.utc_error_s
                    assert abs(error_s) <= UTC_ERROR_S, f"burst {burst}: UTC is {error_s:.3f} s off"
                ticks = int(air.ticks[burst]) + int(each.used.argmax()) * CABLE_TICKS
                counter = (ticks << air.base.shift) & air.base.mask
                assert each.counter == counter or self._plan.free, (
                    f"burst {burst}: its counter is wrong"
                )

    def _check_whole(self):
        sent, air, plan = self._sent, self._air, self._plan
        versions = range(sent.max(initial=0) + 1)
        locatable = np.max([(sent == version).sum(axis=1) for version in versions], 0) >= air.needs
        if plan.free:  # a link whose clock is in doubt is left out
            sent = np.where(self._unknown_clocks(), NOT_SENT, sent)
            locatable &= (sent != NOT_SENT).sum(axis=1) >= air.needs
        promised, calm = ~self._during(self._beyond_the_promise()), ~self._during(self._troubles())
        shed = self._during([(f.start - plan.backlog - 9, f.end) for f in plan.of_kind("overload")])
        shed = (shed | bool(plan.held_bytes)) & bool(self.dropped["overload"])
        for burst in np.flatnonzero(promised).tolist():
            if not (publications := self.publications.get(burst)):
                assert shed[burst] or not locatable[burst], f"burst {burst}: lost"
                continue
            first = publications[0]
            missing = (sent[burst] == first.version) & ~first.used
            if first.late or calm[burst]:
                assert not missing.any(), f"burst {burst}: fused from a part of its records"
            if calm[burst] and not plan.of_kind("overload"):
                assert not first.late, f"burst {burst}: late for no reason"
            if plan.history and locatable[burst] and not (self._given_up or shed[burst]):
                assert self._stored[burst], f"burst {burst}: not in the history"

    def _during(self, spans):
        time_s = self._air.time_s
        return np.any([time_s < 0, *((a <= time_s) & (time_s <= b) for a, b in spans)], axis=0)

    def _troubles(self):
        """Outside these spans, every burst must be live and whole."""
        margin_s = self._plan.period + self._plan.deadline
        faults = self._plan.of_kind(
            *OUTAGES, *LIKE_STEPS, *OF_FREE_CLOCKS, "silent fpga", "upgrade"
        )
        spans = [(f.start - 2 * margin_s, f.end + margin_s + 2 * SETTLE_S) for f in faults]
        return spans + [(0, 2 * SETTLE_S)] * self._plan.free

    def _unknown_clocks(self):
        """[burst, receiver], true unless it sent several of the latest beacons, and the last."""
        air, plan = self._air, self._plan
        beacons = np.flatnonzero(air.tag >= FIRST_BEACON)
        sent = self._sent[beacons] != NOT_SENT
        sent &= sent.sum(axis=1, keepdims=True) > plan.receivers / 2
        count = np.vstack([np.zeros(plan.receivers), sent.cumsum(axis=0)])
        before = air.time_s[beacons].searchsorted(air.time_s)
        unknown = count[before] - count[np.maximum(before - 8, 0)] < 6
        unknown |= plan.beacon > 1  # with so few, one missed beacon is too many
        unknown |= count[before] == count[np.maximum(before - 1, 0)]
        # Clocks are found anew after a restart, on a new server, and when beacons have been shed.
        anew = plan.of_kind("restart", "server crash", "overload")
        starts = [*self._first_s.values(), *(fault.end for fault in anew)]
        spans = [(each - plan.period, each + plan.period + 4 * plan.beacon) for each in starts]
        spans += [(fault.start, fault.start + 2) for fault in plan.of_kind("restart")]
        if self.dropped["overload"]:  # beacons are shed too, live or in a backlog
            spans += [(fault.start, fault.end) for fault in plan.of_kind("overload")]
            spans += [(0, fault.end) for fault in plan.of_kind("server crash") if plan.held_bytes]
        unknown[self._during(spans)] = True
        return unknown

    def _beyond_the_promise(self):
        """Outages that are longer than the agents' backlog, and the moments of a reset."""
        plan, spans = self._plan, []
        for receiver in range(plan.receivers):
            start_s = end_s = -np.inf
            for fault in plan.of_kind(*OUTAGES):
                if fault.kind in OF_THE_SERVER or receiver in fault.receivers:
                    start_s = fault.start if fault.start > end_s + 1 else start_s
                    end_s = max(end_s, fault.end)
                    if end_s - start_s > plan.backlog:
                        spans.append((start_s - 1 - plan.period, end_s + 1))
        for fault in plan.of_kind("reset"):
            if abs(self._wrapped(fault.size)) < 1.1:  # site time itself steps
                spans.append((fault.start - 1.1, fault.start + SETTLE_S + 1.1))
        return spans

    def _wrapped(self, seconds):
        wrap_s = self._air.base.wrap_ns * 1e-9
        return (seconds + wrap_s / 2) % wrap_s - wrap_s / 2
