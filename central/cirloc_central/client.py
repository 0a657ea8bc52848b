"""The Python client: positions from one server or from all shards, status and upgrades."""

import logging
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Self

import grpc

from cirloc_central import position_batches
from cirloc_central.joining.burst_log import BurstIds, BurstLog, TimeLog
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import AdminStub, LocationsStub
from cirloc_shared import channels, schema, wire
from cirloc_shared.address import DEFAULT_SERVER, Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.lasting_channel import LastingChannel
from cirloc_shared.site import Point
from cirloc_shared.status import ServerStatus
from cirloc_shared.timebase import TimeBase

log = logging.getLogger(__name__)

CONNECT_S = 5.0
UPGRADE_S = 60.0
SLOWEST_BYTES_PER_S = 32_000
"""An upgrade may also take as long as its bundle needs on such a link."""
_FINAL = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.INVALID_ARGUMENT)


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
            with channel, _explained(address):
                reply = getattr(stub(channel), method)(request, timeout=timeout_s)
            yield reply


@contextmanager
def _explained(address: Address) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        problem = error.details()
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            problem = f"no server answers, or its TLS differs from ours ({problem})"
        raise CirlocError(f"{address}: {problem}") from error


class Subscription:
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
        self._channels = [LastingChannel(address, security, LocationsStub) for address in servers]
        self._queue = queue.Queue[tuple[pb.PositionBatch, pb.Legend] | CirlocError | None](64)
        self._closed = threading.Event()
        self._seen: BurstLog | None = None
        outcomes = queue.Queue[CirlocError | None]()
        for address, channel in zip(servers, self._channels, strict=True):
            arguments = (address, channel, request, outcomes)
            threading.Thread(target=self._follow, args=arguments, daemon=True).start()
        for _ in servers:
            if error := outcomes.get():
                self.close()
                raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the iteration. It may be called from another thread."""
        self._closed.set()
        for channel in self._channels:
            channel.close()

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
        while not (self._closed.is_set() and self._queue.empty()):
            try:
                item = self._queue.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(item, CirlocError):
                raise item
            if item is None:
                self.gaps += 1
                continue
            batch, legend = item
            self.missed += batch.missed
            positions = self._fresh(position_batches.unpack(batch, legend), legend)
            if len(positions):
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

    def _follow(
        self,
        address: Address,
        channel: LastingChannel,
        request: pb.Subscription,
        outcomes: "queue.Queue[CirlocError | None]",
    ) -> None:
        give_up_s: float | None = time.monotonic() + CONNECT_S
        while not self._closed.is_set():
            legend = None
            try:
                with _explained(address):
                    for batch in channel.stub().Subscribe(request):
                        legend = batch.legend if batch.HasField("legend") else legend
                        if give_up_s:
                            outcomes.put(give_up_s := None)
                        if legend and batch.tag:
                            self._put((batch, legend))
            except ValueError:  # the channel is closed
                return
            except CirlocError as error:
                code = error.__cause__.code()  # type: ignore[union-attr]
                if give_up_s and (
                    code != grpc.StatusCode.UNAVAILABLE or time.monotonic() > give_up_s
                ):
                    outcomes.put(error)
                    return
                if code in _FINAL:
                    self._put(error)
                    return
            if legend and not self._closed.is_set():
                log.warning(
                    "the stream from %s broke; positions are missing until it is back", address
                )
                self._put(None)
            self._closed.wait(channels.RECONNECT_S)

    def _put(self, item: tuple[pb.PositionBatch, pb.Legend] | CirlocError | None) -> None:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._queue.put(item, timeout=0.1)
                return
