"""The centre's half of the network: bursts in, fixes out."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.link_head import LinkHead, slot_count
from cirloc_shared.bundle import HEAD, Bundle, Manifest, TestVectors
from cirloc_shared.columns import LOCATED, TOO_FEW, UNLIKE_SURVEY, Bursts, Fixes
from cirloc_shared.errors import CirlocError
from cirloc_shared.litert import Runner
from cirloc_shared.timebase import TimeBase

Head = Callable[[Bursts, NDArray[np.float64]], Fixes]
"""From bursts, and each receiver's timing offset in seconds, to fixes."""


class NetworkHead:
    """A head that was trained for one site alone.

    In: `range_m` and `heard` [burst, receiver], and any `latents` [burst, receiver, latent], all
    float32 and zero where not heard. Out: `position` [burst, 3] and `radius_m` [burst].
    """

    def __init__(self, bundle: Bundle) -> None:
        manifest = self._manifest = bundle.manifest
        entries = [manifest.encoders[name] for name in manifest.site.names if manifest.latents]
        # Whole rows, since numpy is slow to broadcast along a short last axis.
        self._scale = np.array([[e.scale] * manifest.latents for e in entries], np.float32)
        self._zero = np.array([[e.zero_point] * manifest.latents for e in entries], np.float32)
        self._run = Runner(bundle.file(HEAD), HEAD)

    def __call__(self, bursts: Bursts, range_m: NDArray[np.float32]) -> Fixes:
        inputs = {"range_m": range_m, "heard": bursts.heard.astype(np.float32)}
        if self._manifest.latents:
            inputs["latents"] = (bursts.latents - self._zero) * self._scale
            inputs["latents"][~bursts.heard] = 0
        out = self._run(**inputs)
        return judged(self._manifest, out["position"], out["radius_m"])


def judged(
    manifest: Manifest, position: NDArray[np.float32], radius_m: NDArray[np.float32]
) -> Fixes:
    """A network's output, refused where its error radius is over the model's limit."""
    trusted = radius_m <= (manifest.max_radius_m or np.inf)
    trusted &= np.isfinite(position.sum(axis=1))
    refusal = np.where(trusted, LOCATED, UNLIKE_SURVEY).astype(np.uint8)
    return Fixes.without_links(
        position, radius_m, unbounded_z(manifest.height_m, len(position)), refusal
    )


def unbounded_z(height_m: float | None, bursts: int) -> NDArray[np.float32]:
    """`Fixes.z_radius_m` for a method that either assumes z or estimates it with no bound."""
    return np.full(bursts, np.nan if height_m is None else 0, np.float32)


def refuse_too_few(manifest: Manifest, fixes: Fixes, heard: NDArray[np.bool_]) -> Fixes:
    """Refuse the bursts that too few receivers heard, and blank all that are refused."""
    fixes.refusal[heard.sum(axis=1) < manifest.min_receivers] = TOO_FEW
    refused = ~fixes.located
    fixes.position[refused] = fixes.radius_m[refused] = fixes.z_radius_m[refused] = np.nan
    return fixes


class DenseHead:
    """A head with an input for each of the site's receivers: a network, or a solver."""

    def __init__(self, bundle: Bundle) -> None:
        self._base = TimeBase.of(bundle.manifest.site.radio)
        self._head: Callable[[Bursts, NDArray[np.float32]], Fixes]
        if bundle.manifest.head == "solver":
            from cirloc_central.solvers.head import SolverHead

            self._head = SolverHead(bundle)
        else:
            self._head = NetworkHead(bundle)

    def __call__(self, bursts: Bursts, offset_s: NDArray[np.float64]) -> Fixes:
        bursts = bursts.dense(len(offset_s))
        return self._head(bursts, self._base.relative_m(bursts.t_cir, bursts.heard, offset_s))


class Fuser:
    def __init__(self, bundle: Bundle) -> None:
        manifest = self.manifest = bundle.manifest
        if manifest.head == "none":
            raise CirlocError("a site file holds no model; give a bundle")
        self._offset_s = manifest.calibration.offsets(manifest.site)
        self._pending = np.isin(manifest.site.names, manifest.calibration.pending_receivers)
        self._head: Head
        self._tested: Head
        if manifest.head == "links":
            run = Runner(bundle.file(HEAD), HEAD, slot_count(manifest))
            self._head = LinkHead(manifest, run)
            plain = replace(manifest.site, tags=(), floor_m=None, ceiling_m=None)
            self._tested = LinkHead(replace(manifest, site=plain), run)
        else:
            self._head = self._tested = DenseHead(bundle)
        if manifest.test.position:
            self._check()

    def __call__(self, bursts: Bursts, drift_s: NDArray[np.float64] | float = 0.0) -> Fixes:
        """Locate `bursts`. `drift_s` [receiver] is added to the bundle's timing offsets."""
        if self.manifest.calibration.pending_receivers:  # their offsets are not yet known
            bursts = bursts.without(self._pending[bursts.receiver])
        fixes = self._head(bursts, self._offset_s + drift_s)
        return refuse_too_few(self.manifest, fixes, bursts.heard)

    def test_positions(self, test: TestVectors) -> NDArray[np.float32]:
        """The positions of the test's bursts, whatever heights the site file gives later."""
        tag = np.zeros(len(test.heard), np.uint32)
        latents = np.array(test.latents, self.manifest.latent_type)
        t_cir, heard = np.array(test.t_cir, np.int64), np.array(test.heard)
        return self._tested(Bursts.from_dense(tag, t_cir, latents, heard), self._offset_s).position

    def _check(self) -> None:
        test = self.manifest.test
        try:
            good = np.allclose(self.test_positions(test), test.position, atol=0.005)
        except (ValueError, KeyError, IndexError, OverflowError, RuntimeError):
            good = False
        if not good:
            raise CirlocError("the head fails its test vectors")
