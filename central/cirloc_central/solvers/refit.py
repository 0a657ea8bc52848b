"""A robust fit that starts from given positions, and follows the ranges however far they lead."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_central.solvers.epochs import Epochs
from cirloc_shared import geometry

Floats = NDArray[np.float64]

HUBER_STEPS, CAUCHY_STEPS = 10, 10


@dataclass(frozen=True, slots=True)
class Linearized:
    """The ranges of `Epochs` as seen from one position for each. Lengths are in spreads."""

    residual: Floats  # [anchor, epoch], range less distance, with the common offset still in it
    slopes: list[Floats]  # [anchor, epoch] each: of the distance along x, y and perhaps z

    @classmethod
    def at(cls, epochs: Epochs, position: Floats) -> "Linearized":
        """`position` is [epoch, 3]."""
        dims = 2 if epochs.known.all() else 3
        anchors = list(np.ascontiguousarray(epochs.anchors.T))
        distance, slopes = geometry.linearize(np, list(position.T.copy()), anchors, dims)
        return cls(epochs.range.T - distance, slopes)

    def step(self, weight: Floats, damping: Floats | float) -> geometry.Step:
        # Near the anchors' plane z has no slope, and undamped it would swamp x and y.
        dampings = [damping, damping, damping + 0.01][: len(self.slopes)]
        return geometry.least_squares(np, self.slopes, self.residual, weight, dampings, axis=0)


def refit(epochs: Epochs, start: Floats, scale: Floats) -> Floats:
    """[epoch, 3] positions by Levenberg-Marquardt, with Huber's loss and then Cauchy's.

    The losses give way from a residual of `scale` [epoch]. Far outside the anchors the distance
    hardly shows in the ranges, so the damping must be free to fall to almost nothing.
    """
    heard = np.ascontiguousarray(epochs.heard.T, np.float64)
    position, weight, damping = start.copy(), heard, np.full(len(start), 0.01)
    here = Linearized.at(epochs, position)
    for step in range(HUBER_STEPS + CAUCHY_STEPS):
        size = np.abs(geometry.centred(np, here.residual, weight, axis=0)) / scale
        weight = heard / (np.maximum(size, 1) if step < HUBER_STEPS else 1 + size * size)
        move = np.concatenate(here.step(weight, damping).move).T
        trial = position.copy()
        trial[:, : move.shape[1]] += move / np.maximum(np.linalg.norm(move, axis=1), 1)[:, None]
        there = Linearized.at(epochs, trial)
        better = _cost(there, weight) < _cost(here, weight)
        position[better] = trial[better]
        damping *= np.where(better, 0.2, 10)
        here = Linearized(
            np.where(better, there.residual, here.residual),
            [np.where(better, *pair) for pair in zip(there.slopes, here.slopes, strict=True)],
        )
    return position


def _cost(seen: Linearized, weight: Floats) -> Floats:
    return np.asarray((geometry.centred(np, seen.residual, weight, 0) ** 2 * weight).sum(axis=0))
