"""How far each receiver has got, and so which of them a live burst should wait for."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.join import FAR
from cirloc_shared.timebase import RadioClock, TimeBase

RECENT_NS = 1_000_000_000
JUMP_S = 1.0
"""A clock this far from the others' is wild; if most clocks jump so far, they have been reset."""
SLEW = 1e-3
"""How fast the radio's clock may fall behind the host's and still be followed."""


class Sender(NamedTuple):
    """Where one stream comes from."""

    receiver: str
    shard: int


@dataclass(slots=True)
class _Mark:
    ticks: int = -FAR
    read_ns: int = -FAR  # when the agent read it, on our clock


class Progress:
    """The *lead* is the watermark that half of the recently heard receivers have reached.

    A receiver is waited for unless it has been behind the lead for longer than the deadline.
    That one rule covers a dead, frozen or cut-off agent, a silent FPGA and a wild clock.
    Times called `_ns` are readings of one monotonic clock.
    """

    def __init__(self, base: TimeBase, deadline_ns: int) -> None:
        self.clock: RadioClock | None = None
        self.resets = 0
        self._base, self._deadline_ns = base, deadline_ns
        self._jump = base.ticks(JUMP_S)
        self._marks: dict[Sender, _Mark] = {}
        self._leads = deque([(-FAR, -FAR)])  # when, and the lead; the first is a deadline old

    def connect(self, sender: Sender) -> None:
        self._marks[sender] = _Mark()

    def disconnect(self, sender: Sender) -> None:
        del self._marks[sender]

    def unwrap(self, counter: int, read_ns: int) -> int:
        self.clock = self.clock or RadioClock(self._base, counter & self._base.mask, read_ns)
        return self.clock.unwrap(counter, read_ns)

    def report(self, sender: Sender, watermark: int, read_ns: int) -> None:
        self._marks[sender] = _Mark(watermark, read_ns)

    def advance(self, now_ns: int) -> None:
        """Work out the lead, and keep the radio's clock tied to the host's."""
        recent = [mark for mark in self._marks.values() if mark.read_ns > now_ns - RECENT_NS]
        if len(recent) >= 3 and (clock := self.clock):
            rank = max(3, (len(recent) + 1) // 2)
            mark = sorted(recent, key=lambda mark: mark.ticks)[-rank]
            if mark.ticks < self._leads[-1][1] - self._jump:
                self.resets += 1
                self._leads = deque([(-FAR, -FAR)])
            self._leads.append((now_ns, mark.ticks))
            # Delays on the way only ever make a watermark look old, so the earliest is the truest.
            early = mark.ticks - clock.at(mark.read_ns)
            slewed = max(early, -self._base.ticks(SLEW * 1e-9 * abs(mark.read_ns - clock.host_ns)))
            clock.ticks = mark.ticks - early + (early if early < -self._jump else slewed)
            clock.host_ns = mark.read_ns
        while len(self._leads) > 1 and self._leads[1][0] <= now_ns - self._deadline_ns:
            self._leads.popleft()

    def waited_for(self) -> dict[Sender, int]:
        """The watermarks of the streams that are keeping up."""
        floor = self._leads[0][1]
        return {sender: mark.ticks for sender, mark in self._marks.items() if mark.ticks >= floor}

    def state(self, sender: Sender, now_ns: int) -> str:
        mark = self._marks[sender]
        if mark.read_ns < now_ns - 2 * RECENT_NS or self.clock is None:
            return "silent"
        return "wild clock" if abs(mark.ticks - self.clock.at(mark.read_ns)) > self._jump else "ok"


class BacklogProgress:
    """One shard's backlog is joined by watermarks alone, however long it takes to arrive."""

    GRACE_NS = 2_500_000_000
    """After one agent comes or goes, those that are absent have so long to come too."""
    STALL_NS = 6_000_000_000

    def __init__(self) -> None:
        self._marks: dict[str, int] = {}
        self._changed_ns = self._moved_ns = -FAR

    def connect(self, receiver: str, has_backlog: bool, now_ns: int) -> None:
        self._marks[receiver], self._changed_ns = -FAR if has_backlog else FAR, now_ns

    def disconnect(self, receiver: str, now_ns: int) -> None:
        del self._marks[receiver]
        self._changed_ns = now_ns

    def report(self, receiver: str, watermark: int | None, has_backlog: bool, now_ns: int) -> None:
        """`watermark` is that of a backlog batch, and None for a live one."""
        if watermark is not None:
            self._marks[receiver], self._moved_ns = watermark, now_ns
        elif self._marks[receiver] == FAR:
            self._marks[receiver] = -FAR
        if not has_backlog:
            self._marks[receiver] = FAR

    def watermarks(self, receivers: Sequence[str], now_ns: int) -> NDArray[np.int64]:
        if now_ns - self._moved_ns > self.STALL_NS:
            return np.full(len(receivers), FAR)
        absent = -FAR if now_ns - self._changed_ns < self.GRACE_NS else FAR
        return np.array([self._marks.get(name, absent) for name in receivers])
