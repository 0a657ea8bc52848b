"""Where the simulated tags are, and when they send."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.recording import Labels
from cirloc_training.simulator.scene import Scene

SWING_PERIOD_M = 7.3
"""A tag's height goes up and down once in this much track."""


def follow(scene: Scene, rows: NDArray[np.int64], seed: int) -> Labels:
    """The labels of the bursts in `rows`. The tags send in turn, and their ids start at 1."""
    track, (low, high) = scene.track, scene.area
    line_m = high[1] - low[1]
    gap_m = (high[0] - low[0]) / max(1, track.segments - 1)
    length_m = track.segments * (line_m + gap_m) - gap_m
    rate_hz = track.rate_hz or min(2000, track.bursts * track.speed_m_per_s / length_m)
    tag, time_s = rows % track.tags, rows / (rate_hz * track.tags)
    gone_m = time_s * track.speed_m_per_s + tag * length_m / track.tags
    if track.kind == "meander":
        line, along = np.divmod(
            length_m - np.abs(gone_m % (2 * length_m) - length_m), line_m + gap_m
        )
        x = low[0] + line * gap_m + np.maximum(along - line_m, 0)
        along = np.minimum(along, line_m)
        ground = np.column_stack([x, np.where(line % 2, high[1] - along, low[1] + along)])
        segment = line.astype(np.int64)
    else:
        # Lissajous figures: smooth, and no two tags have the same.
        pace, phase = np.random.default_rng(seed).random((2, track.tags, 2))[:, tag]
        angle = gone_m[:, None] * (0.7 + 0.6 * pace) * 2 / (high - low) + 2 * np.pi * phase
        ground = low + (high - low) * (1 + np.sin(angle)) / 2
        segment = rows * track.segments // track.bursts
    z = track.height_m + track.height_swing_m * np.sin(2 * np.pi * gone_m / SWING_PERIOD_M)
    return Labels(time_s, (tag + 1).astype(np.uint32), np.column_stack([ground, z]), segment)
