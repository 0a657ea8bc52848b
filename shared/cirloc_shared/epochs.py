"""Follows one receiver's counter against a host's monotonic clock, and notices when it steps."""

from dataclasses import dataclass

from cirloc_shared.timebase import RadioClock, TimeBase

STEP_NS = 20_000_000
"""A watermark that is this much earlier or later than can be explained has stepped."""
SETTLE_NS = 2_000_000_000
"""A step is believed once the counter has run steadily from it for so long."""
DRIFT = 100e-6
"""How far the rates of two crystals may differ."""
FIRST_EPOCH, MOST_UNSETTLED = 1, 3
CREEP = 5 * DRIFT
"""How fast a counter that falls behind the host's clock is followed."""


@dataclass(frozen=True, slots=True)
class Epoch:
    """A stretch of time through which a counter ran steadily."""

    number: int
    began_ns: int
    clock: RadioClock  # its `ticks` are the latest watermark, unwrapped


class Epochs:
    """A watermark that does not fit the trusted epoch begins a new one, which is in doubt at first.

    If the watermarks return to the trusted epoch before the new one has settled, it was a blip.
    A delay is never a step, because each watermark comes with the span in which it was read.
    Delays end, though: watermarks that have all been late for `patience_ns` have stepped back,
    unless the span is so long that the host itself is being held up.
    """

    def __init__(
        self, base: TimeBase, patience_ns: int = SETTLE_NS, trusted: RadioClock | None = None
    ) -> None:
        self.trusted = Epoch(0, trusted.host_ns, trusted) if trusted else None
        self._base, self._patience_ns, self._count = base, patience_ns, 0
        self._late_since_ns: int | None = None
        self._unsettled: list[Epoch] = []  # since the trusted one was last seen; the latest last

    def known(self) -> list[Epoch]:
        """The trusted epoch and any since, in the order in which they were last seen."""
        return [self.trusted, *self._unsettled] if self.trusted else []

    def observe(self, watermark: int, since_ns: int, now_ns: int) -> Epoch:
        """The epoch of a watermark that came between two readings of the host's clock.

        The result is in doubt unless it is `trusted`.
        """
        late_since_ns = now_ns if self._late_since_ns is None else self._late_since_ns
        if now_ns - late_since_ns > self._patience_ns > 4 * (now_ns - since_ns):
            since_ns = now_ns
        epoch = self._fitting(watermark, since_ns, now_ns)
        if epoch is None:
            self._count += 1
            epoch = Epoch(self._count, now_ns, RadioClock(self._base, watermark, now_ns))
        prompt = now_ns - epoch.clock.host_ns <= STEP_NS
        self._late_since_ns = None if prompt else late_since_ns
        settled = prompt and now_ns - epoch.began_ns >= SETTLE_NS
        if settled or self.trusted is None or epoch.number == self.trusted.number:
            self.trusted, self._unsettled = epoch, []
        else:
            others = [each for each in self._unsettled if each.number != epoch.number]
            self._unsettled = [*others, epoch][-MOST_UNSETTLED:]
        return epoch

    def _fitting(self, watermark: int, since_ns: int, now_ns: int) -> Epoch | None:
        """The epoch that needs no delay to explain the watermark, or else the latest that can."""
        known = self.known()[::-1]
        fitting = [fit for e in known if (fit := self._continued(e, watermark, since_ns, now_ns))]
        return min(fitting, key=lambda fit: now_ns - fit.clock.host_ns > STEP_NS, default=None)

    def _continued(self, epoch: Epoch, watermark: int, since_ns: int, now_ns: int) -> Epoch | None:
        clock = epoch.clock
        ticks = self._base.unwrap_before(watermark, clock.at(now_ns))
        when_ns = clock.when_ns(ticks)
        allowed_ns = STEP_NS + DRIFT * (now_ns - clock.host_ns)
        if not since_ns - allowed_ns <= when_ns <= now_ns + allowed_ns:
            return None
        # Delays only ever make a watermark look old, so the least delayed one is the truest.
        when_ns = min(now_ns, when_ns + round(CREEP * max(0, when_ns - clock.host_ns)))
        return Epoch(epoch.number, epoch.began_ns, RadioClock(self._base, ticks, when_ns))
