"""How good positions are. Errors are over the located bursts, and horizontal unless named z."""

from dataclasses import dataclass, replace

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
    # These two are of the positions whose z is estimated with a bound.
    z_radius_m: float | None = None  # median of the stated bounds
    z_radius_coverage: float | None = None  # share whose z is within its bound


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
    z_error, z_radius = np.abs(fixes.position - truth)[located, 2], fixes.z_radius_m[located]
    metrics = Metrics(
        len(fixes), float(located.mean()), float(error.mean()), cep, ce95, float(z_error.mean())
    )
    if np.isfinite(radius).all():
        wrong = error > np.maximum(WRONG_M, WRONG_RADII * radius)
        metrics = replace(
            metrics,
            radius_m=float(np.median(radius)),
            radius_coverage=float(np.mean(error <= radius)),
            confident_wrong=int(wrong.sum()) / len(fixes),
        )
    if (bounded := z_radius > 0).any():
        metrics = replace(
            metrics,
            z_radius_m=float(np.median(z_radius[bounded])),
            z_radius_coverage=float(np.mean(z_error[bounded] <= z_radius[bounded])),
        )
    return metrics
