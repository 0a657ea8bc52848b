"""Prints the error on a simulated UWB plant, with wired clocks and against the beacons' rate.

python -m tests.benchmarks.beacon_rates
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from cirloc_shared.site import Radio
from cirloc_training.evaluation.evaluate import evaluate
from cirloc_training.links.first_day import first_day
from cirloc_training.simulator import Crystals, default_plant, simulate

UWB = Radio(998.4e6, 63.8976e9, 64, 40, 6489.6e6, 499.2e6)
RATES_HZ = (None, 20, 10, 5, 2, 1, 0.5)
BURSTS = 3600


def row(rate_hz, folder):
    scene = replace(default_plant(BURSTS), radio=UWB)
    if rate_hz:
        free = replace(UWB, clocks="free")
        scene = replace(scene, radio=free, crystals=Crystals(beacon_hz=rate_hz))
    simulate(scene, folder / "traffic.h5", labelled=False)
    simulate(scene, folder / "walks.h5", seed=1)
    first_day(folder / "traffic.h5", folder / "bundle")
    (result,) = evaluate([folder / "bundle"], folder / "walks.h5", skip_s=4).results
    single, tracked = result.metrics, result.tracked.metrics
    errors = (f"{each:.3f}" for each in (single.mae_m, single.cep_m, tracked.mae_m))
    return [f"{single.located:.1%}", *errors, f"{single.radius_coverage:.1%}"]


if __name__ == "__main__":
    print("| each beacon, Hz | located | mean error | median | tracked | in radius |")
    for rate_hz in RATES_HZ:
        with tempfile.TemporaryDirectory() as scratch:
            print(
                f"| {rate_hz or 'wired'} | {' | '.join(row(rate_hz, Path(scratch)))} |", flush=True
            )
