"""Charts as SVG, drawn by matplotlib: their common style, and values on the site's floor."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray

from cirloc_shared.site import Site

MOST_NAMED = 40
"""The names of more receivers would hide the floor."""
_STYLE = {
    "svg.fonttype": "none",  # text stays text, so the viewer's fonts can show any script
    "svg.hashsalt": "cirloc",  # the same data gives the same file
    "text.parse_math": False,  # a name may hold a $
    "font.size": 10,
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab2bd",
    "axes.grid": True,
    "grid.color": "#e4e8ed",
    "legend.frameon": False,
}


@contextmanager
def chart(width_in: float, height_in: float) -> Iterator[Axes]:
    """Draw on the axes, and call `svg` before the block ends."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield Figure((width_in, height_in)).subplots()


def svg(axes: Axes, legend: Sequence[Artist], columns: int = 1) -> str:
    """The chart above its legend, as an `svg` element for a page or for a file of its own."""
    # Given like this, a label that begins with an underscore is not left out.
    labels = [_printable(str(entry.get_label())) for entry in legend]
    axes.legend(
        legend,
        [textwrap.fill(label, 50) for label in labels],
        ncols=columns,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.6,
    )
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", metadata=metadata, bbox_inches="tight")
    return "<svg" + text.getvalue().partition("<svg")[2]


def _printable(name: str) -> str:
    """XML cannot hold a control character."""
    return "".join(filter(str.isprintable, name))


def floor_chart(
    site: Site,
    corners: NDArray[np.float64],
    side_m: float,
    shade: NDArray[np.integer],
    key: Mapping[str, str],
    width_in: float,
    title: str = "",
) -> str:
    """Square cells among the site's receivers and obstacles.

    `corners` is [cell, 2], the lower left of each. `key` has a colour for each label, and `shade`
    is [cell], an index into it.
    """
    low = corners.min(axis=0)
    column, row = np.rint((corners - low) / side_m).astype(int).T
    image = np.zeros((row.max() + 1, column.max() + 1, 4))
    image[row, column] = to_rgba_array(list(key.values()))[shade]
    right, top = corners.max(axis=0) + side_m
    with chart(width_in, width_in) as axes:
        axes.use_sticky_edges = False
        extent = (low[0], right, low[1], top)
        axes.imshow(image, origin="lower", extent=extent, interpolation="none", zorder=2)
        for near, far in site.obstacles:
            axes.add_patch(Rectangle(near[:2], far[0] - near[0], far[1] - near[1], fc="#5b667533"))
        if (receivers := site.positions) is not None:
            axes.plot(*receivers[:, :2].T, "^", color="#1c2430", markersize=5, gid="receivers")
            for name, (x, y, _) in zip(site.names, receivers, strict=True):
                if len(receivers) <= MOST_NAMED:
                    axes.annotate(name, (x, y), (0, 5), textcoords="offset points", ha="center")
        axes.margins(0.06, 0.12)
        axes.autoscale()
        axes.set_aspect("equal", "datalim")
        axes.set_box_aspect(np.clip(axes.viewLim.height / axes.viewLim.width, 0.3, 1))
        axes.set(xlabel="x, m", ylabel="y, m", title=_printable(title))
        patches = [Patch(color=colour, label=label) for label, colour in key.items()]
        return svg(axes, patches, columns=int(width_in / 1.6))
