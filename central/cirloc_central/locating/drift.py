"""Follows each receiver's timing offset from the reference tags' first paths.

Drift moves all the paths of a receiver alike. A rack or a person in the way changes only some, each
by another amount. So a receiver's offset follows only what most of its paths agree on.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.reference_paths import (
    MOST_BURSTS,
    NEEDED_PERIOD_S,
    Levels,
    TagArrivals,
    centred,
)
from cirloc_shared.bundle import Manifest
from cirloc_shared.calibration import nan_median, receiver_effects
from cirloc_shared.columns import Bursts
from cirloc_shared.status import Alarm
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase

Metres = NDArray[np.float64]

DEAD_BAND_M = 0.05
"""A smaller change is not applied, so that noise on the reference tags never reaches positions."""
SIGMAS = 4  # nor is one within so many standard errors
SMALL_M = 0.25
"""Paths that differ by less agree. A change beyond it is sudden, and needs two paths to show it."""
LASTING_UPDATES = 3  # in a row, that must show a small change
STEP_M = 25e-9 * LIGHT_M_PER_S
"""Temperature cannot move an offset so far between two updates: the receiver was replaced."""
STEADY_UPDATES, STEADY_M = 6, 0.5  # what a replaced receiver must show to be trusted again
MISPLACED_M = 1.5  # most paths of a swapped or moved antenna are off by more
SHADOW_S = 20.0
"""Paths that are all late may be shadowed by someone beside the antenna, but not for longer."""
MOVED_S = 5.0
"""A tag that seems to have moved is not used, but raises its alarm only after so long."""
NOTICE_S = 3600.0
TAGS_AN_UPDATE = 16
"""With more reference tags, their levels are taken in turns, so that no update takes long."""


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
        receivers = len(site.receivers)
        self.tags = np.array([tag.id for tag in site.reference_tags], np.uint32)
        self.drift_m, self.left_out = np.zeros(receivers), np.zeros(receivers, bool)
        self.residual_m = np.full(receivers, np.nan)  # of each receiver's worst path
        self._arrivals = [TagArrivals(receivers) for _ in self.tags]
        self._moved, self._misplaced = np.zeros(len(self.tags), bool), np.zeros(receivers, bool)
        self._in_place_s = np.full(len(self.tags), np.nan)  # when it last seemed not to have moved
        self._fitted_s = np.full(receivers, np.nan)  # when most of its paths last fitted
        self._recalibrated_s: dict[str, float] = {}
        self._bursts: list[Bursts] = []
        self._rows: list[Levels] = []  # of the first tags, while the others wait for their turn
        self._estimates: deque[Metres] = deque(maxlen=STEADY_UPDATES)
        self._listened_s, self._updated_s = 0.0, np.inf

    def observe(self, bursts: Bursts) -> None:
        """Take in bursts of reference tags."""
        if sum(map(len, self._bursts)) < MOST_BURSTS * len(self.tags):
            self._bursts.append(bursts)

    def update(self, now_s: float, listening: bool = True) -> bool:
        """Act on what has been observed. Call it about twice a second.

        `listening` is false while too few receivers work for a tag's silence to mean anything.
        The result says whether the offsets in use since the last update were far off.
        """
        self._listened_s += max(0.0, now_s - self._updated_s) * listening
        self._updated_s = now_s
        self._sort_bursts()
        turn = self._arrivals[len(self._rows) :][:TAGS_AN_UPDATE]
        if not (self._rows or any(each.new for each in self._arrivals)):
            return False
        if any(each.is_due(self._listened_s) for each in turn):
            return False
        self._rows += [each.take(self.drift_m) for each in turn]
        if len(self._rows) < len(self._arrivals):
            return False
        level_m, error_m = (np.array(column) for column in zip(*self._rows, strict=True))
        self._rows = []
        if not self._surveyed:
            self._measure_delays(level_m)
            return False
        self._find_moved(level_m)
        self._in_place_s[~self._moved | np.isnan(self._in_place_s)] = now_s
        level_m, error_m = level_m[~self._moved], error_m[~self._moved]
        level_m = _aligned(level_m)
        return self._follow(Levels(level_m, error_m), now_s) if len(level_m) else False

    def alarms(self, now_s: float) -> Iterator[Alarm]:
        addresses = self._site.tag_addresses
        for k, number in enumerate(self.tags.tolist()):
            tag = addresses.get(number, str(number))
            problem = self._arrivals[k].problem(self._listened_s)
            if problem and np.isfinite(self._expected_m[k]).any():
                need = f"following the drift takes a burst every {NEEDED_PERIOD_S:g} s"
                yield Alarm("reference tag", tag, f"reference tag {tag} {problem}; {need}")
            elif self._moved[k] and now_s - self._in_place_s[k] > MOVED_S:
                message = "has moved or is blocked, and is not used to follow the drift"
                yield Alarm("reference tag", tag, f"reference tag {tag} {message}")
        for index, name in enumerate(self._site.names):
            if self._misplaced[index]:
                message = "disagrees with the reference tags: swapped, moved or mis-surveyed?"
                yield Alarm("residual", name, f"receiver {name} {message}")
            if now_s - self._recalibrated_s.get(name, -np.inf) < NOTICE_S:
                message = "has jumped, as if it had been replaced, and is now recalibrated"
                yield Alarm("recalibrated", name, f"the timing of receiver {name} {message}")

    def _sort_bursts(self) -> None:
        if not self._bursts:
            return
        bursts, self._bursts = Bursts.concatenate(self._bursts), []
        # A burst's time of sending is taken from its median receiver, so a fragment is of no use.
        bursts = bursts[bursts.links() >= 3]
        slot_m = self._base.relative_m(bursts.t_cir, bursts.heard, self._offset_s[bursts.receiver])
        arrival_m = np.full((len(bursts), len(self.drift_m)), np.nan, np.float32)
        arrival_m.ravel()[bursts.dense_index(len(self.drift_m))[bursts.heard]] = slot_m[
            bursts.heard
        ]
        for k in np.flatnonzero(np.isin(self.tags, bursts.tag)):
            late_m = arrival_m[bursts.tag == self.tags[k]] - self._expected_m[k]
            self._arrivals[k].add(late_m, self._listened_s)

    def _measure_delays(self, level_m: Metres) -> None:
        """Before a survey there are no positions to protect, and the whole delay is of interest."""
        level_m = _aligned(level_m)
        paths = np.isfinite(level_m).sum(axis=0)
        # Of four paths, two may well be blocked, and blocked paths are late.
        change_m = np.where(paths > 2, _ranked(level_m, (paths - 1) // 2), nan_median(level_m, 0))
        off_m = np.abs(level_m - change_m)
        self.residual_m = np.where(paths, np.fmax.reduce(off_m, axis=0), self.residual_m)
        self._misplaced = 2 * (off_m > MISPLACED_M).sum(axis=0) > paths
        self.drift_m = self.drift_m + np.nan_to_num(change_m)

    def _find_moved(self, level_m: Metres) -> None:
        """A tag has moved if most receivers see a change that no other tag confirms."""
        heard = np.isfinite(level_m).sum(axis=1) >= 3
        self._moved[heard] = False
        for k in np.flatnonzero(heard & ~_is_level(level_m)):
            paths = np.isfinite(level_m[k])
            others = np.delete(level_m[:, paths], k, axis=0)
            # A tag that shares only a few of its receivers can confirm nothing.
            others = others[2 * np.isfinite(others).sum(axis=1) > paths.sum()]
            self._moved[k] = not _is_level(level_m[k, paths] - others).any()

    def _follow(self, levels: Levels, now_s: float) -> bool:
        level_m, error_m = levels
        paths = np.isfinite(level_m).sum(axis=0)
        band_m = np.fmax(DEAD_BAND_M, SIGMAS * nan_median(error_m, 0))
        common_m = _least_of_most(level_m)
        stepped = np.abs(common_m) > STEP_M
        agreeing = (np.abs(level_m - common_m) < SMALL_M + SIGMAS * error_m).sum(axis=0)
        sudden = (np.abs(common_m) > np.maximum(SMALL_M, band_m)) & (2 * agreeing > paths)
        sudden &= (agreeing >= 2) | stepped
        # Otherwise, paths that have jumped are blocked, and the others show the slow drift.
        clear = np.abs(level_m) < np.maximum(SMALL_M, 2 * band_m)
        change_m = np.where(sudden, common_m, _least_of_most(np.where(clear, level_m, np.nan)))

        self._estimates.append(self.drift_m + change_m)
        latest_m = np.array(self._estimates)[-LASTING_UPDATES:] - self.drift_m
        above, below = (latest_m > band_m).sum(axis=0), (latest_m < -band_m).sum(axis=0)
        lasting = np.maximum(above, below) == LASTING_UPDATES
        steady = np.ptp(self._estimates, axis=0) < STEADY_M + band_m
        steady &= sudden & (len(self._estimates) == STEADY_UPDATES)

        self._find_misplaced(level_m - np.nan_to_num(change_m), now_s)
        for index in np.flatnonzero(stepped & steady):
            self._recalibrated_s[self._site.names[index]] = now_s
        self.left_out = np.where(paths, (stepped & ~steady) | self._misplaced, self.left_out)
        step_m = np.select([sudden, lasting], [change_m, latest_m.mean(axis=0)])
        self.drift_m = self.drift_m + np.where(self.left_out, 0, step_m)
        return bool(sudden.any())

    def _find_misplaced(self, off_m: Metres, now_s: float) -> None:
        """`off_m` is [tag, receiver]: what is left of each path's level after the drift."""
        paths = np.isfinite(off_m).sum(axis=0)
        late, early = (off_m > MISPLACED_M).sum(axis=0), (off_m < -MISPLACED_M).sum(axis=0)
        self.residual_m = np.where(paths, np.fmax.reduce(np.abs(off_m), axis=0), self.residual_m)
        all_late = (paths >= 2) & (late == paths)
        self._fitted_s[~all_late | np.isnan(self._fitted_s)] = now_s
        unlike = (paths >= 2) & (early > 0) & (2 * (late + early) > paths)
        misplaced = unlike | (now_s - self._fitted_s > SHADOW_S)
        self._misplaced = np.where(paths, misplaced, self._misplaced)


def _is_level(change_m: Metres) -> NDArray[np.bool_]:
    """[tag], whether most of its paths have changed alike."""
    return nan_median(np.abs(centred(change_m)), 1) < SMALL_M


def _aligned(level_m: Metres) -> Metres:
    """Each tag's constant, chosen so that the tags agree at most receivers."""
    return level_m - nan_median(level_m - receiver_effects(level_m), 1)[:, None]


def _ranked(values: Metres, rank: NDArray[np.int64]) -> Metres:
    """[receiver], its value of that rank among the tags', from 0; NaN where it has none."""
    ranked: Metres = np.take_along_axis(np.sort(values, axis=0), rank[None], axis=0)[0]
    return ranked


def _least_of_most(values: Metres) -> Metres:
    """[receiver], the change that more than half of its paths have at least reached."""
    paths = np.isfinite(values).sum(axis=0)
    lower_m, upper_m = _ranked(values, (paths - 1) // 2), _ranked(values, paths // 2)
    return np.minimum(np.maximum(lower_m, 0), upper_m)
