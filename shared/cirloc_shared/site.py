"""The site: its radio, receivers, floors and zones, and what is known of its tags."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import schema, tag_addresses
from cirloc_shared.address import Address
from cirloc_shared.areas import Floor, Zone, group_name
from cirloc_shared.errors import CirlocError
from cirloc_shared.hosts import ip, is_host
from cirloc_shared.listener_port import parse_source
from cirloc_shared.schema import OMIT_DEFAULT, require, require_name

Point = tuple[float, float, float]
"""x, y and z in metres, z upwards."""

MAX_RECEIVERS = 1024
MOST_LISTED = 20
MAX_TAPS = 4096
MAX_TAG_ID = 2**32 - 1
MIN_WRAP_S = 2.0
"""Wraps are counted by the hosts' clocks, so half a wrap must exceed any delay on the way."""
HALL_HEIGHT_M = 10.0
"""What is assumed of a hall whose receivers do not show where its floor or its ceiling is."""
HEADROOM_M = 2.5
"""An assumed ceiling is at least so far above the floor, which leaves room for a carried tag."""
MAX_Z_RANGE_M = 1000.0
MAX_ZONES, MAX_ZONE_CORNERS = 4096, 50_000
MAX_FLOORS = 32
MAX_KEEP_DAYS = 36_500
MAX_LOST_AFTER_S = 1e6


@dataclass(frozen=True, slots=True)
class Radio:
    sample_rate_hz: float  # taps a second
    tick_rate_hz: float  # ticks a second of a receiver's counter
    taps: int
    counter_bits: int = 64
    carrier_hz: float | None = None
    bandwidth_hz: float | None = None
    # "free": each receiver counts on its own crystal, and the reference tags are the beacons.
    clocks: Literal["shared", "free"] = field(default="shared", metadata=OMIT_DEFAULT)

    def __post_init__(self) -> None:
        for key in ("sample_rate_hz", "tick_rate_hz"):
            rate = getattr(self, key)
            require(1e6 <= rate <= 1e13, key, f"{rate:g} is not from 1e6 to 1e13; the unit is Hz")
        require(8 <= self.taps <= MAX_TAPS, "taps", f"{self.taps} is not from 8 to {MAX_TAPS}")
        least = math.ceil(math.log2(MIN_WRAP_S * self.tick_rate_hz))
        require(
            least <= self.counter_bits <= 64,
            "counter_bits",
            f"must be from {least} to 64, so that a wrap takes {MIN_WRAP_S:g} s or more",
        )

    def differences(self, other: "Radio") -> list[str]:
        """Why the CIRs of `other` cannot go through a model made for this radio, if so."""
        pairs = {
            key: (getattr(other, key), getattr(self, key))
            for key in ("sample_rate_hz", "tick_rate_hz", "taps", "carrier_hz", "bandwidth_hz")
        }
        return [
            f"{key} is {found:.10g}, not {wanted:.10g}"
            for key, (found, wanted) in pairs.items()
            if found and wanted and not math.isclose(found, wanted, rel_tol=1e-6)
        ]

    def conflicts(self, other: "Radio") -> list[str]:
        """Why what runs with this radio cannot change over to `other`, if so."""
        problems = self.differences(other)
        if self.counter_bits != other.counter_bits:
            problems.append(f"counter_bits is {other.counter_bits}, not {self.counter_bits}")
        if self.clocks != other.clocks:
            problems.append(f"its clocks are {other.clocks}, not {self.clocks}")
        return problems


@dataclass(frozen=True, slots=True)
class Receiver:
    name: str
    position: Point | None = None
    listen: str | None = None  # HOST:PORT at which its agent takes datagrams
    fpga: str | None = None  # the only IP address from which it takes them
    host: str | None = None  # the machine that runs its agent; one of its own by default
    source: str | None = field(default=None, metadata=OMIT_DEFAULT)  # in place of `listen`

    def __post_init__(self) -> None:
        require_name("name", self.name)
        _require_address("listen", self.listen)
        require(self.fpga is None or ip(self.fpga), "fpga", f"{self.fpga!r} is not an IP address")
        require(self.host is None or is_host(self.host), "host", f"{self.host!r} is not a host")
        if self.source is not None:
            require(self.listen is None, "source", "give either source or listen")
            try:
                parse_source(self.source)
            except CirlocError as error:
                raise CirlocError(f"source: {error}") from error


