"""How a bundle fares on bursts that are unlike its survey.

    python -m tests.benchmarks.unlike_survey BUNDLE RECORDING HOLDOUT ELSEWHERE

ELSEWHERE is a recording of the same site whose track leaves the surveyed area.
"""

import sys
from dataclasses import replace

import numpy as np

from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Measurements, Recording
from cirloc_training.evaluation.metrics import score
from cirloc_training.locate import Chain
from cirloc_training.splits import held_out


def spoiled(bursts):
    rng = np.random.default_rng(0)
    order = np.argsort(rng.random(bursts.heard.shape), axis=1)
    one, cir = order == 0, bursts.cir.astype(np.float32)
    yield "as recorded", bursts
    yield "noise only", replace(bursts, cir=rng.standard_normal(cir.shape, np.float32))
    for ticks in (-1, 1, 10):
        start = bursts.window_start + ticks * one
        yield f"one receiver {ticks:+} ticks", replace(bursts, window_start=start)
    start = bursts.window_start + rng.integers(-8, 9, one.shape)
    yield "all up to 8 ticks off", replace(bursts, window_start=start)
    quieter = np.where(one[..., None, None], np.rint(cir * 10**-0.5), cir)
    yield "one receiver -10 dB", replace(bursts, cir=quieter)
    limit = np.abs(cir).max(axis=(2, 3), keepdims=True) / 2
    yield "all clipped at half", replace(bursts, cir=cir.clip(-limit, limit))
    yield "four receivers left", replace(bursts, heard=bursts.heard & (order < 4))


def show(name, fixes, truth):
    metrics = score(fixes, truth)
    figures = (metrics.located, metrics.mae_m, metrics.radius_coverage, metrics.confident_wrong)
    print(f"{name:<24}", *(f"{figure or 0:8.4f}" for figure in figures))


def main(bundle, path, holdout, elsewhere):
    chain = Chain(Bundle.read(bundle))
    print(f"{'':<24}  located    MAE m   inside    wrong")
    with Recording(path, chain.manifest.site) as recording:
        rows = held_out(recording, holdout)
        bursts = Measurements.concatenate([chunk for _, chunk in recording.chunks(rows)])
        for name, each in spoiled(bursts):
            show(name, chain(each), recording.truth()[rows])
    with Recording(elsewhere, chain.manifest.site) as recording:
        (low, high), xy = np.array(chain.manifest.area)[:, :2], recording.truth()[:, :2]
        rows = np.flatnonzero(((xy < low) | (xy > high)).any(axis=1))
        show("outside the area", chain.over(recording, rows), recording.truth()[rows])


if __name__ == "__main__":
    main(*sys.argv[1:])
