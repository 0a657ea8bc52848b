"""Maps the receivers' counters to site time, and site time to the server's clock. No I/O.

*Site time* is in fine ticks, and runs on through wraps and resets of the radio's clock:

    site time = counter + shift + a whole number of wraps
    server's clock = origin + site time / rate

A `Clock` is one such mapping. Each batch says when its watermark was read, and is placed on the
clock that agrees with it. So the receivers of a wired site share a clock, a reset gives a new one,
and a backlog finds the clock of its own day. How long a batch took to arrive plays no part.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.epochs import CREEP
from cirloc_shared.timebase import RadioClock, TimeBase, unwrap

SAME_CLOCK_NS = 10_000_000
"""A batch that is off by less is on that clock, so that UTC does not jitter between receivers."""
SAME_SHIFT_NS = 800_000_000
"""A new clock this near to another has the same counters, seen with a delay, so they must join."""
AGREE_NS = 30_000_000
WILD_NS = 100_000_000
"""A receiver agrees with the site's clock within the first; beyond the second, it is wild."""
RECENT_NS = 1_000_000_000
MAX_CLOCKS = 64
KEEP_SURE_NS = 600_000_000_000
"""A clock that a receiver was sure of outlasts the others by so much, for the sake of backlogs."""
QUORUM = 3
"""So many receivers can locate a burst among themselves."""


class Trust(IntEnum):
    """How far a batch's time can be believed. A burst takes its time from its best link."""

    AGREED = 0  # its agent is sure of it, and it is on the site's clock
    UNOPPOSED = 1  # its agent is sure of it, and the site's clock of that time is not known
    OUTVOTED = 2  # its agent is sure of it, but most receivers disagree
    UNSURE = 3


class Stamp(NamedTuple):
    """A receiver's counter, and when it read so on the server's clock."""

    counter: int
    when_ns: int
    in_doubt: bool


@dataclass(slots=True, eq=False)
class Clock:
    shift: int
    origin_ns: int
    followed_ns: int  # when the origin last moved
    kept_ns: int = 0  # the clock with the least is the first to be forgotten


class Placed(NamedTuple):
    clock: Clock
    time: int  # the stamp's site time
    trust: Trust


