"""Labels a recording from a track, and refuses a track that the arrival times contradict."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.calibration import arrivals_m, calibrate
from cirloc_training.ranges import Ranges
from cirloc_training.survey.alignment import (
    MIN_BURSTS,
    TOO_FEW,
    TrackClock,
    fit_clock,
    rough_offset,
)
from cirloc_training.survey.arrivals import Arrivals
from cirloc_training.survey.track import Floats, Track

log = logging.getLogger(__name__)

SAMPLE_BURSTS = 20_000
TOLERANCE_M = 0.5
STRETCH_S, STRETCH_BURSTS = 3.0, 20
WARN_DOUBT_M, MAX_DOUBT_M = 0.03, 0.1
MAX_UNEXPLAINED = 0.7

_ADVICE = "check --tag, the track's unit and frame (--scale, --rotate-deg, --shift, --columns)"


@dataclass(frozen=True, slots=True)
class Labelling:
    track: Track
    offset_s: float | None = None  # about what the track's clock reads, less UTC
    keep_offset: bool = False  # take `offset_s` as exact
    tolerance_m: float = TOLERANCE_M


def label(
    recording: Recording, start_utc_s: float, how: Labelling
) -> tuple[NDArray[np.int64], TrackClock, float | None]:
    """Fill in `recording.labels`; return the labelled rows, the clock and the disagreement."""
    site, track, utc_s = recording.site, how.track, recording.labels.time_s + start_utc_s
    sample = np.arange(0, len(recording), len(recording) // SAMPLE_BURSTS + 1)
    ranges = Ranges.concatenate([arrivals_m(site, each) for _, each in recording.chunks(sample)])
    order = np.argsort(utc_s[sample], kind="stable")
    arrivals = Arrivals(utc_s[sample][order], ranges[order], site.positions)
    # About how well a clear path's arrival is measured.
    scale_m = max(
        0.1, 0.05 * LIGHT_M_PER_S / (site.radio.bandwidth_hz or site.radio.sample_rate_hz)
    )

    clock, unique = TrackClock(how.offset_s or 0.0), True
    if not how.keep_offset:
        rough_s, unique = rough_offset(arrivals, track, how.offset_s)
        clock = TrackClock(rough_s)
    rows = _apply(recording, track, clock(utc_s))
    if site.positions is not None:
        delay_m = calibrate([recording], [rows]).offsets(site) * LIGHT_M_PER_S
        arrivals = replace(arrivals, ranges=arrivals.ranges.less(delay_m[arrivals.ranges.receiver]))
    if not how.keep_offset:
        clock = fit_clock(arrivals, track, clock.offset_s, scale_m)
        rows = _apply(recording, track, clock(utc_s))

    position = track.at(clock(arrivals.time_s))
    known = ~np.isnan(position[:, 0])
    arrivals = replace(arrivals, time_s=clock(arrivals.time_s))[known]
    disagreement_m = None
    if site.positions is None:
        _check_smoothness(arrivals, position[known], how.tolerance_m)
    else:
        disagreement_m = _check_places(arrivals, position[known], scale_m, how.tolerance_m)
    _check_clock(clock, unique, track.speed_m_per_s)
    return rows, clock, disagreement_m


def _apply(recording: Recording, track: Track, track_s: Floats) -> NDArray[np.int64]:
    position = track.at(track_s)
    rows = np.flatnonzero(~np.isnan(position[:, 0]))
    if len(rows) < MIN_BURSTS:
        raise CirlocError(TOO_FEW)
    segment = np.zeros(len(recording), np.int64)
    segment[rows] = track.segments(track_s[rows])
    recording.labels = replace(recording.labels, position=position, segment=segment)
    return rows


def _check_clock(clock: TrackClock, unique: bool, speed_m_per_s: float) -> None:
    if not unique:
        raise CirlocError(
            "the track fits the arrival times at several offsets of its clock, as equal laps do; "
            "give --offset-s (the track's time less UTC) to within a second or two"
        )
    doubt_m = clock.doubt_s * speed_m_per_s
    message = (
        f"the arrival times leave the track's clock in doubt by {clock.doubt_s:.3f} s, which is "
        f"{doubt_m:.2f} m. Survey for longer and in both directions, or, if you know the offset "
        "exactly, give --offset-s and --keep-offset"
    )
    if doubt_m > MAX_DOUBT_M:
        raise CirlocError(message)
    if doubt_m > WARN_DOUBT_M:
        log.warning(message)


def _check_places(arrivals: Arrivals, position: Floats, scale_m: float, limit_m: float) -> float:
    """The median, over stretches of the track, of how far the arrival times put the tag from it."""
    if not len(position):
        raise CirlocError(TOO_FEW)
    fix, time_s = arrivals.fixes(position, 1.5 * scale_m), arrivals.time_s
    gain = np.subtract(*(arrivals.likelihood(p, 1.5 * scale_m)[0] for p in (fix, position)))
    count = min(len(time_s) // STRETCH_BURSTS, len(np.unique(time_s // STRETCH_S)))
    stretches = np.array_split(np.arange(len(time_s)), max(1, count))
    moves = np.array([np.median(fix[rows, :2] - position[rows, :2], axis=0) for rows in stretches])
    gains = np.array([np.median(gain[rows]) for rows in stretches])
    apart_m = np.linalg.norm(moves, axis=1)
    # Where most paths are blocked, the fixes stray too, but then fit little better than the track.
    # The fewer the receivers, the more easily a wrong place fits by chance.
    heard = max(1, arrivals.ranges.heard.sum() / len(position))
    typical_m = float(np.median(apart_m))
    x, y = np.median(moves, axis=0)
    if not typical_m <= limit_m * (1 if np.median(gains) > max(0.35, 3 / heard) else 3):
        raise CirlocError(
            f"the track contradicts the arrival times, which put the tag {typical_m:.2f} m from it "
            f"(x {x:+.2f} m, y {y:+.2f} m; --tolerance-m is {limit_m:g}); {_ADVICE} and the "
            "receivers' positions"
        )
    wrong = np.flatnonzero(apart_m > limit_m * np.where(gains > max(0.8, 8 / heard), 3, 12))
    if len(wrong):
        raise CirlocError(
            f"the track contradicts the arrival times by up to {apart_m[wrong].max():.1f} m, in "
            f"{len(wrong)} stretches between its times {time_s[stretches[wrong[0]][0]]:.1f} s and "
            f"{time_s[stretches[wrong[-1]][-1]]:.1f} s. If the reference system was lost there, "
            "delete those rows; if the tag was out of the antennas' sight, raise --tolerance-m"
        )
    if np.hypot(x, y) > 0.4 * limit_m:
        log.warning("the arrival times put the tag x %+.2f m, y %+.2f m from the track", x, y)
    return typical_m


def _check_smoothness(arrivals: Arrivals, position: Floats, tolerance_m: float) -> None:
    log.warning("the site gives no receiver positions, so the track's frame cannot be checked")
    left_m, whole_m = (
        np.nanmedian(np.abs(arrivals.residuals(p))) for p in (position, 0 * position)
    )
    if not left_m <= max(tolerance_m, MAX_UNEXPLAINED * whole_m):
        raise CirlocError(
            f"the track contradicts the arrival times: they do not follow it; {_ADVICE}"
        )
