"""Puts the clocks' doubt into the error radius, and into the links that the tracker weighs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Fixes

RADIUS_OF_RMS = 1.8
"""A circle of so many times the root mean square of a horizontal error holds 95% of it."""


def with_doubt(fixes: Fixes, doubt_m: NDArray[np.float32]) -> Fixes:
    """`doubt_m` [burst, receiver] is the standard error of each link's clock; 0 for no link."""
    links = fixes.links
    if links.receiver.shape[1]:
        own_m = np.take_along_axis(doubt_m, links.receiver, axis=1)
        # How x and y move with each link, in a fit that also finds the time of sending.
        slope = np.nan_to_num(links.slope.astype(np.float64))
        slope[..., 2] = 1
        weighted = (slope * np.nan_to_num(links.weight)[..., None]).swapaxes(1, 2)
        moves = np.linalg.solve(weighted @ slope + 1e-6 * np.eye(3), weighted)[:, :2]
        variance = ((moves * own_m[:, None]) ** 2).sum(axis=(1, 2))
        early_m, late_m = np.hypot(links.early_m, own_m), np.hypot(links.late_m, own_m)
        links = replace(links, early_m=early_m, late_m=late_m)
    else:  # in a usual geometry, a position errs about as much as one link
        variance = (doubt_m**2).sum(axis=1) / np.maximum((doubt_m > 0).sum(axis=1), 1)
    radius_m = np.sqrt(fixes.radius_m**2 + RADIUS_OF_RMS**2 * variance).astype(np.float32)
    z_radius_m = fixes.z_radius_m * radius_m / np.maximum(fixes.radius_m, np.float32(1e-6))
    return replace(fixes, radius_m=radius_m, z_radius_m=z_radius_m, links=links)
