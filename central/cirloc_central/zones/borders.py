"""Decides when a track has entered or left a zone.

A track must be past the border by a margin that grows with its radius. So a tag that stands on a
border stays on the side that it came from. docs/zones.md says how the margin was chosen.

A set of zones is a row of 64-bit words, with a bit for each zone.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from cirloc_central.compiled import Record, compilable
from cirloc_shared.areas import Zone
from cirloc_shared.site import Site

MARGIN_RADII = 0.7
LEAST_MARGIN_M = 0.1
Z_MARGIN_M = 0.25
"""For a z that is estimated. In a low zone, it is a quarter of the height."""
MOST_DEPTH_WIDTHS = 1 / 8
"""No tag need go deeper into a zone than this. It must then go further out to leave."""
MOST_RADIUS_WIDTHS = 2.0
"""A track with a larger radius says too little about so small a zone to enter it."""

Sets = NDArray[np.uint64]  # [set, word]
Place = tuple[float, float, float]

_ZONE = np.dtype(
    [
        ("first", "i4"),  # its corners are corners[first:end]
        ("end", "i4"),
        ("width_m", "f8"),  # 4 * area / perimeter, which is the side of a square
        ("z_m", "f4", 2),  # from, to
        ("enter_z_m", "f4", 2),  # an estimated z enters within this range ...
        ("stay_z_m", "f4", 2),  # ... and leaves beyond this one
    ]
)


class Borders(NamedTuple):
    """A site's zones as arrays. The sides of their bounding boxes cut each axis into strips."""

    zones: NDArray[Any]
    corners: NDArray[np.float64]  # [corner, 2]
    x_cuts: NDArray[np.float64]
    x_strips: Sets  # the zones that reach into each strip
    y_cuts: NDArray[np.float64]
    y_strips: Sets
    for_group: Sets  # the zones that count each group's tags; set 0 is for any other tag

    @classmethod
    def of(cls, site: Site) -> "Borders":
        zones = np.zeros(len(site.zones), _ZONE)
        sizes = np.array([len(zone.polygon) for zone in site.zones], int)
        zones["end"] = sizes.cumsum()
        zones["first"] = first = zones["end"] - sizes
        corners = np.array([at for zone in site.zones for at in zone.polygon], float).reshape(-1, 2)
        zones["width_m"] = _widths_m(corners, first, sizes)
        z_range_m = site.z_range_m
        heights = np.reshape([_heights_m(zone, *z_range_m) for zone in site.zones], (-1, 3, 2))
        zones["z_m"], zones["enter_z_m"], zones["stay_z_m"] = heights.swapaxes(0, 1)
        low, high = np.minimum.reduceat(corners, first), np.maximum.reduceat(corners, first)
        counted = [
            [not zone.groups or group in zone.groups for zone in site.zones]
            for group in (None, *named_groups(site))
        ]
        x_strips, y_strips = (_strips(low[:, axis], high[:, axis]) for axis in range(2))
        return cls(zones, corners, *x_strips, *y_strips, _packed(np.array(counted, bool)))


def named_groups(site: Site) -> list[str]:
    """The groups of `Borders.for_group`, from its set 1 on."""
    return sorted({group for zone in site.zones for group in zone.groups})


def members(sets: Sets) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each set's index and each zone that is in it, as pairs."""
    row, word = sets.nonzero()
    bits = np.unpackbits(sets[row, word].astype("<u8").view(np.uint8), bitorder="little")
    which, bit = np.divmod(bits.nonzero()[0], 64)
    return row[which], word[which] * 64 + bit


