"""The training loop: seeded, resumable, and the same for every network."""

import logging
import math
import sys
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
XLA_STEPS = 1000
"""XLA speeds up our small operations, but fewer steps do not repay its compiling. It slows Keras's
convolutions on a CPU, so networks that may have them go without it."""


@dataclass(frozen=True, slots=True)
class Cycle:
    """A warm-up of the learning rate, a plateau, and a straight fall to almost nothing."""

    steps: int
    learning_rate: float
    minutes: float | None  # shortens the cycle, so that it ends in this time
    checkpoint: Path
    round_steps: int = 1  # checkpoints lie between rounds of so many steps

    def rate(self, step: int, progress: float) -> float:
        return self.learning_rate * min((step + 1) / 50, 1, (1 - progress) / 0.7 + 0.005)


def adam(network: Any, weight_decay: float) -> Any:
    optimizer = keras.optimizers.AdamW(0.0, weight_decay, beta_2=0.99, global_clipnorm=2.0)
    optimizer.exclude_from_weight_decay([w for w in network.weights if "kernel" not in w.name])
    return optimizer


def muon(weight_decay: float, other_decay: float) -> Any:
    """For small dense layers it needs far fewer steps. Adam moves all that is not a matrix."""
    return keras.optimizers.Muon(
        0.0,
        weight_decay=weight_decay,
        adam_weight_decay=other_decay,
        adam_beta_2=0.99,
        momentum=0.9,
        global_clipnorm=2.0,
    )


class Trainer:
    """Trains a network on its `compute_loss`."""

    def __init__(self, network: Any, optimizer: Any, seed: int, xla: bool) -> None:
        weights = network.trainable_weights
        optimizer.build(weights)
        # JAX, unlike TensorFlow, has no graph mode beside XLA.
        network.compile(optimizer, jit_compile=xla or keras.backend.backend() == "jax")
        self._network, self._seed = network, seed
        self._state = [*network.weights, *optimizer.variables]
        self.steps = 0  # of the cycles that have ended

    def run(
        self,
        cycle: Cycle,
        batch: Callable[[np.random.Generator], Any],
        title: str,
        new_round: Callable[[], object] = lambda: None,
    ) -> None:
        """Go through `cycle`, or what its checkpoint leaves of it.

        `batch` makes the inputs from random numbers that depend on the seed and the step alone.
        So a run that resumes ends with the same weights as one that was never interrupted.
        `new_round` is called before each round, and may change the batches by the weights.
        """
        step, spent_s = self._restore(cycle.checkpoint)
        budget_s = 60 * (cycle.minutes or math.inf)
        started, due = time.monotonic() - spent_s, time.monotonic() + CHECKPOINT_S
        pause_s = 0.2 if sys.stderr.isatty() else 10
        with tqdm(desc=title, total=cycle.steps, initial=step, mininterval=pause_s) as bar:
            while (progress := max(step / cycle.steps, spent_s / budget_s)) < 1:
                if step % cycle.round_steps == 0:
                    new_round()
                self._network.optimizer.learning_rate = cycle.rate(step, progress)
                rng = np.random.default_rng([self._seed, self.steps + step])
                loss = float(self._network.train_on_batch(batch(rng)))
                if not math.isfinite(loss):
                    cycle.checkpoint.unlink(missing_ok=True)
                    raise CirlocError(f"training diverged at step {step}; try another --seed")
                step, now = step + 1, time.monotonic()
                spent_s = now - started
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                bar.update()
                paused = now > due and step % cycle.round_steps == 0
                if paused or step == cycle.steps or spent_s >= budget_s:
                    with atomic(cycle.checkpoint, force=True) as draft:
                        np.savez(draft, [step, spent_s], *(each.numpy() for each in self._state))
                    due = now + max(CHECKPOINT_S, (time.monotonic() - now) / CHECKPOINT_SHARE)
        self.steps += step

    def _restore(self, checkpoint: Path) -> tuple[int, float]:
        if not checkpoint.exists():
            return 0, 0.0
        try:
            with np.load(checkpoint) as saved:
                (step, spent_s), *values = saved.values()
            for variable, value in zip(self._state, values, strict=True):
                variable.assign(value)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise CirlocError(f"{checkpoint} is damaged; delete it to start afresh") from error
        log.info("resuming at step %d from %s", self.steps + step, checkpoint)
        return int(step), float(spent_s)
