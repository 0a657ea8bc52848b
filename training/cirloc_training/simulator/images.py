"""Each receiver's mirror images in the faces of the hall and of its obstacles.

A path that meets some faces in turn is as long as the straight way to the receiver's image in
them. Most of the sequences of faces lead nowhere, so rays are launched from the receiver to find
those that do. Face `f` belongs to box `f // 6`, where box 0 is the hall. Its normal lies along axis
`f % 6 // 2`, and it is the box's low or high side by `f % 2`.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

RAYS = 1500
RAY_SPACING = math.sqrt(4 * math.pi / RAYS)
"""The angle between neighbouring rays, in radians."""
SEE_THROUGH_DB = 25.0
"""A third of the rays go straight through an obstacle that loses less, and find faces behind it."""
APERTURE_DEPTH_M = 0.005
"""An aperture is a box that reaches this far to each side of its face."""
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


class Images(NamedTuple):
    """A tree of images for each receiver. Image 0 is the receiver itself."""

    total: NDArray[np.int64]  # [receiver], how many it has
    position: NDArray[np.float32]  # [receiver, 3, image], metres
    aperture: NDArray[np.float32]  # [receiver, 6, image], the corners of where its face is lit
    face: NDArray[np.int32]  # [receiver, image], the face that a path from the tag meets first
    parent: NDArray[np.int32]  # [receiver, image], the image that was mirrored in that face


def find_images(
    receivers: NDArray[np.float64],
    corners: NDArray[np.float64],
    loss_db: NDArray[np.float64],
    bounces: int,
) -> Images:
    """The images of [receiver, 3] in boxes with [box, 2, 3] `corners` and [box] `loss_db`."""
    room = 1 + 6 * len(corners) + RAYS * max(0, bounces - 1)
    images = Images(
        np.ones(len(receivers), np.int64),
        np.zeros((len(receivers), 3, room), np.float32),
        np.zeros((len(receivers), 6, room), np.float32),
        np.zeros((len(receivers), room), np.int32),
        np.zeros((len(receivers), room), np.int32),
    )
    images.position[:, :, 0] = receivers
    sides = np.ascontiguousarray(corners.reshape(-1, 6).T, np.float32)
    for r in range(len(receivers) if bounces else 0):
        tree = (images.position[r], images.aperture[r], images.face[r], images.parent[r])
        faces, hits, spread_m = _launch(receivers[r], sides, loss_db, bounces)
        images.total[r] = _grow(*tree, corners, faces, hits, spread_m)
    return images


@njit(cache=True, fastmath=True, error_model="numpy")
def _launch(
    receiver: NDArray[np.float64],
    sides: NDArray[np.float32],
    loss_db: NDArray[np.float64],
    bounces: int,
) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]:
    """For each [ray, bounce]: the face, the place on it, and how far off the next ray lands."""
    faces = np.empty((RAYS, bounces), np.int64)
    hits, spread_m = np.empty((RAYS, bounces, 3)), np.empty((RAYS, bounces))
    at, way, entry_m = np.empty(3), np.empty(3), np.empty(sides.shape[1], np.float32)
    never = np.float32(1e30)
    for ray in range(RAYS):
        # A Fibonacci lattice covers the sphere evenly. No ray is parallel to a face.
        up, turn = 1 - (2 * ray + 1) / RAYS, (ray + 0.5) * GOLDEN_ANGLE
        flat = math.sqrt(1 - up * up)
        way[0], way[1], way[2] = flat * math.cos(turn), flat * math.sin(turn), up
        at[0], at[1], at[2] = receiver[0], receiver[1], receiver[2]
        gone_m = 0.0
        for bounce in range(bounces):
            x, y, z = np.float32(at[0]), np.float32(at[1]), np.float32(at[2])
            px, py, pz = np.float32(1 / way[0]), np.float32(1 / way[1]), np.float32(1 / way[2])
            for box in range(len(entry_m)):
                x0, x1 = (sides[0, box] - x) * px, (sides[3, box] - x) * px
                y0, y1 = (sides[1, box] - y) * py, (sides[4, box] - y) * py
                z0, z1 = (sides[2, box] - z) * pz, (sides[5, box] - z) * pz
                enter = max(min(x0, x1), min(y0, y1), min(z0, z1))
                leave = min(max(x0, x1), max(y0, y1), max(z0, z1))
                entry_m[box] = enter if (enter > 0) & (enter < leave) else never
            face, step_m = 0, 1e29
            for axis in range(3):
                side = int(way[axis] > 0)
                wall_m = (sides[3 * side + axis, 0] - at[axis]) / way[axis]
                if wall_m < step_m:
                    face, step_m = 2 * axis + side, wall_m
            nearest = 0
            for box in range(1, len(entry_m)):
                if entry_m[box] < step_m and (loss_db[box] >= SEE_THROUGH_DB or (ray + box) % 3):
                    nearest, step_m = box, entry_m[box]
            if nearest:
                last_m = -1e29
                for axis in range(3):
                    side = int(way[axis] < 0)
                    plane_m = (sides[3 * side + axis, nearest] - at[axis]) / way[axis]
                    if plane_m > last_m:
                        face, last_m = 6 * nearest + 2 * axis + side, plane_m
            gone_m += step_m
            for axis in range(3):
                at[axis] += step_m * way[axis]
                hits[ray, bounce, axis] = at[axis]
            normal = face % 6 // 2
            faces[ray, bounce] = face
            spread_m[ray, bounce] = RAY_SPACING * gone_m / abs(way[normal])
            way[normal] = -way[normal]
    return faces, hits, spread_m


@njit(cache=True)
def _grow(
    position: NDArray[np.float32],
    aperture: NDArray[np.float32],
    face_of: NDArray[np.int32],
    parent_of: NDArray[np.int32],
    corners: NDArray[np.float64],
    faces: NDArray[np.int64],
    hits: NDArray[np.float64],
    spread_m: NDArray[np.float64],
) -> int:
    """Fill one receiver's part of `Images` from its rays, and return the number of images."""
    # The receiver's own children are found by face. Any other node's are a list, which 0 ends.
    by_face = np.zeros(6 * len(corners), np.int32)
    first_child, sibling = np.zeros(len(face_of), np.int32), np.zeros(len(face_of), np.int32)
    total, face_count = 1, 6 * len(corners)
    # Single reflections are too strong to leave to chance, so each face gets a made-up first ray.
    for ray in range(-face_count, len(faces)):
        parent = 0
        for bounce in range(1 if ray < 0 else faces.shape[1]):
            face = ray + face_count if ray < 0 else faces[ray, bounce]
            box, normal, side = face // 6, face % 6 // 2, face % 2
            level = corners[box, side, normal]
            above = position[normal, parent] > level
            if above != ((side == 1) != (box == 0)):
                break  # it looks the other way
            node = first_child[parent] if parent else by_face[face]
            while node and face_of[node] != face:
                node = sibling[node]
            if not node:
                if total == len(face_of):
                    break
                node, total = total, total + 1
                sibling[node], first_child[parent] = first_child[parent], node
                face_of[node], parent_of[node] = face, parent
                if not parent:
                    by_face[face] = node
                for axis in range(3):
                    position[axis, node] = position[axis, parent]
                    aperture[axis, node], aperture[3 + axis, node] = 1e30, -1e30
                position[normal, node] = 2 * level - position[normal, parent]
            for axis in range(3):
                low, high = corners[box, 0, axis], corners[box, 1, axis]
                if axis == normal:
                    low, high = level - APERTURE_DEPTH_M, level + APERTURE_DEPTH_M
                elif ray >= 0:
                    low = max(low, hits[ray, bounce, axis] - spread_m[ray, bounce])
                    high = min(high, hits[ray, bounce, axis] + spread_m[ray, bounce])
                aperture[axis, node] = min(aperture[axis, node], low)
                aperture[3 + axis, node] = max(aperture[3 + axis, node], high)
            parent = node
    return total