@dataclass(frozen=True, slots=True)
class Server:
    """Where a central server runs. With several, each is the first choice for one shard."""

    address: str  # HOST:PORT at which agents, subscribers or the proxy reach it
    map: str | None = None  # HOST:PORT of its live map
    metrics: str | None = None  # HOST:PORT of its Prometheus metrics

    def __post_init__(self) -> None:
        for key in ("address", "map", "metrics"):
            _require_address(key, getattr(self, key))


def _with_id(table: dict[str, Any]) -> dict[str, Any]:
    """A tag's table, with the id that follows from its address if it has one."""
    if table.get("address") is None:
        require(not isinstance(table.get("id"), str), "id", "is text; did you mean `address`?")
        return table
    require(isinstance(table["address"], str), "address", 'must be in quotes, as "0x1A2B" is')
    try:
        address = tag_addresses.parse(table["address"])
    except CirlocError as error:
        raise CirlocError(f"address: {error}") from error
    tag = tag_addresses.tag_id(address)
    require(table.get("id", tag) == tag, "id", "follows from the address; leave it out")
    return table | {"id": tag, "address": address}


@dataclass(frozen=True, slots=True)
class Tag:
    id: int
    name: str | None = None
    height_m: float | None = field(default=None, metadata=OMIT_DEFAULT)  # its z, if that is fixed
    address: str | None = field(default=None, metadata=OMIT_DEFAULT)
    group: str | None = field(default=None, metadata=OMIT_DEFAULT)

    completed = staticmethod(_with_id)

    def __post_init__(self) -> None:
        described = (self.name, self.height_m, self.group) != (None, None, None)
        require(described, "name", "this key is missing; give a name, a height_m or a group")
        require(0 <= self.id <= MAX_TAG_ID, "id", f"{self.id} is not from 0 to {MAX_TAG_ID}")
        if self.group is not None:
            require_name("group", self.group)
            object.__setattr__(self, "group", group_name(self.group))


@dataclass(frozen=True, slots=True)
class Group:
    """Settings for the tags of one group. A group that has none needs no table."""

    name: str
    keep_days: float | None = field(default=None, metadata=OMIT_DEFAULT)  # in the history
    lost_after_s: float | None = field(default=None, metadata=OMIT_DEFAULT)

    def __post_init__(self) -> None:
        require_name("name", self.name)
        object.__setattr__(self, "name", group_name(self.name))
        for key, most in (("keep_days", MAX_KEEP_DAYS), ("lost_after_s", MAX_LOST_AFTER_S)):
            value = getattr(self, key)
            require(value is None or 0 < value <= most, key, f"must be above 0, up to {most:,.0f}")


@dataclass(frozen=True, slots=True)
class ReferenceTag:
    """A tag that stays at a surveyed place, from which timing offsets are found."""

    id: int
    position: Point
    address: str | None = field(default=None, metadata=OMIT_DEFAULT)

    completed = staticmethod(_with_id)

    def __post_init__(self) -> None:
        require(0 <= self.id <= MAX_TAG_ID, "id", f"{self.id} is not from 0 to {MAX_TAG_ID}")


