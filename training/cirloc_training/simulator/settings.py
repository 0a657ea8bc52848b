"""The tables of a hall file. Their defaults make a clean laboratory with ideal hardware."""

from dataclasses import dataclass
from typing import Literal

from cirloc_shared.recording import MAX_BURSTS
from cirloc_shared.schema import require
from cirloc_shared.site import MAX_TAPS, Point

MAX_TAGS = 100_000
MAX_BOUNCES = 4
MAX_SCATTER_POINTS = 2000


def require_within(table: object, low: float, high: float, *keys: str) -> None:
    """Check the fields `keys` of `table`. One that is None passes."""
    for key in keys:
        value = getattr(table, key)
        require(value is None or low <= value <= high, key, f"must be from {low:g} to {high:g}")


@dataclass(frozen=True, slots=True)
class Obstacle:
    """A box, such as a rack, a machine, a wall between halls or a mezzanine."""

    corners: tuple[Point, Point]
    loss_db: float = 20.0  # of a path through it
    material: Literal["metal", "wall"] = "metal"  # what it reflects like
    walkable: bool = False  # tags roam on top of it too

    def __post_init__(self) -> None:
        solid = all(one != other for one, other in zip(*self.corners, strict=True))
        require(solid, "corners", "must be opposite corners, different in x, y and z")
        require(self.loss_db >= 0, "loss_db", "must not be negative")


@dataclass(frozen=True, slots=True)
class Channel:
    """What happens to a burst between the antennas."""

    snr_db: float = 42.0  # of a clear path of 10 m
    wall_reflection: float = 0.5  # of the amplitude, head-on
    metal_reflection: float = 0.85
    lost_share: float = 0.01  # of the windows
    cable_delay_ns: float = 120.0  # the longest
    floor_reflection: float | None = None  # the walls' by default
    ceiling_reflection: float | None = None
    roughness_m: float = 0.0  # the deviation of every surface from a plane
    bounces: int = 2  # the most reflections of one path
    scatter_points: int | None = None  # two for each obstacle by default
    scatter_m2: float = 2.0  # a point's mean radar cross-section
    tail_db: float | None = None  # the diffuse tail's power over that of the traced echoes
    tail_decay_ns: float = 60.0
    people_share: float = 0.0  # of the time for which somebody stands in a link
    people_loss_db: float = 10.0
    range_m: float | None = None  # no longer link is heard
    reference_echo: float = 0.1  # scales the echoes of reference tags; 1 is real multipath

    def __post_init__(self) -> None:
        require_within(self, -100, 80, "snr_db")
        require_within(self, 0, 1, "wall_reflection", "metal_reflection", "floor_reflection")
        require_within(self, 0, 1, "ceiling_reflection", "lost_share", "people_share")
        require_within(self, 0, 1, "roughness_m", "reference_echo")
        require_within(self, 0, 5000, "cable_delay_ns")
        require_within(self, 0, MAX_BOUNCES, "bounces")
        require_within(self, 0, MAX_SCATTER_POINTS, "scatter_points")
        require_within(self, 0, 100, "scatter_m2", "people_loss_db")
        require_within(self, -60, 20, "tail_db")
        require_within(self, 1, 5000, "tail_decay_ns")
        require_within(self, 1, 100_000, "range_m")


@dataclass(frozen=True, slots=True)
class Antennas:
    """Each tag and each receiver draws its own antenna, with these deviations."""

    tag_pattern_db: float = 0.0  # of the gain, over directions
    receiver_pattern_db: float = 0.0
    overhead_loss_db: float = 0.0  # straight up and down, at each end
    tilt_deg: float = 0.0  # of a tag's polarisation from the vertical
    tag_power_db: float = 0.0
    body_loss_db: float = 15.0  # of a path that leaves straight through the wearer
    body_width_deg: float = 140.0  # the sector that loses at least half as much
    body_delay_ps: float = 0.0  # of such a path, which creeps round the body

    def __post_init__(self) -> None:
        require_within(self, 0, 10, "tag_pattern_db", "receiver_pattern_db", "tag_power_db")
        require_within(self, 0, 60, "overhead_loss_db", "body_loss_db")
        require_within(self, 0, 90, "tilt_deg")
        require_within(self, 10, 180, "body_width_deg")
        require_within(self, 0, 2000, "body_delay_ps")


