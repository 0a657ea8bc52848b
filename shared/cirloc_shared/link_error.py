"""The law of a link's range error, for numpy and for Keras alike.

A path is seldom early, and then by little, but a blocked one is late by any amount. So the law is
Student's t in two halves, each with its own scale s and degrees of freedom n:

    cost(error) = (n + 1) / 2 * log(1 + error^2 / (n s^2))

Every function takes its array module, `numpy` or `keras.ops`, as `xp`, and the scales squared.
"""

from cirloc_shared.geometry import Array

EARLY_FREEDOM, LATE_FREEDOM = 4.0, 1.0
EARLY_AREA, LATE_AREA = 4 / 3, 1.5708
"""The area under exp(-cost) of each half, for a scale of 1."""


def cost(xp: Array, error: Array, early_m2: Array, late_m2: Array, blur_m2: Array = 0.0) -> Array:
    """The negative log-likelihood of `error`, but for a term that depends on the scales alone.

    `blur_m2` is the variance of what `error` was measured against.
    """
    power, width = _half(xp, error, early_m2, late_m2)
    return 0.5 * power * xp.log1p((error * error + blur_m2) / width)


def negative_log(xp: Array, error: Array, early_m2: Array, late_m2: Array, blur_m2: Array) -> Array:
    """The whole negative log-likelihood, by which different scales can be compared."""
    area = EARLY_AREA * xp.sqrt(early_m2) + LATE_AREA * xp.sqrt(late_m2)
    return cost(xp, error, early_m2, late_m2, blur_m2) + xp.log(area)


def weight(xp: Array, error: Array, early_m2: Array, late_m2: Array) -> Array:
    """cost'(error) / error, in 1 / m^2. Least squares with these weights lowers the cost."""
    power, width = _half(xp, error, early_m2, late_m2)
    return power / (width + error * error)


def common_offset(
    xp: Array, excess: Array, heard: Array, early_m2: Array, late_m2: Array
) -> tuple[Array, Array]:
    """The likeliest offset [1, 1, burst] that a burst's links share, and their weights at it.

    `excess` is each range less its distance, and all arrays are [slot, 1, burst]. Late links
    make many local minima, so each link is first tried as the one that is exactly on time.
    """
    tried = xp.transpose(excess, (1, 0, 2))
    costs = xp.sum(heard * cost(xp, excess - tried, 2 * early_m2, late_m2), axis=0, keepdims=True)
    costs = costs + 1e4 * (1 - xp.transpose(heard, (1, 0, 2)))
    offset = xp.take_along_axis(tried, xp.expand_dims(xp.argmin(costs, axis=1), 1), axis=1)
    for _ in range(2):
        weights = heard * weight(xp, excess - offset, early_m2, late_m2) + 1e-12
        offset = xp.sum(weights * excess, axis=0, keepdims=True)
        offset = offset / xp.sum(weights, axis=0, keepdims=True)
    return offset, weights


def _half(xp: Array, error: Array, early_m2: Array, late_m2: Array) -> tuple[Array, Array]:
    """n + 1 and n s^2 of the half that `error` lies in."""
    late = xp.clip(error * 1e4, 0.0, 1.0)  # a step that TFLite runs faster than a comparison
    early_width = EARLY_FREEDOM * early_m2
    power = EARLY_FREEDOM + 1 + (LATE_FREEDOM - EARLY_FREEDOM) * late
    return power, early_width + (LATE_FREEDOM * late_m2 - early_width) * late
