"""The history: a folder of Parquet files, which `pandas.read_parquet` opens as one table.

A Parquet file is unreadable until its footer is written. So the newest file is written anew every
second, under a hidden name, and then renamed: at no moment does the folder hold a partial file.
"""

import fcntl
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import MAX_BURSTS, BurstIds
from cirloc_central.joining.memory import Recalled
from cirloc_central.joining.receipts import Stored
from cirloc_central.outputs.write_queue import WriteQueue
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import Alarm

log = logging.getLogger(__name__)

FORMAT = 2
DEFAULT_MAX_BYTES = 10 * 10**9
MIN_BYTES = 10**6
PERIOD_S = 1.0
MAX_WAITING = 400_000
FILE_ROWS = 16_384
REWRITTEN_ROWS = 250_000
"""A file is finished at FILE_ROWS, or once rewriting it has cost this many rows in all."""

_PATTERN = "positions-" + "[0-9]" * 10 + "-*Z.parquet"
_COLUMNS_FILE = "columns.parquet"
"""Has no rows. pandas takes a folder's columns from its first file, which may be of format 1."""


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
        self._queue = WriteQueue(MAX_WAITING)
        self._problem = ""
        self._lacks_columns = any(_is_older(path) for path in list(self._sizes)[:1])
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        self._thread.start()

    @property
    def unsent(self) -> int:
        return self._queue.given_up

    @property
    def stored(self) -> Stored:
        """How far the positions that were published are safe on the disk."""
        return self._queue.stored

    def publish(self, positions: Positions, manifest: Manifest) -> None:
        self._queue.put(positions)

    def alarms(self) -> Iterator[Alarm]:
        if problem := self._problem:
            yield Alarm("history", str(self._folder), f"the history cannot be written: {problem}")

    def recent(self, seconds: float) -> Recalled | None:
        """At least the bursts of the last `seconds` of writing, with their times in UTC."""
        parts, since_s = list[BurstIds](), None
        for path in reversed(list(self._sizes)):
            try:
                written_s = path.stat().st_mtime
                since_s = written_s - seconds if since_s is None else since_s
                if parts and (written_s < since_s or sum(map(len, parts)) > MAX_BURSTS):
                    return Recalled(BurstIds.concatenate(parts[::-1]), round(written_s * 1e9))
                with pq.ParquetFile(path) as file:
                    table = file.read(["tag", "counter", "time"], use_threads=False)
                columns = (table["tag"], table["counter"], table["time"].cast(pa.int64()))
                arrays: list[Any] = [np.from_dlpack(each.combine_chunks()) for each in columns]
                parts.append(BurstIds(*arrays))
            except (OSError, KeyError, pa.ArrowException) as error:
                log.warning("cannot read %s: %s", path, error)
        return Recalled(BurstIds.concatenate(parts[::-1])) if parts else None

    def close(self) -> None:
        if not self._stop.is_set():
            self._stop.set()
            self._thread.join(10)
            os.close(self._lock)

    def _run(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stop.wait(PERIOD_S)
            try:
                self._queue.flush(self._write, self._step)
                self._problem = ""
            except OSError as error:
                self._problem = f"{self._folder}: {error.strerror or error}"

    @property
    def _step(self) -> int:
        """Rows a write, at most. Files are small, so that deleting one loses little."""
        return self._max_bytes // 500

    def _write(self, parts: list[Positions]) -> None:
        rows = _table(parts)
        if self._lacks_columns:
            self._replace(self._folder / _COLUMNS_FILE, _parquet(rows.slice(0, 0)))
            self._lacks_columns = False
        if self._path is None or (self._rows and not self._path.exists()):  # it was archived
            self._rows, self._rewritten, self._number = [], 0, self._number + 1
            now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            self._path = self._folder / f"positions-{self._number:010}-{now}.parquet"
        table = pa.concat_tables([*self._rows, rows]).combine_chunks()
        content = _parquet(table)
        self._make_room(len(content))
        self._replace(self._path, content)
        self._bytes += len(content) - self._sizes.get(self._path, 0)
        self._sizes[self._path] = len(content)
        self._rows, self._rewritten = [table], self._rewritten + len(table)
        if len(table) >= min(self._step, FILE_ROWS) or self._rewritten >= REWRITTEN_ROWS:
            self._path, self._rows = None, []

    def _replace(self, path: Path, content: Any) -> None:
        draft = self._folder / ".draft"
        try:
            with open(draft, "wb", opener=lambda p, flags: os.open(p, flags, 0o640)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            os.fsync(self._lock)  # the folder, or a power cut could undo the renaming
        finally:
            draft.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        while self._bytes + size > self._max_bytes and len(self._sizes) > 1:
            oldest = next(iter(self._sizes))
            oldest.unlink(missing_ok=True)
            self._bytes -= self._sizes.pop(oldest)


def _is_older(path: Path) -> bool:
    try:
        return bool(pq.read_schema(path).metadata[b"cirloc_history_format"] != b"%d" % FORMAT)
    except (OSError, KeyError, TypeError, pa.ArrowException):
        return True


def _parquet(table: Any) -> Any:
    buffer = pa.BufferOutputStream()
    pq.write_table(
        table,
        buffer,
        compression="none",
        use_dictionary=["tag", "receivers"],
        write_statistics=["time", "tag"],
    )
    return buffer.getvalue()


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
        **{key: column(key) for key in ("z_radius_m", "tracked_radius_m", "time_in_doubt")},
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
