"""The training loop: seeded, resumable, and the same for every network."""

import logging
import math
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic

log = logging.getLogger(__name__)

CHECKPOINT_S = 10.0
CHECKPOINT_SHARE = 0.05
"""A large network's checkpoints are rarer, so that they take this share of the time at most."""


@dataclass(frozen=True, slots=True)
class Schedule:
    steps: int
    learning_rate: float
    weight_decay: float
    xla: bool  # it speeds up small operations, but slows convolutions on a CPU
    seed: int = 0
    minutes: float | None = None  # shortens the schedule, so that it ends in this time

    def rate(self, step: int, progress: float) -> float:
        """A warm-up, a plateau, and a straight fall to almost nothing."""
        return self.learning_rate * min((step + 1) / 50, 1, (1 - progress) / 0.7 + 0.005)


def fit(
    network: Any,
    batch: Callable[[np.random.Generator, float], tuple[Any, Any]],
    schedule: Schedule,
    checkpoint: Path,
) -> int:
    """Train `network` on its `compute_loss`, and return the number of steps that were taken.

    `batch` makes inputs and targets from random numbers and the share of the schedule that has
    passed. The numbers depend on the seed and the step alone, so a run that goes on from
    `checkpoint` ends with the same weights as one that was never interrupted.
    """
    optimizer = keras.optimizers.AdamW(
        schedule.learning_rate, schedule.weight_decay, beta_2=0.99, global_clipnorm=2.0
    )
    kept = [weight for weight in network.trainable_weights if "kernel" not in weight.name]
    optimizer.exclude_from_weight_decay(kept)
    optimizer.build(network.trainable_weights)
    network.compile(optimizer, jit_compile=schedule.xla)
    state = [*network.weights, *optimizer.variables]
    step, spent_s = _restore(checkpoint, state)
    budget_s = 60 * (schedule.minutes or math.inf)
    started = time.monotonic() - spent_s
    due = time.monotonic() + CHECKPOINT_S
    with tqdm(desc="training", total=schedule.steps, initial=step, mininterval=1) as bar:
        while (progress := max(step / schedule.steps, spent_s / budget_s)) < 1:
            optimizer.learning_rate = schedule.rate(step, progress)
            rng = np.random.default_rng([schedule.seed, step])
            loss = float(network.train_on_batch(*batch(rng, progress)))
            if not math.isfinite(loss):
                checkpoint.unlink(missing_ok=True)
                raise CirlocError(f"training diverged at step {step}; try another --seed")
            step, now = step + 1, time.monotonic()
            spent_s = now - started
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            bar.update()
            if now > due:
                with atomic(checkpoint, force=True) as draft:
                    np.savez(draft, [step, spent_s], *(each.numpy() for each in state))
                due = now + max(CHECKPOINT_S, (time.monotonic() - now) / CHECKPOINT_SHARE)
    return step


def _restore(checkpoint: Path, state: list[Any]) -> tuple[int, float]:
    if not checkpoint.exists():
        return 0, 0.0
    try:
        with np.load(checkpoint) as saved:
            (step, spent_s), *values = saved.values()
        for variable, value in zip(state, values, strict=True):
            variable.assign(value)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise CirlocError(f"{checkpoint} is damaged; delete it to start afresh") from error
    log.info("resuming at step %d from %s", step, checkpoint)
    return int(step), float(spent_s)
