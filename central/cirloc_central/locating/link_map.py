"""A map of where each receiver's links were poor when the model was trained.

Obstacles cast shadows that stay as long as they do, whatever tags pass through them. So the map
is a picture of the hall, against which `misfit` holds the live bursts.

In a manifest, each receiver has rows of text, as in "3 -1 0027.9". That row begins at square 3 in
x and -1 in y, and has a character for each square along x: 0 for good links to 9 for poor ones, or
a dot for too few.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import SURVEY_CELL_M, Manifest
from cirloc_shared.columns import Fixes, LinkFits
from cirloc_shared.errors import CirlocError

Integers = NDArray[np.int64]

POOR = 2.0
"""A link whose error is so many times that of its burst's better links is half poor."""
FULL_VISIT = 3
"""A tag's bursts in a square count for at most this many, so parking gives it no more say."""
LAYER_M = 1.0
"""The map is for tags this near the usual height. A fork or a mezzanine has other shadows."""
LEVELS = 9
LONGEST_GAP = 8  # in squares; a longer one begins a new row
_ROW = re.compile(r"(-?\d{1,6}) (-?\d{1,6}) ([0-9.]{1,100000})", re.ASCII)

# A square's number is y * Y_STEP + x, and a link's is square * RECEIVER_STEP + receiver.
Y_STEP, RECEIVER_STEP = 1 << 22, 1 << 15


def square_of(position: NDArray[np.floating]) -> Integers:
    """The number of the square that each of [point, 2 or more] lies in."""
    x, y = np.floor(position[:, :2] / SURVEY_CELL_M).astype(np.int64).T
    return np.asarray(y * Y_STEP + x)


def square_indices(square: Integers) -> Integers:
    """[square, 2]: how many squares each is from the origin, in x and y."""
    y = (square + Y_STEP // 2) // Y_STEP
    return np.column_stack([square - y * Y_STEP, y])


def poorness(links: LinkFits) -> NDArray[np.float32]:
    """[burst, slot], from 0 to 1; NaN in an empty slot.

    A link's size is its expected error and its residual together. It is compared with the others
    of its burst, which takes out the radio's bandwidth and a tag that is weak in all directions.
    """
    size_m2 = np.where(links.weight > 0, links.early_m**2 + links.residual_m**2 + 1e-12, np.nan)
    heard = np.count_nonzero(links.weight > 0, axis=1, keepdims=True)
    better_m2 = heard / (np.nansum(1 / size_m2, axis=1, keepdims=True) + 1e-12)
    return np.asarray(size_m2 / (size_m2 + POOR**2 * better_m2), np.float32)


def at_usual_height(fixes: Fixes, usual_m: float) -> NDArray[np.bool_]:
    """[burst], true where the map holds for the tag."""
    return np.asarray(np.abs(fixes.position[:, 2] - usual_m) <= LAYER_M)


def draw_link_map(
    manifest: Manifest, tag: NDArray[np.uint32], fixes: Fixes
) -> dict[str, tuple[str, ...]]:
    """`Manifest.link_map`, from the bursts that the model was trained on."""
    mapped = fixes.located & at_usual_height(fixes, manifest.usual_height_m)
    names, tag, fixes = manifest.site.names, tag[mapped], fixes[mapped]
    poor = poorness(fixes.links)
    burst, slot = np.nonzero(~np.isnan(poor))
    link = square_of(fixes.position)[burst] * RECEIVER_STEP + fixes.links.receiver[burst, slot]
    links, link = np.unique(link, return_inverse=True)
    _, visit, count = np.unique(link << 32 | tag[burst], return_inverse=True, return_counts=True)
    weight = (np.minimum(count, FULL_VISIT) / count)[visit]
    total = np.bincount(link, weight)
    level = np.rint(LEVELS * np.bincount(link, weight * poor[burst, slot]) / total).astype(int)
    square, receiver = np.divmod(links, RECEIVER_STEP)
    known = total > FULL_VISIT - 0.5
    return {
        names[index]: _rows(square[own := known & (receiver == index)], level[own])
        for index in np.unique(receiver[known])
    }


def _rows(square: Integers, level: Integers) -> tuple[str, ...]:
    rows = []
    for run in np.split(np.arange(len(square)), np.flatnonzero(np.diff(square) > LONGEST_GAP) + 1):
        along = square[run] - square[run[0]]
        text = np.full(along[-1] + 1, ord("."), np.uint8)
        text[along] = ord("0") + level[run]
        x, y = square_indices(square[run[:1]])[0]
        rows.append(f"{x} {y} {text.tobytes().decode()}")
    return tuple(rows)


def read_link_map(
    names: Sequence[str], link_map: Mapping[str, Sequence[str]]
) -> tuple[Integers, NDArray[np.float64]]:
    """The numbers of the links that the map knows, in order, and their poorness."""
    links, levels = [np.empty(0, np.int64)], [np.empty(0)]
    for receiver, name in enumerate(names):
        for row in link_map.get(name, ()):
            if not (found := _ROW.fullmatch(row)):
                raise CirlocError(
                    f"the bundle is damaged: link_map.{name} has the row {row[:40]!r}"
                )
            text = np.frombuffer(found[3].encode(), np.uint8)
            along = np.flatnonzero(text != ord("."))
            links.append(
                (int(found[2]) * Y_STEP + int(found[1]) + along) * RECEIVER_STEP + receiver
            )
            levels.append((text[along] - ord("0")) / LEVELS)
    link, first = np.unique(np.concatenate(links), return_index=True)
    return link, np.concatenate(levels)[first]
