"""One fixed plant, for the demo and for tests, and other days at any site."""

from dataclasses import replace

import numpy as np

from cirloc_shared.site import Receiver, ReferenceTag
from cirloc_training.simulator.layouts import CLEARANCE_M
from cirloc_training.simulator.scene import FIRST_REFERENCE_ID, Scene
from cirloc_training.simulator.settings import Antennas, Channel, Hardware, Obstacle, Track

SOLID_DB = 60.0
LINE_SPACING_M = 2.0
MOVED_M = (2.0, 6.0)
"""How far `rearranged` moves an obstacle."""

# Each box is (x, y, far x, far y, height) in metres.
_RACKS = (
    (5, 4, 6.2, 13, 5.5),
    (9.5, 4, 10.7, 13, 5.5),
    (5, 18, 6.2, 26, 4.5),
    (31, 24.5, 40, 25.7, 5),
)
_MACHINES = (
    (15, 20, 18, 23, 2.6),
    (16, 6, 18.5, 9.5, 2.2),
    (22, 13.5, 24, 16, 1.8),
    (26, 4, 30, 6.5, 3),
    (24, 22, 26, 25, 2.4),
    (38, 5, 40.5, 8, 2),
    (11, 16, 12.5, 17.5, 1.5),
)
_SCREENS = ((33, 11, 33.1, 18, 3.5), (37, 13, 37.1, 19, 3))
_GIRDERS_X = (7.5, 15, 22, 30, 37.5)
_RECEIVERS = (
    (0.5, 0.5, 7),
    (12, 0.5, 4.5),
    (23.5, 0.5, 7.5),
    (34, 0.5, 5),
    (44.5, 0.5, 7),
    (44.5, 15, 4),
    (44.5, 29.5, 7.5),
    (33, 29.5, 6.5),
    (21, 29.5, 4),
    (11, 29.5, 7),
    (0.5, 29.5, 5),
    (0.5, 15.5, 6.5),
)
_REFERENCE_PLACES = ((13.5, 11, 2.5), (20.5, 26, 3), (28.5, 15, 2.5), (41, 10.5, 3))


def default_plant(bursts: int = 7200) -> Scene:
    """A hall of 45 x 30 x 9 m in which 12 tags roam at 10 Hz. 7,200 bursts are a minute."""
    standing = [((x, y, 0.0), (u, v, z)) for x, y, u, v, z in _RACKS + _MACHINES + _SCREENS]
    girders = [((x, 0.0, 8.2), (x + 0.3, 30.0, 8.8)) for x in _GIRDERS_X]
    places = enumerate(_REFERENCE_PLACES, FIRST_REFERENCE_ID)
    return Scene(
        name="simulated plant",
        size_m=(45.0, 30.0, 9.0),
        receivers=tuple(Receiver(str(i), place) for i, place in enumerate(_RECEIVERS)),
        reference_tags=tuple(ReferenceTag(i, place) for i, place in places),
        obstacles=tuple(Obstacle(corners, SOLID_DB) for corners in standing + girders),
        coordinate_error_m=0.03,
        channel=Channel(
            snr_db=48,
            wall_reflection=0.4,
            metal_reflection=0.95,
            bounces=3,
            scatter_points=60,
            scatter_m2=0.5,
            tail_db=-12,
            people_share=0.05,
            reference_echo=1,
        ),
        antennas=Antennas(tag_pattern_db=2, tilt_deg=10, tag_power_db=2),
        hardware=Hardware(
            "raised_cosine", 0.25, ripple_db=0.5, ripple_deg=3, gain_db=2, jitter_ps=100
        ),
        track=Track(
            "roam",
            height_m=1.4,
            height_swing_m=0.6,
            bursts=bursts,
            tags=12,
            speed_m_per_s=2.5,
            rate_hz=10,
            worn_share=0.5,
        ),
    )


def trolley_survey(scene: Scene, bursts: int = 12_000) -> Scene:
    """A survey of the same site: one tag at 1.2 m, on lines 2 m apart, with labels good to 3 cm."""
    lines = max(2, round(scene.size_m[0] / LINE_SPACING_M))
    track = Track(
        "trolley", height_m=1.2, segments=lines, bursts=bursts, tags=1, label_error_m=0.03
    )
    return replace(scene, track=track)


def rearranged(scene: Scene, seed: int = 0, share: float = 0.4) -> Scene:
    """The same site after this share of the metal that stands on its floor has moved."""
    random, corners = np.random.default_rng([seed, *b"moved"]), scene.box_corners
    low, high = np.array(scene.origin_m), np.add(scene.origin_m, scene.size_m)
    site = scene.site
    antennas = np.array(
        [r.position for r in site.receivers] + [t.position for t in site.reference_tags]
    )
    standing = (corners[:, 0, 2] <= low[2]) & (corners[:, 1, 2] < high[2])
    movable = np.flatnonzero(
        standing & np.array([b.material == "metal" for b in scene.boxes], bool)
    )
    obstacles = list(scene.boxes)
    for i in random.choice(movable, int(np.ceil(share * len(movable))), replace=False):
        # Of some moves, take the first that stays in the hall and covers no antenna.
        for move in random.uniform(*MOVED_M, 20) * np.exp(2j * np.pi * random.random(20)):
            near, far = corners[i] + (move.real, move.imag, 0)
            covered = (antennas > near - CLEARANCE_M) & (antennas < far + CLEARANCE_M)
            if (near >= low)[:2].all() and (far <= high).all() and not covered.all(axis=1).any():
                moved = tuple(near.tolist()), tuple(far.tolist())
                obstacles[i] = replace(obstacles[i], corners=moved)
                break
    return replace(scene, obstacles=tuple(obstacles))
