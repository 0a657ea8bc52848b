"""Puts free counters on one site time, closely enough to join bursts. It does no I/O.

Until that is done, only the hosts' clocks can say which records are one burst. They are good to
some milliseconds, which is enough for the beacons.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_central.clocks.filter import Beacon, Floats, Rows
from cirloc_central.clocks.history import KEEP_S, ClockHistory
from cirloc_central.clocks.paths import BeaconPaths
from cirloc_shared.columns import Columns
from cirloc_shared.site import Site
from cirloc_shared.timebase import TimeBase

APART_S = 0.04
"""Records of one beacon that lie further apart by the hosts' clocks are of different bursts."""
PATIENCE_S = 0.5
"""A burst waits no longer for a receiver that is behind the others."""
MOST_WAITING = 10_000
"""Parts. Beacons never come near it, unless the hosts' clocks stand still."""


@dataclass(frozen=True, slots=True)
class _Links(Columns):
    tag: Rows  # [link], an index into the site's reference tags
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
        self._done_s = -np.inf

    def note(
        self,
        receiver: int,
        watermark: int,
        host_s: float,
        tag: NDArray[np.uint32],
        t_cir: NDArray[np.int64],
    ) -> None:
        """Take the beacons from one receiver's records, which are unwrapped as the watermark is."""
        self._reached_s[receiver] = host_s
        rows, which = np.nonzero(tag[:, None] == self._tags)
        if len(rows) and len(self._waiting) < MOST_WAITING:
            when_s = host_s + (t_cir[rows] - watermark) / self._base.rate_hz
            links = _Links(which, when_s, np.full(len(rows), receiver), t_cir[rows])
            self._waiting.append(links[(when_s > self._done_s) & (when_s < host_s + PATIENCE_S)])

    def advance(self) -> bool:
        """Follow the clocks through the bursts that are whole, and say whether there were any."""
        if not self._waiting:
            return False
        reached_s = self._reached_s
        until_s = reached_s[reached_s >= reached_s.max() - PATIENCE_S].min() - APART_S
        if all(part.host_s.min(initial=np.inf) > until_s for part in self._waiting):
            return False
        links = _Links.concatenate(self._waiting)
        # A server that holds several shards gets each record of a beacon once for each.
        keys = np.column_stack([links.receiver, links.counter & self._base.mask])
        links = links[np.unique(keys, axis=0, return_index=True)[1]]
        links = links[np.lexsort((links.host_s, links.tag))]
        gaps = (np.diff(links.tag) != 0) | (np.diff(links.host_s) > APART_S)
        runs = np.split(np.arange(len(links)), np.flatnonzero(gaps) + 1)
        whole = [
            rows for run in runs for rows in _bursts(links, run) if links.host_s[rows[-1]] < until_s
        ]
        if not whole:
            return False
        rest = np.delete(np.arange(len(links)), np.concatenate(whole))
        self._waiting, self._done_s = [links[rest]] if len(rest) else [], until_s
        beacons = [
            Beacon(int(own.tag[0]), float(own.host_s[len(own) // 2]), own.receiver, own.counter)
            for own in (links[rows] for rows in whole if len(rows) > 1)
        ]
        for beacon in sorted(beacons, key=lambda beacon: beacon.host_s):
            self.history.add(beacon)
        return True


def _bursts(links: _Links, run: Rows) -> Iterator[Rows]:
    """Cut one tag's links at their widest gaps, until no part has a receiver twice."""
    parts = [run]
    while parts:
        if len(np.unique(links.receiver[rows := parts.pop()])) == len(rows):
            yield rows
        else:
            parts += np.split(rows, [np.diff(links.host_s[rows]).argmax() + 1])
