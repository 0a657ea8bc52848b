"""The JSON lines of Decawave's `listener` firmware, as windows. See docs/listener.md."""

import json
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import ieee802154, tag_addresses
from cirloc_shared.columns import Columns, Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Radio

TICK_RATE_HZ, TAP_TICKS, COUNTER_BITS = 128 * 499.2e6, 64, 40
ACCUMULATOR_TAPS = 2048
IMPULSE_TAP, IMPULSE_COUNTS = 4, 4096
"""A frame with no CIR becomes a window with this one impulse, which models take as a time alone."""
LEAST_EDGES, MOST_EDGES = 16, 256
"""How many frames of each kind `_Rounding` needs, and keeps."""
REASONS = {
    "message": "lines that hold no frame: boot messages, or noise from a wrong baud rate",
    "cut line": "lines that are cut off or damaged",
    "no first path": "frames in which the chip found no first path",
    "no sender": "frames with no source address, such as acknowledgements",
    "taps": "frames with fewer taps than the site file's `taps`",
}

_FRAME_START = re.compile(r'(?=\{"utime")')
_PART_OF_A_FRAME = re.compile(r'\{"ut|":|\]\}')
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class Frames(Columns):
    """What one board received."""

    windows: Any  # Windows, which is indexed like an array
    address: NDArray[np.object_]  # [frame], the sender's
    content: NDArray[np.object_]  # [frame], its bytes
    utime_us: NDArray[np.int64]  # [frame], the microcontroller's time, of 32 bits


class _Line(NamedTuple):
    tag: int
    address: str
    content: bytes
    utime_us: int
    stamp: int  # ticks, of the first path
    lead_taps: int  # from the window's start to the tap that the first path's index is rounded to
    fraction: int  # ticks by which that index is past a whole tap
    early_layout: bool
    taps: bytes  # int32: every I, then every Q


class _Skipped(Exception):
    """Its argument is the key in REASONS under which the line is counted."""


class Parser:
    """Reads the lines of one board."""

    def __init__(self, radio: Radio) -> None:
        require_decawave(radio)
        self._taps, self._rounding = radio.taps, _Rounding()
        impulse = np.zeros((2, radio.taps), np.int32)
        impulse[0, IMPULSE_TAP] = IMPULSE_COUNTS
        self._impulse = impulse.tobytes()

    def parse(self, lines: Iterable[str]) -> tuple[Frames, Counter[str]]:
        """The frames, and the count of all else by reason."""
        good, skipped = [], Counter[str]()
        for line in filter(str.strip, lines):
            # A prompt or a logger's time may stand before a frame, or a frame that was cut off.
            before, *starts = _FRAME_START.split(line)
            for text in starts if starts and "{" not in before else [before, *starts]:
                try:
                    good.append(self._line(text))
                except _Skipped as reason:
                    skipped[str(reason)] += 1
                except _MALFORMED:
                    skipped["cut line" if _PART_OF_A_FRAME.search(text) else "message"] += 1
        return self._frames(good), skipped

    def _line(self, text: str) -> _Line:
        fields = _decode(text, text.index("{"))[0]
        if "d" not in fields and "dlen" not in fields:
            raise _Skipped("cut line" if "fp_idx" in fields else "message")
        content = bytes.fromhex(fields["d"])
        if len(content) != fields.get("dlen", len(content)):
            raise _Skipped("cut line")
        utime_us = _whole(fields["utime"], 1 << 32)
        stamp = _whole(_first(fields["ts" if "ts" in fields else "ts0"]), 1 << COUNTER_BITS)
        if not stamp:
            raise _Skipped("no first path")
        if (address := ieee802154.sender(content)) is None:
            raise _Skipped("no sender")
        early_layout = "cir0" in fields
        lead_taps, fraction, taps = self._cir(fields.get("cir0" if early_layout else "cir"))
        tag = tag_addresses.tag_id(address)
        return _Line(
            tag, address, content, utime_us, stamp, lead_taps, fraction, early_layout, taps
        )

    def _cir(self, field: Any) -> tuple[int, int, bytes]:
        cir = _first(field) if field else {}
        real, imag = cir.get("real", []), cir.get("imag", [])
        if real == imag == []:
            return IMPULSE_TAP, 0, self._impulse
        if len(real) != len(imag):
            raise _Skipped("cut line")
        if len(real) < self._taps:
            raise _Skipped("taps")
        # The index counts 64ths of a tap, and is printed with three decimals.
        index = _whole(round(float(cir["fp_idx"]) * TAP_TICKS), ACCUMULATOR_TAPS * TAP_TICKS)
        taps = array("i", real[: self._taps] + imag[: self._taps]).tobytes()
        return _whole(cir["o"], ACCUMULATOR_TAPS), index % TAP_TICKS, taps

    def _frames(self, lines: list[_Line]) -> Frames:
        def column(name: str, dtype: type = np.int64) -> NDArray[Any]:
            return np.array([getattr(line, name) for line in lines], dtype)

        taps = np.frombuffer(b"".join(line.taps for line in lines), np.int32)
        # A DW3000's taps have 18 bits, which a float32 holds exactly.
        cir = taps.reshape(-1, 2, self._taps).transpose(0, 2, 1).astype(np.float32, order="C")
        lead_taps, fraction = column("lead_taps"), column("fraction")
        rounded_up = self._rounding(cir, lead_taps, fraction, column("early_layout", bool))
        start = column("stamp") - fraction - (lead_taps - rounded_up) * TAP_TICKS
        windows = Windows(column("tag", np.uint32), start % (1 << COUNTER_BITS), cir)
        return Frames(
            windows, column("address", object), column("content", object), column("utime_us")
        )


