"""What was known of the clocks after each beacon, and from that, any link's site time."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.clocks.covariance import Floats, Rows, offset_noise
from cirloc_central.clocks.filter import HOST_ERROR_S, NO_GROUP, Beacon, ClockFilter, Snapshot
from cirloc_central.clocks.paths import BeaconPaths
from cirloc_shared.columns import Columns
from cirloc_shared.timebase import GATE_S, LIGHT_M_PER_S, TimeBase, unwrap

MOST_DOUBT_M = 3.0
"""A clock that may be off by more, 10 ns, is not known."""
WORSE_THAN_OTHERS, HARMLESS_DOUBT_M = 3.0, 0.15
"""Nor is one used that is so many times as doubtful as most in its burst, unless that is little."""
STATES_A_SECOND = 12_800
"""No more are kept. With 256 receivers, a snapshot replaces one of the same 20 ms."""
KEEP_S = 70.0
"""A server remembers the clocks for longer than any agent keeps a backlog."""
UNSETTLED_S = 4.0
"""For so long, one beacon keeps a clock within the join's gate, whatever its rate."""


@dataclass(frozen=True, slots=True)
class Timed(Columns):
    """Links in site time. Where `known` is false, the rest is zero."""

    t_cir: NDArray[np.int64]  # [burst, slot], a counter
    doubt_m: NDArray[np.float32]  # [burst, slot], the standard error of the link's clock
    known: NDArray[np.bool_]  # [burst, slot]


