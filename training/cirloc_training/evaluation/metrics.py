"""How good positions are. Errors are horizontal, and taken over the bursts that were located."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Fixes

WRONG_M, WRONG_RADII = 1.0, 3.0
"""A position is confidently wrong if its error exceeds both."""


@dataclass(frozen=True, slots=True)
class Metrics:
    """A figure is None where there is nothing to take it from."""

    bursts: int
    located: float  # share of the bursts
    mae_m: float | None = None  # mean
    cep_m: float | None = None  # median
    ce95_m: float | None = None  # 95th percentile
    z_mae_m: float | None = None
    radius_m: float | None = None  # median of the stated radii
    radius_coverage: float | None = None  # share of the positions within their stated radius
    confident_wrong: float | None = None  # share of the bursts


def errors_m(fixes: Fixes, truth: NDArray[np.float64]) -> NDArray[np.float64]:
    """[burst] horizontal distances from [burst, 3] `truth`; NaN where refused."""
    return np.where(fixes.located, np.hypot(*(fixes.position - truth)[:, :2].T), np.nan)


def score(fixes: Fixes, truth: NDArray[np.float64]) -> Metrics:
    """Compare `fixes` with the [burst, 3] true positions. A method without radii gives NaN ones."""
    located = fixes.located
    if not located.any():
        return Metrics(len(fixes), 0.0)
    error, radius = errors_m(fixes, truth)[located], fixes.radius_m[located]
    cep, ce95 = np.percentile(error, [50, 95]).tolist()
    z_mae = float(np.abs(fixes.position[:, 2] - truth[:, 2])[located].mean())
    figures = [float(error.mean()), cep, ce95, z_mae]
    if np.isfinite(radius).all():
        wrong = int(np.sum(error > np.maximum(WRONG_M, WRONG_RADII * radius)))
        figures += [float(np.median(radius)), float(np.mean(error <= radius)), wrong / len(fixes)]
    return Metrics(len(fixes), float(located.mean()), *figures)
