"""How poor each link was for the last few tags in its square of the floor."""

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compiled
from cirloc_central.locating.link_map import FULL_VISIT, Integers

TAGS = 6
"""A square remembers so many different tags. More would hide a change for longer."""
MEMORY = 4
"""A tag's poorness in a square is the mean over about so many of its latest bursts there."""


class Visits:
    """Squares and links are counted from 0. `square_of_link` must be in order."""

    def __init__(self, squares: int, square_of_link: Integers) -> None:
        self._first_link = square_of_link.searchsorted(np.arange(squares + 1))
        self._visitors = np.full((squares, TAGS), -1)  # the tags' ids
        self._last_burst = np.zeros_like(self._visitors)
        self._poor = np.zeros((len(square_of_link), TAGS), np.float32)  # the mean of each visit
        self._counts = np.zeros((len(square_of_link), TAGS), np.uint8)  # its bursts
        self._bursts = 0
        if squares:  # load the compiled loop before the first burst
            none = np.empty(0, np.int64)
            self.add(np.empty(0, np.uint32), none, none.reshape(0, 1), np.empty((0, 1), np.float32))

    def add(
        self, tag: NDArray[np.uint32], square: Integers, link: Integers, poor: NDArray[np.float32]
    ) -> None:
        """`link` and `poor` are [burst, slot]. The link -1 is skipped."""
        state = self._visitors, self._last_burst, self._first_link, self._poor, self._counts
        bursts = tag.astype(np.uint32), square, np.array(link, order="C")
        _add(*state, self._bursts, *bursts, np.array(poor, np.float32, order="C"))
        self._bursts += len(tag)

    def forget(self, tag: int) -> None:
        """Its visits still count, but are nobody's."""
        self._visitors[self._visitors == tag] = -1

    def of(self, link: Integers) -> tuple[NDArray[np.float64], ...]:
        """How many full visits each link's tags add up to, and their poorness: mean, deviation."""
        weight, poor = np.minimum(self._counts[link], FULL_VISIT) / FULL_VISIT, self._poor[link]
        visits = weight.sum(axis=1)
        share = weight / np.maximum(visits, 1e-9)[:, None]
        mean = (share * poor).sum(axis=1)
        return visits, mean, np.sqrt((share * (poor - mean[:, None]) ** 2).sum(axis=1))


@compiled
def _add(
    visitors: Integers,
    last_burst: Integers,
    first_link: Integers,
    means: NDArray[np.float32],
    counts: NDArray[np.uint8],
    bursts_before: int,
    tag: NDArray[np.uint32],
    square: Integers,
    link: Integers,
    poor: NDArray[np.float32],
) -> None:
    """Add each burst to its tag's visit of its square. A new tag ends the oldest visit there."""
    for burst in range(len(tag)):
        here, visit = square[burst], 0
        for other in range(TAGS):
            if visitors[here, other] == tag[burst]:
                visit = other
                break
            if last_burst[here, other] < last_burst[here, visit]:
                visit = other
        if visitors[here, visit] != tag[burst]:
            for each in range(first_link[here], first_link[here + 1]):
                counts[each, visit] = 0
        visitors[here, visit], last_burst[here, visit] = tag[burst], bursts_before + burst + 1
        for slot in range(link.shape[1]):
            each = link[burst, slot]
            if each >= 0:
                counts[each, visit] = min(counts[each, visit] + 1, MEMORY)
                means[each, visit] += (poor[burst, slot] - means[each, visit]) / counts[each, visit]
