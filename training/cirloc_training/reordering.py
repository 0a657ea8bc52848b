"""Puts more rows than fit in memory into another order, by way of a temporary file."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Columns

C = TypeVar("C", bound=Columns)

BLOCK_ROWS = 32_768
"""About so many rows are in memory at a time."""


def reordered(parts: Iterable[C], new_place: NDArray[np.int64], folder: Path) -> Iterator[C]:
    """The rows of all `parts`, with row i moved to `new_place[i]`, which is a permutation.

    Each block that comes in is cut into one piece for each block that goes out, and the pieces
    wait in a file in `folder`. It has no name, so nothing but our own pickles is read from it.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        offsets: dict[int, list[int]] = defaultdict(list)  # of each outgoing block's pieces
        done = 0
        for block in _in_blocks(parts):
            place = new_place[done : done + len(block)]
            done += len(block)
            order = np.argsort(place)
            for rows in np.split(order, np.flatnonzero(np.diff(place[order] // BLOCK_ROWS)) + 1):
                offsets[place[rows[0]] // BLOCK_ROWS].append(file.tell())
                pickle.dump((place[rows], block[rows]), file)
        for outgoing in sorted(offsets):
            places, pieces = [], []
            for offset in offsets[outgoing]:
                file.seek(offset)
                place, piece = pickle.load(file)
                places.append(place)
                pieces.append(piece)
            yield pieces[0].concatenate(pieces)[np.argsort(np.concatenate(places))]


def _in_blocks(parts: Iterable[C]) -> Iterator[C]:
    """Small parts are joined, or their pieces could be single rows."""
    waiting: list[C] = []
    count = 0
    for part in parts:
        waiting.append(part)
        count += len(part)
        if count >= BLOCK_ROWS:
            yield part.concatenate(waiting)
            waiting, count = [], 0
    if count:
        yield waiting[0].concatenate(waiting)
