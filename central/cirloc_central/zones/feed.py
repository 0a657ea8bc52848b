"""The events that readers may have: the recent ones from memory, the others from the history.

With a history, an event is shown only once it is stored. If it were shown and then lost in a
crash, the next run would find it again, and give it another id.
"""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, Protocol

from cirloc_central.zones.ids import EventIds, mark_of
from cirloc_shared.errors import CirlocError
from cirloc_shared.events import Events

PAGE_EVENTS = 2000
MOST_RECENT, PART_WEIGHT = 200_000, 20
"""Events in memory. Each part counts as so many more."""
MOST_UNSTORED_NS = 3_000_000_000
"""A disk that is full or stuck holds no event back for longer."""


class Archive(Protocol):
    @property
    def stored_event_id(self) -> int: ...

    def events_after(self, after_id: int, limit: int) -> Events: ...


class Page(NamedTuple):
    events: Events
    through: int  # the id after which the next page begins
    gap: bool = False  # events before these may be missing


class EventFeed:
    """A reader is no more than the id that it has come to. Any thread may read."""

    def __init__(self, archive: Archive | None, utc_ns: int) -> None:
        self._archive, self._lock = archive, threading.Lock()
        stored_id = archive.stored_event_id if archive else 0
        self._ids = EventIds(stored_id, utc_ns)
        self.through = stored_id or self._ids.last  # events up to this id can be read ...
        self._recent_after = self.through  # ... and those after this one are in memory
        self._recent, self._weight = deque[Events](), 0
        self._unstored = deque[tuple[int, int, Events]]()  # the last id, and when it came

    def add(self, events: Events, utc_ns: int, now_ns: int) -> Events:
        """Give them their ids."""
        events = replace(events, id=self._ids.take(len(events), utc_ns))
        self._unstored.append((self._ids.last, now_ns, events))
        return events

    def show_stored(self, now_ns: int) -> bool:
        """Say whether there is more to read."""
        before = self.through
        while self._unstored:
            last_id, added_ns, events = self._unstored[0]
            waits = self._archive and self._archive.stored_event_id < last_id
            if waits and now_ns < added_ns + MOST_UNSTORED_NS:
                break
            self._unstored.popleft()
            with self._lock:
                self._keep(events)
                self.through = last_id
        return self.through > before

    def forget(self, tag: int) -> None:
        self._unstored = deque((i, ns, each[each.tag != tag]) for i, ns, each in self._unstored)
        with self._lock:
            parts, self._recent, self._weight = self._recent, deque(), 0
            for events in parts:
                self._keep(events[events.tag != tag])

    def start(self, last_ids: Sequence[int]) -> int:
        """Where a reader goes on, whose last ids from the site's servers are these."""
        own = [each for each in last_ids if mark_of(each) == self._ids.mark]
        if own and max(own) > self._ids.last:
            raise CirlocError(f"the server has not yet given out the id {max(own)}")
        if own:
            return max(own)
        return min(self._ids.before(min(last_ids)), self.through) if last_ids else self.through

    def is_recent(self, after: int) -> bool:
        return after >= self._recent_after

    def read(self, after: int) -> Page:
        """The next events. Unless they are recent, that takes the disk."""
        with self._lock:
            recent_after, through = self._recent_after, self.through
            parts = list(takewhile(lambda part: part.id[-1] > after, reversed(self._recent)))
        if after < recent_after and self._archive:
            events, through = self._archive.events_after(after, PAGE_EVENTS), recent_after
        else:
            events = Events.concatenate([Events.empty(), *parts[::-1][:PAGE_EVENTS]])
        events = events[(after < events.id) & (events.id <= through)][:PAGE_EVENTS]
        through = int(events.id[-1]) if len(events) == PAGE_EVENTS else max(after, through)
        return Page(events, through, gap=after < recent_after and not self._archive)

    def _keep(self, events: Events) -> None:
        if len(events):
            self._recent.append(events)
            self._weight += len(events) + PART_WEIGHT
        while self._weight > MOST_RECENT and len(self._recent) > 1:
            oldest = self._recent.popleft()
            self._weight -= len(oldest) + PART_WEIGHT
            self._recent_after = int(oldest.id[-1])
