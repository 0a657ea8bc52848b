"""IRLS Net as its paper describes it (section 3.2): no geometry but the residuals."""

import keras
from keras import ops

from cirloc_shared import geometry
from cirloc_shared.geometry import Array
from cirloc_training.irls.layers import Dense, Estimate, radius_loss, total, unpack

WIDTH, KEY = 32, 8


class PaperNet(keras.layers.Layer):
    def __init__(self, blocks: int = 5, attention: bool = True) -> None:
        super().__init__()
        self.blocks, self.attention = blocks, attention
        self.first, self.second = Dense(blocks, 5, WIDTH), Dense(blocks, 5, WIDTH)
        self.merge = Dense(blocks, 2 * WIDTH, WIDTH)
        if attention:
            self.attend = Dense(blocks, WIDTH, 3 * KEY)
        self.think = Dense(blocks, WIDTH + KEY * attention, WIDTH)
        self.pooled, self.position = Dense(blocks, WIDTH, WIDTH), Dense(blocks, WIDTH, 3, 0.1)
        self.radius = Dense(1, WIDTH, 1, 0.1)

    def estimates(self, inputs: dict[str, Array]) -> list[Estimate]:
        """Every block's estimate for `Epochs.inputs()`."""
        *anchors, ranges, heard, height, known, _ = unpack(inputs)
        share = heard / total(heard)
        point = [total(share * along) for along in anchors]
        state, residual, results = ops.concatenate([share] * WIDTH, axis=1), ranges, []
        for block in range(self.blocks):
            # The TDoA block. A pair's dense layer is the sum of a term for each of its anchors,
            # which costs far less than one product for each pair.
            times = geometry.centred(ops, residual, share, axis=0) * (5.0 if block else 1.0)
            seen = [a - p for a, p in zip(anchors, point, strict=True)] + [times, ops.abs(times)]
            pairs = ops.relu(
                _own(self.first.of(block, *seen)) + _other(self.second.of(block, *seen))
            )
            state = ops.relu(self.merge.of(block, state, ops.sum(pairs * _other(share), axis=1)))
            parts = [state, self._attended(block, state, heard)] if self.attention else [state]
            state = state + ops.relu(self.think.of(block, *parts))
            pooled = ops.relu(self.pooled.of(block, total(state * share)))
            moves = ops.split(self.position.of(block, pooled), 3, axis=1)
            x, y, z = (p + move for p, move in zip(point, moves, strict=True))
            point = [x, y, z + known * (height - z)]
            radius = self.radius.of(0, ops.stop_gradient(pooled)) - 2
            results.append(Estimate(ops.concatenate(point, axis=1), radius))
            point = [ops.stop_gradient(p) for p in point]
            residual = ranges - geometry.linearize(ops, point, anchors, 0)[0]
        return results

    def _attended(self, block: int, state: Array, heard: Array) -> Array:
        query, key, value = ops.split(self.attend.of(block, state), 3, axis=1)
        score = total(_own(query) * _other(key), 2) / KEY**0.5
        weight = ops.exp(10 * ops.tanh(score * 0.1)) * _other(heard)
        return ops.sum(weight / total(weight, 1) * _other(value), axis=1)

    def loss(self, estimates: list[Estimate], truth: Array, typical: Array) -> Array:
        """Equation 6. The radius is our addition, and its loss reaches only its own layer."""
        squares = sum(ops.mean((estimate.position - truth) ** 2) for estimate in estimates)
        return 30 * squares + radius_loss(estimates[-1], truth)


def _own(values: Array) -> Array:
    """[anchor, channel, epoch] as the first axis of [anchor, partner, channel, epoch]."""
    return ops.expand_dims(values, 1)


def _other(values: Array) -> Array:
    return ops.expand_dims(values, 0)
