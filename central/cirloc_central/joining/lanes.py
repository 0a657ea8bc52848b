"""The three joins that a shard's records may go through."""

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.join import FAR, Join, Joined
from cirloc_central.joining.progress import BacklogProgress, Progress
from cirloc_shared.columns import Records

STRAGGLER_PERIOD_NS, STRAGGLER_DEADLINE_NS = 250_000_000, 2_000_000_000


class Lanes:
    """What is too little to locate at the live deadline gets a second chance as a straggler.

    So a hiccup of the network, which holds up each agent for another time, loses no burst.
    """

    def __init__(self, receivers: tuple[str, ...], gate: int) -> None:
        self.all = self.live, self._stragglers, self.backlog = [
            Join(len(receivers), gate) for _ in range(3)
        ]
        self._receivers, self._due_ns = receivers, 0

    def take_live(self, progress: Progress, overdue_ns: int, least: int) -> Joined | None:
        joined = self.live.take(progress.watermarks(self._receivers), overdue_ns)
        if joined is None or not (few := joined.bursts.heard.sum(axis=1) < least).any():
            return joined
        self._defer(joined[few])
        return joined[~few]

    def retry(self, progress: Progress, refused: Joined) -> NDArray[np.bool_]:
        """Keep those of the refused live bursts that more records may yet join, and say which."""
        marks = progress.watermarks(self._receivers, patient=True)
        heard = refused.bursts.dense(len(self._receivers)).heard
        kept = ~self.live.complete(heard, refused.start, marks)
        if kept.any():
            self._defer(refused[kept])
        return kept

    def _defer(self, joined: Joined) -> None:
        short, arrival_ns = joined.bursts.dense(len(self._receivers)), int(joined.arrival_ns.min())
        for index in np.flatnonzero(short.heard.any(axis=0)).tolist():
            own = short.heard[:, index]
            records = Records(short.tag[own], short.t_cir[own, index], short.latents[own, index])
            self._stragglers.add(index, records, arrival_ns)

    def take_late(self, progress: Progress, backlog: BacklogProgress, now_ns: int) -> list[Joined]:
        taken = []
        if self._stragglers.waiting and now_ns > self._due_ns:
            self._due_ns = now_ns + STRAGGLER_PERIOD_NS
            marks = progress.watermarks(self._receivers, patient=True)
            taken.append(self._stragglers.take(marks, now_ns - STRAGGLER_DEADLINE_NS))
        if self.backlog.waiting:
            marks = backlog.watermarks(self._receivers, now_ns)
            taken.append(self.backlog.take(marks) if marks.min() > -FAR else None)
        return [joined for joined in taken if joined]

    def oldest_ns(self, receiver: int, backlog: bool) -> int:
        joins = [self.backlog] if backlog else [self.live, self._stragglers]
        return min(join.oldest_ns(receiver) for join in joins)
