"""Joins the receivers' captures into bursts, a slice of time after another."""

import heapq
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.join import Join
from cirloc_central.joining.order import FAR
from cirloc_shared.capture import SUFFIX, Capture
from cirloc_shared.columns import Bursts, Cir, Columns, Records
from cirloc_shared.datagram import Codec
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Measurements
from cirloc_shared.site import Site
from cirloc_shared.timebase import GATE_S, RadioClock, TimeBase, unwrap

log = logging.getLogger(__name__)

SLICE_NS = 10**9
SLICE_BYTES = 8 << 20
PATIENCE_NS = 2 * 10**9
"""How long a burst waits for a receiver whose capture has fallen silent."""
SKEW_NS = 2 * 10**8
"""Clocks that differ by more than this disagree, or have jumped."""
MIN_RECEIVERS = 3
ALL_TIME = range(-(2**63), 2**63)

Block = tuple[int, list[bytes]]
Reading = tuple[int, int]  # the radio's counter, and the UTC in ns at which it arrived


@dataclass(frozen=True, slots=True)
class Captured(Columns):
    tag: NDArray[np.uint32]  # [burst]
    utc_ns: NDArray[np.int64]  # [burst]
    timed: NDArray[np.bool_]  # [burst], false where a clock jumped, so that UTC is only rough
    measurements: Any  # Measurements, which is indexed like an array

    @classmethod
    def merge(cls, parts: Sequence["Captured"]) -> "Captured":
        flat = (np.concatenate([getattr(p, key) for p in parts]) for key in cls.names()[:3])
        tag, utc_ns, timed = flat
        return cls(tag, utc_ns, timed, Measurements.concatenate([p.measurements for p in parts]))


@dataclass(frozen=True, slots=True)
class _Links(Columns):
    """Windows that wait for the other receivers' windows of their burst."""

    records: Records  # whose payload is the CIR
    receiver: NDArray[np.int16]  # [link]
    arrival_ns: NDArray[np.int64]  # [link]


