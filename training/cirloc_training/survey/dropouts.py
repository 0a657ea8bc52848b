"""Finds the rows that a reference system wrote while it had lost the tag.

It then writes zeros, a wild value, another object's place, or its last pose again and again.
"""

import logging
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cirloc_shared.calibration import nan_median
from cirloc_shared.errors import CirlocError
from cirloc_training.survey.arrivals import Arrivals
from cirloc_training.survey.track import Floats, Track, steps_m

log = logging.getLogger(__name__)

MARGIN_M = 30.0
"""No survey goes further beyond the receivers than this plus the site's own size."""
WALK_M_PER_S, MAX_M_PER_S = 1.5, 15.0
"""A step at the first speed is never a jump, and one above the second always is."""
SLACK_M = 0.1
NEIGHBOURS = 4
"""A step is compared with so many on each side."""
SHORT_S = 1.0
"""So short a piece between two jumps cannot be checked against the arrival times."""
PART_S, PART_BURSTS = 0.3, 5
MIN_CHANGE_M = 0.2
MAX_HOLD_S = 1.1
"""A tracker measures at least once a second, so a longer repeat is a rest or a dropout."""

Mask = NDArray[np.bool_]


def without_dropouts(track: Track, receivers: Floats | None) -> Track:
    """Leave out what the track's own shape shows to be wrong, and note the jumps that remain."""
    track = _without_stairs(track)
    places = _places(track)
    if receivers is not None:
        track = leave_out(track, _outside(track, receivers), "lie far outside the site")
    for find, reason in (
        (_isolated, "jump away and back, as when the tracker has lost the tag"),
        (_held, "repeat a pose and then jump, as when the tracker has lost the tag"),
        (_excursions, "lie between two jumps"),
    ):
        known = np.flatnonzero(track.known)
        lost = np.zeros(len(track.time_s), bool)
        if len(known) > 1:
            lost[known] = find(track.time_s[known], track.position[known])
        if _places(track.without(lost)) < places / 10:
            raise CirlocError(
                "the track jumps from row to row, faster than a tag moves; check its units "
                "(--scale, --time-unit, --rate-hz), and that it follows one tag"
            )
        track = leave_out(track, lost, reason)
    known = np.flatnonzero(track.known)
    after = known[1:][_jumps(track.time_s[known], track.position[known])]
    track = leave_out(track, np.isin(np.arange(len(lost)), after), "follow a jump")
    return replace(track, jumps_s=tuple(track.time_s[after]))


def without_frozen(track: Track, arrivals: Arrivals) -> Track:
    """Leave out the rows that repeat a pose while the arrival times change.

    `arrivals` are timed by the track's clock.
    """
    run = _pieces(steps_m(track.position) != 0)
    first = np.flatnonzero(np.diff(run, prepend=-1))
    last = np.append(first[1:], len(run)) - 1
    begin, end = (np.searchsorted(arrivals.time_s, track.time_s[rows]) for rows in (first, last))
    parts = np.minimum(
        (end - begin) // PART_BURSTS, (track.time_s[last] - track.time_s[first]) // PART_S
    )
    frozen = [
        each
        for each in np.flatnonzero(parts >= 2)
        if _changes(arrivals[begin[each] : end[each]], int(parts[each]))
    ]
    return leave_out(track, np.isin(run, frozen), "repeat a pose while the tag moves")


def leave_out(track: Track, lost: Mask, reason: str) -> Track:
    if not len(time_s := track.time_s[lost & track.known]):
        return track
    log.warning(
        "left out %d of the track's rows, which %s; the first is at %.2f s and the last at %.2f s",
        *(len(time_s), reason, time_s[0], time_s[-1]),
    )
    return track.without(lost)


def _places(track: Track) -> int:
    """How many rows are known, not counting repeats."""
    return 1 + int(np.count_nonzero(steps_m(track.position[track.known])))


def _without_stairs(track: Track) -> Track:
    """A logger that is faster than its tracker repeats every pose. Interpolate those repeats."""
    time_s, new = track.time_s, np.append(True, steps_m(track.position) != 0)
    held_s = np.diff(time_s[new])
    if not len(held_s) or np.median(np.diff(np.flatnonzero(new))) < 2:
        return track
    if (usual_s := np.median(held_s)) > MAX_HOLD_S:
        return track
    between = Track(time_s[new], track.position[new], 1.6 * usual_s).at(time_s)
    return replace(track, position=np.where(np.isnan(between), track.position, between))


