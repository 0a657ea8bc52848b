"""Solves a burst's links again, now that a track says where the tag probably is.

A head must guess from one burst which links are blocked. A track knows more: a link that is late
at the track's position loses weight, and one that is on time there gains it. With a link's slope s
and residual r, and the `move` from the fix to that position,

    w = the head's weight * link_weight(r - s . move) / link_weight(r)

The new fix is the least-squares solution with these weights. Taking the weighted means out of s
and r removes the offset that the links share.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compilable
from cirloc_shared.link_error import EARLY_FREEDOM, LATE_FREEDOM

Floats = NDArray[np.float32]
Pair = tuple[float, float]
Triple = tuple[float, float, float]

LEAST_INFORMATION = 0.0005
"""This share of the links' weight is added on each axis, in case they leave one free."""
HEAD_SHARE = 0.45
"""A head's fix is not quite the least-squares one. This share of its difference is kept."""


class Links(NamedTuple):
    """The columns of `LinkFits`, in a form that Numba takes."""

    slope: Floats
    residual_m: Floats
    early_m: Floats
    late_m: Floats
    weight: Floats


class Refit(NamedTuple):
    """Without links, the fix stays as it is and its error is round."""

    shift_m: Triple  # from the head's fix: x and y at the track's z, and z by the links alone
    shape: Triple  # xx, xy and yy of its covariance, scaled to (xx + yy) / 2 = 1
    widening: float  # its variance in x and y, over that with the head's weights
    z_variance_m2: float  # of that z; 0 without links


class Sums(NamedTuple):
    """The normal equations. `xy` is the sum of w s_x s_y, `xr` that of w s_x r, and so on."""

    mean_slope: Triple
    xx: float
    xy: float
    xz: float
    yy: float
    yz: float
    zz: float
    xr: float
    yr: float
    zr: float


@compilable
def refit(links: Links, burst: int, move: Triple, blur_m2: float, room: Floats) -> Refit:
    """`blur_m2` is added to the links' squared scales. `room` [1, slot] takes the new weights."""
    before = _sums(links, burst, links.weight, burst)
    if not before.xx > 0:
        return Refit((0.0, 0.0, 0.0), (1.0, 0.0, 1.0), 1.0, 0.0)
    for slot in range(room.shape[1]):
        at_fix = at_track = np.float64(links.residual_m[burst, slot])
        for axis in range(3):
            at_track -= (links.slope[burst, slot, axis] - before.mean_slope[axis]) * move[axis]
        scales = links.early_m[burst, slot] ** 2 + blur_m2, links.late_m[burst, slot] ** 2 + blur_m2
        factor = link_weight(at_track, *scales) / link_weight(at_fix, *scales)
        room[0, slot] = links.weight[burst, slot] * factor
    after = _sums(links, burst, room, 0)

    x, y = _solve(after, after.xr, after.yr)  # at the fix's z
    by_x, by_y = _solve(after, after.xz, after.yz)  # how far x and y fall as z rises
    z_variance_m2 = 1 / (after.zz - by_x * after.xz - by_y * after.yz)
    z = z_variance_m2 * (after.zr - by_x * after.xr - by_y * after.yr)
    old_x, old_y = _solve(before, before.xr, before.yr)
    x -= HEAD_SHARE * old_x + by_x * move[2]
    y -= HEAD_SHARE * old_y + by_y * move[2]
    scale = 2 / (after.xx + after.yy)
    shape = after.yy * scale, -after.xy * scale, after.xx * scale
    return Refit((x, y, z), shape, _variance(after) / _variance(before), z_variance_m2)


@compilable
def link_weight(error: float, early_m2: float, late_m2: float) -> float:
    """`link_error.weight` for one link. Numba cannot compile the form that Keras needs."""
    freedom, scale_m2 = (LATE_FREEDOM, late_m2) if error > 0 else (EARLY_FREEDOM, early_m2)
    return (freedom + 1) / (freedom * scale_m2 + error * error)


@compilable
def _sums(links: Links, burst: int, weight: Floats, row: int) -> Sums:
    """With the weights `weight[row]`. All are NaN if the burst has no links."""
    total = x = y = z = r = xx = xy = xz = yy = yz = zz = xr = yr = zr = 0.0
    for slot in range(weight.shape[1]):
        w = np.float64(weight[row, slot])
        if w > 0:
            slope, residual = links.slope, links.residual_m[burst, slot]
            sx, sy, sz = slope[burst, slot, 0], slope[burst, slot, 1], slope[burst, slot, 2]
            total, x, y, z, r = total + w, x + w * sx, y + w * sy, z + w * sz, r + w * residual
            xx, xy, xz = xx + w * sx * sx, xy + w * sx * sy, xz + w * sx * sz
            yy, yz, zz = yy + w * sy * sy, yz + w * sy * sz, zz + w * sz * sz
            xr, yr, zr = xr + w * sx * residual, yr + w * sy * residual, zr + w * sz * residual
    mean_x, mean_y, mean_z, least = x / total, y / total, z / total, LEAST_INFORMATION * total
    xx, xy, xz = xx - mean_x * x + least, xy - mean_x * y, xz - mean_x * z
    yy, yz, zz = yy - mean_y * y + least, yz - mean_y * z, zz - mean_z * z + least
    xr, yr, zr = xr - mean_x * r, yr - mean_y * r, zr - mean_z * r
    return Sums((mean_x, mean_y, mean_z), xx, xy, xz, yy, yz, zz, xr, yr, zr)


@compilable
def _solve(sums: Sums, x: float, y: float) -> Pair:
    """[[xx, xy], [xy, yy]]^-1 (x, y)"""
    determinant = sums.xx * sums.yy - sums.xy**2
    return (sums.yy * x - sums.xy * y) / determinant, (sums.xx * y - sums.xy * x) / determinant


@compilable
def _variance(sums: Sums) -> float:
    """In x and y together."""
    return (sums.xx + sums.yy) / (sums.xx * sums.yy - sums.xy**2)
