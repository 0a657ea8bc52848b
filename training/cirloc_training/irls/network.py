"""The default solver: learned blocks that steer weighted least-squares steps.

A few hypotheses of the position are refined side by side. A block sees how each of them fits each
anchor, and gives each its weights, range corrections and a prior. Then each takes a Gauss-Newton
step, with a stretch of all ranges as a fourth unknown. The answer is their blend.

The network sees only lengths and angles, and pools over anchors, so order and heading do not
matter.
"""

import keras
import numpy as np
from keras import ops

from cirloc_shared import geometry
from cirloc_shared.geometry import Array
from cirloc_training.irls.layers import Dense, Estimate, radius_loss, total, unpack

HYPOTHESES = 3
ANCHOR_WIDTH, ANCHOR_STATE, EPOCH_WIDTH, DIRECTED = 40, 16, 80, 8


def _log(square: Array, floor: float = 1e-7) -> Array:
    return ops.log(square + floor) * 0.25 + 1.5


def _dot(a: list[Array], b: list[Array]) -> Array:
    return a[0] * b[0] + a[1] * b[1]


def _bounded_exp(values: Array) -> Array:
    return ops.exp(ops.tanh(values * 0.25) * 6.0)


class IrlsNet(keras.layers.Layer):
    def __init__(self, blocks: int = 8) -> None:
        super().__init__()
        self.blocks, k = blocks, HYPOTHESES
        self.read = Dense(blocks, ANCHOR_STATE + 3 + 9 * k, ANCHOR_WIDTH)
        self.pool = Dense(blocks, ANCHOR_WIDTH + EPOCH_WIDTH + 5 + 8 * k, EPOCH_WIDTH)
        self.tell = Dense(blocks, EPOCH_WIDTH, ANCHOR_WIDTH, 0.5)
        self.think = Dense(blocks, ANCHOR_WIDTH + DIRECTED, ANCHOR_WIDTH)
        self.remember = Dense(blocks, ANCHOR_WIDTH, ANCHOR_STATE)
        self.per_anchor = Dense(blocks, ANCHOR_WIDTH, 3 * k, 0.1)
        self.per_epoch = Dense(blocks, EPOCH_WIDTH, 6 * k, 0.1)
        self.radius = Dense(1, EPOCH_WIDTH, 1, 0.1)

    def estimates(self, inputs: dict[str, Array]) -> list[Estimate]:
        """Every block's estimate for `Epochs.inputs()`."""
        k = HYPOTHESES
        *anchors, ranges, heard, height, known, spread_m = unpack(inputs)
        share = heard / total(heard)
        ax, ay, az = anchors
        xx, xy, yy, zz = (total(share * v) for v in (ax * ax, ax * ay, ay * ay, az * az))
        area = ops.abs(xx * yy - xy * xy) + 1e-3
        about_anchor = ops.concatenate(
            [ops.tanh(ranges * 0.5) * 2, _dot(anchors, anchors), az * 3], axis=1
        )
        size = ops.log(ops.clip(spread_m, 1.0, 50.0)) - 2
        about_epoch = ops.concatenate(
            [known, size, 8 / (total(heard) + 1), _log(area), _log(zz, 1e-5)], axis=1
        )

        one = total(share)  # constants that take their shape from the input
        zero = ops.concatenate([one - 1] * k, axis=1)
        below = np.linspace(-0.3, 0.1, k, dtype=np.float32)[:, None]
        point = [zero, zero, height + (1 - known) * below]
        blend, move = [one - 1] * 2, [zero, zero]
        stretch, variance, vote = zero, zero + 1.0, zero
        weight, leverage = share + zero, heard * zero
        state = ops.concatenate([share] * ANCHOR_STATE, axis=1)
        memory = ops.concatenate([one - 1] * EPOCH_WIDTH, axis=1)
        results = []
        for block in range(self.blocks):
            distance, slopes = geometry.linearize(ops, point, anchors, 3)
            residual = ranges - distance * (1 + stretch)
            residual = residual - total(residual * weight)
            square = residual * residual
            scale = total(square * weight) + 1e-7
            moved = _dot(move, move)
            apart = [p - b for p, b in zip(point, blend, strict=False)]
            x, y, z = point
            outside = (yy * x * x - 2 * xy * x * y + xx * y * y) / area
            fit = self.read.of(
                block,
                state,
                about_anchor,
                residual * ops.rsqrt(square + 4 * scale) * 2,
                ops.tanh(residual * 4),
                _log(square + 0.1 * scale),
                distance - 1,
                ops.log(weight * total(heard) + 1e-3) * 0.5,
                leverage * 3 - 1,
                slopes[2] * 2,
                _dot(slopes, [total(slope * share) for slope in slopes[:2]]) * 2,
                _dot(slopes, move) * ops.rsqrt(moved + scale),
            )
            fit = ops.relu(fit)
            pooled = self.pool.of(
                block,
                total(fit * share),
                memory,
                about_epoch,
                _log(scale),
                _log(moved),
                _log(_dot(apart, apart)),
                ops.log(variance) * 0.5 - 1,
                ops.log(ops.abs(outside) + 0.5),
                stretch * 5,
                ops.tanh(z) * 3,
                vote * 2,
            )
            memory = 0.5 * memory + ops.relu(pooled)
            # Attention by direction: each anchor hears those on its own side of the tag.
            sides = [total(slope * vote, 1) for slope in slopes[:2]]
            values = ops.split(fit, ANCHOR_WIDTH // DIRECTED, axis=1)[0] * share
            directed = _dot(sides, [total(values * side) for side in sides]) * 2
            hidden = ops.relu(self.think.of(block, fit, directed) + self.tell.of(block, memory))
            state = ops.tanh(self.remember.of(block, hidden))
            trust, correction, pull = ops.split(self.per_anchor.of(block, hidden), 3, axis=1)
            out = self.per_epoch.of(block, memory)
            hold, hold_z, hold_stretch, lift, guess, score = ops.split(out, 6, axis=1)

            weight = _bounded_exp(trust) * heard + 1e-12
            weight = weight / total(weight)
            # The prior is a move towards or away from anchors; the damping holds the step to it.
            pull = pull * share
            prior = [total(pull * (a - p)) for a, p in zip(anchors[:2], point, strict=False)]
            prior += [lift * 0.1 * (1 - known), guess * 0.1 - stretch]
            damping = [_bounded_exp(hold) * 0.01] * 2
            damping += [_bounded_exp(hold_z) * 0.01 + known * 1e9, _bounded_exp(hold_stretch)]
            slopes = [*(slope * (1 + stretch) for slope in slopes), distance]
            residual = residual - correction * ops.sqrt(scale)
            for slope, amount in zip(slopes, prior, strict=True):
                residual = residual - slope * amount
            step = geometry.least_squares(ops, slopes, residual, weight, damping, axis=0)
            move = [a + b for a, b in zip(prior, step.move, strict=True)]
            brake = ops.rsqrt(1 + 0.5 * (_dot(move, move) + move[2] * move[2]))
            point = [p + m * brake for p, m in zip(point, move, strict=False)]
            stretch = ops.clip(stretch + move[3] * brake, -0.2, 1.0)
            vote = _bounded_exp(score)
            vote = vote / total(vote, 1)
            blend = [total(p * vote, 1) for p in point]
            results.append(
                Estimate(
                    ops.concatenate(blend, axis=1),
                    self.radius.of(0, memory) * 2 - 2,
                    ops.transpose(ops.concatenate(point, axis=0), (1, 0, 2)),
                )
            )
            variance, leverage = map(ops.stop_gradient, (step.variance, step.leverage(ops, weight)))
        return results

    def loss(self, estimates: list[Estimate], truth: Array, typical: Array) -> Array:
        """Errors count against what the site allows, so that clean sites matter like poor ones."""
        axes = np.array([[1], [1], [0.15]], np.float32)

        def cost(position: Array) -> Array:
            error = ops.sqrt(ops.sum((position - truth) ** 2 * axes, axis=1) + 1e-10)
            return 5 * ops.log1p(error / (5 * typical))

        loss = radius_loss(estimates[-1], truth)
        for block, estimate in enumerate(estimates, 1):
            costs = cost(estimate.hypotheses)
            explore = 0.95 * ops.min(costs, axis=0) + 0.05 * ops.mean(costs, axis=0)
            importance = 1.0 if block == self.blocks else 0.3 * block / self.blocks
            loss += importance * ops.mean(cost(estimate.position) + 0.5 * explore)
        return loss
