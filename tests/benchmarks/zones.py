"""False events, missed visits and delay of zones, and their CPU time.

    python -m tests.benchmarks.zones                     # simulated plants, and the CPU time
    python -m tests.benchmarks.zones BUNDLE RECORDING    # a labelled recording

Squares of 6 m tile the floor, at 16 random offsets. Each figure is given for cirloc's rule, and
for the plain test of whether the track is in the square. The first 2 s are not scored.
"""

import sys
import time
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from cirloc_central.locating.tracking import Tracker
from cirloc_central.zones.watcher import ZoneWatcher
from cirloc_shared.areas import Zone
from cirloc_shared.bundle import Bundle
from cirloc_training.free_clocks import open_recording
from cirloc_training.locate import Chain
from cirloc_training.simulator import random_plant
from tests.benchmarks.tracking import SEED, UWB_PLANT, Walk, first_day_chain, walk_through
from tests.outputs import UTC_NS, positions
from tests.plants import PLANT, with_track
from tests.zones import box, with_zones

SIDE_M, TILINGS, SKIP_S = 6.0, 16, 2.0
GRACE_S = 2.0
"""An event is false if what it says was true neither in this time before it, nor until the next."""
DEEP_M = 1.0
"""A visit is missed if the tag went so far in, and was never said to be inside meanwhile."""
STOP_S, STOP_M_PER_S = 3.0, 0.02
TRAFFIC = {
    "roaming, 10 Hz": {"bursts": 12_000},
    "roaming, 1 Hz": {"rate_hz": 1, "tags": 30, "bursts": 4000},
    "parked, 10 Hz": {"speed_m_per_s": 0.001, "tags": 30, "bursts": 18_000},
}


def as_positions(tag, time_s, tracked, radius_m):
    utc_ns = UTC_NS + np.rint(time_s * 1e9).astype(np.int64)
    return replace(positions(tag, at=tracked), utc_ns=utc_ns, tracked_radius_m=radius_m)


def said_inside(seen, corners):
    """[rule, square, position] for one tag: cirloc's rule, and the plain one."""
    manifest = with_zones(*(box(str(i), x, y, SIDE_M) for i, (x, y) in enumerate(corners)))
    watcher, changes = ZoneWatcher(manifest), np.zeros((len(corners), len(seen)), int)
    watcher.take(seen)
    if events := watcher.step(manifest, 0):
        changes[events.zone.astype(int), seen.utc_ns.searchsorted(events.time_ns)] = 1
    return np.array([changes.cumsum(axis=1) % 2 == 1, depth_m(seen.tracked, corners) > 0])


def depth_m(at, corners):
    """[square, position], negative outside."""
    return SIDE_M / 2 - np.abs(at[:, :2] - corners[:, None] - SIDE_M / 2).max(axis=2)


