"""Joins the receivers' records into bursts. It does no I/O and reads no clock."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Bursts, Columns, Records

FAR = np.iinfo(np.int64).max
"""The watermark of a receiver that is not waited for; -FAR is that of one yet to report."""


@dataclass(frozen=True, slots=True)
class Joined(Columns):
    """Bursts, in the order of time, with what the join knows of them."""

    bursts: Bursts
    start: NDArray[np.int64]  # [burst], the earliest t_CIR
    arrival_ns: NDArray[np.int64]  # [burst], when its first record was added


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
    """A burst is the records of one tag whose t_CIR lie within `gate` fine ticks of each other.

    Times must be unwrapped. `latents` may have any type and shape after the first axis.
    """

    def __init__(self, receivers: int, gate: int) -> None:
        self.waiting = 0  # records
        self.duplicates = 0  # records dropped because their receiver was in the burst already
        self._receivers, self._gate = receivers, gate
        self._parts: list[Records] = []
        self._receiver = self._arrival_ns = np.empty(0, np.int64)  # of those that `take` left
        self._added: list[tuple[int, int, int]] = []  # receiver, arrival and length of the rest

    def add(self, receiver: int, records: Records, arrival_ns: int = 0) -> None:
        if count := len(records):
            self._parts.append(records)
            self._added.append((receiver, arrival_ns, count))
            self.waiting += count

    def oldest_ns(self, receiver: int) -> int:
        """When the oldest waiting record of `receiver` was added; FAR if there is none."""
        added = (arrival_ns for r, arrival_ns, _ in self._added if r == receiver)
        return min([int(self._arrival_ns[self._receiver == receiver].min(initial=FAR)), *added])

    def take(self, watermarks: NDArray[np.int64], overdue_ns: int = -FAR) -> Joined | None:
        """Remove the bursts that are ready, however few receivers heard them.

        A burst is ready once each receiver has reported it or has its watermark ([receiver],
        fine ticks) past it, or if its first record arrived before `overdue_ns`.
        """
        if not self.waiting:
            return None
        records = self._gather()
        order, opens = by_tag_and_time(records.tag, records.t_cir, self._gate)
        firsts, burst = np.flatnonzero(opens), np.cumsum(opens) - 1
        # Written backwards, so that of a receiver's duplicates the earliest stays.
        source = np.full((len(firsts), self._receivers), -1)
        source.ravel()[(burst * self._receivers + self._receiver[order])[::-1]] = order[::-1]
        start = records.t_cir[order[firsts]]
        arrival_ns = np.minimum.reduceat(self._arrival_ns[order], firsts)
        ready = self.complete(source >= 0, start, watermarks) | (arrival_ns < overdue_ns)
        if not ready.any():
            return None

        left = order[~ready[burst]]
        self._parts = [records[left]]
        self._receiver, self._arrival_ns = self._receiver[left], self._arrival_ns[left]
        taken = np.flatnonzero(ready)
        taken = taken[np.argsort(start[taken])]
        source = source[taken]
        heard = source >= 0
        self.duplicates += self.waiting - len(left) - int(np.count_nonzero(heard))
        self.waiting = len(left)
        links, tag = records[source[heard]], records.tag[order[firsts[taken]]]
        burst, receiver = np.nonzero(heard)
        bursts = Bursts.from_links(tag, burst, receiver, links.t_cir, links.latents)
        return Joined(bursts, start[taken], arrival_ns[taken])

    def complete(
        self, heard: NDArray[np.bool_], start: NDArray[np.int64], watermarks: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """[burst], true where every receiver has reported the burst or is past it."""
        return np.asarray((heard | (watermarks > start[:, None] + self._gate)).all(axis=1))

    def _gather(self) -> Records:
        if self._added:
            receiver, arrival_ns, count = np.array(self._added, np.int64).T
            self._receiver = np.concatenate([self._receiver, receiver.repeat(count)])
            self._arrival_ns = np.concatenate([self._arrival_ns, arrival_ns.repeat(count)])
            self._parts, self._added = [Records.concatenate(self._parts)], []
        return self._parts[0]
