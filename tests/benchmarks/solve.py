"""The errors of `cirloc solve`: python -m tests.benchmarks.solve [FOLDER_OF_MEASURED_SETS]

With no folder it scores simulated sites, beside SciPy's Cauchy fit.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from cirloc_central.solvers.files import Options, solve_files
from cirloc_central.solvers.pooled import PooledSolver
from cirloc_central.solvers.solver import Solver
from tests.range_sites import KINDS, range_site

HEIGHTS_M = {"lund_acoustic": None, "lias_uwb": 0.97, "intel_ftm_80mhz": 1.4, "yu_rtt_library": 0}
SEEDS = range(200, 206)


def measured_errors(folder, height_m, out):
    """[epoch] horizontal errors and radii of the command on one set."""
    files = folder / "anchors.csv", folder / "ranges.csv"
    solve_files(*files, out, Solver(), Options(height_m), force=True)
    found, truth = (
        np.genfromtxt(path, delimiter=",", skip_header=1) for path in (out, folder / "truth.csv")
    )
    return np.linalg.norm(found[:, 1:3] - truth[:, 1:3], axis=1), found[:, 4]


def measured(folder):
    with tempfile.TemporaryDirectory() as scratch:
        for name, height_m in HEIGHTS_M.items():
            error, radius = measured_errors(folder / name, height_m, Path(scratch) / "out.csv")
            print(
                f"{name}: mean {error.mean():.3f}, median {np.median(error):.3f}, "
                f"95% {np.quantile(error, 0.95):.3f}, radius {np.median(radius):.2f}, "
                f"within it {np.mean(error <= radius):.1%}"
            )


def simulated():
    for kind in KINDS:
        ratios, within = [], []
        for site in (range_site(kind, seed, epochs=150) for seed in SEEDS):
            found = PooledSolver(Solver(), site.anchors_m, site.range_m, 1.2)(site.range_m)
            error = site.errors_m(found.position)
            reference = site.errors_m(site.scipy_cauchy(1 if kind == "wi-fi office" else 0.1))
            ratios.append(error.mean() / reference.mean())
            within.append(np.mean(error <= found.radius_m))
        print(
            f"{kind}: {np.mean(ratios):.2f} of SciPy's error, at worst {max(ratios):.2f}; "
            f"within the radius {np.mean(within):.1%}, at worst {min(within):.1%}"
        )


if __name__ == "__main__":
    measured(Path(sys.argv[1])) if sys.argv[1:] else simulated()
