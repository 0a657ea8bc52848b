"""The tracer: the paths from a tag to a receiver, each with its exact length.

They are the direct path, reflections by the method of images, diffraction at the edges of
obstacles, scatter from fixed points, and a diffuse tail. An amplitude is 1 for a clear path of 1 m,
and leaves out the carrier's phase over the path's length. All compiled functions that call each
other stay in this file, because Numba's cache notices changes file by file.
"""

import cmath
import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cirloc_training.simulator.hall import ANGLE_STEPS, CEILING, FLOOR, SKIN_M, WALL, Hall

Vector = tuple[float, float, float]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Complexes = NDArray[np.complex128]
Field = tuple[complex, complex, complex]

MAX_PATHS = 512
"""Of one link. Where there are more, the tail and the last scatter points are left out."""
NEAREST_M = 0.5
"""An amplitude grows no further inside this distance."""
EDGE_REACH_M, BLOCKED_EDGE_REACH_M = 1.0, 3.0
"""Obstacles this near to the direct path diffract. A blocked one leaves weak detours audible."""
NEAR_WALL_M = 2.0
"""A receiver that is nearer to a wall or the ceiling gets diffracted paths off it too."""
TAIL_ONSET = 0.1
"""The tail begins at the first path that has this share of the strongest one's power."""
NEPERS_PER_DB = math.log(10) / 20
UP = (0.0, 0.0, 1.0)
LENGTH, REAL, IMAGINARY, DEPARTURE, ARRIVAL, COLUMNS = 0, 1, 2, 3, 6, 9
"""A path's columns. The last two are unit vectors, away from the tag and from the receiver."""

compiled = njit(cache=True, forceinline=True, fastmath=True, error_model="numpy")


class Paths(NamedTuple):
    total: NDArray[np.int64]  # [link], how many paths it has; path 0 is the direct one
    table: Floats  # [link, path, COLUMNS]


class _Link(NamedTuple):
    tag: Vector
    polarisation: Vector  # of the tag; the receivers' is vertical
    receiver: Vector
    longest_m: float
    weakest: float
    wavelength_m: float


class Tracer:
    """Finds paths above the amplitude `weakest`, up to `excess_m` longer than the direct one."""

    def __init__(self, hall: Hall, excess_m: float, weakest: float) -> None:
        self._hall, self._excess_m, self._weakest = hall, excess_m, weakest
        self._to_receivers = _scatter_legs(hall.receivers, hall.scatter_at, hall.solids)

    def __call__(
        self,
        tags: Doubles,
        polarisation: Doubles,
        burst: NDArray[np.int64],
        receiver: NDArray[np.int64],
    ) -> Paths:
        """Trace [link] pairs of `burst` and `receiver`. The other two are [burst, 3]."""
        hall = self._hall
        paths = Paths(
            np.zeros(len(burst), np.int64), np.empty((len(burst), MAX_PATHS, COLUMNS), np.float32)
        )
        legs = _scatter_legs(tags, hall.scatter_at, hall.solids), self._to_receivers
        limits = self._excess_m, self._weakest
        _trace(hall, tags, polarisation, burst, receiver, *legs, *limits, *paths)
        return paths


@compiled
def _trace(
    hall: Hall,
    tags: Doubles,
    polarisation: Doubles,
    bursts: NDArray[np.int64],
    receivers: NDArray[np.int64],
    to_tags: Doubles,
    to_receivers: Doubles,
    excess_m: float,
    weakest: float,
    total: NDArray[np.int64],
    table: Floats,
) -> None:
    images = hall.images
    seen = np.empty(images.face.shape[1], np.bool_)
    for i in range(len(bursts)):
        b, r, out = bursts[i], receivers[i], table[i]
        tag, receiver = _row(tags, b), _row(hall.receivers, r)
        longest_m = _distance(tag, receiver) + excess_m
        link = _Link(tag, _row(polarisation, b), receiver, longest_m, weakest, hall.wavelength_m)
        n = _direct_and_diffracted(out, link, hall.corners, hall.solids, hall.reflection)
        _look_through(link, images.position[r], images.aperture[r], images.total[r], seen)
        tree = images.position[r], images.face[r], images.parent[r]
        surfaces = hall.faces, hall.solids, hall.material, hall.reflection
        n = _reflected(out, n, link, seen[: images.total[r]], tree, surfaces)
        n = _scattered(out, n, link, hall.scatter_m, to_tags[b], to_receivers[r])
        total[i] = _diffuse(out, n, link, hall.tail[r])


