"""Where the simulated tags are, which way they face, and when they send."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.recording import Labels
from cirloc_shared.schema import require
from cirloc_training.simulator.roaming import NO_ROOM, Routes, footprints
from cirloc_training.simulator.scene import Scene

Doubles = NDArray[np.float64]

SWING_PERIOD_M = 7.3
"""A tag's height goes up and down once in this much track."""
TROLLEY_PIECES = 100_000
"""A trolley's way there and back is cut into this many pieces, each free or blocked."""


class Tracks:
    """The tags of a scene. They send in turn, and their ids start at 1."""

    def __init__(self, scene: Scene, seed: int) -> None:
        self._scene, self._seed, track = scene, seed, scene.track
        self._low, self._high = scene.area
        self._line_m = self._high[1] - self._low[1]
        self._gap_m = (self._high[0] - self._low[0]) / max(1, track.segments - 1)
        self._length_m = covered_m = track.segments * (self._line_m + self._gap_m) - self._gap_m
        if track.kind == "trolley":
            self._piece_m = 2 * self._length_m / TROLLEY_PIECES
            self._free_m = self._free_pieces()
            covered_m = len(self._free_m) * self._piece_m / 2 * track.tags
        self._rate_hz = track.rate_hz or min(2000, track.bursts * track.speed_m_per_s / covered_m)
        if track.kind == "roam":
            self._routes = Routes(scene, track.bursts / (self._rate_hz * track.tags), seed)

    def at(self, rows: NDArray[np.int64]) -> tuple[Labels, Doubles]:
        """The true labels of the bursts in `rows`, and the tags' headings in radians."""
        track = self._scene.track
        tag, time_s = rows % track.tags, rows / (self._rate_hz * track.tags)
        segment = rows * track.segments // track.bursts
        ids = (tag + 1).astype(np.uint32)
        if track.kind == "roam":
            position, heading = self._routes.at(tag, time_s)
            return Labels(time_s, ids, position, segment), heading
        gone_m = time_s * track.speed_m_per_s
        if track.kind == "trolley":
            # All tags ride on it. It records nothing while it is taken round an obstacle.
            piece, part_m = np.divmod(gone_m, self._piece_m)
            lap, piece = np.divmod(piece.astype(np.int64), len(self._free_m))
            gone_m = 2 * self._length_m * lap + self._free_m[piece] + part_m
            time_s = (gone_m - self._free_m[0]) / track.speed_m_per_s
        else:
            gone_m += tag * self._length_m / track.tags
        if track.kind == "wander":
            ground, further = self._wander(gone_m, tag), self._wander(gone_m + 0.01, tag)
        else:
            (ground, segment), further = self._meander(gone_m), self._meander(gone_m + 0.01)[0]
        z = track.height_m + track.height_swing_m * np.sin(2 * np.pi * gone_m / SWING_PERIOD_M)
        position = np.column_stack([ground, self._scene.origin_m[2] + z])
        dx, dy = (further - ground).T
        return Labels(time_s, ids, position, segment), np.arctan2(dy, dx)

    def _meander(self, gone_m: Doubles) -> tuple[Doubles, NDArray[np.int64]]:
        """[burst, 2] places on lines along y, there and back, and the [burst] line of each."""
        forward_m = self._length_m - np.abs(gone_m % (2 * self._length_m) - self._length_m)
        line, along = np.divmod(forward_m, self._line_m + self._gap_m)
        x = self._low[0] + line * self._gap_m + np.maximum(along - self._line_m, 0)
        along = np.minimum(along, self._line_m)
        y = np.where(line % 2, self._high[1] - along, self._low[1] + along)
        return np.column_stack([x, y]), line.astype(np.int64)

    def _wander(self, gone_m: Doubles, tag: NDArray[np.int64]) -> Doubles:
        """[burst, 2] places on Lissajous figures: smooth, and no two tags have the same."""
        random, span = np.random.default_rng(self._seed), self._high - self._low
        pace, phase = random.random((2, self._scene.track.tags, 2))[:, tag]
        angle = gone_m[:, None] * (0.7 + 0.6 * pace) * 2 / span + 2 * np.pi * phase
        ground: Doubles = self._low + span * (1 + np.sin(angle)) / 2
        return ground

    def _free_pieces(self) -> Doubles:
        """Where along the meander each piece begins that no obstacle stands on."""
        scene, start_m = self._scene, np.arange(TROLLEY_PIECES) * self._piece_m
        x, y = self._meander(start_m + self._piece_m / 2)[0].T
        free, floor_m = np.ones(TROLLEY_PIECES, np.bool_), scene.origin_m[2]
        top_m = floor_m + scene.track.height_m + scene.track.height_swing_m
        for low, high in footprints(scene):
            if low[2] < top_m and high[2] > floor_m:
                free &= (x < low[0]) | (x > high[0]) | (y < low[1]) | (y > high[1])
        require(free.any(), "track.area", NO_ROOM)
        return np.compress(free, start_m)
