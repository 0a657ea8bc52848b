"""A scene as the arrays that the tracer reads. Places are in metres from the scene's origin."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.simulator.images import Images, find_images
from cirloc_training.simulator.scene import Scene

SKIN_M = 0.002
"""A path is blocked only this deep inside a box, so that one may touch its faces and edges."""
SIMD_WIDTH = 8
"""Empty obstacles pad the list to a multiple of this, which spares the tracer a slow last loop."""
ANGLE_STEPS = 256
LOSS_TANGENT = 0.1
"""About that of concrete, from 1 to 10 GHz."""
TAIL_RAYS = 48
TAIL_DECAYS = 4
"""The tail ends after this many decay times, 17 dB down."""
TAIL_RISE = 0.1
"""The tail builds up over this share of its decay time."""
ON_OBSTACLES = 0.6
"""The share of the scatter points that lie on obstacles. The others hang anywhere in the air."""
STAND_OFF_M = 0.05
"""Scatter points stand this far off their face."""
WALL, FLOOR, CEILING, METAL = range(4)


class Hall(NamedTuple):
    """Box 0 is the hall itself, and faces are numbered as in `images`."""

    receivers: NDArray[np.float64]  # [receiver, 3], where they truly are
    corners: NDArray[np.float64]  # [box, 2, 3]
    solids: NDArray[
        np.float32
    ]  # [7, obstacle]: the two corners inside the skin, and the loss in dB
    faces: NDArray[np.float64]  # [face, 3, 3]: a unit normal and the two corners
    material: NDArray[np.int64]  # [face]
    reflection: NDArray[np.complex128]  # [material, cosine of incidence, s and p]
    images: Images
    scatter_at: NDArray[np.float64]  # [point, 3]
    scatter_m: NDArray[np.complex128]  # [point]: the amplitude is this over both distances
    tail: NDArray[np.float64]  # [receiver, ray, 6]: delay in metres, amplitude, phase, direction
    wavelength_m: float


def build_hall(scene: Scene, longest_excess_m: float) -> Hall:
    """`longest_excess_m` is how much longer than the direct path an echo of interest can be."""
    size = np.array(scene.size_m, float)
    typed = np.array(scene.site.positions) - scene.origin_m
    errors = np.array([scene.random(f"place {name}").normal(size=3) for name in scene.site.names])
    receivers = (typed + scene.coordinate_error_m * errors).clip(SKIN_M, size - SKIN_M)
    boxes = scene.box_corners - scene.origin_m
    corners = np.concatenate([[[np.zeros(3), size]], boxes])
    loss_db = np.array([0.0, *(box.loss_db for box in scene.boxes)])
    skin = np.minimum(SKIN_M, (boxes[:, 1] - boxes[:, 0]) / 4)
    solids = np.column_stack([boxes[:, 0] + skin, boxes[:, 1] - skin, loss_db[1:]])
    materials = [METAL if box.material == "metal" else WALL for box in scene.boxes]
    return Hall(
        receivers,
        corners,
        np.pad(solids.T.astype(np.float32, order="C"), ((0, 0), (0, -len(solids) % SIMD_WIDTH))),
        _faces(corners),
        np.array([WALL] * 4 + [FLOOR, CEILING] + [m for m in materials for _ in range(6)]),
        _reflection_table(scene),
        find_images(receivers, corners, loss_db, scene.channel.bounces),
        *_scatter_points(scene, corners),
        _tail_rays(scene, longest_excess_m),
        scene.wavelength_m,
    )


def _faces(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    faces = np.zeros((len(corners), 3, 2, 3, 3))  # [box, axis, side, ...]
    faces[..., 1:, :] = corners[:, None, None]
    for axis in range(3):
        faces[:, axis, :, 0, axis] = 1
        faces[:, axis, :, 1:, axis] = corners[:, :, axis, None]
    return faces.reshape(-1, 3, 3)


def _reflection_table(scene: Scene) -> NDArray[np.complex128]:
    """Fresnel's coefficients for the field across (s) and in (p) the plane of incidence.

    With c the cosine of incidence, e the permittivity and w = sqrt(e - 1 + c^2),
    s = (c - w) / (c + w) and p = (e c - w) / (e c + w). A face that reflects r head-on has
    e = ((1 + r) / (1 - r))^2. Roughness h leaves exp(-2 (2 pi h c / wavelength)^2) of both.
    """
    channel = scene.channel
    given = (channel.wall_reflection, channel.floor_reflection, channel.ceiling_reflection)
    head_on = np.array([[channel.wall_reflection if r is None else r] for r in given])
    permittivity = ((1 + head_on) / np.maximum(1 - head_on, 1e-6)) ** 2
    permittivity = permittivity - 1j * LOSS_TANGENT * (permittivity - 1)
    cosine = (np.arange(ANGLE_STEPS) + 0.5) / ANGLE_STEPS
    root = np.sqrt(permittivity - 1 + cosine**2)
    table = np.empty((4, ANGLE_STEPS, 2), complex)
    table[:METAL, :, 0] = (cosine - root) / (cosine + root)
    table[:METAL, :, 1] = (permittivity * cosine - root) / (permittivity * cosine + root)
    table[METAL] = -channel.metal_reflection, channel.metal_reflection
    table *= np.exp(-2 * (2 * np.pi * channel.roughness_m * cosine / scene.wavelength_m) ** 2)[
        :, None
    ]
    return table


def _scatter_points(
    scene: Scene, corners: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.complex128]]:
    """The points and their strengths. An obstacle that is moved takes its own along."""
    obstacles, count = len(corners) - 1, scene.channel.scatter_points
    count = 2 * obstacles if count is None else count
    random, point = scene.random("scatter"), np.arange(count)
    box = (1 + point % max(obstacles, 1)) * (random.random(count) < ON_OBSTACLES) * (obstacles > 0)
    low, high = corners[box, 0], corners[box, 1]
    at = random.uniform(low, high)
    axis, side = random.integers(3, size=count), random.integers(2, size=count)
    side[axis == 2] = 1  # an obstacle's top, for it may stand on its bottom
    on_face = corners[box, side, axis] + STAND_OFF_M * (2 * side - 1)
    at[point, axis] = np.where(box > 0, on_face, at[point, axis])
    strength = random.normal(size=count) + 1j * random.normal(size=count)
    strength *= np.sqrt(scene.channel.scatter_m2 / (8 * np.pi))  # the radar equation
    return at.clip(0, corners[0, 1]), strength


def _tail_rays(scene: Scene, longest_excess_m: float) -> NDArray[np.float64]:
    """The diffuse tail: plane waves from all sides, whose power falls exponentially with delay."""
    channel, random = scene.channel, scene.random("tail")
    shape = (len(scene.site.receivers), 0 if channel.tail_db is None else TAIL_RAYS)
    decay_m = channel.tail_decay_ns * 1e-9 * LIGHT_M_PER_S
    step_m = min(TAIL_DECAYS * decay_m, longest_excess_m) / TAIL_RAYS
    delay_m = (np.arange(shape[1]) + random.random(shape)) * step_m
    power = 10 ** ((channel.tail_db or 0) / 10) * np.exp(-delay_m / decay_m) * step_m / decay_m
    power *= 1 - np.exp(-delay_m / (TAIL_RISE * decay_m))
    direction = random.normal(size=(*shape, 3)) * (1, 1, 0.5)  # halls are wider than high
    direction /= np.linalg.norm(direction, axis=2, keepdims=True)
    return np.dstack([delay_m, np.sqrt(power), random.uniform(0, 2 * np.pi, shape), direction])