@compiled
def _direct_and_diffracted(
    out: Floats, link: _Link, corners: Doubles, solids: Floats, reflection: Complexes
) -> int:
    """The direct path, and the ways round each obstacle near it. Returns the number of paths."""
    tag, receiver, size = link.tag, link.receiver, _part(corners, 0, 1)
    loss_db, ahead = _loss_db(solids, tag, receiver), _towards(tag, receiver)
    match = _dot(_field(link.polarisation, ahead), _field(UP, ahead))
    direct_m = _distance(tag, receiver)
    amplitude = match * math.exp(-NEPERS_PER_DB * loss_db) / max(direct_m, NEAREST_M)
    n = _add(out, 0, direct_m, complex(amplitude), ahead, _towards(receiver, tag))

    # Where the direct path is blocked, the detours bounce too: off the floor, off the wall or
    # ceiling that the receiver hangs on, or off both. Those echoes merge with them.
    wall, material, wall_m = _nearest_wall(receiver, size)
    bounces = 1 if not loss_db else 2 if wall_m > NEAR_WALL_M else 4
    reach_m, pace = BLOCKED_EDGE_REACH_M if loss_db else EDGE_REACH_M, _pace(tag, receiver)
    around = (reach_m, reach_m, reach_m)
    for box in range(1, len(corners)):
        low, high = _part(corners, box, 0), _part(corners, box, 1)
        if not _crosses(tag, pace, _step(low, around, -1.0), _step(high, around, 1.0)):
            continue
        opaque = 1 - math.exp(-NEPERS_PER_DB * solids[6, box - 1])
        for way in range(6 * bounces):
            axis, side, off_floor, off_wall = way % 3, way // 3 % 2, way // 6 % 2, way // 12
            start = (tag[0], tag[1], -tag[2]) if off_floor else tag
            end = _step(receiver, wall, 2 * wall_m * off_wall)
            # A box that stands on the floor goes on in its mirror image.
            base = (low[0], low[1], -high[2]) if off_floor and low[2] <= 0 else low
            sign, first, last = _detour(start, end, base, high, axis, 2.0 * side - 1)
            if not sign or (sign < 0 and way >= 6):
                continue
            length_m, edge = _edge_wave(start, first, last, end, link.wavelength_m)
            edge *= sign * opaque * match / max(length_m, NEAREST_M)
            departure, arrival = _towards(start, first), _towards(end, last)
            if off_floor:
                edge *= _vertical_bounce(
                    departure if first[2] > 0 else arrival, UP, reflection[FLOOR]
                )
                departure = _mirror(departure, UP)
                first, last = (first[0], first[1], abs(first[2])), (last[0], last[1], abs(last[2]))
            if off_wall:
                edge *= _vertical_bounce(arrival, wall, reflection[material])
                arrival = _mirror(arrival, wall)
            audible = length_m < link.longest_m and _power(edge) > link.weakest**2
            if audible and _is_in_air(first, size) and _is_in_air(last, size):
                # The bounces are near the two ends, so the straight legs stand in for them.
                blocked_db = _loss_db(solids, tag, first) + _loss_db(solids, last, receiver)
                if _distance(first, last) > SKIN_M:
                    blocked_db += _loss_db(solids, first, last)
                edge *= math.exp(-NEPERS_PER_DB * blocked_db)
                if _power(edge) > link.weakest**2:
                    n = _add(out, n, length_m, edge, departure, arrival)
    return n


