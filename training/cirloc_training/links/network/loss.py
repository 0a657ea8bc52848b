"""What the default model is trained to lower. Tensors are [slot, channel, burst]."""

from keras import ops

from cirloc_shared import link_error
from cirloc_shared.geometry import Array, linearize
from cirloc_training.links.network.head import Links, Point, Ranges, Result, fixed
from cirloc_training.links.network.layers import mean, total
from cirloc_training.networks.radius import COVERAGE

HEIGHT_SHARE = 0.15
"""An error in z counts so much of one in x or y."""
EARLIER_SHARE = 0.3
"""Step 2's position counts so much of the last one."""
WRONG_M, WRONG_LOG_RADII = 0.7, 0.7
"""Errors beyond both cost the radius extra, well before they are confidently wrong."""


def position_loss(links: Links, result: Result, truth: Point) -> Array:
    """It grows with the error up to about a metre, and then slowly: hopeless bursts abound."""
    scale_m = 3 * (0.1 + 0.15 * links.tap_m)

    def cost(position: Point) -> Array:
        error_m = _apart_m(position, truth) + HEIGHT_SHARE * ops.abs(position[2] - truth[2])
        return 3 * ops.log1p(error_m / scale_m)

    return cost(result.position) + EARLIER_SHARE * cost(result.revision.position)


def link_loss(links: Links, result: Result, truth: Point, blur_m2: Array) -> Array:
    """The links' mean negative log-likelihood at `truth`, whose variance is `blur_m2`."""
    distance_m, _ = linearize(ops, truth, links.anchors, 0)
    expected_m, _ = result.revision.expected_m(links, truth)
    encoded = _unlikelihood(links, result.encoded, distance_m, blur_m2)
    revised = _unlikelihood(links, result.revision.ranges, expected_m, blur_m2)
    # A delay that all links share changes nothing, so only this keeps it near zero.
    delay_taps = (links.range_m - result.revision.ranges.range_m) / links.tap_m
    idle = total(links.share * (ops.square(links.latents[:, 1:2]) + 0.1 * ops.abs(delay_taps)))
    return 0.5 * encoded + revised + 0.1 * idle


def radius_loss(result: Result, truth: Point) -> Array:
    """Least where COVERAGE of the errors lie within the radius, and no large one far beyond."""
    error_m = fixed(_apart_m(result.position, truth))
    over = ops.log(error_m) - result.log_radius
    wrong = ops.cast(error_m > WRONG_M, "float32") * ops.relu(over - WRONG_LOG_RADII)
    return _pinball(over) + 4 * wrong


def z_radius_loss(links: Links, result: Result, truth: Point) -> Array:
    over = ops.log(fixed(ops.abs(result.position[2] - truth[2])) + 0.02) - result.log_z_radius
    return _pinball(over) * (1 - links.known)


def _unlikelihood(links: Links, ranges: Ranges, expected_m: Array, blur_m2: Array) -> Array:
    excess, (early_m2, late_m2) = ranges.range_m - expected_m, ranges.variances()
    still = (fixed(each) for each in (excess, links.heard, early_m2, late_m2))
    _, weight = link_error.common_offset(ops, *still)
    # The offset is in doubt too. Otherwise one link could claim all the weight, and fit exactly.
    blur_m2 = blur_m2 + 1 / total(weight)
    error = excess - mean(excess, weight)
    return total(links.share * link_error.negative_log(ops, error, early_m2, late_m2, blur_m2))


def _apart_m(position: Point, truth: Point) -> Array:
    return ops.sqrt(ops.square(position[0] - truth[0]) + ops.square(position[1] - truth[1]) + 1e-5)


def _pinball(over: Array) -> Array:
    return ops.maximum(COVERAGE * over, (COVERAGE - 1) * over)
