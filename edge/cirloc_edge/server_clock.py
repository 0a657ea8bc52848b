"""How the server's monotonic clock stands to the agent's, from pings (Cristian's method).

A ping that left at `sent`, was read at `server` and came back at `received` shows that

    server - received <= server's clock - agent's clock <= server - sent

however long it was held up. So a stall leaves the bounds as they were, and never moves a time.
"""

import math

from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.epochs import DRIFT

GOOD_NS, DOUBTFUL_NS = 15_000_000, 25_000_000
"""Errors of the estimate. The second is this clock's half of the 50 ms that UTC may be off."""
TRIES = 8
"""On a link that is too slow for a good estimate, batches begin after so many pings."""
PERIOD_NS, RETRY_NS = 5_000_000_000, 250_000_000


class ServerClock:
    def __init__(self) -> None:
        self.answers = 0
        self._low_ns, self._high_ns = -math.inf, math.inf
        self._answered_ns, self._asking = 0, False

    @property
    def ready(self) -> bool:
        return self._good or self.answers >= TRIES

    def ping(self, now_ns: int) -> pb.Ping | None:
        """The ping to send now, if one is due."""
        pause_ns = PERIOD_NS if self._good else RETRY_NS if self.ready else 0
        if self._asking or now_ns < self._answered_ns + pause_ns:
            return None
        self._asking = True
        return pb.Ping(agent_ns=now_ns)

    def pong(self, answer: pb.Ping, now_ns: int) -> None:
        low_ns, high_ns = answer.server_ns - now_ns, answer.server_ns - answer.agent_ns
        drifted_ns = DRIFT * (now_ns - self._answered_ns)
        self._low_ns = max(low_ns, self._low_ns - drifted_ns)
        self._high_ns = min(high_ns, self._high_ns + drifted_ns)
        if self._low_ns > self._high_ns:  # a host has been suspended
            self._low_ns, self._high_ns = low_ns, high_ns
        self._answered_ns, self._asking = now_ns, False
        self.answers += 1

    def convert(self, agent_ns: int) -> tuple[int, bool]:
        """The same moment on the server's clock, and whether that is in doubt."""
        error_ns = (self._high_ns - self._low_ns) / 2 + DRIFT * abs(agent_ns - self._answered_ns)
        return agent_ns + round((self._low_ns + self._high_ns) / 2), error_ns > DOUBTFUL_NS

    @property
    def _good(self) -> bool:
        return self._high_ns - self._low_ns <= 2 * GOOD_NS
