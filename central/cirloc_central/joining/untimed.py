"""Times for the batches of an agent of release 0.1.0, which does not know the server's clock."""

from cirloc_central.joining.timeline import Stamp, Timeline
from cirloc_shared.epochs import Epochs
from cirloc_shared.timebase import RadioClock

LONGEST_DELAY_NS = 10_000_000_000
"""A stream that seems to be held up for longer has had its clock set back instead."""
PATIENCE_NS = 60_000_000_000
"""So has one that has not had a single prompt batch for so long."""


class UntimedStream:
    """The server follows the agent's counter in its stead, allowing for any delay on the way."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._epochs: Epochs | None = None

    def stamp(self, counter: int, latest_ns: int, live: bool) -> Stamp:
        """`latest_ns` is when the watermark would have been read had the batch taken no time."""
        if self._epochs is None or self._epochs.trusted is None:
            when_ns = self._explained(self._timeline.radio_clock(latest_ns), counter, latest_ns)
            if live:
                start = RadioClock(self._timeline.base, counter, when_ns)
                self._epochs = Epochs(start.base, PATIENCE_NS, start)
            return Stamp(counter, when_ns, False)
        clock = self._epochs.trusted.clock
        if not live:
            return Stamp(counter, self._explained(clock, counter, latest_ns), False)
        since_ns = min(max(clock.host_ns, latest_ns - LONGEST_DELAY_NS), latest_ns)
        epoch = self._epochs.observe(counter, since_ns, latest_ns)
        return Stamp(counter, epoch.clock.host_ns, epoch is not self._epochs.trusted)

    @staticmethod
    def _explained(clock: RadioClock | None, counter: int, latest_ns: int) -> int:
        """The watermark's time by `clock`, if a delay can explain that; else `latest_ns`."""
        if clock is None:
            return latest_ns
        when_ns = clock.when_ns(clock.base.unwrap_before(counter, clock.at(latest_ns)))
        return when_ns if 0 <= latest_ns - when_ns < LONGEST_DELAY_NS else latest_ns