@compiled
def _nearest_wall(at: Vector, size: Vector) -> tuple[Vector, int, float]:
    """The direction, material and distance of the nearest of the walls and the ceiling."""
    wall, material, wall_m = UP, CEILING, size[2] - at[2]
    for x, y in ((1.0, 0.0), (-1.0, 0.0), (0.0, 1.0), (0.0, -1.0)):
        distance_m = max(x * size[0] + y * size[1], 0.0) - x * at[0] - y * at[1]
        if distance_m < wall_m:
            wall, material, wall_m = (x, y, 0.0), WALL, distance_m
    return wall, material, wall_m


@compiled
def _edge_wave(
    start: Vector, first: Vector, last: Vector, end: Vector, wavelength_m: float
) -> tuple[float, complex]:
    """The length of the way over one or two edges, and its wave over the unhindered one."""
    to_m, over_m, from_m = _distance(start, first), _distance(first, last), _distance(last, end)
    length_m = to_m + over_m + from_m
    wave = knife_edge((length_m - _distance(start, end)) / wavelength_m)
    if over_m > SKIN_M:
        # The lesser of two edges counts as in Deygout's method, and as 1 where the way is flat.
        bend_m = over_m + min(to_m - _distance(start, last), from_m - _distance(first, end))
        wave *= 2 * knife_edge(bend_m / wavelength_m)
    return length_m, wave


@compiled
def knife_edge(excess: float) -> complex:
    """The wave from an edge, over the unhindered one, for a detour of `excess` wavelengths.

    It is (1 + j) (g(v) - j f(v)) / 2 with v = 2 sqrt(excess), where f and g are the auxiliary
    Fresnel functions (Abramowitz and Stegun, 7.3.32 and 7.3.33). It is all that reaches the shadow.
    Outside the shadow it is subtracted from the direct wave.
    """
    v = 2 * math.sqrt(max(excess, 0.0))
    f = (1 + 0.926 * v) / (2 + v * (1.792 + 3.104 * v))
    g = 1 / (2 + v * (4.142 + v * (3.492 + 6.67 * v)))
    return complex(g + f, g - f) / 2


@compiled
def _detour(
    start: Vector, end: Vector, low: Vector, high: Vector, axis: int, side: float
) -> tuple[float, Vector, Vector]:
    """The shortest way round one `side` of a box, over its edges along `axis`.

    Returns a sign and the first and last point on an edge, which are the same for a single edge.
    The sign is 1 in the shadow, -1 outside it, and 0 if there is no such way.
    """
    # Look along the edges: the box is then a rectangle in u and w, and `start` is the origin.
    u, w = (axis + 1) % 3, (axis + 2) % 3
    goal = complex(end[u] - start[u], end[w] - start[w])
    u0, u1, w0, w1 = low[u] - start[u], high[u] - start[u], low[w] - start[w], high[w] - start[w]
    rectangle = (complex(u0, w0), complex(u0, w1), complex(u1, w0), complex(u1, w1))
    flat_pace = _pace((0.0, 0.0, 0.0), (goal.real, goal.imag, 1.0))
    shadow = _crosses((0.0, 0.0, 0.0), flat_pace, (u0, w0, 0.0), (u1, w1, 1.0))
    within = u0 < 0 < u1 and w0 < 0 < w1
    if within or (u0 < goal.real < u1 and w0 < goal.imag < w1) or not (shadow or side > 0):
        return 0.0, start, end
    first, last, shortest_m = goal, 0j, 1e30
    for corner in rectangle:
        if not shadow:
            way_m = math.sqrt(_power(corner)) + math.sqrt(_power(goal - corner))
            if way_m < shortest_m:
                first, last, shortest_m = corner, corner, way_m
        elif side * _cross(goal, corner) >= 0:
            # A taut string touches the corners that stand out most, as seen from each end.
            if side * _cross(first, corner) >= 0:
                first = corner
            if side * _cross(last - goal, corner - goal) <= 0:
                last = corner
    to_m, from_m = math.sqrt(_power(first)), math.sqrt(_power(goal - last))
    slope = (end[axis] - start[axis]) / (to_m + math.sqrt(_power(last - first)) + from_m + 1e-9)
    first_along, last_along = start[axis] + slope * to_m, end[axis] - slope * from_m
    if min(first_along, last_along) < low[axis] or max(first_along, last_along) > high[axis]:
        return 0.0, start, end
    one = (first_along, start[u] + first.real, start[w] + first.imag)
    two = (last_along, start[u] + last.real, start[w] + last.imag)
    x, y, z = (3 - axis) % 3, (4 - axis) % 3, (5 - axis) % 3
    return 1.0 if shadow else -1.0, (one[x], one[y], one[z]), (two[x], two[y], two[z])


