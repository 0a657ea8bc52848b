"""The UDP datagram that an FPGA sends to its agent. docs/datagram.md gives it to the bit."""

import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cirloc_shared.columns import Windows

MAGIC = b"CIRL"
VERSION = 1
MAX_BYTES = 65_507
ETHERNET_BYTES = 1472
MOST_REORDERED = 1024
"""A datagram up to so far behind in the sequence is a straggler. Beyond, the FPGA restarted."""

_FORMAT = struct.Struct("<4sBBH")  # magic, version, sample type, taps
_STAMP = struct.Struct("<Iq")  # sequence, watermark
_HEADER = struct.Struct(f"<{_FORMAT.size}sIq")  # both, with the first as bytes
HEADER_BYTES = _HEADER.size
_SAMPLE_TYPES = ("<i2", "<f4")


@dataclass(frozen=True, slots=True)
class Parsed:
    windows: Windows
    sequences: list[int]  # of the well-formed datagrams
    newest: int  # the sequence number of the last of them that is no straggler ...
    watermark: int | None  # ... and its watermark, in hardware ticks
    bad: Counter[str]  # the others, by reason


class Codec:
    """Reads and writes the datagrams of a radio whose windows have `taps` taps."""

    def __init__(self, taps: int) -> None:
        self._records = {
            _FORMAT.pack(MAGIC, VERSION, code, taps): np.dtype(
                [("tag", "<u4"), ("window_start", "<i8"), ("cir", sample, (taps, 2))]
            )
            for code, sample in enumerate(_SAMPLE_TYPES)
        }
        self._sizes = {prefix: record.itemsize for prefix, record in self._records.items()}
        self._nothing = _windows(b"", next(iter(self._records.values())))

    def parse(self, datagrams: Iterable[bytes]) -> Parsed:
        bodies: dict[bytes, list[bytes]] = {prefix: [] for prefix in self._records}
        sequences, newest, watermark, bad = [], 0, None, Counter[str]()
        sizes, read_header = self._sizes, _HEADER.unpack_from
        for datagram in datagrams:
            if (length := len(datagram) - HEADER_BYTES) < 0:
                bad["length"] += 1
                continue
            prefix, sequence, mark = read_header(datagram)
            if (size := sizes.get(prefix)) is None or length % size:
                bad["length" if size else _fault(prefix)] += 1
                continue
            if watermark is None or sequence == newest + 1 or not is_straggler(sequence, newest):
                newest, watermark = sequence, mark
            sequences.append(sequence)
            if length:
                bodies[prefix].append(datagram[HEADER_BYTES:])
        parts = [_windows(b"".join(body), self._records[p]) for p, body in bodies.items() if body]
        return Parsed(
            Windows.concatenate(parts or [self._nothing]), sequences, newest, watermark, bad
        )

    def pack(
        self, windows: Windows, sequence: int, watermark: int, max_bytes: int = ETHERNET_BYTES
    ) -> list[bytes]:
        """Datagrams numbered from `sequence`, at least one, for windows in the order of time.

        `watermark` promises that no window sent after these starts before it.
        """
        prefix, record = list(self._records.items())[windows.cir.dtype != np.int16]
        rows = np.empty(len(windows), record)
        for name in windows.names():
            rows[name] = getattr(windows, name)
        step = max(1, (max_bytes - HEADER_BYTES) // record.itemsize)
        body, size = rows.tobytes(), step * record.itemsize
        marks = [*windows.window_start[step::step].tolist(), watermark]
        return [
            prefix + _STAMP.pack((sequence + i) % 2**32, mark) + body[i * size : (i + 1) * size]
            for i, mark in enumerate(marks)
        ]


def stamp_of(datagram: bytes) -> tuple[int, int]:
    """Its sequence number and its watermark. The datagram is not checked."""
    return _STAMP.unpack_from(datagram[:HEADER_BYTES].ljust(HEADER_BYTES), _FORMAT.size)


def is_straggler(sequence: int, newest: int) -> bool:
    return 0 < (newest - sequence) % 2**32 <= MOST_REORDERED


def _windows(body: bytes, record: np.dtype[np.void]) -> Windows:
    rows = np.frombuffer(body, record)
    cir = rows["cir"]
    if cir.dtype.kind == "f":
        cir = cir.copy()
        # NaN, or a size whose square overflows, becomes a window with no signal, which is counted.
        cir[~(np.abs(cir) < 1e15).all(axis=(1, 2))] = 0
    return Windows(rows["tag"].copy(), rows["window_start"], cir)


def _fault(prefix: bytes) -> str:
    magic, version, sample_type, _ = _FORMAT.unpack(prefix)
    if magic != MAGIC:
        return "magic"
    if version != VERSION:
        return "version"
    return "sample type" if sample_type >= len(_SAMPLE_TYPES) else "taps"
