"""What the links of many bursts say about positions near their fixes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import link_error
from cirloc_shared.columns import Fixes

Floats = NDArray[np.floating[Any]]

PLACE_M = 2.0
"""A tag that has moved so far meets other echoes, and counts as a new witness."""


@dataclass(frozen=True, slots=True)
class CorrectedLinks:
    """Ranges as the head has corrected them, up to an offset for each burst."""

    receiver: NDArray[np.int16]  # [burst, slot]
    anchors: Floats  # [burst, slot, 3]
    range_m: Floats  # [burst, slot]
    heard: Floats  # [burst, slot], 1 or 0
    early_m2: Floats  # [burst, slot], the squared scales of `link_error`
    late_m2: Floats

    @classmethod
    def of(cls, fixes: Fixes, receivers: Floats) -> "CorrectedLinks":
        """`fixes` come straight from a `LinkHead`. `receivers` is [receiver, 3]."""
        links = fixes.links
        anchors = receivers[links.receiver]
        range_m = np.linalg.norm(fixes.position[:, None] - anchors, axis=2) + links.residual_m
        early_m2, late_m2 = (np.square(each, dtype=float) for each in (links.early_m, links.late_m))
        return cls(links.receiver, anchors, range_m, 1.0 * (links.weight > 0), early_m2, late_m2)

    def blurred(self, blur_m: float) -> "CorrectedLinks":
        return replace(self, early_m2=self.early_m2 + blur_m**2, late_m2=self.late_m2 + blur_m**2)

    def at(self, position: Floats) -> tuple[Floats, Floats, Floats]:
        """Residuals and weights [burst, slot], and slopes [burst, slot, 3], at [burst, 3]."""
        away = position[:, None] - self.anchors
        distance = np.linalg.norm(away, axis=2) + 1e-9
        excess = self.range_m - distance
        by_slot = (each.T[:, None] for each in (excess, self.heard, self.early_m2, self.late_m2))
        offset, weight = link_error.common_offset(np, *by_slot)
        return excess - offset[0].T, weight[:, 0].T, away / distance[..., None]

    def unlikelihood(self, position: Floats) -> Floats:
        """[burst], the links' mean negative log-likelihood at [burst, 3]."""
        residual, weight, _ = self.at(position)
        offset_m2 = 1 / weight.sum(axis=1, keepdims=True)
        cost = link_error.negative_log(np, residual, self.early_m2, self.late_m2, offset_m2)
        mean: Floats = (cost * self.heard).sum(axis=1) / self.heard.sum(axis=1)
        return mean


def near(position: Floats, places: Floats, cell_m: float = PLACE_M) -> NDArray[np.bool_]:
    """[burst], true where `position` lies in a square in which one of `places` lies too."""
    own, other = (np.floor(each[:, :2] / cell_m) @ [1, 1j] for each in (position, places))
    return np.isin(own, other)


def place_shares(tag: NDArray[np.uint32], position: Floats) -> Floats:
    """[burst]: a tag's bursts in one square share a weight of 1, however long it stayed there.

    A link errs alike in all of them, so together they tell no more than one.
    """
    keys = np.column_stack([tag, np.floor(position[:, :2] / PLACE_M)])
    _, member, count = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    shares: Floats = 1 / count[member.ravel()]
    return shares
