"""Sends raw windows to a server for `cirloc record`, on a thread and a connection of their own."""

import logging
import random
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

import grpc

from cirloc_edge.sources import Reading
from cirloc_edge.tag_sample import TagSample
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import RecordingsStub
from cirloc_shared import capture, channels, datagram
from cirloc_shared.address import Address
from cirloc_shared.columns import Windows

log = logging.getLogger(__name__)

BLOCK_S = 0.05
"""The readings of so long become one block of the capture."""
MAX_WAITING_BYTES, MAX_PART_BYTES = 16 << 20, 256 << 10
UPLOAD_S = 30.0
PINGS, CLOCK_READINGS = 4, 16


class Recorder:
    def __init__(self, receiver: str, security: channels.Security) -> None:
        self._receiver, self._security = receiver, security
        self._uploads: list[_Upload] = []  # one for each server that has asked

    def start(self, server: Address, order: pb.RecordOrder) -> None:
        upload = _Upload(self._receiver, order)
        self._uploads = [*(each for each in self._uploads if each.taking), upload]
        threading.Thread(target=upload.run, args=(server, self._security), daemon=True).start()

    def add(self, reading: Reading, now_ns: int) -> None:
        """It costs the agent's loop no more than an append."""
        for upload in self._uploads:
            if upload.taking and (reading.watermark is not None or len(reading.windows)):
                upload.readings.append((reading, now_ns))


class _Upload:
    """Blocks are stamped with the server's UTC, so that no host's own clock matters."""

    def __init__(self, receiver: str, order: pb.RecordOrder) -> None:
        self.taking, self.readings = True, deque[tuple[Reading, int]]()
        self._receiver, self._order = receiver, order
        self._end_s = time.monotonic() + order.seconds
        self._sample = TagSample(order.bytes_per_s, order.tags)
        self._codec = datagram.Codec(order.taps)
        self._blocks = deque[tuple[list[bytes], int]]()  # datagrams, and when they were read
        self._waiting_bytes = self._sequence = 0
        self._incomplete = False
        self._to_utc_ns = deque[int](maxlen=CLOCK_READINGS)  # the largest was the least delayed

    def run(self, server: Address, security: channels.Security) -> None:
        log.info("recording for %g s", self._order.seconds)
        try:
            with channels.open_channel(server, security, patient=True) as channel:
                self._send_all(RecordingsStub(channel))
        except grpc.RpcError as error:
            log.warning("the recording has ended early: %s", error.details())
        finally:
            self.taking = False
            self.readings.clear()
            self._blocks.clear()

    def _send_all(self, stub: Any) -> None:
        # Agents begin in turns, so that the server does not meet all of them at once.
        self._gather_until(time.monotonic() + random.uniform(0, self._order.period_s))
        for _ in range(PINGS):
            self._send(stub, pb.RawPart())
        while self.taking or self._blocks:
            due_s, blocks = time.monotonic() + self._order.period_s, bytearray()
            while self._blocks and len(blocks) < MAX_PART_BYTES:
                datagrams, read_ns = self._blocks.popleft()
                self._waiting_bytes -= sum(map(len, datagrams))
                blocks += b"".join(capture.blocks(datagrams, read_ns + max(self._to_utc_ns)))
            more = bool(self._blocks)
            try:
                self._send(stub, pb.RawPart(blocks=bytes(blocks)))
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or not self.taking:
                    raise
                self._incomplete = True
            if not more:
                self._gather_until(due_s)
        self._send(stub, pb.RawPart(last=True))

    def _send(self, stub: Any, part: pb.RawPart) -> None:
        part.order, part.receiver = self._order.id, self._receiver
        part.tag_share, part.incomplete = self._sample.share, self._incomplete
        call, answered_ns = stub.Upload.future(part, timeout=UPLOAD_S), 0
        while not answered_ns:
            with suppress(grpc.FutureTimeoutError):
                receipt, answered_ns = call.result(BLOCK_S), time.monotonic_ns()
            self._gather()
        self._to_utc_ns.append(receipt.utc_ns - answered_ns)
        self._sample.share = min(self._sample.share, receipt.tag_share)

    def _gather_until(self, due_s: float) -> None:
        while self.taking and time.monotonic() < due_s:
            time.sleep(BLOCK_S)
            self._gather()

    def _gather(self) -> None:
        """Make a block of the readings that have come."""
        self.taking = time.monotonic() < self._end_s
        taken = [self.readings.popleft() for _ in range(len(self.readings))]
        if not taken:
            return
        (last, read_ns), windows = taken[-1], Windows.concatenate([r.windows for r, _ in taken])
        watermark = int(last.windows.window_start[-1]) if last.watermark is None else last.watermark
        windows = self._sample(windows, read_ns)
        datagrams = self._codec.pack(windows, self._sequence, watermark, datagram.MAX_BYTES)
        self._sequence += len(datagrams)
        if self._waiting_bytes > MAX_WAITING_BYTES:
            self._incomplete = True
        else:
            self._waiting_bytes += sum(map(len, datagrams))
            self._blocks.append((datagrams, read_ns))
