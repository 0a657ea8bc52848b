"""Labels a recording from a track, and refuses a track that the arrival times contradict."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.calibration import arrivals_m, calibrate, reference_errors_m
from cirloc_training.ranges import Ranges
from cirloc_training.survey.alignment import (
    MIN_BURSTS,
    TOO_FEW,
    TrackClock,
    fit_clock,
    rough_offset,
)
from cirloc_training.survey.arrivals import Arrivals
from cirloc_training.survey.contradictions import Comparison, check_smoothness
from cirloc_training.survey.dropouts import MAX_M_PER_S, leave_out, without_dropouts, without_frozen
from cirloc_training.survey.track import Floats, Track, steps_m

log = logging.getLogger(__name__)

SAMPLE_BURSTS = 20_000
TOLERANCE_M = 0.5
WARN_DOUBT_M, MAX_DOUBT_M = 0.03, 0.1
CRAWL_M_PER_S = 0.05
MIN_MOVING_S = 2.0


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

    limit_m = how.tolerance_m + min(how.tolerance_m, _offsets_doubt_m(recording))

    _check_time_unit(track, float(np.ptp(utc_s)))
    track = without_dropouts(track, site.positions)
    if not how.keep_offset:
        _check_movement(track)
    clock, unique, labelled = _align(recording, utc_s, arrivals, track, how, scale_m)
    cleaned = without_frozen(track, labelled)
    if site.positions is not None and track.jumps_s:
        cleaned = _without_wrong_pieces(cleaned, labelled, scale_m, limit_m)
    if cleaned is not track:  # what was left out had pulled at the clock
        track = cleaned
        clock, unique, labelled = _align(recording, utc_s, arrivals, track, how, scale_m)

    disagreement_m = None
    if site.positions is None:
        check_smoothness(labelled, track.at(labelled.time_s), how.tolerance_m)
    else:
        disagreement_m = Comparison.of(labelled, track, scale_m).check(limit_m)
    # The labels' root mean square error counts, and a lag does no harm while the tag rests.
    moving = np.mean(~track.rests(labelled.time_s))
    _check_clock(clock, unique, track.speed_m_per_s * np.sqrt(moving))
    return _apply(recording, track, clock(utc_s)), clock, disagreement_m


def _offsets_doubt_m(recording: Recording) -> float:
    """How far the reference tags disagree on the receivers' offsets, which is no track's fault."""
    if recording.site.positions is None:
        return 0.0
    error_m = reference_errors_m(recording.site, calibrate([recording], [np.arange(0)]))
    return float(np.nanmedian(error_m)) if np.isfinite(error_m).any() else 0.0


def _align(
    recording: Recording,
    utc_s: Floats,
    arrivals: Arrivals,
    track: Track,
    how: Labelling,
    scale_m: float,
) -> tuple[TrackClock, bool, Arrivals]:
    """The track's clock, whether no other fits, and the calibrated arrivals that it labels."""
    clock, unique = TrackClock(how.offset_s or 0.0), True
    if not how.keep_offset:
        rough_s, unique = rough_offset(arrivals, track, how.offset_s)
        clock = TrackClock(rough_s)
    rows = _apply(recording, track, clock(utc_s))
    if arrivals.receivers is not None:
        delay_m = calibrate([recording], [rows]).offsets(recording.site) * LIGHT_M_PER_S
        arrivals = replace(arrivals, ranges=arrivals.ranges.less(delay_m[arrivals.ranges.receiver]))
    if not how.keep_offset:
        clock = fit_clock(arrivals, track, clock.offset_s, scale_m)
    arrivals = replace(arrivals, time_s=clock(arrivals.time_s))
    return clock, unique, _labelled(arrivals, track)


def _labelled(arrivals: Arrivals, track: Track) -> Arrivals:
    known = ~np.isnan(track.at(arrivals.time_s)[:, 0])
    if not known.any():
        raise CirlocError(TOO_FEW)
    return arrivals[known]


def _without_wrong_pieces(
    track: Track, arrivals: Arrivals, scale_m: float, limit_m: float
) -> Track:
    """After a jump, a tracker may go on in another frame. A mostly wrong track is refused later."""
    arrivals = _labelled(arrivals, track)
    comparison = Comparison.of(arrivals, track, scale_m)
    # Echoes are worse in some parts of a site, so a piece must also stand out from the whole.
    limit_m = float(np.clip(3 * comparison.typical()[0], limit_m, 3 * limit_m))
    piece = np.searchsorted(track.jumps_s, arrivals.time_s)
    wrong = [
        i for i in np.unique(piece) if not comparison.agrees(np.flatnonzero(piece == i), limit_m)
    ]
    if np.isin(piece, wrong).mean() > 0.5:
        return track
    lost = np.isin(np.searchsorted(track.jumps_s, track.time_s), wrong)
    return leave_out(track, lost, "a jump parts from the rest and the arrival times contradict")


def _check_time_unit(track: Track, captured_s: float) -> None:
    """In a wrong unit of time, a track is endless and slow, or over in a moment."""
    time_s, position = track.time_s[track.known], track.position[track.known]
    step_m = steps_m(position).clip(max=1)  # or one wild row would be most of the way
    crawled_m = step_m[step_m < CRAWL_M_PER_S * np.diff(time_s)].sum()
    lasts_s = np.ptp(track.time_s)
    slow = lasts_s > 10 * captured_s and crawled_m > max(1, 0.9 * step_m.sum())
    if slow or lasts_s < min(captured_s / 10, step_m.sum() / MAX_M_PER_S):
        raise CirlocError(
            f"the track {'crawls' if slow else 'races'} for {lasts_s:,.1f} s, and the captures "
            f"last {captured_s:,.0f} s; give the unit of its times with --time-unit or --rate-hz"
        )


def _check_movement(track: Track) -> None:
    moving = ~track.rests(track.time_s[track.known])
    if moving.sum() * np.median(np.diff(track.time_s)) < MIN_MOVING_S:
        raise CirlocError(
            "the track shows the tag only at rest, so its clock cannot be found. If the tag did "
            "move, check --columns and --scale; if not, give --offset-s and --keep-offset"
        )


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
