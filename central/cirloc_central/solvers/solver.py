"""One interface to all solvers: anchors and pseudo-ranges in, fixes out."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cirloc_central.solvers import METHODS, classical
from cirloc_central.solvers.epochs import MAX_HEARD, Epochs
from cirloc_shared.columns import HOPELESS_GEOMETRY, LOCATED, REFUSALS, TOO_FEW, Columns
from cirloc_shared.errors import CirlocError
from cirloc_shared.litert import Runner

MAX_ANCHORS = 5000
MAX_METRES = 1e12
BLOCK_RANGES = 16384
WIDTHS = (4, 6, 8, 12, 16, 24, MAX_HEARD)
"""Epochs are padded to one of these numbers of anchors, as each needs its own interpreters."""


@dataclass(frozen=True, slots=True)
class Solutions(Columns):
    """Like `Fixes`, but in float64, since anchors may be given in map coordinates."""

    position: NDArray[np.float64]  # [epoch, 3], metres; NaN where refused
    radius_m: NDArray[np.float64]  # [epoch], meant to hold the true x and y 95% of the time
    anchors: NDArray[np.int64]  # [epoch], how many were used
    refusal: NDArray[np.uint8]  # [epoch], an index into REFUSALS

    @property
    def reason(self) -> list[str]:
        """Why each epoch has no position; empty where it has one."""
        return [REFUSALS[index] for index in self.refusal.tolist()]


def shipped_weights(method: str) -> Path:
    return Path(__file__).with_name(f"{method}.tflite")


class Solver:
    """A method, ready for many calls. Use one in each thread.

    `scale_m` is the residual from which `huber` and `cauchy` give way. `weights` is a file from
    `cirloc train-solver`, or its content, to run in place of a shipped network.
    """

    def __init__(
        self,
        method: str = METHODS[0],
        scale_m: float | None = None,
        weights: Path | bytes | None = None,
    ) -> None:
        if method not in METHODS:
            raise CirlocError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
        if scale_m is not None and method not in ("huber", "cauchy"):
            raise CirlocError(f"{method} takes no scale; only huber and cauchy do")
        if scale_m is not None and not 1e-6 <= scale_m <= 1e6:
            raise CirlocError(f"the scale is {scale_m} m; it must be from 1e-6 to 1e6")
        if weights is not None and method in classical.SCHEDULES:
            raise CirlocError(f"{method} takes no weights; only the networks do")
        self.method, self._scale_m = method, scale_m
        self._origin = str(weights) if isinstance(weights, Path) else f"the network of {method}"
        if method not in classical.SCHEDULES:
            weights = weights or shipped_weights(method)
        self.network = weights.read_bytes() if isinstance(weights, Path) else weights or b""
        self._runners: dict[int, Runner] = {}

    def __call__(
        self, anchors_m: ArrayLike, range_m: ArrayLike, height_m: ArrayLike | None = None
    ) -> Solutions:
        """See `solve`."""
        anchors, ranges, height = _checked(anchors_m, range_m, height_m)
        count = len(ranges)
        used = np.minimum(np.sum(~np.isnan(ranges), axis=1), MAX_HEARD)
        refusal = np.where(used < 3 + np.isnan(height), TOO_FEW, LOCATED).astype(np.uint8)
        position, radius_m = np.full((count, 3), np.nan), np.full(count, np.nan)
        solvable, step = np.flatnonzero(refusal == LOCATED), BLOCK_RANGES // MAX_HEARD
        step = max(step, BLOCK_RANGES // ranges.shape[1] // step * step)
        for start in range(0, len(solvable), step):
            rows = solvable[start : start + step]
            width = WIDTHS[np.searchsorted(WIDTHS, used[rows].max())]
            places = anchors[rows] if anchors.ndim == 3 else anchors
            epochs = Epochs.of(places, ranges[rows], height[rows], width)
            point, radius = self._fit(epochs, width)
            bounded = np.clip(point, *epochs.bounds())
            position[rows] = epochs.metres(bounded)
            radius_m[rows] = (radius + np.hypot(*(point - bounded)[:, :2].T)) * epochs.spread_m
            hopeless = epochs.in_line() | ~np.isfinite(point.sum(axis=1) + radius)
            refusal[rows[hopeless]] = HOPELESS_GEOMETRY
        position[:, 2] = np.where(np.isnan(height), position[:, 2], height)
        position[refusal != LOCATED] = radius_m[refusal != LOCATED] = np.nan
        return Solutions(position, radius_m, used, refusal)

    def load(self, anchors: int) -> None:
        """Load now what epochs of up to `anchors` anchors need, so that no call has to."""
        if self.method not in classical.SCHEDULES:
            for width in WIDTHS[: np.searchsorted(WIDTHS, anchors) + 1]:
                self._runner(width)

    def _runner(self, width: int) -> Runner:
        if width not in self._runners:
            self._runners[width] = Runner(self.network, self._origin, width)
        return self._runners[width]

    def _fit(self, epochs: Epochs, width: int) -> tuple[classical.Floats, classical.Floats]:
        if self.method in classical.SCHEDULES:
            return classical.fit(epochs, self.method, self._scale_m)
        try:
            fix = self._runner(width)(**epochs.inputs())["fix"]
        except (KeyError, ValueError) as error:
            raise CirlocError(f"{self._origin} is not from `cirloc train-solver`") from error
        return fix[:, :3, 0], fix[:, 3, 0]


def solve(
    anchors_m: ArrayLike,
    range_m: ArrayLike,
    height_m: ArrayLike | None = None,
    method: str = METHODS[0],
    scale_m: float | None = None,
) -> Solutions:
    """Locate each epoch from its own pseudo-ranges, whose common offset is unknown.

    `anchors_m` is [anchor, 3] or [epoch, anchor, 3], with z upwards. `range_m` is [epoch, anchor],
    NaN where an anchor was not heard. `height_m`, a number or [epoch], is the tag's z if known.
    """
    return Solver(method, scale_m)(anchors_m, range_m, height_m)


def _checked(
    anchors_m: ArrayLike, range_m: ArrayLike, height_m: ArrayLike | None
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    try:
        anchors, height = np.asarray(anchors_m, float), np.asarray(height_m, float)
        ranges = np.atleast_2d(np.asarray(range_m, float))
    except (TypeError, ValueError) as error:
        raise CirlocError(
            f"anchors, ranges and height must be arrays of numbers: {error}"
        ) from error
    if ranges.ndim != 2 or anchors.shape not in ((ranges.shape[1], 3), (*ranges.shape, 3)):
        raise CirlocError(
            f"anchors of shape {list(anchors.shape)} and ranges of shape {list(ranges.shape)} "
            "are not [anchor, 3] and [epoch, anchor]"
        )
    if not 0 < ranges.shape[1] <= MAX_ANCHORS:
        raise CirlocError(f"there are {ranges.shape[1]:,} anchors, not 1 to {MAX_ANCHORS:,}")
    if height.shape not in ((), (len(ranges),)):
        raise CirlocError(f"height of shape {list(height.shape)} is not a number or [epoch]")
    if np.isnan(anchors).any():
        raise CirlocError("an anchor's coordinate is NaN")
    for name, values in (
        ("an anchor's coordinate", anchors),
        ("a range", ranges),
        ("a height", height),
    ):
        if (np.abs(values) > MAX_METRES).any():
            raise CirlocError(f"{name} is beyond {MAX_METRES:g} m, too large to resolve")
    return anchors, ranges, np.broadcast_to(height, len(ranges))