class ClockHistory:
    """A filter, and its snapshots of the last `keep_s` seconds."""

    def __init__(self, base: TimeBase, paths: BeaconPaths, keep_s: float = np.inf) -> None:
        self.filter = ClockFilter(base, paths)
        self.latest: Snapshot | None = None
        self._base, self._keep_s = base, keep_s
        self._columns: dict[str, NDArray[Any]] = {}  # each field of Snapshot, [snapshot, ...]
        self._count = 0

    def add(self, beacon: Beacon) -> None:
        if self.latest:
            beacon = beacon._replace(host_s=max(beacon.host_s, self.latest.host_s))
            rate_hz = STATES_A_SECOND / len(self.latest.counter)
            self._count -= int(beacon.host_s * rate_hz) == int(self.latest.host_s * rate_hz)
        self.latest = self.filter.add(beacon)
        values = {each.name: getattr(self.latest, each.name) for each in fields(Snapshot)}
        values["covariance"] = values["covariance"].astype(np.float32)
        if not self._columns:
            self._columns = {name: np.array([value]) for name, value in values.items()}
        elif self._count == len(self._columns["host_s"]):
            self._make_room(beacon.host_s - self._keep_s)
        for name, value in values.items():
            self._columns[name][self._count] = value
        self._count += 1

    def __call__(
        self,
        host_s: Floats,
        receiver: NDArray[np.integer],
        counter: NDArray[np.int64],
        heard: NDArray[np.bool_],
    ) -> Timed:
        """Time each burst by the beacons before it alone.

        `host_s` [burst] is about when it came, and the others are [burst, slot].
        """
        if not self._count:
            return Timed(counter * 0, np.zeros(heard.shape, np.float32), heard & False)
        base, columns, bursts = self._base, self._columns, np.arange(len(heard))
        # The host's clock is too rough to say on which side of a beacon a burst lies.
        rough = self._before(host_s)
        elapsed_s, known = self._elapsed_s(rough, host_s, receiver, counter)
        middle_s = elapsed_s[bursts, _median_slot(elapsed_s, known & heard)]
        index = self._by_site_time(rough, np.where((known & heard).any(axis=1), middle_s, 0))

        elapsed_s, known = self._elapsed_s(index, host_s, receiver, counter)
        at = index[:, None], receiver
        known &= heard & columns["trusted"][at] & (elapsed_s > -GATE_S)
        doubt_m = _doubt_m(columns["covariance"][at], columns["wander"][at], elapsed_s)
        known &= doubt_m < MOST_DOUBT_M
        middle, group = (bursts, _median_slot(elapsed_s, known)), columns["group"][at]
        known &= np.abs(elapsed_s - elapsed_s[middle][:, None]) < GATE_S
        known &= group == group[middle][:, None]
        usual_m = doubt_m[bursts, _median_slot(doubt_m, known), None]
        known &= doubt_m < np.maximum(WORSE_THAN_OTHERS * usual_m, HARMLESS_DOUBT_M)
        ticks = np.rint(elapsed_s * known * base.rate_hz).astype(np.int64)
        t_cir = (columns["site_time"][index, None] + ticks) & base.mask
        return Timed(t_cir * known, (doubt_m * known).astype(np.float32), known)

    def roughly(self, host_s: float, receiver: int, counter: int) -> int | None:
        """One counter's site time, good enough for the join; None if that clock is not known.

        Later beacons may serve, for a backlog from before the receiver was first known.
        """
        if self.latest is None:
            return None
        index, last = self._index(host_s), self._count - 1
        trusted = self._columns["trusted"][:, receiver]
        for each in (index, last) if trusted[index] or not trusted[last] else (last, index):
            if (site_time := self._by_snapshot(each, host_s, receiver, counter)) is not None:
                return site_time
        return None

    def as_known_then(self, host_s: float, receiver: int, counter: int) -> int | None:
        """The same, but only if the beacons before it had settled that clock."""
        if self.latest and self._columns["trusted"][index := self._index(host_s), receiver]:
            return self._by_snapshot(index, host_s, receiver, counter)
        return None

    def is_known_since(self, receiver: int | Rows, host_s: float) -> bool:
        """Whether later beacons have confirmed the clock of that receiver, or of all of these."""
        trusted = self.latest is not None and self.latest.trusted[receiver]
        return bool(np.all(trusted & (self.filter.heard_s[receiver] > host_s)))

    def doubt_m(self, after_s: float) -> Floats:
        """[receiver] each clock's standard error so long after the latest beacon, or NaN."""
        latest = self.latest
        assert latest is not None
        elapsed_s = np.full(len(latest.wander), after_s)
        return np.where(
            latest.trusted, _doubt_m(latest.covariance, latest.wander, elapsed_s), np.nan
        )

    def _index(self, host_s: float) -> int:
        is_new = self.latest and host_s >= self.latest.host_s
        return self._count - 1 if is_new else int(self._before(np.array(host_s)))

    def _by_snapshot(self, index: int, host_s: float, receiver: int, counter: int) -> int | None:
        base, columns, at = self._base, self._columns, (index, receiver)
        since_s = host_s - columns["host_s"][index]
        settled = columns["trusted"][at] or abs(since_s) < UNSETTLED_S
        if columns["group"][at] == NO_GROUP or not settled:
            return None
        ticks = unwrap(counter - int(columns["counter"][at]), base.ticks(since_s), base.bits)
        elapsed_s = _site_seconds(ticks / base.rate_hz, *columns["state"][at].tolist())
        if abs(elapsed_s - since_s) >= HOST_ERROR_S:
            return None
        return (int(columns["site_time"][index]) + base.ticks(elapsed_s)) & base.mask

    def _before(self, host_s: Floats) -> NDArray[np.intp]:
        after = self._columns["host_s"][: self._count].searchsorted(host_s, "right")
        return np.maximum(after - 1, 0)

    def _by_site_time(self, index: NDArray[np.intp], elapsed_s: Floats) -> NDArray[np.intp]:
        """The last snapshot before the times that are `elapsed_s` after those at `index`."""
        base, host_s, site_time = self._base, self._columns["host_s"], self._columns["site_time"]
        nearby = (index[:, None] + np.arange(-4, 5)).clip(0, self._count - 1)
        after_s = host_s[nearby] - host_s[index, None]
        ticks = site_time[nearby] - site_time[index, None]
        after_s += _beyond_s(base, ticks, after_s)
        last = np.maximum((after_s <= elapsed_s[:, None]).sum(axis=1) - 1, 0)
        return np.asarray(nearby[np.arange(len(index)), last])

    def _elapsed_s(
        self,
        index: NDArray[np.intp],
        host_s: Floats,
        receiver: NDArray[np.integer],
        counter: NDArray[np.int64],
    ) -> tuple[Floats, NDArray[np.bool_]]:
        """[burst, slot] the site time since those snapshots, and where it is credible."""
        columns, at = self._columns, (index[:, None], receiver)
        since_s = (host_s - columns["host_s"][index])[:, None]
        own_s = since_s + _beyond_s(self._base, counter - columns["counter"][at], since_s)
        elapsed_s = _site_seconds(own_s, *columns["state"][at].transpose(2, 0, 1))
        credible = np.abs(elapsed_s - since_s) < HOST_ERROR_S
        return elapsed_s, credible & (columns["group"][at] != NO_GROUP)

    def _make_room(self, oldest_s: float) -> None:
        first = int(self._before(np.array(oldest_s)))
        self._count -= first
        for name, column in self._columns.items():
            grown = np.empty((self._count * 3 // 2 + 16, *column.shape[1:]), column.dtype)
            grown[: self._count] = column[first:]
            self._columns[name] = grown


def _beyond_s(base: TimeBase, ticks: NDArray[np.int64], about_s: Floats) -> Floats:
    """By how much a difference of counters exceeds `about_s`, which counts its wraps."""
    whole = np.rint(about_s * base.rate_hz)
    return (unwrap(ticks - whole.astype(np.int64), 0, base.bits) + whole) / base.rate_hz - about_s


def _site_seconds(own_s: Any, offset: Any, rate: Any, change: Any) -> Any:
    """From the time that a receiver has counted since a snapshot, and its state then."""
    site_s = (own_s - offset / LIGHT_M_PER_S) / (1 + rate / LIGHT_M_PER_S)
    return site_s - change / LIGHT_M_PER_S * site_s**2 / 2


def _doubt_m(covariance: NDArray[np.floating], wander: Floats, elapsed_s: Floats) -> Floats:
    ahead = np.stack([np.ones_like(elapsed_s), elapsed_s, elapsed_s**2 / 2], axis=-1)
    variance = np.einsum("...i,...ij,...j->...", ahead, covariance, ahead)
    return np.asarray(np.sqrt(np.abs(variance) + wander * offset_noise(elapsed_s)))


def _median_slot(values: Floats, among: NDArray[np.bool_]) -> NDArray[np.intp]:
    """[burst] the slot that holds the median of the `values` [burst, slot] that are `among`."""
    order = np.argsort(np.where(among, values, np.inf), axis=1)
    return np.asarray(order[np.arange(len(order)), np.maximum(among.sum(axis=1) - 1, 0) // 2])
