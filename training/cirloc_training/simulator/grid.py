"""A plant of any size, with a grid of receivers under its ceiling."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.site import Receiver, ReferenceTag
from cirloc_training.simulator.layouts import CLEARANCE_M
from cirloc_training.simulator.plant import SOLID_DB, default_plant
from cirloc_training.simulator.scene import FIRST_REFERENCE_ID, MAX_OBSTACLES, Scene
from cirloc_training.simulator.settings import Obstacle

Doubles = NDArray[np.float64]

SPACING_M = 12.0
HEIGHT_M = 9.0
HEARING_RECEIVERS = 12
"""The range is cut so that so many hear a burst on average: more inside, and fewer by the walls."""
RECEIVERS_A_REFERENCE_TAG = 4
RACK_M = ((1.2, 5.0, 4.0), (1.2, 9.0, 5.5))
MACHINE_M = ((1.5, 1.5, 1.5), (3.0, 4.0, 3.0))
"""The least and the most of each side."""


def grid_plant(receivers: int, bursts: int | None = None, tags: int | None = None) -> Scene:
    """A square hall with the radios, the echoes and the kinds of tags of `default_plant`.

    By default a tag for each receiver roams for ten seconds. There is a rack or a machine for each
    too, up to the simulator's limit, so that the largest plants are emptier.
    """
    usual, random = default_plant(), np.random.default_rng([receivers, *b"grid"])
    side_m = SPACING_M * math.sqrt(receivers)

    shares = _lattice(receivers)
    ground = 0.5 + (side_m - 1) * (shares - shares.min(axis=0)) / np.ptp(shares, axis=0)
    places = np.column_stack([ground, random.uniform(5.5, 8, receivers)]).round(2)
    ground = side_m * _lattice(max(3, receivers // RECEIVERS_A_REFERENCE_TAG))
    spots = np.column_stack([ground, random.uniform(2.5, 4, len(ground))]).round(2)

    anywhere = random.uniform((0, 0, 1), (side_m, side_m, 2), (1000, 3))
    distance_m = np.linalg.norm(anywhere[:, None] - places, axis=2)
    range_m = float(np.quantile(distance_m, min(1, HEARING_RECEIVERS / receivers)))
    obstacles = _obstacles(random, side_m, min(receivers, MAX_OBSTACLES), spots)
    return replace(
        usual,
        name=f"simulated plant of {receivers} receivers",
        size_m=(side_m, side_m, HEIGHT_M),
        receivers=tuple(Receiver(str(i), tuple(at)) for i, at in enumerate(places.tolist())),
        reference_tags=tuple(
            ReferenceTag(i, tuple(at)) for i, at in enumerate(spots.tolist(), FIRST_REFERENCE_ID)
        ),
        obstacles=obstacles,
        channel=replace(usual.channel, range_m=range_m, scatter_points=None),
        track=replace(usual.track, bursts=bursts or 100 * receivers, tags=tags or receivers),
    )


def _lattice(count: int) -> Doubles:
    """[point, 2], spread evenly over the unit square in rows."""
    rows = round(math.sqrt(count))
    row, along = np.divmod((np.arange(count) + 0.5) * rows / count, 1)
    return np.column_stack([along, (row + 0.5) / rows])


def _obstacles(
    random: np.random.Generator, side_m: float, count: int, spots: Doubles
) -> tuple[Obstacle, ...]:
    """Racks and machines. Those that would cover one of the [tag, 3] `spots` are left out."""
    is_rack = random.random((count, 1)) < 1 / 3
    sides = random.uniform(*(np.where(is_rack, RACK_M[end], MACHINE_M[end]) for end in (0, 1)))
    turned = random.random(count) < 0.5
    sides[turned] = sides[turned][:, [1, 0, 2]]
    low = random.random((count, 3)) * (side_m - sides) * (1, 1, 0)
    covered = (spots[:, None] > low - CLEARANCE_M) & (spots[:, None] < low + sides + CLEARANCE_M)
    boxes = np.stack([low, low + sides], axis=1)[~covered.all(axis=2).any(axis=0)].round(2)
    return tuple(Obstacle((tuple(near), tuple(far)), SOLID_DB) for near, far in boxes.tolist())