@compiled
def _look_through(
    link: _Link, position: Floats, aperture: Floats, total: int, seen: NDArray[np.bool_]
) -> None:
    """Mark the images that the tag sees through their apertures. This loop runs in SIMD."""
    x, y, z = np.float32(link.tag[0]), np.float32(link.tag[1]), np.float32(link.tag[2])
    longest_m2, tiny, one = np.float32(link.longest_m**2), np.float32(1e-12), np.float32(1)
    for i in range(total):
        dx, dy, dz = position[0, i] - x, position[1, i] - y, position[2, i] - z
        px, py = one / (dx if dx else tiny), one / (dy if dy else tiny)
        pz = one / (dz if dz else tiny)
        low = (aperture[0, i], aperture[1, i], aperture[2, i])
        high = (aperture[3, i], aperture[4, i], aperture[5, i])
        near = dx * dx + dy * dy + dz * dz < longest_m2
        seen[i] = near & _crosses((x, y, z), (px, py, pz), low, high)


@compiled
def _reflected(
    out: Floats,
    n: int,
    link: _Link,
    seen: NDArray[np.bool_],
    tree: tuple[Floats, NDArray[np.int32], NDArray[np.int32]],
    surfaces: tuple[Doubles, Floats, NDArray[np.int64], Complexes],
) -> int:
    """Add the path to each image in `seen` that meets all its faces."""
    position, face_of, parent_of = tree
    faces, solids, material, reflection = surfaces
    direct_m = max(_distance(link.tag, link.receiver), NEAREST_M)
    bearable_db = -math.log(link.weakest * direct_m) / NEPERS_PER_DB
    for image in range(1, len(seen)):
        if not seen[image]:
            continue
        # Walk towards the image, then towards its parent, and so on to the receiver.
        at, node, loss_db = link.tag, image, 0.0
        while node and loss_db < bearable_db:
            face, way = face_of[node], _step(_column(position, node), at, -1.0)
            normal, low, high = _part(faces, face, 0), _part(faces, face, 1), _part(faces, face, 2)
            share = _dot(normal, _step(low, at, -1.0)) / (_dot(normal, way) + 1e-12)
            hit = _step(at, way, share)
            inside_m = min(min(_step(hit, low, -1.0)), min(_step(high, hit, -1.0)))
            if min(share, 1 - share, inside_m + 1e-6) <= 0:
                break
            at, node, loss_db = hit, parent_of[node], loss_db + _loss_db(solids, at, hit)
        if node:
            continue
        loss_db += _loss_db(solids, at, link.receiver)
        if loss_db >= bearable_db:
            continue
        length_m = _distance(link.tag, _column(position, image))
        departure = way = _towards(link.tag, _column(position, image))
        x, y, z = _field(link.polarisation, way)
        field, node = (complex(x), complex(y), complex(z)), image
        while node:
            normal = _part(faces, face_of[node], 0)
            field = _bounce(field, way, normal, reflection[material[face_of[node]]])
            way, node = _mirror(way, normal), parent_of[node]
        amplitude = _received(field, way)
        amplitude *= math.exp(-NEPERS_PER_DB * loss_db) / max(length_m, NEAREST_M)
        if _power(amplitude) > link.weakest**2:
            n = _add(out, n, length_m, amplitude, departure, (-way[0], -way[1], -way[2]))
    return n


