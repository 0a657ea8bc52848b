"""Thins a receiver's windows down to a rate, by whole tags. It does no I/O."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Windows

SPAN_NS = 2_000_000_000
"""The rate is taken over so long."""
_GOLDEN = np.uint32(2_654_435_769)
_TAG_AND_START_BYTES = 12


def ranks(tag: NDArray[np.uint32], always: NDArray[np.uint32]) -> NDArray[np.float64]:
    """From 0 to 1, evenly even for ids in a row; -1 for the tags `always`."""
    return np.where(np.isin(tag, always), -1.0, tag * _GOLDEN / 2**32)


class TagSample:
    """A tag is kept while its rank is at most `share`.

    So receivers keep the same tags, whose bursts and tracks stay whole. `share` only ever falls.
    """

    def __init__(self, bytes_per_s: float, always: Sequence[int]) -> None:
        """The tags `always` are kept at any rate."""
        self._always = np.array(always, np.uint32)
        self.share, self._bytes_per_s = 1.0, bytes_per_s
        self._recent = deque[tuple[int, NDArray[np.float64]]]()  # when, and the windows' ranks

    def __call__(self, windows: Windows, now_ns: int) -> Windows:
        rank = ranks(windows.tag, self._always)
        self._recent.append((now_ns, rank[rank <= self.share]))
        while self._recent[0][0] < now_ns - SPAN_NS:
            self._recent.popleft()
        size = _TAG_AND_START_BYTES + windows.cir.itemsize * 2 * windows.cir.shape[1]
        room = int(self._bytes_per_s * SPAN_NS * 1e-9 / size)
        kept = np.concatenate([each for _, each in self._recent])
        kept = kept[kept <= self.share]
        if len(kept) > room and len(others := np.sort(kept[kept >= 0])):
            first_out = others[max(0, room - (len(kept) - len(others)))]
            self.share = float(others[others < first_out].max(initial=others[0]))  # one stays
        return windows[rank <= self.share]
