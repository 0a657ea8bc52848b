"""From a source's readings to each shard's batches, with their times. It does no I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cirloc_edge.changeover import Changeover
from cirloc_edge.outbox import Batch
from cirloc_edge.pace import Pace
from cirloc_edge.sources import Reading
from cirloc_shared import wire
from cirloc_shared.budget import Budget
from cirloc_shared.columns import Records, Windows
from cirloc_shared.epochs import FIRST_EPOCH, STEP_NS, Epoch, Epochs
from cirloc_shared.timebase import RadioClock, TimeBase

SILENT_NS = 250_000_000
"""How often an agent says that its source is silent, so that the server need not wait for it."""
LONGEST_PAUSE = 0.75
"""In wraps of the counter. After a longer pause of the agent, a window's age cannot be told."""


@dataclass(slots=True)
class Batched:
    """What became of one reading, for one shard."""

    windows: int = 0
    batches: list[Batch] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)


class Batcher:
    """There is a changeover for each shard; a tag's shard is its id modulo their number."""

    def __init__(self, changeovers: Sequence[Changeover], pace: Pace, budget: Budget) -> None:
        self._changeovers, self._pace, self._budget = changeovers, pace, budget
        manifest = changeovers[0].current.manifest
        self._base = TimeBase.of(manifest.site.radio)
        self._epochs = Epochs(self._base)
        self._nothing = Records(np.empty(0, np.uint32), np.empty(0, np.int64), np.empty((0, 0)))
        self._spoke_ns = 0
        # The first watermark may be wild. Until a record fits it, the others time themselves.
        self._borne_out = False

    def __call__(self, reading: Reading | None, since_ns: int, now_ns: int) -> list[Batched]:
        """A result for each shard, or none if there is nothing to send.

        `reading` holds what has arrived between these two readings of the host's clock.
        """
        if reading is None or (reading.watermark is None and not len(reading.windows)):
            return self._silence(since_ns, now_ns)
        windows, self._spoke_ns, since_ns = reading.windows, now_ns, since_ns - reading.delay_ns
        if not len(windows) and not self._pace.wants_watermark(now_ns):
            return []
        ticks = int(windows.window_start[-1]) if reading.watermark is None else reading.watermark
        watermark = (ticks << self._base.shift) & self._base.mask
        before = self._epochs.known()
        epoch = self._epochs.observe(watermark, since_ns, now_ns)
        others = self._other_epochs(before, epoch, now_ns - since_ns)
        self._pace.note_batch(bool(len(windows)), epoch.clock, now_ns)
        results, most = [], max(1, self._budget.items // len(self._changeovers))
        with self._budget.spent_on(min(len(windows), self._budget.items)):
            for shard, changeover in enumerate(self._changeovers):
                own = self._of_shard(windows, shard)
                results.append(result := Batched(len(own)))
                if len(own) and now_ns - since_ns > LONGEST_PAUSE * self._base.wrap_ns:
                    result.dropped["too old"], own = len(own), own[:0]
                if len(own) > most:
                    result.dropped["overload"], own = len(own) - most, own[-most:]
                parts = changeover.divide(own, watermark, now_ns, result.dropped)
                for encoder, part in parts:
                    if not len(part):
                        continue
                    records, usable = encoder(part)
                    if unusable := len(records) - int(np.count_nonzero(usable)):
                        result.dropped["no signal"] += unusable
                        records = records[usable]
                    result.batches += self._cut(
                        encoder.id, records, epoch, others, since_ns, now_ns, part is parts[-1][1]
                    )
                self._finish(result.batches, changeover.current.id, epoch)
        return results

    def _silence(self, since_ns: int, now_ns: int) -> list[Batched]:
        if now_ns - self._spoke_ns < SILENT_NS:
            return []
        self._spoke_ns = now_ns
        return [
            Batched(0, [Batch(each.current.id, self._nothing, 0, since_ns, silent=True)])
            for each in self._changeovers
        ]

    def _of_shard(self, windows: Windows, shard: int) -> Windows:
        if len(self._changeovers) == 1:
            return windows
        # Every shard needs the reference tags, to follow the drift.
        reference = [t.id for t in self._changeovers[shard].current.manifest.site.reference_tags]
        mine = windows.tag % len(self._changeovers) == shard
        return windows[mine | np.isin(windows.tag, reference)]

    def _other_epochs(self, before: list[Epoch], epoch: Epoch, pause_ns: int) -> list[Epoch]:
        """Some records may be from before a step, or the watermark alone may have gone wild."""
        continued = bool(before) and before[-1].number == epoch.number
        # After a long pause, too many would seem to fit an epoch that has ended.
        if continued and (epoch is self._epochs.trusted or pause_ns > wire.LINK_DELAY_NS):
            return []
        return [each for each in before if each.number != epoch.number]

    def _cut(
        self,
        encoder_id: str,
        records: Records,
        epoch: Epoch,
        others: list[Epoch],
        since_ns: int,
        now_ns: int,
        is_last: bool,
    ) -> Iterator[Batch]:
        """Unless these are the reading's last records, a watermark promises only what they show."""

        def came_in(candidate: Epoch) -> NDArray[np.bool_]:
            first, last = (candidate.clock.at(ns) for ns in (since_ns - STEP_NS, now_ns + STEP_NS))
            ticks = self._base.unwrap_before(records.t_cir, last)
            return (first <= ticks) & (ticks <= last)

        parts, trusted = [], epoch is self._epochs.trusted
        for other in others:
            theirs = came_in(other) & ~(trusted & came_in(epoch))
            parts.append((other, records[theirs]))
            records = records[~theirs]
        if epoch.number == FIRST_EPOCH and not self._borne_out:
            fitting = came_in(epoch)
            self._borne_out = bool(fitting.any())
            if len(strays := records[~fitting]):
                own_clock = RadioClock(self._base, int(strays.t_cir[-1]), now_ns)
                parts.append((Epoch(0, now_ns, own_clock), strays))
                records = records[fitting]
        for own, part in (*parts, (epoch, records)):
            if len(part):
                t_cir = self._base.unwrap_before(part.t_cir, own.clock.at(now_ns))
                last = own.clock.ticks
                if not (own is epoch and is_last):
                    last = min(int(t_cir.max()), last) if own is epoch else int(t_cir.max())
                in_doubt = not (trusted and own is epoch)
                for piece, mark in wire.cut(Records(part.tag, t_cir, part.latents), last):
                    yield Batch(
                        encoder_id, piece, mark, own.clock.when_ns(mark), own.number, in_doubt
                    )

    def _finish(self, batches: list[Batch], encoder_id: str, epoch: Epoch) -> None:
        """Only the last batch of a reading may carry the reading's watermark."""
        clock, in_doubt = epoch.clock, epoch is not self._epochs.trusted
        if batches and (batches[-1].epoch, batches[-1].watermark) == (epoch.number, clock.ticks):
            batches[-1].resting = self._pace.resting
            return
        last = Batch(encoder_id, self._nothing, clock.ticks, clock.host_ns, epoch.number, in_doubt)
        last.resting = self._pace.resting
        if batches and (merged := batches[-1].followed_by(last)):
            batches[-1] = merged
        else:
            batches.append(last)
