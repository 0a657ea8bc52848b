"""Simulated plants that the shipped model has not seen."""

from dataclasses import replace

from cirloc_shared.recording import Recording
from cirloc_training.evaluation.metrics import score
from cirloc_training.simulator import default_plant, simulate

PLANT = default_plant(1200)


def with_track(scene, **changes):
    return replace(scene, track=replace(scene.track, **changes))


def traffic(path, scene=PLANT, seed=0):
    simulate(scene, path, seed, labelled=False)
    return path


def walks(path, scene=PLANT):
    """Other tags than the traffic's, at places all over the floor."""
    simulate(with_track(scene, bursts=1500, tags=100, rate_hz=0.02), path, seed=1)
    return path


def scored(locator, path, keep=None):
    """The metrics of a `Chain` or a `Model`. `keep` chooses bursts by their true positions."""
    with Recording(path, locator.manifest.site) as recording:
        fixes, truth = locator.over(recording), recording.truth()
    rows = slice(None) if keep is None else keep(truth)
    return score(fixes[rows], truth[rows])
