"""Tags that roam: straight legs between random places, around obstacles, with stops."""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cirloc_shared.schema import require
from cirloc_training.simulator.scene import ROAM_MARGIN_M, Scene

Doubles = NDArray[np.float64]

NO_ROOM = "the obstacles leave the tags no room"
HEADROOM_M = 0.3
WORN_HEIGHT_M = (1.1, 1.5)
GROUND_HEIGHT_M = (0.1, 0.4)
HIGHEST_LIFT_M = 6.0
WALKING_M_PER_S = 1.5
SLOWEST_SHARE = 0.4
"""Each leg is taken at between this share of a tag's highest speed and all of it."""
LEG_M = (1.0, 25.0)
STOP_SHARE, STOP_S = 0.3, (1.0, 8.0)
"""This share of the legs ends in a stop, of a length from this range."""
TURN_M = 2.0
"""Places are averaged over the time that the fastest tag takes for this, which rounds corners."""
TURN_SAMPLES = 16
MAX_KNOTS = 1_000_000
"""Of all routes together. A tag that comes to the end of its route goes back along it."""
START_TRIES, LEG_TRIES = 2000, 30


def footprints(scene: Scene) -> Doubles:
    """[box, 2, 3]: the obstacles, grown by the room that a tag's carrier needs."""
    margin = ROAM_MARGIN_M
    growth: Doubles = np.array([(-margin, -margin, -HEADROOM_M), (margin, margin, 0)])
    return scene.box_corners + growth


