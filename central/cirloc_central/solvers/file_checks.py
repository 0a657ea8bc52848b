"""What only a whole file of ranges shows: a wrong unit, and values that stand for "not heard"."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_central.solvers import UNITS_M
from cirloc_central.solvers.refit import Floats
from cirloc_central.solvers.solver import MAX_METRES, Solver
from cirloc_shared.calibration import nan_median

JUDGED_EPOCHS = 300
SPIKE = 10
"""A value is suspect if it is so many times as frequent as the values next to it."""
MISFITS = 5
"""A suspect value is no range if its residuals are so many times those of the others."""
UNEXPLAINED = 0.3
"""Of the differences between an epoch's ranges. In the right unit, even Wi-Fi leaves less."""
CLEARLY_BETTER = 2.5
IMPOSSIBLE = 3
"""Distances from one point differ by no more than their anchors' spread. So many spreads are
beyond blocked paths too."""
FAR_APART_M, LEAST_SPREAD_M = 100, 0.5
"""Limits of a likely site: of the distance between anchors, and of their spread."""


@dataclass(frozen=True, slots=True)
class Marker:
    """A value that some columns may hold in place of a range."""

    value: float
    columns: NDArray[np.bool_]  # [anchor]

    def cells(self, values: Floats) -> NDArray[np.bool_]:
        return np.asarray((values == self.value) & self.columns)


def without(markers: list[Marker], values: Floats) -> Floats:
    for marker in markers:
        values = np.where(marker.cells(values), np.nan, values)
    return values


def suspects(sample: Floats) -> list[Marker]:
    """The usual markers 0 and -1, an extreme that comes again, and values that are too frequent."""
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    suspect = np.isin(values, (0, -1))
    suspect[:1] |= (counts[:1] > 1) & (values[:1] < 0)
    suspect[-1:] |= counts[-1:] > 1
    for i in np.argsort(counts)[-3:]:
        suspect[i] |= counts[i] > SPIKE * np.median(counts[max(i - 5, 0) : i + 6])
    markers = []
    for value in values[suspect].tolist():
        # A column of nothing else is judged apart: it may be the reference of time differences.
        holds = sample == value
        constant = holds.any(axis=0) & (holds | np.isnan(sample)).all(axis=0)
        markers += [Marker(value, constant), Marker(value, ~constant)]
    return [marker for marker in markers if marker.cells(sample).any()]


@dataclass(frozen=True, slots=True)
class Checker:
    """Judges a file by how well positions explain a sample of its epochs."""

    anchors_m: Floats  # [anchor, 3]
    height_m: float | None
    solver: Solver

    def is_marker(self, suspect: Marker, sample: Floats, rest_m: Floats, unit_m: Floats) -> bool:
        """Whether the value misfits the positions that `rest_m`, free of all suspects, gives."""
        cells = suspect.cells(sample)
        rows = np.flatnonzero(cells.any(axis=1))
        rows = rows[np.argsort(np.isnan(rest_m[rows]).sum(axis=1), kind="stable")[:JUDGED_EPOCHS]]
        found = self.solver(self.anchors_m, rest_m[rows], self.height_m)
        if not (located := ~np.isnan(found.radius_m)).any():
            return self._looks_like_marker(suspect, cells[rows], rest_m, unit_m)
        rows, found = rows[located], found[located]
        distance_m = self._distances_m(found.position)
        offset_m = nan_median(rest_m[rows] - distance_m, 1)[:, None]
        others_m = np.nanmedian(np.abs(rest_m[rows] - distance_m - offset_m))
        own_m = np.median(np.abs(suspect.value * unit_m - distance_m - offset_m)[cells[rows]])
        return bool(own_m > max(MISFITS * others_m, np.median(found.radius_m)))

    def _looks_like_marker(
        self, suspect: Marker, cells: NDArray[np.bool_], rest_m: Floats, unit_m: Floats
    ) -> bool:
        """For a value whose epochs have too few other ranges to test it."""
        value_m, others_m = suspect.value * unit_m.max(), rest_m[~np.isnan(rest_m)]
        if value_m > 0:
            size_m = np.linalg.norm(np.ptp(self.anchors_m, axis=0))
            return bool(len(others_m) and value_m > others_m.max() + size_m)
        # Time differences have one zero in every epoch, and perhaps negative values.
        is_reference = value_m == 0 and len(cells) >= min(len(rest_m), JUDGED_EPOCHS)
        is_reference &= bool(np.median(cells.sum(axis=1)) == 1)
        return not is_reference and not np.count_nonzero(others_m < 0) > len(others_m) / 10

    def both_in_small_units(self, range_m: Floats) -> bool:
        """Whether anchors lie as far apart, and ranges are as round, as in mm or cm."""
        apart_m = np.sqrt(self.anchors_m.var(axis=0).sum() / len(self.anchors_m))
        return bool(apart_m > FAR_APART_M and not np.nansum(range_m % 1))

    def wrong_unit(self, range_m: Floats, ranges_sure: bool, anchors_sure: bool) -> str | None:
        """Why ranges and anchors seem to differ in their units, and the option that mends it."""
        spare = np.sum(~np.isnan(range_m), axis=1) - 3 - (self.height_m is None)
        if (spare < 0).all():
            return None
        range_m = range_m[spare >= min(spare.max(), 1)][:JUDGED_EPOCHS]
        range_m = range_m - nan_median(range_m, 1)[:, None]
        variation_m = nan_median(np.abs(range_m), 1)
        spread_m = np.sqrt(self.anchors_m.var(axis=0).sum())
        impossible = np.median(variation_m) > IMPOSSIBLE * spread_m > 0
        as_given = self._unexplained(range_m)
        if not impossible and not as_given > UNEXPLAINED:
            return None
        guesses = {}
        for unit, metres in UNITS_M.items():
            if unit != "m" and not anchors_sure and spread_m * metres > LEAST_SPREAD_M:
                guesses[1 / metres] = f"the anchors are in {unit}; give --anchor-unit {unit}"
            if unit != "m" and not ranges_sure:
                guesses[metres] = f"the ranges are in {unit}; give --unit {unit}"
        left = {factor: self._unexplained(range_m * factor) for factor in guesses}
        best = min(left, key=left.__getitem__, default=0)
        if best and spare.max() > 0 and left[best] < min(as_given / CLEARLY_BETTER, UNEXPLAINED):
            return f"the ranges do not fit the anchors, but they do if {guesses[best]}"
        if impossible:
            return (
                f"the ranges of an epoch differ by about {np.median(variation_m):,.0f} m, which "
                f"anchors {spread_m:,.1f} m from their centre cannot explain; if they are in mm "
                "or cm, give --unit"
            )
        return None

    def _unexplained(self, range_m: Floats) -> float:
        """The share of the differences between ranges that a usual epoch's position leaves."""
        range_m = np.clip(range_m, -MAX_METRES, MAX_METRES)
        found = Solver("cauchy")(self.anchors_m, range_m, self.height_m)
        left_m, whole_m = (
            np.nansum(np.abs(values - nan_median(values, 1)[:, None]), axis=1)
            for values in (range_m - self._distances_m(found.position), range_m)
        )
        telling = ~np.isnan(found.radius_m) & (whole_m > 0)
        return float(np.median(left_m[telling] / whole_m[telling])) if telling.any() else 0.0

    def _distances_m(self, position: Floats) -> Floats:
        return np.asarray(np.linalg.norm(position[:, None] - self.anchors_m, axis=2))
