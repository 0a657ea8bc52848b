"""The history's folder as its one writer sees it. Every change to a file is whole or not at all."""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cirloc_central.history import names, tables
from cirloc_central.history.growing import FOOTER_BYTES, Content, Growing
from cirloc_central.history.names import KINDS, Kind, Name
from cirloc_central.history.tables import Table
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import sync

FILE_BYTES = 1_100_000
"""Some 16,000 positions."""
EXPECTED_WRITES = 300
"""A new file has room for so many writes like its first."""
BEFORE_NS = 60 * 10**9
AFTER_NS = {"positions": 300 * 10**9, "events": 3600 * 10**9}
"""A new file's name allows for rows so long before and after those of its first write."""
UNTRIMMED_S = 3600.0
UNTRIMMED_SHARE = 0.1
"""Files are trimmed after that time, or when trimming would free this share of the size limit."""
DAMAGE = (OSError, KeyError, TypeError, ValueError, pa.ArrowException)
"""What reading a file that is damaged, or not ours, may raise."""

_COLUMNS_FILE = "columns.parquet"
"""Has no rows. pandas takes a folder's columns from its first file, which may be of format 1."""

Keep = Callable[[NDArray[np.uint32], NDArray[np.int64]], NDArray[np.bool_]]
"""Which rows stay, by their tags and times."""


@dataclass(slots=True, eq=False)
class File:
    kind: Kind
    name: Name
    path: Path
    size: int
    written_s: float  # when it got its last rows
    spare: int = 0  # what trimming frees, as far as that is known


