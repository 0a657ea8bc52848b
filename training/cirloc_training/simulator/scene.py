"""What is simulated: the hall, its radio channel, and the tags' track."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import schema
from cirloc_shared.recording import MAX_BURSTS, MAX_REFERENCE_TAGS
from cirloc_shared.schema import require
from cirloc_shared.site import MAX_RECEIVERS, Point, Radio, Receiver, ReferenceTag, Site, Tag

MAX_OBSTACLES = 200
MAX_TAGS = 100_000
MAX_SIDE_M = 1000.0
FIRST_REFERENCE_ID = 1_000_001
CARRIER_HZ = 2.44e9
DEFAULT_RADIO = Radio(101.875e6, 101.875e6, 60, carrier_hz=CARRIER_HZ, bandwidth_hz=80e6)

# The default hall, in shares of its size. A rack is (x, y, x, y, height).
_RACKS = (
    (0.10, 0.12, 0.13, 0.44, 0.70),
    (0.10, 0.56, 0.13, 0.88, 0.70),
    (0.24, 0.22, 0.27, 0.52, 0.55),
    (0.22, 0.70, 0.30, 0.78, 0.35),
    (0.42, 0.08, 0.60, 0.12, 0.60),
    (0.38, 0.88, 0.52, 0.92, 0.65),
    (0.69, 0.46, 0.71, 0.80, 0.50),
    (0.74, 0.18, 0.84, 0.28, 0.40),
    (0.86, 0.38, 0.89, 0.70, 0.70),
)
_REFERENCE_PLACES = ((0.30, 0.45, 0.85), (0.50, 0.55, 0.90), (0.78, 0.32, 0.85))
_AREA = ((0.35, 0.18), (0.65, 0.82))


@dataclass(frozen=True, slots=True)
class Obstacle:
    """A metal box, such as a rack or a machine."""

    corners: tuple[Point, Point]
    loss_db: float = 20.0  # of a path through it

    def __post_init__(self) -> None:
        sides = np.abs(np.subtract(*self.corners))
        require(sides.all(), "corners", "must be opposite corners, different in x, y and z")
        require(self.loss_db >= 0, "loss_db", "must not be negative")


@dataclass(frozen=True, slots=True)
class Channel:
    snr_db: float = 42.0  # of a clear path of 10 m
    wall_reflection: float = 0.5  # of the amplitude
    metal_reflection: float = 0.85
    lost_share: float = 0.01  # of the windows
    cable_delay_ns: float = 120.0  # the longest

    def __post_init__(self) -> None:
        require(-100 <= self.snr_db <= 80, "snr_db", "must be from -100 to 80")
        for key in ("wall_reflection", "metal_reflection", "lost_share"):
            require(0 <= getattr(self, key) <= 1, key, "must be from 0 to 1")
        require(0 <= self.cable_delay_ns <= 5000, "cable_delay_ns", "must be from 0 to 5000")


@dataclass(frozen=True, slots=True)
class Track:
    """A meander's segments are its lines. A wander's are equal spans of time."""

    kind: Literal["meander", "wander"] = "meander"
    area: tuple[tuple[float, float], tuple[float, float]] | None = None  # opposite corners
    height_m: float = 1.5
    height_swing_m: float = 0.0  # the tags go this far above and below `height_m`
    segments: int = 25
    bursts: int = 30_000
    tags: int = 4
    speed_m_per_s: float = 1.0
    rate_hz: float | None = None  # of each tag; by default, what covers the meander once

    def __post_init__(self) -> None:
        for key, most in (("segments", 10_000), ("bursts", MAX_BURSTS), ("tags", MAX_TAGS)):
            count = getattr(self, key)
            require(1 <= count <= most, key, f"{count:,} is not from 1 to {most:,}")
        require(self.height_swing_m >= 0, "height_swing_m", "must not be negative")
        require(0.001 <= self.speed_m_per_s <= 100, "speed_m_per_s", "must be from 0.001 to 100")
        rate_hz = 1 if self.rate_hz is None else self.rate_hz
        require(0.01 <= rate_hz <= 2000, "rate_hz", "must be from 0.01 to 2000")


@dataclass(frozen=True)
class Scene:
    """A hall from the origin to `size_m`. What is None is laid out to fit its size."""

    FORMAT: ClassVar[int] = 1

    size_m: Point = (40.0, 25.0, 8.0)
    radio: Radio = DEFAULT_RADIO
    receivers: tuple[Receiver, ...] | None = None
    receiver_count: int = 12  # along the walls, where `receivers` is None
    reference_tags: tuple[ReferenceTag, ...] | None = None
    obstacles: tuple[Obstacle, ...] | None = None
    channel: Channel = field(default_factory=Channel)
    track: Track = field(default_factory=Track)
    site_seed: int = 0  # draws the cable delays, which all recordings of a site share
    name: str = "simulated hall"
    format: int = FORMAT

    def __post_init__(self) -> None:
        fits = all(2 <= side <= MAX_SIDE_M for side in self.size_m)
        require(fits, "size_m", f"each side must be from 2 to {MAX_SIDE_M:g} m")
        count = self.receiver_count
        require(3 <= count <= MAX_RECEIVERS, "receiver_count", f"must be from 3 to {MAX_RECEIVERS}")
        require(self.site_seed >= 0, "site_seed", "must not be negative")
        require(len(self.boxes) <= MAX_OBSTACLES, "obstacles", f"more than {MAX_OBSTACLES}")
        width = (self.radio.bandwidth_hz or self.radio.sample_rate_hz) / self.radio.sample_rate_hz
        require(1 / 16 <= width <= 1, "radio.bandwidth_hz", "must be 1/16 to 1 of the sample rate")
        site = self.site
        few = len(site.reference_tags) <= MAX_REFERENCE_TAGS
        require(few, "reference_tags", f"more than {MAX_REFERENCE_TAGS}")
        for i, receiver in enumerate(site.receivers):
            self._require_inside(f"receivers[{i}].position", receiver.position)
        for i, tag in enumerate(site.reference_tags):
            self._require_inside(f"reference_tags[{i}].position", tag.position)
            moving = 1 <= tag.id <= self.track.tags
            require(not moving, f"reference_tags[{i}].id", f"{tag.id} is a moving tag's id")
        require(np.ptp(self.area, axis=0).all(), "track.area", "must differ in both x and y")
        for x, y in self.area.tolist():
            self._require_inside("track.area", (x, y, 0.0))
        low, high = (self.track.height_m + s * self.track.height_swing_m for s in (-1, 1))
        problem = f"{low:g} to {high:g} m is not between the floor and the ceiling"
        require(low >= 0 and high <= self.size_m[2], "track.height_m", problem)

    def _require_inside(self, key: str, point: Point | None) -> None:
        require(point is not None, key, "this key is missing")
        inside = all(0 <= x <= side for x, side in zip(point or (), self.size_m, strict=True))
        require(inside, key, f"{point} is outside the hall, from (0, 0, 0) to {self.size_m}")

    @property
    def area(self) -> NDArray[np.float64]:
        """The lowest and the highest x and y of the track, [2, 2] in metres."""
        return np.sort(self.track.area or np.multiply(_AREA, self.size_m[:2]), axis=0).astype(float)

    @cached_property
    def boxes(self) -> tuple[Obstacle, ...]:
        if self.obstacles is not None:
            return self.obstacles
        return tuple(
            Obstacle((self._at(x, y, 0), self._at(far_x, far_y, top)))
            for x, y, far_x, far_y, top in _RACKS
        )

    @cached_property
    def site(self) -> Site:
        references = self.reference_tags
        if references is None:
            places = enumerate(_REFERENCE_PLACES, FIRST_REFERENCE_ID)
            references = tuple(ReferenceTag(i, self._at(*place)) for i, place in places)
        return Site(
            self.radio,
            self._along_the_walls() if self.receivers is None else self.receivers,
            references,
            tuple(Tag(i, f"tag-{i}") for i in range(1, min(self.track.tags, 256) + 1)),
            tuple(box.corners for box in self.boxes),
            self.name,
        )

    def _along_the_walls(self) -> tuple[Receiver, ...]:
        lap = np.arange(self.receiver_count) * 4 / self.receiver_count
        xs = np.interp(lap, range(5), (0.025, 0.975, 0.975, 0.025, 0.025))
        ys = np.interp(lap, range(5), (0.04, 0.04, 0.96, 0.96, 0.04))
        return tuple(
            Receiver(str(i), self._at(x, y, (0.9, 0.65, 0.8, 0.5, 0.75)[i % 5]))
            for i, (x, y) in enumerate(zip(xs, ys, strict=True))
        )

    def _at(self, *shares: float) -> Point:
        x, y, z = np.round(np.multiply(shares, self.size_m), 2).tolist()
        return x, y, z


def read_scene(path: Path) -> Scene:
    return schema.read(Scene, path, "toml")


def site_toml(site: Site) -> str:
    """The text of a site file."""

    def keys(table: dict[str, object]) -> list[str]:
        given = {key: value for key, value in table.items() if value is not None}
        return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]

    lines = keys({"format": site.format, "name": site.name, "obstacles": site.obstacles})
    lines += ["", "[radio]", *keys(asdict(site.radio))]
    for name in ("receivers", "reference_tags", "tags"):
        for item in getattr(site, name):
            lines += ["", f"[[{name}]]", *keys(asdict(item))]
    return "\n".join(lines) + "\n"
