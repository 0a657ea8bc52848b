"""Arrival times in metres, in a slot for each link, and what each receiver adds to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.calibration import nan_median
from cirloc_shared.columns import Bursts
from cirloc_shared.measurements import Measurements
from cirloc_shared.timebase import TimeBase

Matrix = NDArray[np.float64]

POLISHES, FITS = 6, 10
SMALL_ERROR_M = 0.3
"""The least absolute errors are found by weighing each link by one over its error, or over this."""


@dataclass(frozen=True)
class Ranges:
    """A row is a burst, or a place. Its ranges share an unknown offset."""

    receivers: int  # how many the site has
    receiver: NDArray[np.int16]  # [row, slot], an index into the site's receivers
    range_m: Matrix  # [row, slot]; NaN in an empty slot

    @classmethod
    def of(cls, bursts: Bursts, base: TimeBase, offset_s: Matrix) -> "Ranges":
        """From each burst's median, with `offset_s` [receiver] taken off."""
        metres = base.relative_m(bursts.t_cir, bursts.heard, offset_s[bursts.receiver])
        range_m = np.where(bursts.heard, metres, np.nan).astype(np.float64)
        return cls(len(offset_s), bursts.receiver, range_m)

    @classmethod
    def at_taps(
        cls, links: Measurements, base: TimeBase, taps: NDArray[np.float32], offset_s: Matrix
    ) -> "Ranges":
        """The same for paths that lie [link] `taps` into the windows."""
        no_tag, t_cir = np.zeros(len(links), np.uint32), links.counters(base, taps)
        bursts = Bursts.from_links(
            no_tag, links.burst, links.receiver, t_cir, np.empty((len(taps), 0))
        )
        return cls.of(bursts, base, offset_s)

    @classmethod
    def from_dense(cls, range_m: Matrix) -> "Ranges":
        """From [row, receiver], with NaN where a receiver has none."""
        empty = np.isnan(range_m)
        slots = (~empty).sum(axis=1).max(initial=1)
        receiver = np.argsort(empty, axis=1, kind="stable")[:, :slots].astype(np.int16)
        return cls(range_m.shape[1], receiver, np.take_along_axis(range_m, receiver, 1))

    @classmethod
    def concatenate(cls, parts: Sequence["Ranges"]) -> "Ranges":
        slots = max(part.slots for part in parts)
        padded = [(part, [(0, 0), (0, slots - part.slots)]) for part in parts]
        return cls(
            parts[0].receivers,
            np.concatenate([np.pad(part.receiver, pad) for part, pad in padded]),
            np.concatenate([np.pad(p.range_m, pad, constant_values=np.nan) for p, pad in padded]),
        )

    def __len__(self) -> int:
        return len(self.range_m)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Ranges":
        return Ranges(self.receivers, self.receiver[rows], self.range_m[rows])

    @property
    def slots(self) -> int:
        return int(self.range_m.shape[1])

    @property
    def heard(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.range_m)

    @property
    def is_sparse(self) -> bool:
        """Whether no row has even half of the receivers."""
        return 2 * self.slots < self.receivers

    def dense(self) -> Matrix:
        """[row, receiver]"""
        table, heard = np.full((len(self), self.receivers), np.nan), self.heard
        table[np.nonzero(heard)[0], self.receiver[heard]] = self.range_m[heard]
        return table

    def less(self, metres: Matrix) -> "Ranges":
        """`metres` is [row, slot]."""
        return replace(self, range_m=self.range_m - metres)

    def distances_m(self, position: NDArray[np.floating], receivers: Matrix) -> Matrix:
        """[row, slot], from [row, 3] `position` to the links' receivers, of [receiver, 3]."""
        apart_m: Matrix = np.linalg.norm(position[:, None] - receivers[self.receiver], axis=2)
        return apart_m

    def middles(self, receivers: Matrix) -> Matrix:
        """[row, 3], the mean place of each row's receivers."""
        heard = self.heard[..., None]
        total = (receivers[self.receiver] * heard).sum(axis=1)
        return np.asarray(total / np.maximum(heard.sum(axis=1), 1))

    def by_receiver(self, values: Matrix) -> Matrix:
        """[row, slot] `values` as [receiver, link], filled up with NaN."""
        return np.append(values, np.nan)[self._links_by_receiver]

    def receiver_effects(self, guess_m: Matrix | None = None) -> Matrix:
        """The [receiver] term of `range_m = row's unknown offset + receiver's term`.

        A median polish, so outliers do no harm. The result's median is zero, and it is NaN for a
        receiver with no link. Groups of receivers that share no row keep their levels in `guess_m`.
        """
        present = np.flatnonzero(np.bincount(self.receiver[self.heard], minlength=self.receivers))
        effect_m = np.full(self.receivers, np.nan)
        if len(present):
            index = present.searchsorted(self.receiver).clip(max=len(present) - 1)
            own = Ranges(len(present), index.astype(np.int16), self.range_m)
            start_m = np.zeros(len(present)) if guess_m is None else np.nan_to_num(guess_m[present])
            effect_m[present] = own._polished(own._fitted(start_m) if own.is_sparse else start_m)
        return effect_m

    def _polished(self, effect_m: Matrix) -> Matrix:
        for _ in range(POLISHES):
            offset_m = nan_median(self.range_m - effect_m[self.receiver], 1)
            effect_m = nan_median(self.by_receiver(self.range_m - offset_m[:, None]), 1)
        return effect_m - float(np.median(effect_m))

    def _fitted(self, effect_m: Matrix) -> Matrix:
        """The effects with the least absolute errors, solved for all receivers at once.

        A polish passes a level on only to the neighbours, and would take too long to cross a site.
        """
        count, heard, receiver = self.receivers, self.heard, self.receiver.astype(np.int64)
        for _ in range(FITS):
            error_m = self.range_m - effect_m[receiver]
            error_m = np.nan_to_num(error_m - nan_median(error_m, 1)[:, None])
            weight = heard / np.maximum(np.abs(error_m), SMALL_ERROR_M)
            # Each row's offset is eliminated, which ties its receivers to each other.
            share = weight / (weight.sum(axis=1, keepdims=True) + 1e-12)
            error_m -= (share * error_m).sum(axis=1, keepdims=True)
            normal = np.diag(np.bincount(receiver.ravel(), weight.ravel(), count) + 1e-6)
            for slot in range(self.slots):
                pairs, tie = (
                    receiver[:, slot, None] * count + receiver,
                    share[:, slot, None] * weight,
                )
                normal -= np.bincount(pairs.ravel(), tie.ravel(), count**2).reshape(count, count)
            pull = np.bincount(receiver.ravel(), (weight * error_m).ravel(), count)
            effect_m = effect_m + np.linalg.solve(normal, pull)
        return effect_m

    @cached_property
    def _links_by_receiver(self) -> NDArray[np.int64]:
        """[receiver, link], indices into the flattened slots; -1 after a receiver's last link."""
        link = np.flatnonzero(self.heard)
        receiver = self.receiver.ravel()[link]
        count = np.bincount(receiver, minlength=self.receivers)
        table = np.full((self.receivers, count.max()), -1)
        table[np.arange(count.max()) < count[:, None]] = link[np.argsort(receiver, kind="stable")]
        return table
