"""The site times that the beacons' bursts were given in the join. It does no I/O.

A receiver's records may come after the clocks have been followed through their time: in a backlog,
or over a slow link. If its clock was not known then, its beacons are looked up here. So its records
meet the others' in the join, even if site time has been found anew since.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_central.clocks.covariance import Floats, Rows
from cirloc_central.clocks.filter import HOST_ERROR_S
from cirloc_central.clocks.history import KEEP_S
from cirloc_shared.columns import Columns, Records
from cirloc_shared.site import Site
from cirloc_shared.timebase import Ticks, TimeBase, unwrap

NEAR_S = 0.025
"""Records of one burst lie so near by the hosts' clocks, and a beacon's next burst does not."""
REACH_S = 2.0
"""For so long, no crystal's rate takes it half the join's gate away from site time."""
TRIED, LEAST_AGREEING = 8, 3
"""So many of a receiver's beacons are looked up, and so many of them must give the same time."""
MOST_KEPT = 1000  # of each receiver's


@dataclass(frozen=True, slots=True)
class Heard(Columns):
    """One receiver's records of beacons."""

    tag: Rows  # [link], an index into the site's reference tags
    host_s: Floats  # [link]
    counter: NDArray[np.int64]  # [link]


class PlacedBeacons:
    def __init__(self, site: Site) -> None:
        self._base, self._slots = TimeBase.of(site.radio), round(KEEP_S / NEAR_S)
        self._tags = np.array([tag.id for tag in site.reference_tags], np.uint32)
        # [tag, slot], a ring with a slot for each NEAR_S of the hosts' time
        self._host_s = np.full((len(self._tags), self._slots), -np.inf)
        self._site_time = np.zeros(self._host_s.shape, np.int64)
        self._unplaced: dict[int, Heard] = {}  # by receiver

    def among(self, records: Records, watermark: int, host_s: float) -> Heard | None:
        """`records` are unwrapped as the watermark is, which was read at `host_s`."""
        rows, tag = np.nonzero(records.tag[:, None] == self._tags)
        if not len(rows):
            return None
        counter = records.t_cir[rows]
        return Heard(tag, host_s + (counter - watermark) / self._base.rate_hz, counter)

    def add(self, heard: Heard, shift: int) -> None:
        """These records have gone to the join with `shift` added to their counters."""
        at = heard.tag, self._slot(heard.host_s)
        self._host_s[at], self._site_time[at] = heard.host_s, heard.counter + shift

    def keep(self, receiver: int, heard: Heard) -> None:
        """These are of a clock that is not known."""
        before = self._unplaced.get(receiver, heard[:0])
        self._unplaced[receiver] = Heard.concatenate([before, heard])[-MOST_KEPT:]

    def site_time(self, host_s: float, receiver: int, counter: int) -> int | None:
        """That of one counter, by the receiver's kept beacons around it; None if they show none."""
        if (own := self._unplaced.get(receiver)) is None:
            return None
        base, before_s = self._base, host_s - own.host_s
        rows = np.argsort(np.abs(before_s))[:TRIED]
        own, before_s = own[rows], before_s[rows]
        ahead = unwrap(counter - own.counter, 0, base.bits)
        usable = np.abs(before_s) < REACH_S
        usable &= np.abs(ahead / base.rate_hz - before_s) < HOST_ERROR_S  # no restart is between
        at = own.tag[:, None], self._slot(own.host_s[:, None] + [-NEAR_S, 0, NEAR_S])
        found = usable[:, None] & (np.abs(self._host_s[at] - own.host_s[:, None]) < NEAR_S)
        link, times = found.nonzero()[0], (self._site_time[at] + ahead[:, None])[found]
        agree = self.meet(times[:, None], times)
        support = (agree @ (link[:, None] == np.arange(TRIED))).sum(axis=1)  # of distinct links
        if support.max(initial=0) < LEAST_AGREEING:
            return None
        return int(times[support.argmax()]) & base.mask

    def meet(self, one: Ticks, other: Ticks) -> NDArray[np.bool_]:
        """Whether these site times are well within the join's gate of each other."""
        return np.asarray(np.abs(unwrap(one - other, 0, self._base.bits)) < self._base.gate // 2)

    def _slot(self, host_s: Floats) -> Rows:
        return np.asarray(host_s // NEAR_S % self._slots, np.intp)
