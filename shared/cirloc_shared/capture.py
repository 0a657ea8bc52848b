"""Captures: an agent's append-only log of raw datagrams, from which surveys are made.

A file is a header and then blocks, each with a checksum, so that one cut short is told from a whole
one. Every run of an agent begins a new file, and no byte of a whole block is ever rewritten.
"""

import errno
import itertools
import logging
import os
import re
import struct
import tempfile
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from cirloc_shared.errors import CirlocError

log = logging.getLogger(__name__)

FORMAT = 1
SUFFIX = ".cirlog"
PERIOD_S = 0.25
MAX_WAITING_BYTES = 24 << 20
BLOCK_DATAGRAMS = 256
READ_BYTES = 1 << 16
DEFAULT_MAX_GB, FILES = 4.0, 16
"""A receiver's captures are cut into about so many files, of which the oldest is deleted."""
MAX_RECORD_S, MAX_RECORD_MB_PER_S = 7200, 50
"""The limits of `cirloc record`."""

_MAGIC, _MARK = b"cirloc capture\n\0", b"\xc1\xb1\x0c\x4b"
_HEADER = struct.Struct("<16sH256s")  # magic, format, receiver's name
_FRAME = struct.Struct("<4sII")  # mark, then the size and CRC-32 of the block that follows
_BLOCK = struct.Struct("<qH")  # UTC in ns, count; then a uint16 size each, then the datagrams
_MAX_BLOCK_BYTES = _BLOCK.size + BLOCK_DATAGRAMS * (2 + 0xFFFF)


class CaptureWriter:
    """Writes one receiver's datagrams to new files in `folder`, from a thread of its own."""

    _file: int
    path: Path  # of the newest

    def __init__(self, folder: Path, receiver: str, max_gb: float = DEFAULT_MAX_GB) -> None:
        folder.mkdir(0o750, parents=True, exist_ok=True)
        self._folder, self._receiver, self._max_bytes = folder, receiver, max_gb * 1e9
        self._size = 0
        try:
            self._begin_file()
        except OSError as error:
            raise CirlocError(f"cannot begin a capture in {folder}: {error}") from error
        self._waiting: deque[tuple[list[bytes], int, int]] = deque()
        # Each count has one thread that writes it, so none needs a lock.
        self._bytes_in = self._bytes_out = self._overflow = self._refused = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> int:
        """Datagrams that a full or slow disk did not take."""
        return self._overflow + self._refused

    def append(self, datagrams: list[bytes], utc_ns: int) -> None:
        """Log datagrams that arrived at about `utc_ns`. It never waits for the disk."""
        size = sum(map(len, datagrams)) + 100 * len(datagrams)  # with what Python adds to each
        if self._bytes_in - self._bytes_out + size > MAX_WAITING_BYTES:
            self._overflow += len(datagrams)
        elif datagrams:
            self._bytes_in += size
            self._waiting.append((datagrams.copy(), utc_ns, size))

    def close(self) -> None:
        self._stop.set()
        self._thread.join(10)

    def _run(self) -> None:
        stopping = failing = False
        while not stopping:
            stopping = self._stop.wait(PERIOD_S)
            taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
            if not taken:
                continue
            try:
                if self._size >= self._max_bytes / FILES:
                    self._begin_file()
                self._write(b"".join(p for each, utc, _ in taken for p in blocks(each, utc)))
                if failing:
                    log.info("the capture is being written again")
                failing = False
            except OSError as error:
                if not failing:
                    log.error("the capture is losing datagrams: %s: %s", self.path, error)
                self._refused += sum(len(datagrams) for datagrams, _, _ in taken)
                failing = True
            self._bytes_out += sum(size for _, _, size in taken)
        os.close(self._file)

    def _begin_file(self) -> None:
        self._make_room()
        prefix = time.strftime(f"{label(self._receiver)}.%Y%m%dT%H%M%SZ.", time.gmtime())
        file, name = tempfile.mkstemp(SUFFIX, prefix, self._folder)
        try:
            os.fchmod(file, 0o640)
            if os.write(file, header(self._receiver)) < _HEADER.size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            os.close(file)
            Path(name).unlink()
            raise
        if self._size:
            os.close(self._file)
        self._file, self.path, self._size = file, Path(name), _HEADER.size

    def _make_room(self) -> None:
        """For one more file. Release 0.1.0 had no limit and other names, so its files stay."""
        named = self._folder.glob(f"{label(self._receiver)}.*{SUFFIX}")
        room = self._max_bytes - self._max_bytes / FILES
        for path in sorted(named, key=os.path.getmtime, reverse=True):
            with suppress(CirlocError, OSError):  # it is not ours
                ours = Capture(path).receiver == self._receiver
                if ours and (room := room - path.stat().st_size) < 0:
                    path.unlink()

    def _write(self, content: bytes) -> None:
        try:
            done = 0
            while done < len(content):
                done += os.pwrite(self._file, memoryview(content)[done:], self._size + done)
            os.fsync(self._file)
        except OSError:
            os.ftruncate(self._file, self._size)
            raise
        self._size += done


