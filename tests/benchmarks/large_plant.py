"""What the offline commands cost in a simulated grid plant, and how well its bundles locate.

    python -m tests.benchmarks.large_plant RECEIVERS OUT [first-day] [traffic] [survey]

All three by default. Recordings that are in OUT already are used again.
The walks are of other tags than the traffic, with antennas of their own.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from cirloc_shared.recording import Labels, write_recording
from cirloc_training.evaluation.evaluate import evaluate
from cirloc_training.simulator import Simulator, grid_plant
from tests.benchmarks.commands import report, start

TRAFFIC_S, WALKS_S, SURVEY_BURSTS_A_RECEIVER = 60, 5, 800


def run(*words):
    began_s, out = time.monotonic(), Path(words[-1])
    report(f"{words[words[0] == 'cirloc']} {out.name}", start(*words))
    size = sum(each.stat().st_size for each in (out, *out.glob("*")) if each.is_file())
    print(f"{'':40} {time.monotonic() - began_s:7.2f} s     {size / 1e6:7.1f} MB on disk")


def write_walks(path, receivers):
    """Twice as many tags roam as in the traffic, and only the added ones are kept."""
    scene = grid_plant(receivers, 2 * 10 * WALKS_S * receivers, 2 * receivers)
    # The first tags are the worn ones, so this makes half of the added ones worn.
    simulator = Simulator(replace(scene, track=replace(scene.track, worn_share=0.75)), seed=1)

    def chunks():
        for bursts, labels in simulator.chunks():
            rows = np.flatnonzero(labels.tag > receivers)
            yield bursts[rows], Labels(labels.time_s[rows], labels.tag[rows], labels.position[rows])

    write_recording(path, scene.site, chunks())


def main(receivers, folder, *stages):
    (folder := Path(folder)).mkdir(exist_ok=True)
    receivers, stages, bundles = int(receivers), stages or ("first-day", "traffic", "survey"), []
    simulate = ("cirloc", "simulate", "--grid", receivers, "--bursts")
    traffic, survey, walks = (folder / f"{name}.h5" for name in ("traffic", "survey", "walks"))
    if not traffic.exists():
        run(*simulate, 10 * TRAFFIC_S * receivers, "--unlabelled", "--out", traffic)
    for stage in stages:
        bundles.append(bundle := folder / f"{stage}.bundle")
        if stage == "first-day":
            run("cirloc", "survey-free", traffic, "--force", "--out", bundle)
            continue
        if stage == "survey" and not survey.exists():
            run(*simulate, SURVEY_BURSTS_A_RECEIVER * receivers, "--survey", "--out", survey)
        sources = (survey, traffic) if stage == "survey" else (traffic,)
        run("cirloc", "train", *sources, "--force", "--out", model := folder / f"{stage}.model")
        run("split-model", model, "--force", "--out", bundle)
    run("cirloc", "locate", bundles[-1], traffic, "--force", "--out", folder / "traffic.csv")
    if not walks.exists():
        write_walks(walks, receivers)
    for result in evaluate(bundles, walks).results:
        for each in (result, result.tracked):
            got = each.metrics
            print(
                f"{Path(each.name).name:40} mean {got.mae_m:.3f} m, 99% "
                f"{np.nanquantile(each.errors_m, 0.99):.2f} m, {got.located:.1%} located, "
                f"{got.radius_coverage:.1%} within the radius"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
