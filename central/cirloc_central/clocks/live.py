"""Gives joined bursts their exact site times on a server, and watches the clocks. No I/O."""

import math
from bisect import bisect_left, insort
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.clocks.covariance import Floats
from cirloc_central.clocks.filter import Beacon
from cirloc_central.clocks.history import KEEP_S, MOST_DOUBT_M, ClockHistory, Timed
from cirloc_central.clocks.paths import BeaconPaths
from cirloc_shared.bundle import Manifest
from cirloc_shared.calibration import nan_median
from cirloc_shared.columns import Bursts, Records
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import ClockStatus
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase

RUN_UP_S = 5.0
"""A filter that starts in the past runs through so many seconds of beacons before it is used."""
SETTLING_S = 2.0
"""For so long after the last late beacon, the live filter may still know less than a new one."""
GOOD_DOUBT_M = 0.07
"""A second filter is not worth its cost for clocks that are known so well."""
LEAST_BEACON_HZ, COUNTED_S = 2.0, 10.0
"""A receiver hears too few beacons if it has heard less than the first over about the second."""


def with_own_counter(records: Records) -> NDArray[Any]:
    """Latents that take each record's own t_CIR along through the join."""
    latents = records.latents
    both = np.empty(
        len(latents), [("own", np.int64), ("latents", latents.dtype, latents.shape[1:])]
    )
    both["own"], both["latents"] = records.t_cir, latents
    return both


