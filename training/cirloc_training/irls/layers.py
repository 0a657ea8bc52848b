"""What the two solver networks share.

Tensors are [anchor, channel, epoch]. With the long axis last every kernel is vectorized, and with
no reshape the exported model takes any number of anchors and epochs.
"""

from dataclasses import dataclass

import keras
from keras import ops

from cirloc_shared.geometry import Array


@dataclass(frozen=True, slots=True)
class Estimate:
    """One block's result, in the epochs' frame."""

    position: Array  # [1, 3, epoch]
    log_radius: Array  # [1, 1, epoch]
    hypotheses: Array = None  # [hypothesis, 3, epoch]


def unpack(inputs: dict[str, Array]) -> list[Array]:
    """The anchors' x, y, z, range and heard, then the epoch's height, known and spread_m."""
    anchors, epoch = (ops.transpose(inputs[name]) for name in ("anchors", "epoch"))
    return [*ops.split(anchors, 5, axis=1), *ops.split(epoch, 3, axis=1)]


def total(values: Array, axis: int = 0) -> Array:
    return ops.sum(values, axis=axis, keepdims=True)


class Dense(keras.layers.Layer):
    """A linear layer on the channel axis, with a kernel for each block.

    A part that the kernels have in common lets each block learn from the others' gradients.
    """

    def __init__(self, blocks: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        start = keras.initializers.RandomNormal(stddev=gain / inputs**0.5)
        self.common = self.add_weight(shape=(outputs, inputs), initializer=start)
        self.own = self.add_weight(shape=(blocks * outputs, inputs), initializer="zeros")
        self.bias = self.add_weight(shape=(blocks * outputs,), initializer="zeros")
        self.blocks = blocks

    def of(self, block: int, *parts: Array) -> Array:
        own, bias = (ops.split(w, self.blocks)[block] for w in (self.own, self.bias))
        kernel = ops.expand_dims(self.common + own, 0)
        return ops.matmul(kernel, ops.concatenate(parts, axis=1)) + ops.expand_dims(bias, 1)


def radius_loss(estimate: Estimate, truth: Array) -> Array:
    """The pinball loss, least where the radius holds the horizontal error 95% of the time."""
    square = total((ops.stop_gradient(estimate.position) - truth)[:, :2] ** 2, 1)
    excess = 0.5 * ops.log(square + 1e-10) - estimate.log_radius
    return ops.mean(ops.maximum(0.95 * excess, -0.05 * excess))
