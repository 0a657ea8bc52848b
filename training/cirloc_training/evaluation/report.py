"""The evaluation as one HTML page, with its charts inside it and no script."""

from collections.abc import Iterator
from html import escape
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, PercentFormatter

from cirloc_training.charts import chart, floor_chart, svg
from cirloc_training.evaluation.results import Evaluation, Result

LINES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333", "#8c6d31")
SHADES = ("#fde725", "#a0da39", "#4ac16d", "#1fa187", "#277f8e", "#365c8d", "#46327e", "#440154")
SHADE_FROM_M = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0)
REFUSED = "#e4002b"
MAP_CELLS = 80
WIDTH_IN = 5.2  # its text can still be read on a phone
LEAST_M = 0.001  # a logarithmic axis has no 0
FAR_M = 100.0  # larger errors are counted under the chart, and a few of them run off its edge
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1160px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere; print-color-adjust: exact }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin: 1.6em 0 .4em; break-after: avoid }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
tr { border-bottom: 1px solid #d9dee5 }
th, td { padding: .3em .6em; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: normal }
section { display: grid; gap: 0 2em;
          grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
figure { margin: 0 0 1em; break-inside: avoid } svg { width: 100%; height: auto }
.note { background: #fff4d6; padding: .4em .8em; margin: .5em 0 }
@media print { body { font-size: 11px } section { grid-template-columns: 1fr 1fr } }
@media screen and (max-width: 860px) {
  tr { display: grid; grid-template-columns: repeat(auto-fill, minmax(80px, 1fr)); padding: .4em 0 }
  tr:first-child { display: none }
  td { padding: .1em 0; text-align: left }
  td:first-child { grid-column: 1 / -1; font-weight: 600 }
  td + td::before { content: attr(data-heading); display: block; color: #5b6675; font-size: 12px }
}
"""


def report(evaluation: Evaluation) -> str:
    title = escape(f"cirloc evaluation of {evaluation.recording.name}")
    maps = [
        f"<figure><figcaption>{escape(result.name)}</figcaption>"
        f"{_error_map(evaluation, result)}</figure>"
        for result in evaluation.results_and_tracks
    ]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{STYLE}</style>
<h1>{title}</h1>
<p>{escape(evaluation.summary())} Errors are over the bursts that were located, and horizontal
unless they are named z.</p>
{_table(*evaluation.table())}
{"".join(map(_note, evaluation.notes()))}
<section>
<figure><h2>Error distribution</h2>{_distribution(evaluation)}</figure>
<figure><h2>Error against receivers lost</h2>{_losses(evaluation)}</figure>
</section>
<h2>Mean error by place</h2>
<section>{"".join(maps)}</section>
</html>
"""


def _table(headings: list[str], *rows: list[str]) -> str:
    lines = ["".join(f"<th>{heading}</th>" for heading in headings)]
    for row in rows:
        cells = zip(headings, map(escape, row), strict=True)
        lines.append("".join(f'<td data-heading="{head}">{cell}</td>' for head, cell in cells))
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _styled(evaluation: Evaluation) -> Iterator[tuple[Result, dict[str, Any]]]:
    """Each result with the look of its line. A method's tracks are dashed, in its colour."""
    for method, colour in zip(evaluation.results, cycle(LINES)):
        for result, dashes in ((method, "-"), (method.tracked, "--")):
            if result:
                yield result, {"color": colour, "linestyle": dashes, "label": result.name}


def _distribution(evaluation: Evaluation) -> str:
    shares, notes, edge_m = np.linspace(0, 1, 1001), "", FAR_M
    with chart(WIDTH_IN, 3.2) as axes:
        for result, look in _styled(evaluation):
            errors_m = result.errors_m[np.isfinite(result.errors_m)]
            if len(errors_m):
                quantiles_m = np.quantile(errors_m, shares, method="inverted_cdf")
                axes.plot(np.maximum(quantiles_m, LEAST_M), shares, **look)
                edge_m = max(edge_m, 2 * np.quantile(errors_m, 0.95))
            if far := np.count_nonzero(errors_m > FAR_M):
                notes += _note(
                    f"{result.name} is over {FAR_M:g} m off in {far:,} of {len(errors_m):,} "
                    f"positions, by up to {errors_m.max():,.0f} m."
                )
        if not axes.lines:
            return _note("No burst was located.")
        axes.set(xscale="log", xlabel="error, m", ylabel="share of the positions")
        axes.set_xlim(right=min(axes.get_xlim()[1], edge_m))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _finished(axes, axes.xaxis) + notes


def _losses(evaluation: Evaluation) -> str:
    if (receivers := len(evaluation.site.receivers)) <= 4:
        return _note(f"No chart: it leaves each burst 4 receivers, and the site has {receivers}.")
    with chart(WIDTH_IN, 3.2) as axes:
        for result, look in _styled(evaluation):
            if curve := result.mae_by_lost_m:
                axes.plot(
                    list(curve), np.maximum(list(curve.values()), LEAST_M), marker="o", **look
                )
        if not axes.lines:
            return _note("No chart: it needs a method that locates single bursts, with no filter.")
        label = "receivers lost at random from each burst"
        axes.set(yscale="log", xlabel=label, ylabel="mean error, m")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        return _finished(axes, axes.yaxis)


def _finished(axes: Axes, metres: Axis) -> str:
    """With a legend, and with plain numbers on the logarithmic axis `metres`."""
    low, high = metres.get_view_interval()
    metres.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    metres.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.minorticks_off()
    return svg(axes, list(axes.lines))


def _error_map(evaluation: Evaluation, result: Result) -> str:
    site, truth = evaluation.site, evaluation.truth[:, :2]
    everything = truth if site.positions is None else np.vstack([truth, site.positions[:, :2]])
    side_m = max(np.ptp(everything, axis=0).max(), 1.0) / MAP_CELLS
    cells, which = np.unique(np.floor(truth / side_m), axis=0, return_inverse=True)
    located = np.bincount(which.ravel(), np.isfinite(result.errors_m))
    mean_m = np.bincount(which.ravel(), np.nan_to_num(result.errors_m)) / np.maximum(located, 1)
    shade = np.where(located, np.digitize(mean_m, SHADE_FROM_M), len(SHADES))
    bounds = [f"under {SHADE_FROM_M[0]:g} m", *(f"from {low:g} m" for low in SHADE_FROM_M)]
    key = dict(zip(bounds, SHADES, strict=True)) | {"none located": REFUSED}
    return floor_chart(site, cells * side_m, side_m, shade, key, WIDTH_IN)
