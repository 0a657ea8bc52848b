"""Runs `cirloc demo` on a recording from free clocks, and compares its positions with `locate`'s.

    python -m tests.benchmarks.live_clocks RECORDING BUNDLE

It starts a server and an agent for each receiver, so it wants an idle machine.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np

from cirloc_deploy.rehearsal import demo
from cirloc_deploy.rehearsal.trial import run_trial
from cirloc_shared.bundle import Bundle
from cirloc_training.free_clocks import open_recording
from cirloc_training.locate import Chain

NEAR_M = 0.02


def main(path, bundle):
    outcomes = []

    def kept(*arguments):
        outcomes.append(run_trial(*arguments))
        return outcomes[-1]

    with patch.object(demo, "run_trial", kept):
        print(demo.demo(path, None, bundle, None, browse=False))
    (outcome,), chain = outcomes, Chain(Bundle.read(bundle))
    with open_recording(path, chain.manifest) as recording:
        offline = chain.over(recording)[outcome.row[outcome.burst]]
    live = outcome.positions
    apart_m = np.hypot(*(live.position - offline.position)[:, :2].T)
    fewer = live.used.sum(axis=1) < np.count_nonzero(offline.links.weight, axis=1)
    print(f"{np.sum(apart_m <= NEAR_M):,} of {len(live):,} lie within {NEAR_M} m of locate's")
    print("apart, m (50%, 95%, 99%, most):", np.nanpercentile(apart_m, [50, 95, 99, 100]).round(4))
    print(f"{fewer.sum():,} had fewer links, and {live.time_in_doubt.sum():,} a time in doubt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
