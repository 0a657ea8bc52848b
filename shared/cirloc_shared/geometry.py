"""The weighted Gauss-Newton step on the TDoA equations, for numpy and for Keras alike.

    range[anchor] = |position - anchor| + an unknown offset that all anchors share

Every function takes its array module, `numpy` or `keras.ops`, as `xp`. Coordinates travel as
separate arrays, so all the work is element-wise or a sum over anchors. That is what numpy and
TFLite's built-in kernels do fastest, and it bakes in no batch size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Array = Any
"""A numpy array or a Keras tensor."""


@dataclass(frozen=True, slots=True)
class Step:
    """A weighted least-squares solution. Sums keep the anchor axis, with length 1."""

    move: tuple[Array, ...]  # one per unknown
    variance: Array  # of x plus that of y, if the weights are inverse variances
    slopes: list[Array]  # centred
    lower: list[list[Array]]  # the normal matrix's triangle after elimination ...
    pivots: list[Array]  # ... and its damped diagonal

    def leverage(self, xp: Any, weight: Array) -> Array:
        """How far the fit follows each anchor's own range, from 0 to 1, if `weight` sums to 1."""
        slopes, total = list(self.slopes), 1.0
        for k in reversed(range(len(slopes))):
            scaled = slopes[k] / self.pivots[k]
            total = total + scaled * slopes[k]
            slopes[:k] = [slopes[i] - self.lower[k][i] * scaled for i in range(k)]
        return xp.minimum(weight * total, 1.0)


def split(position: Array, anchors: Array) -> tuple[list[Array], list[Array]]:
    """[burst, 3] and [anchor, 3] or [burst, anchor, 3] as coordinates for `linearize`."""
    return [position[..., i : i + 1] for i in range(3)], [anchors[..., i] for i in range(3)]


def linearize(
    xp: Any, position: Sequence[Array], anchors: Sequence[Array], dims: int
) -> tuple[Array, list[Array]]:
    """The distance to each anchor, and its slope along each of the first `dims` coordinates."""
    x, y, z = (p - a for p, a in zip(position, anchors, strict=True))
    distance = xp.sqrt(x * x + y * y + (z * z + 1e-10))
    return distance, [along / distance for along in (x, y, z)[:dims]]


def centred(xp: Any, values: Array, weight: Array, axis: int = -1) -> Array:
    """`values` less their weighted mean over the anchors."""
    total = xp.sum(weight, axis=axis, keepdims=True) + 1e-12
    return values - xp.sum(values * weight, axis=axis, keepdims=True) / total


def least_squares(
    xp: Any,
    slopes: Sequence[Array],
    residual: Array,
    weight: Array,
    damping: Sequence[Array],
    axis: int = -1,
) -> Step:
    """Minimize sum(weight * (residual - offset - slopes . move)^2) + sum(damping * move^2).

    The first two unknowns are x and y. The offset is free, and drops out as the slopes are centred.
    """

    def total(values: Array) -> Array:
        return xp.sum(values, axis=axis, keepdims=True)

    count, share = len(slopes), weight / (total(weight) + 1e-12)
    slopes = [slope - total(slope * share) for slope in slopes]
    weighted = [slope * weight for slope in slopes]
    normal = [[total(weighted[i] * slopes[j]) for j in range(i + 1)] for i in range(count)]
    right = [total(row * residual) for row in weighted]
    # Eliminate from the last unknown to the first. A pivot is at least its damping, but for
    # rounding, which a flat geometry in float32 would otherwise turn into a division by zero.
    pivots: list[Array] = [None] * count
    for k in reversed(range(count)):
        pivots[k] = xp.abs(normal[k][k]) + damping[k]
        for i in range(k):
            factor = normal[k][i] / pivots[k]
            right[i] = right[i] - factor * right[k]
            normal[i] = [value - factor * normal[k][j] for j, value in enumerate(normal[i])]
    move: list[Array] = []
    for k in range(count):
        for j in range(k):
            right[k] = right[k] - normal[k][j] * move[j]
        move.append(right[k] / pivots[k])
    lean = normal[1][0] / pivots[1]
    variance = (1 + lean * lean) / pivots[0] + 1 / pivots[1]
    return Step(tuple(move), variance, slopes, normal, pivots)


def residuals(xp: Any, position: Array, anchors: Array, range_m: Array, weight: Array) -> Array:
    """[burst, anchor]: how much longer each range is than `position` explains, offset removed."""
    distance, _ = linearize(xp, *split(position, anchors), dims=0)
    return centred(xp, range_m - distance, weight)


def gauss_newton(
    xp: Any,
    position: Array,
    anchors: Array,
    range_m: Array,
    weight: Array,
    dims: int,
    damping: Array = 1e-3,
) -> tuple[Array, Array]:
    """One damped step: the new position [burst, 3], and its horizontal variance [burst, 1].

    `position` is [burst, 3] and `anchors` [anchor, 3] or [burst, anchor, 3], in metres. `range_m`
    and `weight` are [burst, anchor]; an anchor that is missing has weight 0 and any finite range.
    With `dims` 2, z stays as it is. `damping`, a number or [burst, 1], is in the weights' unit.
    """
    point, places = split(position, anchors)
    distance, slopes = linearize(xp, point, places, dims)
    step = least_squares(xp, slopes, range_m - distance, weight, [damping] * dims)
    moved = [p + move for p, move in zip(point, step.move, strict=False)]
    return xp.concatenate(moved + point[dims:], axis=-1), step.variance
