"""Prepared bursts, stored by link: memory grows with what was heard, not with the site."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Bursts, Columns
from cirloc_shared.preparation import Preparation
from cirloc_shared.recording import Labels, Measurements
from cirloc_shared.site import Radio
from cirloc_shared.timebase import TimeBase

LEAST_LINKS = 3
BLOCK_TAPS = 100_000


@dataclass(frozen=True, slots=True)
class PreparedWindows(Columns):
    features: NDArray[np.float16]  # [window, tap, channel]
    facts: NDArray[np.float16]  # [window, fact]


@dataclass(frozen=True, slots=True)
class Observations:
    """In place of its latents, each link of `bursts` has its row in `windows`."""

    windows: PreparedWindows
    bursts: Bursts
    time_s: NDArray[np.float64]  # [burst]
    position: NDArray[np.float32]  # [burst, 3]; NaN where it is not known

    def __len__(self) -> int:
        return len(self.bursts)

    def __getitem__(self, rows: NDArray[np.integer] | NDArray[np.bool_]) -> "Observations":
        """These bursts. They share the windows."""
        return Observations(self.windows, self.bursts[rows], self.time_s[rows], self.position[rows])

    @classmethod
    def concatenate(cls, parts: Sequence["Observations"]) -> "Observations":
        starts = np.cumsum([0, *(len(part.windows) for part in parts)]).tolist()
        bursts = [
            replace(part.bursts, latents=(part.bursts.latents + start) * part.bursts.heard)
            for part, start in zip(parts, starts, strict=False)
        ]
        return cls(
            PreparedWindows.concatenate([part.windows for part in parts]),
            Bursts.concatenate(bursts),
            np.concatenate([part.time_s for part in parts]),
            np.concatenate([part.position for part in parts]),
        )


def observe(
    radio: Radio,
    preparation: Preparation,
    chunks: Iterable[tuple[Measurements, Labels]],
    least_links: int = LEAST_LINKS,
) -> Observations:
    """Prepare bursts as the agents would. Those with too few usable links are left out."""
    prepare, base, parts = preparation.preparer(radio), TimeBase.of(radio), []
    for measurements, labels in chunks:
        burst, receiver = measurements.burst, measurements.receiver
        cir, step = measurements.windows, BLOCK_TAPS // radio.taps
        blocks = [prepare(cir[start : start + step]) for start in range(0, len(cir) or 1, step)]
        usable = np.concatenate([each.usable for each in blocks])
        shift_taps = np.concatenate([each.shift_taps for each in blocks])[usable]
        features, facts = (
            np.concatenate([each.inputs[name] for each in blocks], dtype=np.float16)[usable]
            for name in PreparedWindows.names()
        )
        burst, receiver = burst[usable], receiver[usable]
        t_cir = (measurements.counters(base)[usable] + base.of_taps(shift_taps)) & base.mask
        rows = np.arange(len(burst), dtype=np.int32)
        position = labels.position
        if position is None:
            position = np.full((len(measurements), 3), np.nan)
        part = Observations(
            PreparedWindows(features, facts),
            Bursts.from_links(labels.tag, burst, receiver, t_cir, rows),
            labels.time_s,
            position.astype(np.float32),
        )
        parts.append(part[part.bursts.heard.sum(axis=1) >= least_links])
    return Observations.concatenate(parts)
