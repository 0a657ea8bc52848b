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
        return type(self)(*[getattr(self, name)[rows] for name in self.names()])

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
    """What the receivers reported of each burst, ready to fuse.

    A *link* is one receiver's record of one burst. Each link has a slot, in no particular order,
    and there are as many slots as the fullest burst needs. Any slot may be empty: `heard` is
    false there, and the other columns are zero.
    """

    tag: NDArray[np.uint32]  # [burst]
    receiver: NDArray[np.int16]  # [burst, slot], an index into the site's receivers
    t_cir: NDArray[np.int64]  # [burst, slot], fine ticks
    latents: NDArray[Any]  # [burst, slot, latent]
    heard: NDArray[np.bool_]  # [burst, slot]

    @classmethod
    def from_links(
        cls,
        tag: NDArray[np.uint32],
        burst: NDArray[np.integer],
        receiver: NDArray[np.integer],
        t_cir: NDArray[np.int64],
        latents: NDArray[Any],
    ) -> "Bursts":
        """`tag` is [burst]. The others are [link], in any order; `burst` is an index into `tag`."""
        count = np.bincount(burst, minlength=len(tag))
        heard = np.arange(count.max(initial=1)) < count[:, None]
        link = np.zeros(heard.shape, np.intp)
        link[heard] = np.argsort(burst, kind="stable")
        return cls.from_slots(tag, link, heard, receiver.astype(np.int16), t_cir, latents)

    @classmethod
    def from_dense(
        cls,
        tag: NDArray[np.uint32],
        t_cir: NDArray[np.int64],
        latents: NDArray[Any],
        heard: NDArray[np.bool_],
    ) -> "Bursts":
        """From arrays that are [burst, receiver], with a column for each of the site's."""
        burst, receiver = np.nonzero(heard)
        return cls.from_links(tag, burst, receiver, t_cir[heard], latents[heard])

    def dense(self, receivers: int) -> "Bursts":
        """The same bursts with `receivers` slots, in which slot r holds receiver r's link."""
        slot = np.full((len(self), receivers), -1)
        slot.ravel()[self.dense_index(receivers)[self.heard]] = self.heard.ravel().nonzero()[0]
        flat = (c.reshape(self.heard.size, *c.shape[2:]) for c in self._link_columns())
        return self.from_slots(self.tag, slot, slot >= 0, *flat)

    def dense_index(self, receivers: int) -> NDArray[np.int64]:
        """[burst, slot], where each link would stand in a flattened [burst, receiver] array."""
        return np.add(self.receiver, np.arange(len(self))[:, None] * receivers)

    def links(self) -> NDArray[np.int64]:
        """[burst], how many each has."""
        # Several times as fast as a sum along so short an axis.
        return np.asarray(np.einsum("ij->i", self.heard, dtype=np.int64))

    def without(self, slots: NDArray[np.bool_]) -> "Bursts":
        """A copy in which `slots` ([burst, slot]) are empty."""
        receiver, t_cir, latents = (column.copy() for column in self._link_columns())
        receiver[slots] = t_cir[slots] = latents[slots] = 0
        return Bursts(self.tag, receiver, t_cir, latents, self.heard & ~slots)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Narrower parts get empty slots."""
        if len(parts) == 1:
            return parts[0]
        width = max(part.heard.shape[1] for part in parts)

        def widened(column: NDArray[Any]) -> NDArray[Any]:
            wide = np.zeros((len(column), width, *column.shape[2:]), column.dtype)
            wide[:, : column.shape[1]] = column
            return wide

        by_slot = ([widened(getattr(part, name)) for part in parts] for name in cls.names()[1:])
        return cls(np.concatenate([part.tag for part in parts]), *map(np.concatenate, by_slot))

    def _link_columns(self) -> tuple[NDArray[Any], ...]:
        return self.receiver, self.t_cir, self.latents

    @staticmethod
    def from_slots(
        tag: NDArray[np.uint32], link: NDArray[np.intp], heard: NDArray[np.bool_], *flat: Any
    ) -> "Bursts":
        """`flat` is the links' receiver, t_CIR and latents, and `link` each slot's row in them."""
        if not len(flat[0]):
            flat = tuple(np.zeros((1, *column.shape[1:]), column.dtype) for column in flat)
        receiver, t_cir, latents = (column.take(link, axis=0, mode="clip") for column in flat)
        empty = np.divmod((~heard).ravel().nonzero()[0], heard.shape[1])
        receiver[empty] = t_cir[empty] = latents[empty] = 0
        return Bursts(tag, receiver, t_cir, latents, heard)


REFUSALS = ("", "too few receivers", "unlike the survey", "hopeless geometry")
LOCATED, TOO_FEW, UNLIKE_SURVEY, HOPELESS_GEOMETRY = range(len(REFUSALS))


@dataclass(frozen=True, slots=True)
class LinkFits(Columns):
    """How each link of a burst fits its position. An empty slot has the weight 0.

    To first order, a link says that a tag `move` away from the position has

        residual_m = slope . move + an offset that the burst's links share + the link's own error

    That error follows `cirloc_shared.link_error`, with the scales `early_m` and `late_m`.
    """

    receiver: NDArray[np.int16]  # [burst, slot], an index into the site's receivers
    slope: NDArray[np.float32]  # [burst, slot, 3]
    residual_m: NDArray[np.float32]  # [burst, slot]
    early_m: NDArray[np.float32]  # [burst, slot]
    late_m: NDArray[np.float32]  # [burst, slot]
    weight: NDArray[np.float32]  # [burst, slot], in 1 / m^2: its say in the position

    @classmethod
    def none(cls, bursts: int) -> "LinkFits":
        """For a method that says nothing of its links."""
        empty = np.empty((bursts, 0), np.float32)
        slope = np.empty((bursts, 0, 3), np.float32)
        return cls(np.empty((bursts, 0), np.int16), slope, empty, empty, empty, empty)


@dataclass(frozen=True, slots=True)
class Fixes(Columns):
    """Where each burst came from, or why that cannot be said."""

    position: NDArray[np.float32]  # [burst, 3], metres; NaN where refused
    radius_m: NDArray[np.float32]  # [burst], holds the true x and y 95% of the time
    # [burst], holds the true z 95% of the time; 0 where z is known or assumed, NaN if unbounded
    z_radius_m: NDArray[np.float32]
    refusal: NDArray[np.uint8]  # [burst], an index into REFUSALS
    links: LinkFits  # one head always gives the same number of slots

    @classmethod
    def without_links(
        cls,
        position: NDArray[np.float32],
        radius_m: NDArray[np.float32],
        z_radius_m: NDArray[np.float32],
        refusal: NDArray[np.uint8],
    ) -> "Fixes":
        return cls(position, radius_m, z_radius_m, refusal, LinkFits.none(len(position)))

    @property
    def located(self) -> NDArray[np.bool_]:
        return np.equal(self.refusal, LOCATED)


@dataclass(frozen=True, slots=True)
class Tracks(Columns):
    """Where each burst's tag was, by that burst and the tag's earlier ones."""

    position: NDArray[np.float32]  # [burst, 3], metres
    velocity: NDArray[np.float32]  # [burst, 3], metres a second
    radius_m: NDArray[np.float32]  # [burst], holds the true x and y 95% of the time


@dataclass(frozen=True, slots=True)
class Positions(Columns):
    """Located bursts, as the server publishes them."""

    tag: NDArray[np.uint32]  # [position]
    utc_ns: NDArray[np.int64]  # [position]
    counter: NDArray[np.int64]  # [position], the burst's first t_CIR; the same on every server
    position: NDArray[np.float32]  # [position, 3], metres, from this burst alone
    radius_m: NDArray[np.float32]  # [position]
    z_radius_m: NDArray[np.float32]  # [position], as in `Fixes`
    tracked: NDArray[np.float32]  # [position, 3], metres, filtered over the tag's bursts
    tracked_radius_m: NDArray[np.float32]  # [position]
    velocity: NDArray[np.float32]  # [position, 3], metres a second
    used: NDArray[np.bool_]  # [position, receiver]
    late: NDArray[np.bool_]  # [position], fused after its time, and not tracked
    time_in_doubt: NDArray[np.bool_]  # [position], `utc_ns` may be more than 50 ms off
