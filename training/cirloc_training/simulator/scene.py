"""What is simulated: the hall, its radio channel, and the tags' track."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import schema
from cirloc_shared.recording import MAX_REFERENCE_TAGS
from cirloc_shared.schema import require
from cirloc_shared.site import (
    MAX_RECEIVERS,
    MAX_Z_RANGE_M,
    Point,
    Radio,
    Receiver,
    ReferenceTag,
    Site,
    Tag,
)
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.simulator.settings import (
    Antennas,
    Channel,
    Crystals,
    Faults,
    Hardware,
    Obstacle,
    Track,
    require_within,
)

MAX_OBSTACLES = 200
MAX_SIDE_M = 10_000.0
FIRST_REFERENCE_ID = 1_000_001
CARRIER_HZ = 2.44e9
BANDWIDTH_SHARE = 0.8
"""Of the sample rate, for a radio that does not give its bandwidth."""
NARROWEST_SHARE = 1 / 16
ROUNDING_M = 1e-6
ROAM_MARGIN_M = 0.5
"""Roaming tags and trolleys keep this far from the walls and from obstacles."""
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


@dataclass(frozen=True)
class Scene:
    """A hall of `size_m` from `origin_m` on. What is None is laid out to fit it."""

    FORMAT: ClassVar[int] = 1

    size_m: Point = (40.0, 25.0, 8.0)
    radio: Radio = DEFAULT_RADIO
    receivers: tuple[Receiver, ...] | None = None
    receiver_count: int = 12  # along the walls, where `receivers` is None
    reference_tags: tuple[ReferenceTag, ...] | None = None
    obstacles: tuple[Obstacle, ...] | None = None
    channel: Channel = field(default_factory=Channel)
    track: Track = field(default_factory=Track)
    site_seed: int = 0  # draws what all recordings of a site share: cables, filters, antennas
    name: str = "simulated hall"
    origin_m: Point = (0.0, 0.0, 0.0)  # the hall's lowest corner
    coordinate_error_m: float = 0.0  # the deviation of the receivers from where `site` has them
    antennas: Antennas = field(default_factory=Antennas)
    hardware: Hardware = field(default_factory=Hardware)
    faults: Faults = field(default_factory=Faults)
    crystals: Crystals = field(default_factory=Crystals)
    format: int = FORMAT

    def __post_init__(self) -> None:
        fits = all(2 <= side <= MAX_SIDE_M for side in self.size_m)
        require(fits, "size_m", f"each side must be from 2 to {MAX_SIDE_M:g} m")
        require(self.size_m[2] <= MAX_Z_RANGE_M, "size_m", f"is over {MAX_Z_RANGE_M:g} m high")
        count = self.receiver_count
        require(3 <= count <= MAX_RECEIVERS, "receiver_count", f"must be from 3 to {MAX_RECEIVERS}")
        require(self.site_seed >= 0, "site_seed", "must not be negative")
        require(len(self.boxes) <= MAX_OBSTACLES, "obstacles", f"more than {MAX_OBSTACLES}")
        require_within(self, 0, 10, "coordinate_error_m")
        key = "hardware.pulse_" if self.hardware.pulse_bandwidth_hz else "radio."
        fits = NARROWEST_SHARE <= self.bandwidth_hz / self.radio.sample_rate_hz <= 1
        require(fits, key + "bandwidth_hz", "must be 1/16 to 1 of the sample rate")
        require(self.wavelength_m > 0, "radio.carrier_hz", "must be positive")
        require(self.lead_taps < self.radio.taps, "hardware.lead_taps", "must be under radio.taps")
        site = self.site
        few = len(site.reference_tags) <= MAX_REFERENCE_TAGS
        require(few, "reference_tags", f"more than {MAX_REFERENCE_TAGS}")
        timed = site.reference_tags or self.radio.clocks == "shared"
        require(timed, "reference_tags", "free clocks need at least one, as their beacon")
        for i, receiver in enumerate(site.receivers):
            self._require_inside(f"receivers[{i}].position", receiver.position)
        for i, tag in enumerate(site.reference_tags):
            self._require_inside(f"reference_tags[{i}].position", tag.position)
            moving = 1 <= tag.id <= self.track.tags
            require(not moving, f"reference_tags[{i}].id", f"{tag.id} is a moving tag's id")
        require(np.ptp(self.area, axis=0).all(), "track.area", "must differ in both x and y")
        for x, y in self.area.tolist():
            self._require_inside("track.area", (x, y, self.origin_m[2]))
        low, high = (self.track.height_m + s * self.track.height_swing_m for s in (-1, 1))
        problem = f"{low:g} to {high:g} m is not between the floor and the ceiling"
        require(low >= 0 and high <= self.size_m[2], "track.height_m", problem)

    def _require_inside(self, key: str, point: Point | None) -> None:
        require(point is not None, key, "this key is missing")
        low, high = self.origin_m, tuple(np.add(self.origin_m, self.size_m).tolist())
        inside = all(
            a <= x <= b + ROUNDING_M for a, x, b in zip(low, point or (), high, strict=True)
        )
        require(inside, key, f"{point} is outside the hall, from {low} to {high}")

    @property
    def bandwidth_hz(self) -> float:
        given = self.hardware.pulse_bandwidth_hz or self.radio.bandwidth_hz
        return given or BANDWIDTH_SHARE * self.radio.sample_rate_hz

    @property
    def wavelength_m(self) -> float:
        return LIGHT_M_PER_S / (self.radio.carrier_hz or CARRIER_HZ)

    @property
    def lead_taps(self) -> int:
        given = self.hardware.lead_taps
        return self.radio.taps // 6 if given is None else given

    @property
    def area(self) -> NDArray[np.float64]:
        """The lowest and the highest x and y of the track, [2, 2] in metres."""
        if self.track.area:
            return np.sort(self.track.area, axis=0).astype(float)
        size = np.array(self.size_m[:2])
        whole = np.array([(ROAM_MARGIN_M, ROAM_MARGIN_M), size - ROAM_MARGIN_M])
        steers = self.track.kind in ("roam", "trolley")
        return np.asarray(self.origin_m[:2] + (whole if steers else _AREA * size))

    @cached_property
    def box_corners(self) -> NDArray[np.float64]:
        """Each obstacle's lowest and highest corner, [box, 2, 3] in metres."""
        corners = np.array([box.corners for box in self.boxes], float).reshape(-1, 2, 3)
        return np.sort(corners, axis=1)

    def random(self, purpose: str) -> np.random.Generator:
        """Draws that depend on `site_seed` and `purpose` alone."""
        return np.random.default_rng([self.site_seed, *purpose.encode()])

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
            floor_m=self.origin_m[2],
            ceiling_m=self.origin_m[2] + self.size_m[2],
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
        x, y, z = (self.origin_m + np.round(np.multiply(shares, self.size_m), 2)).tolist()
        return x, y, z


def read_scene(path: Path) -> Scene:
    return schema.read(Scene, path, "toml")


def site_toml(site: Site) -> str:
    """The text of a site file."""

    def keys(table: dict[str, object]) -> list[str]:
        given = {key: value for key, value in table.items() if value is not None}
        return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]

    top = ("format", "name", "floor_m", "ceiling_m", "obstacles")
    lines = keys({key: getattr(site, key) for key in top})
    lines += ["", "[radio]", *keys(schema.to_document(site.radio))]
    for name in ("receivers", "reference_tags", "tags", "groups", "zones", "floors"):
        for item in getattr(site, name):
            lines += ["", f"[[{name}]]", *keys(asdict(item))]
    return "\n".join(lines) + "\n"
