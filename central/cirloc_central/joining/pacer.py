"""How often the agents should send. A message costs the server as much as a hundred records."""

from cirloc_shared.wire import LEAST_PERIOD_NS

USUAL_NS = 14_000_000
"""The longest period that gets a position to its subscriber in about 20 ms."""
CROWDED_POSITIONS = 8000
"""With more between two updates, the rounds take some of that time, and the period is less."""
STREAM_NS = 140_000
"""Each receiver adds this to the period, so that a site sends about 7,000 batches a second."""
SLOWEST_NS = 8 * LEAST_PERIOD_NS
"""The longest period. A batch cannot span much more; see `wire.MAX_SPAN`."""
BUSY_SHARE, IDLE_SHARE = 0.65, 0.35
"""Of a core. A busier server has no room to catch up after a pause, so it doubles the period."""
STRAINED_UPDATES, CALM_UPDATES = 2, 4
"""In a row, before the period is doubled or halved."""
CREEP_NS = 500_000
"""At each update, so much more of a lasting lag is put down to the network."""


def usual_period_ns(receivers: int, crowded: bool = False) -> int:
    return max(LEAST_PERIOD_NS if crowded else USUAL_NS, min(receivers * STREAM_NS, SLOWEST_NS))


class Pacer:
    def __init__(self, receivers: int) -> None:
        self.period_ns = usual_period_ns(receivers)
        self.longest_ns = self.period_ns  # that an agent may still be using
        self._network_ns = self._strained = self._calm = self._published = 0

    def update(self, receivers: int, published: int, lag_ns: int, cpu_share: float) -> bool:
        """Call it twice a second, with the batches' age when they are read. True for a change."""
        crowded, self._published = published - self._published > CROWDED_POSITIONS, published
        usual_ns, before_ns = usual_period_ns(receivers, crowded), self.period_ns
        self._network_ns = min(lag_ns, self._network_ns + CREEP_NS)
        queued_ns = lag_ns - self._network_ns
        behind, busy = queued_ns > 2 * before_ns, cpu_share > BUSY_SHARE
        # Beyond twice the usual period, the messages are too little of the work to be worth it.
        may_halve = cpu_share < IDLE_SHARE or before_ns > 2 * usual_ns
        self._strained = self._strained + 1 if behind or busy else 0
        self._calm = self._calm + 1 if queued_ns < before_ns and may_halve else 0
        if self._strained >= STRAINED_UPDATES and behind:
            self.period_ns = 2 * before_ns
        elif self._calm >= CALM_UPDATES:
            self.period_ns, self._calm = max(before_ns // 2, 2 * usual_ns * busy), 0
        elif self._strained >= STRAINED_UPDATES:
            self.period_ns = max(before_ns, 2 * usual_ns)
        elif before_ns == USUAL_NS:
            self.period_ns = usual_ns
        self.period_ns = min(max(self.period_ns, usual_ns), SLOWEST_NS)
        self.longest_ns = max(before_ns, self.period_ns)
        return self.period_ns != before_ns
