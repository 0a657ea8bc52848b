"""Follows each receiver's timing offset from the reference tags' first paths."""

from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import Manifest
from cirloc_shared.calibration import nan_median, receiver_effects
from cirloc_shared.columns import Bursts
from cirloc_shared.status import Alarm
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase

LEAST_BURSTS, MOST_BURSTS = 8, 1024  # of all reference tags, for one update
DEAD_BAND_M = 0.05
"""A smaller change is not applied, so that noise on the reference tags never reaches positions."""
STEP_M = 25e-9 * LIGHT_M_PER_S
"""Temperature cannot move an offset so far between two updates: the receiver was replaced."""
STEADY_UPDATES, STEADY_M = 6, 0.5  # what a replaced receiver must show to be trusted again
MOVED_M = 0.25  # the median receiver's change, for a tag that has moved
MISPLACED_M = 1.5  # one receiver's disagreement between the reference tags
NOTICE_S = 3600.0


class Drift:
    """Compares arrivals with the survey's baseline or, before a survey, with the coordinates."""

    def __init__(self, manifest: Manifest) -> None:
        site = self._site = manifest.site
        self._base, self._offset_s = TimeBase.of(site.radio), manifest.calibration.offsets(site)
        self._expected_m = manifest.calibration.baselines(site)  # [reference tag, receiver]
        self._surveyed = bool(manifest.calibration.baseline_m)
        if manifest.head == "none" and site.positions is not None and site.reference_tags:
            places = np.array([tag.position for tag in site.reference_tags])
            self._expected_m = np.linalg.norm(places[:, None] - site.positions, axis=2)
        if manifest.preparation.kind == "paper":  # its t_CIR is a window's start, not an arrival
            self._expected_m[:] = np.nan
        self.tags = np.array([tag.id for tag in site.reference_tags], np.uint32)
        self.drift_m = np.zeros(len(site.receivers))
        self.left_out = np.zeros(len(site.receivers), bool)
        self.residual_m = np.full(len(site.receivers), np.nan)
        self._moved = np.zeros(len(self.tags), bool)
        self._recalibrated_s: dict[str, float] = {}
        self._bursts: list[Bursts] = []
        self._estimates: deque[NDArray[np.float64]] = deque(maxlen=STEADY_UPDATES)

    def observe(self, bursts: Bursts) -> None:
        """Take in bursts of reference tags."""
        if sum(map(len, self._bursts)) < MOST_BURSTS:
            self._bursts.append(bursts[:MOST_BURSTS])

    def update(self, now_s: float) -> bool:
        """Act on what has been observed, once it is enough. Call it about twice a second.

        The result says whether the offsets in use since the last update were far off.
        """
        if sum(map(len, self._bursts)) < LEAST_BURSTS * max(1, len(self.tags) // 2):
            return False
        bursts, self._bursts = Bursts.concatenate(self._bursts).dense(len(self.drift_m)), []
        arrival_m = self._base.relative_m(bursts.t_cir, bursts.heard, self._offset_s)
        change_m = np.where(bursts.heard, arrival_m, np.nan) - self.drift_m
        by_tag = np.full_like(self._expected_m, np.nan)
        scatter = np.full_like(change_m, np.nan)
        for k in np.flatnonzero(np.isin(self.tags, bursts.tag)):
            rows = bursts.tag == self.tags[k]
            values = change_m[rows] - self._expected_m[k]
            by_tag[k] = receiver_effects(values)
            scatter[rows] = _centred(values - by_tag[k])
        self._find_moved(by_tag)
        trusted = by_tag[~self._moved]
        change = receiver_effects(trusted)
        misfit = np.abs(_centred((trusted if self._surveyed else by_tag) - change))
        self.residual_m = np.fmax.reduce(misfit, axis=0, initial=np.nan)
        count = np.maximum(np.isfinite(scatter).sum(axis=0), 1)
        error_m = 2 * nan_median(np.abs(scatter), 0) / np.sqrt(count)
        self._apply(np.where(count >= 3, change, np.nan), error_m, now_s)
        return bool(np.any(np.abs(change) > MOVED_M))

    def _find_moved(self, by_tag: NDArray[np.float64]) -> None:
        """A tag has moved if most receivers see a change that no other tag confirms."""
        if not self._surveyed:
            return
        for k in np.flatnonzero(np.isfinite(by_tag).sum(axis=1) >= 3):
            # Its own row would compare it with itself; zero there compares it with no change.
            others = np.where(np.arange(len(by_tag))[:, None] == k, 0, by_tag)
            self._moved[k] = not np.any(nan_median(abs(_centred(by_tag[k] - others)), 1) < MOVED_M)

    def _apply(
        self, change: NDArray[np.float64], error_m: NDArray[np.float64], now_s: float
    ) -> None:
        self._estimates.append(self.drift_m + change)
        # A large change is applied at once, and a small one when three updates in a row show it.
        band_m, latest = (
            np.maximum(DEAD_BAND_M, 4 * error_m),
            list(self._estimates)[-3:] - self.drift_m,
        )
        large = np.abs(change) > 3 * band_m
        lasting = ((latest > band_m).sum(axis=0) == 3) | ((latest < -band_m).sum(axis=0) == 3)
        step_m = np.select([large, lasting], [change, latest.mean(axis=0)])
        if self._surveyed:
            steady = np.ptp(self._estimates, axis=0) < STEADY_M
            steady &= len(self._estimates) == STEADY_UPDATES
            stepped, misplaced = np.abs(change) > STEP_M, self.residual_m > MISPLACED_M
            for index in np.flatnonzero(stepped & steady & ~misplaced):
                self._recalibrated_s[self._site.names[index]] = now_s
            suspect = (stepped & ~steady) | misplaced
            self.left_out = np.where(np.isnan(change), self.left_out, suspect)
        self.drift_m = self.drift_m + np.where(self.left_out, 0, step_m)

    def alarms(self, now_s: float) -> Iterator[Alarm]:
        for tag in self.tags[self._moved]:
            message = "has moved or is blocked, and is not used to follow the drift"
            yield Alarm("reference tag", str(tag), f"reference tag {tag} {message}")
        for index, name in enumerate(self._site.names):
            if self.residual_m[index] > MISPLACED_M:
                message = "disagrees with the reference tags: swapped, moved or mis-surveyed?"
                yield Alarm("residual", name, f"receiver {name} {message}")
            if now_s - self._recalibrated_s.get(name, -np.inf) < NOTICE_S:
                message = "has jumped, as if it had been replaced, and is now recalibrated"
                yield Alarm("recalibrated", name, f"the timing of receiver {name} {message}")


def _centred(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values - nan_median(values, 1)[:, None]
