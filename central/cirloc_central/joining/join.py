"""Groups links into bursts. A *link* is one receiver's record of one burst."""

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Bursts, Records

FAR = int(np.iinfo(np.int64).max) // 2
"""The watermark of a receiver that is not waited for; -FAR is that of one yet to report."""


def stable_order(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """`np.argsort(keys, kind="stable")` for keys that are not negative.

    A plain sort is several times as fast, so each key takes its index along in its lowest bits.
    """
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)) >> (63 - bits):
        return np.argsort(keys, kind="stable")
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def by_tag_and_time(
    tag: NDArray[np.uint32], time: NDArray[np.int64], gate: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The order that sorts by tag, then time, and which sorted entries open a burst."""
    order = stable_order(time - time.min(initial=FAR))
    order = order[stable_order(tag[order].astype(np.int64))]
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
        self._firsts, self._burst = opens.nonzero()[0], opens.cumsum() - 1
        earliest = order[self._firsts]
        self.tag, self.start = records.tag[earliest], records.t_cir[earliest]  # [burst]
        # Within a burst, by receiver and then by time: the earliest of any duplicates counts.
        pair = self._burst << 16 | receiver[order]
        by_receiver = stable_order(pair)
        self._order, pair = order[by_receiver], pair[by_receiver]
        self.copies = np.bincount(self._burst)  # [burst], its links with the duplicates
        self.size = self.copies  # [burst], without them
        self._distinct, self._distinct_burst = self._order, self._burst
        if (duplicates := (pair[1:] == pair[:-1]).nonzero()[0] + 1).size:
            self._distinct = np.delete(self._order, duplicates)
            self._distinct_burst = np.delete(self._burst, duplicates)
            self.size = np.bincount(self._distinct_burst)

    def __len__(self) -> int:
        return len(self.tag)

    def least(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """[burst], the least of the `values` ([link]) of its links."""
        return np.minimum.reduceat(values[self._order], self._firsts)

    def complete(self, watermarks: NDArray[np.int64]) -> NDArray[np.bool_]:
        """[burst], true where each receiver has reported it or has its watermark past it."""
        end, burst = self.start + self._gate, self._distinct_burst
        not_past = np.sort(watermarks).searchsorted(end, "right")
        # Only the last few bursts have receivers that are not past them.
        links = not_past.astype(bool)[burst].nonzero()[0]
        burst, receiver = burst[links], self._receiver[self._distinct[links]]
        reported = burst[watermarks[receiver] <= end[burst]]
        return np.equal(not_past, np.bincount(reported, minlength=len(self)))

    def links(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The indices of the links of the `chosen` bursts ([burst]), duplicates included."""
        return self._order.compress(chosen[self._burst])

    def bursts(self, rows: NDArray[np.int64]) -> Bursts:
        """The bursts with these indices, in that order."""
        size = self.size[rows]
        slots = np.arange(size.max(initial=1))
        heard, first = slots < size[:, None], (self.size.cumsum() - self.size)[rows]
        link = self._distinct.take(first[:, None] + slots, mode="clip")
        columns = (self._receiver, self._records.t_cir, self._records.latents)
        return Bursts.from_slots(self.tag[rows], link, heard, *columns)
