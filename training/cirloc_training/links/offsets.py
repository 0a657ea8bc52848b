"""Finds the receivers' timing offsets from reference tags, surveys and ordinary tags together.

Every link says

    range = |position - receiver| + the burst's offset + the receiver's offset + its error

and an ordinary tag's position is unknown too. Reweighted Gauss-Newton steps solve for all of
them. Each burst's own unknowns are eliminated first, which leaves one equation for each receiver.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.link_head import LinkHead
from cirloc_shared.bundle import Manifest
from cirloc_shared.calibration import nan_median
from cirloc_shared.columns import Bursts
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase
from cirloc_training.links.fits import CorrectedLinks, Floats, place_shares
from cirloc_training.ranges import Matrix, Ranges

TRAFFIC_WITNESSES = 15.0
"""Ordinary tags count as so many witnesses for each receiver at most, however many there are.

They hardly show offsets that move all positions one way, since the positions follow. There,
their small biases add up, and a few known places do better.
"""
BLURS_M = (tuple(np.geomspace(8, 0.1, 12)), (1.0, 0.3, 0.0), (0.0, 0.0), (0.0, 0.0), (0.0,))
"""For each run of the head, the steps that follow it, by what they add to the errors' scales."""
HEIGHT_WEIGHT = 8.0  # one over the variance of a tag's z about the usual one
EARLIER_WEIGHT = 400.0  # the same for an offset that an earlier model has found
MARGIN_M = 10.0  # by which a tag may be outside the receivers' box


@dataclass(frozen=True, slots=True)
class Witnesses:
    """Encoded bursts, all with their `position` [burst, 3] or all without."""

    bursts: Bursts
    position: Floats | None = None


@dataclass(frozen=True, slots=True)
class Offsets:
    offset_m: Floats  # [receiver]; NaN for one that heard nothing
    doubt_m: Floats  # [receiver], the standard error


def arrivals_m(manifest: Manifest, bursts: Bursts) -> Ranges:
    """Uncalibrated, from each burst's median."""
    site = manifest.site
    return Ranges.of(bursts, TimeBase.of(site.radio), np.zeros(len(site.receivers)))


def fit_offsets(
    manifest: Manifest, head: LinkHead, groups: Sequence[Witnesses], earlier_m: Floats
) -> Offsets:
    """`earlier_m` [receiver] holds the offsets that are known already, and NaN for the others."""
    receivers = manifest.site.positions
    assert receivers is not None
    groups = [group for group in groups if len(group.bursts)]
    offset_m = _first_guess(manifest, groups, earlier_m)
    unheard, offset_m = np.isnan(offset_m), np.nan_to_num(offset_m)
    known = ~np.isnan(earlier_m)
    for blurs_m in BLURS_M:
        equations = [_Equations(manifest, head, group, offset_m) for group in groups]
        for blur_m in blurs_m:
            change_m = np.where(known, earlier_m - offset_m, 0)
            held = known * EARLIER_WEIGHT / (1 + EARLIER_WEIGHT * change_m**2 / 4)
            normal, right = np.diag(held + 1e-4), held * change_m
            certainty = normal.copy()
            for each in equations:
                matrix, vector = each.linearize(offset_m, blur_m)
                normal, right = normal + each.say * matrix, right + each.say * vector
                certainty += matrix
            step_m = np.linalg.solve(normal, right)
            offset_m = offset_m + step_m
            for each in equations:
                each.follow(step_m)
    # What all offsets of one hall share means nothing, so it is taken out of the doubt.
    certainty += _connected(np.abs(certainty) > 1e-6)
    return Offsets(np.where(unheard, np.nan, offset_m), np.sqrt(np.diag(np.linalg.inv(certainty))))


