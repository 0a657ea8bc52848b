"""Spans of site time. The server sheds by time, so that a burst goes whole or not at all."""

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.order import FAR

MOST_SPANS = 2048
"""Minutes of overload. The oldest are forgotten."""


class Spans:
    def __init__(self) -> None:
        self._first = self._last = np.empty(0, np.int64)  # [span], in order and apart
        self.end = -FAR  # of the last span

    def add(self, first: int, last: int) -> None:
        before, after = self._last.searchsorted(first), self._first.searchsorted(last, "right")
        if before < after:  # it overlaps these, and takes their place
            first, last = min(first, self._first[before]), max(last, self._last[after - 1])
        self._first = np.r_[self._first[:before], first, self._first[after:]][-MOST_SPANS:]
        self._last = np.r_[self._last[:before], last, self._last[after:]][-MOST_SPANS:]
        self.end = int(self._last[-1])

    def near(self, times: NDArray[np.int64], margin: int) -> NDArray[np.bool_]:
        """Which of `times` lie in a span, or within `margin` of one."""
        begun = self._first.searchsorted(times + margin, "right")
        return np.greater(begun, self._last.searchsorted(times - margin))