class _Rounding:
    """Tells whether a board's driver rounds the first path's index up, or to the nearest tap.

    Drivers have done both, and no line says which. The two differ by one tap, or 30 cm, for an
    index in the first half of a tap. So such frames' rising edges are compared with the others'.
    Until that is clear, the layout decides: the drivers of the early one rounded to the nearest.
    """

    def __init__(self) -> None:
        self._nearest: bool | None = None
        # How many taps later each edge was than rounding up would put it, by half of the tap.
        self._first_half = self._second_half = np.empty(0)

    def __call__(
        self,
        cir: NDArray[np.float32],
        lead_taps: NDArray[np.int64],
        fraction: NDArray[np.int64],
        early_layout: NDArray[np.bool_],
    ) -> NDArray[np.bool_]:
        """[frame], whether its index was rounded up."""
        second = fraction >= TAP_TICKS // 2
        first = (fraction > 0) & ~second
        late_taps = _rising_edge(cir) - (lead_taps - 1 + fraction / TAP_TICKS)
        self._first_half = np.append(self._first_half, late_taps[first])[-MOST_EDGES:]
        self._second_half = np.append(self._second_half, late_taps[second])[-MOST_EDGES:]
        if min(len(self._first_half), len(self._second_half)) >= LEAST_EDGES:
            apart_taps = float(np.median(self._first_half) - np.median(self._second_half))
            if abs(apart_taps - 0.5) > 0.25:
                self._nearest = apart_taps > 0.5
        nearest = early_layout if self._nearest is None else np.bool_(self._nearest)
        rounded_up: NDArray[np.bool_] = second | (first & ~nearest)
        return rounded_up


def require_decawave(radio: Radio) -> None:
    rates = ((radio.tick_rate_hz, TICK_RATE_HZ), (radio.sample_rate_hz, TICK_RATE_HZ / TAP_TICKS))
    if radio.counter_bits != COUNTER_BITS or not all(math.isclose(*pair) for pair in rates):
        raise CirlocError(
            "Decawave's listener needs these under [radio] in the site file: "
            "sample_rate_hz = 998.4e6, tick_rate_hz = 63.8976e9 and counter_bits = 40"
        )


def _rising_edge(cir: NDArray[np.float32]) -> NDArray[np.float64]:
    """[frame], the tap at which each window first reaches a third of its peak."""
    size, rows = np.hypot(cir[..., 0], cir[..., 1]), np.arange(len(cir))
    level = size.max(axis=1) / 3
    after = np.maximum((size >= level[:, None]).argmax(axis=1), 1)
    low, high = size[rows, after - 1], size[rows, after]
    edge: NDArray[np.float64] = after - (high - level) / np.maximum(high - low, 1)
    return edge


def _first(value: Any) -> Any:
    """A board with two receivers prints a list, and so does any board with later firmware."""
    return value[0] if isinstance(value, list) else value


def _whole(value: Any, limit: int) -> int:
    if type(value) is not int or not 0 <= value < limit:
        raise _Skipped("cut line")
    return value
