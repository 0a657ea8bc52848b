"""The store of open bursts, in which live records and backlog meet."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import BurstIds
from cirloc_central.joining.join import Join
from cirloc_central.joining.order import FAR, stable_order
from cirloc_central.joining.spans import Spans
from cirloc_central.joining.timeline import Trust
from cirloc_shared.columns import Records
from cirloc_shared.timebase import TimeBase

BUCKET_BITS = 30
"""Held links are filed by site time, in buckets of 17 to 34 ms."""
MOST_RECENT = 600_000
"""Links: a second of twelve receivers at the full rate. What is newer is shed as it arrives."""
LINK_BYTES = 4 + 8 + 8
"""Without its latents."""
PART_BYTES = 1000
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
class Links:
    records: Records  # with t_CIR in site time
    source: NDArray[np.int64]  # [link], a row of `origins`
    origins: NDArray[np.int64]  # [batch, field of Origin]; every row has a link

    def __len__(self) -> int:
        return len(self.source)

    def origin(self, field: str) -> NDArray[np.int64]:
        """[batch]"""
        return self.origins[:, Origin._fields.index(field)]

    def take(self, rows: NDArray[np.int64]) -> "Links":
        source = self.source[rows]
        needed = np.bincount(source, minlength=len(self.origins)) > 0
        return Links(self.records[rows], (needed.cumsum() - 1)[source], self.origins[needed])

    def by_batch(self) -> Iterator[tuple[int, int]]:
        """Each batch's number, and how many of these links are its."""
        return zip(self.origin("batch").tolist(), np.bincount(self.source).tolist(), strict=True)

    @classmethod
    def concatenate(cls, parts: list["Links"]) -> "Links":
        if len(parts) == 1:
            return parts[0]
        firsts = accumulate((len(part.origins) for part in parts), initial=0)
        return cls(
            Records.concatenate([part.records for part in parts]),
            np.concatenate([p.source + first for p, first in zip(parts, firsts, strict=False)]),
            np.concatenate([part.origins for part in parts]),
        )


class _Batch(NamedTuple):
    records: Records
    origin: Origin
    first: int  # none of its records is earlier


class OpenBursts:
    """Links taken from the store, as bursts. Each must be closed or put back, exactly once."""

    def __init__(self, links: Links, base: TimeBase) -> None:
        self._links, source, shift, key = links, links.source, links.origin("shift"), None
        if len(set(shift.tolist())) > 1:  # two clocks' times may meet by chance, and must not join
            clock = np.unique(shift, return_inverse=True)[1][source]
            pairs = clock << 32 | links.records.tag
            key = np.unique(pairs, return_inverse=True)[1].astype(np.uint32)
        receiver = links.origin("receiver").astype(np.int16)[source]
        join = self.join = Join(links.records, receiver, base.gate, key)
        # From here on, all is [burst]. Recent links' rows are about in the order of arrival.
        first = best = join.least(source)
        self.undecided, self.has_backlog = np.ones(len(join), bool), np.zeros(len(join), bool)
        self.arrival_ns, trust = links.origin("arrival_ns")[first], links.origin("trust")
        if 0 in links.origin("live").tolist():
            self.has_backlog = join.least(links.origin("live")[source]) == 0
        self.in_doubt = np.zeros(len(join), bool)
        if any(trust.tolist()):
            best = join.least(trust[source] * len(trust) + source) % len(trust)
            self.in_doubt = trust[best] >= Trust.OUTVOTED.value
        since_origin_ns = (join.start * (1e9 / base.rate_hz)).astype(np.int64)
        when_ns = links.origin("origin_ns")[best] + since_origin_ns
        self.ids = BurstIds(join.tag, (join.start - shift[best]) & base.mask, when_ns)
        self.earliest = int(join.start[0])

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
        return self._links.take(self.join.links(chosen))


