"""The raw windows of whole bursts, kept by link, so that a link that nobody heard costs nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Cir
from cirloc_shared.timebase import TimeBase


@dataclass(frozen=True)
class Measurements:
    """The links that were heard, in the order of their bursts and then of their receivers.

    It is indexed and concatenated by burst, as `Columns` are. `heard`, `window_start` and `cir`
    are read-only copies with a column for every receiver, which in a large site are mostly zeros.
    """

    receivers: int  # how many the site has
    link_count: NDArray[np.int64]  # [burst]
    receiver: NDArray[np.int16]  # [link], an index into the site's receivers
    start: NDArray[np.int64]  # [link], of the window, in hardware ticks
    windows: Cir  # [link, tap, 2]

    @classmethod
    def from_links(
        cls,
        shape: tuple[int, int],
        burst: NDArray[np.integer],
        receiver: NDArray[np.integer],
        *columns: NDArray[Any],
    ) -> Self:
        """`shape` is (bursts, receivers). The rest is [link] in any order, from `start` on."""
        order = np.lexsort((receiver, burst))
        ordered = (column[order] for column in (receiver.astype(np.int16), *columns))
        return cls(shape[1], np.bincount(burst, minlength=shape[0]), *ordered)

    @classmethod
    def from_dense(
        cls, cir: Cir, window_start: NDArray[np.int64], heard: NDArray[np.bool_]
    ) -> Self:
        """From arrays that are [burst, receiver], with a column for each of the site's."""
        receiver = np.nonzero(heard)[1].astype(np.int16)
        return cls(heard.shape[1], heard.sum(axis=1), receiver, window_start[heard], cir[heard])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.link_count, *part.link_columns()) for part in parts), strict=True)
        return type(parts[0])(parts[0].receivers, *map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.link_count)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        count = self.link_count[rows]
        links = spans(self._first_link[rows], count)
        return type(self)(self.receivers, count, *(each[links] for each in self.link_columns()))

    def only(self, links: NDArray[np.bool_]) -> Self:
        """The same bursts, as if only these of their [link] links had been heard."""
        count = np.bincount(self.burst[links], minlength=len(self))
        return type(self)(self.receivers, count, *(each[links] for each in self.link_columns()))

    def link_columns(self) -> list[NDArray[Any]]:
        """The fields that are [link], from `receiver` on."""
        return [getattr(self, name) for name in self.__match_args__[2:]]

    def counters(
        self, base: TimeBase, taps: NDArray[np.float32] | float = 0.0
    ) -> NDArray[np.int64]:
        """[link] the counter at `taps` taps into each window, in fine ticks."""
        return base.counter(self.start, taps)

    def dense(self, values: NDArray[Any]) -> NDArray[Any]:
        """[link] `values` as a read-only [burst, receiver] array, with zeros where not heard."""
        table = np.zeros((len(self), self.receivers, *values.shape[1:]), values.dtype)
        table[self.burst, self.receiver] = values
        table.flags.writeable = False
        return table

    @cached_property
    def burst(self) -> NDArray[np.int64]:
        """[link], an index into these bursts."""
        return np.repeat(np.arange(len(self)), self.link_count)

    @cached_property
    def heard(self) -> NDArray[np.bool_]:
        """[burst, receiver]"""
        return self.dense(np.ones(len(self.receiver), bool))

    @cached_property
    def window_start(self) -> NDArray[np.int64]:
        """[burst, receiver], hardware ticks"""
        return self.dense(self.start)

    @cached_property
    def cir(self) -> Cir:
        """[burst, receiver, tap, 2]"""
        return self.dense(self.windows)

    @cached_property
    def _first_link(self) -> NDArray[np.int64]:
        return np.cumsum(self.link_count) - self.link_count


@dataclass(frozen=True)
class Synchronised(Measurements):
    """Windows from free clocks, in site time. One whose clock was not known is left out."""

    fine_ticks: NDArray[np.int32]  # [link], by which the window starts after `start`
    doubt_m: NDArray[np.float32]  # [link], the standard error of that time

    def counters(
        self, base: TimeBase, taps: NDArray[np.float32] | float = 0.0
    ) -> NDArray[np.int64]:
        return (base.counter(self.start, taps) + self.fine_ticks) & base.mask


def spans(first: NDArray[np.int64], count: NDArray[np.int64]) -> NDArray[np.int64]:
    """`count[0]` numbers from `first[0]` on, then `count[1]` from `first[1]` on, and so on."""
    moved_by = np.repeat(first - (np.cumsum(count) - count), count)
    return np.asarray(np.arange(count.sum()) + moved_by)
