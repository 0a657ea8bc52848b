"""Builds the networks of `table.py` in Keras."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from cirloc_training.centralized.table import SIDE, Block

SIDE_WEIGHT = 0.3
"""Of an intermediate regressor's loss, as in GoogLeNet."""


def build(blocks: Sequence[Block], shape: tuple[int, int, int], dims: int) -> Any:
    """A model from images of `shape` to [burst, regressor, dims]. The last regressor counts."""
    image = keras.Input(shape)
    outputs = [layers.Reshape((1, dims))(output) for output in _regress(image, blocks, dims)]
    return keras.Model(image, layers.Concatenate(axis=1)(outputs))


def _regress(x: Any, blocks: Sequence[Block], dims: int) -> list[Any]:
    outputs = []
    for name, *sizes in blocks:
        if name == "side":
            outputs += _regress(x, SIDE, dims)
        else:
            x = _BLOCKS[str(name)](x, *sizes)
    small = keras.initializers.VarianceScaling(0.01)
    return [*outputs, layers.Dense(dims, kernel_initializer=small)(layers.Flatten()(x))]


def _conv(x: Any, filters: int, kernel: int, stride: int = 1) -> Any:
    conv = layers.Conv2D(
        filters, kernel, stride, "same", activation="relu", kernel_initializer="he_uniform"
    )
    return conv(x)


def _pool(x: Any, kernel: int) -> Any:
    """Caffe's pooling with stride 2, which rounds the size up and adds no leading padding."""
    kernels = [min(kernel, size) for size in x.shape[1:3]]
    padding = [(0, (size - k) % 2) for size, k in zip(x.shape[1:3], kernels, strict=True)]
    return layers.MaxPooling2D(kernels, 2)(layers.ZeroPadding2D(padding)(x))


def _average(x: Any) -> Any:
    return layers.AveragePooling2D(3, padding="same")(x)


def _dense(x: Any, units: int) -> Any:
    return layers.Dense(units, "relu", kernel_initializer="he_uniform")(layers.Flatten()(x))


def _inception(
    x: Any, one: int, to_three: int, three: int, to_five: int, five: int, pooled: int
) -> Any:
    branches = [
        _conv(x, one, 1),
        _conv(_conv(x, to_three, 1), three, 3),
        _conv(_conv(x, to_five, 1), five, 5),
        _conv(layers.MaxPooling2D(3, 1, "same")(x), pooled, 1),
    ]
    return layers.Concatenate()(branches)


_BLOCKS: dict[str, Any] = {
    "conv": _conv,
    "pool": _pool,
    "average": _average,
    "dense": _dense,
    "inception": _inception,
}
