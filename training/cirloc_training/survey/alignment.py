"""Finds the offset of the track's clock from the arrival times."""

from dataclasses import dataclass

import numpy as np

from cirloc_shared.errors import CirlocError
from cirloc_training.survey.arrivals import Arrivals
from cirloc_training.survey.track import Floats, Track

COARSE_STEP_M, FINE_STEP_M = 0.5, 0.01
COARSE_BURSTS, FINE_BURSTS = 400, 4000
MIN_BURSTS = 50
TOO_FEW = (
    f"the track covers fewer than {MIN_BURSTS} bursts of the survey tag; "
    "check --time-unit, --offset-s and --max-gap-s"
)
MAX_OFFSETS = 500_000
NEAR_S = 5.0
"""How far from a given offset the search goes."""
MAX_DRIFT = 200e-6
PIECES = 40
"""Echoes make neighbouring bursts err alike, so doubt is judged from whole pieces of the survey."""


@dataclass(frozen=True, slots=True)
class TrackClock:
    """The track's clock reads `utc + offset_s + drift * (utc - middle_s)`."""

    offset_s: float
    doubt_s: float = 0.0  # the offset's standard error
    drift: float = 0.0
    middle_s: float = 0.0

    def __call__(self, utc_s: Floats) -> Floats:
        return utc_s + (self.offset_s + self.drift * (utc_s - self.middle_s))


def rough_offset(arrivals: Arrivals, track: Track, near_s: float | None) -> tuple[float, bool]:
    """The offset at which the most arrivals fit, and whether no other comes close to it."""
    sample, step_s = arrivals.thinned(COARSE_BURSTS), _step_s(track, COARSE_STEP_M)
    low_s, high_s = track.time_s[0] - sample.time_s[-1], track.time_s[-1] - sample.time_s[0]
    if near_s is not None:
        low_s, high_s = near_s - NEAR_S, near_s + NEAR_S
    if (high_s - low_s) / step_s > MAX_OFFSETS:
        raise CirlocError(
            f"the track lasts {np.ptp(track.time_s):,.0f} s at {track.speed_m_per_s:.3g} m/s, too "
            "much to search; check --time-unit and --scale, or give --offset-s"
        )
    offsets_s = np.arange(low_s, high_s + step_s, step_s)
    most = np.searchsorted(sample.time_s, track.time_s[-1] - offsets_s)
    most -= np.searchsorted(sample.time_s, track.time_s[0] - offsets_s)
    score, best = np.zeros(len(offsets_s)), 0.0
    for i in np.argsort(-most):  # the widest overlaps first; a narrow one cannot beat them
        if most[i] * sample.ranges.slots <= 0.9 * best:
            break
        score[i] = sample.agreement(track.at(sample.time_s + offsets_s[i]), 1.0).sum()
        best = max(best, score[i])
    found_s = float(offsets_s[score.argmax()])
    rivals_s = offsets_s[score >= 0.98 * best]
    if near_s is None and np.ptp(rivals_s) > NEAR_S and np.abs(rivals_s).min() < 1:
        return rough_offset(arrivals, track, 0.0)  # of laps that fit alike, the one that UTC names
    return found_s, near_s is not None or np.ptp(rivals_s) <= max(NEAR_S, 8 * step_s)


def fit_clock(arrivals: Arrivals, track: Track, rough_s: float, scale_m: float) -> TrackClock:
    """Refine an offset, and add a drift if the arrivals clearly show one.

    Where the receivers have positions, the ranges must be calibrated.
    """
    sample, step_s = arrivals.thinned(FINE_BURSTS), _step_s(track, FINE_STEP_M)
    shifts = np.arange(-80, 81)
    # Only bursts that have a label at every shift may vote, or gaps would pull at the result.
    labelled = [~np.isnan(track.at(sample.time_s + rough_s + s * step_s)[:, 0]) for s in shifts]
    steady = np.all(labelled, axis=0)
    kept = steady if steady.sum() >= MIN_BURSTS else labelled[len(shifts) // 2]
    if kept.sum() < MIN_BURSTS:
        raise CirlocError(TOO_FEW)
    sample = sample[kept]
    bridged = Track(track.time_s[track.known], track.position[track.known], np.inf)
    firsts = np.linspace(0, len(sample.time_s), PIECES, endpoint=False).astype(int)
    tried = (bridged.at(sample.time_s + rough_s + s * step_s) for s in shifts)
    if sample.receivers is None:
        scores = (sample.agreement(position, 2 * scale_m) for position in tried)
    else:
        scores = (sample.likelihood(position, scale_m)[0] for position in tried)
    score = np.array([np.add.reduceat(each, firsts) for each in scores]).T  # [piece, shift]
    middle_s = float(sample.time_s.mean())
    since_s = np.add.reduceat(sample.time_s - middle_s, firsts) / np.diff([*firsts, kept.sum()])
    drifts = np.linspace(-MAX_DRIFT, MAX_DRIFT, 41)
    pieces = list(zip(since_s / step_s, score, strict=True))
    table = np.array([[np.interp(shifts + d * t, shifts, s) for d in drifts] for t, s in pieces])
    draws = np.random.default_rng(0).multinomial(PIECES, [1 / PIECES] * PIECES, 200)
    totals = np.tensordot(np.vstack([np.ones(PIECES), draws]), table, 1)  # [draw, drift, shift]
    chosen = totals.max(axis=2).argmax(axis=1)
    clear = abs(drifts[chosen[0]]) > 3 * drifts[chosen].std()
    matters = abs(drifts[chosen[0]]) * np.ptp(since_s) > 4 * step_s
    drift = chosen[0] if clear and matters else len(drifts) // 2
    found_s = rough_s + shifts[totals[:, drift].argmax(axis=1)] * step_s
    return TrackClock(float(found_s[0]), float(found_s.std()), float(drifts[drift]), middle_s)


def _step_s(track: Track, step_m: float) -> float:
    return step_m / max(track.speed_m_per_s, 0.05)
