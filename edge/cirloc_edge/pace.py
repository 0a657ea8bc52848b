"""When an agent sends. It does no I/O.

A *busy* agent sends one batch in each period of radio time. The periods begin together at all
receivers of a wired site, so the server gets whole bursts at once, and fuses them in one round.

A *resting* agent sends a window as soon as it has one, and otherwise next to nothing. If a burst
waits for its watermark, the server asks for it.
"""

import random

from cirloc_shared.timebase import RadioClock, TimeBase, unwrap
from cirloc_shared.wire import LEAST_PERIOD_NS

REST_NS = 400_000_000
"""A resting agent still sends its watermark so often."""
CLOSE_PERIODS = 2
"""Windows, or a server's questions, that come within so many periods make the agent busy."""
LONGEST_STAY_NS = 2_000_000_000
SLACK_NS = 300_000
"""The agent wakes so long after a period's end. A busy FPGA has then sent that watermark."""
HEALTH_PERIODS, MOST_HEALTH_S = 70, 2.0
"""An agent reports its health once in so many periods, but at least so often."""


def health_period_s(period_ns: int) -> float:
    """It varies by a quarter, so that agents which connected together do not report together."""
    return min(HEALTH_PERIODS * period_ns * 1e-9, MOST_HEALTH_S) * random.uniform(0.75, 1.25)


class Pace:
    """`asked` and `periods_ns` are set from the uplinks' threads."""

    def __init__(self, base: TimeBase, shards: int) -> None:
        self.asked = False  # a server waits for the watermark
        self.periods_ns = [0] * shards  # as each server has told; release 0.1.0 tells none
        self.resting = False
        self.due_ns = 0  # when a busy agent should read again
        self._base, self._period_end = base, 0  # a counter
        self._has_heartbeats = False
        self._sent_ns = self._windows_ns = self._busy_until_ns = self._stay_ns = 0

    @property
    def period_ns(self) -> int:
        return max(LEAST_PERIOD_NS, min(self.periods_ns))

    def wants_watermark(self, now_ns: int) -> bool:
        """Whether one that came with no window should be sent."""
        return self.asked or not self.resting or now_ns >= self._sent_ns + REST_NS

    def ends_period(self, watermark: int) -> bool:
        """Whether this one, in hardware ticks, lets the server fuse all bursts of the period."""
        return unwrap((watermark << self._base.shift) - self._period_end, 0, self._base.bits) >= 0

    def note_batch(self, has_windows: bool, watermark: RadioClock, now_ns: int) -> None:
        """Decide whether the agent rests after this batch, and when the next one is due."""
        close_ns = CLOSE_PERIODS * (period_ns := self.period_ns)
        if self.asked:
            # Each time that it is asked just after a stay, it stays busy for twice as long.
            again = now_ns < self._busy_until_ns + 2 * close_ns
            self._stay_ns = min(2 * self._stay_ns + close_ns, LONGEST_STAY_NS) if again else 0
            self._busy_until_ns = max(self._busy_until_ns, now_ns + self._stay_ns)
        if has_windows and now_ns < self._windows_ns + close_ns:
            self._busy_until_ns = max(self._busy_until_ns, now_ns + close_ns)
        if has_windows:
            self._windows_ns = now_ns
        else:
            self._has_heartbeats = True
        self.asked, self._sent_ns = False, now_ns
        # It rests only if it can answer a question, and all of its servers can ask one.
        may_rest = self._has_heartbeats and all(self.periods_ns)
        self.resting = may_rest and now_ns >= self._busy_until_ns

        period = self._base.ticks(period_ns * 1e-9)
        self._period_end = watermark.ticks + period - (watermark.ticks & self._base.mask) % period
        # Late or wild watermarks must not make the batches come any faster.
        self.due_ns = max(watermark.when_ns(self._period_end) + SLACK_NS, now_ns + period_ns // 4)
