"""What is known of each tag, and the loop that brings it up to date."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compiled
from cirloc_central.zones.borders import Borders, Sets, crossings
from cirloc_shared.columns import Columns
from cirloc_shared.events import ENTER, FOUND, LEAVE

LEAST_HOLE_S, HOLE_PERIODS = 0.5, 2.5
"""A gap that is longer than both is a hole in a track, which late positions may yet fill."""

TAG = np.dtype(
    [
        ("utc_ns", "i8"),  # of the last position that was judged; 0 if there is none
        ("heard_s", "f8"),  # when the last position came, on the watcher's clock
        ("gap_s", "f4"),  # between the last two positions
        ("period_s", "f4"),  # the shorter of the last two gaps
        ("lost_after_s", "f4"),  # 0 unless its group sets it
        ("id", "u4"),
        ("group", "i4"),  # a set of `Borders.for_group`
        ("known", "?"),
        ("lost", "?"),
        ("waits", "?"),  # positions of it are held back
        ("elsewhere", "?"),  # its shard is at another server
    ],
    align=True,
)


@dataclass(frozen=True, slots=True)
class Sightings(Columns):
    """What zones need of positions."""

    tag: NDArray[np.uint32]  # [sighting]
    utc_ns: NDArray[np.int64]  # [sighting]
    tracked: NDArray[np.float32]  # [sighting, 3], metres
    radius_m: NDArray[np.float32]  # [sighting], around `tracked`; NaN if only the time is known
    z_radius_m: NDArray[np.float32]  # [sighting], 0 where z is known


@compiled
def judge(
    tags: NDArray[Any],
    inside: Sets,
    border_columns: tuple[Any, ...],
    rows: NDArray[np.int32],
    sightings: tuple[NDArray[Any], ...],
    live: bool,
    now_s: float,
) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """The events, as [event, 3] of sighting, kind and zone, and which sightings have to wait.

    A live sighting waits if it follows a hole. Any other is passed over unless it is news.
    The tuples are plain, since Numba is slow to recognize named ones at each call.
    """
    borders, (utc_ns, tracked, radius_m, z_radius_m) = Borders(*border_columns), sightings
    changed, waits = np.empty(len(borders.zones), np.int32), np.zeros(len(rows), np.bool_)
    events: list[tuple[int, int, Any]] = [(0, 0, 0) for _ in range(0)]  # of a known type
    for index, row in enumerate(rows):
        tag = tags[row]
        gap_s = (utc_ns[index] - tag.utc_ns) * 1e-9
        if not live and gap_s <= 0:
            continue
        tag.heard_s = now_s
        if live and (tag.waits or gap_s > max(LEAST_HOLE_S, HOLE_PERIODS * tag.period_s)):
            tag.waits = waits[index] = True
            continue
        if tag.utc_ns and gap_s > 0:
            tag.gap_s, tag.period_s = gap_s, min(gap_s, tag.gap_s or gap_s)
        tag.utc_ns = utc_ns[index]
        if tag.lost:
            tag.lost = False
            events.append((index, FOUND, -1))
        at, radius = (tracked[index, 0], tracked[index, 1], tracked[index, 2]), radius_m[index]
        if not len(changed) or not np.isfinite(at[0] + at[1] + radius):
            continue
        z_is_known = z_radius_m[index] == 0
        count = crossings(borders, inside[row], tag.group, at, radius, z_is_known, changed)
        for kind in (LEAVE, ENTER):
            for place in range(count):
                zone = np.int64(changed[place])
                if (inside[row, zone // 64] >> np.uint64(zone % 64)) & np.uint64(1) == (
                    kind == ENTER
                ):
                    events.append((index, kind, zone))
    table = np.empty((len(events), 3), np.int32)
    for place, event in enumerate(events):
        table[place, 0], table[place, 1], table[place, 2] = event
    return table, waits
