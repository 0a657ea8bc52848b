"""The labelled recordings of one training run, and what they say of the site."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Labels, Measurements, Recording
from cirloc_shared.site import Point
from cirloc_training.card import Frame
from cirloc_training.splits import Rows, Split, split

FLAT_M = 0.3
"""A survey whose height varies by less than this gives a model that assumes z."""
LANDMARKS = 64
MAX_COORDINATE_M = 10_000
"""Up to here, the float32 of a position resolves a millimetre."""


@dataclass(frozen=True, slots=True)
class Labelled:
    recordings: Sequence[Recording]
    splits: Sequence[Split]

    @classmethod
    def of(
        cls, recordings: Sequence[Recording], holdout: str | None, validation: tuple[float, float]
    ) -> "Labelled":
        """`validation` is the length in metres of the validation stretches, and their share."""
        length_m, share = validation
        splits = [split(each, holdout, share, length_m) for each in recordings]
        return cls(recordings, splits)

    def rows(self, *parts: str) -> list[Rows]:
        """For each recording, the rows of these fields of `Split`."""
        return [np.sort(np.concatenate([getattr(s, p) for p in parts])) for s in self.splits]

    def chunks(self, rows: Sequence[Rows]) -> Iterator[tuple[Measurements, Labels]]:
        for recording, own in zip(self.recordings, rows, strict=True):
            labels = recording.labels
            for at, bursts in recording.chunks(own):
                yield bursts, Labels(labels.time_s[at], labels.tag[at], recording.truth()[at])

    def positions(self) -> NDArray[np.float64]:
        """[burst, 3] of all that is not held out."""
        pairs = zip(self.recordings, self.rows("train", "validation"), strict=True)
        return np.concatenate([recording.truth()[rows] for recording, rows in pairs])

    def extent(self) -> tuple[tuple[Point, Point], float | None, Frame]:
        """The surveyed area's corners, its height unless that varies, and a frame around it."""
        position = self.positions()
        low, high = position.min(axis=0), position.max(axis=0)
        require_near_origin(position)
        size_m = max(float(position[:, :2].std(axis=0).max()), 1.0)
        frame = Frame(_point(position.mean(axis=0)), size_m)
        return (_point(low), _point(high)), known_height_m(position), frame


def require_near_origin(position: NDArray[np.float64]) -> None:
    if (reach_m := np.abs(position).max(initial=0)) > MAX_COORDINATE_M:
        raise CirlocError(
            f"a position is {reach_m:,.0f} m from the origin, over the limit of "
            f"{MAX_COORDINATE_M:,}; give positions in metres, in a frame near the site"
        )


def known_height_m(position: NDArray[np.float64]) -> float | None:
    """The z of [burst, 3] positions, or None if it varies."""
    low, z, high = np.percentile(position[:, 2], [1, 50, 99]).tolist()
    return float(z) if high - low < FLAT_M else None


def landmarks(places: NDArray[np.float64]) -> tuple[tuple[tuple[float, float], ...], float]:
    """A few of [place, 2] that are far apart, and how far a place can be from the nearest."""
    places = np.unique(places.round(1), axis=0)
    chosen: list[tuple[float, float]] = []
    gap = np.full(len(places), np.inf)
    while len(chosen) < LANDMARKS and gap.max() > 0:
        x, y = places[gap.argmax()].tolist()
        chosen.append((x, y))
        gap = np.minimum(gap, np.hypot(*(places - (x, y)).T))
    return tuple(chosen), float(gap.max())


def thinned(rows: Sequence[Rows], most: int) -> list[Rows]:
    """A random sample of about `most` of all the rows."""
    rng, share = np.random.default_rng(0), most / max(1, sum(map(len, rows)))
    return [own[rng.random(len(own)) < share] for own in rows]


def _point(values: NDArray[np.float64]) -> Point:
    x, y, z = values.tolist()
    return x, y, z
