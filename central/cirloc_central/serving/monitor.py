"""Gathers the server's status and alarms. It does no I/O but logging."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from cirloc_central.clocks.live import COUNTED_S, LEAST_BEACON_HZ
from cirloc_central.engine import Engine
from cirloc_central.joining.progress import LATE_NS
from cirloc_central.session import Session
from cirloc_shared.status import Alarm, ReceiverStatus, ServerStatus
from cirloc_shared.timebase import LIGHT_M_PER_S

log = logging.getLogger(__name__)

PERSISTING_S = 3.0
"""A receiver raises an alarm once it has been in trouble for so long."""
OVERLOAD_S = 10.0
"""How long the alarm lasts after the last burst was shed."""
DECAY = 0.7  # of the rates, at each update

_POSITIONS = ""  # their key among the rates, which is no receiver's name
_TROUBLE = {
    "offline": "has no agent connected",
    "silent": "gets nothing from its FPGA or board",
    "wild clock": "has a clock that disagrees with the others'",
    "unknown clock": "hears too few beacons, and is left out until its clock is known",
    "wrong encoder": "has another encoder than the server's",
    "left out": "is left out until its timing is known from the tags that it hears",
}


class Monitor:
    """`other_alarms` gives those that the engine knows nothing of."""

    def __init__(
        self, engine: Engine, other_alarms: Callable[[], Iterable[Alarm]], now_ns: int
    ) -> None:
        self._engine, self._other_alarms = engine, other_alarms
        self._updated_s = self._kept_up_s = now_ns * 1e-9
        self._last_ok_s: dict[str, float] = {}
        self._settled_s: dict[str, float] = {}  # from when its count of beacons means something
        self._counts, self._rates = Counter[str](), dict[str, float]()
        self._latency_ms = 0.0
        self._shed, self._shed_s = 0, -math.inf
        self.raised: dict[tuple[str, str], Alarm] = {}

    def update(self, now_ns: int) -> None:
        """Let the watchers act, take the rates, and log the alarms that have come or gone."""
        assembler, states, now_s = self._engine.assembler, self._states(now_ns), now_ns * 1e-9
        self._engine.current.update(list(states.values()).count("ok") / len(states), now_s)
        counts = Counter({**assembler.counts.received, _POSITIONS: assembler.counts.published})
        for key, count in counts.items():
            rate = (count - self._counts[key]) / (now_s - self._updated_s)
            self._rates[key] = DECAY * self._rates.get(key, rate) + (1 - DECAY) * rate
        self._counts, self._updated_s = counts, now_s
        if latencies_ns := assembler.counts.latencies_ns:
            self._latency_ms = float(np.percentile(np.concatenate(latencies_ns), 99)) / 1e6
        if (shed := assembler.counts.dropped["overload"]) > self._shed:
            self._shed, self._shed_s = shed, now_s
        if all(progress.lag_ns < LATE_NS for progress in assembler.progress.values()):
            self._kept_up_s = now_s
        raised = {(alarm.kind, alarm.subject): alarm for alarm in self._alarms(states, now_s)}
        for new in raised.keys() - self.raised.keys():
            log.warning("alarm: %s", raised[new].message)
        for gone in self.raised.keys() - raised.keys():
            log.info("cleared: %s", self.raised[gone].message)
        self.raised = raised

    def status(self, subscribers: int, unsent: dict[str, int], now_ns: int) -> ServerStatus:
        engine, states, sessions = self._engine, self._states(now_ns), self._sessions()
        return ServerStatus(
            engine.current.bundle.id,
            engine.current.bundle.encoder_id,
            engine.assembler.books(),
            engine.assembler.counts.published,
            engine.late_positions,
            self._rates.get(_POSITIONS, 0.0),
            self._latency_ms,
            subscribers,
            unsent,
            tuple(self._receiver(name, states[name], sessions.get(name)) for name in states),
            tuple(self._alarms(states, now_ns * 1e-9)),
        )

    def _sessions(self) -> dict[str, Session]:
        return {session.receiver: session for session in self._engine.sessions.values()}

    def _states(self, now_ns: int) -> dict[str, str]:
        engine, sessions = self._engine, self._sessions()
        return {
            name: engine.state(sessions[name], now_ns) if name in sessions else "offline"
            for name in engine.current.names
        }

    def _receiver(self, name: str, state: str, session: Session | None) -> ReceiverStatus:
        pipeline = self._engine.current
        index = pipeline.index[name]
        residual_m = float(pipeline.drift.residual_m[index])
        return ReceiverStatus(
            name,
            state,
            self._rates.get(name, 0.0),
            0.0 if state in ("offline", "silent") else pipeline.heard_share(name),
            None if math.isnan(residual_m) else residual_m,
            float(pipeline.drift.drift_m[index] / LIGHT_M_PER_S * 1e9),
            session.health if session else None,
            pipeline.clocks.status(index) if pipeline.clocks else None,
        )

    def _alarms(self, states: dict[str, str], now_s: float) -> Iterator[Alarm]:
        for name, state in states.items():
            if state == "ok":
                self._last_ok_s[name] = now_s
            elif now_s > self._last_ok_s.setdefault(name, now_s) + PERSISTING_S:
                yield Alarm(state, name, f"receiver {name} {_TROUBLE[state]}")
        if clocks := self._engine.current.clocks:
            for (name, state), rate_hz in zip(states.items(), clocks.beacon_hz, strict=True):
                if state != "ok":
                    self._settled_s[name] = now_s + COUNTED_S
                elif rate_hz < LEAST_BEACON_HZ and now_s > self._settled_s.get(name, 0):
                    heard = f"{rate_hz:.1f} a second, and should hear {LEAST_BEACON_HZ:g} or more"
                    yield Alarm("beacons", name, f"receiver {name} hears too few beacons: {heard}")
        if now_s < self._shed_s + OVERLOAD_S:
            yield Alarm(
                "overload", "server", "overload: the server cannot keep up, and sheds bursts"
            )
        elif self._updated_s > self._kept_up_s + PERSISTING_S:
            yield Alarm("overload", "server", "overload: the server is over a second behind")
        book = self._engine.address_book
        yield from self._engine.current.alarms(now_s, book.addresses)
        yield from book.alarms(round(now_s * 1e9))
        yield from self._other_alarms()
