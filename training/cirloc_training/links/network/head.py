"""The centre's part: from the latents and times of a burst's links to a position.

1. The latents give each link a correction and the scales of its error. Reweighted Gauss-Newton
   steps find a rough position.
2. A block revises corrections and scales. It sees that position, the other links and the place
   map, but no residual, so its result is still a likelihood of independent links. Two more steps
   follow, now in three dimensions.
3. A block that does see the residuals steers the last step, and gives the error radii.

Nothing here depends on the number of receivers, their order or the site's frame.
"""

from dataclasses import dataclass

import keras
from keras import ops

from cirloc_central.locating.link_head import TRAITS
from cirloc_shared import link_error
from cirloc_shared.geometry import Array, Step, least_squares, linearize
from cirloc_training.links.network.layers import Block, Dense, bounded, channels, mean, total
from cirloc_training.links.network.place_map import PlaceMap

ROUGH_BLURS = (0.05, 0.01, 0.002, 0.0003)
"""For each rough step, what is added to the links' variances, as a share of the array's."""
HEIGHT_WEIGHT = 4.0
"""One over the variance of a tag's z about the usual one, in step 2."""
KNOWN_HEIGHT_WEIGHT = 1e6
KEPT = 16
"""So many of step 2's hidden values go on to step 3."""
LOG_POWER = 9.21
"""The natural logarithm of a power, for a level of 1 in latent 0."""

fixed = ops.stop_gradient
Point = list[Array]  # x, y and z, each [1, 1, burst]


@dataclass(frozen=True, slots=True)
class Links:
    """The head's inputs; see `cirloc_central.locating.link_head`."""

    anchors: Point
    range_m: Array
    heard: Array
    page: Array  # in the place map
    delay_m: Array  # learned, on top of the receiver's timing offset
    traits: Array  # [slot, trait, burst]
    latents: Array  # [slot, latent, burst]; zeros make them four at least
    tap_m: Array
    usual_m: Array
    floor_m: Array
    ceiling_m: Array
    known: Array
    count: Array
    share: Array
    centre: Point  # of the receivers, x and y
    spread_m2: Array  # their mean square distance from it

    @classmethod
    def of(cls, inputs: dict[str, Array]) -> "Links":
        links = ops.transpose(inputs["links"], (1, 2, 0))
        *single, traits = ops.split(links, list(range(1, TRAITS + 3)), axis=1)
        x, y, z, range_m, heard, page, delay_m = single
        tap_m, *heights = channels(ops.expand_dims(ops.transpose(inputs["burst"]), 0))
        parts = [ops.transpose(inputs["latents"], (1, 2, 0))] if "latents" in inputs else []
        # `heard - 1` is zero where it counts. TFLite would fold `0 * heard` to a fixed size.
        parts += [heard - 1] * (4 - sum(part.shape[1] for part in parts))
        count = total(heard) + 1e-6
        share = heard / count
        centre = [total(x * share), total(y * share)]
        spread_m2 = total(share * _square(x - centre[0], y - centre[1])) + 1
        latents = ops.concatenate(parts, axis=1)
        of_links = ([x, y, z], range_m, heard, page, delay_m, traits, latents)
        usual_m, floor_m, ceiling_m, known = heights
        of_burst = (tap_m + 1e-4, usual_m, floor_m, ceiling_m, known, count, share, centre)
        return cls(*of_links, *of_burst, spread_m2)

    def summary(self) -> list[Array]:
        """What both blocks are told of the burst, each about -1 to 1."""
        return [ops.log(self.tap_m) / 2, 6 / (self.count + 1), ops.log(self.spread_m2) / 2 - 2.5]


@dataclass(frozen=True, slots=True)
class Ranges:
    """Corrected ranges, and the logarithms of their errors' scales; see `link_error`."""

    range_m: Array
    log_early: Array
    log_late: Array

    def variances(self) -> tuple[Array, Array]:
        return ops.exp(2 * self.log_early), ops.exp(2 * self.log_late)


