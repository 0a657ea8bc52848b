"""Notices an area where tags no longer fit the model, as after a rack has been moved."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import SURVEY_CELL_M, Manifest
from cirloc_shared.columns import Fixes
from cirloc_shared.status import Alarm

WORSE = 2.0
"""A burst fits badly if its radius is so many times the survey's median in its cell."""
ALARM_SHARE, CLEAR_SHARE = 0.5, 0.3
SPOTS, LEAST_SPOTS = 8, 24
"""Each of a cell's 8 x 8 spots votes with its latest burst, so a parked tag has little say."""
MOST_WAITING = 4096


class Misfit:
    def __init__(self, manifest: Manifest) -> None:
        cells = np.array(manifest.survey_radius_m).reshape(-1, 3)
        self._cells = cells[np.argsort(_key(cells))]
        self._keys = _key(self._cells)
        self._verdict = np.zeros((len(cells), SPOTS, SPOTS), np.int8)  # 1 bad, -1 good, 0 unseen
        self._raised = np.zeros(len(cells), bool)
        self._waiting: list[tuple[NDArray[np.float32], NDArray[np.float32]]] = []
        self._count = 0

    def observe(self, tag: NDArray[np.uint32], fixes: Fixes) -> None:
        """Take in located bursts."""
        if self._count < MOST_WAITING and len(self._keys):
            self._waiting.append((fixes.position, fixes.radius_m))
            self._count += len(fixes)

    def update(self, working: float = 1.0) -> None:
        """`working` is the share of the receivers that worked; with fewer, any radius is larger."""
        waiting, self._waiting, self._count = self._waiting, [], 0
        if not waiting or working < 0.5:
            return
        position, radius_m = (np.concatenate(c) for c in zip(*waiting, strict=True))
        radius_m = radius_m * working**1.5
        key = _key(position)
        cell = np.minimum(self._keys.searchsorted(key), len(self._keys) - 1)
        known = self._keys[cell] == key
        cell, inside = cell[known], position[known, :2] / SURVEY_CELL_M % 1
        x, y = np.minimum(inside * SPOTS, SPOTS - 1).astype(np.intp).T
        self._verdict[cell, x, y] = np.where(radius_m[known] > WORSE * self._cells[cell, 2], 1, -1)
        seen, bad = (self._verdict != 0).sum(axis=(1, 2)), (self._verdict > 0).sum(axis=(1, 2))
        limit = np.where(self._raised, CLEAR_SHARE, ALARM_SHARE)
        self._raised = (seen >= LEAST_SPOTS) & (bad > limit * seen)

    def alarms(self) -> Iterator[Alarm]:
        for x, y, _ in self._cells[self._raised]:
            place = f"x = {x:g} m, y = {y:g} m"
            yield Alarm(
                "area", place, f"tags near {place} no longer fit the model; survey there again"
            )


def _key(position: NDArray[np.floating]) -> NDArray[np.int64]:
    cell = np.floor(position[:, :2] / SURVEY_CELL_M).astype(np.int64)
    return (cell[:, 0] << 32) + cell[:, 1]
