"""The records that a site's agents would send, at any rate, and what `locate` makes of them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cirloc_deploy.rehearsal.replay import REFERENCE_HZ, reference_rows
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Bursts, Fixes, Records
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.timebase import TimeBase, unwrap
from cirloc_training.locate import Chain

POOL = 8192
FIRST_TAG = 3_000_000_000
"""Far from the ids in a site file, whose tags may have heights of their own."""
DRIFT = 5e-12
"""The receivers' timing drifts at up to this rate: 9 cm a minute, as while a hall warms up."""


@dataclass(frozen=True, slots=True)
class Pool:
    """Encoded bursts, with times from each one's first link."""

    bursts: Bursts  # of ordinary tags, those that the head refuses included
    fixes: Fixes  # of those
    references: list[Bursts]  # of each reference tag that the recording has

    @classmethod
    def of(cls, bundle: Bundle, recording: Recording) -> "Pool":
        chain, rows = Chain(bundle), np.arange(min(len(recording), POOL))
        base = TimeBase.of(recording.site.radio)

        def from_first(bursts: Bursts) -> Bursts:
            bursts = bursts[bursts.links() > 0]
            one = bursts.t_cir[np.arange(len(bursts)), bursts.heard.argmax(axis=1), None]
            delay = unwrap(bursts.t_cir - one, 0, base.bits) * bursts.heard
            bursts.t_cir[:] = (delay - delay.min(axis=1, keepdims=True)) * bursts.heard
            return bursts

        bursts = from_first(
            Bursts.concatenate([chain.encode(c) for _, c in recording.chunks(rows)])
        )
        bursts.tag[:] = FIRST_TAG
        if not (fixes := chain.fuse(bursts)).located.any():
            raise CirlocError(f"the bundle locates no burst of {recording.path}")
        references = []
        for tag, own in zip(recording.site.reference_tags, reference_rows(recording), strict=True):
            if recording.reference and len(own):
                sent, ids = recording.reference.measurements[own], np.full(len(own), tag.id, "u4")
                references.append(from_first(chain.encode(sent, ids)))
        return cls(bursts, fixes, [each for each in references if len(each)])


class Traffic:
    """A lap of a second or more, over and over. Burst k begins at (k + 1/2) * `spacing`."""

    def __init__(self, bundle: Bundle, pool: Pool, rate_hz: float, tags: int) -> None:
        site = bundle.manifest.site
        self.base, self.pool = TimeBase.of(site.radio), pool
        self.spacing = self.base.ticks(1 / rate_hz)
        self._bursts_a_lap = math.ceil(rate_hz / tags) * tags
        self.lap = self._bursts_a_lap * self.spacing
        self.drift = np.random.default_rng(0).uniform(-DRIFT, DRIFT, len(site.names)).tolist()

        number = np.arange(self._bursts_a_lap)
        parts, starts = [pool.bursts[self.pool_rows(number)]], [(number + 0.5) * self.spacing]
        parts[0].tag[:] = FIRST_TAG + number % tags
        turns = np.arange(int(self.lap / self.base.rate_hz * REFERENCE_HZ))
        for index, own in enumerate(pool.references):
            parts.append(own[turns % len(own)])
            starts.append((turns + index / len(pool.references)) * self.base.rate_hz / REFERENCE_HZ)
        bursts, start = Bursts.concatenate(parts), np.concatenate(starts).astype(np.int64)
        burst, slot = np.nonzero(bursts.heard)
        receiver, t_cir = bursts.receiver[burst, slot], start[burst] + bursts.t_cir[burst, slot]
        links = Records(bursts.tag[burst], t_cir, bursts.latents[burst, slot])
        order = np.lexsort((t_cir, receiver))
        edges = receiver[order].searchsorted(np.arange(1, len(site.names)))
        self.heard = [links[rows] for rows in np.split(order, edges)]  # in a lap, by receiver

    def pool_rows(self, number: NDArray[np.int64]) -> NDArray[np.int64]:
        """Which of the pool's bursts these are."""
        return number % self._bursts_a_lap % len(self.pool.bursts)
