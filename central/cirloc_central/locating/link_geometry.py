"""What the directions of a burst's links say about its error.

With weights w, and slopes s less their weighted mean, the links' information is sum(w s s^T).
Taking the mean out removes the offset that the links share.
"""

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compiled

Floats = NDArray[np.float32]

LEAST_INFORMATION = 1e-5
"""This share of the links' weight is added on each axis, in case they leave one free."""


def link_geometry(slope: Floats, weight: Floats) -> tuple[NDArray[np.float64], Floats]:
    """From the columns of `LinkFits`, the error's shape [burst, 3] and the z slopes [burst, slot].

    The shape is xx, xy and yy of the covariance at a given z, scaled to (xx + yy) / 2 = 1. Without
    links it is a circle. A z slope is what is left of a link's slope in z when x, y and the offset
    follow z so as to fit the links best.
    """
    shape, z_slope = np.empty((len(weight), 3)), np.empty_like(weight)
    _fill(slope, weight, shape, z_slope)
    return shape, z_slope


@compiled
def _fill(slope: Floats, weight: Floats, shape: NDArray[np.float64], z_slope: Floats) -> None:
    for burst in range(len(weight)):
        # Each name is the weighted sum of the product of those parts of the slope.
        total = x = y = z = xx = xy = xz = yy = yz = 0.0
        for slot in range(weight.shape[1]):
            w = np.float64(weight[burst, slot])
            if w > 0:
                sx, sy, sz = slope[burst, slot, 0], slope[burst, slot, 1], slope[burst, slot, 2]
                total, x, y, z = total + w, x + w * sx, y + w * sy, z + w * sz
                xx, xy, xz = xx + w * sx * sx, xy + w * sx * sy, xz + w * sx * sz
                yy, yz = yy + w * sy * sy, yz + w * sy * sz
        if total == 0:
            shape[burst, 0], shape[burst, 1], shape[burst, 2] = 1.0, 0.0, 1.0
            continue
        mean_x, mean_y, mean_z, least = x / total, y / total, z / total, LEAST_INFORMATION * total
        xx, xy, xz = xx - mean_x * x + least, xy - mean_x * y, xz - mean_x * z
        yy, yz = yy - mean_y * y + least, yz - mean_y * z
        scale = 2 / (xx + yy)
        shape[burst, 0], shape[burst, 1], shape[burst, 2] = yy * scale, -xy * scale, xx * scale
        determinant = xx * yy - xy * xy
        by_x, by_y = (yy * xz - xy * yz) / determinant, (xx * yz - xy * xz) / determinant
        for slot in range(weight.shape[1]):
            sx, sy, sz = slope[burst, slot, 0], slope[burst, slot, 1], slope[burst, slot, 2]
            z_slope[burst, slot] = sz - mean_z - by_x * (sx - mean_x) - by_y * (sy - mean_y)
