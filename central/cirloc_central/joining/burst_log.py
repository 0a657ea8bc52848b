"""Remembers recent bursts, so that none is fused or delivered twice."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.join import FAR, by_tag_and_time

MAX_BURSTS = 3_000_000
"""A minute at the full rate, twice what an agent keeps for an outage: 36 MB."""
BLOCK = 4096


class BurstLog:
    def __init__(self, gate: int) -> None:
        self.forgotten = -FAR  # of the bursts up to this time, nothing can be said
        self._gate, self._latest = gate, -FAR
        self._blocks: deque[tuple[NDArray[np.uint32], NDArray[np.int64]]] = deque()
        self._spans = np.empty((0, 2), np.int64)  # [block, 2]: first and last time
        self._tag, self._time = np.empty(0, np.uint32), np.empty(0, np.int64)  # not yet a block

    def add(self, tag: NDArray[np.uint32], time: NDArray[np.int64]) -> None:
        self._latest = int(time.max(initial=self._latest))
        tag, time = np.concatenate([self._tag, tag]), np.concatenate([self._time, time])
        while len(tag) >= BLOCK:
            self._blocks.append((tag[:BLOCK].copy(), time[:BLOCK].copy()))
            self._spans = np.vstack([self._spans, [time[:BLOCK].min(), time[:BLOCK].max()]])
            tag, time = tag[BLOCK:], time[BLOCK:]
            if len(self._blocks) * BLOCK > MAX_BURSTS:
                self._blocks.popleft()
                self.forgotten = max(self.forgotten, int(self._spans[0, 1]))
                self._spans = self._spans[1:]
        self._tag, self._time = tag, time

    def holds(self, tag: NDArray[np.uint32], time: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these bursts have been added."""
        held = np.zeros(len(tag), bool)
        rows = np.flatnonzero(time <= self._latest + self._gate)  # of live bursts, very few
        if not len(rows):
            return held
        tag, time = tag[rows], time[rows]
        times = np.sort(time)
        first, last = times.searchsorted(self._spans + np.array([-self._gate, self._gate + 1])).T
        tags, moments = [tag], [time]
        blocks = [self._blocks[i] for i in np.flatnonzero(first < last)]
        for known_tag, known_time in [*blocks, (self._tag, self._time)]:
            near = (known_time >= times[0] - self._gate) & (known_time <= times[-1] + self._gate)
            tags.append(known_tag[near])
            moments.append(known_time[near])
        if any(len(known) for known in tags[1:]):
            order, opens = by_tag_and_time(
                np.concatenate(tags), np.concatenate(moments), self._gate
            )
            asked = order < len(tag)
            known = np.logical_or.reduceat(~asked, np.flatnonzero(opens))
            held[rows[order[asked]]] = known[np.cumsum(opens)[asked] - 1]
        return held
