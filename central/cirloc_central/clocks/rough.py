"""Puts free counters on one site time, closely enough to join bursts. It does no I/O.

Until that is done, only the hosts' clocks can say which records are one burst. They are good to
some milliseconds, which is enough for the beacons. Once a receiver's own clock is known, that
takes over.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_central.clocks.covariance import Floats, Rows
from cirloc_central.clocks.filter import Beacon
from cirloc_central.clocks.history import KEEP_S, ClockHistory
from cirloc_central.clocks.paths import BeaconPaths
from cirloc_shared.columns import Columns
from cirloc_shared.site import Site
from cirloc_shared.timebase import TimeBase, unwrap

APART_S = 0.04
"""Records of one beacon that lie further apart by the hosts' clocks are of different bursts."""
PATIENCE_S = 1.0
"""A burst waits no longer for a receiver that is behind the others."""
GRACE_S = 0.3
"""But it waits so long to see, since a server that was held up reads one stream after another."""
CONFIRMED_S = 0.7
"""A clock that no beacon has confirmed for so long may have restarted."""
FRESH_S = 0.3
"""The join needs no beacon whose receivers have all had a good one within this time."""
MOST_WAITING = 10_000
"""Parts. Beacons never come near it, unless the hosts' clocks stand still."""


@dataclass(frozen=True, slots=True)
class _Links(Columns):
    tag: Rows  # [link], an index into the site's reference tags
    time_s: Floats  # [link], site time, by its own clock if that is known and else by its host's
    host_s: Floats  # [link]
    receiver: Rows  # [link]
    counter: NDArray[np.int64]  # [link]


class RoughClocks:
    """Times called `host_s` are on one clock, such as the server's."""

    def __init__(self, site: Site) -> None:
        self._base = TimeBase.of(site.radio)
        self.history = ClockHistory(self._base, BeaconPaths(site), KEEP_S)
        self._tags = np.array([tag.id for tag in site.reference_tags], np.uint32)
        self._reached_s = np.full(len(site.receivers), -np.inf)
        self._waiting: list[_Links] = []
        self._awaited = np.zeros(len(site.receivers), bool)
        self._behind_s = np.inf  # since when some of those have been too far behind
        self._done_s = -np.inf
        self._host_ahead_s = 0.0  # of site time

    def note(
        self,
        receiver: int,
        watermark: int,
        host_s: float,
        tag: NDArray[np.uint32],
        t_cir: NDArray[np.int64],
    ) -> None:
        """Take the beacons from one receiver's records, which are unwrapped as the watermark is."""
        base, history, time_s = self._base, self.history, host_s - self._host_ahead_s
        known = history.latest and history.is_known_since(
            receiver, history.latest.host_s - CONFIRMED_S
        )
        if known and (rough := history.roughly(host_s, receiver, watermark)) is not None:
            time_s = unwrap(rough, base.ticks(time_s), base.bits) / base.rate_hz
        self._reached_s[receiver] = time_s
        rows, which = np.nonzero(tag[:, None] == self._tags)
        if len(rows) and len(self._waiting) < MOST_WAITING:
            after_s, own = (t_cir[rows] - watermark) / base.rate_hz, np.full(len(rows), receiver)
            links = _Links(which, time_s + after_s, host_s + after_s, own, t_cir[rows])
            self._waiting.append(links[(links.time_s > self._done_s) & (after_s < PATIENCE_S)])

    def advance(self, now_s: float | None = None) -> None:
        """Follow the clocks through the bursts that are whole. A server says what time it is."""
        if not self._waiting:
            return
        until_s = self._whole_until_s(now_s)
        if all(part.time_s.min(initial=np.inf) > until_s for part in self._waiting):
            return
        links = _Links.concatenate(self._waiting)
        # A server that holds several shards gets each record of a beacon once for each.
        keys = np.column_stack([links.receiver, links.counter & self._base.mask])
        links = links[np.unique(keys, axis=0, return_index=True)[1]]
        links = links[np.lexsort((links.time_s, links.tag))]
        gaps = (np.diff(links.tag) != 0) | (np.diff(links.time_s) > APART_S)
        runs = np.split(np.arange(len(links)), np.flatnonzero(gaps) + 1)
        whole = [
            rows for run in runs for rows in _bursts(links, run) if links.time_s[rows[-1]] < until_s
        ]
        if not whole:
            return
        rest = np.delete(np.arange(len(links)), np.concatenate(whole))
        self._waiting, self._done_s = [links[rest]] if len(rest) else [], until_s
        beacons = [
            Beacon(int(own.tag[0]), float(np.median(own.host_s)), own.receiver, own.counter)
            for own in (links[rows] for rows in whole if len(rows) > 1)
        ]
        for beacon in sorted(beacons, key=lambda beacon: beacon.host_s):
            if not self.history.is_known_since(beacon.receiver, beacon.host_s - FRESH_S):
                self.history.add(beacon)
        if latest := self.history.latest:
            ahead = unwrap(self._base.ticks(latest.host_s) - latest.site_time, 0, self._base.bits)
            self._host_ahead_s = ahead / self._base.rate_hz

    def _whole_until_s(self, now_s: float | None) -> float:
        reached_s = self._reached_s
        second_s = np.sort(reached_s)[-2:][0]  # one receiver alone makes no burst
        awaited = reached_s >= second_s - 2 * PATIENCE_S
        awaited &= reached_s >= np.median(reached_s[awaited]) - PATIENCE_S
        if now_s is not None and (self._awaited & ~awaited).any():
            self._behind_s = min(self._behind_s, now_s)
            awaited |= self._awaited & (now_s < self._behind_s + GRACE_S)
        else:
            self._behind_s = np.inf
        self._awaited = awaited
        return float(min(reached_s[awaited].min(), second_s)) - APART_S


def _bursts(links: _Links, run: Rows) -> Iterator[Rows]:
    """Cut one tag's links at their widest gaps, until no part has a receiver twice."""
    parts = [run]
    while parts:
        if len(np.unique(links.receiver[rows := parts.pop()])) == len(rows):
            yield rows
        else:
            parts += np.split(rows, [np.diff(links.time_s[rows]).argmax() + 1])
