"""The evaluation as one HTML page, with its charts as inline SVG and no script."""

from collections.abc import Iterator
from html import escape
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cirloc_training.evaluation.results import Evaluation, Result

LINES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333", "#8c6d31")
SHADES = ("#fde725", "#a0da39", "#4ac16d", "#1fa187", "#277f8e", "#365c8d", "#46327e", "#440154")
SHADE_FROM_M = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0)
REFUSED = "#e4002b"
MAP_CELLS = 80
WIDTH, HEIGHT, LEFT, BOTTOM, EDGE = 560, 340, 56, 44, 14
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1160px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin: 1.6em 0 .4em }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; text-align: right; white-space: nowrap;
         border-bottom: 1px solid #d9dee5 }
th:first-child, td:first-child { text-align: left; white-space: normal }
section { display: grid; gap: 0 2em;
          grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
figure { margin: 0 0 1em } svg { width: 100%; font-size: 12px; fill: #475262 }
.key span { margin-right: 1.2em; display: inline-block }
.key i { display: inline-block; width: .9em; height: .9em; margin-right: .35em }
.note { background: #fff4d6; padding: .4em .8em; margin: .5em 0 }
"""

Ticks = list[tuple[float, str]]


def report(evaluation: Evaluation) -> str:
    title = escape(f"cirloc evaluation of {evaluation.recording.name}")
    head, *rows = evaluation.table()
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in [("th", head), *(("td", row) for row in rows)]
    )
    results = list(zip(evaluation.results_and_tracks, cycle(LINES)))
    bounds = [f"under {SHADE_FROM_M[0]:g} m", *(f"from {low:g} m" for low in SHADE_FROM_M)]
    maps = [
        f"<figure><figcaption>{escape(result.name)}</figcaption>"
        f"{_floor_plan(evaluation, result)}</figure>"
        for result in evaluation.results_and_tracks
    ]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{STYLE}</style>
<h1>{title}</h1>
<p>{escape(evaluation.summary())} Errors are over the bursts that were located, and horizontal
unless they are named z.</p>
<table>{table}</table>
{"".join(f'<p class="note">{escape(note)}</p>' for note in evaluation.notes())}
<section>
<figure><h2>Error distribution</h2>{_distribution(results)}</figure>
<figure><h2>Error against receivers lost</h2>{_losses(results)}</figure>
</section>
{_key([(result.name, colour) for result, colour in results])}
<h2>Mean error by place</h2>
{_key([*zip(bounds, SHADES, strict=True), ("none located", REFUSED)])}
<section>{"".join(maps)}</section>
</html>
"""


def _key(entries: list[tuple[str, str]]) -> str:
    spans = (f'<span><i style="background:{c}"></i>{escape(text)}</span>' for text, c in entries)
    return f'<p class="key">{"".join(spans)}</p>'


def _distribution(results: list[tuple[Result, str]]) -> str:
    shares, lines = np.linspace(0.001, 0.999, 250), []
    for result, colour in results:
        errors = result.errors_m[np.isfinite(result.errors_m)]
        if len(errors):
            lines.append((_decades(np.quantile(errors, shares)), shares, colour))
    percent = [(i / 5, f"{i * 20}%") for i in range(6)]
    x_ticks = _decade_ticks([x for x, _, _ in lines])
    return _chart(lines, x_ticks, percent, "error, m", "share of the positions")


def _losses(results: list[tuple[Result, str]]) -> str:
    lines = [
        (
            np.array(list(result.mae_by_lost_m)),
            _decades(list(result.mae_by_lost_m.values())),
            colour,
        )
        for result, colour in results
        if result.mae_by_lost_m
    ]
    counts = sorted({0, 1, *(int(count) for x, _, _ in lines for count in x)})
    y_ticks = _decade_ticks([y for _, y, _ in lines])
    label = "receivers lost at random from each burst"
    return _chart(lines, [(n, str(n)) for n in counts], y_ticks, label, "mean error, m")


def _decades(metres: ArrayLike) -> NDArray[np.float64]:
    return np.log10(np.clip(np.asarray(metres, np.float64), 0.01, 100))


def _decade_ticks(values: list[NDArray[np.float64]]) -> Ticks:
    marks = np.array([0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100])
    every, at = np.concatenate(values or [np.zeros(1)]), np.log10(marks)
    low = min(np.searchsorted(at, every.min(), side="right") - 1, len(at) - 2)
    high = max(np.searchsorted(at, every.max()), low + 1)
    return [(at[i], f"{marks[i]:g}") for i in range(low, high + 1)]


def _chart(
    lines: list[tuple[NDArray[np.float64], NDArray[np.float64], str]],
    x_ticks: Ticks,
    y_ticks: Ticks,
    x_label: str,
    y_label: str,
) -> str:
    x_span, y_span = (x_ticks[0][0], x_ticks[-1][0]), (y_ticks[0][0], y_ticks[-1][0])
    across, up = (LEFT, WIDTH - EDGE), (HEIGHT - BOTTOM, EDGE)
    parts = []
    for value, text in x_ticks:
        x = np.interp(value, x_span, across)
        parts.append(f'<path d="M{x:.1f} {up[0]}V{up[1]}" stroke="#d9dee5"/>')
        parts.append(f'<text x="{x:.1f}" y="{up[0] + 16}" text-anchor="middle">{text}</text>')
    for value, text in y_ticks:
        y = np.interp(value, y_span, up)
        parts.append(f'<path d="M{across[0]} {y:.1f}H{across[1]}" stroke="#d9dee5"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{text}</text>')
    for xs, ys, colour in lines:
        pairs = zip(np.interp(xs, x_span, across), np.interp(ys, y_span, up), strict=True)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in pairs)
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{y_label} against {x_label}">'
        f'{"".join(parts)}<g text-anchor="middle">'
        f'<text x="{sum(across) / 2}" y="{HEIGHT - 8}">{x_label}</text>'
        f'<text transform="translate(12 {sum(up) / 2}) rotate(-90)">{y_label}</text></g></svg>'
    )


def _floor_plan(evaluation: Evaluation, result: Result) -> str:
    site, truth = evaluation.site, evaluation.truth[:, :2]
    receivers = np.empty((0, 2)) if site.positions is None else site.positions[:, :2]
    boxes = np.sort(np.reshape(site.obstacles, (-1, 2, 3))[..., :2], axis=1)
    points = np.concatenate([truth, receivers, boxes.reshape(-1, 2)])
    cell_m = max(np.ptp(points, axis=0).max(), 1.0) / MAP_CELLS
    low, high = points.min(axis=0) - 4 * cell_m, points.max(axis=0) + 5 * cell_m
    scale = WIDTH / max(high - low)
    height = (high[1] - low[1]) * scale

    def rectangle(corner: NDArray[np.float64], size: NDArray[np.float64], colour: str) -> str:
        (x, y), (w, h) = (corner - low) * scale, size * scale
        return (
            f'<rect x="{x:.1f}" y="{height - y - h:.1f}" width="{w:.1f}" height="{h:.1f}" '
            f'fill="{colour}"/>'
        )

    parts = [rectangle(low, high - low, "#f3f5f8")]
    parts += [rectangle(near, far - near, "#5b667526") for near, far in boxes]
    for cell, colour in _cells(np.rint((truth - low) / cell_m), result.errors_m):
        parts.append(rectangle(low + (cell - 0.5) * cell_m, np.full(2, cell_m), colour))
    for name, (x, y) in zip(site.names, (receivers - low) * scale, strict=False):
        parts.append(f'<circle cx="{x:.1f}" cy="{height - y:.1f}" r="4"/>')
        parts.append(
            f'<text x="{x:.1f}" y="{height - y - 8:.1f}" text-anchor="middle">{escape(name)}</text>'
        )
    bar_m = 10 ** np.floor(np.log10(cell_m * MAP_CELLS / 2))
    parts.append(f'<path d="M8 {height - 8:.1f}h{bar_m * scale:.1f}" stroke="#475262"/>')
    parts.append(f'<text x="{bar_m * scale + 14:.1f}" y="{height - 4:.1f}">{bar_m:g} m</text>')
    return (
        f'<svg viewBox="0 0 {WIDTH} {height:.0f}" role="img" aria-label="floor plan" '
        f'shape-rendering="crispEdges">{"".join(parts)}</svg>'
    )


def _cells(
    cell: NDArray[np.float64], errors_m: NDArray[np.float64]
) -> Iterator[tuple[NDArray[np.float64], str]]:
    """Each cell that [burst, 2] `cell` names, with the colour of its mean error."""
    _, first, which = np.unique(cell @ [1000, 1], return_index=True, return_inverse=True)
    located = np.bincount(which, np.isfinite(errors_m))
    means = np.bincount(which, np.nan_to_num(errors_m)) / np.maximum(located, 1)
    for place, count, shade in zip(
        cell[first], located, np.digitize(means, SHADE_FROM_M), strict=True
    ):
        yield place, SHADES[shade] if count else REFUSED