@dataclass(frozen=True, slots=True)
class Site:
    FORMAT: ClassVar[int] = 1

    radio: Radio
    receivers: tuple[Receiver, ...]
    reference_tags: tuple[ReferenceTag, ...] = ()
    tags: tuple[Tag, ...] = ()
    obstacles: tuple[tuple[Point, Point], ...] = ()  # opposite corners, for drawing only
    name: str = "site"
    servers: tuple[Server, ...] = ()
    proxy: str | None = None  # HOST:PORT of shard 0 at HAProxy; the other shards' ports follow
    floor_m: float | None = field(default=None, metadata=OMIT_DEFAULT)  # see `z_range_m`
    ceiling_m: float | None = field(default=None, metadata=OMIT_DEFAULT)
    groups: tuple[Group, ...] = field(default=(), metadata=OMIT_DEFAULT)
    zones: tuple[Zone, ...] = field(default=(), metadata=OMIT_DEFAULT)
    floors: tuple[Floor, ...] = field(default=(), metadata=OMIT_DEFAULT)
    format: int = FORMAT

    def __post_init__(self) -> None:
        count = len(self.receivers)
        require(3 <= count <= MAX_RECEIVERS, "receivers", f"{count}, not 3 to {MAX_RECEIVERS}")
        _require_unique("receivers", "name", self.names)
        self._check_addresses()
        _require_unique("reference_tags", "id", (tag.id for tag in self.reference_tags))
        _require_unique("tags", "id", (tag.id for tag in self.tags))
        _require_unique("tags", "name", self.tag_names.values())
        _require_unique("servers", "address", (server.address for server in self.servers))
        _require_address("proxy", self.proxy)
        placed = [receiver.position is not None for receiver in self.receivers]
        if any(placed) and not all(placed):
            key = f"receivers[{placed.index(False)}].position"
            raise CirlocError(f"{key}: missing; give every receiver a position, or none")
        self._check_heights()
        self._check_areas()
        self._check_groups()

    def _check_areas(self) -> None:
        for key, most in (("zones", MAX_ZONES), ("floors", MAX_FLOORS)):
            areas = getattr(self, key)
            require(len(areas) <= most, key, f"there are {len(areas)}, and {most} at most")
            _require_unique(key, "name", (area.name for area in areas))
        corners = sum(len(zone.polygon) for zone in self.zones)
        problem = f"they have {corners} corners in all, and {MAX_ZONE_CORNERS} at most"
        require(corners <= MAX_ZONE_CORNERS, "zones", problem)

    def _check_groups(self) -> None:
        """A slip in a group's name would silence a zone, or keep people's positions for ever."""
        _require_unique("groups", "name", (group.name for group in self.groups))
        known = {group.name for group in self.groups} | set(self.tag_groups.values())
        spellings: dict[str, str] = {}
        for name in sorted(known):
            plain = unicodedata.normalize("NFKC", name).strip(" .,;").casefold()
            first = spellings.setdefault(plain, name)
            require(first == name, "groups", f"{first!r} is also spelt {name!r}; choose one")
        for index, zone in enumerate(self.zones):
            for name in zone.groups:
                problem = f"no tag has the group {name!r:.80}, and no [[groups]] table names it"
                require(name in known, f"zones[{index}].groups", problem)

    def _check_addresses(self) -> None:
        owners = self.tag_addresses
        for key, tags in (("reference_tags", self.reference_tags), ("tags", self.tags)):
            _require_unique(key, "address", (tag.address for tag in tags if tag.address))
            for tag in tags:
                if tag.address and tag.address != owners[tag.id]:
                    raise CirlocError(
                        f"{key}: {tag.address} and {owners[tag.id]} both have the id {tag.id}; "
                        "give one of these tags another address"
                    )

    def _check_heights(self) -> None:
        floor_m, ceiling_m = self.z_range_m
        if self.floor_m is not None or self.ceiling_m is not None:
            require(
                0 < ceiling_m - floor_m <= MAX_Z_RANGE_M,
                "floor_m" if self.ceiling_m is None else "ceiling_m",
                f"the ceiling, at {ceiling_m:g} m, must be above the floor, at {floor_m:g} m, "
                f"by {MAX_Z_RANGE_M:g} m at most; give floor_m and ceiling_m as z in metres",
            )
        # A limit that is only assumed may be passed, but not by as much as a wrong unit would.
        lowest_m = floor_m - (HALL_HEIGHT_M if self.floor_m is None else 0)
        highest_m = ceiling_m + (HALL_HEIGHT_M if self.ceiling_m is None else 0)
        for index, tag in enumerate(self.tags):
            if tag.height_m is not None and not lowest_m <= tag.height_m <= highest_m:
                raise CirlocError(
                    f"tags[{index}].height_m: {tag.height_m:g} m is not between the floor, at "
                    f"{floor_m:g} m, and the ceiling, at {ceiling_m:g} m; give the tag's z in "
                    "metres, or set floor_m and ceiling_m"
                )

    @property
    def z_range_m(self) -> tuple[float, float]:
        """The floor and the ceiling: the lowest and the highest z that a tag can have.

        What the site file does not give is assumed. The floor is at 0, unless a receiver is at or
        below 0: then the origin is not on the floor, and tags may be a hall's height further down.
        The ceiling is at the highest receiver.
        """
        receivers_m = [each.position[2] for each in self.receivers if each.position is not None]
        floor_m, ceiling_m = self.floor_m, self.ceiling_m
        if floor_m is None:
            floor_m = 0.0 if all(z > 0 for z in receivers_m) else min(receivers_m) - HALL_HEIGHT_M
        if ceiling_m is None:
            highest_m = max(receivers_m, default=floor_m + HALL_HEIGHT_M)
            ceiling_m = max(highest_m, floor_m + HEADROOM_M)
        return floor_m, ceiling_m

    @property
    def tag_names(self) -> dict[int, str]:
        """By id, for the tags that have a name."""
        return {tag.id: tag.name for tag in self.tags if tag.name is not None}

    @property
    def tag_groups(self) -> dict[int, str]:
        """By id, for the tags that are in a group."""
        return {tag.id: tag.group for tag in self.tags if tag.group is not None}

    @property
    def tag_addresses(self) -> dict[int, str]:
        """By id, for the tags and reference tags that are listed by their address."""
        listed: tuple[ReferenceTag | Tag, ...] = (*self.reference_tags, *self.tags)
        return {tag.id: tag.address for tag in listed if tag.address}

    @property
    def names(self) -> tuple[str, ...]:
        """The receivers' names, in the order of every [receiver] axis of this site."""
        return tuple(receiver.name for receiver in self.receivers)

    @property
    def positions(self) -> NDArray[np.float64] | None:
        """[receiver, 3] in metres, or None where the coordinates are unknown."""
        if self.receivers[0].position is None:
            return None
        return np.array([receiver.position for receiver in self.receivers])

    def index(self, receiver: str) -> int:
        if receiver not in self.names:
            raise CirlocError(f"unknown receiver {receiver!r}; the site has {listed(self.names)}")
        return self.names.index(receiver)

    def tag_id(self, text: str) -> int:
        """The id of the tag that `text` names, or gives in decimal, as 0x... or by its address."""
        named = {name: tag for tag, name in self.tag_names.items()}
        if text in named:
            return named[text]
        if re.fullmatch(r"[0-9]{1,10}|0[xX][0-9a-fA-F]{1,8}", text):
            number = int(text, 16 if "x" in text.lower() else 10)
            if number <= MAX_TAG_ID:
                return number
        with suppress(CirlocError):
            return tag_addresses.tag_id(text)
        raise CirlocError(
            f"{text!r} is neither a tag's name in the site, nor an id of 32 bits, nor an address"
        )


