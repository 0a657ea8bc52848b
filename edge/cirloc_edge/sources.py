"""Where an agent's windows come from."""

import logging
import select
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from cirloc_shared import datagram
from cirloc_shared.address import Address
from cirloc_shared.capture import CaptureWriter
from cirloc_shared.columns import Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site

log = logging.getLogger(__name__)

FIRST_PORT = 47000
BUFFER_BYTES = 4 << 20
STRAGGLER_S = 0.02
MAX_SEQUENCE_STEP = 1 << 24
"""A larger jump of the sequence number is a restart of the FPGA, not a loss."""


@dataclass(frozen=True, slots=True)
class Reading:
    windows: Windows
    watermark: int | None  # hardware ticks: no later window starts before it; None if unknown
    datagrams: int = 0
    lost_datagrams: int = 0
    bad_datagrams: Counter[str] = field(default_factory=Counter)  # by reason
    addresses: frozenset[str] = frozenset()  # of the windows' tags, where they have one
    delay_ns: int = 0  # how long the watermark may have been on its way


class Source(Protocol):
    def read(self, timeout_s: float) -> Reading | None:
        """All that has arrived; None if nothing does within `timeout_s`."""


def default_address(site: Site, receiver: str) -> Address:
    """Where a receiver's agent listens unless it is told otherwise."""
    index = site.index(receiver)
    return Address.parse(site.receivers[index].listen or str(FIRST_PORT + index))


class UdpPort:
    """Takes datagrams from the address `fpga`. Others may bind a `shared` port too."""

    def __init__(self, listen: Address, fpga: str | None, shared: bool = False) -> None:
        if fpga is None and not listen.is_loopback:
            raise CirlocError(
                f"{listen} is open to other hosts, so the agent must know its FPGA's address: "
                "give --fpga, or the receiver's `fpga` in the site file"
            )
        family, bound = listen.resolve()
        self._fpga = fpga and _as_sender(fpga, family)
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        if family == socket.AF_INET6:  # [::] takes IPv4 too, whatever the system's default
            self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, shared)
        try:
            self._socket.bind(bound)
        except OSError as error:
            self._socket.close()
            raise CirlocError(f"cannot listen on {listen}: {error.strerror}") from error
        self.address = Address(listen.host, self._socket.getsockname()[1])
        self._socket.setblocking(False)
        self._poll, self._buffer = select.poll(), memoryview(bytearray(datagram.MAX_BYTES))
        self._poll.register(self._socket, select.POLLIN)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        # Linux reports twice what it has granted; the other half is for its own bookkeeping.
        granted = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2
        if granted < BUFFER_BYTES:
            log.warning(
                "the UDP buffer holds only %d kB, so a pause may lose datagrams at high rates; "
                "raise it with: sysctl -w net.core.rmem_max=%d",
                granted >> 10,
                BUFFER_BYTES,
            )

    def wait(self, timeout_s: float) -> bool:
        return bool(self._poll.poll(timeout_s * 1e3))

    def close(self) -> None:
        self._socket.close()

    def drain(self) -> tuple[list[bytes], int]:
        """The datagrams that wait, and how many came from other addresses."""
        receive, buffer, fpga = self._socket.recvfrom_into, self._buffer, self._fpga
        datagrams, strangers, room = [], 0, 2 * BUFFER_BYTES
        try:
            while room > 0:  # a flood must not keep us here
                size, sender = receive(buffer)
                room -= size + 256
                if fpga is None or sender[0] == fpga:
                    datagrams.append(buffer[:size].tobytes())
                else:
                    strangers += 1
        except BlockingIOError:
            pass
        return datagrams, strangers


def _as_sender(fpga: str, family: socket.AddressFamily) -> str:
    """The address that a socket of this family gives for the FPGA's datagrams."""
    own_family, (address, _) = Address(fpga, 0).resolve()
    if own_family == family:
        return address
    if family == socket.AF_INET6:
        return f"::ffff:{address}"
    raise CirlocError(f"the FPGA at {fpga} uses IPv6, so its agent must listen on IPv6 too")


class UdpSource:
    """Datagrams from the FPGA at the address `fpga`."""

    capture: CaptureWriter | None = None

    def __init__(self, listen: Address, taps: int, fpga: str | None = None) -> None:
        self._port, self._codec = UdpPort(listen, fpga), datagram.Codec(taps)
        self.address = self._port.address
        self._uncaptured = 0
        self._sequence: int | None = None
        self._newest: int | None = None  # the sequence number of the latest watermark
        self._held: list[bytes] = []
        self._strangers, self._is_fresh = 0, False

    def hold_heartbeats(self, timeout_s: float) -> bool:
        """Keep what arrives for `read`, at far less cost. Say whether it was just a heartbeat."""
        before, self._is_fresh = len(self._held), self._hold(timeout_s)
        return len(self._held) == before + 1 and len(self._held[-1]) == datagram.HEADER_BYTES

    def hold_until(self, is_enough: Callable[[int], bool], timeout_s: float) -> None:
        """Keep what arrives for `read`, until a watermark `is_enough` or the time is up."""
        until_s = time.monotonic() + timeout_s
        while (left_s := until_s - time.monotonic()) > 0 and self._hold(left_s):
            self._is_fresh = True
            if not self._held or is_enough(datagram.stamp_of(self._held[-1])[1]):
                return

    def read(self, timeout_s: float) -> Reading | None:
        if not self._is_fresh:  # a watermark that has been held would pass for a step of the clock
            self._is_fresh = self._hold(timeout_s)
        if not self._is_fresh:
            return None
        # So would a straggler's. Unless the FPGA has restarted, a newer datagram follows it soon.
        until_s = time.monotonic() + STRAGGLER_S
        while self._holds_only_stragglers() and (left_s := until_s - time.monotonic()) > 0:
            self._hold(left_s)
        datagrams, strangers = self._held, self._strangers
        self._held, self._strangers, self._is_fresh = [], 0, False
        parsed = self._codec.parse(datagrams)
        if parsed.sequences:
            self._newest = parsed.newest
        if self.capture:
            self.capture.append(datagrams, time.time_ns())
            if uncaptured := self.capture.lost - self._uncaptured:
                parsed.bad["not captured"] = uncaptured
                self._uncaptured += uncaptured
        if strangers:
            parsed.bad["address"] = strangers
        count, lost = len(datagrams) + strangers, self._lost(parsed.sequences)
        return Reading(parsed.windows, parsed.watermark, count, lost, parsed.bad)

    def close(self) -> None:
        self._port.close()

    def _holds_only_stragglers(self) -> bool:
        if self._newest is None or not self._held:
            return False
        return all(datagram.is_straggler(datagram.stamp_of(d)[0], self._newest) for d in self._held)

    def _hold(self, timeout_s: float) -> bool:
        if arrived := self._port.wait(timeout_s):
            datagrams, strangers = self._port.drain()
            self._held += datagrams
            self._strangers += strangers
        return arrived

    def _lost(self, sequences: list[int]) -> int:
        if not sequences:
            return 0
        last = sequences[0] - 1 if self._sequence is None else self._sequence
        step, self._sequence = (sequences[-1] - last) % 2**32, sequences[-1]
        return max(0, step - len(sequences)) if step < MAX_SEQUENCE_STEP else 0
