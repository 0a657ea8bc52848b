"""Runs the zones beside the fusion, and passes their events on."""

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cirloc_central.engine import Engine
from cirloc_central.outputs import Output
from cirloc_central.zones.feed import EventFeed, Page
from cirloc_central.zones.watcher import ZoneWatcher

if TYPE_CHECKING:  # pyarrow is slow to import
    from cirloc_central.outputs.history import History

STEP_S = 0.025
"""Positions are judged so often, and not in every round, since a step has a fixed cost."""
RECALL_S = 30.0
"""Tags that were heard in so much of the history's end are lost if they are not heard again."""


class ZoneEvents:
    """Make it inside the event loop."""

    def __init__(
        self, engine: Engine, history: "History | None", outputs: Sequence[Output]
    ) -> None:
        self._engine, self._outputs, self._shards = engine, outputs, 1
        self.watcher = ZoneWatcher(engine.current.manifest, self._is_behind, self._serves)
        self.feed = EventFeed(history, time.time_ns())
        self.tag_names: dict[int, str] = {}
        self._news = asyncio.Event()
        if history:
            if recent := history.recent(RECALL_S):
                self.watcher.recall_tags(recent.ids.tag, recent.ids.when_ns)
            self.watcher.recall_events(history.last_events())

    async def run(self) -> None:
        stepped_ns, manifest = time.monotonic_ns(), None
        while True:
            if manifest is not self._engine.current.manifest:
                manifest = self._engine.current.manifest
                self.tag_names = manifest.site.tag_names
            now_ns = time.monotonic_ns()
            if events := self.watcher.step(manifest, (now_ns - stepped_ns) * 1e-9):
                events = self.feed.add(events, time.time_ns(), now_ns)
                for output in self._outputs:
                    output.publish_events(events, manifest)
            if self.feed.show_stored(now_ns):
                self._news.set()
                self._news.clear()
            stepped_ns = now_ns
            await asyncio.sleep(STEP_S)

    async def read(self, after: int) -> Page:
        """Wait for events after that id."""
        while self.feed.through <= after:
            await self._news.wait()
        if self.feed.is_recent(after):
            return self.feed.read(after)
        return await asyncio.to_thread(self.feed.read, after)

    def forget(self, tag: int) -> None:
        self.watcher.forget(tag)
        self.feed.forget(tag)

    def _is_behind(self) -> bool:
        return self._engine.assembler.is_behind(time.monotonic_ns())

    def _serves(self, tag: NDArray[np.uint32]) -> NDArray[np.bool_]:
        """The tags of a shard that has moved to another server are not lost."""
        sessions = self._engine.sessions
        self._shards = max((each.shards for each in sessions.values()), default=0) or self._shards
        if self._shards == 1:
            return np.ones(len(tag), bool)
        return np.isin(tag % self._shards, [sender.shard for sender in sessions])
