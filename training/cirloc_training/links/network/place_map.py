"""What a site has shown of each receiver's links to each place."""

import keras
import numpy as np
from keras import ops
from keras.initializers import RandomNormal

from cirloc_shared.geometry import Array
from cirloc_training.links.fits import Floats
from cirloc_training.links.network.layers import WIDTH

HALF_CELLS = 22
"""The map of a receiver reaches so many cells from it, each way."""
RINGS_A_CELL = 8
CHANNELS = 4
GAIN = 3.0
"""The optimizer moves all weights at one pace, and each cell is seldom in a batch."""

_SIDE, _RINGS = 2 * HALF_CELLS + 2, RINGS_A_CELL * HALF_CELLS + 2


class PlaceMap(keras.Layer):
    """For each receiver, learned values on a square grid about it, and on rings about it.

    The grid learns which places are in a shadow. The rings are finer: an echo off the floor makes
    the range error ripple with the distance. Both count only where a survey has been.
    """

    def __init__(self, receivers: int, cell_m: float) -> None:
        super().__init__(name="place_map")
        self._cell_m = cell_m
        self.grid = self.add_weight((receivers, _SIDE**2, CHANNELS), "zeros", name="own_grid")
        self.rings = self.add_weight((receivers, _RINGS, CHANNELS), "zeros", name="own_rings")
        self.mix = self.add_weight((1, WIDTH, 2 * CHANNELS), RandomNormal(0, 0.35), name="mix")
        shape = (receivers, _SIDE**2, 1)  # 1 at the corners of the covered cells
        self.covered = self.add_weight(shape, "zeros", trainable=False, name="own_covered")
        self.built = True

    def cover(self, receivers: Floats, surveyed: Floats) -> None:
        """Add the cells of the [burst, 3] `surveyed` places. `receivers` is [receiver, 3]."""
        covered = self.covered.numpy().reshape(-1, _SIDE, _SIDE)
        for nodes, receiver in zip(covered, receivers, strict=True):
            cell = np.floor((surveyed - receiver)[:, :2] / self._cell_m + HALF_CELLS).astype(int)
            x, y = cell[((cell >= 1) & (cell < _SIDE - 2)).all(axis=1)].T  # the rim stays empty
            nodes[x, y] = nodes[x + 1, y] = nodes[x, y + 1] = nodes[x + 1, y + 1] = 1
        self.covered.assign(covered.reshape(self.covered.shape))

    def look_up(
        self, page: Array, east_m: Array, north_m: Array, distance_m: Array
    ) -> tuple[Array, Array]:
        """The values [slot, WIDTH, burst] for tags so far from the receivers, and if they count.

        The latter falls from 1 to 0 within half a cell outside the survey. It is [slot, 1, burst],
        like the arguments. `page` is 1 plus the receiver's index, or 0 if it has no map.
        """
        index = ops.relu(page - 1)
        x, across = _cell(east_m / self._cell_m + HALF_CELLS, _SIDE)
        y, up = _cell(north_m / self._cell_m + HALF_CELLS, _SIDE)
        corner = (index * _SIDE + x) * _SIDE + y
        table = ops.concatenate([self.grid, self.covered], axis=2)
        west, east = (_between(table, corner + step, up) for step in (0, _SIDE))
        on_grid, covered = ops.split(west + (east - west) * across, [CHANNELS], axis=1)
        counts = ops.relu(2 * covered - 1) * ops.minimum(page, 1)
        ring, out = _cell(distance_m * (RINGS_A_CELL / self._cell_m), _RINGS)
        values = ops.concatenate([on_grid, _between(self.rings, index * _RINGS + ring, out)], 1)
        return ops.matmul(self.mix, values * (GAIN * counts)), counts


def _cell(place: Array, nodes: int) -> tuple[Array, Array]:
    """The node before `place`, and how far on to the next one it lies."""
    place = ops.clip(place, 0, nodes - 1.5)
    node = ops.floor(place)
    return node, place - node


def _between(table: Array, row: Array, part: Array) -> Array:
    """[slot, channel, burst], `part` of the way from `row` of the flattened table to the next."""
    table = ops.reshape(table, (-1, table.shape[-1]))
    row = ops.clip(ops.cast(ops.squeeze(row, 1), "int32"), 0, table.shape[0] - 2)
    low, high = (ops.transpose(ops.take(table, row + i, axis=0), (0, 2, 1)) for i in (0, 1))
    return low + (high - low) * part
