"""The client's subscription to events."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cirloc_central import event_batches
from cirloc_central.streams import Streams
from cirloc_central.zones.ids import mark_of
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.address import Address
from cirloc_shared.channels import Security
from cirloc_shared.errors import CirlocError
from cirloc_shared.events import KINDS, Events
from cirloc_shared.wire import MAX_SHARDS

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Event:
    id: int
    event: str  # "enter", "leave", "lost" or "found"
    zone: str | None
    tag: int
    name: str | None  # from the site file
    utc_ns: int
    bookmark: str  # give it as `after`, to go on from here


class Bookmark:
    """The last id from each server. As text, they have commas between them."""

    def __init__(self, text: str) -> None:
        words = text.split(",") if text else []
        if not all(re.fullmatch("[0-9]{1,19}", word) and int(word) < 1 << 63 for word in words):
            raise CirlocError(f"{text!r:.80} is not an event's id or bookmark")
        self._ids = {mark_of(each): each for each in sorted(map(int, words))}

    def last(self, event_id: int) -> int:
        """Of the server that this id is from, or 0."""
        return self._ids.get(mark_of(event_id), 0)

    def advance(self, event_id: int) -> None:
        self._ids[mark_of(event_id)] = max(event_id, self.last(event_id))

    def ids(self) -> list[int]:
        """A server with no history is a new one at each start, so only the newest are given."""
        return sorted(self._ids.values())[-MAX_SHARDS:]

    def at(self, event_id: int) -> str:
        """The text, were this the last id from its server."""
        others = [each for each in self.ids() if each and mark_of(each) != mark_of(event_id)]
        return ",".join(map(str, [*others, event_id]))


class EventSubscription(Streams[pb.EventBatch]):
    """Merges the servers' events, and goes on where a stream broke. It gives no id twice."""

    def __init__(
        self, servers: Sequence[Address], security: Security, tags: Sequence[str], after: str
    ) -> None:
        self.gaps = 0  # times that a server with no history could not go back far enough
        self._received, self._given = Bookmark(after), Bookmark(after)
        self._tags, self._asked, self._is_open = tags, self._given.ids(), False
        super().__init__(servers, security, self._batches_from, self._note_break)
        self._is_open = True

    def __iter__(self) -> Iterator[Event]:
        for events, names in self.batches():
            rows = zip(*(getattr(events, key).tolist() for key in events.names()), strict=True)
            for number, utc_ns, kind, tag, zone in rows:
                what = KINDS[kind], zone or None, tag, names.get(tag)
                yield Event(number, *what, utc_ns, self.bookmark(number))

    def batches(self) -> Iterator[tuple[Events, Mapping[int, str]]]:
        """Events as arrays, and the names of their tags."""
        for batch in self._items():
            if batch.gap:
                self.gaps += 1
                log.warning("events may be missing, since the server has no --history")
            events = event_batches.unpack(batch)
            events = events[events.id > self._given.last(batch.through)]
            self._given.advance(batch.through)
            if len(events):
                yield events, batch.tag_names

    def bookmark(self, event_id: int) -> str:
        """For an event of the latest batch."""
        return self._given.at(event_id)

    def _batches_from(self, stub: Any) -> Iterator[pb.EventBatch]:
        after = self._asked + (self._received.ids() if self._is_open else [])
        for batch in stub.Events(pb.EventRequest(tags=self._tags, after=after)):
            if not self._given.last(batch.through):  # so every bookmark holds every server
                self._given.advance(batch.through)
            yield batch
            self._received.advance(batch.through)

    def _note_break(self, address: Address) -> None:
        log.warning("the stream from %s broke; its events wait until it is back", address)
