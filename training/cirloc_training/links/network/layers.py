"""The parts of the head.

Tensors are [slot, channel, burst], and what belongs to a whole burst has one slot. With the long
axis last, every kernel of TFLite is vectorized. With no reshape, the exported head takes any
number of slots and bursts.
"""

from collections.abc import Sequence

import keras
from keras import ops

from cirloc_shared.geometry import Array
from cirloc_training.networks.layers import spread

WIDTH = 24
DIRECTED = 4
"""So many of a link's hidden values also reach the links that lie in its direction."""


def total(values: Array) -> Array:
    """The sum over the slots."""
    return ops.sum(values, axis=0, keepdims=True)


def mean(values: Array, weight: Array) -> Array:
    return total(values * weight) / (total(weight) + 1e-12)


def channels(x: Array) -> list[Array]:
    return list(ops.split(x, x.shape[1], axis=1))


def bounded(x: Array, limit: float) -> Array:
    """About x where that is small, and never beyond `limit`."""
    return limit * ops.tanh(x * (1 / limit))


class Dense(keras.Layer):
    """A linear layer on the channels of its arguments, one after the other."""

    def __init__(self, units: int, gain: float = 1.4) -> None:
        super().__init__()
        self._units, self._gain = units, gain

    def build(self, shape: Sequence[Sequence[int]]) -> None:
        inputs = sum(each[1] for each in shape)
        self.kernel = self.add_weight((inputs, self._units), spread(self._gain), name="kernel")
        self.bias = self.add_weight((self._units,), "zeros", name="bias")

    def call(self, parts: list[Array]) -> Array:
        kernel = ops.expand_dims(ops.transpose(self.kernel), 0)
        return ops.matmul(kernel, ops.concatenate(parts, axis=1)) + ops.expand_dims(self.bias, 1)


class Block(keras.Layer):
    """Two layers for each link, between which the links of a burst hear of each other."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.first, self.second, self.last = Dense(WIDTH), Dense(WIDTH), Dense(outputs, 0.1)
        self.gather, self.spread = Dense(WIDTH), Dense(WIDTH, 0.5)
        self.built = True

    def run(
        self,
        of_links: list[Array],
        of_burst: list[Array],
        share: Array,
        direction: Sequence[Array],
        bias: Array | None = None,
    ) -> tuple[list[Array], Array, Array]:
        """Each link's outputs and hidden values, and the burst's hidden values.

        `share` is 1 / count in the slots that are used, and `direction` the x and y of each
        link's unit vector. `bias` is added to the links' hidden values.
        """
        first = ops.relu(self.first(of_links))
        shared = first * share
        burst = ops.relu(self.gather([total(shared), *of_burst]))
        # A wearer or a rack shadows all links on one side. This is the mean over the links,
        # weighted by the cosine of the angle between each and this one.
        x, y, some = direction[0], direction[1], 2 * shared[:, :DIRECTED]
        same_side = x * total(some * x) + y * total(some * y)
        hidden = self.second([first, same_side]) + self.spread([burst])
        hidden = ops.relu(hidden if bias is None else hidden + bias)
        return channels(self.last([hidden])), hidden, burst
