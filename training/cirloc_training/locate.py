"""A bundle over a recording, through the code that the agents and the server run."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cirloc_central.locating.fusion import Fuser
from cirloc_edge.encoder import Encoder
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import REFUSALS, Bursts, Fixes, Windows
from cirloc_shared.recording import Measurements, Recording
from cirloc_shared.tables import write_table
from cirloc_training.splits import Rows, held_out


class Chain:
    """Every receiver's encoder, and the head. Open recordings through `manifest.site`."""

    def __init__(self, bundle: Bundle) -> None:
        self.manifest = bundle.manifest
        self.fuse = Fuser(bundle)
        self._encoders = [Encoder(bundle, name) for name in self.manifest.site.names]

    def __call__(self, measurements: Measurements) -> Fixes:
        return self.fuse(self.encode(measurements))

    def encode(self, measurements: Measurements, tag: NDArray[np.uint32] | None = None) -> Bursts:
        """What the join would make of the agents' records."""
        tag = np.zeros(len(measurements), np.uint32) if tag is None else tag
        links = []
        for receiver, encoder in enumerate(self._encoders):
            rows = np.flatnonzero(measurements.heard[:, receiver])
            at = rows, receiver
            records, usable = encoder(
                Windows(tag[rows], measurements.window_start[at], measurements.cir[at])
            )
            rows, records = rows[usable], records[usable]
            links.append((rows, np.full(len(rows), receiver), records.t_cir, records.latents))
        return Bursts.from_links(tag, *map(np.concatenate, zip(*links, strict=True)))

    def over(self, recording: Recording, rows: Rows | None = None) -> Fixes:
        """The fixes of `rows` (all by default) of a recording."""
        return Fixes.concatenate([self(chunk) for _, chunk in recording.chunks(rows)])


def locate(
    bundle: Bundle, source: Path, out: Path, holdout: str | None = None, force: bool = False
) -> Counter[str]:
    """Write a CSV row for each burst, and count the bursts by reason ("" for located)."""
    chain, reasons = Chain(bundle), Counter[str]()
    z_is = pa.array(["estimated" if chain.manifest.height_m is None else "assumed", ""])

    def table(recording: Recording) -> Iterator[dict[str, Any]]:
        for rows, measurements in recording.chunks(held_out(recording, holdout)):
            bursts = chain.encode(measurements)
            fixes = chain.fuse(bursts)
            reasons.update(dict(zip(REFUSALS, np.bincount(fixes.refusal).tolist(), strict=False)))
            yield {
                "burst": rows,
                **dict(zip("xyz", fixes.position.T, strict=True)),
                "radius_m": fixes.radius_m,
                "z_is": z_is.take((~fixes.located).astype(np.uint8)),
                "tag": recording.labels.tag[rows],
                "time_s": recording.labels.time_s[rows],
                "receivers": bursts.heard.sum(axis=1),
                "reason": pa.array(REFUSALS).take(fixes.refusal),
            }

    with Recording(source, chain.manifest.site) as recording:
        write_table(out, table(recording), force)
    return +reasons
