"""The stored events as the server needs them: those after an id, and each tag's standing."""

import logging
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from cirloc_central.history import names, tables
from cirloc_central.history.folder import DAMAGE, Folder, Keep
from cirloc_shared.events import LEAVE, Events

log = logging.getLogger(__name__)

MAX_WAITING = 100_000
SUMMARY_S = 60.0
"""How often `last` is brought up to date and saved. A start reads only the events after it."""
_SUMMARY_FILE = "_last.parquet"


class EventLog:
    """The history's thread writes. Any thread may `put` and read."""

    def __init__(self, folder: Folder) -> None:
        self.given_up = 0
        self._folder, self._lock = folder, threading.Lock()
        self._waiting: list[Events] = []
        self._count = 0  # of the events that wait
        self._summary = names.folder_of(folder.path, "events") / _SUMMARY_FILE
        saved = _read(self._summary)
        self.last = _last_of([saved, self.after(int(saved.id.max(initial=0)))])
        self._since: list[Events] = []  # stored, and not yet in `last`
        self.stored_id = int(self.last.id.max(initial=0))
        self._saved_s = time.monotonic()

    def put(self, events: Events) -> None:
        with self._lock:
            self._waiting.append(events)
            self._count += len(events)
            while self._count > MAX_WAITING and len(self._waiting) > 1:
                lost = len(self._waiting.pop(0))
                self._count, self.given_up = self._count - lost, self.given_up + lost

    def flush(self, keep: Keep) -> None:
        """If that fails, the events go on waiting."""
        with self._lock:
            parts, self._waiting, self._count = self._waiting, [], 0
        if not parts:
            return
        events = Events.concatenate(parts)
        try:
            if len(kept := events[keep(events.tag, events.time_ns)]):
                self._folder.append("events", tables.from_events(kept))
        except OSError:
            with self._lock:
                self._waiting.insert(0, events[-MAX_WAITING // 2 :])
                self._count += len(self._waiting[0])
                self.given_up += len(events) - len(self._waiting[0])
            raise
        self._since.append(kept)
        self.stored_id = int(events.id[-1])
        if time.monotonic() > self._saved_s + SUMMARY_S:
            self.save()

    def sift(self, keep: Keep) -> None:
        """Take out of the summary what is being deleted from the files."""
        last = _last_of([self.last, *self._since])
        self.last, self._since = last[keep(last.tag, last.time_ns)], []
        saved = _read(self._summary)
        if not keep(saved.tag, saved.time_ns).all():
            self.save()

    def save(self) -> None:
        self.last, self._since = _last_of([self.last, *self._since]), []
        self._saved_s = time.monotonic()
        if self._summary.parent.exists():
            content = tables.parquet([tables.from_events(self.last)])
            self._folder.replace(self._summary, [(0, content)])

    def after(self, after_id: int, limit: int | None = None) -> Events:
        """The first `limit` of the stored events whose id is higher."""
        folder = names.folder_of(self._folder.path, "events")
        paths = [folder / name.text for name in names.listed(self._folder.path, "events")]
        # Bisect for the first file that is needed. One that cannot be read counts as needed.
        low, high = 0, len(paths)
        while low < high:
            ids = _read(paths[middle := (low + high) // 2]).id
            low, high = (middle + 1, high) if len(ids) and ids[-1] <= after_id else (low, middle)
        parts, count = [Events.empty()], 0
        for events in map(_read, paths[low:]):
            parts.append(events[events.id > after_id])
            if limit is not None and (count := count + len(parts[-1])) >= limit:
                break
        return Events.concatenate(parts)[:limit]


def _read(path: Path) -> Events:
    try:
        with pq.ParquetFile(path) as file:
            return tables.to_events(file.read(use_threads=False))
    except FileNotFoundError:
        pass
    except DAMAGE as error:
        log.warning("cannot read %s: %s", path, error)
    return Events.empty()


def _last_of(parts: list[Events]) -> Events:
    """The newest event of each tag and zone. A `leave` counts only as its tag's newest of all."""
    events = Events.concatenate(parts)
    rows = range(len(events))
    of_tag = dict(zip(events.tag.tolist(), rows, strict=True))
    of_pair = dict(zip(zip(events.tag.tolist(), events.zone, strict=True), rows, strict=True))
    kept = np.zeros(len(events), bool)
    kept[list(of_pair.values())] = True
    kept &= events.kind != LEAVE
    kept[list(of_tag.values())] = True
    return events[kept]
