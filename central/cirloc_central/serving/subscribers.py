"""The subscribers' streams. A slow one delays no one: it loses its oldest positions."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

import grpc
import numpy as np
from numpy.typing import NDArray

from cirloc_central import event_batches, position_batches
from cirloc_central.address_book import AddressBook
from cirloc_central.serving.access import Access, Context
from cirloc_central.serving.zone_events import ZoneEvents
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import schema
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.events import Events
from cirloc_shared.status import ServerStatus
from cirloc_shared.tag_table import MAX_TAGS

MAX_SUBSCRIBERS = 256
MAX_QUEUED = 100_000
"""Positions; the queues of all subscribers share the same arrays."""
_PART = 20  # what an entry of a queue weighs beside its positions

Rows = TypeVar("Rows", Positions, Events)


class _Subscriber:
    def __init__(self, tags: NDArray[np.uint32], late: bool) -> None:
        self.tags, self.late = tags, late
        self.queue = deque[tuple[Positions, Bundle]]()
        self.weight = self.missed = 0
        self.woken = asyncio.Event()

    def pop(self) -> tuple[Positions, Bundle]:
        positions, bundle = self.queue.popleft()
        self.weight -= len(positions) + _PART
        return _only(self.tags, positions), bundle


def _only(tags: NDArray[np.uint32], rows: Rows) -> Rows:
    """`tags` is sorted, and empty for all."""
    if not len(tags):
        return rows
    return rows[tags.take(tags.searchsorted(rows.tag), mode="clip") == rows.tag]


class Subscribers:
    def __init__(
        self,
        access: Access,
        bundle: Callable[[], Bundle],
        book: AddressBook,
        status: Callable[[], ServerStatus],
        zones: ZoneEvents,
    ) -> None:
        self.all: set[_Subscriber] = set()
        self.unsent = self._event_readers = 0
        self._zones = zones
        self._access, self._bundle, self._book, self._status = access, bundle, book, status

    @property
    def count(self) -> int:
        return len(self.all) + self._event_readers

    def publish(self, positions: Positions, bundle: Bundle) -> None:
        step = position_batches.MAX_POSITIONS
        parts = [positions]
        if len(positions) > step:
            parts = [positions[start : start + step] for start in range(0, len(positions), step)]
        for subscriber in self.all:
            if subscriber.late or not positions.late[0]:
                subscriber.queue.extend((part, bundle) for part in parts)
                subscriber.weight += len(positions) + _PART * len(parts)
                while subscriber.weight > MAX_QUEUED:
                    missed = len(subscriber.pop()[0])
                    subscriber.missed += missed
                    self.unsent += missed
                subscriber.woken.set()

    async def Status(self, _: pb.Empty, context: Context) -> pb.Json:
        await self._access.require(context, "subscriber", "admin")
        return pb.Json(text=schema.to_json(self._status()).encode())

    async def Subscribe(self, request: pb.Subscription, context: Context) -> None:
        subscriber = _Subscriber(await self._admit(request.tags, context), request.late)
        described, addresses = self._bundle(), self._book.addresses
        self.all.add(subscriber)
        try:
            await context.write(
                pb.PositionBatch(legend=position_batches.legend(described, addresses))
            )
            while await subscriber.woken.wait():
                subscriber.woken.clear()
                while subscriber.queue:
                    positions, bundle = subscriber.pop()
                    if not len(positions):
                        continue
                    batch = position_batches.pack(positions)
                    batch.missed, subscriber.missed = subscriber.missed, 0
                    if bundle is not described or addresses is not self._book.addresses:
                        described, addresses = bundle, self._book.addresses
                        batch.legend.CopyFrom(position_batches.legend(described, addresses))
                    await context.write(batch)
        finally:
            self.all.discard(subscriber)

    async def Events(self, request: pb.EventRequest, context: Context) -> None:
        tags, feed = await self._admit(request.tags, context), self._zones.feed
        try:
            after = feed.start(request.after)
        except CirlocError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        self._event_readers += 1
        try:
            await context.write(pb.EventBatch(through=after))
            while True:
                events, after, gap = await self._zones.read(after)
                batch = event_batches.pack(_only(tags, events), self._zones.tag_names)
                batch.through, batch.gap = after, gap
                await context.write(batch)
        finally:
            self._event_readers -= 1

    async def _admit(self, tags: Sequence[str], context: Context) -> NDArray[np.uint32]:
        """End the call if it is not allowed. The result is the sorted ids of `tags`."""
        await self._access.require(context, "subscriber", "admin")
        if self.count >= MAX_SUBSCRIBERS or len(tags) > MAX_TAGS:
            problem = f"the server takes {MAX_SUBSCRIBERS} subscribers, of {MAX_TAGS} tags at most"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
        try:
            ids = [self._bundle().manifest.site.tag_id(word) for word in tags]
        except CirlocError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return np.unique(np.array(ids, np.uint32))
