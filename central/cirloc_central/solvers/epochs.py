"""Pseudo-ranges in the frame that every solver works in.

Each epoch is centred on the anchors that it heard and scaled by their spread, and its median range
is taken off. This happens in float64, so no solver sees the origin, the offset or a missing anchor.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.calibration import nan_median
from cirloc_shared.columns import Columns

MAX_HEARD = 32
MARGIN_M = 5.0
"""How far a position may lie outside the anchors' box; one spread, if that is more."""
MIN_BREADTH = 0.01
MAX_RANGE = 8.0
"""Spreads from the median. No geometry explains more, and how much more tells nothing."""


@dataclass(frozen=True, slots=True)
class Epochs(Columns):
    """Lengths are in spreads. Heard anchors come first, and the others' entries are zero."""

    anchors: NDArray[np.float32]  # [epoch, anchor, 3]
    range: NDArray[np.float32]  # [epoch, anchor]
    heard: NDArray[np.float32]  # [epoch, anchor], 1 or 0
    height: NDArray[np.float32]  # [epoch], the tag's z where it is known, else 0
    known: NDArray[np.float32]  # [epoch], 1 where the height is known, else 0
    spread_m: NDArray[np.float32]  # [epoch], the anchors' RMS distance from their centre
    centre_m: NDArray[np.float64]  # [epoch, 3]

    @classmethod
    def of(
        cls,
        anchors_m: NDArray[np.float64],
        range_m: NDArray[np.float64],
        height_m: NDArray[np.float64],
        width: int,
    ) -> Self:
        """Frame [epoch, anchor] ranges and [epoch] heights, both NaN where unknown.

        `anchors_m` is [anchor, 3] or [epoch, anchor, 3]. The `width` shortest ranges are kept.
        """
        count = len(range_m)
        places = np.broadcast_to(anchors_m, (*range_m.shape, 3))
        order = np.argsort(range_m, axis=1)[:, :width]
        rows = np.arange(count)[:, None]
        kept, anchors = np.full((count, width), np.nan), np.zeros((count, width, 3))
        kept[:, : order.shape[1]] = range_m[rows, order]
        anchors[:, : order.shape[1]] = places[rows, order]
        heard = ~np.isnan(kept)
        share = heard / np.maximum(heard.sum(axis=1, keepdims=True), 1)
        centre = np.einsum("ea,eac->ec", share, anchors)
        anchors = (anchors - centre[:, None]) * heard[..., None]
        spread = np.maximum(np.sqrt(np.einsum("ea,eac,eac->e", share, anchors, anchors)), 1e-6)
        relative = np.where(heard, kept - nan_median(kept, 1)[:, None], 0)
        limit = MAX_RANGE * spread[:, None]
        known = ~np.isnan(height_m)
        height = np.where(known, (height_m - centre[:, 2]) / spread, 0)
        return cls(
            (anchors / spread[:, None, None]).astype(np.float32),
            (np.clip(relative, -limit, limit) / spread[:, None]).astype(np.float32),
            heard.astype(np.float32),
            np.clip(height, -MAX_RANGE, MAX_RANGE).astype(np.float32),
            known.astype(np.float32),
            spread.astype(np.float32),
            centre,
        )

    def inputs(self) -> dict[str, NDArray[np.float32]]:
        """What a network takes: `anchors` [epoch, 5, anchor] and `epoch` [epoch, 3, 1]."""
        anchors = np.stack([*np.moveaxis(self.anchors, 2, 0), self.range, self.heard], axis=1)
        epoch = np.stack([self.height, self.known, self.spread_m], axis=1)
        return {"anchors": anchors, "epoch": epoch[..., None]}

    def bounds(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The [epoch, 3] corners of the box that no position leaves."""
        margin = np.maximum(MARGIN_M / self.spread_m, 1)[:, None]
        anchors = np.ascontiguousarray(self.anchors.transpose(1, 0, 2))
        return anchors.min(axis=0) - margin, anchors.max(axis=0) + margin

    def in_line(self) -> NDArray[np.bool_]:
        """Where the anchors, seen from above, lie on a line, so that its two sides look alike."""
        x, y = self.anchors[..., 0], self.anchors[..., 1]
        xx, xy, yy = (np.einsum("ea,ea->e", a, b) for a, b in ((x, x), (x, y), (y, y)))
        across = (xx + yy - np.hypot(xx - yy, 2 * xy)) / 2
        return np.asarray(across <= MIN_BREADTH**2 * self.heard.sum(axis=1))

    def metres(self, position: NDArray[np.floating]) -> NDArray[np.float64]:
        """[epoch, 3] positions in the site's coordinates."""
        return np.asarray(self.centre_m + position * self.spread_m[:, None])
