"""A floor plan of a survey's coverage, as SVG."""

import numpy as np

from cirloc_shared.site import Site
from cirloc_training.charts import floor_chart
from cirloc_training.survey.track import Floats

WIDTH_IN = 9
SHADES = ("#fde9a9", "#9bd6b0", "#3fa7b8", "#1f5f9e")  # from 1, 10, 100 and 1,000 bursts


def cells(position: Floats) -> tuple[float, Floats, Floats]:
    """The side of a cell in metres, and each surveyed cell's [cell, 2] corner and burst count."""
    side_m = 0.5 * max(1, np.ceil(np.ptp(position[:, :2], axis=0).max() / 100))
    index = np.floor(position[:, :2] / side_m)
    corner, count = np.unique(index[:, 0] + 1j * index[:, 1], return_counts=True)
    return float(side_m), np.column_stack([corner.real, corner.imag]) * side_m, count.astype(float)


def coverage_svg(site: Site, position: Floats) -> str:
    """Bursts in each cell, among the receivers and obstacles. `position` is [burst, 3]."""
    side_m, corners, counts = cells(position)
    shade = np.minimum(np.log10(counts).astype(int), len(SHADES) - 1)
    key = {f"{10**i:,} or more": colour for i, colour in enumerate(SHADES)}
    title = f"{site.name}: {len(position):,} labelled bursts, in cells of {side_m:g} x {side_m:g} m"
    return floor_chart(site, corners, side_m, shade, key, WIDTH_IN, title)
