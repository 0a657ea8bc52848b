"""A floor plan of a survey's coverage, as SVG."""

from html import escape

import numpy as np

from cirloc_shared.site import Site
from cirloc_training.survey.track import Floats

WIDTH_PX, MARGIN_PX = 900, 50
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
    marks = [(r.position, r.name) for r in site.receivers if r.position]
    others = [*(p for p, _ in marks), *(corner for box in site.obstacles for corner in box)]
    points = np.vstack([corners, corners + side_m, *(point[:2] for point in others)])
    low, high = points.min(axis=0), points.max(axis=0)
    scale = (WIDTH_PX - 2 * MARGIN_PX) / (high - low).max()
    height = (high - low)[1] * scale + 2 * MARGIN_PX + 30

    def at(x: float, y: float) -> tuple[float, float]:
        return MARGIN_PX + (x - low[0]) * scale, MARGIN_PX + (high[1] - y) * scale

    def box(left: float, top: float, width: float, height: float, fill: str) -> str:
        size = f'width="{width:.1f}" height="{height:.1f}"'
        return f'<rect x="{left:.1f}" y="{top:.1f}" {size} fill="{fill}"/>'

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        printable = escape("".join(filter(str.isprintable, words)))
        return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{printable}</text>'

    parts = [box(0, 0, WIDTH_PX, height, "white")]
    step_m = 5 * 10 ** np.floor(np.log10((high - low).max() / 15))
    for x in np.arange(np.ceil(low[0] / step_m), high[0] / step_m) * step_m + 0.0:
        parts += [
            box(at(x, 0)[0], 35, 1, height - 85, "#eee"),
            text(at(x, 0)[0], height - 36, f"{x:g}"),
        ]
    for y in np.arange(np.ceil(low[1] / step_m), high[1] / step_m) * step_m + 0.0:
        parts += [
            box(35, at(0, y)[1], WIDTH_PX - 70, 1, "#eee"),
            text(30, at(0, y)[1] + 4, f"{y:g}", "end"),
        ]
    for (left, bottom, _), (right, top, _) in (np.sort(each, axis=0) for each in site.obstacles):
        parts.append(box(*at(left, top), (right - left) * scale, (top - bottom) * scale, "#ccc"))
    for (x, y), count in zip(corners, counts, strict=True):
        shade = SHADES[min(int(np.log10(count)), len(SHADES) - 1)]
        parts.append(box(*at(x, y + side_m), side_m * scale, side_m * scale, shade))
    for point, name in marks:
        x, y = at(*point[:2])
        parts += [f'<path d="M{x:.1f} {y - 6:.1f}l6 10h-12z"/>', text(x, y - 10, name)]
    parts.append(text(MARGIN_PX, 20, f"{site.name}: {len(position):,} labelled bursts", "start"))
    parts.append(text(MARGIN_PX, height - 10, f"Bursts in {side_m:g} x {side_m:g} m:", "start"))
    for i, shade in enumerate(SHADES):
        x = 220 + 130 * i
        parts += [
            box(x, height - 21, 13, 13, shade),
            text(x + 18, height - 10, f"{10**i:,} or more", "start"),
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH_PX} {height:.0f}" '
        f'font-family="sans-serif" font-size="12" shape-rendering="crispEdges">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
