"""What fine-tuning saves, and what a wrong height costs, on simulated sites.

    python -m tests.benchmarks.fine_tuning FOLDER

It takes about ten CPU-minutes, and reuses the models that FOLDER already holds.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from cirloc_shared.recording import Labels, Recording, write_recording
from cirloc_training.evaluation.metrics import score
from cirloc_training.model import Model
from cirloc_training.settings import Settings
from cirloc_training.simulator import Obstacle, Scene, Simulator, Track, simulate
from cirloc_training.splits import held_out, slices
from cirloc_training.train import train

HOLDOUT = "long-slices"
BEFORE = Scene(track=Track(bursts=12_000))
ELSEWHERE = Scene(size_m=(55.0, 35.0, 10.0), track=Track(bursts=12_000), site_seed=1)
_FIRST, *_OTHERS = BEFORE.site.receivers
AFTER = replace(
    BEFORE,
    receivers=(replace(_FIRST, position=(_FIRST.position[0] + 3, *_FIRST.position[1:])), *_OTHERS),
    obstacles=(Obstacle(((11.5, 12.0, 0.0), (12.7, 20.0, 5.6))), *BEFORE.boxes[1:]),
)


def model(path, recording, **settings):
    return Model.read(path) if path.exists() else train([recording], path, Settings(**settings))


def show(name, fixes, truth, steps=""):
    metrics = score(fixes, truth)
    figures = (metrics.located, metrics.mae_m, metrics.radius_coverage, metrics.confident_wrong)
    print(f"{name:<24}{steps:>6}", *(f"{figure:8.3f}" for figure in figures), flush=True)


def shortened(recording, share, path):
    """Write a share of the survey that is not held out, in stretches of 2 m."""
    rows = np.setdiff1d(np.arange(len(recording)), held_out(recording, HOLDOUT))
    labels = recording.labels
    chunks = (
        (bursts, Labels(labels.time_s[at], labels.tag[at], labels.position[at]))
        for at, bursts in recording.chunks(slices(recording, rows, 2.0, share))
    )
    write_recording(path, recording.site, chunks, recording.reference, force=True)
    return path


def main(folder):
    for seed, (name, scene) in enumerate({"old": BEFORE, "other": ELSEWHERE, "new": AFTER}.items()):
        if not (folder / f"{name}.h5").exists():
            simulate(scene, folder / f"{name}.h5", seed)
    old = model(folder / "old", folder / "old.h5", holdout=HOLDOUT)
    with Recording(folder / "old.h5") as recording:
        truth = recording.truth()[held_out(recording, HOLDOUT)]
    print(f"{'':<24} steps  located    MAE m   inside    wrong")
    for height_m in (0, -1, 1):
        tags = np.add(truth, (0, 0, height_m))
        bursts = Simulator(BEFORE, 9).measure(tags, np.arange(len(tags), dtype=float))
        show(f"tag {height_m:+} m in height", old(bursts), tags)
    model(folder / "other", folder / "other.h5", holdout=HOLDOUT)
    ways = {
        "afresh": {},
        "from the old model": {"start_from": folder / "old"},
        "head only": {"start_from": folder / "old", "head_only": True},
        "from another site": {"start_from": folder / "other"},
    }
    with Recording(folder / "new.h5") as recording:
        rows = held_out(recording, HOLDOUT)
        truth = recording.truth()[rows]
        show("the old model", old.over(recording, rows), truth)
        for share in (5, 20, 100):
            survey = shortened(recording, share / 100, folder / f"{share}.h5")
            for name, settings in ways.items():
                new = model(folder / f"{share} {name}", survey, **settings)
                show(f"{share}% {name}", new.over(recording, rows), truth, new.card.steps)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