def runs(flags):
    """The start and the end of each stretch in which `flags` stays the same."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(flags)) + 1), len(flags)]))


class Score:
    def __init__(self):
        self.events = self.false = self.visits = self.missed = self.borders = self.flapped = 0
        self.delays_s = []

    def add_square(self, time_s, said, true_depth_m):
        true = true_depth_m > 0
        for start, end in runs(said):
            if time_s[start] < SKIP_S or start == 0:
                continue
            self.events += 1
            since = time_s.searchsorted(time_s[start] - GRACE_S)
            right = since + np.flatnonzero(true[since:end] == said[start])
            if not len(right):
                self.false += 1
                continue
            nearest = right[np.abs(right - start).argmin()]
            if crossing := max(begin for begin, _ in runs(true) if begin <= nearest):
                self.delays_s.append(time_s[start] - time_s[crossing])
        for start, end in runs(true):
            if true_depth_m[start:end].max() >= DEEP_M:
                self.visits += 1
                self.missed += not said[start:end].any()

    def add_stop(self, said):
        """`said` is [border, position]. One change may be due; a second one is a flap."""
        self.borders += len(said)
        self.flapped += np.count_nonzero(np.diff(said).sum(axis=1) > 1)

    def cells(self):
        median_s, most_s = np.quantile(self.delays_s or [np.nan], [0.5, 0.9])
        return (
            f"{self.false} of {self.events}",
            f"{self.missed} of {self.visits}",
            f"{median_s:.1f}",
            f"{most_s:.1f}",
            f"{self.flapped} of {self.borders}",
        )


def tilings(truth):
    low, high = truth[:, :2].min(axis=0) - SIDE_M, truth[:, :2].max(axis=0)
    grid = np.array(list(product(*map(np.arange, low, high, (SIDE_M, SIDE_M)))))
    return np.concatenate(grid + np.random.default_rng(0).uniform(0, SIDE_M, (TILINGS, 1, 2)))


def stops(time_s, truth):
    still = np.linalg.norm(np.diff(truth[:, :2], axis=0), axis=1) < STOP_M_PER_S * np.diff(time_s)
    for start, end in runs(still) if len(still) else ():
        start = max(start, time_s.searchsorted(SKIP_S))
        if start < end and still[start] and time_s[end] - time_s[start] >= STOP_S:
            yield slice(start, end)


def add_walk(scores, manifest, walk):
    tracks = Tracker(manifest)(walk.tag, walk.time_s, walk.fixes)
    everyone = as_positions(walk.tag, walk.time_s, tracks.position, tracks.radius_m)
    for tag in np.unique(walk.tag):
        own = walk.tag == tag
        seen, time_s, truth = everyone[own], walk.time_s[own], walk.truth[own]
        corners = tilings(truth)
        for score, said in zip(scores, said_inside(seen, corners), strict=True):
            for pair in zip(said, depth_m(truth, corners), strict=True):
                score.add_square(time_s, *pair)
        # Each side of a square goes through the true place, and through the middle of the track.
        sides = SIDE_M * np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]])
        for stop in stops(time_s, truth):
            places = np.array([truth[stop, :2].mean(axis=0), seen.tracked[stop, :2].mean(axis=0)])
            corners = np.concatenate(places[:, None] - sides)
            for score, said in zip(scores, said_inside(seen, corners), strict=True):
                score.add_stop(said[:, stop])


def show(name, walks):
    scores = Score(), Score()
    for manifest, walk in walks:
        add_walk(scores, manifest, walk)
    cells = map(" / ".join, zip(*(score.cells() for score in scores), strict=True))
    print("|", " | ".join([name, *cells]), "|", flush=True)


def simulated(scene, chain=None):
    chain = chain or first_day_chain(scene)
    return chain.manifest, walk_through(chain, scene, SEED)


def recorded(bundle, path):
    chain = Chain(Bundle.read(bundle))
    with open_recording(path, chain.manifest) as recording:
        labels, fixes = recording.labels, chain.over(recording)
        walk = Walk(labels.tag, labels.time_s - labels.time_s.min(), recording.truth(), fixes)
    walk = walk[fixes.located]
    return chain.manifest, walk[np.argsort(walk.time_s, kind="stable")]


def show_speed(tags=1000, seconds=8, floor_m=(200, 125)):
    """Tags walk at 1.5 m/s and blink at 10 Hz. A step takes 10 rounds, or 2,500 positions."""
    random = np.random.default_rng(0)
    time_s = np.arange(tags * seconds * 10) / (tags * 10)
    tag = np.arange(len(time_s)) % tags
    heading = random.uniform(0, 2 * np.pi, tags)[tag]
    way_m = 1.5 * time_s[:, None] * np.column_stack([np.cos(heading), np.sin(heading)])
    at = np.column_stack([random.uniform(0, floor_m, (tags, 2))[tag] + way_m, np.ones(len(tag))])
    seen = as_positions(tag, time_s, at, np.full(len(tag), 0.5, np.float32))
    turns = np.linspace(0, 2 * np.pi, 16, endpoint=False)
    circle = 8 * np.column_stack([np.cos(turns), np.sin(turns)])
    centres = random.uniform(0, floor_m, (1000, 2))
    layouts = {
        "none": [],
        "1,000 squares, side by side": [
            box(f"{x} {y}", 5 * x, 5 * y, 5) for x in range(40) for y in range(25)
        ],
        "1,000 of 16 corners, 8 deep": [
            Zone(str(i), tuple(map(tuple, centre + circle))) for i, centre in enumerate(centres)
        ],
    }
    print("\n| zones | µs a position in rounds of 1 | of 20 | of 500 |\n|---|---|---|---|")
    for name, zones in layouts.items():
        manifest = with_zones(*zones)
        costs = [min(cost_us(manifest, seen, size) for _ in range(5)) for size in (1, 20, 500)]
        print("|", name, "|", " | ".join(f"{cost:.2f}" for cost in costs), "|")


def cost_us(manifest, seen, size):
    watcher, rounds_a_step, warm = ZoneWatcher(manifest), min(10, 2500 // size), len(seen) // 10
    watcher.take(seen[:warm])
    watcher.step(manifest, 0.025)
    rounds = [seen[start : start + size] for start in range(warm, len(seen), size)][:10_000]
    start_s = time.process_time()
    for count, part in enumerate(rounds, 1):
        watcher.take(part)
        if count % rounds_a_step == 0 or count == len(rounds):
            watcher.step(manifest, 0.025)
    return (time.process_time() - start_s) / sum(map(len, rounds)) * 1e6


def main(*arguments):
    print("| cirloc / plain | false events | missed visits | median delay, s | 90%, s | flapped |")
    print("|---|---|---|---|---|---|")
    if arguments:
        show(arguments[1], [recorded(*arguments)])
        return
    for radio, scene in (("80 MHz", PLANT), ("UWB", UWB_PLANT)):
        chain = first_day_chain(scene)
        for name, changes in TRAFFIC.items():
            show(f"{radio}, {name}", [simulated(with_track(scene, **changes), chain)])
    scenes = [with_track(random_plant(SEED + i, 3600), tags=12, rate_hz=10) for i in range(6)]
    show("6 random plants, 10 Hz", map(simulated, scenes))
    show_speed()


if __name__ == "__main__":
    main(*sys.argv[1:])
