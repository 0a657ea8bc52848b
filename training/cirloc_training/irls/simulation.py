"""Pseudo-ranges without ray tracing: a distance plus a random error. Each epoch is a new site."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.solvers.epochs import Epochs
from cirloc_central.solvers.solver import Solver
from cirloc_shared.columns import LOCATED

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Scenes:
    anchors_m: Floats  # [epoch, anchor, 3]
    range_m: Floats  # [epoch, anchor], NaN where not heard
    height_m: Floats  # [epoch], what the solver is told; NaN for nothing
    tag_m: Floats  # [epoch, 3], the truth
    typical_m: Floats  # [epoch], roughly the error that such a site allows

    def epochs(self) -> Epochs:
        return Epochs.of(self.anchors_m, self.range_m, self.height_m, self.range_m.shape[1])

    def score(self, solver: Solver) -> dict[str, float]:
        """Mean and 95% errors in metres, horizontal and in 3-D, and how often the radius holds."""
        found = solver(self.anchors_m, self.range_m, self.height_m)
        located = found.refusal == LOCATED
        miss = (found.position - self.tag_m)[located]
        flat, full = np.linalg.norm(miss[:, :2], axis=1), np.linalg.norm(miss, axis=1)
        return {
            "mae_m": float(flat.mean()),
            "ce95_m": float(np.quantile(flat, 0.95)),
            "mae_3d_m": float(full.mean()),
            "ce95_3d_m": float(np.quantile(full, 0.95)),
            "within_radius": float(np.mean(flat <= found.radius_m[located])),
        }


def paper_scenes(
    rng: np.random.Generator, count: int, observation: bool = True, environment: bool = True
) -> Scenes:
    """Equations 1 to 5: eight random anchors in a room, and a tag in the box that they span."""
    room = rng.uniform((4, 4, 2.2), (8, 8, 3), (count, 1, 3))
    anchors = rng.uniform(0, room, (count, 8, 3))
    tag = rng.uniform(anchors.min(axis=1), anchors.max(axis=1))
    range_m = np.linalg.norm(anchors - tag[:, None], axis=2)
    for on, share, low, high in ((observation, 0.5, -0.06, 0.11), (environment, 0.1, -2.15, 2.15)):
        range_m += on * (rng.random(range_m.shape) < share) * rng.uniform(low, high, range_m.shape)
    return Scenes(anchors, range_m, np.full(count, np.nan), tag, np.full(count, 0.1))


class _Dice:
    """Draws one value for each site, as [site, 1]."""

    def __init__(self, rng: np.random.Generator, count: int) -> None:
        self.rng, self.shape = rng, (count, 1)

    def chance(self, share: Any) -> NDArray[np.bool_]:
        return np.asarray(self.rng.random(self.shape) < share)

    def even(self, low: Any, high: Any) -> Floats:
        return np.asarray(low + (high - low) * self.rng.random(self.shape))

    def log(self, low: Any, high: Any) -> Floats:
        return np.exp(self.even(np.log(low), np.log(high)))

    def pick(self, *options: tuple[float, Any]) -> Floats:
        """One of the (share, value) options."""
        draw, edges = self.rng.random(self.shape), np.cumsum([share for share, _ in options])
        values = [value for _, value in options]
        return np.asarray(np.select([draw < edge for edge in edges], values, values[-1]))


def wide_scenes(rng: np.random.Generator, count: int, fewest: int, most: int) -> Scenes:
    """Sites from a desk to a plant, with `fewest` to `most` anchors heard."""
    dice, slots = _Dice(rng, count), np.arange(most + most // 2)
    heard = rng.integers(fewest, most + 1, (count, 1))
    installed = np.where(dice.chance(0.5), heard, rng.integers(heard, len(slots) + 1))
    length = np.sqrt(dice.log(2, 60) * dice.log(4, 150))
    width = np.maximum(length / dice.pick((0.6, dice.log(1, 2)), (0.4, dice.log(1.5, 7))), 1.5)
    ceiling = dice.even(1.5, np.minimum(2.8 + 0.2 * length, 12))
    x, y = _floor_plan(dice, slots, installed)
    squeezed = dice.pick((0.96, 1), (0.04, dice.log(0.03, 0.6)))  # all near one line or wall
    y = y * squeezed + (1 - squeezed) * dice.even(0, 0.5)
    z, tag_z = _heights(dice, len(slots), ceiling)
    reach = dice.pick(
        (0.3, dice.even(0.5, 1)), (0.5, 1), (0.16, dice.even(1, 1.4)), (0.04, dice.log(1.4, 3))
    )
    margin = dice.chance(0.25) * dice.even(0, 0.25) * length
    tag_x = dice.even(-0.5, 0.5) * reach * length
    tag_y = dice.even(-0.5, 0.5) * (reach * width + margin)
    # Anchors and tag are left unturned: the network sees only lengths and angles between them.
    anchors = np.stack([x * length, y * width, z], axis=2)
    tag = np.hstack([tag_x, tag_y, tag_z])
    distance = np.linalg.norm(anchors - tag[:, None], axis=2)
    loss = np.log(distance + 1) + dice.log(0.1, 3) * rng.standard_normal(distance.shape)
    nearest = np.argsort(np.where(slots < installed, loss, np.inf), axis=1)[:, :most]
    rows = np.arange(count)[:, None]
    anchors, distance = anchors[rows, nearest], distance[rows, nearest]
    known = dice.chance(0.6) | (heard == 3)
    error, typical = _errors(dice, distance, length, heard - 4 + known)
    told = tag_z + dice.chance(0.5) * dice.log(0.01, 0.1) * ceiling * rng.standard_normal(
        dice.shape
    )
    range_m = np.where(slots[:most] < heard, distance + error, np.nan)
    return Scenes(anchors, range_m, np.where(known, told, np.nan)[:, 0], tag, typical[:, 0])


def _floor_plan(dice: _Dice, slots: NDArray[Any], installed: NDArray[Any]) -> list[Floats]:
    """x and y in a unit square about the origin: along its walls, spread over it, or anywhere."""
    shape = (len(installed), len(slots))
    turn = 4 * (slots / installed + dice.chance(0.5) * dice.even(0, 1))
    walls = [np.clip(np.abs((turn + side + 0.5) % 4 - 2) - 1, -0.5, 0.5) for side in (0, 1)]
    lattice = [(slots + 0.5) / installed - 0.5, (slots * 0.618 + dice.even(0, 1)) % 1 - 0.5]
    along_walls, anywhere, jitter = dice.chance(0.5), dice.chance(0.2), dice.log(0.002, 0.15)
    return [
        np.where(
            anywhere,
            dice.rng.uniform(-0.5, 0.5, shape),
            np.where(along_walls, wall, spread) + jitter * dice.rng.standard_normal(shape),
        )
        for wall, spread in zip(walls, lattice, strict=True)
    ]


def _heights(dice: _Dice, slots: int, ceiling: Floats) -> tuple[Floats, Floats]:
    """Anchors in one plane, on two levels or at any height; the tag mostly near the floor."""
    draw = dice.rng.random((len(ceiling), slots))
    plane = 1 - dice.chance(0.6) * dice.log(0.002, 0.3) * draw
    levels = np.where(draw < 0.5, dice.even(0.05, 0.6), 1)
    z = ceiling * dice.pick((0.5, plane), (0.2, levels), (0.3, draw))
    low = dice.even(0.1, np.minimum(ceiling, 2))
    return z, dice.pick((0.65, low), (0.25, dice.even(0, 1.1) * ceiling), (0.1, ceiling))


def _errors(
    dice: _Dice, distance: Floats, length: Floats, spare: NDArray[Any]
) -> tuple[Floats, Floats]:
    """Each range's error, and the site's typical position error, in metres."""
    rng, shape = dice.rng, distance.shape
    mean_distance = distance.mean(axis=1, keepdims=True)
    # Wideband radio and sound are good to centimetres, Wi-Fi and narrow bands to metres.
    coarse = dice.chance(np.clip(length / 40, 0.1, 0.5))
    sigma = np.where(coarse, dice.log(0.25, 1.6), dice.log(0.01, 0.25))
    sigma = np.minimum(sigma, 0.06 * length) * np.where(dice.chance(0.03), 0.1, 1)
    uneven = np.exp(dice.even(0, 0.5) * rng.standard_normal(shape))
    error = sigma * uneven * rng.standard_normal(shape)

    # Walls and clutter lengthen a path in proportion to its length, after a clear stretch.
    cluttered = dice.chance(np.where(coarse, 0.75, 0.12))
    stretch = cluttered * dice.even(0, np.where(coarse, 0.45, 0.15))
    clear = dice.chance(0.5) * dice.even(0, 0.5) * mean_distance
    scatter = dice.even(0.1, 0.7)
    luck = np.exp(scatter * rng.standard_normal(shape) - scatter**2 / 2)
    error += stretch * np.maximum(distance - clear, 0) * luck
    error += dice.log(0.001, 0.02) * rng.standard_normal(dice.shape) * distance  # speed or gain

    # A blocked path arrives by a detour, more often from afar.
    blocked = dice.chance(0.6) * dice.even(0, 0.65) * dice.even(0.4, 1)
    detour = dice.log(2 * sigma, np.maximum(0.35 * length, 3 * sigma))
    late = rng.random(shape) < blocked * (distance / mean_distance) ** dice.even(0, 1.2)
    error += late * detour * rng.standard_gamma(dice.even(0.7, 3), shape) / 1.5

    # A false detection may be early too, and now and then spoils most of an epoch.
    false = dice.pick((0.7, 0), (0.27, dice.even(0, 0.15)), (0.03, dice.even(0.2, 1)))
    wild = length * dice.pick((0.9, dice.log(0.05, 1)), (0.1, dice.log(1, 20)))
    error += (rng.random(shape) < false) * wild * rng.standard_normal(shape)

    leaks = (blocked * detour + np.minimum(false, 0.15) * length * 0.3) / (1 + spare) ** 1.3
    return error, sigma + 0.001 * length + 0.2 * stretch * mean_distance + leaks