@dataclass(frozen=True, slots=True)
class Revision:
    """What step 2 leaves."""

    ranges: Ranges
    start: Point  # where the ranges were revised
    bend: list[Array]  # a blocked link acts as if its receiver stood elsewhere: x and y slopes
    position: Point
    weight: Array
    variance_m2: Array
    hidden: Array

    def expected_m(self, links: Links, position: Point) -> tuple[Array, list[Array]]:
        """The ranges that a tag at `position` would have, and their slopes."""
        distance, slopes = linearize(ops, position, links.anchors, 3)
        for axis, bend in enumerate(self.bend):
            distance = distance + bend * (position[axis] - self.start[axis])
            slopes[axis] = slopes[axis] + bend
        return distance, slopes


@dataclass(frozen=True, slots=True)
class Result:
    encoded: Ranges
    revision: Revision
    position: Point
    log_radius: Array
    log_z_radius: Array
    fits: list[Array]  # the columns of `LinkFits`, from `slope` on


@dataclass(frozen=True, slots=True)
class Practice:
    """What only training tells the head."""

    jitter_m: list[Array]  # moves the rough position, so that the map cannot lean on it
    teaches_map: Array  # 1 or 0


class Head(keras.Layer):
    def __init__(self, place_map: PlaceMap | None, radius_margin: float) -> None:
        super().__init__(name="head")
        self.revise, self.steer = Block(5), Block(2)
        self.restrain = Dense(3, 0.1)
        self.radius_hidden, self.radius = Dense(32), Dense(2, 0.1)
        self.place_map, self._radius_margin = place_map, radius_margin
        self.built = True

    def outputs(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """`fix` and `fits`, as `LinkHead` takes them."""
        links = Links.of(inputs)
        result = self.run(links)
        radii = [ops.exp(result.log_radius), ops.exp(result.log_z_radius) * (1 - links.known)]
        radii[0] = radii[0] * self._radius_margin
        return {
            "fix": ops.transpose(ops.squeeze(ops.concatenate(result.position + radii, 1), 0)),
            "fits": ops.transpose(ops.concatenate(result.fits, axis=1), (2, 0, 1)),
        }

    def run(self, links: Links, practice: Practice | None = None) -> Result:
        encoded = _encoded(links)
        rough, weight, variance_m2 = _rough_position(links, encoded)
        for axis, move in enumerate(practice.jitter_m if practice else ()):
            rough[axis] = rough[axis] + move
        revision = self._revised(links, encoded, rough, weight, variance_m2, practice)
        return Result(encoded, revision, *self._finished(links, revision))

    def _revised(
        self,
        links: Links,
        ranges: Ranges,
        start: Point,
        weight: Array,
        variance_m2: Array,
        practice: Practice | None,
    ) -> Revision:
        distance, slopes = linearize(ops, start, links.anchors, 3)
        level, log_distance = links.latents[:, :1] * LOG_POWER, ops.log(distance + 0.5)
        level = level - total(level * links.share)
        # In free space the power falls with the square of the distance. This is what else it lost.
        gain = level + 2 * (log_distance - total(log_distance * links.share))
        seen = [bounded(level, 6) * 0.6, bounded(gain, 4) * 0.7, log_distance - 2.8, 2 * slopes[2]]
        seen += [links.traits, 3 * links.latents[:, 1:]]  # the latents last: their number may vary
        place = mapped = None
        if self.place_map is not None:
            away = [start[axis] - links.anchors[axis] for axis in (0, 1)]
            place, mapped = self.place_map.look_up(links.page, away[0], away[1], distance)
            if practice:
                place = fixed(place) + (place - fixed(place)) * practice.teaches_map
        (delay, early, late, *bend), hidden, _ = self.revise.run(
            seen, links.summary(), links.share, slopes, place
        )
        # Only a map can tell in which direction an echo comes.
        bend = [each * mapped for each in bend] if mapped is not None else []
        for axis, each in enumerate(bend):
            slopes[axis] = slopes[axis] + each
        unit_m = ops.exp(fixed(ranges.log_early)) + 0.05 * links.tap_m
        ranges = Ranges(
            ranges.range_m - delay * unit_m,
            ranges.log_early + bounded(early, 3),
            ranges.log_late + bounded(late, 3),
        )

        excess, (early_m2, late_m2) = ranges.range_m - distance, ranges.variances()
        residual = excess - mean(excess, weight)
        height_weight = HEIGHT_WEIGHT + KNOWN_HEIGHT_WEIGHT * links.known
        for blur_m2 in (0.3 * variance_m2, 0.0):  # `start` is off too
            scales = early_m2 + blur_m2, late_m2 + blur_m2
            weight = links.heard * link_error.weight(ops, fixed(residual), *scales)
            damping = _damping(links, weight)
            step = least_squares(ops, slopes, excess, weight, [damping, damping, height_weight], 0)
            residual = _left(excess, slopes, step, weight)
        position = [at + move for at, move in zip(start, step.move, strict=True)]
        return Revision(ranges, start, bend, position, weight, fixed(step.variance), hidden)

    def _finished(self, links: Links, before: Revision) -> tuple[Point, Array, Array, list[Array]]:
        start, ranges = [fixed(each) for each in before.position], before.ranges
        expected, slopes = before.expected_m(links, start)
        residual = ranges.range_m - expected
        residual = residual - mean(residual, fixed(before.weight))
        of_links, of_burst = _evidence(links, before, fixed(residual), fixed(slopes[2]))
        (delay, trust), _, burst = self.steer.run(of_links, of_burst, links.share, slopes)
        hold_z, lift, hold = channels(self.restrain([burst]))

        weight = link_error.weight(ops, fixed(residual), *ranges.variances())
        weight = weight * links.heard * ops.exp(bounded(trust, 4))
        # The block says which z it expects, and how firmly. The step is a move from there.
        rise = (links.usual_m - start[2] + lift) * (1 - links.known)
        height_weight = HEIGHT_WEIGHT * ops.exp(bounded(2 * hold_z, 5))
        height_weight = height_weight + KNOWN_HEIGHT_WEIGHT * links.known
        damping = ops.exp(bounded(hold, 5)) * _damping(links, fixed(weight))
        early_m = ops.exp(fixed(ranges.log_early))
        steered = residual - delay * early_m - slopes[2] * rise
        step = least_squares(ops, slopes, steered, weight, [damping, damping, height_weight], 0)
        z = ops.minimum(ops.maximum(start[2] + rise + step.move[2], links.floor_m), links.ceiling_m)
        position = [start[0] + step.move[0], start[1] + step.move[1], z]

        log_sigma = ops.log(step.variance + 1e-5) / 2
        stride = ops.log(_square(*step.move[:2]) / (step.variance + 1e-9) + 0.05) * 0.4
        seen = [fixed(each) for each in (burst, *of_burst, log_sigma, stride)]
        log_radius, log_z_radius = channels(self.radius([ops.relu(self.radius_hidden(seen))]))
        for slope, at, began in zip(slopes, position, start, strict=True):
            residual = residual - slope * (at - began)
        fits = [*slopes, residual - mean(residual, weight), early_m, ops.exp(ranges.log_late)]
        return position, log_radius + fixed(log_sigma) + 0.6, log_z_radius, [*fits, weight]


def _encoded(links: Links) -> Ranges:
    """Latents 1 to 3 are a link's delay, its error's scale, and how much later it may be."""
    delay, doubt, lateness = channels(links.latents[:, 1:4])
    delay_taps = delay * (0.3 + 2.2 * delay * delay)  # int8 is fine where the delay is small
    log_early = ops.log(links.tap_m) + 2.7 * doubt - 1.6
    range_m = links.range_m - links.delay_m - links.tap_m * delay_taps
    return Ranges(range_m, log_early, log_early + 0.3 + 1.5 * lateness)


def _rough_position(links: Links, ranges: Ranges) -> tuple[Point, Array, Array]:
    """A position at the usual height, the links' weights there, and its variance."""
    range_m, (early_m2, late_m2) = fixed(ranges.range_m), map(fixed, ranges.variances())
    # Start near the receivers that heard the burst first. The very first may be wild, so it
    # counts as the second, whose range is 0.
    lateness = ops.relu(links.range_m) * ops.rsqrt(links.spread_m2)
    lateness = lateness - total(lateness * links.share)
    nearness = links.heard * ops.exp(-ops.clip(2 * lateness, -3, 3))
    x, y = (mean(along, nearness) for along in links.anchors[:2])
    weight = links.heard / (early_m2 + late_m2 + ROUGH_BLURS[0] * links.spread_m2)
    for blur in ROUGH_BLURS:
        distance, slopes = linearize(ops, [x, y, links.usual_m], links.anchors, 2)
        residual, blur_m2 = range_m - distance, blur * links.spread_m2
        for _ in range(2):
            residual = residual - mean(residual, weight)
            scales = early_m2 + blur_m2, late_m2 + blur_m2
            weight = links.heard * link_error.weight(ops, residual, *scales)
        step = least_squares(ops, slopes, residual, weight, [0.01 * total(weight) + 1e-9] * 2, 0)
        brake = ops.rsqrt(1 + 2 * _square(*step.move) / links.spread_m2)
        x, y = x + step.move[0] * brake, y + step.move[1] * brake
    return [x, y, links.usual_m], weight, step.variance


def _evidence(
    links: Links, before: Revision, residual: Array, steepness: Array
) -> tuple[list[Array], list[Array]]:
    """What step 3 sees of each link and of the burst, each scaled to about -1 to 1."""
    weight, (x, y, z) = fixed(before.weight), map(fixed, before.position)
    log_early, log_late = fixed(before.ranges.log_early), fixed(before.ranges.log_late)
    surprise = residual * residual * weight
    of_links = [
        before.hidden[:, :KEPT],
        2 * residual * ops.rsqrt(residual * residual + 4 * ops.exp(2 * log_early)),
        2 * ops.tanh(residual / 5),
        ops.log(surprise + 0.05) / 2,
        ops.log(weight * links.count / (total(weight) + 1e-12) + 0.01) / 2,
        log_early / 2,
        log_late - log_early,
        2 * steepness,
        5 * (steepness - mean(steepness, weight)),
    ]
    moved_m2 = _square(x - before.start[0], y - before.start[1])
    of_burst = [
        *links.summary(),
        ops.log(total(surprise) / links.count + 0.02),
        ops.log(before.variance_m2 + 1e-4) * 0.4,
        ops.log(moved_m2 / (before.variance_m2 + 1e-9) + 0.05) * 0.4,
        ops.log(_square(x - links.centre[0], y - links.centre[1]) / links.spread_m2 + 0.2),
        ops.tanh(z - links.usual_m),
        links.known,
        ops.log(ops.minimum(links.ceiling_m - links.usual_m, 15) + 0.5) - 1.5,
    ]
    return of_links, of_burst


def _damping(links: Links, weight: Array) -> Array:
    """Enough to keep a step finite where the receivers lie in a line."""
    return 0.1 * ops.rsqrt(links.spread_m2) + 1e-3 * total(weight)


def _left(excess: Array, slopes: list[Array], step: Step, weight: Array) -> Array:
    """The residuals after `step`."""
    for slope, move in zip(slopes, step.move, strict=True):
        excess = excess - slope * move
    return excess - mean(excess, weight)


def _square(x: Array, y: Array) -> Array:
    return x * x + y * y
