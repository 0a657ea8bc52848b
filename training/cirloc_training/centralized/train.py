"""Trains a centralized network on correlation images."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cirloc_shared.bundle import Manifest
from cirloc_shared.files import atomic, check_output
from cirloc_shared.preparation import Preparation
from cirloc_shared.recording import Recording
from cirloc_training.calibration import calibrate
from cirloc_training.centralized.model import BATCH, Centralized
from cirloc_training.centralized.networks import SIDE_WEIGHT
from cirloc_training.centralized.table import DESIGNS, MARKER
from cirloc_training.evaluation.methods import known_height_m
from cirloc_training.splits import Rows, split, trained_on

EPOCHS = 20


def train_centralized(
    sources: Sequence[Path],
    out: Path,
    arch: str,
    holdout: str | None = None,
    epochs: float | None = None,
    seed: int = 0,
    force: bool = False,
) -> Centralized:
    """Train the network that `arch` names in DESIGNS, and write its folder.

    The learning rate falls to zero and the last weights are kept, so no burst is spent on
    validation.
    """
    check_output(out, force, MARKER)
    keras.utils.set_random_seed(seed)
    with ExitStack() as stack:
        recordings = [stack.enter_context(Recording(sources[0]))]
        recordings += [stack.enter_context(Recording(p, recordings[0].site)) for p in sources[1:]]
        rows = [split(recording, holdout, validation_share=0).train for recording in recordings]
        parts = list(zip(recordings, rows, strict=True))
        truth = np.concatenate([recording.truth()[own] for recording, own in parts])
        manifest = Manifest(
            recordings[0].site,
            arch,
            "none",
            Preparation("paper"),
            calibrate(recordings, rows),
            (tuple(truth.min(axis=0).tolist()), tuple(truth.max(axis=0).tolist())),
            known_height_m(truth),
            trained_on=dict(item for part in parts for item in trained_on(*part).items()),
        )
        model = Centralized.untrained(manifest)
        # The images wait on disk, so that memory does not grow with the survey.
        scratch = stack.enter_context(tempfile.TemporaryFile())
        for recording, own in parts:
            for _, measurements in recording.chunks(own):
                scratch.write(model.images(measurements).astype(np.float16).data)
        scratch.flush()
        shape = (len(truth), *model.network.input_shape[1:])
        _fit(model, np.memmap(scratch, np.float16, "r", shape=shape), truth, epochs or EPOCHS, seed)
    with atomic(out, force, MARKER) as draft:
        model.write(draft)
    return model


def _fit(
    model: Centralized, images: NDArray[Any], truth: NDArray[np.float64], epochs: float, seed: int
) -> None:
    _, regressors, dims = model.network.output_shape
    targets = ((truth - model.centre) / model.scale_m)[:, None, :dims].astype(np.float32)
    weights = np.array([SIDE_WEIGHT] * (regressors - 1) + [1], np.float32)
    weights *= model.scale_m / weights.sum()

    def distance_m(wanted: Any, found: Any) -> Any:
        squares = keras.ops.sum(keras.ops.square(found - wanted), axis=2)
        return keras.ops.sum(keras.ops.sqrt(squares + 1e-8) * weights, axis=1)

    steps = math.ceil(epochs * len(truth) / BATCH)
    warmup, peak = min(200, steps // 5), DESIGNS[model.manifest.arch].learning_rate
    rate = keras.optimizers.schedules.CosineDecay(
        peak / 100, steps - warmup, warmup_target=peak, warmup_steps=max(1, warmup)
    )
    model.network.compile(keras.optimizers.Adam(rate), distance_m, jit_compile=False)
    progress = tqdm(range(steps), model.manifest.arch, unit="batch", mininterval=1)
    recent_m = None
    for _, batch in zip(progress, _batches(len(truth), seed), strict=False):
        loss_m = float(
            model.network.train_on_batch(images[batch].astype(np.float32), targets[batch])
        )
        model.network.reset_metrics()
        recent_m = loss_m if recent_m is None else 0.95 * recent_m + 0.05 * loss_m
        progress.set_postfix_str(f"training error {recent_m:.3f} m", refresh=False)


def _batches(count: int, seed: int) -> Iterator[Rows]:
    random = np.random.default_rng(seed)
    while True:
        yield from np.resize(random.permutation(count), (math.ceil(count / BATCH), BATCH))
