"""Which of one stream's batches may be acknowledged."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from cirloc_central.joining.order import FAR
from cirloc_protos import cirloc_pb2 as pb


class Stored(NamedTuple):
    """How far the history has got. Positions are counted in the order of their publication."""

    handled: int  # so many have been written or given up
    lost_ns: int = -FAR  # the time of the latest burst that was given up


class _Receipt(NamedTuple):
    sequence: int  # the agent's number for the batch
    batch: int  # the assembler's
    first_ns: int  # none of its records is earlier


class _Closed(NamedTuple):
    """Batches up to `sequence` have no open record."""

    sequence: int
    first_ns: int
    published: int  # their positions are among so many


class Receipts:
    """A batch is acknowledged once all its bursts are closed, and their positions are stored."""

    def __init__(self) -> None:
        self.ack = pb.Ack()
        self._open = deque[_Receipt](), deque[_Receipt]()  # live, backlog
        self._closed = deque[_Closed](), deque[_Closed]()
        self.backlog_marks = list[tuple[int, int]]()  # sequence and through mark, while it waits

    def add(self, sequence: int, batch: int, first_ns: int, backlog_mark: int | None) -> None:
        """`backlog_mark` is None for a live batch."""
        self._open[backlog_mark is not None].append(_Receipt(sequence, batch, first_ns))
        if backlog_mark is not None:
            self.backlog_marks.append((sequence, backlog_mark))

    def release_backlog(self, swept_until: int) -> bool:
        """Let the agent send more once the join has caught up with it, and say whether it may."""
        reached = [sequence for sequence, mark in self.backlog_marks if mark <= swept_until]
        if reached:
            self.ack.backlog_joined = reached[-1]
            self.backlog_marks = [each for each in self.backlog_marks if each[0] > reached[-1]]
        return bool(reached)

    def settle(self, is_open: Callable[[int], bool], published: int, stored: Stored) -> bool:
        """Bring `ack` up to date, and say whether it has changed."""
        changed = False
        for lane, receipts, closed in zip(
            ("live", "backlog"), self._open, self._closed, strict=True
        ):
            while receipts and not is_open(receipts[0].batch):
                sequence, _, first_ns = receipts.popleft()
                if closed and closed[-1].published == published:
                    first_ns = min(first_ns, closed.pop().first_ns)
                closed.append(_Closed(sequence, first_ns, published))
            while closed and closed[0].published <= stored.handled:
                sequence, first_ns, _ = closed.popleft()
                lost = first_ns <= stored.lost_ns
                setattr(self.ack, f"{lane}_unstored" if lost else lane, sequence)
                changed = True
        return changed
