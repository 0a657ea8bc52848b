"""The layers that Keras lacks.

A weight whose name starts with `own` has the receivers along its first axis, and is zero for a
receiver of which nothing is known. That is how fine-tuning adds, moves and retires receivers.
"""

import keras
from keras import ops

from cirloc_shared.geometry import Array


def spread(gain: float) -> keras.Initializer:
    """Weights that scale their input's standard deviation by `gain`."""
    return keras.initializers.VarianceScaling(gain**2, distribution="untruncated_normal")


class PerReceiver(keras.Layer):
    """A dense layer for each receiver: [receiver, burst, inputs] to [receiver, burst, units].

    Each is a common layer plus a difference of its own, which weight decay keeps small.
    """

    def __init__(self, receivers: int, inputs: int, units: int, gain: float, name: str) -> None:
        super().__init__(name=name)
        self.kernel = self.add_weight((inputs, units), spread(gain), name="kernel")
        self.own_kernel = self.add_weight((receivers, inputs, units), "zeros", name="own_kernel")
        self.own_bias = self.add_weight((receivers, 1, units), "zeros", name="own_bias")
        self.built = True

    def call(self, x: Array) -> Array:
        return ops.matmul(x, self.kernel + self.own_kernel) + self.own_bias

    def of(self, receiver: int, x: Array) -> Array:
        """One receiver's layer on [burst, inputs]."""
        return ops.matmul(x, self.kernel + self.own_kernel[receiver]) + self.own_bias[receiver, 0]


class AllReceivers(keras.Layer):
    """A dense layer on the concatenation of [burst, receiver, inputs]."""

    def __init__(self, receivers: int, inputs: int, units: int, name: str) -> None:
        super().__init__(name=name)
        normal = keras.initializers.RandomNormal(stddev=(2 / (receivers * inputs)) ** 0.5)
        self.own_kernel = self.add_weight((receivers, inputs, units), normal, name="own_kernel")
        self.bias = self.add_weight((units,), "zeros", name="bias")
        self.built = True

    def call(self, x: Array) -> Array:
        receivers, inputs, units = self.own_kernel.shape
        kernel = ops.reshape(self.own_kernel, (receivers * inputs, units))
        return ops.matmul(ops.reshape(x, (-1, receivers * inputs)), kernel) + self.bias


class Convolution(keras.layers.Conv1D):
    """`Conv1D` with a ReLU. It trains as a product with patches, which is far faster on a CPU."""

    def __init__(self, filters: int, taps: int, stride: int) -> None:
        super().__init__(filters, taps, stride, activation="relu", kernel_initializer=spread(1.4))

    def call(self, x: Array, training: bool = False) -> Array:
        if not training:
            return super().call(x)
        (taps, channels, filters), length = self.kernel.shape, x.shape[1]
        flat = ops.reshape(x, (-1, length * channels))
        starts = range(0, length - taps + 1, self.strides[0])
        if self.strides[0] == taps:
            patches = flat[:, : len(starts) * taps * channels]
        else:
            patches = ops.stack([flat[:, i * channels : (i + taps) * channels] for i in starts], 1)
        patches = ops.reshape(patches, (-1, taps * channels))
        x = ops.matmul(patches, ops.reshape(self.kernel, (-1, filters)))
        return ops.reshape(ops.relu(x + self.bias), (-1, len(starts), filters))