def _connected(adjacent: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """[receiver, receiver], true where a chain of `adjacent` ones leads from one to the other."""
    for _ in range(len(adjacent).bit_length()):
        adjacent = adjacent @ adjacent.astype(np.float32) > 0
    return adjacent


def _first_guess(manifest: Manifest, groups: Sequence[Witnesses], earlier_m: Floats) -> Floats:
    """From known places where a receiver heard any, and else as if tags were amid the receivers."""
    receivers, guess_m = manifest.site.positions, np.full(len(earlier_m), np.nan)
    assert receivers is not None
    # The best group comes last. Those before it tie together what it leaves apart.
    for group in sorted(groups, key=lambda group: group.position is None)[::-1]:
        arrivals = arrivals_m(manifest, group.bursts)
        position = arrivals.middles(receivers) if group.position is None else group.position
        excess = arrivals.less(arrivals.distances_m(position, receivers))
        guess_m = _filled(excess.receiver_effects(guess_m if excess.is_sparse else None), guess_m)
    return _filled(earlier_m, guess_m)


def _filled(known_m: Floats, rough_m: Floats) -> Matrix:
    """[receiver] `known_m`, and where that is NaN, `rough_m` at the same level."""
    level_m = np.nan_to_num(nan_median((known_m - rough_m)[None], 1))
    return np.where(np.isnan(known_m), rough_m + level_m, known_m)


class _Equations:
    """One group's links, corrected by one run of the head."""

    def __init__(
        self, manifest: Manifest, head: LinkHead, group: Witnesses, offset_m: Floats
    ) -> None:
        receivers, self._free = manifest.site.positions, group.position is None
        assert receivers is not None
        height_m = None if group.position is None else group.position[:, 2]
        fixes = head(group.bursts, offset_m / LIGHT_M_PER_S, height_m)
        links = CorrectedLinks.of(fixes, receivers)
        self._links = replace(links, range_m=links.range_m + offset_m[links.receiver])
        self._count = len(receivers)
        self._box = receivers.min(axis=0) - MARGIN_M, receivers.max(axis=0) + MARGIN_M
        self._box[0][2], self._box[1][2] = manifest.site.z_range_m
        self._position = fixes.position.astype(float) if group.position is None else group.position
        # A tag's z is held to the head's, which has weighed the usual height against the links.
        self._height_m = self._position[:, 2]
        self._share = place_shares(group.bursts.tag, self._position)
        witnesses = (self._share * links.heard.sum(axis=1)).sum() / self._count
        self.say = min(1.0, TRAFFIC_WITNESSES / witnesses) if self._free else 1.0

    def linearize(self, offset_m: Floats, blur_m: float) -> tuple[Floats, Floats]:
        """The normal equations [receiver, receiver] and [receiver] of a change of the offsets."""
        receiver, count = self._links.receiver.astype(np.int64), self._count
        links = replace(self._links, range_m=self._links.range_m - offset_m[receiver])
        residual, weight, slope = links.blurred(blur_m).at(self._position)
        # A burst's own unknowns are its offset and, if it is free, x, y and z.
        slope = np.concatenate([np.ones_like(slope[..., :1]), slope[..., : 3 * self._free]], axis=2)
        weighted = slope * weight[..., None]
        own = weighted.swapaxes(1, 2) @ slope
        pull = (weighted * residual[..., None]).sum(axis=1)
        if self._free:
            damping = 1e-3 * weight.sum(axis=1)
            own[:, [1, 2, 3], [1, 2, 3]] += damping[:, None] + [0, 0, HEIGHT_WEIGHT]
            pull[:, 3] += HEIGHT_WEIGHT * (self._height_m - self._position[:, 2])
        self._gain = weighted @ (inverse := np.linalg.inv(own))  # [burst, slot, unknown]
        self._move = (inverse @ pull[..., None])[..., 0]

        between = -self._gain @ weighted.swapaxes(1, 2)
        between[:, range(between.shape[1]), range(between.shape[1])] += weight
        left = weight * residual - (self._gain @ pull[..., None])[..., 0]
        pairs = receiver[:, :, None] * count + receiver[:, None]
        normal = _sums(pairs, between * self._share[:, None, None], count**2)
        return normal.reshape(count, count), _sums(receiver, left * self._share[:, None], count)

    def follow(self, step_m: Floats) -> None:
        """Move the free positions as they must move when the offsets take this step."""
        if self._free:
            move = self._move - (self._gain * step_m[self._links.receiver][..., None]).sum(axis=1)
            self._position = np.clip(self._position + move[:, 1:], *self._box)


def _sums(index: NDArray[np.int64], values: Floats, count: int) -> Floats:
    return np.bincount(index.ravel(), values.ravel(), count).astype(np.float64)
