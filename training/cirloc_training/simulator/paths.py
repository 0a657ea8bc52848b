"""The paths from a tag to each receiver, by the method of images.

They are the direct one, one reflection off a wall or a rack's side, a second one off a wall (after
a rack: off the floor), and scattering at two top corners of each rack. A path's length is exact.
Whether it is there and what blocks it is found on a grid and interpolated, which costs little and
softens shadows as diffraction does.
"""

import itertools
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cirloc_training.simulator.scene import Scene

GRID_M = 0.5
SCATTER_M = 0.7
"""A corner at d from the receiver passes on SCATTER_M / d of what a mirror there would."""
CACHED_GAINS = 30_000_000

Floats = NDArray[np.float32]
_FLOOR, _WALLS = 4, 6


class Paths:
    """Path `p` to receiver `r` is `extra_m[p, r]` longer than the way to `source[p, r]`.

    Path 0 is the direct one.
    """

    def __init__(self, scene: Scene) -> None:
        receivers = np.array(scene.site.positions, np.float32)
        boxes = np.array([box.corners for box in scene.boxes], np.float32).reshape(-1, 2, 3)
        self._boxes = np.sort(boxes, axis=1)
        self._loss_db = np.array([box.loss_db for box in scene.boxes], np.float32)
        self._receivers, self._size_m = receivers, np.array(scene.size_m, np.float32)
        self._make_faces(scene)
        none, sides = len(self._normal) - 1, range(_WALLS, len(self._normal) - 1)
        # The faces that a path meets on its way from the tag.
        pairs = [(none, none), *((face, none) for face in range(none))]
        pairs += [*itertools.permutations(range(_WALLS), 2), *((_FLOOR, side) for side in sides)]
        self._first, self._second = np.array(pairs).T
        self._near_image = self._mirror(receivers, self._second)
        self._image = self._mirror(self._near_image, self._first)

        tops = self._boxes.copy()
        tops[..., 2] = tops[:, 1:, 2] + 0.01
        self._corners = tops.reshape(-1, 1, 3)
        reach_m = np.linalg.norm(self._corners - receivers, axis=2)
        self._scatter = self._through(self._corners, receivers) * SCATTER_M / np.maximum(reach_m, 1)
        self._scatter *= scene.channel.metal_reflection

        self.source = np.concatenate([self._image, self._corners.repeat(len(receivers), axis=1)])
        self.extra_m = np.concatenate([np.zeros(self._image.shape[:2], np.float32), reach_m])
        self._node = lru_cache(max(8, CACHED_GAINS // self.extra_m.size))(self._trace)

    def gains(self, position: NDArray[np.float64]) -> Floats:
        """[path, burst, receiver] for tags at [burst, 3]: amplitude x distance to the source."""
        cell, inside = np.divmod(position / GRID_M, 1)
        corners = np.array(list(itertools.product((0, 1), repeat=3)))[:, None]
        weights = np.where(corners, inside, 1 - inside).prod(axis=2).astype(np.float32)
        needed = weights.any(axis=1)
        nodes = (cell + corners[needed]).astype(np.int64).reshape(-1, 3)
        keys = np.ravel_multi_index((nodes - nodes.min(axis=0)).T, np.ptp(nodes, axis=0) + 1)
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        table = np.stack([self._node(*node) for node in nodes[first].tolist()])
        total = np.zeros((len(position), *table.shape[1:]), np.float32)
        for weight, index in zip(weights[needed], which.reshape(-1, len(position)), strict=True):
            total += table[index] * weight[:, None, None]
        return np.ascontiguousarray(total.transpose(1, 0, 2))

    def _make_faces(self, scene: Scene) -> None:
        """The walls, floor and ceiling, the racks' sides, and last a face that does nothing."""
        hall = np.array([(0, 0, 0), scene.size_m])
        faces = [(hall, axis, end, 1) for axis in range(3) for end in range(2)]
        faces += [(box, a, end, -1) for box in self._boxes for a in range(2) for end in range(2)]
        self._normal = np.zeros((len(faces) + 1, 1, 3), np.float32)  # towards the air
        self._level = np.zeros((len(faces) + 1, 1), np.float32)
        self._bounds = np.full((2, len(faces) + 1, 1, 3), np.inf, np.float32)
        self._bounds[0] *= -1
        self._reflection = np.ones((len(faces) + 1, 1), np.float32)
        channel = scene.channel
        for i, (box, axis, end, inwards) in enumerate(faces):
            self._normal[i, 0, axis] = sign = inwards * (1 - 2 * end)
            self._level[i] = sign * box[end, axis]
            self._bounds[:, i, 0] = box[0] - 0.01, box[1] + 0.01
            self._reflection[i] = -(channel.metal_reflection, channel.wall_reflection)[i < _WALLS]

    def _height(self, points: Floats, face: NDArray[np.int64]) -> Floats:
        height: Floats = np.einsum("...a,...a", points, self._normal[face]) - self._level[face]
        return height

    def _mirror(self, points: Floats, face: NDArray[np.int64]) -> Floats:
        image: Floats = points - 2 * self._height(points, face)[..., None] * self._normal[face]
        return image

    def _bounce(
        self, start: Floats, image: Floats, face: NDArray[np.int64]
    ) -> tuple[Floats, Floats]:
        """Where the way from `start` to `image` meets `face`, and its reflection (0 if missed)."""
        before, behind = self._height(start, face), self._height(image, face)
        point = start + (image - start) * (before / np.maximum(before - behind, 1e-6))[..., None]
        on = (point >= self._bounds[0, face]) & (point <= self._bounds[1, face])
        hit = on[..., 0] & on[..., 1] & on[..., 2] & (before >= 0) & (behind <= 0)
        return point, hit * self._reflection[face]

    def _through(self, start: Floats, end: Floats) -> Floats:
        """The amplitude that is left after the racks between [..., 3] `start` and `end`."""
        start, end = np.broadcast_arrays(start, end)
        shape, start, way = start.shape[:-1], start.reshape(-1, 3), (end - start).reshape(-1, 3)
        pace = 1 / np.where(way == 0, np.float32(1e-9), way)
        enter, leave = np.float32(0), np.float32(1)
        for axis in range(3):
            near, far = (self._boxes.T[axis, :, :, None] - start[:, axis]) * pace[:, axis]
            enter = np.maximum(enter, np.minimum(near, far))
            leave = np.minimum(leave, np.maximum(near, far))
        left: Floats = np.power(10, self._loss_db @ (leave - enter > 1e-3) / -20, dtype=np.float32)
        return left.reshape(shape)

    def _trace(self, *node: int) -> Floats:
        """[path, receiver] gains of a tag at a node of the grid."""
        tag = np.clip(np.array(node, np.float32) * GRID_M, 0.01, self._size_m - 0.01)
        first, gain = self._bounce(tag, self._image, self._first)
        second, further = self._bounce(first, self._near_image, self._second)
        gain *= further
        there = np.nonzero(gain)
        legs = np.stack(
            np.broadcast_arrays(tag, first[there], second[there], self._receivers[there[1]])
        )
        # A face that does nothing makes a leg of no length, which loses nothing.
        passed = np.where(
            (legs[1:] == legs[:-1]).all(axis=2), 1, self._through(legs[:-1], legs[1:])
        )
        gain[there] *= passed.prod(axis=0)
        return np.concatenate([gain, self._scatter * self._through(tag, self._corners)])