class Routes:
    """A route of about `duration_s` for each tag of a scene."""

    def __init__(self, scene: Scene, duration_s: float, seed: int) -> None:
        track = scene.track
        worn = np.arange(track.tags) < track.worn_tags
        speed = np.where(worn, min(WALKING_M_PER_S, track.speed_m_per_s), track.speed_m_per_s)
        self._turn_s = min(TURN_M / track.speed_m_per_s, 2.0)
        # Two knots make a leg and its stop, which together seldom take under 2 s.
        knots = 2 * max(2, min(math.ceil(duration_s / 2) + 2, MAX_KNOTS // (2 * track.tags)))
        routes = np.zeros((track.tags, knots, 5))
        floors = _floors(scene)
        random = np.random.default_rng([seed, *b"routes"])
        heights, end_s = _heights(scene, worn), duration_s + self._turn_s
        placed = _plan(routes, end_s, floors, footprints(scene), heights, speed, random)
        require(placed, "track.area", NO_ROOM)
        self._lap_s = routes[:, -1, 0].copy()
        # The routes follow each other on one axis of time, so that one interpolation serves all.
        self._begin_s = np.cumsum(self._lap_s + 1) - (self._lap_s + 1)
        routes[..., 0] += self._begin_s[:, None]
        routes[..., 4] = np.unwrap(routes[..., 4])
        self._time_s, *self._columns = routes.reshape(-1, 5).T.copy()

    def at(self, tag: NDArray[np.int64], time_s: Doubles) -> tuple[Doubles, Doubles]:
        """The [burst, 3] places and [burst] headings of the tags with these indices."""
        around_s = time_s[:, None] + self._turn_s * np.linspace(0, 1, TURN_SAMPLES)
        lap_s = self._lap_s[tag, None]
        when_s = self._begin_s[tag, None] + lap_s - np.abs(around_s % (2 * lap_s) - lap_s)
        x, y, z, heading = (np.interp(when_s, self._time_s, c).mean(axis=1) for c in self._columns)
        going_back = time_s % (2 * lap_s[:, 0]) > lap_s[:, 0]
        return np.column_stack([x, y, z]), heading + np.pi * going_back


def _heights(scene: Scene, worn: NDArray[np.bool_]) -> Doubles:
    """[tag, 2]: each tag's lowest and highest height above its floor, the same on every day."""
    track = scene.track
    share, oddness, lifted = scene.random("heights").random((track.tags, 3)).T
    usual = track.height_m + track.height_swing_m * (2 * share - 1)
    odd = ~worn & (oddness < track.odd_height_share)
    low = np.where(odd, np.interp(share, (0, 1), GROUND_HEIGHT_M), usual)
    low = np.where(worn, np.interp(share, (0, 1), WORN_HEIGHT_M), low)
    high = np.where(odd & (lifted < 0.5), HIGHEST_LIFT_M, low)
    highest_m = max(scene.size_m[2] - HEADROOM_M, track.height_m + track.height_swing_m)
    return np.column_stack([low, high]).clip(max=highest_m)


def _floors(scene: Scene) -> Doubles:
    """[floor, 2, 3]: the space over the hall's floor and over each walkable obstacle."""
    low, high = scene.area
    ceiling_m = scene.origin_m[2] + scene.size_m[2]
    floors = [[(*low, scene.origin_m[2]), (*high, ceiling_m)]]
    for box, (near, far) in zip(scene.boxes, scene.box_corners, strict=True):
        if box.walkable:
            start = np.maximum(low, near[:2] + ROAM_MARGIN_M)
            end = np.minimum(high, far[:2] - ROAM_MARGIN_M)
            if (start < end).all():
                floors.append([(*start, far[2]), (*end, ceiling_m - HEADROOM_M)])
    return np.array(floors, float)


@njit(cache=True)
def _plan(
    routes: Doubles,
    end_s: float,
    floors: Doubles,
    boxes: Doubles,
    heights: Doubles,
    speed: Doubles,
    random: np.random.Generator,
) -> bool:
    """Fill [tag, knot, 5] with time, x, y, z and heading. False if a tag finds no room.

    From `end_s` on, and where it finds no way on, a tag stands still.
    """
    for tag in range(len(routes)):
        route, lowest_m, lift_m = routes[tag], heights[tag, 0], heights[tag, 1] - heights[tag, 0]
        floor, x, y, z, found = floors[0], 0.0, 0.0, 0.0, False
        for _ in range(START_TRIES):
            # Try a place on the plan and one of the floors, so that all fill equally densely.
            floor = floors[int(random.random() * len(floors))]
            x = floors[0, 0, 0] + random.random() * (floors[0, 1, 0] - floors[0, 0, 0])
            y = floors[0, 0, 1] + random.random() * (floors[0, 1, 1] - floors[0, 0, 1])
            z = floor[0, 2] + lowest_m + random.random() * lift_m
            found = _is_free(floor, boxes, x, y, x, y, z)
            if found:
                break
        if not found:
            return False
        time_s, heading = 0.0, 2 * math.pi * random.random()
        for knot in range(0, len(route), 2):
            to_x, to_y, to_z, leg_s = x, y, z, STOP_S[0]
            for attempt in range(LEG_TRIES if time_s < end_s else 0):
                # Prefer long legs and gentle turns, and give both up as the tries run out.
                need = (attempt + 1) / LEG_TRIES
                way = heading + math.pi * (2 * random.random() - 1) * min(1.0, 0.4 + 2 * need)
                leg_m = LEG_M[0] + random.random() * (LEG_M[1] - LEG_M[0]) * (1 - need) ** 2
                try_x, try_y = x + leg_m * math.cos(way), y + leg_m * math.sin(way)
                try_z = floor[0, 2] + lowest_m + random.random() * lift_m
                if _is_free(floor, boxes, x, y, try_x, try_y, max(z, try_z)):
                    to_x, to_y, to_z, heading = try_x, try_y, try_z, way
                    pace = speed[tag] * (SLOWEST_SHARE + (1 - SLOWEST_SHARE) * random.random())
                    leg_s = math.hypot(leg_m, to_z - z) / pace
                    break
            for column, value in enumerate((time_s, x, y, z, heading)):
                route[knot, column] = value
            x, y, z, time_s = to_x, to_y, to_z, time_s + leg_s
            for column, value in enumerate((time_s, x, y, z, heading)):
                route[knot + 1, column] = value
            stop_s = STOP_S[0] + random.random() * (STOP_S[1] - STOP_S[0])
            time_s += stop_s if random.random() < STOP_SHARE else 1e-3
    return True


@njit(cache=True, error_model="numpy")
def _is_free(
    floor: Doubles, boxes: Doubles, x: float, y: float, to_x: float, to_y: float, top_m: float
) -> bool:
    """Whether a carrier that reaches up to `top_m` can go straight between two places."""
    if not (floor[0, 0] <= to_x <= floor[1, 0] and floor[0, 1] <= to_y <= floor[1, 1]):
        return False
    per_x, per_y = 1 / (to_x - x + 1e-12), 1 / (to_y - y + 1e-12)
    for i in range(len(boxes)):
        if boxes[i, 0, 2] < top_m and boxes[i, 1, 2] > floor[0, 2]:
            x0, x1 = (boxes[i, 0, 0] - x) * per_x, (boxes[i, 1, 0] - x) * per_x
            y0, y1 = (boxes[i, 0, 1] - y) * per_y, (boxes[i, 1, 1] - y) * per_y
            if max(min(x0, x1), min(y0, y1), 0.0) <= min(max(x0, x1), max(y0, y1), 1.0):
                return False
    return bool(top_m <= floor[1, 2])
