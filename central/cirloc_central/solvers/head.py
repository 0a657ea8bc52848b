"""A solver in the place of a bundle's trained head."""

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.fusion import unbounded_z
from cirloc_central.solvers.solver import Solver
from cirloc_shared.bundle import HEAD, Bundle
from cirloc_shared.columns import Bursts, Fixes
from cirloc_shared.errors import CirlocError


class SolverHead:
    """Locates bursts from their first paths alone, by the method that `Manifest.arch` names."""

    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        if (receivers := manifest.site.positions) is None:
            raise CirlocError("a survey-free bundle needs the receivers' positions")
        self._receivers, self._height_m = receivers, manifest.height_m
        self._solve = Solver(
            manifest.arch, weights=bundle.file(HEAD) if HEAD in manifest.sha256 else None
        )
        self._solve.load(len(receivers))

    def __call__(self, bursts: Bursts, range_m: NDArray[np.float32]) -> Fixes:
        heard_m = np.where(bursts.heard, range_m, np.nan)
        found = self._solve(self._receivers, heard_m, self._height_m)
        position, radius_m = found.position.astype(np.float32), found.radius_m.astype(np.float32)
        return Fixes.without_links(
            position, radius_m, unbounded_z(self._height_m, len(bursts)), found.refusal
        )
