"""Plays the FPGAs' part: sends a recording's windows to the agents, over UDP, in real time."""

import itertools
import math
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.address import Address
from cirloc_shared.columns import Columns, Windows
from cirloc_shared.datagram import ETHERNET_BYTES, Codec
from cirloc_shared.recording import MOVED_M, Measurements, Recording
from cirloc_shared.site import Site
from cirloc_shared.timebase import GATE_S, TimeBase, unwrap

HEARTBEAT_S = 0.005
LEAST_GAP_S = 0.001
LONGEST_PAUSE_S = 0.5
PIPELINE_S = 1e-4
"""A window is sent so long after it starts, as it takes an FPGA a moment to finish it."""
REFERENCE_HZ = 20.0  # for each reference tag
TAKE_S = 2.0
"""A take lasts about so long at most, so that few bursts of the reference tags wait with it."""


@dataclass(frozen=True, slots=True)
class Take(Columns):
    """Bursts that are due one after the other."""

    due_s: NDArray[np.float64]  # [burst], since the start of the replay
    row: NDArray[np.int64]  # [burst] in the recording; -1 for a reference tag's
    tag: NDArray[np.uint32]  # [burst]
    measurements: Measurements


def schedule(
    recording: Recording,
    rows: NDArray[np.int64],
    speed: float = 1.0,
    rate_hz: float | None = None,
    tags: int | None = None,
    seconds: float | None = None,
) -> Iterator[Take]:
    """`rows` once, or over and over for `seconds`, with the reference tags' bursts among them.

    They keep their recorded pace times `speed`, unless `rate_hz` sets an even one, and their
    recorded tags, unless they are dealt out to ids 1 to `tags`.
    """
    labels, count, now_s, references = recording.labels, 0, 0.0, _ReferenceTags(recording)
    gap_s = np.diff(labels.time_s[rows], prepend=labels.time_s[rows[0]])
    gap_s = np.where(gap_s > 0, np.minimum(gap_s, LONGEST_PAUSE_S), LEAST_GAP_S) / speed
    # Any closer, and two bursts of one tag would be taken for one.
    gap_s = np.full(len(rows), 1 / rate_hz) if rate_hz else np.maximum(gap_s, 1.5 * GATE_S)
    for _ in itertools.count() if seconds else [0]:
        for part, measurements in recording.chunks(rows):
            due_s = now_s + np.cumsum(gap_s[rows.searchsorted(part)])
            tag = (count + np.arange(len(part))) % tags + 1 if tags else labels.tag[part]
            take = Take(due_s, part, tag.astype(np.uint32), measurements)
            take = take[: due_s.searchsorted(seconds or np.inf)]
            cuts = np.flatnonzero(np.diff(take.due_s // TAKE_S, prepend=-1, append=-1))
            for first, end in itertools.pairwise(cuts):
                yield references.among(take[first:end], now_s)
                now_s = take.due_s[end - 1]
            if len(take) < len(part):
                return
            count += len(part)


def reference_rows(recording: Recording) -> list[NDArray[np.int64]]:
    """For each of the site's reference tags, its rows of `recording.reference`."""
    places = recording.reference.position if recording.reference else np.empty((0, 3))
    apart_m = (np.linalg.norm(places - t.position, axis=1) for t in recording.site.reference_tags)
    return [np.flatnonzero(each < MOVED_M) for each in apart_m]


class _ReferenceTags:
    """They send in turn, and each goes round and round its recorded bursts."""

    def __init__(self, recording: Recording) -> None:
        self._reference, tags = recording.reference, recording.site.reference_tags
        own = reference_rows(recording)
        self._ids = np.array([tag.id for tag in tags], np.uint32)
        self._count = np.array([len(rows) for rows in own], np.int64)
        self._first = np.cumsum(self._count) - self._count
        self._rows = np.concatenate([np.empty(0, np.int64), *own])

    def among(self, take: Take, start_s: float) -> Take:
        """`take`, with their bursts from `start_s` to its end."""
        if self._reference is None or not len(self._rows):
            return take
        rate_hz = REFERENCE_HZ * len(self._ids)
        turn = np.arange(math.ceil(start_s * rate_hz), math.ceil(take.due_s[-1] * rate_hz))
        turn = turn[self._count[turn % len(self._ids)] > 0]
        lap, tag = np.divmod(turn, len(self._ids))
        sent = self._reference.measurements[self._rows[self._first[tag] + lap % self._count[tag]]]
        own = Take(turn / rate_hz, np.full(len(turn), -1), self._ids[tag], sent)
        merged = Take.concatenate([take, own])
        return merged[np.argsort(merged.due_s)]


class Fpgas:
    """Their common clock counts from 1970, so one replay follows on from another.

    Each burst is moved to its new time by whole ticks, which leaves its position as it was.
    """

    heartbeat_s = HEARTBEAT_S

    def __init__(
        self, site: Site, targets: Mapping[str, Address], datagram_bytes: int = ETHERNET_BYTES
    ) -> None:
        self._datagram_bytes = datagram_bytes
        self._mask = (1 << min(site.radio.counter_bits, 63)) - 1
        self._radio, self._codec = site.radio, Codec(site.radio.taps)
        self._targets = {site.index(name): to.resolve() for name, to in targets.items()}
        families = {family for family, _ in self._targets.values()}
        self._sockets = {family: socket.socket(family, socket.SOCK_DGRAM) for family in families}
        self._sequence = dict.fromkeys(self._targets, 0)
        self.started_s, self._origin = 0.0, 0  # on the monotonic clock, and in ticks

    def play(self, takes: Iterable[Take]) -> int:
        """Send each burst when it is due, and return how many were not reference tags'."""
        sent, take = 0, None
        for index, take in enumerate(takes):
            if index == 0:
                self._start_clock()
            self._play(take)
            sent += int(np.count_nonzero(take.row >= 0))
        if take is not None:  # a last word from those that did not hear the last burst
            self._send(take[:0], take.due_s[-1] + PIPELINE_S)
        return sent

    def idle(self, seconds: float) -> None:
        """Send heartbeats alone."""
        self._start_clock()
        cir = np.empty((0, self._radio.taps, 2), np.int16)
        nothing = Windows(np.empty(0, np.uint32), np.empty(0, np.int64), cir)
        while (since_s := time.monotonic() - self.started_s) < seconds:
            for receiver in self._targets:
                self._send_one(receiver, nothing, since_s)
            time.sleep(-(time.monotonic() - self.started_s) % self.heartbeat_s)

    def counter(self, due_s: NDArray[np.float64]) -> NDArray[np.int64]:
        """Where the first window of a burst that was due then starts, in fine ticks."""
        return TimeBase.of(self._radio).counter(self._ticks(due_s))

    def transmit(self, receiver: int, datagrams: list[bytes]) -> None:
        family, address = self._targets[receiver]
        for datagram in datagrams:
            self._sockets[family].sendto(datagram, address)

    def close(self) -> None:
        for each in self._sockets.values():
            each.close()

    def _start_clock(self) -> None:
        self.started_s = time.monotonic()
        self._origin = round(time.time() * self._radio.tick_rate_hz)

    def _ticks(self, due_s: NDArray[np.float64]) -> NDArray[np.int64]:
        ticks = np.rint(due_s * self._radio.tick_rate_hz).astype(np.int64)
        return ticks + self._origin % 2**62

    def _starts(self, take: Take) -> NDArray[np.int64]:
        """[link] where the windows start, in ticks."""
        start, burst = take.measurements.start, take.measurements.burst
        anchor = start[burst.searchsorted(burst)]
        delay = unwrap(start - anchor, 0, min(self._radio.counter_bits, 62))
        least = np.zeros(len(take), np.int64)
        np.minimum.at(least, burst, delay)
        return np.asarray((self._ticks(take.due_s) - least)[burst] + delay)

    def _watermark(self, receiver: int, until_s: float) -> int:
        return round(until_s * self._radio.tick_rate_hz) + self._origin % 2**62

    def _play(self, take: Take) -> None:
        take = replace(take, measurements=replace(take.measurements, start=self._starts(take)))
        done, last_s = 0, -np.inf
        while done < len(take):
            wake_s = np.clip(take.due_s[done], last_s + LEAST_GAP_S, last_s + self.heartbeat_s)
            time.sleep(max(0, wake_s + PIPELINE_S + self.started_s - time.monotonic()))
            last_s = time.monotonic() - self.started_s - PIPELINE_S
            end = min(int(take.due_s.searchsorted(last_s, "right")), done + 500)
            until_s = min(last_s + PIPELINE_S, take.due_s[min(end, len(take) - 1)])
            self._send(take[done:end], until_s)
            done = end

    def _send(self, take: Take, until_s: float) -> None:
        links = take.measurements
        order = np.argsort(links.receiver, kind="stable")
        heard = Windows(take.tag[links.burst], links.start & self._mask, links.windows)[order]
        first = links.receiver[order].searchsorted(np.arange(links.receivers + 1))
        for receiver in self._targets:
            self._send_one(receiver, heard[first[receiver] : first[receiver + 1]], until_s)

    def _send_one(self, receiver: int, windows: Windows, until_s: float) -> None:
        watermark = self._watermark(receiver, until_s) & self._mask
        sequence = self._sequence[receiver]
        datagrams = self._codec.pack(windows, sequence, watermark, self._datagram_bytes)
        self._sequence[receiver] += len(datagrams)
        self.transmit(receiver, datagrams)
