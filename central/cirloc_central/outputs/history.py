"""The history: a folder of Parquet files, which `pandas.read_parquet` opens as one table.

A Parquet file is unreadable until its footer is written. So the newest file is written anew every
second, under a hidden name, and then renamed: at no moment does the folder hold a partial file.
"""

import fcntl
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cirloc_central.outputs.inbox import Inbox
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError

log = logging.getLogger(__name__)

FORMAT = 1
DEFAULT_MAX_BYTES = 10 * 10**9
MIN_BYTES = 10**6
PERIOD_S = 1.0
MAX_WAITING = 400_000
FILE_ROWS = 16_384
REWRITTEN_ROWS = 250_000
"""A file is finished at FILE_ROWS, or once rewriting it has cost this many rows in all."""

_PATTERN = "positions-" + "[0-9]" * 10 + "-*Z.parquet"


class History:
    """Keeps every position in `folder`, and deletes the oldest files beyond `max_bytes`."""

    name = "history"

    def __init__(self, folder: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        if max_bytes < MIN_BYTES:
            raise CirlocError(f"the history's size limit must be {MIN_BYTES // 10**6} MB or more")
        folder.mkdir(0o750, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise CirlocError(f"cannot write the history to {folder}")
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            os.close(self._lock)
            raise CirlocError(f"another server writes its history to {folder}") from error
        self._folder, self._max_bytes = folder, max_bytes
        self._sizes = {path: path.stat().st_size for path in sorted(folder.glob(_PATTERN))}
        self._bytes = sum(self._sizes.values())
        self._number = max((int(path.name.split("-")[1]) for path in self._sizes), default=0)
        self._path: Path | None = None  # the file that still grows ...
        self._rows: list[Any] = []  # ... and what it holds
        self._rewritten = 0
        self._inbox = Inbox(MAX_WAITING)
        self._callbacks: deque[Callable[[], object]] = deque()
        self._refused = 0
        self._failing = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        self._thread.start()

    @property
    def unsent(self) -> int:
        return self._inbox.overflow + self._refused

    def publish(self, positions: Positions, manifest: Manifest) -> None:
        self._inbox.put(positions)

    def after_write(self, callback: Callable[[], object]) -> None:
        """Call back, from the history's thread, once all published so far is stored or given up."""
        self._callbacks.append(callback)

    def recent(
        self, seconds: float
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64], NDArray[np.int64]]:
        """Tag, counter and UTC (ns) of at least the rows of the last `seconds` of writing."""
        parts: list[list[NDArray[Any]]] = [[np.empty(0, np.uint32), *np.empty((2, 0), np.int64)]]
        since_s = None
        for path in reversed(list(self._sizes)):
            try:
                written_s = path.stat().st_mtime
                since_s = written_s - seconds if since_s is None else since_s
                if written_s < since_s:
                    break
                with pq.ParquetFile(path) as file:
                    table = file.read(["tag", "counter", "time"], use_threads=False)
                columns = (table["tag"], table["counter"], table["time"].cast(pa.int64()))
                parts.append([np.from_dlpack(each.combine_chunks()) for each in columns])
            except (OSError, KeyError, pa.ArrowException) as error:
                log.warning("cannot read %s: %s", path, error)
        tag, counter, utc = (np.concatenate(column) for column in zip(*parts[::-1], strict=True))
        return tag, counter, utc

    def close(self) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self._thread.join(10)
            os.close(self._lock)

    def _run(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stop.wait(PERIOD_S)
            # Callbacks first: whatever was published before them is then in the inbox.
            callbacks = [self._callbacks.popleft() for _ in range(len(self._callbacks))]
            if parts := self._inbox.take():
                self._store(_table(parts))
            for callback in callbacks:
                try:
                    callback()
                except Exception:
                    log.exception("a callback of the history failed")

    def _store(self, table: Any) -> None:
        # Small files, so that deleting one never costs much of what the limit allows.
        step = self._max_bytes // 500
        for start in range(0, len(table), step):
            rows = table.slice(start, step)
            try:
                self._write(rows, min(step, FILE_ROWS))
                if self._failing:
                    log.info("the history is being written again")
                self._failing = False
            except OSError as error:
                if not self._failing:
                    log.error("the history is losing positions: %s: %s", self._folder, error)
                self._refused += len(rows)
                self._failing = True

    def _write(self, rows: Any, file_rows: int) -> None:
        if self._path is None or not self._path.exists():  # someone may have archived it
            self._rows, self._rewritten, self._number = [], 0, self._number + 1
            now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            self._path = self._folder / f"positions-{self._number:010}-{now}.parquet"
        table = pa.concat_tables([*self._rows, rows]).combine_chunks()
        buffer = pa.BufferOutputStream()
        pq.write_table(
            table,
            buffer,
            compression="none",
            use_dictionary=["tag", "receivers"],
            write_statistics=["time", "tag"],
        )
        content = buffer.getvalue()
        self._make_room(len(content))
        draft = self._folder / ".draft"
        try:
            with open(draft, "wb", opener=lambda p, flags: os.open(p, flags, 0o640)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        self._bytes += len(content) - self._sizes.get(self._path, 0)
        self._sizes[self._path] = len(content)
        self._rows, self._rewritten = [table], self._rewritten + len(table)
        if len(table) >= file_rows or self._rewritten >= REWRITTEN_ROWS:
            self._path, self._rows = None, []

    def _make_room(self, size: int) -> None:
        while self._bytes + size > self._max_bytes and len(self._sizes) > 1:
            oldest = next(iter(self._sizes))
            oldest.unlink(missing_ok=True)
            self._bytes -= self._sizes.pop(oldest)


def _table(parts: list[Positions]) -> Any:
    def column(key: str) -> NDArray[Any]:
        return np.concatenate([getattr(part, key) for part in parts])

    def axes(prefix: str, key: str) -> dict[str, NDArray[Any]]:
        return dict(zip((prefix + axis for axis in "xyz"), column(key).T.copy(), strict=True))

    columns = {
        "time": column("utc_ns"),
        "tag": column("tag"),
        **axes("", "position"),
        "radius_m": column("radius_m"),
        **axes("tracked_", "tracked"),
        **axes("v", "velocity"),
        "receivers": np.concatenate([p.used.sum(axis=1, dtype=np.uint16) for p in parts]),
        "late": column("late"),
        "counter": column("counter"),
    }
    arrays = [_array(values) for values in columns.values()]
    arrays[0] = arrays[0].view(pa.timestamp("ns", "UTC"))
    metadata = {"cirloc_history_format": str(FORMAT)}
    return pa.Table.from_arrays(arrays, list(columns), metadata=metadata)


def _array(values: NDArray[Any]) -> Any:
    """`pyarrow.array` would import pandas, if it is there, and stall the server as it does."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])
