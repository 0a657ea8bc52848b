"""Puts boards' logs on one time axis, by the frames that they have in common.

A log holds no time but its board's own. A frame's bytes come round again after 256 frames, so
two logs also match when one is shifted by such a round. But each tag takes its own time for a
round. So only at the true shift do the frames of different tags agree to the microsecond.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Columns

AGREE_S, RATE_ERROR = 2e-6, 50e-6
"""What the flight of a frame, and the rates of two boards' crystals, can differ by."""
NEIGHBOURS_S = 2.0
"""Frames that are further apart are not compared."""
OTHER_SHIFT_S = 0.1
LEAST_ROUND_S = 1.0
"""Bytes that come round sooner hold no sequence number, and cannot show a shift."""
MOST_PAIRS, BLOCK_FRAMES = 1_000_000, 16

Seconds = NDArray[np.float64]
Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Run(Columns):
    """What one board received from one start to the next, in order of time."""

    time_s: Seconds  # [frame], by its own crystal
    content: Indices  # [frame], equal where the frames' bytes are
    tag: NDArray[np.uint32]  # [frame]


class _Match(NamedTuple):
    agreements: int
    first: Indices  # [pair], frames of one run ...
    second: Indices  # ... and the same frames in the other, in order of time


def common_times(runs: list[Run]) -> dict[int, Seconds]:
    """By index, for each run that can be tied to the longest: its frames' times on that one's."""
    latest = max(range(len(runs)), key=lambda index: len(runs[index]))
    times_s, best = {latest: runs[latest].time_s}, dict[int, tuple[int, _Match]]()
    telling = [_telling_frames(run) for run in runs]
    while True:
        for index in set(range(len(runs))) - times_s.keys():
            match = _match(runs[latest], telling[latest], runs[index])
            if match and (index not in best or match.agreements > best[index][1].agreements):
                best[index] = latest, match
        if not best:
            return times_s
        latest = max(best, key=lambda index: best[index][1].agreements)
        other, match = best.pop(latest)
        own_s = runs[latest].time_s
        known_s, wanted_s = own_s[match.second], times_s[other][match.first]
        line = np.polynomial.Polynomial.fit(known_s, wanted_s, 1)
        times_s[latest] = line(own_s) + np.interp(own_s, known_s, wanted_s - line(known_s))


def _telling_frames(run: Run) -> Indices:
    """The frames whose bytes do not soon come again, in the order of their content."""
    order = np.argsort(run.content, kind="stable")
    content = run.content[order]
    soon = (np.diff(content) == 0) & (np.diff(run.time_s[order]) < LEAST_ROUND_S)
    return order[~np.isin(content, content[1:][soon])]


def _match(one: Run, telling: Indices, other: Run) -> _Match | None:
    """The pairs of frames at the one shift at which the runs clearly agree, if there is one."""
    first, second = _equal_frames(one, telling, other)
    if not len(first):
        return None
    shift_s = one.time_s[first] - other.time_s[second]
    order = np.argsort(shift_s)
    group = np.cumsum(np.diff(shift_s[order], prepend=-np.inf) > OTHER_SHIFT_S)
    order = order[np.lexsort((second[order], group))]
    first, second, shift_s = first[order], second[order], shift_s[order]

    apart_s = np.diff(other.time_s[second])
    compared = (np.diff(group) == 0) & (np.diff(other.tag[second]) != 0) & (apart_s < NEIGHBOURS_S)
    agree = compared & (np.abs(np.diff(shift_s)) < AGREE_S + RATE_ERROR * apart_s)
    agreements = np.bincount(group[1:][agree], minlength=2)
    runner_up, winner = np.argsort(agreements)[-2:]
    most, own = int(agreements[winner]), group == winner
    # Lost frames make a count vary by less than its root.
    clear = most - agreements[runner_up] > 3 * math.sqrt(most)
    if not clear or most < 0.9 * np.count_nonzero(compared & own[1:]):
        return None
    return _Match(most, first[own], second[own])


def _equal_frames(one: Run, telling: Indices, other: Run) -> tuple[Indices, Indices]:
    """All pairs of frames with the same bytes; of long runs, those of evenly spread blocks."""
    content = one.content[telling]
    start = content.searchsorted(other.content)
    count = content.searchsorted(other.content, "right") - start
    count[np.arange(len(other)) // BLOCK_FRAMES % (count.sum() // MOST_PAIRS + 1) > 0] = 0
    second = np.repeat(np.arange(len(other)), count)
    within = np.arange(len(second)) - (np.cumsum(count) - count)[second]
    return telling[start[second] + within], second