class Folder:
    """For one thread. It deletes the oldest files beyond `max_bytes`."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        path.mkdir(0o750, parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise CirlocError(f"cannot write the history to {path}")
        self._lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            os.close(self._lock)
            raise CirlocError(f"another server writes its history to {path}") from error
        self.path, self.max_bytes, self.size = path, max_bytes, 0
        self.files: dict[Kind, dict[str, File]] = {kind: {} for kind in KINDS}  # oldest first
        self._growing: dict[Kind, Growing] = {}
        self._draft = path / ".draft"
        self._draft.unlink(missing_ok=True)
        found = self.look_again()
        self._number = max((file.name.number for file in found), default=0)
        since_s = max((file.written_s for file in found), default=0) - 2 * UNTRIMMED_S
        # These may need trimming, the oldest first. Of an earlier run's, that is not known.
        self._untrimmed = {file.path: file for file in found if file.written_s > since_s}
        self._spare = 0
        oldest = next(iter(self.files["positions"].values()), None)
        self._lacks_columns = oldest is not None and _is_older(oldest.path)

    def close(self) -> None:
        os.close(self._lock)

    def look_again(self) -> list[File]:
        """All files, also those that users have put back, and none that they have taken away."""
        for kind, known in self.files.items():
            folder, files = names.folder_of(self.path, kind), {}
            for name in names.listed(self.path, kind):
                if name.text in known:
                    files[name.text] = known[name.text]
                    continue
                with suppress(FileNotFoundError):
                    stat = (path := folder / name.text).stat()
                    files[name.text] = File(kind, name, path, stat.st_size, stat.st_mtime)
            self.files[kind] = files
        self.size = sum(file.size for file in self.all_files())
        return self.all_files()

    def all_files(self) -> list[File]:
        return [file for files in self.files.values() for file in files.values()]

    def append(self, kind: Kind, rows: Table) -> None:
        if self._lacks_columns:
            empty = pa.Table.from_batches([], tables.POSITIONS)
            self.replace(self.path / _COLUMNS_FILE, [(0, tables.parquet([empty]))])
            self._lacks_columns = False
        if (growing := self._grows(kind)) and not growing.takes(rows):
            self.finish(kind)
        if not (growing := self._grows(kind)):
            names.folder_of(self.path, kind).mkdir(0o750, exist_ok=True)
            os.fsync(self._lock)
            # Files are small beside the limit, so that deleting one loses little.
            most_bytes = min(FILE_BYTES, self.max_bytes // 20)
            time_ns, self._number = tables.numbers(rows, "time"), self._number + 1
            first_ns, last_ns = int(time_ns.min()), int(time_ns.max())
            if 2 * rows.nbytes > most_bytes:
                name = Name.new(kind, self._number, first_ns, last_ns)
                self._store(kind, name, [(0, tables.parquet([rows]))])
                return
            name = Name.new(kind, self._number, first_ns - BEFORE_NS, last_ns + AFTER_NS[kind])
            growing = Growing(name, min(most_bytes, EXPECTED_WRITES * rows.nbytes) + FOOTER_BYTES)
        growing = growing.grown(rows)
        self._store(kind, growing.name, growing.content(), growing.rows_bytes)
        self._growing[kind] = growing

    def finish(self, kind: Kind) -> None:
        if growing := self._grows(kind):
            content = growing.finished()
            self._store(kind, growing.name, content, len(content[0][1]))
            del self._growing[kind]

    def next_to_trim(self, now_s: float) -> File | None:
        growing = [each.name for each in self._growing.values()]
        oldest = next((file for file in self._untrimmed.values() if file.name not in growing), None)
        is_old = oldest and oldest.written_s < now_s - UNTRIMMED_S
        return oldest if is_old or self._spare > UNTRIMMED_SHARE * self.max_bytes else None

    def trim(self, file: File) -> None:
        self._note_trimmed(file.path)
        with pq.ParquetFile(file.path) as source:
            footer = source.metadata
            groups = map(footer.row_group, range(footer.num_row_groups))
            needed = sum(group.total_byte_size for group in groups) + footer.serialized_size
            if file.path.stat().st_size > needed + 12:  # the magic, twice, and the footer's length
                self._rewrite(file, source.read(use_threads=False))

    def sift(self, file: File, keep: Keep) -> int:
        """Delete the file's other rows, and return how many those were."""
        if not file.path.exists():  # the size limit, or a user, has taken it since it was listed
            return 0
        with pq.ParquetFile(file.path) as source:
            keys = source.read(["tag", "time"], use_threads=False)
            kept = keep(tables.numbers(keys, "tag"), tables.numbers(keys, "time"))
            if not kept.all():
                self._rewrite(file, tables.rows_where(source.read(use_threads=False), kept))
        return len(kept) - int(kept.sum())

    def replace(self, path: Path, content: Content, written_s: float | None = None) -> None:
        try:
            with open(self._draft, "wb", opener=lambda p, flags: os.open(p, flags, 0o640)) as file:
                for offset, piece in content:
                    file.seek(offset)
                    file.write(piece)
                file.flush()
                if written_s is not None:
                    os.utime(file.fileno(), (written_s, written_s))
                os.fsync(file.fileno())
            self._draft.replace(path)
            sync(path.parent)  # or a power cut could undo the renaming
        finally:
            self._draft.unlink(missing_ok=True)

    def _grows(self, kind: Kind) -> Growing | None:
        growing = self._growing.get(kind)
        if growing and not (names.folder_of(self.path, kind) / growing.name.text).exists():
            del self._growing[kind]  # it was archived
        return self._growing.get(kind)

    def _rewrite(self, file: File, rows: Table) -> None:
        file = self.files[file.kind][file.name.text]  # it may have grown since it was listed
        if len(rows):
            self.replace(file.path, [(0, content := tables.parquet([rows]))], file.written_s)
            self.size += len(content) - file.size
            file.size = len(content)
            self._note_trimmed(file.path)
        else:
            self._delete(file)
            sync(file.path.parent)
        if (growing := self._growing.get(file.kind)) and growing.name == file.name:
            del self._growing[file.kind]

    def _store(self, kind: Kind, name: Name, content: Content, needed: int | None = None) -> None:
        """`needed` is the size that trimming will leave."""
        path, size = names.folder_of(self.path, kind) / name.text, _size(content)
        before = self.files[kind].get(name.text)
        self._make_room(size - (before.size if before else 0), name)
        self.replace(path, content)
        self.size += size - (before.size if before else 0)
        file = self.files[kind][name.text] = File(kind, name, path, size, time.time())
        self._note_trimmed(path)
        if needed is not None:
            file.spare, self._untrimmed[path] = size - needed, file
            self._spare += file.spare

    def _note_trimmed(self, path: Path) -> None:
        if file := self._untrimmed.pop(path, None):
            self._spare, file.spare = self._spare - file.spare, 0

    def _make_room(self, size: int, spared: Name) -> None:
        while self.size + size > self.max_bytes:
            heads = (next(iter(files.values()), None) for files in self.files.values())
            oldest = [file for file in heads if file and file.name != spared]
            if not oldest:
                return
            self._delete(min(oldest, key=lambda file: file.name.end_ns))

    def _delete(self, file: File) -> None:
        file.path.unlink(missing_ok=True)
        self._note_trimmed(file.path)
        self.size -= self.files[file.kind].pop(file.name.text).size


def _size(content: Content) -> int:
    offset, piece = content[-1]
    return offset + len(piece)


def _is_older(path: Path) -> bool:
    try:
        return bool(pq.read_schema(path).metadata != tables.POSITIONS.metadata)
    except DAMAGE:
        return True
