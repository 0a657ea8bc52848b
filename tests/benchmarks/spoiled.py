"""How a bundle fares when a labelled recording's bursts are spoiled.

python -m tests.benchmarks.spoiled BUNDLE RECORDING
"""

import sys

import numpy as np

from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Measurements, Recording
from cirloc_training.evaluation.metrics import score
from cirloc_training.locate import Chain
from tests.surveys import changed


def spoiled(bursts):
    rng = np.random.default_rng(0)
    order = np.argsort(rng.random(bursts.heard.shape), axis=1)
    one, cir = order == 0, bursts.cir.astype(np.float32)
    yield "as recorded", bursts
    yield "noise only", changed(bursts, cir=rng.standard_normal(cir.shape, np.float32))
    for ticks in (-10, -1, 1, 10):
        start = bursts.window_start + ticks * one
        yield f"one receiver {ticks:+} ticks", changed(bursts, window_start=start)
    start = bursts.window_start + rng.integers(-8, 9, one.shape)
    yield "all up to 8 ticks off", changed(bursts, window_start=start)
    quieter = np.where(one[..., None, None], np.rint(cir * 10**-0.5), cir)
    yield "one receiver -10 dB", changed(bursts, cir=quieter)
    limit = np.abs(cir).max(axis=(2, 3), keepdims=True) / 2
    yield "all clipped at half", changed(bursts, cir=cir.clip(-limit, limit))
    yield "four receivers left", changed(bursts, heard=bursts.heard & (order < 4))


def main(bundle, path):
    chain = Chain(Bundle.read(bundle))
    print("| bursts | located | mean error | within the radius | confidently wrong |")
    with Recording(path, chain.manifest.site) as recording:
        bursts = Measurements.concatenate([chunk for _, chunk in recording.chunks()])
        truth = recording.truth()
    for name, each in spoiled(bursts):
        got = score(chain(each), truth)
        errors = f"{got.mae_m or 0:.2f} | {got.radius_coverage or 0:.1%}"
        print(f"| {name} | {got.located:.1%} | {errors} | {got.confident_wrong or 0:.2%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
