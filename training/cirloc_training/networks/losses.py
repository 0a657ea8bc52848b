"""The losses, and the heavy-tailed weights that go with them."""

from keras import ops

from cirloc_shared.geometry import Array, centred

FREEDOM = 4.0
"""Timing errors are taken to follow Student's t with this many degrees of freedom."""


def distance_m(position: Array, truth: Array) -> Array:
    """The Euclidean distance over the last axis, with a slope at zero."""
    return ops.sqrt(ops.sum(ops.square(position - truth), axis=-1) + 1e-4)


def robust(weight: Array, misfit: Array) -> Array:
    """Inverse variances, lowered where the misfit is unlikely."""
    return weight / (1 + ops.stop_gradient(misfit * misfit * weight) * (1 / FREEDOM))


def misfit_loss(misfit: Array, log_sigma: Array, heard: Array) -> Array:
    """Each burst's mean negative log-likelihood of [receiver, burst] misfits.

    Each is measured against the common offset that the other receivers give. Otherwise one receiver
    could claim all the weight, and fit perfectly.
    """
    weight = ops.stop_gradient(ops.exp(-2 * log_sigma) * heard)
    misfit = centred(ops, misfit, weight, 0)
    weight = robust(weight, misfit)
    others = ops.relu(ops.sum(weight, axis=0, keepdims=True) - weight) + 1e-2
    weighted = weight * misfit
    misfit = misfit - (ops.sum(weighted, axis=0, keepdims=True) - weighted) / others
    variance = ops.exp(2 * log_sigma) + 1 / others
    tail = (FREEDOM + 1) * ops.log1p(misfit * misfit / (variance * FREEDOM))
    return ops.mean(heard * (ops.log(variance) + tail), axis=0) / 2
