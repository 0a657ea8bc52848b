"""Receivers' timing offsets, and the reference tags' arrivals against which drift is measured."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.schema import OMIT_DEFAULT
from cirloc_shared.site import Site


@dataclass(frozen=True, slots=True)
class Calibration:
    source: Literal["all tags", "reference tags", "survey", "none"] = "none"
    offset_s: dict[str, float] = field(default_factory=dict)  # by receiver; taken off t_CIR
    # By reference tag's id, then by receiver: the calibrated first path's arrival at the survey,
    # in metres, up to one constant per tag.
    baseline_m: dict[str, dict[str, float]] = field(default_factory=dict)
    # What a site file has added or moved, and the server has yet to measure.
    pending_receivers: tuple[str, ...] = field(default=(), metadata=OMIT_DEFAULT)
    pending_tags: tuple[int, ...] = field(default=(), metadata=OMIT_DEFAULT)

    def offsets(self, site: Site) -> NDArray[np.float64]:
        """[receiver] in seconds."""
        return np.array([self.offset_s.get(name, 0.0) for name in site.names])

    def baselines(self, site: Site) -> NDArray[np.float64]:
        """[reference tag, receiver] in metres; NaN where the survey has none."""
        tables = [self.baseline_m.get(str(tag.id), {}) for tag in site.reference_tags]
        rows = [[table.get(name, np.nan) for name in site.names] for table in tables]
        return np.array(rows).reshape(len(tables), len(site.names))


def by_name(site: Site, values: NDArray[np.floating]) -> dict[str, float]:
    """The [receiver] values that are known."""
    return {n: float(v) for n, v in zip(site.names, values, strict=True) if np.isfinite(v)}


def nan_median(values: NDArray[np.floating], axis: int) -> NDArray[np.float64]:
    """`np.nanmedian` of a matrix, without its warning for an empty slice or its Python loop."""
    ordered = np.sort(values.astype(np.float64), axis=axis)
    if not ordered.shape[axis]:
        return np.full(ordered.shape[1 - axis], np.nan)
    count = np.sum(~np.isnan(ordered), axis=axis, keepdims=True)
    low, high = (np.take_along_axis(ordered, i, axis) for i in ((count - 1) // 2, count // 2))
    middle: NDArray[np.float64] = ((low + high) / 2).squeeze(axis)
    return middle


def receiver_effects(values: NDArray[np.floating]) -> NDArray[np.float64]:
    """The [receiver] term of `values[row, receiver] = row's unknown offset + receiver's term`.

    A median polish, so outliers and gaps (NaN) do no harm. The result's median is zero, and it is
    NaN for a receiver with no values.
    """
    effect = np.zeros(values.shape[1])
    for _ in range(6):
        effect = nan_median(values - nan_median(values - effect, 1)[:, None], 0)
    centred: NDArray[np.float64] = effect - nan_median(effect[None], 1)
    return centred
