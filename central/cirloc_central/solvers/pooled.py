"""The default network, checked against what many epochs of one site show together.

The network judges a site's noise from a single epoch, and expects errors and places like those of
its simulation. A sample of the site's epochs shows the noise far better. With it, a classical fit
gives a second opinion on each position, and no radius is small by luck.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_central.solvers.epochs import MAX_HEARD, Epochs
from cirloc_central.solvers.refit import Floats, Linearized, refit
from cirloc_central.solvers.solver import BLOCK_RANGES, Solutions, Solver
from cirloc_shared.calibration import nan_median
from cirloc_shared.columns import LOCATED

LEAST_NOISE_M = 0.01
FIT_SCALE_M = 0.1
"""The residual from which the fit gives way: a clear wideband range is good to about this."""
SIGMA_OF_MEDIAN = 1.48
"""A Gaussian's standard deviation, in medians of its absolute value."""
WIDEBAND_NOISE_M = (0.6, 1.2)
"""Between these the fit loses its say. Ranges as coarse as Wi-Fi's grow too long with distance,
which only the network allows for."""
OUTSIDE = 0.5
"""Spreads beyond the farthest anchor, from which on the network pulls a tag inwards."""
FAR = 5.0
"""Spreads from the centre, where the search for a tag outside starts."""
OFTEN_OUTSIDE = 0.2
"""Of the epochs. Blocked paths alone throw fewer fits outside."""
OUTSIDE_SIGMAS = 3.0
"""For a tag outside. Two hold 95% of an error along one line, but this one is lopsided too."""
EXPLAINED_SIGMAS = 4.0
"""Noise alone hardly ever leaves a larger residual."""
UNSEEN = 1.1
"""Widens each radius for errors that move a position and leave no residual, such as an antenna's
delay that changes with direction."""


@dataclass(frozen=True, slots=True)
class _Opinions:
    """Both positions of some epochs, as [epoch, 3] in their frame."""

    epochs: Epochs
    network: Floats
    fit: Floats

    def misfit_m(self, position: Floats) -> Floats:
        """[epoch, anchor]: the residuals' sizes, scaled up for the unknowns; NaN if unheard."""
        heard = self.epochs.heard > 0
        residual = np.where(heard, Linearized.at(self.epochs, position).residual.T, np.nan)
        count = heard.sum(axis=1)
        spare = np.maximum(count - 4 + self.epochs.known, 1)
        factor = self.epochs.spread_m * np.sqrt(count / spare)
        return np.asarray(np.abs(residual - nan_median(residual, 1)[:, None]) * factor[:, None])

    def dilution(self, position: Floats) -> Floats:
        """[epoch]: the horizontal error for each metre of noise in the ranges."""
        step = Linearized.at(self.epochs, position).step(self.epochs.heard.T.astype(float), 1e-6)
        return np.asarray(np.sqrt(step.variance[0]))

    def explains(self, position: Floats, noise_m: float) -> NDArray[np.bool_]:
        """Where no range has more of a residual than noise leaves."""
        return np.asarray(np.nanmax(self.misfit_m(position), axis=1) < EXPLAINED_SIGMAS * noise_m)

    def fit_is_outside(self, noise_m: float) -> NDArray[np.bool_]:
        """Where the fit lies well outside the anchors, and explains every range."""
        farthest = np.linalg.norm(self.epochs.anchors[..., :2], axis=2).max(axis=1)
        outside = np.linalg.norm(self.fit[:, :2], axis=1) > farthest + OUTSIDE
        return np.asarray(outside & self.explains(self.fit, noise_m))


