"""The zones and floors of a site file."""

import unicodedata
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.schema import OMIT_DEFAULT, require, require_name

Pair = tuple[float, float]

MAX_CORNERS = 256
MAX_COORDINATE_M = 1e7


@dataclass(frozen=True, slots=True)
class Zone:
    """An area that tags enter and leave."""

    name: str
    polygon: tuple[Pair, ...]  # x and y of its corners, either way round
    z: Pair | None = field(default=None, metadata=OMIT_DEFAULT)  # from, to; any height by default
    groups: tuple[str, ...] = field(default=(), metadata=OMIT_DEFAULT)  # all tags by default

    def __post_init__(self) -> None:
        require_name("name", self.name)
        object.__setattr__(self, "groups", tuple(map(group_name, self.groups)))
        _require_z(self.z)
        count = len(self.polygon)
        require(3 <= count <= MAX_CORNERS, "polygon", f"{count} corners, not 3 to {MAX_CORNERS}")
        corners = np.array(self.polygon)
        near = np.abs(corners).max() <= MAX_COORDINATE_M
        require(near, "polygon", f"a corner is over {MAX_COORDINATE_M:g} m from the origin")
        left = _left_of_edges(corners)
        require(np.abs(left).max() > 1e-6, "polygon", "its corners lie on one line")
        # Two edges cross if each has the ends of the other on different sides.
        parts = left * np.roll(left, -1, axis=1) < -1e-12
        require(
            not (parts & parts.T).any(),
            "polygon",
            "its edges cross; list the corners in their order around the zone",
        )


@dataclass(frozen=True, slots=True)
class Floor:
    """A range of heights that the map shows by itself, perhaps over a drawing."""

    name: str
    z: Pair | None = field(default=None, metadata=OMIT_DEFAULT)  # from, to; any height by default
    plan: str | None = field(default=None, metadata=OMIT_DEFAULT)  # relative to the site file
    # x and y of the plan's lower left corner, and of its upper right one
    corners: tuple[Pair, Pair] | None = field(default=None, metadata=OMIT_DEFAULT)

    def __post_init__(self) -> None:
        require_name("name", self.name)
        _require_z(self.z)
        if self.plan is not None:
            known = self.plan.lower().endswith((".png", ".svg")) and self.plan.isprintable()
            require(known, "plan", f"{self.plan!r:.80} must name a .png or an .svg file")
            require(self.corners, "corners", "this key is missing; it says where the plan lies")
        if self.corners:
            (left, bottom), (right, top) = self.corners
            problem = "give the lower left corner, and then the upper right one"
            require(left < right and bottom < top, "corners", problem)


def group_name(text: str) -> str:
    """Editors store a letter with an accent in either of two ways, which must be one group."""
    return unicodedata.normalize("NFC", text)


def _require_z(z: Pair | None) -> None:
    require(z is None or z[0] < z[1], "z", "give the lowest z, and then a higher one")


def _left_of_edges(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    """[edge, corner], positive where the corner is on the left of the edge's line."""
    along, to = np.roll(corners, -1, axis=0) - corners, corners - corners[:, None]
    return np.asarray(along[:, :1] * to[..., 1] - along[:, 1:] * to[..., 0])
