"""The Python client: positions and events from one server or all shards, status and upgrades."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from cirloc_central import position_batches
from cirloc_central.event_client import EventSubscription
from cirloc_central.joining.burst_log import BurstIds, BurstLog, TimeLog
from cirloc_central.streams import CONNECT_S, Streams, explained
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import AdminStub, ErasureStub, LocationsStub, RecordingsStub
from cirloc_shared import channels, schema, wire
from cirloc_shared.address import DEFAULT_SERVER, Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Point
from cirloc_shared.status import ServerStatus
from cirloc_shared.timebase import TimeBase

log = logging.getLogger(__name__)

ERASE_S = 86_400.0
UPGRADE_S = 60.0
SLOWEST_BYTES_PER_S = 32_000
"""An upgrade may also take as long as its bundle needs on such a link."""


@dataclass(slots=True)
class Position:
    tag: int
    name: str | None  # from the site file
    utc_ns: int
    position: Point  # metres, from this burst alone
    radius_m: float  # holds the true x and y 95% of the time
    tracked: Point  # metres
    velocity: Point  # metres a second
    receivers: tuple[str, ...]
    z_assumed: bool
    late: bool
    z_radius_m: float  # holds the true z 95% of the time; 0 if z is assumed, NaN with no bound
    tracked_radius_m: float  # NaN from a server of release 0.1.0
    time_in_doubt: bool  # the radio's clock has just stepped, so `utc_ns` may be off
    address: str | None = None  # of a tag that sends IEEE 802.15.4 frames


class Client:
    """`servers` is HOST:PORT, once for each shard. `tls` is an identity from `cirloc certs`."""

    def __init__(
        self, *servers: str | Address, tls: Path | str | None = None, insecure: bool = False
    ) -> None:
        self.servers = [Address.parse(str(server)) for server in servers or [DEFAULT_SERVER]]
        self._security = channels.Security(Path(tls) if tls else None, insecure)

    def subscribe(
        self, tags: Sequence[int | str] = (), late: bool = False, keep_repeats: bool = False
    ) -> "Subscription":
        """Positions of `tags` (ids or names; all by default), with an outage's too if `late`.

        With `keep_repeats`, it gives just what the servers send, also a burst that came before.
        """
        request = pb.Subscription(tags=map(str, tags), late=late)
        return Subscription(self.servers, self._security, request, keep_repeats)

    def events(
        self, tags: Sequence[int | str] = (), after: int | str | None = None
    ) -> EventSubscription:
        """Events of `tags` from now on, or those `after` an event's bookmark; 0 gives all."""
        bookmark = "" if after is None else str(after)
        return EventSubscription(self.servers, self._security, list(map(str, tags)), bookmark)

    def status(self) -> list[ServerStatus]:
        """One for each server."""
        return [
            schema.parse(ServerStatus, reply.text, "json", "the server's status")
            for reply in self._call(LocationsStub, "Status", pb.Empty(), CONNECT_S)
        ]

    def upgrade(self, bundle: Bundle) -> Iterator[pb.Changeover]:
        """Change each server over in turn, at once; the result only says what was done.

        One that fails stays as it is, and ends the round with an error.
        """
        return self._change("Upgrade", wire.pack_bundle(bundle))

    def rollback(self) -> Iterator[pb.Changeover]:
        """Undo each server's last upgrade. Doing so again changes nothing."""
        return self._change("Rollback", pb.Empty())

    def erase(self, tag: int | str) -> list[pb.Erased]:
        """Erase a tag's past from each server's memory and history, which may take minutes."""
        return list(self._call(ErasureStub, "Erase", pb.EraseRequest(tag=str(tag)), ERASE_S))

    def record(self, request: pb.RecordRequest) -> Iterator[pb.RawPart]:
        """The site and then the agents' raw windows, through the first server."""
        channel = channels.open_channel(self.servers[0], self._security, patient=True)
        with channel, explained(self.servers[0]):
            yield from RecordingsStub(channel).Record(
                request, timeout=4 * request.seconds + UPGRADE_S
            )

    def _change(self, method: str, request: Any) -> Iterator[pb.Changeover]:
        changes: list[pb.Changeover] = []
        timeout_s = UPGRADE_S + request.ByteSize() / SLOWEST_BYTES_PER_S
        try:
            for change in self._call(AdminStub, method, request, timeout_s):
                changes.append(change)
        except CirlocError as error:
            if not changes:
                raise
            done = ", ".join(map(str, self.servers[: len(changes)]))
            raise CirlocError(f"{error}; {done} had already gone to the other bundle") from error
        return iter(changes)

    def _call(self, stub: Any, method: str, request: Any, timeout_s: float) -> Iterator[Any]:
        for address in self.servers:
            channel = channels.open_channel(address, self._security, patient=True)
            with channel, explained(address):
                reply = getattr(stub(channel), method)(request, timeout=timeout_s)
            yield reply


