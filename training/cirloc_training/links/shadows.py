"""Imitates wearers: the links on one side of a burst are swapped for weak ones of other bursts.

A survey has no wearer. Without this, its map would vouch for links that a body blocks.
"""

from typing import TYPE_CHECKING

import numpy as np

from cirloc_central.locating.link_head import HEARD, RANGE
from cirloc_shared.preparation import LEVEL_RANGE_DB
from cirloc_training.links.fits import Floats
from cirloc_training.links.observations import PreparedWindows

if TYPE_CHECKING:
    from cirloc_training.links.batches import Examples

TRIES = 3
"""A link is swapped for the weakest of so many."""
LEAST_LINKS_TO_SHADOW = 6
"""A burst with fewer would be left with too few good ones to learn from."""
LEAST_COSINES = (0.0, 0.7)
"""A shadow is from 180 down to 90 degrees wide."""


def cast_shadows(
    bursts: "Examples",
    others: "Examples",
    windows: PreparedWindows,
    share: float,
    random: np.random.Generator,
) -> Floats:
    """Change the ranges and windows of this `share` of `bursts`, each link with the other's error.

    The result [burst, slot] is to be added to the windows' levels, for the change of distance.
    """
    count, slots = bursts.receiver.shape
    gain = windows.facts[others.window, 0] - _free_space_level(others)
    tried = random.choice(np.flatnonzero(others.links[..., HEARD]), (count, slots, TRIES))
    link = np.take_along_axis(tried, gain.take(tried).argmin(axis=2)[..., None], axis=2)[..., 0]

    bearing = np.angle((bursts.links[..., :2] - bursts.truth[:, None, :2]) @ [1, 1j])
    back = random.uniform(0, 2 * np.pi, (count, 1))
    hit = np.cos(bearing - back) > random.uniform(*LEAST_COSINES, (count, 1))
    heard = bursts.links[..., HEARD] > 0
    hit &= heard & (heard.sum(axis=1, keepdims=True) >= LEAST_LINKS_TO_SHADOW)
    hit &= random.random((count, 1)) < share

    bursts.links[..., RANGE] += hit * (_errors_m(others).take(link) - _errors_m(bursts))
    bursts.window[hit] = others.window.take(link)[hit]
    change: Floats = hit * (_free_space_level(bursts) - _free_space_level(others).take(link))
    return change


def _free_space_level(bursts: "Examples") -> Floats:
    level: Floats = -20 * np.log10(bursts.distance_m + 0.5) / LEVEL_RANGE_DB
    return level


def _errors_m(bursts: "Examples") -> Floats:
    """[burst, slot] against the link that a third are earlier than, since many are late."""
    heard = bursts.links[..., HEARD] > 0
    excess_m = np.where(heard, bursts.links[..., RANGE] - bursts.distance_m, np.inf)
    third = heard.sum(axis=1, keepdims=True) // 3
    offset_m = np.take_along_axis(np.sort(excess_m, axis=1), third, axis=1)
    return np.where(heard, excess_m - offset_m, 0)
