"""Groups links into bursts. A *link* is one receiver's record of one burst."""

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compilable, compiled
from cirloc_shared.columns import Bursts, Records
from cirloc_shared.tag_table import SCATTER

Integers = NDArray[np.int64]
RADIX_BITS = 10


class Join:
    """A burst is the links of one tag whose t_CIR lie within `gate` fine ticks of each other.

    `records` and `receiver` are [link], and not empty. Times must be unwrapped; `latents` may
    have any type and shape. If there is a `key` ([link]), it takes the tag's place in grouping.
    The bursts are in the order of time. The work grows with the links, not with the receivers.
    """

    def __init__(
        self,
        records: Records,
        receiver: NDArray[np.int16],
        gate: int,
        key: NDArray[np.uint32] | None = None,
    ) -> None:
        # Copies, since any other layout or a read-only array would have the loops compiled again.
        key, time = np.array(records.tag if key is None else key), np.array(records.t_cir)
        self._records, self._receiver, self._gate = records, np.array(receiver), gate
        # `_order` has the links burst by burst: first the distinct ones, then any duplicates.
        self._order, self._firsts, self.size, self.copies = _group(key, time, self._receiver, gate)
        earliest = self._order[self._firsts]
        self.tag, self.start = records.tag[earliest], time[earliest]  # [burst]

    def __len__(self) -> int:
        return len(self.tag)

    def least(self, values: Integers) -> Integers:
        """[burst], the least of the `values` ([link]) of its links."""
        return np.minimum.reduceat(values[self._order], self._firsts)

    def awaited(
        self, watermarks: Integers, resting: NDArray[np.bool_], neighbours: NDArray[np.int16]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which bursts wait for a receiver, and which of the `resting` receivers are waited for.

        A burst waits for a receiver that has neither reported it nor has its watermark past it.
        One that rests counts only if it is among the `neighbours` ([receiver, any]) of a link.
        """
        ends, links = self.start + self._gate, self._receiver[self._order]
        behind = np.sort(watermarks[~resting]).searchsorted(ends, "right")
        bursts = (ends, behind, self._firsts, self.size)
        return _awaited(*bursts, links, watermarks, resting, neighbours)

    def complete(self, watermarks: Integers) -> NDArray[np.bool_]:
        """[burst], true where each receiver has reported it or has its watermark past it."""
        none_rest = np.zeros(len(watermarks), bool), np.empty((0, 0), np.int16)
        return ~self.awaited(watermarks, *none_rest)[0]

    def links(self, chosen: NDArray[np.bool_]) -> Integers:
        """The indices of the links of the `chosen` bursts ([burst]), duplicates included."""
        return self._order.compress(chosen.repeat(self.copies))

    def bursts(self, rows: Integers) -> Bursts:
        """The bursts with these indices, in that order."""
        size = self.size[rows]
        slots = np.arange(size.max(initial=1))
        link = self._order.take(self._firsts[rows, None] + slots, mode="clip")
        columns = (self._receiver, self._records.t_cir, self._records.latents)
        return Bursts.from_slots(self.tag[rows], link, slots < size[:, None], *columns)


def load_loops() -> None:
    """Load the compiled loops now, so that the first burst does not wait for them."""
    one, receiver = np.zeros(1, np.int64), np.zeros(1, np.int16)
    Join(Records(one.astype(np.uint32), one, one), receiver, 1).complete(one)


@compiled
def _group(
    key: NDArray[np.uint32], time: Integers, receiver: NDArray[np.int16], gate: int
) -> tuple[Integers, Integers, Integers, Integers]:
    """The links' order, and for each burst its first place there, its distinct links and all."""
    by_time = _radix_order(time)
    burst, copies = _number_bursts(key, time, by_time, gate)
    firsts = np.cumsum(copies) - copies
    order, size = np.empty_like(by_time), np.zeros_like(copies)
    for link in by_time:
        order[firsts[burst[link]] + size[burst[link]]] = link
        size[burst[link]] += 1
    last_burst = np.full(receiver.max() + 1, -1)
    for each, first in enumerate(firsts):
        size[each] = 0
        for place in range(first, first + copies[each]):
            link = order[place]
            if last_burst[receiver[link]] != each:  # of any duplicates, the earliest counts
                last_burst[receiver[link]] = each
                order[place], order[first + size[each]] = order[first + size[each]], link
                size[each] += 1
    return order, firsts, size, copies


@compilable
def _radix_order(time: Integers) -> Integers:
    """The stable order of `time`, by one counting sort for each RADIX_BITS of its span."""
    earliest, mask, shift = time.min(), (1 << RADIX_BITS) - 1, 0
    order, other, span = np.arange(len(time)), np.empty_like(time), time.max() - earliest
    while shift < 63 and span >> shift:
        places = np.zeros(mask + 2, np.int64)
        for each in time:
            places[((each - earliest) >> shift & mask) + 1] += 1
        for digit in range(mask):
            places[digit + 1] += places[digit]
        for link in order:
            digit = (time[link] - earliest) >> shift & mask
            other[places[digit]] = link
            places[digit] += 1
        order, other, shift = other, order, shift + RADIX_BITS
    return order


@compilable
def _number_bursts(
    key: NDArray[np.uint32], time: Integers, by_time: Integers, gate: int
) -> tuple[Integers, Integers]:
    """Each link's burst, and each burst's number of links."""
    bits = 1
    while 1 << bits < 2 * len(key):
        bits += 1
    latest = np.full(1 << bits, -1, np.int32)  # a hash table of each key's latest link
    burst, copies, count = np.empty_like(time), np.zeros_like(time), 0
    for link in by_time:
        place = (np.int64(key[link]) * SCATTER & 0xFFFFFFFF) >> (32 - bits)
        while latest[place] >= 0 and key[latest[place]] != key[link]:
            place = (place + 1) & (len(latest) - 1)
        before, latest[place] = latest[place], link
        if before >= 0 and time[link] - time[before] <= gate:
            burst[link] = burst[before]
        else:
            burst[link], count = count, count + 1
        copies[burst[link]] += 1
    return burst, copies[:count]


@compiled
def _awaited(
    ends: Integers,
    behind: Integers,
    firsts: Integers,
    size: Integers,
    links: NDArray[np.int16],
    watermarks: Integers,
    resting: NDArray[np.bool_],
    neighbours: NDArray[np.int16],
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """`behind` [burst] counts the receivers that do not rest and are not past its end."""
    waits, wanted = np.zeros(len(ends), np.bool_), np.zeros(len(resting), np.bool_)
    last_burst, any_rests = np.full(len(resting), -1), resting.any()
    for burst, end in enumerate(ends):
        own, missing = links[firsts[burst] : firsts[burst] + size[burst]], behind[burst]
        for receiver in own:
            last_burst[receiver] = burst
            if not resting[receiver] and watermarks[receiver] <= end:
                missing -= 1
        for receiver in own[: len(own) * any_rests]:
            for other in neighbours[receiver]:
                if resting[other] and watermarks[other] <= end and last_burst[other] != burst:
                    wanted[other], missing = True, missing + 1
        waits[burst] = missing > 0
    return waits, wanted
