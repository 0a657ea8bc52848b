"""Keeps each tag's last place and the newest events, and streams them to the map's viewers."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable

import numpy as np
from aiohttp import web

from cirloc_central.address_book import AddressBook
from cirloc_central.outputs.inbox import Inbox, Latest
from cirloc_central.outputs.map_messages import message, site_message, status_message, tags_message
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Positions
from cirloc_shared.events import Events
from cirloc_shared.status import ServerStatus

log = logging.getLogger(__name__)

MAX_VIEWERS = 32
MAX_WAITING = 100_000
MAX_KEPT, MAX_DRAWN = 100_000, 5000  # tags
MAX_EVENTS = 100
STEPS_PER_STATUS = 10
PRESENT_S = 60.0
"""A tag that was heard so lately is counted, and is drawn before the others."""
KEEP_DAYS = 1.0
"""For a silent tag's last place, and for events, unless a group of tags is kept for less."""
STUCK_S = 5.0


class MapStream:
    """`publish`, `publish_events` and `forget` are for any thread, and the rest for the map's."""

    def __init__(
        self,
        manifest: Callable[[], Manifest],
        status: Callable[[], ServerStatus],
        book: AddressBook,
        occupants: Callable[[], dict[str, int]],
    ) -> None:
        self.manifest = manifest
        self.latest = Latest.empty()  # by rising tag; replaced, and never changed
        self._status, self._book, self._occupants = status, book, occupants
        self._inbox = Inbox(MAX_WAITING)
        self._new_events: deque[Events] = deque(maxlen=MAX_EVENTS)
        self._erased: deque[int] = deque()
        self._events = Events.empty()
        self._events_message = b""
        self._viewers: set[asyncio.Queue[bytes]] = set()
        self._newcomer = False
        self._steps = itertools.count()

    def publish(self, positions: Positions) -> None:
        self._inbox.put(positions)

    def publish_events(self, events: Events) -> None:
        self._new_events.append(events[-MAX_EVENTS:])

    def forget(self, tag: int) -> None:
        self._erased.append(tag)

    async def serve(self, request: web.Request) -> web.StreamResponse:
        """A slow viewer misses small frames first, and never a change of the site or the events."""
        if len(self._viewers) >= MAX_VIEWERS:
            raise web.HTTPServiceUnavailable(text=f"The map has its {MAX_VIEWERS} viewers.\n")
        frames: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._viewers.add(frames)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            self._newcomer, manifest, addresses, events = True, None, dict[int, str](), b""
            await response.prepare(request)
            while True:
                frame = await frames.get()
                if events != self._events_message:
                    events = self._events_message
                    frame += events
                if addresses is not self._book.addresses:
                    addresses = self._book.addresses
                    frame = message("addresses", addresses) + frame
                if manifest is not self.manifest():
                    manifest = self.manifest()
                    frame = site_message(manifest) + frame
                async with asyncio.timeout(STUCK_S):
                    await response.write(frame)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        finally:
            self._viewers.remove(frames)
        return response

    def step(self) -> None:
        """Take in what was published, and send what has moved. Now and then, send everything."""
        now_s = time.monotonic()
        erased = [self._erased.popleft() for _ in range(len(self._erased))]
        whole = next(self._steps) % STEPS_PER_STATUS == 0 or self._newcomer or bool(erased)
        self._newcomer = False
        if parts := self._inbox.take():
            self.latest = self.latest.updated(parts, now_s)
        if whole:
            self._tidy(erased, now_s)
        if self._viewers and (frame := self._frame(whole, now_s)):
            for frames in self._viewers:
                if whole and frames.full():
                    frames.get_nowait()
                if not frames.full():
                    frames.put_nowait(frame)

    def _tidy(self, erased: list[int], now_s: float) -> None:
        """Drop the places and events that are too old, too many or erased."""
        site, latest = self.manifest().site, self.latest
        keep_s = 86_400 * min([KEEP_DAYS, *(g.keep_days for g in site.groups if g.keep_days)])
        latest = latest[(latest.seen_s > now_s - keep_s) & ~np.isin(latest.tag, erased)]
        self.latest = latest[np.sort(np.argsort(latest.seen_s)[-MAX_KEPT:])]
        new = [self._new_events.popleft() for _ in range(len(self._new_events))]
        events = Events.concatenate([self._events, *new])[-MAX_EVENTS:]
        recent = events.time_ns > time.time_ns() - round(keep_s * 1e9)
        self._events = events[recent & ~np.isin(events.tag, erased)]
        self._events_message = message("events", self._events.documents(site.tag_names))

    def _frame(self, whole: bool, now_s: float) -> bytes:
        absent = self.latest.seen_s < now_s - PRESENT_S
        drawn = self.latest[np.argsort(absent, kind="stable")[:MAX_DRAWN]]
        if not whole:
            moved = drawn[drawn.seen_s == now_s]
            return tags_message("moved", moved, now_s) if len(moved) else b""
        frame = tags_message("tags", drawn, now_s)
        counts = {"tags": int(np.count_nonzero(~absent)), "undrawn": len(absent) - len(drawn)}
        try:
            return frame + status_message(self._status(), occupants=self._occupants(), **counts)
        except Exception:
            log.exception("the map cannot read the server's status")
            return frame
