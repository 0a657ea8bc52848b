"""The radio's side of the simulation: the bursts, and what each FPGA reports of them."""

import random
from bisect import bisect_right

import numpy as np

from cirloc_edge.sources import Reading
from cirloc_shared.columns import Windows
from cirloc_shared.timebase import TimeBase
from cirloc_training.simulator.crystals import FreeClocks
from cirloc_training.simulator.settings import Crystals
from tests.virtual.plan import BEACONS
from tests.virtual.stand_ins import CABLE_TICKS, FIRST_BEACON

FIRST_BURST_S = 0.5
PIPELINE_S = 1e-4
NEVER = 99
"""The head refuses a burst that needs so many links."""


class Air:
    def __init__(self, plan):
        rng, self._plan = np.random.default_rng(plan.seed), plan
        self._rng, self.base = random.Random(plan.seed), TimeBase.of(plan.radio)
        turns = np.arange(FIRST_BURST_S, plan.seconds, plan.blink)
        phase = np.sort(rng.choice(1000, plan.tags, replace=False)) / 1000 * plan.blink
        time_s, tag = (turns[:, None] + phase).ravel(), np.tile(np.arange(plan.tags), len(turns))
        for fault in plan.of_kind("no tags"):
            sent = (time_s < fault.start) | (time_s > fault.end)
            time_s, tag = time_s[sent], tag[sent]
        if plan.free:
            turns = np.arange(round((plan.seconds + 2) / plan.beacon * BEACONS))
            time_s = np.append(time_s, (turns + rng.random(len(turns)) / 3) * plan.beacon / BEACONS)
            tag = np.append(tag, FIRST_BEACON + turns % BEACONS)[np.argsort(time_s)]
            time_s.sort()
        self.time_s, self.tag = time_s, tag.astype(np.uint32)
        heard = self.heard = rng.random((len(tag), plan.receivers)) < 0.92
        for fault in plan.of_kind("silent fpga"):
            heard[np.ix_((time_s >= fault.start) & (time_s <= fault.end), fault.receivers)] = False
        for fault in plan.of_kind("lost beacons"):
            lost = (tag >= FIRST_BEACON) & (time_s >= fault.start) & (time_s <= fault.end)
            heard[np.ix_(lost, fault.receivers)] = False
        kind = rng.random(len(tag)) * (tag < FIRST_BEACON)  # no beacon is located
        self.needs = np.where(kind < 0.04, NEVER, np.where(kind < 0.15, heard.sum(axis=1), 3)).clip(
            3
        )

        rate, wrap = plan.radio.tick_rate_hz, 1 << (self.base.bits - self.base.shift)
        self._origin = wrap - round(plan.first_wrap * rate)
        self._resets = [(f.start, round(f.size * rate)) for f in plan.of_kind("reset")]
        self.ticks = np.array([self._ticks(each) for each in time_s.tolist()], np.int64)
        if plan.free:
            self.clocks = FreeClocks(Crystals(), plan.receivers, 40, rng)
            # An agent takes a step that is nearly a whole wrap for a delay.
            steps = rng.integers(wrap // 7, wrap // 3, (len(plan.faults), plan.receivers))
            self._restarts = list(zip(plan.of_kind("restart"), steps, strict=False))
        self.wild = np.zeros(heard.shape, bool)
        self._times, self._windows = [], []
        for receiver in range(plan.receivers):
            rows = np.flatnonzero(heard[:, receiver])
            start = self.ticks[rows] + receiver * CABLE_TICKS + self._own(receiver, time_s[rows])
            for fault in plan.of_kind("wild clock"):
                if receiver in fault.receivers:
                    during = (time_s[rows] >= fault.start) & (time_s[rows] < fault.end)
                    start[during] += round(fault.size * rate)
                    self.wild[rows[during], receiver] = True
            latents = np.zeros((len(rows), 4), np.float32)
            latents[:, :3] = np.column_stack([rows, np.full(len(rows), receiver), self.needs[rows]])
            self._times.append(time_s[rows].tolist())
            self._windows.append(Windows(self.tag[rows], start % wrap, latents))
        self._faults = plan.of_kind("wild clock", "wild watermark", "silent fpga")
        self._wrap = wrap

    def reading(self, receiver, since_s, until_s):
        """What an FPGA sends between two times."""
        since_s, until_s = self._delivered(receiver, since_s), self._delivered(receiver, until_s)
        times, until_s = self._times[receiver], until_s - PIPELINE_S
        rows = slice(bisect_right(times, since_s - PIPELINE_S), bisect_right(times, until_s))
        windows, watermark = self._windows[receiver][rows], self._ticks(until_s)
        watermark += (own := int(self._own(receiver, np.array(until_s))))
        for fault in self._faults:
            if fault.start <= until_s < fault.end and receiver in fault.receivers:
                if fault.kind == "silent fpga":
                    if since_s >= fault.start:
                        return None
                    return Reading(windows, (self._ticks(fault.start) + own) % self._wrap)
                step_s = self._rng.uniform(-1e3, 1e3) if fault.variant == "erratic" else fault.size
                watermark += round(step_s * self._plan.radio.tick_rate_hz)
        return Reading(windows, watermark % self._wrap)

    def _delivered(self, receiver, time_s):
        """By that time, what the FPGA has sent up to this one has arrived."""
        for fault in self._plan.of_kind("late datagrams"):
            if fault.start <= time_s < fault.end and receiver in fault.receivers:
                return max(fault.start, time_s - fault.size)
        return time_s

    def _own(self, receiver, time_s):
        """What a free clock adds to the common count."""
        if not self._plan.free:
            return 0
        ahead = self.clocks.ahead_s(np.array(receiver), time_s) * self._plan.radio.tick_rate_hz
        ticks = np.rint(ahead).astype(np.int64) + self.clocks.origin[receiver]
        for fault, steps in self._restarts:
            ticks += steps[receiver] * (receiver in fault.receivers) * (time_s >= fault.start)
        return ticks

    def _ticks(self, time_s):
        steps = sum(step for when_s, step in self._resets if when_s <= time_s)
        return self._origin + round(time_s * self._plan.radio.tick_rate_hz) + steps
