"""All that locates with one bundle: the head, the tracker, and the watchers of their quality."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from cirloc_central.changes.newcomers import Newcomers
from cirloc_central.clocks.doubt import with_doubt
from cirloc_central.clocks.live import LiveClocks
from cirloc_central.joining.locator import NO_MODEL, REFERENCE_TAG, Located
from cirloc_central.locating.drift import Drift
from cirloc_central.locating.fusion import Fuser
from cirloc_central.locating.misfit import Misfit
from cirloc_central.locating.tracking import Tracker
from cirloc_central.locating.unlocated import Unlocated
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import LOCATED, TOO_FEW, Bursts
from cirloc_shared.site import Site
from cirloc_shared.status import Alarm
from cirloc_shared.timebase import LIGHT_M_PER_S

MOSTLY_WORKING = 0.8
"""With a smaller share of the receivers, poor fixes say nothing about the hall."""
HEARD_DECAY = 0.7  # of the counts of heard bursts, at each update
NEIGHBOURS = 24
"""A burst waits for so many receivers around each that heard it. The head uses 16 links."""


class Pipeline:
    """Making one runs the head's test vectors."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        self.manifest = manifest
        self.names = manifest.site.names
        self.index = {name: index for index, name in enumerate(self.names)}
        self.neighbours = _neighbours(manifest.site)
        self.drift, self.tracker = Drift(manifest), Tracker(manifest)
        self.newcomers = Newcomers(manifest)
        self.drift.left_out |= self.newcomers.receivers
        self._misfit, self._unlocated = Misfit(manifest), Unlocated(manifest.site)
        self._fuser = None if manifest.head == "none" else Fuser(bundle)
        self.clocks = LiveClocks(manifest) if manifest.site.radio.clocks == "free" else None
        self._heard, self._bursts = np.zeros(len(self.names)), 0.0  # of late

    def locate(self, bursts: Bursts, working: float | None) -> Located:
        """`working` is the share of the receivers that keep up; None after a burst's first try."""
        reason = np.full(len(bursts), LOCATED if self._fuser else NO_MODEL, np.uint8)
        reference = (self.drift.tags[:, None] == bursts.tag).any(axis=0)
        reason[reference] = REFERENCE_TAG
        if working is not None:
            self._heard += np.bincount(bursts.receiver[bursts.heard], minlength=len(self.names))
            self._bursts += len(bursts)
        if self.clocks:
            bursts, doubt_m = self.clocks.synchronise(bursts, reference, working is not None)
        if working is not None and reference.any():
            self.drift.observe(bursts[reference])
        if working is not None and self.newcomers.waiting:
            self.newcomers.observe(bursts)
        if self._fuser is None:
            return Located(reason, bursts[:0], None)
        if left_out := np.count_nonzero(self.drift.left_out):
            bursts = bursts.without(self.drift.left_out[bursts.receiver])
        few = bursts.links() < self.manifest.min_receivers
        reason[few & ~reference] = TOO_FEW
        tag, rows, fixes = bursts.tag, np.flatnonzero(reason == LOCATED), None
        bursts = bursts if len(rows) == len(bursts) else bursts[rows]
        if len(rows):
            if self.clocks:  # they have taken in any drift
                fixes = with_doubt(self._fuser(bursts, 0.0), doubt_m[rows])
            else:
                fixes = self._fuser(bursts, self.drift.drift_m / LIGHT_M_PER_S)
            reason[rows] = fixes.refusal
            if fixes.refusal.any():
                bursts, fixes = bursts[fixes.located], fixes[fixes.located]
        if working is not None and (refused := (reason != LOCATED) & ~reference).any():
            self._unlocated.note_refused(tag[refused], reason[refused])
        if fixes is None or not len(bursts):
            return Located(reason, bursts, None)
        self._unlocated.note_located(bursts.tag)
        if working is not None and working - left_out / len(self.names) >= MOSTLY_WORKING:
            self._misfit.observe(bursts.tag, fixes)
        return Located(reason, bursts, fixes)

    def update(self, working: float, now_s: float) -> None:
        """Let the watchers act, about twice a second. `working` is the share of sound receivers."""
        disturbed = self.drift.update(now_s, listening=working >= 0.5)
        self._misfit.update(0.0 if disturbed or working < MOSTLY_WORKING else working)
        self._unlocated.update(now_s)
        if self.clocks:
            self.clocks.update(now_s)
        if self._bursts > 100:
            self._heard *= HEARD_DECAY
            self._bursts *= HEARD_DECAY

    def forget(self, tag: int) -> None:
        for holder in (self.tracker, self._misfit, self._unlocated):
            holder.forget(tag)

    def heard_share(self, receiver: str) -> float:
        return float(self._heard[self.index[receiver]] / max(self._bursts, 1))

    def alarms(self, now_s: float, addresses: Mapping[int, str] = {}) -> Iterator[Alarm]:
        yield from self.drift.alarms(now_s)
        yield from self._misfit.alarms()
        yield from self._unlocated.alarms(addresses)


def _neighbours(site: Site) -> NDArray[np.int16]:
    """[receiver, any]: the nearest receivers to each; all, if their places are not known."""
    count, places = len(site.receivers), site.positions
    if places is None:
        return np.tile(np.arange(count, dtype=np.int16), (count, 1))
    apart_m = np.linalg.norm(places[:, None] - places, axis=2)
    return np.ascontiguousarray(apart_m.argsort(axis=1)[:, :NEIGHBOURS], np.int16)