def add_members(sets: Sets, row: NDArray[np.integer], zone: NDArray[np.integer]) -> None:
    np.bitwise_or.at(sets, (row, zone // 64), np.uint64(1) << (zone % 64).astype(np.uint64))


def _packed(flags: NDArray[np.bool_]) -> Sets:
    """From [set, zone]."""
    whole_words = np.pad(flags, ((0, 0), (0, -flags.shape[1] % 64)))
    return np.packbits(whole_words, axis=1, bitorder="little").view("<u8")


def _strips(low: NDArray[np.float64], high: NDArray[np.float64]) -> tuple[NDArray[Any], Sets]:
    cuts = np.unique([low, high])
    start = np.append(-np.inf, cuts)[:, None]
    return cuts, _packed((low <= start) & (start < high))


def _widths_m(corners: NDArray[Any], first: NDArray[Any], sizes: NDArray[Any]) -> NDArray[Any]:
    following = np.arange(len(corners)) + 1
    following[first + sizes - 1] = first
    x, y = (corners - corners[np.repeat(first, sizes)]).T
    dx, dy = (corners[following] - corners).T
    area = np.abs(np.add.reduceat(x * dy - y * dx, first)) / 2
    return np.asarray(4 * area / np.add.reduceat(np.hypot(dx, dy), first))


def _heights_m(zone: Zone, floor_m: float, ceiling_m: float) -> tuple[float, ...]:
    """The three ranges of `_ZONE`. No tag passes the floor or the ceiling: those need no margin."""
    low, high = zone.z or (-math.inf, math.inf)
    margin = min(Z_MARGIN_M, (high - low) / 4)
    enter_low = low + (margin if low > floor_m else -margin)
    enter_high = high - (margin if high < ceiling_m else -margin)
    return low, high, enter_low, enter_high, low - margin, high + margin


@compilable
def crossings(
    borders: Borders,
    inside: NDArray[np.uint64],
    group: int,
    at: Place,
    radius_m: float,
    z_is_known: bool,
    changed: NDArray[np.int32],
) -> int:
    """Update the set `inside`, write the zones that it changed in to `changed`, and count them."""
    x_strip = np.searchsorted(borders.x_cuts, at[0], side="right")
    y_strip = np.searchsorted(borders.y_cuts, at[1], side="right")
    count, one = 0, np.uint64(1)
    for word in range(len(inside)):
        counted = borders.for_group[group, word]
        near = borders.x_strips[x_strip, word] & borders.y_strips[y_strip, word] & counted
        left_to_check = near | inside[word]
        while left_to_check:
            place: Any = trailing_zeros(left_to_check)  # type: ignore[call-arg]
            index, bit = word * 64 + np.int64(place), one << place
            left_to_check ^= bit
            zone = borders.zones[index]
            if inside[word] & bit:
                crossed = not counted & bit or _leaves(
                    zone, borders.corners, at, radius_m, z_is_known
                )
            else:
                crossed = _enters(zone, borders.corners, at, radius_m, z_is_known)
            if crossed:
                inside[word] ^= bit
                changed[count] = index
                count += 1
    return count


@compilable
def _enters(
    zone: Record, corners: NDArray[Any], at: Place, radius_m: float, z_is_known: bool
) -> bool:
    z_m = zone.z_m if z_is_known else zone.enter_z_m
    return bool(
        z_m[0] <= at[2] < z_m[1]
        and radius_m <= MOST_RADIUS_WIDTHS * zone.width_m
        and _holds(zone, corners, at)
        and _is_clear(zone, corners, at, _margins_m(zone, radius_m)[0])
    )


@compilable
def _leaves(
    zone: Record, corners: NDArray[Any], at: Place, radius_m: float, z_is_known: bool
) -> bool:
    z_m = zone.z_m if z_is_known else zone.stay_z_m
    if at[2] < z_m[0] or at[2] >= z_m[1]:
        return True
    margin_m = _margins_m(zone, radius_m)[1]
    return not _holds(zone, corners, at) and _is_clear(zone, corners, at, margin_m)


@compilable
def _margins_m(zone: Record, radius_m: float) -> tuple[float, float]:
    """To enter, and to leave."""
    margin_m = max(LEAST_MARGIN_M, MARGIN_RADII * radius_m)
    enter_m = min(margin_m, MOST_DEPTH_WIDTHS * zone.width_m)
    return enter_m, 2 * margin_m - enter_m


@compilable
def _holds(zone: Record, corners: NDArray[Any], at: Place) -> bool:
    """Whether a ray from `at` along x crosses an odd number of edges."""
    odd = False
    x0, y0 = corners[zone.end - 1, 0] - at[0], corners[zone.end - 1, 1] - at[1]
    for corner in range(zone.first, zone.end):
        x1, y1 = corners[corner, 0] - at[0], corners[corner, 1] - at[1]
        odd ^= ((y0 > 0) != (y1 > 0)) & ((x0 * y1 > x1 * y0) == (y1 > y0))
        x0, y0 = x1, y1
    return odd


@compilable
def _is_clear(zone: Record, corners: NDArray[Any], at: Place, margin_m: float) -> bool:
    """Whether every edge is further than `margin_m` from `at`."""
    x0, y0 = corners[zone.end - 1, 0] - at[0], corners[zone.end - 1, 1] - at[1]
    for corner in range(zone.first, zone.end):
        x1, y1 = corners[corner, 0] - at[0], corners[corner, 1] - at[1]
        dx, dy = x1 - x0, y1 - y0
        share = min(max(-(x0 * dx + y0 * dy) / max(dx * dx + dy * dy, 1e-12), 0.0), 1.0)
        if (x0 + share * dx) ** 2 + (y0 + share * dy) ** 2 <= margin_m**2:
            return False
        x0, y0 = x1, y1
    return True