class TagHeights:
    """The heights that a site gives its tags. Build it once, and call it for each batch."""

    def __init__(self, site: Site) -> None:
        known = sorted((tag.id, tag.height_m) for tag in site.tags if tag.height_m is not None)
        # A last entry above every id keeps each search inside the arrays.
        ids, heights_m = zip(*known, (MAX_TAG_ID + 1, math.nan), strict=True)
        self._ids, self._heights_m = np.array(ids, np.int64), np.array(heights_m, np.float32)

    def __call__(self, tag: NDArray[np.uint32]) -> NDArray[np.float32]:
        """The z of each of the [burst] tags in metres, or NaN where it is not known."""
        place = self._ids.searchsorted(tag)
        return np.where(self._ids[place] == tag, self._heights_m[place], np.float32(np.nan))


def listed(names: Sequence[str]) -> str:
    """For a message, which a large site's receivers must not swamp."""
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(names[:MOST_LISTED]) + more


def _require_unique(key: str, attribute: str, values: Iterable[object]) -> None:
    for value, count in Counter(values).items():
        require(count == 1, key, f"the {attribute} {value!r} is given {count} times")


def _require_address(key: str, text: str | None) -> None:
    try:
        host = "localhost" if text is None else Address.parse(text).host
    except CirlocError as error:
        raise CirlocError(f"{key}: {error}") from error
    require(is_host(host), key, f"{host!r} is not a host name or an IP address")


def read_site(path: Path) -> Site:
    return schema.read(Site, path, "toml")