class Captures:
    """The capture files in `paths`, which may be folders. The counts fill as `bursts` is read."""

    def __init__(self, site: Site, paths: Sequence[Path], window: range = ALL_TIME) -> None:
        self.site, self.window = site, window  # of UTC in ns
        self.windows = np.zeros(len(site.names), np.int64)  # [receiver], of the wanted tags
        self.joined = np.zeros(len(site.names), np.int64)  # [receiver], of those, in a burst
        self.tags: Counter[int] = Counter()  # windows, of all tags
        self.bad_datagrams: Counter[str] = Counter()
        self._base, self._codec = TimeBase.of(site.radio), Codec(site.radio.taps)
        found = (sorted(p.rglob(f"*{SUFFIX}")) if p.is_dir() else [p] for p in paths)
        self._files: list[tuple[int, Capture, Reading]] = []
        for path in dict.fromkeys(path.resolve() for path in itertools.chain(*found)):
            if not path.stat().st_size:  # the disk was full, or the power went, at its start
                continue
            capture = Capture(path)
            if capture.receiver not in site.names:
                raise CirlocError(f"{path} is from receiver {capture.receiver!r}, not in the site")
            blocks = iter(capture)
            starts = iter(lambda: list(itertools.islice(blocks, 100)), [])  # noqa: B023
            if reading := next(filter(None, map(self._reading, starts)), None):
                self._files.append((site.index(capture.receiver), capture, reading))
            else:
                log.warning("%s holds no datagram with %d taps", path, site.radio.taps)
        present = sorted({site.names[receiver] for receiver, _, _ in self._files})
        if len(present) < MIN_RECEIVERS:
            raise CirlocError(
                f"a survey needs the captures (*{SUFFIX}) of {MIN_RECEIVERS} receivers or more, "
                f"with the site's {site.radio.taps} taps; found: {', '.join(present) or 'none'}"
            )

    def bursts(self, tags: Sequence[int] | None = None) -> Iterator[Captured]:
        """The bursts of `tags`, or of all, that enough receivers heard, in the order of time."""
        base, receivers = self._base, len(self.site.names)
        waiting = list[_Links]()
        captured = np.isin(np.arange(receivers), [receiver for receiver, _, _ in self._files])
        clock, timed, held = None, True, list[Captured]()
        start_ns = end_ns = 0

        def take(watermarks: NDArray[np.int64], overdue_ns: int) -> None:
            if clock is None or not sum(map(len, waiting)):
                return
            links = _Links.concatenate(waiting)
            join = Join(links.records, links.receiver, base.ticks(GATE_S))
            arrival_ns = join.least(links.arrival_ns)
            ready = join.complete(watermarks) | (arrival_ns < overdue_ns)
            waiting[:] = [links[join.links(~ready)]]
            rows = np.flatnonzero(ready & (join.size >= MIN_RECEIVERS))
            rows = rows[np.argsort(join.start[rows])]
            bursts, utc_ns = join.bursts(rows), clock.host_time_ns(join.start[rows])
            rough_ns = utc_ns.clip(arrival_ns[rows] - PATIENCE_NS, end_ns + SKEW_NS)
            windows = self._measurements(bursts, bursts.t_cir, bursts.latents)
            held.append(Captured(bursts.tag, rough_ns, (utc_ns == rough_ns) & timed, windows))

        for start_ns, end_ns, by_receiver in self._slices():
            if readings := list(filter(None, map(self._reading, by_receiver.values()))):
                earlier, clock = clock, self._clock(readings, clock)
                ends = [self._reading(blocks[-1:]) for blocks in by_receiver.values()]
                after_ns = np.median([_lateness(clock, end) for end in ends if end] or [0])
                before_ns = _lateness(earlier, (clock.ticks, clock.host_ns)) if earlier else 0
                timed = abs(before_ns) < SKEW_NS and bool(abs(after_ns) < SKEW_NS)
            if clock is None:
                continue
            watermarks, near = np.where(captured, -FAR, FAR), clock.at(start_ns)
            for receiver, blocks in by_receiver.items():
                records, watermark = self._records(blocks, tags, near)
                self.windows[receiver] += len(records)
                watermarks[receiver] = watermark
                own, count = np.int16(receiver), len(records)
                waiting.append(_Links(records, np.full(count, own), np.full(count, start_ns)))
            take(watermarks, start_ns - PATIENCE_NS)
            if held:
                # Bursts that wait for a receiver come out later, and belong before these.
                oldest_ns = [int(links.arrival_ns.min(initial=end_ns)) for links in waiting]
                limit_ns = min(oldest_ns, default=end_ns) - SKEW_NS
                ordered = _in_order(held)
                count = int(np.searchsorted(ordered.utc_ns, limit_ns))
                held[:] = [ordered[count:]]
                yield ordered[:count]
        take(np.full(receivers, FAR), FAR)
        if held:
            yield _in_order(held)
        self._warn_of_damage()

    def _warn_of_damage(self) -> None:
        for _, capture, _ in self._files:
            if capture.skipped_bytes:
                log.warning(
                    "%s: skipped %d cut or damaged bytes", capture.path, capture.skipped_bytes
                )

    def _records(
        self, blocks: list[Block], tags: Sequence[int] | None, near: int
    ) -> tuple[Records, int]:
        """One receiver's windows as records whose payload is the CIR, and its watermark."""
        parsed = self._codec.parse(itertools.chain.from_iterable(map(itemgetter(1), blocks)))
        self.bad_datagrams += parsed.bad
        windows, base = parsed.windows, self._base
        if tags is not None:
            if len(self.tags) < 100_000:
                ids, counts = np.unique(windows.tag, return_counts=True)
                self.tags.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
            windows = windows[np.isin(windows.tag, tags)]
        t_cir = unwrap(base.counter(windows.window_start), near, base.bits)
        mark = parsed.watermark
        watermark = -FAR if mark is None else unwrap(mark << base.shift, near, base.bits)
        return Records(windows.tag, t_cir, windows.cir), watermark

    def _measurements(self, bursts: Bursts, counter: NDArray[np.int64], cir: Cir) -> Measurements:
        """Count the links of `bursts` as joined. `counter` and `cir` are [burst, slot]."""
        heard, receivers = bursts.heard, len(self.joined)
        burst, receiver = np.nonzero(heard)[0], bursts.receiver[heard]
        self.joined += np.bincount(receiver, minlength=receivers)
        start = counter[heard] >> self._base.shift
        return Measurements.from_links((len(bursts), receivers), burst, receiver, start, cir[heard])

    def _reading(self, blocks: list[Block]) -> Reading | None:
        """Of a few of these blocks, the one that was least delayed on its way."""
        readings = [
            (watermark << self._base.shift & self._base.mask, utc_ns)
            for utc_ns, datagrams in blocks[:: -(len(blocks) // 6 + 1)]
            if (watermark := self._codec.parse(datagrams[-2:]).watermark) is not None
        ]
        if not readings:
            return None
        clock = RadioClock(self._base, *readings[0])
        return min(readings, key=lambda reading: _lateness(clock, reading))

    def _clock(self, readings: list[Reading], earlier: RadioClock | None) -> RadioClock:
        """By the median receiver, so that no one host's or FPGA's clock decides."""
        clock = earlier or RadioClock(self._base, *readings[0])
        counter, utc_ns = sorted(readings, key=lambda r: _lateness(clock, r))[len(readings) // 2]
        return RadioClock(self._base, clock.unwrap(counter, utc_ns), utc_ns)

    def _skews_ns(self) -> dict[int, int]:
        """How far ahead of the others each host's clock is, where the radio's clock shows it."""
        owner = np.array([receiver for receiver, _, _ in self._files])
        readings = [reading for _, _, reading in self._files]
        clocks = (RadioClock(self._base, *reading) for reading in readings[:256])
        late_ns = max(
            (np.array([_lateness(clock, reading) for reading in readings]) for clock in clocks),
            key=lambda late_ns: len(set(owner[np.abs(late_ns) < SKEW_NS])),
        )
        skews = {}
        for receiver in set(owner.tolist()):
            skew_ns = int(min(late_ns[owner == receiver], key=abs))
            skews[receiver] = skew_ns if abs(skew_ns) >= SKEW_NS else 0
            if skews[receiver]:
                name = self.site.names[receiver]
                log.warning("the clock of %r is %+.1f s off; allowing for it", name, skew_ns / 1e9)
        return skews

    def _slices(self) -> Iterator[tuple[int, int, dict[int, list[Block]]]]:
        def stream(receiver: int, skew_ns: int) -> Iterator[tuple[int, int, list[bytes]]]:
            own = [(at[1], capture) for r, capture, at in self._files if r == receiver]
            # A file that was copied twice begins at the same time, and is read once.
            largest = dict(sorted(own, key=lambda pair: (pair[0], pair[1].path.stat().st_size)))
            for utc_ns, datagrams in itertools.chain(*largest.values()):
                if utc_ns - skew_ns in self.window:
                    yield utc_ns - skew_ns, receiver, datagrams

        by_receiver: dict[int, list[Block]] = {}
        start_ns = end_ns = size = 0
        streams = itertools.starmap(stream, self._skews_ns().items())
        for utc_ns, receiver, datagrams in heapq.merge(*streams):
            if by_receiver and (size > SLICE_BYTES or abs(utc_ns - start_ns) > SLICE_NS):
                yield start_ns, end_ns, by_receiver
                by_receiver = {}
            if not by_receiver:
                start_ns, size = utc_ns, 0
            by_receiver.setdefault(receiver, []).append((utc_ns, datagrams))
            end_ns, size = utc_ns, size + sum(map(len, datagrams))
        if not by_receiver:
            begin = datetime.fromtimestamp(min(at[1] for _, _, at in self._files) // 10**9, UTC)
            raise CirlocError(f"the captures hold nothing of that time; they begin at {begin}")
        yield start_ns, end_ns, by_receiver


def _lateness(clock: RadioClock, reading: Reading) -> int:
    """How many ns later than `clock` expects the counter arrived."""
    counter, utc_ns = reading
    return round((clock.at(utc_ns) - clock.unwrap(counter, utc_ns)) * 1e9 / clock.base.rate_hz)


def _in_order(parts: list[Captured]) -> Captured:
    bursts = Captured.merge(parts)
    return bursts[np.argsort(bursts.utc_ns, kind="stable")]