class PooledSolver:
    """Locates epochs of one site, of which `sample_m` [epoch, anchor] holds some."""

    def __init__(
        self, network: Solver, anchors_m: Floats, sample_m: Floats, height_m: float | None
    ) -> None:
        self._network, self._anchors_m, self._height_m = network, anchors_m, height_m
        found = network(anchors_m, sample_m, height_m)
        rows = np.flatnonzero(found.refusal == LOCATED)
        self._pooled = len(rows) > 0
        if not self._pooled:
            return
        epochs, position = self._framed(sample_m[rows], found[rows])
        first = _Opinions(epochs, position, position)
        misfit_m = float(np.nanmedian(first.misfit_m(position)))
        self._noise_m = max(SIGMA_OF_MEDIAN * misfit_m, LEAST_NOISE_M)
        self._wideband = float(np.interp(self._noise_m, WIDEBAND_NOISE_M, (1, 0)))
        self._usual_radius_m = float(np.median(found.radius_m[rows] / first.dilution(position)))
        self._often_outside = False
        outside = self._opinions(sample_m[rows], found[rows]).fit_is_outside(self._noise_m)
        self._often_outside = bool(outside.mean() > OFTEN_OUTSIDE)

    def __call__(self, range_m: Floats) -> Solutions:
        found = self._network(self._anchors_m, range_m, self._height_m)
        position, radius_m = found.position.copy(), found.radius_m.copy()
        located = np.flatnonzero((found.refusal == LOCATED) & self._pooled)
        step = BLOCK_RANGES // min(len(self._anchors_m), MAX_HEARD)
        for rows in (located[start : start + step] for start in range(0, len(located), step)):
            opinions = self._opinions(range_m[rows], found[rows])
            position[rows, :2], radius_m[rows] = self._combine(opinions, found.radius_m[rows])
        return replace(found, position=position, radius_m=radius_m)

    def _framed(self, range_m: Floats, found: Solutions) -> tuple[Epochs, Floats]:
        height_m = np.full(len(range_m), self._height_m, float)
        epochs = Epochs.of(self._anchors_m, range_m, height_m, int(found.anchors.max()))
        return epochs, (found.position - epochs.centre_m) / epochs.spread_m[:, None]

    def _opinions(self, range_m: Floats, found: Solutions) -> _Opinions:
        epochs, position = self._framed(range_m, found)
        scale = FIT_SCALE_M / epochs.spread_m.astype(float)
        near = _Opinions(epochs, position, refit(epochs, position, scale))
        if not self._often_outside:
            return near
        # A place beside an anchor can fit like one far behind it, and here that one is likelier.
        start = position.copy()
        start[:, :2] *= FAR / np.maximum(np.linalg.norm(start[:, :2], axis=1), 1e-6)[:, None]
        far = refit(epochs, start, scale)
        worse = np.nansum(near.misfit_m(far) ** 2 - near.misfit_m(near.fit) ** 2, axis=1)
        as_good = worse < (EXPLAINED_SIGMAS * self._noise_m) ** 2
        return replace(near, fit=np.where(as_good[:, None], far, near.fit))

    def _combine(self, opinions: _Opinions, radius_m: Floats) -> tuple[Floats, Floats]:
        """[epoch, 2] positions and [epoch] radii in metres, given the network's radii."""
        epochs, network, fit = opinions.epochs, opinions.network, opinions.fit
        apart_m = np.linalg.norm((fit - network)[:, :2], axis=1) * epochs.spread_m
        # The mean of two positions errs no more than they do on average, and mostly less. A fit
        # that leaves the network's radius has usually followed a blocked path, so its share fades.
        share = 0.5 / (1 + (apart_m / radius_m) ** 4)
        outside = opinions.fit_is_outside(self._noise_m)
        believed = outside & (self._often_outside | ~opinions.explains(network, self._noise_m))
        share = self._wideband * np.where(believed, 1, share)
        position = np.clip(network + share[:, None] * (fit - network), *epochs.bounds())
        least_m = np.where(believed, OUTSIDE_SIGMAS * self._noise_m, self._usual_radius_m)
        least_m = np.maximum(least_m, self._often_outside * OUTSIDE_SIGMAS * self._noise_m)
        radius_m = np.maximum(radius_m, least_m * opinions.dilution(position))
        # Wherever the fit may be right, the radius reaches it.
        reach = np.where(outside, self._wideband, share)
        beyond_m = reach * np.linalg.norm((fit - position)[:, :2], axis=1) * epochs.spread_m
        return epochs.metres(position)[:, :2], UNSEEN * np.hypot(radius_m, beyond_m)
