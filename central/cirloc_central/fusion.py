"""The centre's half of the network: bursts in, fixes out."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import HEAD, Bundle
from cirloc_shared.columns import LOCATED, TOO_FEW, UNLIKE_SURVEY, Bursts, Fixes
from cirloc_shared.errors import CirlocError
from cirloc_shared.litert import Runner
from cirloc_shared.timebase import TimeBase


class NetworkHead:
    """A trained head.

    In: `latents` [burst, receiver, latent], `range_m` and `heard` [burst, receiver], all float32
    and zero where not heard. Out: `position` [burst, 3] and `radius_m` [burst].
    """

    def __init__(self, bundle: Bundle) -> None:
        manifest = self._manifest = bundle.manifest
        entries = [manifest.encoders[name] for name in manifest.site.names]
        self._scale = np.array([[entry.scale] for entry in entries], np.float32)
        self._zero = np.array([[entry.zero_point] for entry in entries], np.float32)
        self._run = Runner(bundle.file(HEAD), HEAD)

    def __call__(self, bursts: Bursts, range_m: NDArray[np.float32]) -> Fixes:
        heard = bursts.heard.astype(np.float32)
        latents = (bursts.latents - self._zero) * (self._scale * heard[..., None])
        out = self._run(latents=latents, range_m=range_m, heard=heard)
        position, radius_m = out["position"], out["radius_m"]
        trusted = radius_m <= (self._manifest.max_radius_m or np.inf)
        trusted &= np.isfinite(position).all(axis=1)
        return Fixes(position, radius_m, np.where(trusted, LOCATED, UNLIKE_SURVEY).astype(np.uint8))


class Fuser:
    def __init__(self, bundle: Bundle) -> None:
        manifest = self.manifest = bundle.manifest
        if manifest.head == "none":
            raise CirlocError("a site file holds no model; give a bundle")
        self._base = TimeBase.of(manifest.site.radio)
        self._offset_s = manifest.calibration.offsets(manifest.site)
        self._head: Callable[[Bursts, NDArray[np.float32]], Fixes]
        if manifest.head == "solver":
            from cirloc_central.solvers.head import SolverHead

            self._head = SolverHead(bundle)
        else:
            self._head = NetworkHead(bundle)
        if manifest.test.position:
            self._check()

    def __call__(self, bursts: Bursts, drift_s: NDArray[np.float64] | float = 0.0) -> Fixes:
        """Locate `bursts`. `drift_s` [receiver] is added to the bundle's timing offsets."""
        range_m = self._base.relative_m(bursts.t_cir, bursts.heard, self._offset_s + drift_s)
        fixes = self._head(bursts, range_m)
        fixes.refusal[bursts.heard.sum(axis=1) < self.manifest.min_receivers] = TOO_FEW
        refused = ~fixes.located
        fixes.position[refused] = fixes.radius_m[refused] = np.nan
        return fixes

    def _check(self) -> None:
        test = self.manifest.test
        try:
            tag = np.zeros(len(test.heard), np.uint32)
            latents = np.array(test.latents, self.manifest.latent_type)
            fixes = self(Bursts(tag, np.array(test.t_cir, np.int64), latents, np.array(test.heard)))
            good = np.allclose(fixes.position, test.position, atol=0.005)
        except (ValueError, KeyError, IndexError, OverflowError, RuntimeError):
            good = False
        if not good:
            raise CirlocError("the head fails its test vectors")