def _outside(track: Track, receivers: Floats) -> Mask:
    low, high = receivers.min(axis=0), receivers.max(axis=0)
    margin_m = MARGIN_M + (high - low).max()
    outside: Mask = ((track.position < low - margin_m) | (track.position > high + margin_m)).any(1)
    if outside.any() and _places(track.without(outside)) <= _places(track) / 2:
        x, y, z = np.median(track.position[outside], axis=0)
        raise CirlocError(
            f"the track lies far outside the site, about x {x:.6g} m, y {y:.6g} m, z {z:.6g} m; "
            "give its unit with --scale (0.001 for millimetres), or its origin with --shift"
        )
    return outside


def _jumps(time_s: Floats, position: Floats, times_usual: float = 2.0) -> Mask:
    """[step], whether it is much longer than the steps around it. Repeats do not count as steps."""
    step_m, span_s = steps_m(position), np.diff(time_s)
    jump = np.zeros(len(step_m), bool)
    if (moved := step_m > 0).any():
        # Rows that were stamped on arrival may come in bunches.
        step_m, span_s = step_m[moved], np.maximum(span_s, np.median(span_s))[moved]
        speed = np.pad((step_m / span_s).astype(np.float32), NEIGHBOURS, "reflect")
        usual = np.median(sliding_window_view(speed, 2 * NEIGHBOURS + 1), axis=1)
        bends_m = steps_m(np.diff(position, axis=0)[moved])
        jitter_m = min(1.0, 2 * np.quantile(bends_m, 0.25)) if len(bends_m) else 0.0
        limit_m = np.clip(times_usual * usual, WALK_M_PER_S, MAX_M_PER_S) * span_s
        jump[moved] = step_m > limit_m + jitter_m + SLACK_M
    return jump


def _pieces(cut: Mask) -> NDArray[np.int64]:
    """[row], the number of its piece, if a new one begins after each [step] `cut`."""
    return np.append(0, np.cumsum(cut))


def _isolated(time_s: Floats, position: Floats) -> Mask:
    """Places that the track never reaches or leaves but by a jump."""
    jump = _jumps(time_s, position)
    if not jump.any():
        return np.zeros(len(time_s), bool)
    place = np.unique(position[:, 0] + 1j * position[:, 1], return_inverse=True)[1]
    walked = ~jump & (steps_m(position) > 0)
    return ~np.isin(place, [place[:-1][walked], place[1:][walked]])


def _held(time_s: Floats, position: Floats) -> Mask:
    """The repeats of a pose that the track leaves faster than it moves."""
    moved = steps_m(position) > 0
    run = _pieces(moved)
    left = np.isin(run, run[:-1][_jumps(time_s, position, 1.5)])
    return np.asarray(np.append(False, ~moved) & left)


def _excursions(time_s: Floats, position: Floats) -> Mask:
    """Pieces that are short, or after which the track jumps back to a longer piece's way."""
    jump = _jumps(time_s, position)
    if not jump.any():
        return np.zeros(len(time_s), bool)
    length_s = time_s[np.append(jump, True)] - time_s[np.append(True, jump)]
    leap = np.diff(position, axis=0)[jump]
    back = np.linalg.norm(leap[1:] + leap[:-1], axis=1) < np.linalg.norm(leap[1:], axis=1) / 2
    lost = length_s < SHORT_S
    lost[1:-1] |= back & (length_s[1:-1] < np.minimum(length_s[:-2], length_s[2:]))
    return np.asarray(lost[_pieces(jump)])


def _changes(arrivals: Arrivals, parts: int) -> bool:
    """Whether most receivers' arrival times, in some part of this time, differ from the usual."""

    def size_m(change: Floats) -> Floats:
        return nan_median(np.abs(change - nan_median(change, 1)[:, None]), 1)

    ranges = arrivals.ranges
    change = ranges.less(ranges.receiver_effects()[ranges.receiver]).dense()
    change -= nan_median(change, 1)[:, None]
    noise_m = nan_median(size_m(np.diff(change, axis=0))[None], 1)[0]
    typical = np.array([nan_median(part, 0) for part in np.array_split(change, parts)])
    return bool((size_m(typical) > max(MIN_CHANGE_M, 2 * noise_m)).any())
