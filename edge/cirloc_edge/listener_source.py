"""A board with Decawave's `listener` firmware, as an agent's source."""

import logging
import time
from collections import Counter
from itertools import islice

from cirloc_edge.serial_lines import SerialLines
from cirloc_edge.sources import Reading, UdpPort
from cirloc_shared import datagram, listener
from cirloc_shared.address import Address
from cirloc_shared.capture import CaptureWriter
from cirloc_shared.columns import Windows
from cirloc_shared.listener_port import MOST_DELAY_MS, SerialPort
from cirloc_shared.site import Radio

log = logging.getLogger(__name__)

FRAME_TICKS = round(50e-6 * listener.TICK_RATE_HZ)
"""No frame is shorter, so none follows another sooner. That stands in for a watermark."""
LOGGED_TAGS = 32
"""The first so many are named in the log, for whoever writes the site file."""


class UdpLines:
    """A datagram is a line. Boards broadcast to one port, so their agents may share it."""

    def __init__(self, listen: Address, board: str | None) -> None:
        self._port = UdpPort(listen, board, shared=True)
        self.address, self.close = self._port.address, self._port.close

    def read(self, timeout_s: float) -> tuple[list[bytes], Counter[str]]:
        datagrams = self._port.drain()[0] if self._port.wait(timeout_s) else []
        return b"\n".join(datagrams).splitlines(), Counter()


class ListenerSource:
    """`board` is the only IP address from which a UDP port takes lines."""

    capture: CaptureWriter | None = None

    def __init__(self, port: SerialPort | Address, radio: Radio, board: str | None = None) -> None:
        self._parser, self._codec = listener.Parser(radio), datagram.Codec(radio.taps)
        self._lines = SerialLines(port) if isinstance(port, SerialPort) else UdpLines(port, board)
        self.address = self._lines.address
        self._captured = self._uncaptured = 0
        self._logged_reasons, self._logged_tags = set[str](), set[str]()

    def read(self, timeout_s: float) -> Reading | None:
        lines, mishaps = self._lines.read(timeout_s)
        if not (lines or mishaps):
            return None
        frames, skipped = self._parser.parse(line.decode("latin-1") for line in lines)
        addresses = frozenset(frames.address)
        self._log_news(skipped, addresses)
        windows, watermark, bad = frames.windows, None, skipped + mishaps
        if len(windows):
            watermark = int(windows.window_start[-1]) + FRAME_TICKS
            watermark %= 1 << listener.COUNTER_BITS
            bad += self._capture(windows, watermark)
        count = len(windows) + skipped.total()
        return Reading(windows, watermark, count, 0, bad, addresses, MOST_DELAY_MS * 10**6)

    def close(self) -> None:
        self._lines.close()

    def _log_news(self, skipped: Counter[str], addresses: frozenset[str]) -> None:
        for reason in skipped.keys() - self._logged_reasons:
            log.info("skipping and counting %s", listener.REASONS[reason])
            self._logged_reasons.add(reason)
        for address in islice(addresses - self._logged_tags, LOGGED_TAGS - len(self._logged_tags)):
            log.info("hearing tag %s", address)
            self._logged_tags.add(address)

    def _capture(self, windows: Windows, watermark: int) -> Counter[str]:
        """A capture holds the datagrams that an FPGA would have sent."""
        if self.capture is None:
            return Counter()
        datagrams = self._codec.pack(windows, self._captured, watermark)
        self.capture.append(datagrams, time.time_ns())
        self._captured += len(datagrams)
        before, self._uncaptured = self._uncaptured, self.capture.lost
        return Counter({"not captured": self._uncaptured - before})
