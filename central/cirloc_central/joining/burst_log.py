"""Remembers recent bursts, so that none is fused or delivered twice."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.order import FAR, by_tag_and_time
from cirloc_shared.columns import Columns
from cirloc_shared.timebase import TimeBase

MAX_BURSTS = 3_000_000
"""A minute at the full rate, twice what an agent keeps for an outage by default: 60 MB."""
BLOCK = 4096
SAME_NS = 900_000_000
"""Two hosts' times for one burst differ by less. It is under half of the shortest wrap."""
SAME_TIME_NS = 20_000_000
"""Two runs of a server, or two whose clocks NTP sets, agree on a burst's time within this."""


@dataclass(frozen=True, slots=True)
class BurstIds(Columns):
    """What tells one burst from all others, on any server and through wraps and resets."""

    tag: NDArray[np.uint32]  # [burst]
    counter: NDArray[np.int64]  # [burst], its first t_CIR as the radio counts it
    when_ns: NDArray[np.int64]  # [burst], by a host's clock


class BurstLog:
    """Two bursts are one if their tags match, their counters within a gate, and their times within
    `same_ns`. Only the blocks of the log whose counters come close to those asked for are read.
    """

    def __init__(self, base: TimeBase, most: int = MAX_BURSTS, same_ns: int = SAME_NS) -> None:
        self.forgotten_ns = -FAR  # of the bursts up to this time, nothing can be said
        self._gate, self._wrap = base.gate, base.mask + 1
        self._most, self._same_ns, self._latest_ns = most, same_ns, -FAR
        self._blocks = deque[BurstIds]()
        self._filled = BLOCK  # rows of the last block
        self._lowest = self._highest = np.empty(0, np.int64)  # [block], counters

    def add(self, ids: BurstIds) -> None:
        if not len(ids):
            return
        self._latest_ns = max(self._latest_ns, int(ids.when_ns.max()))
        # Seen from other receivers, a burst at the counter's wrap may begin on its other side.
        if (edge := (ids.counter + self._gate) % self._wrap < 2 * self._gate).any():
            twins = ids[edge]
            other = twins.counter + np.where(twins.counter < self._gate, self._wrap, -self._wrap)
            ids = BurstIds.concatenate([ids, BurstIds(twins.tag, other, twins.when_ns)])
        while len(ids) > (room := BLOCK - self._filled):
            self._fill(ids[:room])
            self._open_block()
            ids = ids[room:]
        self._fill(ids)

    def holds(self, ids: BurstIds) -> NDArray[np.bool_]:
        """Which of these bursts have been added."""
        held = np.zeros(len(ids), bool)
        if not (len(ids) and self._blocks) or ids.when_ns.min() > self._latest_ns + self._same_ns:
            return held
        known = self._near(ids)
        if known is None:
            return held
        both = BurstIds.concatenate([ids, known])
        order, opens = by_tag_and_time(both.tag, both.counter, self._gate)
        # Pair each burst that is asked for with the entries of its group, one from each wrap.
        group, is_asked = np.cumsum(opens) - 1, order < len(ids)
        entries, entry_group = order[~is_asked], group[~is_asked]
        last = entry_group.searchsorted(group[is_asked], "right")
        count = last - entry_group.searchsorted(group[is_asked])
        asked = order[is_asked].repeat(count)
        entry = entries[np.arange(len(asked)) + (last - np.cumsum(count)).repeat(count)]
        held[asked[np.abs(both.when_ns[asked] - both.when_ns[entry]) <= self._same_ns]] = True
        return held

    def _near(self, ids: BurstIds) -> BurstIds | None:
        """The entries that may match one of `ids`."""
        counters = np.sort(ids.counter)
        first = counters.searchsorted(self._lowest - self._gate)
        last = counters.searchsorted(self._highest + self._gate, "right")
        parts = []
        for index in np.flatnonzero(first < last).tolist():
            block = self._blocks[index]
            near = block.counter >= counters[first[index]] - self._gate
            near &= block.counter <= counters[last[index] - 1] + self._gate
            if near.any():
                parts.append(block[near])
        return BurstIds.concatenate(parts) if parts else None

    def _fill(self, ids: BurstIds) -> None:
        if len(ids):
            block, rows = self._blocks[-1], slice(self._filled, self._filled + len(ids))
            block.tag[rows], block.counter[rows] = ids.tag, ids.counter
            block.when_ns[rows], self._filled = ids.when_ns, rows.stop
            self._lowest[-1] = min(self._lowest[-1], ids.counter.min())
            self._highest[-1] = max(self._highest[-1], ids.counter.max())

    def _open_block(self) -> None:
        unused = np.full(BLOCK, FAR)  # a counter that is near no other
        self._blocks.append(BurstIds(np.empty(BLOCK, np.uint32), unused, np.empty_like(unused)))
        self._lowest, self._highest = np.append(self._lowest, FAR), np.append(self._highest, -FAR)
        self._filled = 0
        if (len(self._blocks) - 1) * BLOCK > self._most:
            last_ns = int(self._blocks.popleft().when_ns.max())
            self.forgotten_ns = max(self.forgotten_ns, last_ns + self._same_ns)
            self._lowest, self._highest = self._lowest[1:], self._highest[1:]


class TimeLog(BurstLog):
    """For free clocks, whose counters differ between servers: it goes by tag and time alone."""

    def __init__(self, most: int = MAX_BURSTS) -> None:
        super().__init__(TimeBase(0, 60, 1e9, 1), most, SAME_TIME_NS)
        self._gate = SAME_TIME_NS

    def add(self, ids: BurstIds) -> None:
        super().add(BurstIds(ids.tag, ids.when_ns % self._wrap, ids.when_ns))

    def holds(self, ids: BurstIds) -> NDArray[np.bool_]:
        return super().holds(BurstIds(ids.tag, ids.when_ns % self._wrap, ids.when_ns))