@dataclass(frozen=True, slots=True)
class Hardware:
    """How sound receivers turn paths into a window."""

    pulse: Literal["windowed", "sinc", "raised_cosine", "tapered", "gaussian", "dw1000"] = (
        "windowed"
    )
    rolloff: float = 0.5  # of a raised cosine or a taper
    pulse_bandwidth_hz: float | None = None  # where it is not what the site file says
    dc_block: float = 0.0  # the corner of a high-pass, as a share of the bandwidth
    ringing: float = 0.0  # the amplitude of the antenna's own echo
    ringing_delay: float = 1.5  # in units of 1 / bandwidth
    ripple_db: float = 0.0  # the deviation of a receiver's filter over the band
    ripple_deg: float = 0.0  # and of its phase, which makes the group delay uneven
    gain_db: float = 0.0  # the deviation between receivers
    gain_control: bool = False  # every window is scaled to about the same peak
    jitter_ps: float = 0.0
    trigger_share: float = 0.3  # of the peak
    lead_taps: int | None = None  # before the trigger; a sixth of the window by default
    time_only_share: float = 0.0  # of the receivers, which report a time and no CIR

    def __post_init__(self) -> None:
        require_within(self, 0, 1, "rolloff", "time_only_share")
        require_within(self, 0, 10, "ripple_db", "gain_db")
        require_within(self, 0, 0.3, "dc_block")
        require_within(self, -0.8, 0.8, "ringing")
        require_within(self, 0.5, 4, "ringing_delay")
        require_within(self, 0, 60, "ripple_deg")
        require_within(self, 0, 10_000, "jitter_ps")
        require_within(self, 0.01, 1, "trigger_share")
        require_within(self, 0, MAX_TAPS, "lead_taps")


@dataclass(frozen=True, slots=True)
class Crystals:
    """They matter where the radio's `clocks` are free."""

    rate_ppm: float = 10.0  # the most by which one is fast or slow
    wander: float = 1.0  # as a multiple of a DWM1000 module's
    beacon_hz: float = 5.0  # of each reference tag

    def __post_init__(self) -> None:
        require_within(self, 0, 40, "rate_ppm")
        require_within(self, 0, 10, "wander")
        require_within(self, 0.1, 50, "beacon_hz")


@dataclass(frozen=True, slots=True)
class Faults:
    """What real receivers do to a window. None is no such fault."""

    receiver_share: float = 1.0  # of the receivers, which have the faults below
    dc_offset_db: float | None = None  # over the noise
    tone_db: float | None = None  # over the noise
    bits: int | None = None  # of I and of Q, which the window's peak about fills
    clip_db: float | None = None  # I and Q saturate this far over the noise
    collision_share: float = 0.0  # of the windows, which hold another tag's burst too
    late_share: float = 0.0  # of the windows, which open only at the first path

    def __post_init__(self) -> None:
        require_within(self, 0, 1, "receiver_share", "collision_share", "late_share")
        require_within(self, -20, 70, "dc_offset_db", "tone_db")
        require_within(self, 10, 80, "clip_db")
        require_within(self, 3, 16, "bits")


@dataclass(frozen=True, slots=True)
class Track:
    """The segments of a meander or a trolley are its lines. The others' are equal spans of time."""

    kind: Literal["meander", "wander", "roam", "trolley"] = "meander"
    area: tuple[tuple[float, float], tuple[float, float]] | None = None  # opposite corners
    height_m: float = 1.5  # above the floor
    height_swing_m: float = 0.0  # the tags are up to this far above and below `height_m`
    segments: int = 25
    bursts: int = 30_000
    tags: int = 4
    speed_m_per_s: float = 1.0  # of roaming tags, the highest
    rate_hz: float | None = None  # of each tag; by default, what covers the meander once
    worn_share: float = 0.0  # of the tags, from id 1 on
    odd_height_share: float = 0.0  # of the roaming tags not worn: on the ground, or lifted high
    label_error_m: float = 0.0  # the deviation of each coordinate

    def __post_init__(self) -> None:
        for key, most in (("segments", 10_000), ("bursts", MAX_BURSTS), ("tags", MAX_TAGS)):
            count = getattr(self, key)
            require(1 <= count <= most, key, f"{count:,} is not from 1 to {most:,}")
        require(self.height_swing_m >= 0, "height_swing_m", "must not be negative")
        require_within(self, 0.001, 100, "speed_m_per_s")
        require_within(self, 0.01, 2000, "rate_hz")
        require_within(self, 0, 1, "worn_share", "odd_height_share")
        require_within(self, 0, 10, "label_error_m")

    @property
    def worn_tags(self) -> int:
        """The tags with ids from 1 to this are worn."""
        return round(self.worn_share * self.tags)
