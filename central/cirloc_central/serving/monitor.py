"""Gathers the server's status and alarms."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from cirloc_central.engine import Engine
from cirloc_central.serving.access import Access
from cirloc_central.serving.ingest import Ingest
from cirloc_shared.status import Alarm, ReceiverStatus, ServerStatus
from cirloc_shared.timebase import LIGHT_M_PER_S

log = logging.getLogger(__name__)

PERSISTING_S = 3.0
"""A receiver raises an alarm once it has been in trouble for so long."""
REFUSAL_S = 10.0
DECAY = 0.7  # of the rates, at each update

_POSITIONS = ""  # their key among the rates, which is no receiver's name
_TROUBLE = {
    "offline": "has no agent connected",
    "silent": "gets no datagrams from its FPGA",
    "wild clock": "has a clock that disagrees with the others'",
    "wrong encoder": "has another encoder than the server's",
    "left out": "is left out until its timing fits the reference tags again",
}


class Monitor:
    def __init__(self, engine: Engine, ingest: Ingest, access: Access) -> None:
        self._engine, self._ingest, self._access = engine, ingest, access
        self._updated_s = time.monotonic()
        self._last_ok_s: dict[str, float] = {}
        self._counts, self._rates = Counter[str](), dict[str, float]()
        self._latency_ms = 0.0
        self._raised: set[Alarm] = set()

    def update(self) -> None:
        """Let the watchers act, take the rates, and log the alarms that have come or gone."""
        engine, now_s = self._engine, time.monotonic()
        pipeline = engine.current
        disturbed = pipeline.drift.update(now_s)
        working = np.mean([self._state(name) == "ok" for name in pipeline.names])
        pipeline.misfit.update(0.0 if disturbed else float(working))
        if pipeline.bursts > 100:
            pipeline.heard *= DECAY
            pipeline.bursts *= DECAY
        counts = Counter({**engine.received, _POSITIONS: engine.positions})
        for key, count in counts.items():
            rate = (count - self._counts[key]) / (now_s - self._updated_s)
            self._rates[key] = DECAY * self._rates.get(key, rate) + (1 - DECAY) * rate
        self._counts, self._updated_s = counts, now_s
        if engine.latencies_ns:
            self._latency_ms = float(np.percentile(np.concatenate(engine.latencies_ns), 99)) / 1e6
        raised = set(self._alarms())
        for alarm in raised - self._raised:
            log.warning("alarm: %s", alarm.message)
        for alarm in self._raised - raised:
            log.info("cleared: %s", alarm.message)
        self._raised = raised

    def status(self, subscribers: int, unsent: dict[str, int]) -> ServerStatus:
        engine = self._engine
        return ServerStatus(
            engine.current.bundle.id,
            engine.current.bundle.encoder_id,
            engine.books(),
            engine.positions,
            engine.late_positions,
            self._rates.get(_POSITIONS, 0.0),
            self._latency_ms,
            subscribers,
            unsent,
            tuple(map(self._receiver, engine.current.names)),
            tuple(self._alarms()),
        )

    def _state(self, name: str) -> str:
        pipeline, stream = self._engine.current, self._ingest.stream_of(name)
        if stream is None:
            return "offline"
        if stream.encoder_id != pipeline.bundle.encoder_id:
            return "wrong encoder"
        state = self._engine.progress[stream.sender.shard].state(
            name, self._engine.clock, time.monotonic_ns()
        )
        left_out = pipeline.drift.left_out[pipeline.index[name]]
        return "left out" if state == "ok" and left_out else state

    def _receiver(self, name: str) -> ReceiverStatus:
        pipeline, stream = self._engine.current, self._ingest.stream_of(name)
        index = pipeline.index[name]
        residual_m = float(pipeline.drift.residual_m[index])
        return ReceiverStatus(
            name,
            self._state(name),
            self._rates.get(name, 0.0),
            float(pipeline.heard[index] / max(pipeline.bursts, 1)),
            None if math.isnan(residual_m) else residual_m,
            float(pipeline.drift.drift_m[index] / LIGHT_M_PER_S * 1e9),
            stream.health if stream else None,
        )

    def _alarms(self) -> Iterator[Alarm]:
        pipeline, now_s = self._engine.current, time.monotonic()
        for name in pipeline.names:
            state = self._state(name)
            if state == "ok":
                self._last_ok_s[name] = now_s
            elif now_s > self._last_ok_s.setdefault(name, now_s) + PERSISTING_S:
                yield Alarm(state, name, f"receiver {name} {_TROUBLE[state]}")
        for name, (when_s, problem) in self._ingest.refused.items():
            if now_s - when_s < REFUSAL_S:
                yield Alarm("refused agent", name, f"an agent was refused: {problem}")
        yield from pipeline.drift.alarms(now_s)
        yield from pipeline.misfit.alarms()
        yield from self._access.alarms()
