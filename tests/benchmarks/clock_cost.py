"""Prints the clock filter's CPU time for a beacon, on square grids of receivers.

python -m tests.benchmarks.clock_cost
"""

import time

import numpy as np

from tests.central.test_clocks import World

BEACON_HZ, SECONDS = 5, 2

for side in (4, 16):
    places = np.mgrid[:side, :side].reshape(2, -1).T
    beacons = np.mgrid[0.5:side:2, 0.5:side:2].reshape(2, -1).T
    world = World(np.linalg.norm(beacons[:, None] - places, axis=2) < 2.3)
    world.send(0, 1, BEACON_HZ)
    history, later = world.history, []
    history.add = later.append
    world.send(1, 1 + SECONDS, BEACON_HZ)
    del history.add
    start_s = time.process_time()
    for beacon in later:
        history.add(beacon)
    spent_s = time.process_time() - start_s
    each_ms, share = spent_s / len(later) * 1e3, spent_s / SECONDS
    print(
        f"{len(places)} receivers, {len(beacons)} beacons: {each_ms:.2f} ms, {share:.0%} of a core"
    )
