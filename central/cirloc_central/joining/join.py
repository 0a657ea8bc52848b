"""Groups links into bursts. A *link* is one receiver's record of one burst."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Bursts, Records

FAR = int(np.iinfo(np.int64).max) // 2
"""The watermark of a receiver that is not waited for; -FAR is that of one yet to report."""


def by_tag_and_time(
    tag: NDArray[np.uint32], time: NDArray[np.int64], gate: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The order that sorts by tag, then time, and which sorted entries open a burst."""
    # Two plain sorts are vectorized, and several times as fast as `lexsort`.
    by_time = np.argsort(time)
    key = tag[by_time].astype(np.uint64) << np.uint64(32)
    key |= np.arange(len(tag), dtype=np.uint64)
    key.sort()
    order = by_time[key.astype(np.uint32)]
    tag, time = tag[order], time[order]
    opens = np.ones(len(tag), bool)
    opens[1:] = (tag[1:] != tag[:-1]) | (time[1:] - time[:-1] > gate)
    return order, opens


class Join:
    """A burst is the links of one tag whose t_CIR lie within `gate` fine ticks of each other.

    `records` and `receiver` are [link], and not empty. Times must be unwrapped; `latents` may
    have any type and shape. If there is a `key` ([link]), it takes the tag's place in grouping.
    The work grows with the links, and not with the number of receivers.
    """

    def __init__(
        self,
        records: Records,
        receiver: NDArray[np.int16],
        gate: int,
        key: NDArray[np.uint32] | None = None,
    ) -> None:
        self._records, self._receiver, self._gate = records, receiver, gate
        order, opens = by_tag_and_time(records.tag if key is None else key, records.t_cir, gate)
        self._firsts, self._burst = np.flatnonzero(opens), np.cumsum(opens) - 1
        self.tag = records.tag[order[self._firsts]]  # [burst]
        self.start = records.t_cir[order[self._firsts]]  # [burst], the earliest t_CIR
        # Within a burst, by receiver and then by time: the earliest of any duplicates counts.
        pair = self._burst << 16 | receiver[order]
        by_receiver = np.argsort(pair, kind="stable")
        self._order, pair = order[by_receiver], pair[by_receiver]
        self._counts = np.ones(len(order), bool)
        self._counts[1:] = pair[1:] != pair[:-1]
        self.size = np.add.reduceat(self._counts, self._firsts, dtype=np.int64)  # [burst]
        self.copies = np.bincount(self._burst)  # [burst], its size with the duplicates

    def __len__(self) -> int:
        return len(self.tag)

    def least(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """[burst], the least of the `values` ([link]) of its links."""
        return np.minimum.reduceat(values[self._order], self._firsts)

    def complete(self, watermarks: NDArray[np.int64]) -> NDArray[np.bool_]:
        """[burst], true where each receiver has reported it or has its watermark past it."""
        end = self.start + self._gate
        not_past = np.sort(watermarks).searchsorted(end, "right")
        if not not_past.any():
            return np.ones(len(self), bool)
        reported = self._counts & (watermarks[self._receiver[self._order]] <= end[self._burst])
        return np.equal(not_past, np.add.reduceat(reported, self._firsts, dtype=np.int64))

    def links(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The indices of the links of the `chosen` bursts ([burst]), duplicates included."""
        return self._order.compress(chosen[self._burst])

    def bursts(self, rows: NDArray[np.int64]) -> Bursts:
        """The bursts with these indices, in that order."""
        size = self.size[rows]
        heard = np.arange(size.max(initial=1)) < size[:, None]
        slot = (np.cumsum(self.size) - self.size)[rows, None] + np.arange(heard.shape[1])
        link = self._order[self._counts].take(slot, mode="clip")
        columns = (self._receiver, self._records.t_cir, self._records.latents)
        receiver, t_cir, latents = (column.take(link, axis=0) for column in columns)
        empty = np.nonzero(~heard)
        receiver[empty] = t_cir[empty] = latents[empty] = 0
        return Bursts(self.tag[rows], receiver, t_cir, latents, heard)
