"""The reference track: true positions by its own clock, moved into the site's frame."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

MAX_STRIDES = 1_000_000
SEGMENT_M = 10.0
MIN_SEGMENTS = 12
REST_M_PER_S = 0.1

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Track:
    time_s: Floats  # [row], rising
    position: Floats  # [row, 3], metres; NaN where the reference system had lost the tag
    max_gap_s: float
    segment: NDArray[np.int64] | None = None  # [row]
    jumps_s: tuple[float, ...] = ()  # when it leapt to another place, and stayed there

    @property
    def known(self) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(self.position[:, 0]))

    def without(self, rows: NDArray[np.bool_]) -> "Track":
        return replace(self, position=np.where(rows[:, None], np.nan, self.position))

    def rests(self, time_s: Floats) -> NDArray[np.bool_]:
        """[time], whether the tag hardly moves in the second before or in the second after."""
        before, now, after = (self.at(time_s + shift_s) for shift_s in (-1, 0, 1))
        way_m = np.fmin(*(np.linalg.norm(other - now, axis=1) for other in (before, after)))
        return np.asarray(way_m < REST_M_PER_S)

    def at(self, time_s: Floats) -> Floats:
        """[time, 3] positions; NaN in a gap, before the track's start and after its end."""
        row = self._row(time_s)
        share = (time_s - self.time_s[row]) / self._span_s[row]
        share[(share < 0) | (share > 1)] = np.nan
        before = self.position[row]
        position: Floats = before + share[:, None] * (self.position[row + 1] - before)
        return position

    def segments(self, time_s: Floats) -> NDArray[np.int64]:
        """The track's own segments at these times, or else equal stretches of its way."""
        if self.segment is not None:
            return self.segment[self._row(time_s)]
        marks_s = np.linspace(time_s.min(), time_s.max(), len(self._strides_m) + 1)
        way_m = np.append(0, np.cumsum(np.nan_to_num(steps_m(self.at(marks_s))) + 1e-9))
        count = max(MIN_SEGMENTS, round(way_m[-1] / SEGMENT_M))
        share = np.interp(time_s, marks_s, way_m) / way_m[-1]
        return np.asarray(np.minimum(share * count, count - 1), np.int64)

    @cached_property
    def speed_m_per_s(self) -> float:
        """A brisk speed of this track, however long it rests."""
        stride_s = np.ptp(self.time_s) / len(self._strides_m)
        strides_m = self._strides_m[~np.isnan(self._strides_m)]
        if (moving := strides_m > REST_M_PER_S * stride_s).any():
            strides_m = strides_m[moving]
        return float(np.quantile(strides_m, 0.9) / stride_s) if len(strides_m) else 0.0

    @cached_property
    def _strides_m(self) -> Floats:
        """The way in each quarter of a second; from row to row, jitter would count as movement."""
        count = min(MAX_STRIDES, math.ceil(np.ptp(self.time_s) * 4))
        return steps_m(self.at(np.linspace(self.time_s[0], self.time_s[-1], count + 1)))

    @cached_property
    def _span_s(self) -> Floats:
        span_s = np.diff(self.time_s)
        return np.where(span_s <= self.max_gap_s, span_s, np.nan)

    def _row(self, time_s: Floats) -> NDArray[np.int64]:
        return (np.searchsorted(self.time_s, time_s, "right") - 1).clip(0, len(self.time_s) - 2)


def steps_m(position: Floats) -> Floats:
    steps: Floats = np.linalg.norm(np.diff(position, axis=0), axis=1)
    return steps
