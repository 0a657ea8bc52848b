"""Checks a track against the places at which the arrival times alone put the tag."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_training.survey.arrivals import Arrivals
from cirloc_training.survey.track import Floats, Track

log = logging.getLogger(__name__)

STRETCH_S, STRETCH_BURSTS = 3.0, 20
REST_BURSTS = 4
"""The echoes at one place do not average out, so a rest counts as only this many bursts."""
MAX_UNEXPLAINED = 0.7
HEIGHTS_M = np.linspace(-4, 4, 33)
HEIGHT_BURSTS = 2000
CLEAR_HEIGHT_GAIN = 0.05
"""At 80 MHz, echoes move the best height by up to 2 m, but improve its fit by less than this."""
UP = np.array([0.0, 0.0, 1.0])

_ADVICE = (
    "check --tag, the track's units and frame (--scale, --time-unit, --rotate-deg, --shift, "
    "--columns)"
)

Rows = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Comparison:
    """A track beside calibrated arrival times, burst by burst."""

    arrivals: Arrivals  # timed by the track's clock, and each with a label
    track: Track
    position: Floats  # [burst, 3], the track's
    rests: NDArray[np.bool_]  # [burst]
    move_m: Floats  # [burst, 2], from the track to where the arrival times put the tag
    gain: Floats  # [burst], how much better they fit there, in log likelihood a receiver
    scale_m: float

    @classmethod
    def of(cls, arrivals: Arrivals, track: Track, scale_m: float) -> "Comparison":
        position, width_m = track.at(arrivals.time_s), 1.5 * scale_m
        fix = arrivals.fixes(position, width_m)
        gain = np.subtract(*(arrivals.likelihood(p, width_m)[0] for p in (fix, position)))
        rests = track.rests(arrivals.time_s)
        return cls(arrivals, track, position, rests, (fix - position)[:, :2], gain, scale_m)

    def agrees(self, rows: Rows, limit_m: float) -> bool:
        """Whether the median stretch of these bursts is near enough."""
        stretches = self._stretches(self._counted(rows))
        moves, gains = self._medians(stretches)
        # Where most paths are blocked, the fixes stray too, but fit little better than the track.
        # The fewer the receivers, the more easily a wrong place fits by chance.
        clear = np.median(gains) > max(0.35, 3 / self._heard) and len(stretches) > 1
        return bool(np.median(np.linalg.norm(moves, axis=1)) <= limit_m * (1 if clear else 3))

    def typical(self) -> tuple[float, Floats]:
        """How far the median stretch is from the arrival times, and the median move in x and y."""
        moves, _ = self._medians(self._stretches(self._counted(np.arange(len(self.position)))))
        return float(np.median(np.linalg.norm(moves, axis=1))), np.median(moves, axis=0)

    def check(self, limit_m: float) -> float:
        """Refuse a wrong track, or return how far its median stretch is from the arrival times."""
        typical_m, (x, y) = self.typical()
        self._check_height(limit_m)
        if not self.agrees(np.arange(len(self.position)), limit_m):
            raise CirlocError(
                f"the track contradicts the arrival times, which put the tag {typical_m:.2f} m "
                f"from it (x {x:+.2f} m, y {y:+.2f} m; --tolerance-m allows {limit_m:.2f} m); "
                f"{_ADVICE} and the receivers' positions"
            )
        self._check_each_stretch(limit_m)
        if np.hypot(x, y) > 0.4 * limit_m:
            log.warning("the arrival times put the tag x %+.2f m, y %+.2f m from the track", x, y)
        return typical_m

    def height_error_m(self) -> tuple[float, bool]:
        """How far above the track the arrival times put the tag, and whether that is beyond doubt.

        It is the mean of two heights: the one that fits the calibrated ranges best, and the one
        that fits their changes along the way, which needs no reference tags.
        """
        rows = self._counted(np.arange(len(self.position)))
        rows = rows[:: len(rows) // HEIGHT_BURSTS + 1]
        arrivals, tried = self.arrivals[rows], self.position[rows] + HEIGHTS_M[:, None, None] * UP
        ranges = [arrivals.likelihood(p, self.scale_m)[0].mean() for p in tried]
        changes = [arrivals.agreement(p, self.scale_m).mean() / self._heard for p in tried]
        score = np.array([ranges, changes])
        best_m, gain = (
            HEIGHTS_M[score.argmax(axis=1)],
            score.max(axis=1) - score[:, HEIGHTS_M == 0].T[0],
        )
        clear = CLEAR_HEIGHT_GAIN * (4 if self._mostly_rests else 1)
        if gain[0] < clear < gain[1]:  # the receivers' offsets have absorbed it
            return float(best_m[1]), True
        return float(best_m.mean()), bool(gain.max() > clear)

    def _check_height(self, limit_m: float) -> None:
        up_m, clear = self.height_error_m()
        # A z of exactly 0 is what a robot writes that knows only the plane, so less proof will do.
        flat = up_m >= limit_m / 2 and not self.position[:, 2].any()
        if not flat and abs(up_m) <= limit_m * (1.5 if clear else 2):
            return
        lifted = replace(self.track, position=self.track.position + up_m * UP)
        every = np.arange(len(self.position))
        if not Comparison.of(self.arrivals, lifted, self.scale_m).agrees(every, limit_m):
            return  # the fault is in x or y
        message = (
            f"the arrival times put the tag about z {up_m:+.1f} m from the track, whose z is "
            f"{np.median(self.position[:, 2]):.2f} m. If that is the floor's or the prism's, give "
            "the antenna's --height, or --shift the track"
        )
        if flat or clear:
            raise CirlocError(f"{message}; if it is right, raise --tolerance-m")
        if not self._mostly_rests:
            log.warning("%s; in a small survey, echoes can do this too", message)

    def _check_each_stretch(self, limit_m: float) -> None:
        time_s = self.arrivals.time_s
        stretches = self._stretches(np.arange(len(time_s)))
        moves, gains = self._medians(stretches)
        apart_m = np.linalg.norm(moves, axis=1)
        resting = np.array([self.rests[rows].mean() > 0.5 for rows in stretches])
        tolerances = np.where(gains > max(0.8, 8 / self._heard), np.where(resting, 6, 3), 12)
        if len(wrong := np.flatnonzero(apart_m > limit_m * tolerances)):
            raise CirlocError(
                f"the track contradicts the arrival times by up to {apart_m[wrong].max():.1f} m, "
                f"in {len(wrong)} stretches between its times {time_s[stretches[wrong[0]][0]]:.1f} "
                f"s and {time_s[stretches[wrong[-1]][-1]]:.1f} s. If the reference system was lost "
                "there, delete those rows; if the tag was out of the antennas' sight, raise "
                "--tolerance-m"
            )

    @property
    def _mostly_rests(self) -> bool:
        """Then the survey may have few places, which say little about the height."""
        return bool(self.rests.mean() > 0.5)

    @property
    def _heard(self) -> float:
        return max(1.0, float(self.arrivals.ranges.heard.sum()) / len(self.position))

    def _counted(self, rows: Rows) -> Rows:
        """All of `rows` that move, and a few of each rest."""
        rests = self.rests[rows]
        elsewhere = np.linalg.norm(np.diff(self.position[rows], axis=0), axis=1) > 0.5
        runs = np.split(rows, np.flatnonzero((rests[1:] != rests[:-1]) | elsewhere) + 1)
        steps = (-(-len(run) // REST_BURSTS) if self.rests[run[0]] else 1 for run in runs)
        return np.concatenate([run[::step] for run, step in zip(runs, steps, strict=True)])

    def _stretches(self, rows: Rows) -> list[Rows]:
        """Of `STRETCH_S` and `STRETCH_BURSTS` at least, not counting the time between `rows`."""
        time_s = self.arrivals.time_s
        slots = len(np.unique(time_s // STRETCH_S)) * len(rows) // len(time_s)
        return np.array_split(rows, max(1, min(len(rows) // STRETCH_BURSTS, slots)))

    def _medians(self, stretches: list[Rows]) -> tuple[Floats, Floats]:
        """[stretch, 2] moves and [stretch] gains."""
        moves = np.array([np.median(self.move_m[rows], axis=0) for rows in stretches])
        return moves, np.array([np.median(self.gain[rows]) for rows in stretches])


def check_smoothness(arrivals: Arrivals, position: Floats, tolerance_m: float) -> None:
    log.warning("the site gives no receiver positions, so the track's frame cannot be checked")
    left_m, whole_m = (
        np.nanmedian(np.abs(arrivals.residuals(p))) for p in (position, 0 * position)
    )
    if not left_m <= max(tolerance_m, MAX_UNEXPLAINED * whole_m):
        raise CirlocError(
            f"the track contradicts the arrival times: they do not follow it; {_ADVICE}"
        )
