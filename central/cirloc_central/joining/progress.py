"""How far each receiver of a shard has got, and so which of them a burst should wait for."""

from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.order import FAR
from cirloc_central.joining.timeline import QUORUM, RECENT_NS, Stamp
from cirloc_shared.wire import LEAST_PERIOD_NS

LATE_NS = 1_000_000_000
"""A position is late if it comes so long after its deadline, and after any lasting lag."""
RECONNECT_NS = 3_000_000_000
"""What an agent needs, after an outage, to notice its end and to be heard again."""
USUAL_TRANSIT_NS = 20_000_000
MOST_EXTENSION_NS = 1_000_000_000
SLACK_NS = 2_000_000
"""A server that is not held up has a round in each period, give or take this."""


class Progress:
    """Two marks for each receiver, in site time.

    Its *live mark* is the watermark of its latest live batch. A live burst waits for the receivers
    that *keep up*: those that have not been behind the median live mark for a whole deadline.
    That one rule covers a dead, frozen or cut-off agent and a silent FPGA.

    An agent that *rests* has no fresh live mark until it is asked. It keeps up for as long as it
    is heard now and then.

    Its *through mark* is the time up to which all its records are here, backlog included. Any other
    burst waits for every receiver's, until that receiver has been away for longer than its backlog.

    Deadlines run on `listened_ns`, which leaves out the time in which the server could not listen.
    """

    def __init__(self, deadline_ns: int) -> None:
        self.since_ns = 0  # since when this server has had the shard without a break
        self.listened_ns = 0
        self.period_ns = LEAST_PERIOD_NS  # between a busy agent's batches
        self.lag_ns = 0  # how old even the quickest receiver's batches are when they are read
        self._deadline_ns, self._paused_ns = deadline_ns, 0
        self._least_lags_ns, self._second = deque([0], maxlen=3), 0  # in each of the last seconds
        self._rows: dict[str, int] = {}
        self._connected = self._keeps_up = np.zeros(0, bool)  # [receiver], as are the next lines
        self._resting = self._asked = np.zeros(0, bool)
        self._live = self._counter = self._through = self._heard_ns = np.zeros(0, np.int64)
        self._transit_ns = self._patience_ns = self._give_up_ns = np.zeros(0, np.int64)
        self._leads = deque([(-FAR, -FAR)])  # `listened_ns`, and the median live mark then

    def rows(self, names: Sequence[str]) -> NDArray[np.intp]:
        """Where these receivers stand in the arrays that the other methods give."""
        for name in names:
            self._rows.setdefault(name, len(self._rows))
        if added := len(self._rows) - len(self._live):

            def grown(column: NDArray[Any], value: int) -> NDArray[Any]:
                return np.append(column, np.full(added, value))

            self._connected = grown(self._connected, False)
            self._keeps_up, self._counter = grown(self._keeps_up, False), grown(self._counter, 0)
            self._resting, self._asked = grown(self._resting, False), grown(self._asked, False)
            self._live, self._through = grown(self._live, -FAR), grown(self._through, -FAR)
            self._heard_ns, self._transit_ns = (
                grown(self._heard_ns, -FAR),
                grown(self._transit_ns, 0),
            )
            self._patience_ns = grown(self._patience_ns, 0)  # zero until it has connected
            self._give_up_ns = grown(self._give_up_ns, -FAR)
        return np.array([self._rows[name] for name in names])

    def connect(self, name: str, backlog_ns: int, now_ns: int) -> None:
        row, patience_ns = self._rows[name], backlog_ns + RECONNECT_NS
        if not self._connected.any():  # the shard has been down, or at another server
            self.since_ns = now_ns
            # Those that it has never seen may be cut off, with as long a backlog as this one's.
            unseen = self._patience_ns == 0
            self._give_up_ns = now_ns + np.where(unseen, patience_ns, self._patience_ns)
        self._connected[row], self._resting[row], self._live[row] = True, False, -FAR
        self._patience_ns[row], self._give_up_ns[row] = patience_ns, now_ns + patience_ns

    def disconnect(self, name: str) -> None:
        self._connected[self._rows[name]] = False

    def report_live(self, name: str, mark: int, stamp: Stamp, resting: bool, now_ns: int) -> None:
        row = self._rows[name]
        self._resting[row], self._asked[row] = resting, False
        self._live[row], self._counter[row] = mark, stamp.counter & FAR
        self._heard_ns[row], self._transit_ns[row] = now_ns, now_ns - stamp.when_ns

    def report_through(self, name: str, mark: int | None, now_ns: int) -> None:
        """Any batch shows that its agent is there; with a backlog before it, it has no `mark`."""
        row = self._rows[name]
        self._give_up_ns[row] = now_ns + self._patience_ns[row]
        if mark is not None:
            self._through[row] = mark

    def begin_round(self, now_ns: int) -> None:
        stride_ns = min(
            now_ns - self._paused_ns, max(self.period_ns + SLACK_NS, self._deadline_ns // 2)
        )
        self.listened_ns += stride_ns
        self.lag_ns = max(0, self.lag_ns - stride_ns)
        recent = self._connected & (self._heard_ns > now_ns - RECENT_NS)
        if np.count_nonzero(recent) >= QUORUM:
            marks = np.sort(self._live[recent])
            self.lag_ns = max(self.lag_ns, int(self._transit_ns[recent].min()))
            self._leads.append((self.listened_ns, int(marks[-max(QUORUM, (len(marks) + 1) // 2)])))
        else:
            self.lag_ns = 0
        if now_ns // 10**9 != self._second:
            self._second = now_ns // 10**9
            self._least_lags_ns.append(self.lag_ns)
        self._least_lags_ns[-1] = min(self._least_lags_ns[-1], self.lag_ns)
        overdue_ns = self.overdue_ns
        while len(self._leads) > 1 and self._leads[1][0] < overdue_ns:
            self._leads.popleft()
        self._keeps_up = self._connected & (self._live >= self._leads[0][1])
        self._keeps_up[self._resting] = recent[self._resting]

    def end_round(self, now_ns: int) -> None:
        self._paused_ns = now_ns

    @property
    def overdue_ns(self) -> int:
        """What arrived before this `listened_ns` has waited long enough.

        The deadline begins one period after the arrival, when the other agents have had their turn.
        If all batches are old when they are read, they have queued at the server, and some streams'
        queues are longer than others'. The deadline grows, so that bursts stay whole.
        """
        extension_ns = min(2 * max(0, self.lag_ns - USUAL_TRANSIT_NS), MOST_EXTENSION_NS)
        return self.listened_ns - self.period_ns - self._deadline_ns - extension_ns

    def live_since_ns(self, now_ns: int) -> int:
        """Earlier bursts are late. A lag that lasts, as on too small a host, is allowed for."""
        return now_ns - self._deadline_ns - LATE_NS - min(self._least_lags_ns)

    def live_marks(self) -> NDArray[np.int64]:
        """FAR for the receivers that do not keep up."""
        return np.where(self._keeps_up, self._live, FAR)

    def resting(self) -> NDArray[np.bool_]:
        return np.asarray(self._resting & self._keeps_up)

    def next_to_send(self, period: int) -> list[str]:
        """The busy receivers whose watermarks are in the earliest `period` of radio time."""
        busy, periods = self._keeps_up & ~self._resting, self._counter // period
        earliest = busy & (periods == periods.min(initial=FAR, where=busy))
        return list(compress(self._rows, earliest.tolist()))

    def ask(self, rows: NDArray[np.intp]) -> list[str]:
        """Those of these resting receivers that have not yet been asked for their watermarks."""
        new = np.zeros_like(self._asked)
        new[rows] = ~self._asked[rows]
        self._asked |= new
        return list(compress(self._rows, new.tolist()))

    def complete_until(self, now_ns: int, only_connected: bool = False) -> int:
        """The site time before which no more records are to be expected."""
        awaited = self._give_up_ns > now_ns
        if only_connected:
            awaited &= self._connected
        return int(self._through.min(initial=FAR, where=awaited))

    def heard_ns(self, name: str) -> int:
        """When the receiver's last live watermark arrived."""
        return int(self._heard_ns[self._rows[name]])
