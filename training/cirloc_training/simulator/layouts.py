"""Random floor plans: what stands in a building, and where its receivers hang."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cirloc_training.simulator.scene import MAX_OBSTACLES
from cirloc_training.simulator.settings import Obstacle

Doubles = NDArray[np.float64]

LOW_CEILING_M = 3.6
"""A lower building is a flat or an office, with rooms and furniture."""
CLEARANCE_M = 0.25
"""Nothing stands nearer to a receiver."""
MOST_IN_A_GRID = 256
MAX_COVER = 0.4
"""Obstacles, with the margin that tags keep, take at most this share of the floor."""


def log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def wall_receivers(random: np.random.Generator, size: Doubles, count: int) -> Doubles:
    """[receiver, 3]: about evenly round the walls, from nearly touching them to well off."""
    stand_off_m = min(log_uniform(random, 0.05, 1.5), size[:2].min() / 6)
    inset = stand_off_m * random.uniform(0.7, 1.3, (count, 1))
    width, depth = size[:2]
    bends = np.cumsum([0, width, depth, width, depth])
    lap = np.arange(count) + random.random() + random.uniform(0, 0.3) * random.normal(size=count)
    along = lap % count / count * bends[-1]
    x = np.interp(along, bends, (0, width, width, 0, 0))
    y = np.interp(along, bends, (0, 0, depth, depth, 0))
    ground = np.column_stack([x, y]).clip(inset, size[:2] - inset)
    return np.column_stack([ground, _receiver_heights(random, size[2], count, lowest_share=0.3)])


def grid_receivers(random: np.random.Generator, size: Doubles, spacing_m: float) -> Doubles:
    """[receiver, 3]: a rough grid under the ceiling."""
    spacing_m = max(spacing_m, 1.1 * math.sqrt(size[0] * size[1] / MOST_IN_A_GRID))
    columns, rows = np.maximum(2, np.rint(size[:2] / spacing_m)).astype(int)
    edge = random.uniform(0.1, 0.5)  # of a cell, between the outer receivers and the walls
    cells = np.mgrid[:columns, :rows].reshape(2, -1).T[:MOST_IN_A_GRID] + edge
    cells += random.uniform(0, 0.15) * random.normal(size=cells.shape)
    ground = cells * size[:2] / (np.array([columns, rows]) - 1 + 2 * edge)
    heights = _receiver_heights(random, size[2], len(cells), lowest_share=0.6)
    return np.column_stack([ground.clip(0.3, size[:2] - 0.3), heights])


def _receiver_heights(
    random: np.random.Generator, ceiling_m: float, count: int, lowest_share: float
) -> Doubles:
    """All at one height, or at many."""
    low, high = lowest_share * ceiling_m, ceiling_m - log_uniform(random, 0.1, 0.2 * ceiling_m)
    if random.random() < 0.35:
        return np.full(count, random.uniform((low + high) / 2, high))
    return random.uniform(random.uniform(low, (low + high) / 2), high, count)


class FloorPlan:
    """Fills a building of `size` from `origin` on, and keeps clear of [receiver, 3] `receivers`."""

    def __init__(
        self, random: np.random.Generator, origin: Doubles, size: Doubles, receivers: Doubles
    ) -> None:
        self._random, self._origin, self._size = random, origin, size
        self._receivers = receivers - origin
        self._free_m2 = MAX_COVER * size[0] * size[1]
        self._obstacles: list[Obstacle] = []

    def furnish(self, halls: int) -> tuple[Obstacle, ...]:
        """The obstacles of a building that walls cut into `halls` parts along x."""
        random, (width, depth, height) = self._random, self._size
        if height < LOW_CEILING_M:
            self._rooms()
            return tuple(self._obstacles)
        for i in range(1, halls):
            metal = random.random() < 0.25
            loss_db = random.uniform(25, 60) if metal else random.uniform(6, 30)
            self._wall(0, width * i / halls, 0.25, 4.0, loss_db, "metal" if metal else "wall")
        if height > 6 and min(width, depth) > 12 and random.random() < (0.5 if halls > 1 else 0.12):
            self._mezzanine()
        # Per 1,000 square metres. A twelfth of the halls are nearly empty.
        density = random.uniform(0, 4) if random.random() < 1 / 12 else random.uniform(6, 28)
        count = min(round(density * width * depth / 1000 + 1), MAX_OBSTACLES * 3 // 4)
        solid = random.random() < 0.65  # else racks are open, and let some of a path through
        mix = random.dirichlet((2, 3, 1, 0.7))
        self._girders()
        for kind in random.choice(4, count, p=mix):
            opaque_db = random.uniform(50, 90) if solid else random.uniform(15, 50)
            if kind == 0:  # racks, of which some stand in a row
                sides = random.uniform((0.9, 4, 0.35 * height), (2.4, 16, 0.85 * height))
                loss_db = opaque_db if solid else random.uniform(4, 25)
                self._stand(sides, loss_db, "metal", int(random.choice((1, 1, 1, 2, 3, 4))))
            elif kind == 1:  # a machine or a stack
                self._stand(random.uniform((1, 1, 1), (4, 6, 3.8)), opaque_db, "metal")
            elif kind == 2:  # a screen
                self._stand(random.uniform((0.05, 2, 2), (0.3, 12, 6)), opaque_db, "metal")
            else:  # a column
                side_m = random.uniform(0.3, 0.8)
                self._stand(np.array([side_m, side_m, height]), random.uniform(15, 40), "wall")
        return tuple(self._obstacles)

    def _rooms(self) -> None:
        random, loss_db = self._random, log_uniform(self._random, 2, 14)
        room_m = random.uniform(3, 8)
        for axis in range(2):
            rooms = min(int(self._size[axis] / room_m), 12)
            for i in range(1, rooms):
                level_m = self._size[axis] * (i + random.uniform(-0.2, 0.2)) / rooms
                if random.random() < 0.8:
                    self._wall(axis, level_m, 0.12, 1.4, loss_db * random.uniform(0.6, 1.4), "wall")
        for _ in range(min(round(self._size[:2].prod() * random.uniform(0.03, 0.15)), 60)):
            sides = random.uniform((0.4, 0.5, 0.7), (0.9, 2, 2.2))
            if random.random() < 0.3:
                self._stand(sides, random.uniform(20, 60), "metal")
            else:
                self._stand(sides, random.uniform(2, 10), "wall")

    def _wall(
        self,
        axis: int,
        level_m: float,
        thickness_m: float,
        door_m: float,
        loss_db: float,
        material: Literal["metal", "wall"],
    ) -> None:
        """A wall across `axis`, with an opening in it."""
        across_m = self._size[1 - axis]
        opening_m = self._random.uniform(0.1, 0.9) * (across_m - door_m)
        for start_m, end_m in ((0, opening_m), (opening_m + door_m, across_m)):
            low, high = np.zeros(3), self._size.copy()
            low[axis], high[axis] = level_m, level_m + thickness_m
            low[1 - axis], high[1 - axis] = start_m, end_m
            self._add(low, high, loss_db, material)

    def _mezzanine(self) -> None:
        random, size = self._random, self._size
        extent = np.minimum(random.uniform(0.25, 0.6, 2) * size[:2], 40)
        low = np.append(random.integers(2, size=2) * (size[:2] - extent), 0)
        low[2] = random.uniform(2.8, min(4.5, size[2] - 3))
        steel = random.random() < 0.4
        loss_db = random.uniform(25, 60) if steel else random.uniform(12, 35)
        self._add(low, low + np.append(extent, 0.3), loss_db, "metal" if steel else "wall", True)

    def _girders(self) -> None:
        random, (width, depth, height) = self._random, self._size
        if random.random() < 0.6:
            count = min(int(width / random.uniform(5, 12)), 16)
            top_m, deep_m = height - random.uniform(0, 0.6), random.uniform(0.3, 0.9)
            for x in (np.arange(count) + 0.5) * width / max(count, 1):
                low, high = np.array([x, 0, top_m - deep_m]), np.array([x + 0.3, depth, top_m])
                self._add(low, high, 60, "metal")

    def _stand(
        self, sides: Doubles, loss_db: float, material: Literal["metal", "wall"], copies: int = 1
    ) -> None:
        """Put a box on the floor, turned either way, with its copies beside it across aisles."""
        random, turned = self._random, int(self._random.integers(2))
        sides = np.minimum(sides[[turned, 1 - turned, 2]], self._size * (0.6, 0.6, 1))
        low = np.append(random.random(2) * (self._size - sides)[:2], 0)
        pitch_m, needed_m2 = sides[turned] + random.uniform(2, 4), (sides[0] + 1) * (sides[1] + 1)
        for _ in range(copies):
            if needed_m2 < self._free_m2 and low[turned] + sides[turned] <= self._size[turned]:
                self._free_m2 -= needed_m2
                self._add(low, low + sides, loss_db, material)
            low[turned] += pitch_m

    def _add(
        self,
        low: Doubles,
        high: Doubles,
        loss_db: float,
        material: Literal["metal", "wall"],
        walkable: bool = False,
    ) -> None:
        near = (self._receivers > low - CLEARANCE_M) & (self._receivers < high + CLEARANCE_M)
        if not near.all(axis=1).any() and len(self._obstacles) < MAX_OBSTACLES:
            (x, y, z), (far_x, far_y, top) = (self._origin + np.array([low, high])).tolist()
            corners = (x, y, z), (far_x, far_y, top)
            self._obstacles.append(Obstacle(corners, float(loss_db), material, walkable))
