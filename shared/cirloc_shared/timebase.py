"""Radio time: integer fine ticks, and counters that wrap."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.site import Radio

LIGHT_M_PER_S = 299_792_458.0
GATE_S = 10e-6
"""Records of one tag that lie this close together are one burst."""
FREE_GATE_S = 200e-6
"""The same for free clocks, which are known only roughly when their records are joined."""

Ticks = TypeVar("Ticks", int, NDArray[np.int64])


def unwrap(counter: Ticks, near: int, bits: int) -> Ticks:
    """The time nearest to `near` at which a counter of `bits` bits (62 at most) reads `counter`."""
    half = 1 << (bits - 1)
    return ((counter - near + half) & (2 * half - 1)) - half + near


@dataclass(frozen=True, slots=True)
class TimeBase:
    """Fine ticks: the radio's tick, halved until it is 32 ps (1 cm) or less.

    A *counter* is a time in fine ticks modulo 2 ** bits. It is the same on every host.
    """

    shift: int  # a tick is 2 ** shift fine ticks
    bits: int
    rate_hz: float  # fine ticks a second
    per_tap: float  # fine ticks a tap
    free_clocks: bool = False

    @classmethod
    def of(cls, radio: Radio) -> "TimeBase":
        shift = max(0, math.ceil(math.log2(1 / (32e-12 * radio.tick_rate_hz))))
        rate_hz = radio.tick_rate_hz * 2**shift
        # 56 bits last for days, and leave an int64 room to count wraps for years.
        bits = min(radio.counter_bits + shift, 56)
        return cls(shift, bits, rate_hz, rate_hz / radio.sample_rate_hz, radio.clocks == "free")

    @property
    def gate_s(self) -> float:
        return FREE_GATE_S if self.free_clocks else GATE_S

    @property
    def gate(self) -> int:
        return self.ticks(self.gate_s)

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    def ticks(self, seconds: float) -> int:
        return round(seconds * self.rate_hz)

    @property
    def wrap_ns(self) -> float:
        return (1 << self.bits) / self.rate_hz * 1e9

    def unwrap_before(self, counter: Ticks, watermark: int) -> Ticks:
        """The time of a record, which lies before its watermark or only a little after it."""
        return unwrap(counter, watermark - 3 * (1 << self.bits) // 8, self.bits)

    def counter(
        self, window_start: NDArray[np.int64], taps: NDArray[np.float32] | float = 0.0
    ) -> NDArray[np.int64]:
        """The counter at `taps` taps into windows that start at `window_start` hardware ticks."""
        counter: NDArray[np.int64] = ((window_start << self.shift) + self.of_taps(taps)) & self.mask
        return counter

    def of_taps(self, taps: NDArray[np.float32] | float) -> NDArray[np.int64]:
        ticks: NDArray[np.float64] = np.rint(np.multiply(taps, self.per_tap, dtype=np.float64))
        return ticks.astype(np.int64)

    def relative_m(
        self, t_cir: NDArray[np.int64], heard: NDArray[np.bool_], offset_s: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Calibrated arrival times in metres, less each burst's median; 0 where not heard.

        `t_cir` is [burst, receiver] in fine ticks, wrapped or not. `offset_s` is [receiver], or
        has the same shape.
        """
        rows = np.arange(len(t_cir))
        ticks = unwrap(t_cir - t_cir[rows, heard.argmax(axis=1), None], 0, self.bits)
        metres = np.where(heard, (ticks / self.rate_hz - offset_s) * LIGHT_M_PER_S, np.inf)
        ordered, count = np.sort(metres, axis=1), heard.sum(axis=1)
        median = (ordered[rows, (count - 1) // 2] + ordered[rows, count // 2]) / 2
        median[count == 0] = 0
        return np.where(heard, metres - median[:, None], 0).astype(np.float32)


@dataclass(slots=True)
class RadioClock:
    """Ties radio time to a host's clock, which counts the wraps through a gap of any length."""

    base: TimeBase
    ticks: int  # the unwrapped radio time ...
    host_ns: int  # ... at this reading of the host's clock

    def at(self, host_ns: int) -> int:
        return self.ticks + self.base.ticks((host_ns - self.host_ns) * 1e-9)

    def unwrap(self, counter: int, host_ns: int) -> int:
        """The radio time of a counter that was read at about `host_ns`."""
        return unwrap(counter, self.at(host_ns), self.base.bits)

    def when_ns(self, ticks: int) -> int:
        return self.host_ns + round((ticks - self.ticks) * 1e9 / self.base.rate_hz)

    def host_time_ns(self, ticks: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.host_ns + ((ticks - self.ticks) * (1e9 / self.base.rate_hz)).astype(np.int64)