class Subscription(Streams[tuple[pb.PositionBatch, pb.Legend]]):
    """Merges the shards, drops repeats, and reconnects by itself. It is live once it is made."""

    def __init__(
        self,
        servers: Sequence[Address],
        security: channels.Security,
        request: pb.Subscription,
        keep_repeats: bool,
    ) -> None:
        self._keep_repeats = keep_repeats
        self.gaps = 0  # streams that broke: what was published until they were back is missing
        self.missed = 0  # positions that a server skipped because we were too slow
        self.repeats = 0  # bursts that came again, from another server or run
        self._request = request
        self._seen: BurstLog | None = None
        super().__init__(servers, security, self._batches_from, self._note_break)

    def __iter__(self) -> Iterator[Position]:
        for batch, legend in self.batches():
            names, receivers = dict(legend.tag_names), list(legend.receivers)
            rows = zip(*(getattr(batch, key).tolist() for key in batch.names()), strict=True)
            for tag, utc_ns, _, at, radius_m, z_m, track, track_m, speed, used, late, doubt in rows:
                yield Position(
                    tag,
                    names.get(tag),
                    utc_ns,
                    tuple(at),
                    radius_m,
                    tuple(track),
                    tuple(speed),
                    tuple(compress(receivers, used)),
                    z_assumed=z_m == 0,
                    late=late,
                    z_radius_m=z_m,
                    tracked_radius_m=track_m,
                    time_in_doubt=doubt,
                    address=legend.tag_addresses.get(tag),
                )

    def batches(self) -> Iterator[tuple[Positions, pb.Legend]]:
        """Positions as arrays, which keeps up with any rate, and what their `used` refers to."""
        for batch, legend in self._items():
            if batch.tag:
                self.missed += batch.missed
                if len(positions := self._fresh(position_batches.unpack(batch, legend), legend)):
                    yield positions, legend

    def _fresh(self, positions: Positions, legend: pb.Legend) -> Positions:
        if self._seen is None:
            base = TimeBase(0, legend.counter_bits, legend.counter_rate_hz, 1)
            self._seen = TimeLog() if legend.free_clocks else BurstLog(base)
        ids = BurstIds(positions.tag, positions.counter, positions.utc_ns)
        fresh = ~self._seen.holds(ids)
        if legend.free_clocks:  # a quick tag's next burst is no repeat, and repeats are late
            fresh |= ~positions.late
        self._seen.add(ids[fresh])
        self.repeats += len(fresh) - int(fresh.sum())
        return positions if self._keep_repeats or fresh.all() else positions[fresh]

    def _batches_from(self, stub: Any) -> Iterator[tuple[pb.PositionBatch, pb.Legend]]:
        legend = pb.Legend()
        for batch in stub.Subscribe(self._request):
            legend = batch.legend if batch.HasField("legend") else legend
            yield batch, legend

    def _note_break(self, address: Address) -> None:
        log.warning("the stream from %s broke; positions are missing until it is back", address)
        self.gaps += 1
