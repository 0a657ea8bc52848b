"""The types through which data flows, one way: windows, records, bursts, fixes, positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Cir = NDArray[np.int16] | NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Columns:
    """Arrays (or further columns) of one length, which are selected and concatenated together."""

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return cls.__match_args__

    def __len__(self) -> int:
        return len(getattr(self, self.names()[0]))

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return type(self)(*(getattr(self, name)[rows] for name in self.names()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        columns = ([getattr(part, name) for part in parts] for name in cls.names())
        return cls(*(getattr(each[0], "concatenate", np.concatenate)(each) for each in columns))


@dataclass(frozen=True, slots=True)
class Windows(Columns):
    """What one receiver measured."""

    tag: NDArray[np.uint32]  # [window]
    window_start: NDArray[np.int64]  # [window], hardware ticks
    cir: Cir  # [window, tap, 2], I and Q


@dataclass(frozen=True, slots=True)
class Records(Columns):
    """What one receiver's encoder made of its windows."""

    tag: NDArray[np.uint32]  # [record]
    t_cir: NDArray[np.int64]  # [record], fine ticks
    latents: NDArray[Any]  # [record, latent], int8 or float32


@dataclass(frozen=True, slots=True)
class Bursts(Columns):
    """What the receivers reported of each burst, ready to fuse."""

    tag: NDArray[np.uint32]  # [burst]
    t_cir: NDArray[np.int64]  # [burst, receiver], fine ticks
    latents: NDArray[Any]  # [burst, receiver, latent]
    heard: NDArray[np.bool_]  # [burst, receiver]


REFUSALS = ("", "too few receivers", "unlike the survey", "hopeless geometry")
LOCATED, TOO_FEW, UNLIKE_SURVEY, HOPELESS_GEOMETRY = range(len(REFUSALS))


@dataclass(frozen=True, slots=True)
class Fixes(Columns):
    """Where each burst came from, or why that cannot be said."""

    position: NDArray[np.float32]  # [burst, 3], metres; NaN where refused
    radius_m: NDArray[np.float32]  # [burst], holds the true x and y 95% of the time
    refusal: NDArray[np.uint8]  # [burst], an index into REFUSALS

    @property
    def located(self) -> NDArray[np.bool_]:
        return np.equal(self.refusal, LOCATED)


@dataclass(frozen=True, slots=True)
class Positions(Columns):
    """Located bursts, as the server publishes them."""

    tag: NDArray[np.uint32]  # [position]
    utc_ns: NDArray[np.int64]  # [position]
    counter: NDArray[np.int64]  # [position], the burst's first t_CIR; the same on every server
    position: NDArray[np.float32]  # [position, 3], metres, from this burst alone
    radius_m: NDArray[np.float32]  # [position]
    tracked: NDArray[np.float32]  # [position, 3], metres, filtered over the tag's bursts
    velocity: NDArray[np.float32]  # [position, 3], metres a second
    used: NDArray[np.bool_]  # [position, receiver]
    late: NDArray[np.bool_]  # [position], fused from an outage's backlog, and not tracked
