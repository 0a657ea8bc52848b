"""`cirloc train-solver`: trains a solver network on simulation alone, and exports it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from cirloc_central.solvers.epochs import MAX_HEARD
from cirloc_central.solvers.solver import Solver
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output
from cirloc_shared.geometry import Array
from cirloc_shared.quiet import silenced
from cirloc_training.irls.network import IrlsNet
from cirloc_training.irls.paper import PaperNet
from cirloc_training.irls.simulation import Scenes, paper_scenes, wide_scenes

log = logging.getLogger(__name__)

LEARNING_RATE = 3e-3
VALIDATION_EPOCHS = 20_000
# For the anchors heard in a batch: fewest, most, epochs, and the share of such batches.
SIZES = (
    (3, 5, 640, 0.2),
    (5, 6, 640, 0.25),
    (7, 8, 512, 0.25),
    (9, 12, 384, 0.2),
    (13, 20, 256, 0.07),
    (21, MAX_HEARD, 160, 0.03),
)
INPUTS = {
    "anchors": tf.TensorSpec((None, 5, None), name="anchors"),
    "epoch": tf.TensorSpec((None, 3, 1), name="epoch"),
}


@dataclass(frozen=True, slots=True)
class Recipe:
    """The defaults give the shipped networks. The last three fields are the paper's ablations."""

    paper: bool = False
    steps: int | None = None
    blocks: int | None = None
    seed: int = 0
    attention: bool = True
    observation_error: bool = True
    environment_error: bool = True

    def __post_init__(self) -> None:
        whole = self.attention and self.observation_error and self.environment_error
        if not (self.paper or whole):
            raise CirlocError("the paper's ablations need --method irls-net-paper")

    def network(self) -> IrlsNet | PaperNet:
        return (
            PaperNet(self.blocks or 5, self.attention) if self.paper else IrlsNet(self.blocks or 8)
        )

    def scenes(self, rng: np.random.Generator) -> Scenes:
        if self.paper:
            return paper_scenes(rng, 128, self.observation_error, self.environment_error)
        fewest, most, count, _ = SIZES[rng.choice(len(SIZES), p=[size[-1] for size in SIZES])]
        return wide_scenes(rng, count, fewest, most)


def train_solver(recipe: Recipe, out: Path, force: bool = False) -> dict[str, dict[str, float]]:
    """Write the network as a TFLite file, and return its errors beside the classical solvers'."""
    check_output(out, force)
    keras.utils.set_random_seed(recipe.seed)
    network = recipe.network()
    _fit(network, recipe)
    with silenced():
        content = export(network)
    with atomic(out, force) as draft:
        draft.write_bytes(content)
    return validate(out, recipe.paper)


def _batches(recipe: Recipe) -> Iterator[tuple[dict[str, Array], Array, Array]]:
    rng = np.random.default_rng([recipe.seed, 0])
    while True:
        scenes = recipe.scenes(rng)
        epochs = scenes.epochs()
        truth = ((scenes.tag_m - epochs.centre_m).T / epochs.spread_m)[None]
        yield epochs.inputs(), np.float32(truth), np.float32(scenes.typical_m / epochs.spread_m)


def _fit(network: IrlsNet | PaperNet, recipe: Recipe) -> None:
    steps, weights = recipe.steps or (3000 if recipe.paper else 20_000), network.trainable_variables
    rate = keras.optimizers.schedules.PolynomialDecay(LEARNING_RATE, steps, 0.0)
    optimizer = keras.optimizers.Muon(rate, weight_decay=0.02, global_clipnorm=1.0)
    optimizer.build(weights)

    def step(inputs: dict[str, Array], truth: Array, typical: Array) -> Array:
        with tf.GradientTape() as tape:
            loss = network.loss(network.estimates(inputs), truth, typical)
        gradients = tape.gradient(loss, [w.value for w in weights], unconnected_gradients="zero")
        finite = [tf.where(tf.math.is_finite(gradient), gradient, 0.0) for gradient in gradients]
        optimizer.apply(finite, weights)
        return loss

    signature = [INPUTS, tf.TensorSpec((1, 3, None)), tf.TensorSpec((None,))]
    compiled, losses = tf.function(step, signature, autograph=False), []
    for _, batch in zip(tqdm(range(steps), disable=None), _batches(recipe), strict=False):
        losses.append(float(compiled(*batch)))
        if len(losses) % 1000 == 0:
            log.info("step %d of %d: loss %.4f", len(losses), steps, np.mean(losses[-1000:]))


def export(network: IrlsNet | PaperNet) -> bytes:
    """A model from `Epochs.inputs()` to `fix` [epoch, 4, 1]: x, y, z and the error radius."""

    def run(**inputs: Array) -> dict[str, Any]:
        last = network.estimates(inputs)[-1]
        return {"fix": tf.transpose(tf.concat([last.position, tf.exp(last.log_radius)], axis=1))}

    module = tf.Module()
    module.weights = [weight.value for weight in network.weights]
    function = tf.function(run, autograph=False).get_concrete_function(**INPUTS)
    return bytes(tf.lite.TFLiteConverter.from_concrete_functions([function], module).convert())


def validate(weights: Path, paper: bool) -> dict[str, dict[str, float]]:
    """Errors in metres on fresh simulated epochs, which have both kinds of error in any case."""
    rng = np.random.default_rng([0, 1])
    scenes = (
        paper_scenes(rng, VALIDATION_EPOCHS)
        if paper
        else wide_scenes(rng, VALIDATION_EPOCHS, 4, 12)
    )
    solvers = {"network": Solver(weights=weights)}
    solvers |= {method: Solver(method) for method in ("ls", "huber", "cauchy")}
    return {name: scenes.score(solver) for name, solver in solvers.items()}
