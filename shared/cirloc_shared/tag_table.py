"""Small indices for 32-bit tag ids."""

import numpy as np
import numpy.ma  # or `np.unique` would load it at the first burst, and hold that up
from numpy.typing import NDArray

MAX_TAGS = 1 << 16
SCATTER = 2654435769
"""2^32 over the golden ratio. As a factor, it spreads close ids over a hash table."""


class TagTable:
    """Numbers tags in the order of their first appearance, and starts afresh when it is full."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        # A sentinel above every id keeps each search inside the arrays.
        self._sorted = np.array([1 << 32], np.int64)
        self._index = np.zeros(1, np.uint16)

    def look_up(
        self, tag: NDArray[np.uint32]
    ) -> tuple[NDArray[np.uint16], NDArray[np.uint32], bool]:
        """Each tag's index, the tags that were appended, and whether the table was emptied first.

        One call takes at most MAX_TAGS different tags.
        """
        place = self._sorted.searchsorted(tag)
        new, emptied = tag[self._sorted[place] != tag], False
        if len(new):
            new = np.unique(new)
            if emptied := len(self._sorted) - 1 + len(new) > MAX_TAGS:
                self._clear()
                new = np.unique(tag)
            at = np.searchsorted(self._sorted, new)
            self._index = np.insert(self._index, at, np.arange(len(new)) + len(self._sorted) - 1)
            self._sorted = np.insert(self._sorted, at, new)
            place = np.searchsorted(self._sorted, tag)
        return self._index[place], new, emptied