@compiled
def _bounce(field: Field, way: Vector, normal: Vector, coefficients: Complexes) -> Field:
    """The electric field E after a face with [cosine of incidence, s and p] `coefficients`.

    E' = (s + p) (E . a) a - p M E, where M mirrors in the face and the unit vector a lies across
    the plane of incidence.
    """
    step = min(int(abs(_dot(way, normal)) * ANGLE_STEPS), ANGLE_STEPS - 1)
    s, p, (nx, ny, nz) = coefficients[step, 0], coefficients[step, 1], normal
    ax, ay, az = way[1] * nz - way[2] * ny, way[2] * nx - way[0] * nz, way[0] * ny - way[1] * nx
    across = (s + p) * (field[0] * ax + field[1] * ay + field[2] * az)
    across *= 1 / (ax * ax + ay * ay + az * az + 1e-12)
    return (
        across * ax - p * field[0] * (1 - 2 * nx * nx),
        across * ay - p * field[1] * (1 - 2 * ny * ny),
        across * az - p * field[2] * (1 - 2 * nz * nz),
    )


@compiled
def _vertical_bounce(way: Vector, normal: Vector, coefficients: Complexes) -> complex:
    """What a face passes on from one vertical antenna to another."""
    x, y, z = _field(UP, way)
    field = _bounce((complex(x), complex(y), complex(z)), way, normal, coefficients)
    return _received(field, _mirror(way, normal))


@compiled
def _received(field: Field, way: Vector) -> complex:
    x, y, z = _field(UP, way)
    return field[0] * x + field[1] * y + field[2] * z


@compiled
def _scatter_legs(ends: Doubles, points: Doubles, solids: Floats) -> Doubles:
    """[end, point, 5]: the amplitude, length and direction from each end to each point."""
    legs = np.empty((len(ends), len(points), 5))
    for i in range(len(ends)):
        for j in range(len(points)):
            end, point = _row(ends, i), _row(points, j)
            length_m = _distance(end, point)
            # Within 1 m the radar equation would give more than a mirror does.
            legs[i, j, 0] = math.exp(-NEPERS_PER_DB * _loss_db(solids, end, point))
            legs[i, j, 0] /= max(length_m, 1.0)
            legs[i, j, 1] = length_m
            legs[i, j, 2], legs[i, j, 3], legs[i, j, 4] = _towards(end, point)
    return legs


@compiled
def _scattered(
    out: Floats,
    n: int,
    link: _Link,
    strength_m: Complexes,
    to_tag: Doubles,
    to_receiver: Doubles,
) -> int:
    for j in range(len(strength_m)):
        amplitude = strength_m[j] * (to_tag[j, 0] * to_receiver[j, 0])
        length_m = to_tag[j, 1] + to_receiver[j, 1]
        if _power(amplitude) > link.weakest**2 and length_m < link.longest_m:
            departure = (to_tag[j, 2], to_tag[j, 3], to_tag[j, 4])
            arrival = (to_receiver[j, 2], to_receiver[j, 3], to_receiver[j, 4])
            n = _add(out, n, length_m, amplitude, departure, arrival)
    return n


@compiled
def _diffuse(out: Floats, n: int, link: _Link, rays: Doubles) -> int:
    """Add the tail, in proportion to the echoes so far. Its phases depend on the place alone."""
    strongest, echoes, onset_m = 0.0, 0.0, link.longest_m
    for i in range(n):
        power = out[i, REAL] ** 2 + out[i, IMAGINARY] ** 2
        strongest, echoes = max(strongest, power), echoes + power * (i > 0)
    for i in range(n):
        if out[i, REAL] ** 2 + out[i, IMAGINARY] ** 2 >= TAIL_ONSET * strongest:
            onset_m = min(onset_m, out[i, LENGTH])
    for j in range(len(rays)):
        length_m, size = onset_m + rays[j, 0], math.sqrt(echoes) * rays[j, 1]
        if size > link.weakest and length_m < link.longest_m:
            way = (rays[j, 3], rays[j, 4], rays[j, 5])
            # The carrier's phase over the length is added later, so take it out here.
            turns = (_dot(way, link.tag) + length_m) / link.wavelength_m
            amplitude = cmath.rect(size, rays[j, 2] + 2 * math.pi * (turns - math.floor(turns)))
            n = _add(out, n, length_m, amplitude, way, (-way[0], -way[1], -way[2]))
    return n


