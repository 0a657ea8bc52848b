"""How far each receiver of a shard has got, and so which of them a burst should wait for."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.join import FAR
from cirloc_shared.timebase import RadioClock, TimeBase

RECENT_NS = 1_000_000_000
JUMP_S = 1.0
"""A clock this far from the others' is wild; if most clocks jump so far, they have been reset."""
SLEW = 1e-3
"""How fast the radio's clock may fall behind the host's and still be followed."""


class Mark(NamedTuple):
    ticks: int = -FAR  # a watermark
    read_ns: int = -FAR  # when the agent read it, on our clock


class Progress:
    """The *lead* is the watermark that half of the recently heard receivers have reached.

    A receiver is waited for unless it has been behind the lead for longer than the deadline.
    That one rule covers a dead, frozen or cut-off agent, a silent FPGA and a wild clock.
    Times called `_ns` are readings of one monotonic clock.
    """

    def __init__(self, base: TimeBase, deadline_ns: int) -> None:
        self.marks: dict[str, Mark] = {}  # of the connected receivers
        self._base, self._deadline_ns = base, deadline_ns
        self._jump = base.ticks(JUMP_S)
        self._lead: Mark | None = None
        self._leads = deque([(-FAR, -FAR)])  # when, and the lead; the first is a deadline old

    def advance(self, now_ns: int) -> bool:
        """Work out the lead, and say whether the clocks have been set back."""
        recent = [mark for mark in self.marks.values() if mark.read_ns > now_ns - RECENT_NS]
        reset = False
        if len(recent) >= 3:
            self._lead = sorted(recent)[-max(3, (len(recent) + 1) // 2)]
            if reset := self._lead.ticks < self._leads[-1][1] - self._jump:
                self._leads = deque([(-FAR, -FAR)])
            self._leads.append((now_ns, self._lead.ticks))
        while len(self._leads) > 1 and self._leads[1][0] <= now_ns - self._deadline_ns:
            self._leads.popleft()
        return reset

    def steer(self, clock: RadioClock) -> None:
        """Keep the radio's clock tied to the host's."""
        if lead := self._lead:
            # Delays on the way only ever make a watermark look old, so the earliest is the truest.
            early = lead.ticks - clock.at(lead.read_ns)
            slewed = max(early, -self._base.ticks(SLEW * 1e-9 * abs(lead.read_ns - clock.host_ns)))
            clock.ticks = lead.ticks - early + (early if early < -self._jump else slewed)
            clock.host_ns = lead.read_ns

    def waited_for(self) -> list[str]:
        """The receivers that are keeping up."""
        return [name for name, mark in self.marks.items() if mark.ticks >= self._leads[0][1]]

    def watermarks(self, receivers: Sequence[str], patient: bool = False) -> NDArray[np.int64]:
        """For the join: of those that keep up or, if `patient`, of all that are connected."""
        ticks = {n: self.marks[n].ticks for n in (self.marks if patient else self.waited_for())}
        return np.array([ticks.get(name, FAR) for name in receivers])

    def state(self, receiver: str, clock: RadioClock | None, now_ns: int) -> str:
        mark = self.marks[receiver]
        if mark.read_ns < now_ns - 2 * RECENT_NS or clock is None:
            return "silent"
        return "wild clock" if abs(mark.ticks - clock.at(mark.read_ns)) > self._jump else "ok"


class BacklogProgress:
    """The backlog of an outage is joined by watermarks alone, however long it takes to arrive."""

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
