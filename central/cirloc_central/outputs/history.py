"""The history as an output: one thread that writes it, and tidies it between the writes."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cirloc_central.history import tables
from cirloc_central.history.erasing import erase
from cirloc_central.history.event_log import EventLog
from cirloc_central.history.folder import DAMAGE, Folder
from cirloc_central.history.names import KINDS, Kind
from cirloc_central.history.retention import Retention
from cirloc_central.joining.burst_log import MAX_BURSTS, BurstIds
from cirloc_central.joining.memory import Recalled
from cirloc_central.joining.receipts import Stored
from cirloc_central.outputs.write_queue import WriteQueue
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.events import Events
from cirloc_shared.site import Site
from cirloc_shared.status import Alarm, HistoryStatus

log = logging.getLogger(__name__)

DEFAULT_MAX_BYTES = 10 * 10**9
MIN_BYTES = 10**6
PERIOD_S = 1.0
TURNS = 10
"""In a period. Events are written at each turn, since their readers wait for that."""
REVIEW_TURNS = 50
MAX_WAITING = 400_000
MOST_FLAGS = 64
"""In `used`. At a larger site they would be most of a waiting position's memory."""


class History:
    """Keeps every position and event in `folder`, and deletes the oldest beyond `max_bytes`."""

    name = "history"

    def __init__(self, folder: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        if max_bytes < MIN_BYTES:
            raise CirlocError(f"the history's size limit must be {MIN_BYTES // 10**6} MB or more")
        self._folder = Folder(folder, max_bytes)
        self.site: Site | None = None  # whose groups say how long rows stay; any thread may set it
        self.status = HistoryStatus(self._folder.size, max_bytes, 0.0, None, {})
        self._at_start = list(self._folder.files["positions"].values())
        self._queue, self._events = WriteQueue(MAX_WAITING), EventLog(self._folder)
        self._erasures = deque[Iterator[None]]()
        self._erased_ns: dict[int, int] = {}  # by tag; it is replaced and never changed
        self._retention: Retention | None = None
        self._swept_s: float | None = None
        self._problem, self._alarms = "", list[Alarm]()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        self._thread.start()

    @property
    def unsent(self) -> int:
        return self._queue.given_up + self._events.given_up

    @property
    def stored(self) -> Stored:
        """How far the positions that were published are safe on the disk."""
        return self._queue.stored

    @property
    def stored_event_id(self) -> int:
        """The highest id that is safe on the disk, or 0."""
        return self._events.stored_id

    def publish(self, positions: Positions, manifest: Manifest) -> None:
        if positions.used.shape[1] > MOST_FLAGS:  # only their sum is stored, and they may wait long
            counts: Any = positions.used.sum(axis=1, dtype=np.uint16, keepdims=True)
            positions = replace(positions, used=counts)
        self._queue.put(positions)

    def publish_events(self, events: Events, manifest: Manifest) -> None:
        """They are stored before any position that is published after them."""
        self._events.put(events)

    def events_after(self, after_id: int, limit: int) -> Events:
        """The first stored events with a higher id. It reads the disk."""
        return self._events.after(after_id, limit)

    def last_events(self) -> Events:
        """For a start: the newest event of each tag and zone, without outdated `leave`s."""
        return self._events.last

    def forget(self, tag: int) -> None:
        """Store nothing more of the tag's past, such as an agent's backlog may still bring."""
        self._erased_ns = self._erased_ns | {tag: time.time_ns()}

    def erase(self, tag: int) -> Future[Counter[Kind]]:
        """Delete the tag from the files. The result says how many rows those were."""
        result = Future[Counter[Kind]]()
        result.set_running_or_notify_cancel()  # it goes on, whoever stops waiting
        self._erasures.append(self._erase(tag, result))
        return result

    def alarms(self) -> Iterator[Alarm]:
        if problem := self._problem:
            message = f"the history cannot be written: {problem}"
            yield Alarm("history", str(self._folder.path), message)
        yield from self._alarms

    def recent(self, seconds: float) -> Recalled | None:
        """At least the bursts of the last `seconds` of earlier runs, with their times in UTC."""
        parts = list[BurstIds]()
        for file in reversed(self._at_start):
            too_old = file.written_s < self._at_start[-1].written_s - seconds
            if parts and (too_old or sum(map(len, parts)) > MAX_BURSTS):
                return Recalled(BurstIds.concatenate(parts[::-1]), round(file.written_s * 1e9))
            try:
                with pq.ParquetFile(file.path) as source:
                    table = source.read(["tag", "counter", "time"], use_threads=False)
                parts.append(BurstIds(*(tables.numbers(table, k) for k in table.column_names)))
            except DAMAGE as error:
                log.warning("cannot read %s: %s", file.path, error)
        return Recalled(BurstIds.concatenate(parts[::-1])) if parts else None

    def close(self) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self._thread.join(10)
            self._folder.close()

    def _run(self) -> None:
        chores, turn, written_s = self._chores(), 0, 0.0
        while not self._stop.is_set():
            now_s = time.monotonic()
            if is_due := now_s >= written_s + PERIOD_S:
                written_s = now_s
            self._flush(positions=is_due)
            until_s = now_s + PERIOD_S / TURNS
            while next(chores) and time.monotonic() < until_s:
                pass
            if turn % REVIEW_TURNS == 0 and self._retention:
                self.status = self._retention.status(time.time_ns())
                self._alarms = list(self._retention.alarms(self.status))
            turn += bool(self._retention)
            self._stop.wait(until_s - time.monotonic())
        self._flush(positions=True)
        with suppress(OSError):  # all is safe without this
            for kind in KINDS:
                self._folder.finish(kind)
            self._events.save()

    def _flush(self, positions: bool) -> None:
        try:
            if positions or not self._problem:
                self._events.flush(self._is_kept)
            if positions:
                # So few rows a write that a file is small beside the size limit.
                self._queue.flush(self._write, self._folder.max_bytes // 500)
                self._problem = ""
        except OSError as error:
            self._problem = f"{self._folder.path}: {error.strerror or error}"

    def _write(self, parts: list[Positions]) -> None:
        self._events.flush(self._is_kept)
        rows = tables.from_positions(parts)
        kept = self._is_kept(tables.numbers(rows, "tag"), tables.numbers(rows, "time"))
        if kept.any():
            self._folder.append("positions", tables.rows_where(rows, kept))

    def _is_kept(self, tag: NDArray[np.uint32], time_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
        kept = np.ones(len(tag), bool)
        for erased, erased_ns in self._erased_ns.items():
            kept &= (tag != erased) | (time_ns > erased_ns)
        return kept

    def _erase(self, tag: int, result: Future[Counter[Kind]]) -> Iterator[None]:
        self._flush(positions=True)
        yield from erase(tag, self._folder, self._events, result)

    def _chores(self) -> Iterator[bool]:
        """Each step deals with one file at most, and says whether there is more to do."""
        while True:
            while self._erasures:
                yield from (True for _ in self._erasures.popleft())
            while file := self._folder.next_to_trim(time.time()):
                with suppress(*DAMAGE):  # it only stays larger
                    self._folder.trim(file)
                yield True
            yield from self._sweep()
            yield False

    def _sweep(self) -> Iterator[bool]:
        if (site := self.site) is None:
            return
        if self._retention is None or self._retention.site is not site:
            self._retention, self._swept_s = Retention(site, self._folder, self._events), None
        if self._swept_s is None or time.monotonic() > self._swept_s + self._retention.period_s:
            self._swept_s = time.monotonic()
            for _ in self._retention.sweep(time.time_ns()):
                yield True
                if self.site is not site:  # a wrong `keep_days` has been taken back
                    return
