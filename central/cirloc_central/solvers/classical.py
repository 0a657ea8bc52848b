"""Least squares, plain or reweighted by Huber's or Cauchy's loss, for many epochs at once."""

import numpy as np
from numpy.typing import NDArray

from cirloc_central.solvers.epochs import Epochs
from cirloc_shared import geometry

Floats = NDArray[np.float32]

SCALE = 0.03
"""Of the anchors' spread: the default residual from which a robust loss gives way."""

# Cauchy's loss has many minima, so each loss starts from the result of the milder one.
SCHEDULES = {
    "ls": ["ls"] * 16,
    "huber": ["ls"] * 3 + ["huber"] * 17,
    "cauchy": ["ls"] * 3 + ["huber"] * 13 + ["cauchy"] * 12,
}


def fit(epochs: Epochs, method: str, scale_m: float | None) -> tuple[Floats, Floats]:
    """[epoch, 3] positions and [epoch] error radii, in the epochs' frame."""
    anchors = list(np.ascontiguousarray(epochs.anchors.T))
    ranges, heard = np.ascontiguousarray(epochs.range.T), np.ascontiguousarray(epochs.heard.T)
    scale = SCALE if scale_m is None else scale_m / epochs.spread_m
    low, high = (corner.T for corner in epochs.bounds())
    dims, count = 2 if epochs.known.all() else 3, heard.sum(axis=0)
    # In the anchors' own plane z has no slope, so the search starts below them.
    point = [np.zeros_like(count), np.zeros_like(count), epochs.height - 0.2 * (1 - epochs.known)]
    weight = heard / count
    for loss in SCHEDULES[method]:
        distance, slopes = geometry.linearize(np, point, anchors, dims)
        residual = geometry.centred(np, ranges - distance, weight, axis=0)
        size = np.abs(residual)
        if loss != "ls":
            ratio = size / scale
            weight = heard / (np.maximum(ratio, 1) if loss == "huber" else 1 + ratio * ratio)
            weight /= weight.sum(axis=0)
        # The curvature that Gauss-Newton leaves out grows with the residuals, and so does this.
        hold = 0.3 * (size * weight).sum(axis=0) + 1e-5
        damping = [hold, hold, hold + 1e9 * epochs.known][:dims]
        step = geometry.least_squares(np, slopes, residual, weight, damping, axis=0)
        brake = 1 / np.sqrt(1 + sum(move * move for move in step.move))
        for i, move in enumerate(step.move):
            point[i] = np.minimum(np.maximum(point[i] + (move * brake)[0], low[i]), high[i])
    spare = count - 4 + epochs.known
    noise = ((size * size * weight).sum(axis=0) * count + scale**2) / (spare + 0.25)
    undamped = geometry.least_squares(np, slopes, residual, weight, [1e-4, 1e-4, *damping[2:]], 0)
    radius = (2 + 4 / (spare + 1)) * np.sqrt(noise * undamped.variance[0] / count)
    return np.stack(point, axis=1), radius
