"""Stands before the assembler at a site with free clocks, and makes it look like a wired one."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

from cirloc_central.clocks.live import with_own_counter
from cirloc_central.clocks.placed import PlacedBeacons
from cirloc_central.clocks.rough import APART_S, RoughClocks
from cirloc_central.joining.assembler import Assembler, Sender
from cirloc_central.joining.locator import Locator
from cirloc_central.joining.order import FAR
from cirloc_central.joining.timeline import Stamp
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Records
from cirloc_shared.site import Site
from cirloc_shared.timebase import TimeBase
from cirloc_shared.wire import Unpacker

PATIENCE_NS = 10_000_000_000
MOST_WAITING = 2500
"""A stream waits so long for its clock to be known, and with so many batches at most."""
SHORT_PATIENCE_NS = 1_500_000_000
"""Once later beacons have confirmed that clock, only the others' backlogs can still help."""
STEP_NS = 20_000_000
"""The beacons are looked at no more often."""


class _Waiting(NamedTuple):
    batch: pb.Batch
    stamp: Stamp
    records: Records  # with t_CIR by the receiver's own clock, unwrapped as `stamp.counter` is
    arrived_ns: int


class _Unpacked(Unpacker):
    """Hands the assembler records that have been unpacked already."""

    def __init__(self, records: Records, first: int) -> None:
        self._records, self._first = records, first

    def unpack(self, batch: pb.Batch, base: int, manifest: Manifest | None) -> Records:
        records = self._records
        return Records(records.tag, records.t_cir + (base - self._first), with_own_counter(records))


class FreeIntake:
    """Moves each batch to site time, roughly. Its records keep their own counters for the head.

    While a receiver's clock is not known, its batches wait, and stay in their order.
    """

    def __init__(self, assembler: Assembler, locators: Mapping[str, Locator], site: Site) -> None:
        self._assembler, self._locators = assembler, locators
        self._base, self._site, self._clocks = TimeBase.of(site.radio), site, RoughClocks(site)
        self._placed = PlacedBeacons(site)
        self._index = {name: index for index, name in enumerate(site.names)}
        self._waiting = defaultdict[Sender, deque[_Waiting]](deque)
        self._latest: dict[str, Stamp] = {}  # of each receiver's live batches
        self._heard_ns: dict[str, int] = {}  # when that batch arrived
        # Since when the clock of a stream's live batches, or of its backlog, has not been known.
        self._unknown_ns = defaultdict[Sender, dict[bool, int]](dict)
        self._stepped_ns = 0

    def add(
        self, sender: Sender, batch: pb.Batch, stamp: Stamp, unpacker: Unpacker, now_ns: int
    ) -> None:
        locator, index = self._locators.get(batch.encoder_id), self._index.get(sender.receiver)
        stamp = stamp._replace(counter=stamp.counter & self._base.mask)
        first = self._base.unwrap_before(batch.base, stamp.counter)
        records = unpacker.unpack(batch, first, locator.manifest if locator else None)
        host_s = stamp.when_ns * 1e-9
        if index is not None and not (batch.backlog or batch.silent):
            self._latest[sender.receiver], self._heard_ns[sender.receiver] = stamp, now_ns
            self._clocks.note(index, stamp.counter, host_s, records.tag, records.t_cir)
        if index is not None and len(records):
            known = self._clocks.history.as_known_then(host_s, index, stamp.counter) is not None
            if not known and (beacons := self._placed.among(records, stamp.counter, host_s)):
                self._placed.keep(index, beacons)
        self._waiting[sender].append(_Waiting(batch, stamp, records, now_ns))
        self._pass_on(sender, now_ns)

    def step(self, now_ns: int) -> None:
        if now_ns >= self._stepped_ns + STEP_NS:
            self._stepped_ns = now_ns
            self._clocks.advance(now_ns * 1e-9)
            for sender in self._waiting:
                self._pass_on(sender, now_ns)

    def forget(self, sender: Sender) -> None:
        """Its stream has ended. The agent will send again what was waiting."""
        self._waiting.pop(sender, None)
        self._unknown_ns.pop(sender, None)

    def use(self, site: Site) -> None:
        """With other receivers or beacons, the clocks are found anew."""
        if (site.names, site.reference_tags) != (self._site.names, self._site.reference_tags):
            self._site, self._clocks, self._placed = site, RoughClocks(site), PlacedBeacons(site)
            self._index = {name: index for index, name in enumerate(site.names)}

    def heard_ns(self, receiver: str) -> int:
        return self._heard_ns.get(receiver, -FAR)

    def own_counter(self, receiver: str, when_ns: int) -> int | None:
        """About what a receiver's counter reads at that time."""
        if (stamp := self._latest.get(receiver)) is None:
            return None
        ahead = self._base.ticks((when_ns - stamp.when_ns) * 1e-9)
        return (stamp.counter + ahead) & self._base.mask

    def _pass_on(self, sender: Sender, now_ns: int) -> None:
        waiting, unknown_ns = self._waiting[sender], self._unknown_ns[sender]
        index, counts = self._index.get(sender.receiver), self._assembler.counts
        while waiting:
            (batch, stamp, records, arrived_ns), site_time = waiting[0], None
            if index is not None and not batch.silent:
                if (site_time := self._site_time(index, waiting[0])) is not None:
                    unknown_ns.pop(batch.backlog, None)
                elif len(records) and len(waiting) < MOST_WAITING:
                    since_ns = unknown_ns.setdefault(batch.backlog, arrived_ns)
                    if now_ns - since_ns < self._patience_ns(index, stamp):
                        return
            waiting.popleft()
            first = self._base.unwrap_before(batch.base, stamp.counter)
            if site_time is None:
                counts.received[sender.receiver] += len(records)
                counts.dropped["unknown clock"] += len(records)
                batch.silent = True
            else:
                batch.base = (first - stamp.counter + site_time) & self._base.mask
                stamp = stamp._replace(counter=site_time)
            self._assembler.add(sender, batch, stamp, _Unpacked(records, first), now_ns)

    def _site_time(self, receiver: int, waiting: _Waiting) -> int | None:
        """That of a batch's watermark, from the surest source that has one."""
        history, counter = self._clocks.history, waiting.stamp.counter
        host_s = waiting.stamp.when_ns * 1e-9
        if (site_time := history.as_known_then(host_s, receiver, counter)) is None:
            site_time = history.roughly(host_s, receiver, counter)
            placed = self._placed.site_time(host_s, receiver, counter)
            if placed is not None and (
                site_time is None or not self._placed.meet(placed, site_time)
            ):
                return placed  # it is second-hand, so no other receiver may go by it
        if site_time is not None and (
            beacons := self._placed.among(waiting.records, counter, host_s)
        ):
            self._placed.add(beacons, site_time - counter)
        return site_time

    def _patience_ns(self, receiver: int, stamp: Stamp) -> int:
        confirmed = self._clocks.history.is_known_since(receiver, stamp.when_ns * 1e-9 + APART_S)
        return SHORT_PATIENCE_NS if confirmed else PATIENCE_NS
