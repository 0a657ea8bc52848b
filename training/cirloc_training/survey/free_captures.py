"""Joins the captures of receivers whose clocks run free. The hosts' clocks must be set by NTP."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cirloc_central.clocks.live import with_own_counter
from cirloc_central.clocks.rough import RoughClocks
from cirloc_central.joining.join import Join
from cirloc_shared.columns import Records
from cirloc_shared.timebase import unwrap
from cirloc_training.survey.captures import MIN_RECEIVERS, Captured, Captures

AHEAD_S = 3.0
"""The beacons are read so far ahead, so that the first windows' clocks are known too."""
MARGIN_S = 0.5
"""A window reaches its capture within this time."""


class _Part(NamedTuple):
    """One receiver's windows of one slice of time, on its own clock."""

    receiver: int
    records: Records  # whose payload is the CIR
    counter: int  # what the counter read ...
    host_s: float  # ... at this time since the first slice


class FreeCaptures(Captures):
    """The bursts keep each receiver's own counter."""

    def bursts(self, tags: Sequence[int] | None = None) -> Iterator[Captured]:
        base, clocks = self._base, RoughClocks(self.site)
        slices, waiting = self._slices(), list[tuple[Records, np.ndarray]]()
        first = next(slices)
        origin_ns, ahead = first[0], deque[tuple[float, list[_Part]]]()
        for each in itertools.chain([first], slices, [None]):
            now_s = np.inf if each is None else (each[0] - origin_ns) * 1e-9
            ahead.append((now_s, parts := []))
            for receiver, blocks in each[2].items() if each else ():
                if reading := self._reading(blocks):
                    counter, host_s = reading[0], (reading[1] - origin_ns) * 1e-9
                    records, watermark = self._records(blocks, tags, counter)
                    self.windows[receiver] += len(records)
                    parts.append(_Part(receiver, records, counter, host_s))
                    until_s = host_s + (watermark - counter) / base.rate_hz
                    if abs(until_s - host_s) < AHEAD_S:  # else the receiver has restarted
                        clocks.note(receiver, watermark, until_s, records.tag, records.t_cir)
            clocks.advance()
            while ahead and not abs(now_s - ahead[0][0]) < AHEAD_S:
                start_s, parts = ahead.popleft()
                for receiver, records, counter, host_s in parts:
                    rough = clocks.history.roughly(host_s, receiver, counter)
                    if rough is not None and len(records):
                        shift = unwrap(rough, base.ticks(host_s), base.bits) - counter
                        moved = records.tag, records.t_cir + shift, with_own_counter(records)
                        waiting.append((Records(*moved), np.full(len(records), receiver, np.int16)))
                if sum(len(receiver) for _, receiver in waiting):
                    yield self._joined(waiting, start_s - MARGIN_S, origin_ns)
        self._warn_of_damage()

    def _joined(
        self, waiting: list[tuple[Records, np.ndarray]], until_s: float, origin_ns: int
    ) -> Captured:
        """Take the bursts from before that time out of `waiting`."""
        base, (parts, receivers) = self._base, zip(*waiting, strict=True)
        records, receiver = Records.concatenate(parts), np.concatenate(receivers)
        join = Join(records, receiver, base.gate)
        ready = join.start / base.rate_hz < until_s
        waiting[:] = [(records[rest := join.links(~ready)], receiver[rest])]
        rows = np.flatnonzero(ready & (join.size >= MIN_RECEIVERS))
        rows = rows[np.argsort(join.start[rows])]
        bursts = join.bursts(rows)
        counter, cir = bursts.latents["own"] & base.mask, bursts.latents["latents"]
        windows = self._measurements(bursts, counter, cir)
        utc_ns = origin_ns + (join.start[rows] * (1e9 / base.rate_hz)).astype(np.int64)
        return Captured(bursts.tag, utc_ns, np.ones(len(rows), bool), windows)

    def _skews_ns(self) -> dict[int, int]:
        """Without a common counter, nothing shows that a host's clock is off."""
        return {receiver: 0 for receiver, _, _ in self._files}
