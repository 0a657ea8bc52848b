"""A Parquet file that grows, and yet never moves a byte that a reader may have been told of.

A Parquet file is unreadable until its footer is written, so each write makes the file anew. But a
`pyarrow.dataset` keeps the footer that it first read, and comes back to the offsets in it. And a
row group for each write would make the history large and slow for good. So a file has three forms:

    growing    [ gap                           ][ write 1 ][ write 2 ] ... [ footer ]
    finished   [ all rows ][ footer ][ gap     ][ write 1 ][ write 2 ] ... [ the same footer ]
    trimmed    [ all rows ][ footer ]

Only trimming, which comes much later, spoils a footer, and only one of the growing file.
"""

from dataclasses import dataclass, replace

import pyarrow as pa

from cirloc_central.history import tables
from cirloc_central.history.names import Name
from cirloc_central.history.tables import Table

Content = list[tuple[int, bytes]]
"""Bytes by their offsets. What lies between them is not written, and takes no room on the disk."""

REWRITTEN_BYTES = 16_000_000
"""A file is finished once writing it anew has cost so much in all."""
FOOTER_BYTES = 8000  # with plenty to spare
_MAGIC = b"PAR1"


@dataclass(frozen=True, slots=True)
class Growing:
    name: Name
    gap_bytes: int
    writes: tuple[Table, ...] = ()
    rows_bytes: int = 0
    tail: bytes = b""  # all that follows the gap
    rewritten_bytes: int = 0

    def takes(self, rows: Table) -> bool:
        assert self.name.to_ns is not None
        time_ns = tables.numbers(rows, "time")
        return bool(
            self.name.from_ns <= time_ns.min() <= time_ns.max() < self.name.to_ns
            and self.rows_bytes + rows.nbytes + FOOTER_BYTES <= self.gap_bytes
            and self.rewritten_bytes < REWRITTEN_BYTES
        )

    def grown(self, rows: Table) -> "Growing":
        writes = (*self.writes, rows)
        tail = tables.parquet(writes, self.gap_bytes)[len(_MAGIC) + self.gap_bytes :]
        rows_bytes, rewritten = self.rows_bytes + rows.nbytes, self.rewritten_bytes + len(tail)
        return replace(
            self, writes=writes, rows_bytes=rows_bytes, tail=tail, rewritten_bytes=rewritten
        )

    def content(self) -> Content:
        return [(0, _MAGIC), (len(_MAGIC) + self.gap_bytes, self.tail)]

    def finished(self) -> Content:
        """Its first piece is the trimmed file."""
        trimmed = tables.parquet([pa.concat_tables(self.writes)])
        if len(trimmed) > self.gap_bytes:  # the dictionary of tags grew more than the rows did
            return [(0, trimmed)]
        # A file ends with its footer, the footer's length in 4 bytes, and the magic.
        footer = trimmed[-8 - int.from_bytes(trimmed[-8:-4], "little") :]
        return [(0, trimmed), (len(_MAGIC) + self.gap_bytes, self.tail + footer)]