@compiled
def _add(
    out: Floats, n: int, length_m: float, amplitude: complex, departure: Vector, arrival: Vector
) -> int:
    if n == MAX_PATHS:
        return n
    out[n, LENGTH], out[n, REAL], out[n, IMAGINARY] = length_m, amplitude.real, amplitude.imag
    for axis in range(3):
        out[n, DEPARTURE + axis], out[n, ARRIVAL + axis] = departure[axis], arrival[axis]
    return n + 1


@compiled
def _loss_db(solids: Floats, start: Vector, end: Vector) -> float:
    """What the obstacles between two points take. This loop runs in SIMD."""
    x, y, z = _pace(start, end)
    pace = (np.float32(x), np.float32(y), np.float32(z))
    origin = (np.float32(start[0]), np.float32(start[1]), np.float32(start[2]))
    loss_db = np.float32(0)
    for i in range(solids.shape[1]):
        low = (solids[0, i], solids[1, i], solids[2, i])
        high = (solids[3, i], solids[4, i], solids[5, i])
        loss_db += solids[6, i] * np.float32(_crosses(origin, pace, low, high))
    return float(loss_db)


@compiled
def _crosses(start: Any, pace: Any, low: Any, high: Any) -> bool:
    """Whether a way meets the box from `low` to `high`. All are triples of one kind of float."""
    x0, x1 = (low[0] - start[0]) * pace[0], (high[0] - start[0]) * pace[0]
    y0, y1 = (low[1] - start[1]) * pace[1], (high[1] - start[1]) * pace[1]
    z0, z1 = (low[2] - start[2]) * pace[2], (high[2] - start[2]) * pace[2]
    enter = max(min(x0, x1), min(y0, y1), min(z0, z1), np.float32(0))
    leave = min(max(x0, x1), max(y0, y1), max(z0, z1), np.float32(1))
    return bool(enter < leave)


@compiled
def _pace(start: Vector, end: Vector) -> Vector:
    """The share of the way from `start` to `end` that a metre along each axis is."""
    x, y, z = _step(end, start, -1.0)
    return 1 / (x if x else 1e-12), 1 / (y if y else 1e-12), 1 / (z if z else 1e-12)


@compiled
def _is_in_air(at: Vector, size: Vector) -> bool:
    """False for a point on or beyond the hall's faces."""
    return min(at[0], at[1], at[2], size[0] - at[0], size[1] - at[1], size[2] - at[2]) > SKIN_M / 2


@compiled
def _field(polarisation: Vector, way: Vector) -> Vector:
    """The unit vector of an antenna's field along `way`."""
    # The nudge gives a way straight along the antenna a field too.
    x, y, z = _step(polarisation, way, -_dot(polarisation, way))
    return _towards((0.0, 0.0, 0.0), (x + 1e-6, y, z))


@compiled
def _mirror(way: Vector, normal: Vector) -> Vector:
    return _step(way, normal, -2 * _dot(way, normal))


@compiled
def _towards(start: Vector, end: Vector) -> Vector:
    x, y, z = _step(end, start, -1.0)
    scale = 1 / (math.sqrt(x * x + y * y + z * z) + 1e-12)
    return x * scale, y * scale, z * scale


@compiled
def _distance(start: Vector, end: Vector) -> float:
    way = _step(end, start, -1.0)
    return math.sqrt(_dot(way, way))


@compiled
def _step(start: Vector, way: Vector, times: float) -> Vector:
    return start[0] + times * way[0], start[1] + times * way[1], start[2] + times * way[2]


@compiled
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compiled
def _cross(a: complex, b: complex) -> float:
    """Positive if `b` lies to the left of `a` in the plane."""
    return a.real * b.imag - a.imag * b.real


@compiled
def _power(amplitude: complex) -> float:
    return amplitude.real * amplitude.real + amplitude.imag * amplitude.imag


@compiled
def _row(points: Doubles, i: int) -> Vector:
    return points[i, 0], points[i, 1], points[i, 2]


@compiled
def _part(points: Doubles, i: int, part: int) -> Vector:
    return points[i, part, 0], points[i, part, 1], points[i, part, 2]


@compiled
def _column(points: Floats, i: int) -> Vector:
    return np.float64(points[0, i]), np.float64(points[1, i]), np.float64(points[2, i])
