"""All that belongs to one set of encoders: the joins, the head and its watchers."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import BurstLog
from cirloc_central.joining.join import Join, Joined
from cirloc_central.joining.lanes import Lanes
from cirloc_central.locating.drift import Drift
from cirloc_central.locating.fusion import Fuser
from cirloc_central.locating.misfit import Misfit
from cirloc_central.locating.tracking import Tracker
from cirloc_shared.budget import Budget
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import REFUSALS, TOO_FEW, Fixes
from cirloc_shared.timebase import GATE_S, LIGHT_M_PER_S, TimeBase

Retry = Callable[[Joined], NDArray[np.bool_]]


class Pipeline:
    """Making one runs the head's test vectors. A head sees only what was added to its joins."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        self.names = manifest.site.names
        self.index = {name: index for index, name in enumerate(self.names)}
        gate = TimeBase.of(manifest.site.radio).ticks(GATE_S)
        self.lanes = defaultdict[int, Lanes](lambda: Lanes(self.names, gate))  # by shard
        self.drift, self.misfit = Drift(manifest), Misfit(manifest)
        self.tracker = Tracker(manifest)
        self.heard, self.bursts = np.zeros(len(self.names)), 0.0  # of late
        self._fuser = None if manifest.head == "none" else Fuser(bundle)
        self._budget = Budget()

    @property
    def joins(self) -> list[Join]:
        return [join for lanes in self.lanes.values() for join in lanes.all]

    def fuse(
        self, joined: Joined, log: BurstLog, dropped: Counter[str], retry: Retry | None = None
    ) -> tuple[Joined, Fixes] | None:
        """The bursts that could be located. The records of the others are counted in `dropped`.

        Live bursts come with `retry`, which may take over some of those that the head refuses.
        """
        late = retry is None
        bursts, drift = joined.bursts, self.drift
        count = bursts.heard.sum(axis=1)
        keep = np.ones(len(joined), bool)

        def drop(reason: str, rows: NDArray[np.bool_]) -> NDArray[np.bool_]:
            rows = rows & keep
            if rows.any():
                dropped[reason] += int(count[rows].sum())
                keep[rows] = False
            return rows

        if not late:
            self.heard += np.bincount(bursts.receiver[bursts.heard], minlength=len(self.names))
            self.bursts += len(bursts)
        reference = drop("reference tag", (bursts.tag[:, None] == drift.tags).any(axis=1))
        if not late and reference.any():
            drift.observe(bursts[reference])
        if self._fuser is None:
            drop("no model", keep)
            return None
        if late:
            drop("too old", joined.start <= log.forgotten)
        else:
            drop("overload", np.arange(len(joined)) < len(joined) - self._budget.items)
        again = keep.copy()
        again[keep] = log.holds(bursts.tag[keep], joined.start[keep])
        drop("already fused", again)
        drop(REFUSALS[TOO_FEW], count < self.bundle.manifest.min_receivers)
        if not keep.any():
            return None
        if not keep.all():
            joined, count = joined[keep], count[keep]
        if drift.left_out.any():
            joined = replace(
                joined, bursts=joined.bursts.without(drift.left_out[joined.bursts.receiver])
            )
            before, count = count, joined.bursts.heard.sum(axis=1)
            dropped["left out"] += int((before - count).sum())

        with self._budget.spent_on(len(joined)):
            fixes = self._fuser(joined.bursts, drift.drift_m / LIGHT_M_PER_S)
        if fixes.refusal.any():
            if retry:
                refused = np.flatnonzero(~fixes.located)
                count[refused[retry(joined[refused])]] = 0
            for refusal in np.unique(fixes.refusal[~fixes.located]):
                dropped[REFUSALS[refusal]] += int(count[fixes.refusal == refusal].sum())
            joined, fixes = joined[fixes.located], fixes[fixes.located]
        log.add(joined.bursts.tag, joined.start)
        self.misfit.observe(joined.bursts.tag, fixes)
        return (joined, fixes) if len(fixes) else None
