"""Follows each tag from burst to burst."""

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.ground_filter import GroundFilter
from cirloc_central.locating.height_filter import HeightFilter
from cirloc_central.locating.link_geometry import link_geometry
from cirloc_central.locating.track_rows import ROWS, TrackRows
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Fixes, Tracks

USUAL_HEIGHT_M = 1.3  # above the floor


class Tracker:
    """A track depends only on its tag's bursts so far, however they were cut into calls."""

    def __init__(self, manifest: Manifest) -> None:
        floor_m, ceiling_m = manifest.site.z_range_m
        usual_m = floor_m + USUAL_HEIGHT_M
        if manifest.area:  # a survey shows where tags can be, whatever the site file assumes
            low, high = manifest.area
            floor_m, ceiling_m = min(floor_m, low[2]), max(ceiling_m, high[2])
        self._rows, self._ground = TrackRows(), GroundFilter(ROWS)
        self._height = HeightFilter(ROWS, usual_m, (floor_m, ceiling_m))
        # Load the compiled loops now, so that the first burst does not wait for them.
        none = np.empty(0, np.float32)
        fixes = Fixes.without_links(none.reshape(0, 3), none, none, np.empty(0, np.uint8))
        self(np.empty(0, np.uint32), np.empty(0), fixes)

    def __call__(
        self, tag: NDArray[np.uint32], time_s: NDArray[np.float64], fixes: Fixes
    ) -> Tracks:
        """The track at each of these located bursts. Each tag's come in the order of time."""
        links = fixes.links
        position, radius_m, z_radius_m = _floats(fixes.position, fixes.radius_m, fixes.z_radius_m)
        slope, residual_m, early_m, late_m, weight = _floats(
            links.slope, links.residual_m, links.early_m, links.late_m, links.weight
        )
        row, gap_s = self._rows(np.array(tag, np.uint32), np.array(time_s, np.float64))
        shape, z_slope = link_geometry(slope, weight)
        out = np.empty_like(position), np.empty_like(position), np.empty_like(radius_m)
        self._ground(row, gap_s, position, radius_m, shape, out)
        z_links = z_slope, residual_m, early_m, late_m, weight
        self._height(row, gap_s, (position, radius_m, z_radius_m), z_links, out[:2])
        return Tracks(*out)


def _floats(*columns: NDArray[np.floating]) -> list[NDArray[np.float32]]:
    """Any other type or layout, or a read-only array, would have the loops compiled again."""
    return [
        np.array(column, np.float32, order="C")
        if not column.flags.carray
        else np.asarray(column, np.float32)
        for column in columns
    ]
