"""The store of open bursts, in which live records and backlog meet."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import BurstIds
from cirloc_central.joining.join import FAR, Join
from cirloc_central.joining.spans import Spans
from cirloc_central.joining.timeline import Trust
from cirloc_shared.columns import Columns, Records
from cirloc_shared.timebase import GATE_S, TimeBase

BUCKET_BITS = 30
"""Held links are filed by site time, in buckets of 17 to 34 ms."""
MOST_RECENT = 600_000
"""Links: a second of twelve receivers at the full rate. What is newer is shed as it arrives."""
LINK_BYTES = 12 + 8 * 7
"""Without its latents."""
PART_BYTES = 1500
"""What the arrays of one `Links` take beside their contents."""


class Origin(NamedTuple):
    """What the links of one batch have in common."""

    receiver: int
    batch: int  # numbered by the assembler, over all streams
    arrival_ns: int  # on the clock of `Progress.listened_ns`
    live: int  # 0 if it is from a backlog
    trust: int
    shift: int  # of its `Clock`
    origin_ns: int  # of its `Clock`


@dataclass(frozen=True, slots=True)
class Links(Columns):
    records: Records  # with t_CIR in site time
    origins: NDArray[np.int64]  # [link, field of Origin]

    def origin(self, field: str) -> NDArray[np.int64]:
        return self.origins[:, Origin._fields.index(field)]


class OpenBursts:
    """Links taken from the store, as bursts. Each must be closed or put back, exactly once."""

    def __init__(self, links: Links, base: TimeBase) -> None:
        self._links, shift = links, links.origin("shift")
        key = None
        if shift.min() != shift.max():  # two clocks' times may meet by chance, and must not join
            clock = np.unique(shift, return_inverse=True)[1]
            key = np.unique(clock << 32 | links.records.tag, return_inverse=True)[1].astype(
                np.uint32
            )
        receiver = links.origin("receiver").astype(np.int16)
        join = self.join = Join(links.records, receiver, base.ticks(GATE_S), key)
        # All of these are [burst].
        self.undecided = np.ones(len(join), bool)
        self.arrival_ns = join.least(links.origin("arrival_ns"))
        self.has_backlog = join.least(links.origin("live")) == 0
        trust, best = np.divmod(
            join.least(links.origin("trust") * len(links) + np.arange(len(links))), len(links)
        )
        self.in_doubt = trust >= Trust.OUTVOTED
        when_ns = links.origin("origin_ns")[best] + (join.start * (1e9 / base.rate_hz)).astype(
            np.int64
        )
        self.ids = BurstIds(join.tag, (join.start - shift[best]) & base.mask, when_ns)

    def close(self, chosen: NDArray[np.bool_]) -> int:
        """Be done with those `chosen` bursts that are undecided, and give their number of links."""
        chosen = chosen & self.undecided
        self.undecided &= ~chosen
        return int(self.join.copies[chosen].sum())

    def remove(self, chosen: NDArray[np.bool_]) -> Links | None:
        """The links of those `chosen` bursts that are undecided, which the caller takes over."""
        chosen = chosen & self.undecided
        if not chosen.any():
            return None
        self.undecided &= ~chosen
        rows = self.join.links(chosen)
        return Links(self._links.records[rows], self._links.origins.take(rows, axis=0))


class Store:
    """The open bursts of one shard and one set of encoders.

    *Recent* links are looked at in every round. Those of a burst that has missed its live deadline
    are *held*, and cost nothing until their time is asked for.
    """

    def __init__(self, base: TimeBase) -> None:
        self.recent_links = self.held_links = self.held_bytes = 0
        self.shed = Spans()  # no burst that begins in or near these is fused
        self._newest = -FAR  # of the batches that were added, the latest one's first link
        self.retried_until = -FAR  # kept for the assembler
        self._base, self._gate = base, base.ticks(GATE_S)
        self._recent: list[Links] = []
        self._added: list[tuple[Records, Origin]] = []
        self._buckets = defaultdict[int, list[Links]](list)
        self._earliest = FAR  # no held link is earlier
        self._held_batches = Counter[int]()  # links, by batch

    def add(self, records: Records, first: int, origin: Origin) -> int:
        """Give the number of records that are shed instead. None is earlier than `first`."""
        count = len(records)
        if self.recent_links > MOST_RECENT and (last := int(records.t_cir.max())) > self._newest:
            self.shed.add(self._newest, last)
        if self.shed.reaches(first):
            records = records[~self.shed.near(records.t_cir, 0)]
        if len(records):
            self._added.append((records, origin))
            self.recent_links += len(records)
            self._newest = max(self._newest, first)
        return count - len(records)

    def take_recent(self) -> OpenBursts | None:
        if self._added:
            parts, origins = zip(*self._added, strict=True)
            rows = np.array(origins, np.int64).repeat([len(part) for part in parts], axis=0)
            self._recent.append(Links(Records.concatenate(parts), rows))
            self._added = []
        recent, self._recent, self.recent_links = self._recent, [], 0
        return self._open(recent)

    def put_recent(self, links: Links | None) -> None:
        if links:
            self._recent.append(links)
            self.recent_links += len(links)

    def hold(self, links: Links | None) -> None:
        if not links:
            return
        links = links[np.argsort(links.records.t_cir)]
        bucket = links.records.t_cir >> BUCKET_BITS
        edges = [0, *(np.flatnonzero(np.diff(bucket)) + 1).tolist(), len(links)]
        for start, end in pairwise(edges):
            # By index, which copies: a slice would keep the whole array alive.
            part = links if len(edges) == 2 else links[np.arange(start, end)]
            self._buckets[int(bucket[start])].append(part)
            self.held_bytes += _bytes(part)
        self._earliest = min(self._earliest, int(links.records.t_cir[0]))
        self._held_batches.update(_by_batch([links]))
        self.held_links += len(links)

    def take_held(self, since: int, until: int, most: int) -> tuple[OpenBursts | None, int]:
        """The held bursts around a span of site time, and how far into it about `most` links reach.

        Those that start from `since` on, and a gate or more before the time given back, are whole.
        """
        if self._earliest + self._gate >= until:
            return None, until
        first, last = (since - self._gate) >> BUCKET_BITS, until >> BUCKET_BITS
        parts, count = list[Links](), 0
        for index, bucket in enumerate(sorted(b for b in self._buckets if first <= b <= last)):
            if count >= most and index >= 2:  # a burst may lie across two buckets
                until = bucket << BUCKET_BITS
                break
            count += sum(map(len, self._buckets[bucket]))
            parts += self._pop(bucket)
        return self._open(parts), until

    def held_before(self, time: int) -> int:
        """About how many held links are earlier."""
        last = time >> BUCKET_BITS
        return sum(len(part) for b, parts in self._buckets.items() if b < last for part in parts)

    def shed_oldest(self) -> int:
        """Give up the earliest bucket of held links, and give their number."""
        bucket = min(self._buckets)
        self.shed.add(bucket << BUCKET_BITS, (bucket + 1) << BUCKET_BITS)
        return sum(map(len, self._pop(bucket)))

    def oldest_recent_batch(self) -> int:
        oldest = [int(links.origin("batch").min()) for links in self._recent]
        return min([FAR, *oldest, *(origin.batch for _, origin in self._added[:1])])

    def holds_batch(self, batch: int) -> bool:
        return batch in self._held_batches

    def _pop(self, bucket: int) -> list[Links]:
        parts = self._buckets.pop(bucket)
        self.held_links -= sum(map(len, parts))
        self.held_bytes -= sum(map(_bytes, parts))
        for batch, links in _by_batch(parts).items():
            self._held_batches[batch] -= links
            if not self._held_batches[batch]:
                del self._held_batches[batch]
        if not self._buckets:
            self._earliest = FAR
        elif self._earliest >> BUCKET_BITS == bucket:
            self._earliest = min(self._buckets) << BUCKET_BITS
        return parts

    def _open(self, parts: list[Links]) -> OpenBursts | None:
        return OpenBursts(Links.concatenate(parts), self._base) if parts else None


def _bytes(links: Links) -> int:
    return len(links) * LINK_BYTES + links.records.latents.nbytes + PART_BYTES


def _by_batch(parts: list[Links]) -> dict[int, int]:
    batch, count = np.unique(np.concatenate([p.origin("batch") for p in parts]), return_counts=True)
    return dict(zip(batch.tolist(), count.tolist(), strict=True))