class Store:
    """The open bursts of one shard and one set of encoders.

    *Recent* links are looked at in every round. Those of a burst that has missed its live deadline
    are *held*, and cost nothing until their time is asked for.
    """

    def __init__(self, base: TimeBase) -> None:
        self.recent_links = self.held_links = self.held_bytes = 0
        self.shed = Spans()  # no burst that begins in or near these is fused
        self._newest = -FAR  # of the batches that were added, the latest one's first link
        self.retried_until = self.shedding_until_ns = -FAR  # kept from one round to the next
        self._base, self.gate = base, base.gate
        self._recent: list[Links] = []
        self._added: list[_Batch] = []
        self._buckets = defaultdict[int, list[Links]](list)
        self._earliest = FAR  # no held link is earlier
        self._held_batches = Counter[int]()  # links, by batch

    def add(self, records: Records, first: int, origin: Origin) -> int:
        """Give the number of records that are shed instead. None is earlier than `first`."""
        count = kept = len(records.tag)
        if self.recent_links > MOST_RECENT and (last := int(records.t_cir.max())) > self._newest:
            self.shed.add(self._newest, last)
        if self.shed.end >= first:
            kept = len(records := records[~self.shed.near(records.t_cir, 0)])
        if kept:
            self._added.append(_Batch(records, origin, first))
            self.recent_links += kept
            self._newest = max(self._newest, first)
        return count - kept

    def take_recent(self, until: int, overdue_ns: int) -> tuple[OpenBursts | None, int]:
        """The recent bursts, and a site time: those that end before it are whole.

        Unless something is overdue, batches that begin after `until` stay. Otherwise the links of
        the quick streams would be sorted over and over while a slow one catches up.
        """
        arrivals = [links.origin("arrival_ns").min() for links in self._recent]
        if (
            min(arrivals + [each.origin.arrival_ns for each in self._added[:1]] + [FAR])
            < overdue_ns
        ):
            until = FAR
        taken = [each for each in self._added if each.first <= until]
        self._added = [each for each in self._added if each.first > until]
        parts, self._recent = self._recent, []
        if taken:
            records, origins, _ = zip(*taken, strict=True)
            table = np.fromiter(chain(*origins), np.int64).reshape(len(origins), -1)
            source = np.arange(len(records)).repeat([len(each.tag) for each in records])
            parts.append(Links(Records.concatenate(records), source, table))
        self.recent_links -= sum(map(len, parts))
        return self._open(parts), min((each.first for each in self._added), default=FAR)

    def put_recent(self, links: Links | None) -> None:
        if links:
            self._recent.append(links)
            self.recent_links += len(links)

    def hold(self, links: Links | None) -> None:
        if not links:
            return
        bucket = links.records.t_cir >> BUCKET_BITS
        order = stable_order(bucket - bucket.min())
        edges = [0, *(np.flatnonzero(np.diff(bucket[order])) + 1).tolist(), len(links)]
        for start, end in pairwise(edges):
            part = links if len(edges) == 2 else links.take(order[start:end])
            self._buckets[int(bucket[order[start]])].append(part)
            self.held_bytes += _bytes(part)
        self._earliest = min(self._earliest, int(links.records.t_cir.min()))
        for batch, count in links.by_batch():
            self._held_batches[batch] += count
        self.held_links += len(links)

    def take_held(self, since: int, until: int, most: int) -> tuple[OpenBursts | None, int]:
        """The held bursts around a span of site time, and how far into it about `most` links reach.

        Those that start from `since` on, and a gate or more before the time given back, are whole.
        """
        if self._earliest + self.gate >= until:
            return None, until
        first, last = (since - self.gate) >> BUCKET_BITS, until >> BUCKET_BITS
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
        return min([FAR, *oldest, *(each.origin.batch for each in self._added[:1])])

    def holds_batch(self, batch: int) -> bool:
        return batch in self._held_batches

    def _pop(self, bucket: int) -> list[Links]:
        parts = self._buckets.pop(bucket)
        self.held_links -= sum(map(len, parts))
        self.held_bytes -= sum(map(_bytes, parts))
        for batch, links in (pair for part in parts for pair in part.by_batch()):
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
    arrays = links.records.latents.nbytes + links.origins.nbytes
    return len(links) * LINK_BYTES + arrays + PART_BYTES
