"""Turns positions into events. It does no I/O, and is told the time.

A tag's events come in the order of time. After an outage its live positions come first, and the
late ones behind them. So live positions that follow a hole wait until the server has caught up.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.track_rows import ROWS, TrackRows
from cirloc_central.locating.tracking import Tracker
from cirloc_central.zones import borders
from cirloc_central.zones.borders import Borders
from cirloc_central.zones.tag_states import TAG, Sightings, judge
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Fixes, Positions
from cirloc_shared.events import ENTER, LEAVE, LOST, Events

LOST_AFTER_S, LOST_AFTER_PERIODS = 10.0, 4.5
"""A tag is lost after a silence that is longer than both, unless its group says otherwise."""
LOST_CHECK_S = 0.5
MOST_STRIDE_S = 1.0
"""A longer time between two steps is the server's own silence, and not the tags'."""
WAIT_S = 10.0
"""Live positions wait so long for the next late one ..."""
MOST_WAIT_S, MOST_WAITING = 30.0, 500_000
"""... and within these limits in all."""

Tags = NDArray[np.uint32]


class Occupant(NamedTuple):
    tag: int
    lost: bool  # it was last seen there


class ZoneWatcher:
    """`occupants`, `counts` and `zones_of` may be called from any thread.

    `is_behind` says whether late positions are to be expected, and `serves` which of some tags
    are this server's at present.
    """

    def __init__(
        self,
        manifest: Manifest,
        is_behind: Callable[[], bool] = lambda: False,
        serves: Callable[[Tags], NDArray[np.bool_]] = lambda tag: np.ones(len(tag), bool),
    ) -> None:
        self._is_behind, self._serves, self._lock = is_behind, serves, threading.Lock()
        self._rows, self._tags, self._used = TrackRows(), np.zeros(ROWS, TAG), 0
        self._inside, self._names = np.zeros((ROWS, 0), np.uint64), np.array([""], object)
        self._live: list[Positions] = []
        self._late: list[Positions] = []
        self._waiting: list[Sightings] = []
        self._events: list[Events] = []
        self._now_s = self._checked_s = self._waiting_since_s = self._late_s = 0.0
        self._use(manifest)
        self.recall_tags(np.empty(0, np.uint32), np.empty(0, np.int64))  # loads the compiled loop

    def take(self, positions: Positions) -> None:
        """Keep them for the next step. They are all live or all late."""
        (self._late if positions.late[0] else self._live).append(positions)

    def step(self, manifest: Manifest, elapsed_s: float) -> Events | None:
        """What has happened since the last step, with no ids yet."""
        self._now_s += min(elapsed_s, MOST_STRIDE_S)
        with self._lock:
            if manifest is not self._manifest:
                self._use(manifest)
            if self._late:
                self._judge(self._tracked(_sightings(self._late)), live=False)
                self._late_s = self._now_s
            if self._live:
                self._judge(_sightings(self._live), live=True)
            if self._waiting and not self._may_wait():
                waiting, self._waiting = Sightings.concatenate(self._waiting), []
                self._tags["waits"][: self._used] = False
                self._judge(waiting, live=False)
            if self._now_s >= self._checked_s + LOST_CHECK_S:
                self._find_lost()
        events, self._events, self._live, self._late = self._events, [], [], []
        return Events.concatenate(events) if events else None

    def recall_tags(self, tag: Tags, utc_ns: NDArray[np.int64]) -> None:
        """Take the latest positions of a history as judged. Call it before `recall_events`."""
        unknown, nowhere = np.full(len(tag), np.nan, np.float32), np.zeros((len(tag), 3), "f4")
        self._judge(Sightings(np.array(tag), np.array(utc_ns), nowhere, unknown, unknown), False)

    def recall_events(self, last: Events) -> None:
        """Go on from the last event of each tag and zone."""
        row = self._look_up(last.tag)
        np.maximum.at(self._tags["utc_ns"], row, last.time_ns)
        self._tags["lost"][row[last.kind == LOST]] = True
        self._place(row[last.kind == ENTER], last.zone[last.kind == ENTER])

    def forget(self, tag: int) -> None:
        """Drop all that is known of a tag, with no event."""
        with self._lock:
            rows = np.flatnonzero(self._tags["id"][: self._used] == tag)
            self._tags[rows], self._inside[rows] = np.zeros(1, TAG), 0
            self._late_tracker.forget(tag)
            queues: tuple[list[Any], ...] = (self._live, self._late, self._waiting, self._events)
            for parts in queues:
                parts[:] = filter(len, [part[part.tag != tag] for part in parts])

    def occupants(self, zone: str) -> list[Occupant]:
        """By id. Raises KeyError if the site has no such zone."""
        with self._lock:
            tags, zones = self._members()
            tags = tags[zones == self._index[zone]]
        return sorted(map(Occupant, tags["id"].tolist(), tags["lost"].tolist()))

    def counts(self) -> dict[str, int]:
        """How many occupants each zone has."""
        with self._lock:
            counts = np.bincount(self._members()[1], minlength=len(self._index))
            return dict(zip(self._index, counts.tolist(), strict=True))

    def zones_of(self, tag: int) -> list[str]:
        with self._lock:
            tags, zones = self._members()
            return list(self._names[zones[tags["id"] == tag]])

    def _members(self) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Pairs of a tag's state and a zone that it is in."""
        row, zone = borders.members(self._inside[: self._used])
        here = ~self._tags["elsewhere"][row]
        return self._tags[row[here]], zone[here]

    def _use(self, manifest: Manifest) -> None:
        """Zones are known by name. A changed one is judged at each tag's next position."""
        site, (row, zone) = manifest.site, borders.members(self._inside[: self._used])
        names, self._manifest = self._names[zone], manifest
        self._borders, self._late_tracker = Borders.of(site), Tracker(manifest)
        self._index = {zone.name: index for index, zone in enumerate(site.zones)}
        self._names = np.array([*self._index, ""], object)  # so that zone -1 is none
        self._inside = np.zeros((ROWS, self._borders.for_group.shape[1]), np.uint64)
        self._place(row, names)
        numbers = {group: 1 + index for index, group in enumerate(borders.named_groups(site))}
        patience_s = {group.name: group.lost_after_s for group in site.groups}
        # A last entry above every id keeps each search inside the arrays.
        listed = [*sorted(site.tag_groups.items()), (1 << 32, "")]
        self._listed = np.array(
            [(tag, numbers.get(group, 0), patience_s.get(group) or 0) for tag, group in listed],
            [("id", "i8"), ("group", "i4"), ("lost_after_s", "f4")],
        )
        self._set_groups(np.arange(self._used))

    def _place(self, row: NDArray[np.integer], zone: NDArray[np.object_]) -> None:
        """Put tags into the zones of these names. They leave those that the site no longer has."""
        index = np.array([self._index.get(name, -1) for name in zone], int)
        borders.add_members(self._inside, row[index >= 0], index[index >= 0])
        gone = self._tags[row[index < 0]]
        self._note(gone["utc_ns"], LEAVE, gone["id"], zone[index < 0])

    def _set_groups(self, row: NDArray[np.integer]) -> None:
        tag = self._tags["id"][row]
        listed = self._listed[self._listed["id"].searchsorted(tag)]
        for key in ("group", "lost_after_s"):
            self._tags[key][row] = np.where(listed["id"] == tag, listed[key], 0)

    def _look_up(self, tag: Tags) -> NDArray[np.int32]:
        """Each tag's row. A new tag's row may have been another's."""
        row, tags = self._rows(tag, np.zeros(len(tag)))[0], self._tags
        if len(new := np.flatnonzero((tags["id"][row] != tag) | ~tags["known"][row])):
            fresh = row[new]
            tags[fresh], self._inside[fresh] = np.zeros(1, TAG), 0
            tags["id"][fresh], tags["known"][fresh] = tag[new], True
            self._set_groups(fresh)
            self._used = max(self._used, int(fresh.max()) + 1)
        return row

    def _tracked(self, late: Sightings) -> Sightings:
        """Late positions come with no track, and single bursts would flap."""
        located = np.zeros(len(late), np.uint8)
        fixes = Fixes.without_links(late.tracked, late.radius_m, late.z_radius_m, located)
        tracks = self._late_tracker(late.tag, np.multiply(late.utc_ns, 1e-9), fixes)
        return Sightings(late.tag, late.utc_ns, tracks.position, tracks.radius_m, late.z_radius_m)

    def _judge(self, seen: Sightings, live: bool) -> None:
        columns = seen.utc_ns, seen.tracked, seen.radius_m, seen.z_radius_m
        state = self._tags, self._inside, tuple(self._borders)
        events, waits = judge(*state, self._look_up(seen.tag), columns, live, self._now_s)
        if len(events):
            which, kind, zone = events.T
            self._note(seen.utc_ns[which], kind, seen.tag[which], self._names[zone])
        if waits.any():
            if not self._waiting:
                self._waiting_since_s = self._now_s
            self._waiting.append(seen[waits])

    def _may_wait(self) -> bool:
        return (
            self._now_s < max(self._waiting_since_s, self._late_s) + WAIT_S
            and self._now_s < self._waiting_since_s + MOST_WAIT_S
            and sum(map(len, self._waiting)) < MOST_WAITING
            and self._is_behind()
        )

    def _find_lost(self) -> None:
        tags, self._checked_s = self._tags[: self._used], self._now_s
        tags["elsewhere"] = ~self._serves(tags["id"])
        tags["heard_s"][tags["elsewhere"] | tags["waits"]] = self._now_s
        usual_s = np.maximum(LOST_AFTER_S, LOST_AFTER_PERIODS * tags["period_s"])
        patience_s = np.where(tags["lost_after_s"] > 0, tags["lost_after_s"], usual_s)
        lost = tags["known"] & ~tags["lost"] & (self._now_s - tags["heard_s"] > patience_s)
        tags["lost"] |= lost
        self._note(tags["utc_ns"][lost], LOST, tags["id"][lost], np.full(lost.sum(), "", object))

    def _note(self, utc_ns: NDArray[np.int64], kind: Any, tag: Tags, zone: NDArray[Any]) -> None:
        if count := len(tag):
            kinds = np.full(count, kind, np.uint8)
            self._events.append(Events(np.zeros(count, np.int64), utc_ns, kinds, tag, zone))


def _sightings(parts: list[Positions]) -> Sightings:
    """Fresh arrays of fixed types: any other layout would have the loop compiled again."""
    return Sightings(
        np.concatenate([part.tag for part in parts], dtype=np.uint32),
        np.concatenate([part.utc_ns for part in parts], dtype=np.int64),
        np.ascontiguousarray(np.concatenate([part.tracked for part in parts], dtype=np.float32)),
        np.concatenate([part.tracked_radius_m for part in parts], dtype=np.float32),
        np.concatenate([part.z_radius_m for part in parts], dtype=np.float32),
    )
