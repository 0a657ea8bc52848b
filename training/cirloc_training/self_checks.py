"""The test vectors that a bundle carries, and that every agent and server runs at its start."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import Bundle, TestVectors
from cirloc_shared.recording import Measurements
from cirloc_training.locate import Chain

TRIED_BURSTS, KEPT_BURSTS, KEPT_WINDOWS = 64, 3, 2


def with_test_vectors(bundle: Bundle, sample: Measurements) -> Bundle:
    """`bundle` with some of `sample`, and what it makes of that here.

    The bursts with the smallest radii are kept: a doubtful position may tip over with rounding.
    """
    untested = replace(bundle.manifest, test=TestVectors())
    chain = Chain(Bundle(untested, bundle.files))
    sample = sample[:: len(sample) // TRIED_BURSTS + 1]
    radius_m = chain(sample).radius_m
    best = sample[np.argsort(radius_m)[: min(KEPT_BURSTS, np.isfinite(radius_m).sum())]]
    bursts = chain.encode(best).dense(len(untested.site.names))
    cir = sample.windows[:KEPT_WINDOWS]
    entries = {}
    for name, encoder in zip(untested.site.names, chain.encoders, strict=True):
        prepared, latents = encoder.encode(cir)
        if entry := untested.encoders.get(name):
            entries[name] = replace(entry, test_latents=_nested(latents))
    columns = (cir, prepared.shift_taps, bursts.latents, bursts.t_cir, bursts.heard)
    test = TestVectors(*map(_nested, columns))
    if len(best):
        test = replace(test, position=_nested(chain.fuse.test_positions(test)))
    return Bundle(replace(untested, encoders=entries, test=test), bundle.files)


def _nested(values: NDArray[Any]) -> Any:
    return tuple(map(_nested, values)) if values.ndim > 1 else tuple(values.tolist())
