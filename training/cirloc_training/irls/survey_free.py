"""A bundle made from the receivers' coordinates and the reference tags alone."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from cirloc_central.locating.fusion import Fuser
from cirloc_central.solvers import METHODS
from cirloc_central.solvers.solver import Solver
from cirloc_shared.bundle import HEAD, MANIFEST, Bundle, Manifest, TestVectors, sha256
from cirloc_shared.columns import Bursts
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output
from cirloc_shared.preparation import Preparation
from cirloc_shared.recording import Reference
from cirloc_shared.site import Site, listed
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase
from cirloc_training.calibration import calibrate, ranges_m, reference_errors_m
from cirloc_training.clipping import ADVICE, mostly_clipped
from cirloc_training.free_clocks import open_recording
from cirloc_training.ranges import Matrix

MAX_RESIDUAL_M = 1.0
"""Reference tags that disagree by more cannot all be right about a receiver's offset."""


def survey_free(
    source: Path,
    out: Path,
    height_m: float | None = None,
    method: str = METHODS[0],
    max_residual_m: float = MAX_RESIDUAL_M,
    force: bool = False,
) -> Manifest:
    """Write a bundle for the site of the recording `source`, whose labels are never read."""
    check_output(out, force, MANIFEST)
    if not np.isfinite(height_m or 0):
        raise CirlocError("--height must be a finite number")
    with open_recording(source) as recording:
        site, reference = recording.site, recording.reference
        if (receivers := site.positions) is None:
            raise CirlocError(f"{source} has no receiver coordinates; put them in the site file")
        if reference is None:
            raise CirlocError(f"{source} has no bursts of reference tags, which give the offsets")
        calibration = calibrate([recording], [np.arange(0)])
    if deaf := [name for name in site.names if name not in calibration.offset_s]:
        _explain_useless_windows(source, site, reference, deaf)
        raise CirlocError(
            f"{source}: no reference tag is heard by receiver {listed(deaf)}, so its timing "
            "offset is unknown; add a reference tag in its sight"
        )
    middle = receivers.mean(axis=0, keepdims=True)
    exact_m = ranges_m(middle, receivers)
    solver = Solver(method)
    # The bundle carries its network, so that it outlives the weights of this release.
    files = {HEAD: solver.network} if solver.network else {}
    if reason := solver(receivers, exact_m, height_m).reason[0]:
        raise CirlocError(f"{source}: these receivers can locate nothing: {reason}")
    residual = np.nan_to_num(reference_errors_m(site, calibration))
    if (worst := float(residual.max(initial=0))) > max_residual_m:
        tag, receiver = np.argwhere(residual == worst)[0]
        raise CirlocError(
            f"{source}: at receiver {site.names[receiver]!r}, the reference tag at "
            f"{site.reference_tags[tag].position} disagrees with the others by {worst:.2f} m; "
            "check their coordinates and lines of sight, or raise --max-residual-m"
        )
    manifest = Manifest(
        site,
        method,
        "solver",
        Preparation("timing"),
        calibration,
        height_m=height_m,
        accuracy_m={"reference_residual": worst},
        tools={"cirloc": version("cirloc")},
        sha256={name: sha256(content) for name, content in files.items()},
    )
    manifest = replace(manifest, test=_test_vectors(Bundle(manifest, files), reference, receivers))
    with atomic(out, force, MANIFEST) as draft:
        Bundle(manifest, files).write(draft)
    return manifest


def _explain_useless_windows(
    source: Path, site: Site, reference: Reference, names: list[str]
) -> None:
    """Refuse with the cause, if any of these receivers did report the reference tags."""
    if clipped := mostly_clipped(reference.measurements, site):
        raise CirlocError(
            f"{source}: the reference tags' signal is clipped at receiver {listed(clipped)}, so "
            f"it cannot be timed; {ADVICE}"
        )
    if noisy := [name for name in names if site.index(name) in reference.measurements.receiver]:
        raise CirlocError(
            f"{source}: the reference tags' windows of receiver {listed(noisy)} hold no signal "
            "above the noise, or no other receiver's do; check antennas, cables and gain"
        )


def _test_vectors(bundle: Bundle, reference: Reference, receivers: Matrix) -> TestVectors:
    """Two real windows for the edge, and a burst with exact arrival times for the centre."""
    manifest = bundle.manifest
    site, place = manifest.site, receivers.mean(axis=0, keepdims=True)
    place[0, 2] = receivers[:, 2].min() - 1 if manifest.height_m is None else manifest.height_m
    cir = reference.measurements.windows[:2]
    seconds = ranges_m(place, receivers) / LIGHT_M_PER_S + manifest.calibration.offsets(site)
    t_cir = np.rint(seconds * TimeBase.of(site.radio).rate_hz).astype(np.int64)
    heard, latents = np.ones(t_cir.shape, bool), np.empty((*t_cir.shape, 0), np.int8)
    fixes = Fuser(bundle)(Bursts.from_dense(np.zeros(1, np.uint32), t_cir, latents, heard))
    shift_taps = manifest.preparation.preparer(site.radio)(cir).shift_taps
    return TestVectors(
        *(part.tolist() for part in (cir, shift_taps, latents, t_cir, heard, fixes.position))
    )
