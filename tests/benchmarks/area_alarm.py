"""How often the `area` alarm is raised in a hall that is unchanged, and in one that has changed.

    python -m tests.benchmarks.area_alarm SITES
    python -m tests.benchmarks.area_alarm BUNDLE RECORDING...

The first form takes the default plant, with both radios, and SITES random ones. Each gets the
bundle of `cirloc survey-free`, with a link map from its traffic or from a trolley's survey. Each
day follows three minutes of usual traffic, as on a server that was running before the change.
The second form plays the recordings to a trained bundle, one after the other.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from cirloc_central.locating.link_map import draw_link_map
from cirloc_central.locating.misfit import Misfit
from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from cirloc_training.locate import Chain
from cirloc_training.simulator import random_plant, rearranged, trolley_survey
from tests.benchmarks.tracking import UWB_PLANT, first_day_chain, walk_through
from tests.plants import PLANT, with_track

SEED = 200  # none that the alarm's constants were chosen on
USUAL = {"tags": 12, "rate_hz": 3, "bursts": 12 * 3 * 180}
OTHER = {"tags": 24, "rate_hz": 1, "bursts": 24 * 300, "worn_share": 0.7, "odd_height_share": 0.3}
UPDATE_S = 0.5


def alarms(misfit, tag, time_s, fixes):
    """In words: how many were raised, and when the first was."""
    raised_s = {}
    order = np.flatnonzero(fixes.located)
    order = order[np.argsort(time_s[order], kind="stable")]
    time_s = time_s[order] - time_s.min()
    ends_s = np.arange(UPDATE_S, time_s[-1] + UPDATE_S, UPDATE_S)
    for end_s, rows in zip(ends_s, np.split(order, time_s.searchsorted(ends_s)), strict=False):
        misfit.observe(tag[rows], fixes[rows])
        misfit.update()
        for alarm in misfit.alarms():
            raised_s.setdefault(alarm.subject, end_s)
    return f"{len(raised_s)}, from {min(raised_s.values()):.0f} s" if raised_s else "none"


def simulated(sites):
    print("| site | map from | other tags | receivers dead | rearranged |")
    print("|---|---|---|---|---|")
    scenes = {"default plant": PLANT, "default plant, UWB": UWB_PLANT}
    scenes |= {f"random plant {seed}": random_plant(seed) for seed in range(SEED, SEED + sites)}
    for name, site in scenes.items():
        scene = with_track(site, **USUAL)
        chain, count = first_day_chain(scene), len(scene.site.names)
        # As many as can be dead before the server stops judging the hall.
        dead = slice(2, count - count % 5, 5)
        days = (
            walk_through(chain, with_track(scene, **OTHER), SEED + 2),
            walk_through(chain, scene, SEED + 3, dead),
            walk_through(chain, rearranged(scene, SEED), SEED + 4),
        )
        usual = walk_through(chain, scene, SEED)
        survey = walk_through(chain, trolley_survey(scene, 4000), SEED)
        for source, walk in (("traffic", usual), ("trolley", survey)):
            link_map = draw_link_map(chain.manifest, walk.tag, walk.fixes)
            found = []
            for day in days:
                misfit = Misfit(replace(chain.manifest, link_map=link_map))
                alarms(misfit, usual.tag, usual.time_s, usual.fixes)
                found.append(alarms(misfit, day.tag, day.time_s, day.fixes))
            print("|", " | ".join([name, source, *found]), "|", flush=True)


def recorded(bundle, *paths):
    chain = Chain(Bundle.read(Path(bundle)))
    misfit = Misfit(chain.manifest)
    for path in paths:
        with Recording(path, chain.manifest.site) as recording:
            labels, fixes = recording.labels, chain.over(recording)
        print(f"{path}: {alarms(misfit, labels.tag, labels.time_s, fixes)}")


if __name__ == "__main__":
    simulated(int(sys.argv[1])) if len(sys.argv) == 2 else recorded(*sys.argv[1:])