def label(receiver: str) -> str:
    """For a file's name."""
    return re.sub(r"[^A-Za-z0-9_]", "_", receiver)


def header(receiver: str) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT, receiver.encode())


def blocks(datagrams: list[bytes], utc_ns: int) -> Iterator[bytes]:
    for start in range(0, len(datagrams), BLOCK_DATAGRAMS):
        part = datagrams[start : start + BLOCK_DATAGRAMS]
        head = struct.pack(f"{_BLOCK.format}{len(part)}H", utc_ns, len(part), *map(len, part))
        block = b"".join([head, *part])
        yield _FRAME.pack(_MARK, len(block), zlib.crc32(block))
        yield block


class Capture:
    """A capture file. Iterating gives (UTC in ns, datagrams), in the order of their arrival."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.skipped_bytes = 0  # of blocks that were cut short or damaged
        with path.open("rb") as file:
            first = file.read(_HEADER.size)
        if len(first) < _HEADER.size or not first.startswith(_MAGIC):
            raise CirlocError(f"{path} is not a capture; `edge-agent --capture` writes them")
        _, found, name = _HEADER.unpack(first)
        if found > FORMAT:
            raise CirlocError(f"{path} has format {found}, from a later cirloc; upgrade cirloc")
        self.receiver: str = name.rstrip(b"\0").decode(errors="replace")

    def __iter__(self) -> Iterator[tuple[int, list[bytes]]]:
        """The file is open only now and then, since a merge reads a thousand side by side."""
        self.skipped_bytes, start, end = 0, _HEADER.size, self.path.stat().st_size
        while start < end:
            with self.path.open("rb", buffering=READ_BYTES) as file:
                file.seek(start)
                taken = list(self._blocks(file, start + READ_BYTES))
                start, end = file.tell(), min(end, os.fstat(file.fileno()).st_size)
            yield from taken

    def _blocks(self, file: BinaryIO, until: int) -> Iterator[tuple[int, list[bytes]]]:
        while (start := file.tell()) < until and (frame := file.read(_FRAME.size)):
            mark, size, crc = _FRAME.unpack(frame.ljust(_FRAME.size, b"\0"))
            sane = mark == _MARK and _BLOCK.size <= size <= _MAX_BLOCK_BYTES
            block = file.read(size) if sane else b""
            if sane and len(block) == size and zlib.crc32(block) == crc:
                utc_ns, count = _BLOCK.unpack_from(block)
                if (first := _BLOCK.size + 2 * count) <= size:
                    sizes = struct.unpack_from(f"<{count}H", block, _BLOCK.size)
                    edges = itertools.pairwise(itertools.accumulate(sizes, initial=first))
                    yield utc_ns, [block[a:b] for a, b in edges]
            else:
                self.skipped_bytes += _seek_mark(file, start + 1) - start


def _seek_mark(file: BinaryIO, start: int) -> int:
    """Go to the next mark from `start` on, or to the end of the file."""
    while True:
        file.seek(start)
        content = file.read(1 << 16)
        if (found := content.find(_MARK)) >= 0:
            return file.seek(start + found)
        if len(content) < 1 << 16:
            return start + len(content)
        start += len(content) - len(_MARK)
