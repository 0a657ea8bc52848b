"""Which row of the tracker's state belongs to which tag."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compiled
from cirloc_shared.tag_table import SCATTER

ROW_BITS = 17
ROWS = 1 << ROW_BITS
"""Twice the 65,536 tags that are promised a track, so that hardly any finds its places taken."""
PLACES = 128
"""A tag may stand in this many places of the hash table, from its hash on."""

_PLACE = np.dtype([("tag", "u4"), ("row", "i4"), ("last_burst", "i8"), ("time_s", "f8")])
_COUNTS = np.dtype([("rows", "i8"), ("bursts", "i8")])


class TrackRows:
    """A new tag takes the first free one of its places, or else the one that was silent longest.

    Rows are given out from 0 up, so a site with few tags touches little memory.
    """

    def __init__(self) -> None:
        self._places, self._counts = np.zeros(ROWS, _PLACE), np.zeros(1, _COUNTS)

    def __call__(
        self, tag: NDArray[np.uint32], time_s: NDArray[np.float64]
    ) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
        """Each burst's row, and the seconds since its tag's last burst: infinite for a new tag."""
        row, gap_s = np.empty(len(tag), np.int32), np.empty(len(tag))
        _look_up(self._places, self._counts, tag, time_s, row, gap_s)
        return row, gap_s

    def forget(self, tag: int) -> NDArray[np.int32]:
        """Its row, if it has one. Its next burst will be a new tag's."""
        place = np.flatnonzero((self._places["tag"] == tag) & (self._places["last_burst"] > 0))
        self._places["time_s"][place] = -np.inf
        return self._places["row"][place]


@compiled
def _look_up(
    places: NDArray[Any],
    counts: NDArray[Any],
    tag: NDArray[np.uint32],
    time_s: NDArray[np.float64],
    row: NDArray[np.int32],
    gap_s: NDArray[np.float64],
) -> None:
    count = counts[0]
    for burst in range(len(tag)):
        first = (np.int64(tag[burst]) * SCATTER & 0xFFFFFFFF) >> (32 - ROW_BITS)
        place, known = places[first], False
        for index in range(first, first + PLACES):
            other = places[index % ROWS]
            free = other.last_burst == 0
            known = other.tag == tag[burst] and not free
            if known or other.last_burst < place.last_burst:
                place = other
            if known or free:
                break
        if place.last_burst == 0:
            place.row = count.rows
            count.rows += 1
        row[burst], gap_s[burst] = place.row, time_s[burst] - place.time_s if known else np.inf
        count.bursts += 1
        place.tag, place.last_burst, place.time_s = tag[burst], count.bursts, time_s[burst]