class LiveClocks:
    """One filter takes the beacons as they come. If some come late, as in a backlog, a second
    filter goes through that time again, with all of its beacons."""

    def __init__(self, manifest: Manifest) -> None:
        if manifest.preparation.kind == "paper":
            raise CirlocError("this model's agents send no arrival times, which free clocks need")
        site = self._site = manifest.site
        self._base, self._calibration = TimeBase.of(site.radio), manifest.calibration
        self._tags = {tag.id: index for index, tag in enumerate(site.reference_tags)}
        self._live = self._new_history()
        self._log: list[Beacon] = []  # of the last KEEP_S, in the order of time
        self._late: ClockHistory | None = None  # the second filter ...
        self._late_since_s = (
            self._late_next_s
        ) = -math.inf  # ... and the span that it has been through
        self._last_late_s = -math.inf
        count = len(site.receivers)
        self.beacon_hz = np.zeros(count)  # [receiver], as are the next two
        self.rate_ppm, self.error_m = np.full(count, np.nan), np.full(count, np.nan)
        self._heard, self._counted, self._counted_s = np.zeros(count), np.zeros(count), 0.0
        self._updated_s = self._beacon_s = math.inf

    def synchronise(
        self, joined: Bursts, reference: NDArray[np.bool_], first_try: bool
    ) -> tuple[Bursts, NDArray[np.float32]]:
        """The bursts without the links whose clock is not known, and [burst, receiver] doubts.

        `joined` is in rough site time and in its order, with latents from `with_own_counter`.
        """
        own, heard = joined.latents["own"], joined.heard
        host_s = joined.t_cir[np.arange(len(joined)), heard.argmax(axis=1)] / self._base.rate_hz
        for row in np.flatnonzero(reference):
            receiver = joined.receiver[row, heard[row]].astype(np.intp)
            tag = self._tags[int(joined.tag[row])]
            self._add(Beacon(tag, float(host_s[row]), receiver, own[row, heard[row]]))
        timed = self._live(host_s, joined.receiver, own, heard)
        late = ~reference & (host_s < self._last_late_s + SETTLING_S)
        known, links = timed.known.sum(axis=1), joined.links()
        late &= (known < links) | (timed.doubt_m.max(axis=1) > GOOD_DOUBT_M)
        if first_try:  # live bursts wait for the second filter only if they must
            late &= 2 * known <= links
        if late.any():
            history = self._gone_through(host_s[late].min(), host_s[late].max())
            again = history(host_s[late], joined.receiver[late], own[late], heard[late])
            better = _worth(again) > _worth(timed[late])
            rows = np.flatnonzero(late)[better]
            for name in timed.names():
                getattr(timed, name)[rows] = getattr(again, name)[better]
        doubt_m = np.zeros((len(joined), len(self._heard)), np.float32)
        doubt_m.ravel()[joined.dense_index(len(self._heard))[heard]] = timed.doubt_m[heard]
        bursts = Bursts(joined.tag, joined.receiver, timed.t_cir, joined.latents["latents"], heard)
        return bursts.without(~timed.known), doubt_m

    def take_over(self, earlier: "LiveClocks") -> None:
        """Start from the beacons that the bundle before has had, if they mean the same here."""
        if earlier._log and (earlier._site.names, earlier._tags) == (self._site.names, self._tags):
            self._log = earlier._log.copy()
            for beacon in self._log[self._from(self._log[-1].host_s - RUN_UP_S) :]:
                self._follow(self._live, beacon)

    def update(self, now_s: float) -> None:
        """Bring the figures up to date, about twice a second."""
        elapsed_s, self._updated_s = max(0.0, now_s - self._updated_s), now_s
        if self._heard.any():
            self._beacon_s = now_s
        if elapsed_s and math.isfinite(self._beacon_s):
            kept = math.exp(-elapsed_s / COUNTED_S)
            self._counted = kept * self._counted + self._heard
            self._counted_s = kept * self._counted_s + elapsed_s
            self.beacon_hz = self._counted / self._counted_s
        self._heard[:] = 0
        if latest := self._live.latest:
            # On average, a burst comes half a period after a beacon.
            half_s = 0.5 / max(self.beacon_hz.max(), 1.0)
            self.error_m = self._live.doubt_m(max(half_s, now_s - self._beacon_s))
            rate = np.where(self.known, latest.state[:, 1], np.nan) / LIGHT_M_PER_S * 1e6
            self.rate_ppm = rate - nan_median(rate[None], 1)

    @property
    def known(self) -> NDArray[np.bool_]:
        """[receiver]"""
        return self.error_m < MOST_DOUBT_M

    def status(self, receiver: int) -> ClockStatus:
        if not self.known[receiver]:
            return ClockStatus(None, None, float(self.beacon_hz[receiver]))
        error_ns = self.error_m[receiver] / LIGHT_M_PER_S * 1e9
        return ClockStatus(
            *map(float, (self.rate_ppm[receiver], error_ns, self.beacon_hz[receiver]))
        )

    def _add(self, beacon: Beacon) -> None:
        log, latest = self._log, self._live.latest
        gate_s, was_new = self._base.gate_s, True
        for at in range(self._from(beacon.host_s - gate_s), self._from(beacon.host_s + gate_s)):
            if log[at].tag == beacon.tag:
                new = ~np.isin(beacon.receiver, log[at].receiver)
                if not new.any():
                    return
                receiver = np.append(log[at].receiver, beacon.receiver[new])
                counter = np.append(log[at].counter, beacon.counter[new])
                log[at], was_new = log[at]._replace(receiver=receiver, counter=counter), False
        if was_new:
            insort(log, beacon, key=_host_s)
        if was_new and not (latest and beacon.host_s < latest.host_s):
            self._follow(self._live, beacon)
            self._heard[beacon.receiver] += len(beacon.receiver) > 1
            del log[: self._from(beacon.host_s - KEEP_S)]
        else:
            self._last_late_s = max(self._last_late_s, beacon.host_s)
        if beacon.host_s < self._late_next_s:
            self._late = None

    def _gone_through(self, since_s: float, until_s: float) -> ClockHistory:
        if not (self._late and self._late_since_s <= since_s < self._late_next_s + RUN_UP_S):
            self._late, self._late_since_s = self._new_history(), since_s
            self._late_next_s = since_s - RUN_UP_S
        for beacon in self._log[self._from(self._late_next_s) : self._from(until_s)]:
            self._follow(self._late, beacon)
        self._late_next_s = max(self._late_next_s, until_s)
        return self._late

    def _from(self, host_s: float) -> int:
        return bisect_left(self._log, host_s, key=_host_s)

    def _new_history(self) -> ClockHistory:
        return ClockHistory(self._base, BeaconPaths.of(self._site, self._calibration), KEEP_S)

    @staticmethod
    def _follow(history: ClockHistory, beacon: Beacon) -> None:
        if len(beacon.receiver) > 1:
            history.add(beacon)


def _worth(timed: Timed) -> Floats:
    """[burst]: more links are better, and of as many, those with less doubt."""
    return np.asarray(timed.known.sum(axis=1) - timed.doubt_m.mean(axis=1) / MOST_DOUBT_M)


def _host_s(beacon: Beacon) -> float:
    return beacon.host_s
