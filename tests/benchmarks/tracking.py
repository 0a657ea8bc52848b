"""Tracks against single bursts on simulated plants, and the tracker's CPU time.

    python -m tests.benchmarks.tracking

Each site gets the bundle of `cirloc survey-free`. The first 2 s, or a slow tag's first burst,
are not scored.
"""

import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cirloc_central.locating.tracking import Tracker
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Columns, Fixes
from cirloc_shared.site import Radio
from cirloc_training.links.first_day import first_day
from cirloc_training.locate import Chain
from cirloc_training.simulator import Simulator, random_plant
from tests.plants import PLANT, traffic, with_track

SEED = 100  # none that the constants were fitted on
RANDOM_PLANTS = 12
UWB_PLANT = replace(PLANT, radio=Radio(998.4e6, 998.4e6 * 64, 64, 64, 3.9936e9, 499.2e6))
TRAFFIC = {
    "roaming, 10 Hz": {"bursts": 36_000},
    "roaming, 1 Hz": {"rate_hz": 1, "tags": 50, "bursts": 6000},
    "roaming, 0.1 Hz": {"rate_hz": 0.1, "tags": 300, "bursts": 6000},
    "parked, 10 Hz": {"speed_m_per_s": 0.001, "tags": 300, "bursts": 15_000},
    "on forks and the ground": {"worn_share": 0, "odd_height_share": 1, "bursts": 12_000},
}


@dataclass(frozen=True, slots=True)
class Walk(Columns):
    """Located bursts in the order of time."""

    tag: np.ndarray
    time_s: np.ndarray
    truth: np.ndarray
    fixes: Fixes


def first_day_chain(scene):
    """From ten seconds of the scene's traffic."""
    with tempfile.TemporaryDirectory() as folder:
        recording = traffic(Path(folder, "traffic.h5"), with_track(scene, bursts=1200), SEED + 1)
        first_day(recording, bundle := Path(folder, "bundle"))
        return Chain(Bundle.read(bundle))


def walk_through(chain, scene, seed, dead=slice(0)):
    """The receivers in the slice `dead` hear nothing."""
    parts = []
    for measurements, labels in Simulator(scene, seed).chunks():
        alive = ~np.isin(measurements.receiver, range(measurements.receivers)[dead])
        fixes = chain(measurements.only(alive), labels.tag)
        parts.append(Walk(labels.tag, labels.time_s, labels.position, fixes)[fixes.located])
    return Walk.concatenate(parts)


def figures(chain, scene):
    """[figure, single or tracked]: mean error, shares inside and confidently wrong, error in z."""
    walk = walk_through(chain, scene, SEED)
    tracks = Tracker(chain.manifest)(walk.tag, walk.time_s, walk.fixes)
    scored = walk.time_s >= max(2, 1 / scene.track.rate_hz)
    columns = []
    for found in (walk.fixes[scored], tracks[scored]):
        miss = found.position - walk.truth[scored]
        error = np.hypot(miss[:, 0], miss[:, 1])
        inside, wrong = error <= found.radius_m, error > np.maximum(1, 3 * found.radius_m)
        columns.append([error.mean(), inside.mean(), wrong.mean(), np.abs(miss[:, 2]).mean()])
    return np.transpose(columns)


def show(name, figures):
    forms = zip(figures, (".3f", ".1%", ".2%", ".2f"), strict=True)
    cells = [f"{single:{form}} / {tracked:{form}}" for (single, tracked), form in forms]
    print("|", " | ".join([name, *cells]), "|", flush=True)


def show_speed(chain, scene, call_size=500):
    walk = walk_through(chain, with_track(scene, bursts=5000), SEED)
    calls = [walk[start : start + call_size] for start in range(0, len(walk), call_size)]
    seconds, tracker = [], Tracker(chain.manifest)
    for _ in range(50):
        start_s = time.process_time()
        for call in calls:
            tracker(call.tag, call.time_s, call.fixes)
        seconds.append(time.process_time() - start_s)
    print(f"{np.median(seconds) / len(walk) * 1e6:.2f} µs a burst, in calls of {call_size}")


def main():
    print("| single / tracked | mean error, m | inside | confidently wrong | error in z, m |")
    print("|---|---|---|---|---|")
    for radio, scene in (("80 MHz", PLANT), ("UWB", UWB_PLANT)):
        chain = first_day_chain(scene)
        for name, changes in TRAFFIC.items():
            show(f"{radio}, {name}", figures(chain, with_track(scene, **changes)))
    seeds = range(SEED, SEED + RANDOM_PLANTS)
    scenes = [with_track(random_plant(seed, 3600), tags=12, rate_hz=10) for seed in seeds]
    sites = [figures(first_day_chain(scene), scene) for scene in scenes]
    show(f"the mean of {RANDOM_PLANTS} random plants, 10 Hz", np.mean(sites, axis=0))
    show_speed(chain, UWB_PLANT)


if __name__ == "__main__":
    main()