class Timeline:
    def __init__(self, base: TimeBase) -> None:
        self.base = base
        self._per_ns = base.rate_hz * 1e-9
        self._clocks: list[Clock] = []
        self._site: Clock | None = None  # that of the median receiver
        self._site_since_ns = self._confirmed_ns = 0  # the first and the last vote for it
        self._latest: dict[str, tuple[Clock, Stamp]] = {}  # of each receiver's live batches
        self._doubted_ns: dict[str, int] = {}  # by receiver, its latest stamp that was in doubt
        self._elected_ns = 0

    def place(self, receiver: str, stamp: Stamp, live: bool, now_ns: int) -> Placed:
        before = self._latest.get(receiver)
        clock, time = self._clock_of(stamp, before[0] if before else None, now_ns)
        clock.kept_ns = max(clock.kept_ns, now_ns + KEEP_SURE_NS * (not stamp.in_doubt))
        if live:
            self._latest[receiver] = clock, stamp
            if stamp.in_doubt:
                self._doubted_ns[receiver] = stamp.when_ns
        changed = live and not (before and before[0] is clock)
        changed |= bool(live and before and before[1].in_doubt != stamp.in_doubt)
        if changed or self._site is None or now_ns > self._elected_ns + RECENT_NS // 4:
            self._elect(clock, now_ns)
        if stamp.in_doubt:
            return Placed(clock, time, Trust.UNSURE)
        if clock is self._site or abs(self._off_site_ns(clock)) <= AGREE_NS:
            return Placed(clock, time, Trust.AGREED)
        outvoted = live and self._site_since_ns <= stamp.when_ns < self._confirmed_ns + RECENT_NS
        return Placed(clock, time, Trust.OUTVOTED if outvoted else Trust.UNOPPOSED)

    def site_time(self, when_ns: int) -> int | None:
        """None until a receiver has been heard."""
        return self._expected(self._site, when_ns) if self._site else None

    def radio_clock(self, when_ns: int) -> RadioClock | None:
        """What the site's counter reads around that time."""
        if self._site is None:
            return None
        return RadioClock(
            self.base, self._expected(self._site, when_ns) - self._site.shift, when_ns
        )

    def is_wild(self, receiver: str) -> bool:
        latest = self._latest.get(receiver)
        return latest is not None and abs(self._off_site_ns(latest[0])) > WILD_NS

    def overruled(
        self, counter: NDArray[np.int64], when_ns: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """Which bursts are on a wild clock, at a time when a quorum was still on the site's.

        That quorum has heard the same bursts under other counters, and they must be fused once.
        Datagrams that were held up at all receivers alike leave no such quorum, and are kept.
        """
        steady_ns = [
            (self._doubted_ns.get(receiver, -RECENT_NS) + RECENT_NS, stamp.when_ns)
            for receiver, (clock, stamp) in self._latest.items()
            if not stamp.in_doubt and abs(self._off_site_ns(clock)) <= AGREE_NS
        ]
        if self._site is None or len(steady_ns) < QUORUM:
            return np.zeros(len(counter), bool)
        since_ns, until_ns = np.array(steady_ns).T[..., None]  # [receiver, 1]
        steady = ((since_ns <= when_ns) & (when_ns <= until_ns)).sum(axis=0)
        expected = ((when_ns - self._site.origin_ns) * self._per_ns).astype(np.int64)
        off_ns = unwrap(counter + self._site.shift - expected, 0, self.base.bits) / self._per_ns
        meanwhile = (self._site_since_ns <= when_ns) & (steady >= QUORUM)
        return np.asarray(meanwhile & (np.abs(off_ns) > WILD_NS))

    def _clock_of(self, stamp: Stamp, likely: Clock | None, now_ns: int) -> tuple[Clock, int]:
        """The clock that agrees with `stamp`, made if need be, and the stamp's site time."""
        if not self._clocks:
            self._clocks.append(Clock(-stamp.counter & self.base.mask, stamp.when_ns, now_ns))
        clock = likely if likely and likely.kept_ns else self._clocks[0]
        time, late_ns = self._read(clock, stamp)
        if abs(late_ns) > SAME_CLOCK_NS:
            clock = min(self._clocks, key=lambda each: abs(self._read(each, stamp)[1]))
            time, late_ns = self._read(clock, stamp)
        if abs(late_ns) <= SAME_CLOCK_NS:
            most_ns = round(2 * CREEP * (now_ns - clock.followed_ns))
            clock.origin_ns += max(-most_ns, min(late_ns, most_ns))
            clock.followed_ns = now_ns
            return clock, time
        if abs(late_ns) <= SAME_SHIFT_NS or self.base.free_clocks:  # those come in site time
            clock = Clock(clock.shift, clock.origin_ns + late_ns, now_ns)
        else:  # a reset: site time goes on from where the site's clock has it
            site = self._site or clock
            time = self._expected(site, stamp.when_ns)
            clock = Clock((time - stamp.counter) & self.base.mask, site.origin_ns, now_ns)
        if len(self._clocks) >= MAX_CLOCKS:
            stale = min(self._clocks, key=lambda each: (each is self._site, each.kept_ns))
            self._clocks.remove(stale)
            stale.kept_ns = 0
        self._clocks.append(clock)
        return clock, time

    def _elect(self, fallback: Clock, now_ns: int) -> None:
        """The site's clock is the median receiver's, among those that are sure if enough are."""
        self._elected_ns, self._site = now_ns, self._site or fallback
        recent = [each for each in self._latest.values() if each[1].when_ns > now_ns - RECENT_NS]
        sure, least = (
            [each for each in recent if not each[1].in_doubt],
            min(QUORUM, len(self._latest)),
        )
        voters = sure if len(sure) >= least else recent
        if voters and len(voters) >= least:
            # A tie goes to the clock that is nearer to the present one.
            voters.sort(key=lambda each: abs(self._off_site_ns(each[0])))
            clock, stamp = voters[(len(voters) - 1) // 2]
            if abs(self._off_site_ns(clock)) > AGREE_NS:
                self._site_since_ns = stamp.when_ns
            self._site, self._confirmed_ns = clock, stamp.when_ns

    def _expected(self, clock: Clock, when_ns: int) -> int:
        return round((when_ns - clock.origin_ns) * self._per_ns)

    def _read(self, clock: Clock, stamp: Stamp) -> tuple[int, int]:
        """The site time of `stamp` by `clock`, and by how many ns the stamp is later than that."""
        expected = self._expected(clock, stamp.when_ns)
        time = unwrap(stamp.counter + clock.shift, expected, self.base.bits)
        return time, round((expected - time) / self._per_ns)

    def _off_site_ns(self, clock: Clock) -> int:
        if self._site is None or clock is self._site:
            return 0
        return self._read(self._site, Stamp(-clock.shift, clock.origin_ns, False))[1]
