"""A bundle over a recording, through the code that the agents and the server run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cirloc_central.clocks.doubt import with_doubt
from cirloc_central.locating.fusion import Fuser
from cirloc_central.locating.tracking import Tracker
from cirloc_edge.encoder import Encoder
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import REFUSALS, Bursts, Columns, Fixes, Tracks, Windows
from cirloc_shared.measurements import Measurements, Synchronised
from cirloc_shared.recording import Labels, Recording
from cirloc_shared.tables import write_table
from cirloc_shared.tag_addresses import address_of
from cirloc_training.free_clocks import open_recording
from cirloc_training.reordering import reordered
from cirloc_training.splits import Rows, held_out


class Chain:
    """Every receiver's encoder, and the head. Use `open_recording(path, manifest)` with it."""

    def __init__(self, bundle: Bundle) -> None:
        self.manifest = bundle.manifest
        self.fuse = Fuser(bundle)
        self.encoders: list[Encoder] = []
        first_with, first = dict[str | None, int](), []
        for receiver, name in enumerate(self.manifest.site.names):
            entry = self.manifest.encoders.get(name)
            first.append(first_with.setdefault(entry.file if entry else None, receiver))
            is_new = first[-1] == receiver
            own = Encoder(bundle, name) if is_new else self.encoders[first[-1]].for_receiver(name)
            self.encoders.append(own)
        # The windows of all receivers with one file go through the first one's encoder together.
        self._first = np.array(first)
        self._radios = np.array([encoder.radio for encoder in self.encoders])

    def __call__(self, measurements: Measurements, tag: NDArray[np.uint32] | None = None) -> Fixes:
        """Give each burst's `tag` (0 by default), since the site may know its height."""
        return allow_for_clocks(self.fuse(self.encode(measurements, tag)), measurements)

    def encode(self, measurements: Measurements, tag: NDArray[np.uint32] | None = None) -> Bursts:
        """What the join would make of the agents' records."""
        tag = np.zeros(len(measurements), np.uint32) if tag is None else tag
        links, first = [], self._first[measurements.receiver]
        for index in np.unique(self._first):
            own = np.flatnonzero(first == index)
            burst = measurements.burst[own]
            windows = Windows(tag[burst], measurements.start[own], measurements.windows[own])
            records, usable = self.encoders[index](
                windows, self._radios[measurements.receiver[own]]
            )
            own, records = own[usable], records[usable]
            t_cir = records.t_cir
            if isinstance(measurements, Synchronised):
                t_cir = t_cir + measurements.fine_ticks[own]
            links.append((burst[usable], measurements.receiver[own], t_cir, records.latents))
        return Bursts.from_links(tag, *map(np.concatenate, zip(*links, strict=True)))

    def over(self, recording: Recording, rows: Rows | None = None) -> Fixes:
        """The fixes of `rows` (all by default) of a recording."""
        tag = recording.labels.tag
        return Fixes.concatenate([self(chunk, tag[part]) for part, chunk in recording.chunks(rows)])


def allow_for_clocks(fixes: Fixes, measurements: Measurements) -> Fixes:
    """Widen the radii by the doubt of free clocks."""
    if isinstance(measurements, Synchronised):
        return with_doubt(fixes, measurements.dense(measurements.doubt_m))
    return fixes


def track(
    tracker: Tracker, tag: NDArray[np.uint32], time_s: NDArray[np.float64], fixes: Fixes
) -> Tracks:
    """The tracks at these bursts, which may be in any order; NaN where a burst was refused.

    As on the server, `tracker` sees only the located ones, in the order of time. None may be
    earlier than those that it has seen before.
    """
    rows = np.flatnonzero(fixes.located)
    rows = rows[np.argsort(time_s[rows], kind="stable")]
    found = tracker(tag[rows], time_s[rows], fixes[rows])

    def with_gaps(column: NDArray[np.float32]) -> NDArray[np.float32]:
        whole = np.full((len(fixes), *column.shape[1:]), np.nan, np.float32)
        whole[rows] = column
        return whole

    return Tracks(*(with_gaps(getattr(found, name)) for name in Tracks.names()))


@dataclass(frozen=True, slots=True)
class _Fused(Columns):
    row: Rows  # [burst], in the recording
    receivers: NDArray[np.int64]  # [burst], how many had a signal
    fixes: Fixes


@dataclass(frozen=True, slots=True)
class _Tracked(Columns):
    fused: _Fused
    tracks: Tracks


def locate(
    bundle: Bundle, source: Path, out: Path, holdout: str | None = None, force: bool = False
) -> Counter[str]:
    """Write a CSV row for each burst, and count the bursts by reason ("" for located)."""
    chain, reasons = Chain(bundle), Counter[str]()

    def table(recording: Recording) -> Iterator[dict[str, Any]]:
        for part in _tracked(chain, recording, held_out(recording, holdout), out.parent):
            counts = np.bincount(part.fused.fixes.refusal).tolist()
            reasons.update(dict(zip(REFUSALS, counts, strict=False)))
            yield _csv_columns(part, recording.labels, chain.manifest.site.tag_addresses)

    with open_recording(source, chain.manifest) as recording:
        write_table(out, table(recording), force)
    return +reasons


def _tracked(chain: Chain, recording: Recording, rows: Rows, scratch: Path) -> Iterator[_Tracked]:
    """The fixes and the tracks of `rows`, chunk by chunk in the file's order."""
    labels, tracker = recording.labels, Tracker(chain.manifest)

    def fuse(part: Rows, measurements: Measurements) -> _Fused:
        bursts = chain.encode(measurements, labels.tag[part])
        fixes = allow_for_clocks(chain.fuse(bursts), measurements)
        return _Fused(part, bursts.heard.sum(axis=1), fixes)

    def add_tracks(fused: _Fused) -> _Tracked:
        tag, time_s = labels.tag[fused.row], labels.time_s[fused.row]
        return _Tracked(fused, track(tracker, tag, time_s, fused.fixes))

    in_file_order = starmap(fuse, recording.chunks(rows))
    time_s = labels.time_s[rows]
    if np.all(time_s[:-1] <= time_s[1:]):
        return map(add_tracks, in_file_order)
    # A recording is quick to read only in its own order, so it is the fixes that get sorted.
    by_time = np.argsort(time_s, kind="stable")
    in_time_order = reordered(in_file_order, np.argsort(by_time), scratch)
    return reordered(map(add_tracks, in_time_order), by_time, scratch)


def _csv_columns(part: _Tracked, labels: Labels, addresses: Mapping[int, str]) -> dict[str, Any]:
    rows, fixes, tracks = part.fused.row, part.fused.fixes, part.tracks
    z_is = np.select([~fixes.located, fixes.z_radius_m == 0], [0, 1], 2)
    columns = {
        "burst": rows,
        **dict(zip("xyz", fixes.position.T, strict=True)),
        "radius_m": fixes.radius_m,
        "z_is": pa.array(["", "assumed", "estimated"]).take(z_is),
        "tag": labels.tag[rows],
        "time_s": labels.time_s[rows],
        "receivers": part.fused.receivers,
        "reason": pa.array(REFUSALS).take(fixes.refusal),
        "z_radius_m": fixes.z_radius_m,
        **dict(zip(("tracked_x", "tracked_y", "tracked_z"), tracks.position.T, strict=True)),
        "tracked_radius_m": tracks.radius_m,
    }
    if addresses:
        tags, which = np.unique(labels.tag[rows], return_inverse=True)
        known = pa.array([address_of(tag, addresses) or "" for tag in tags.tolist()])
        columns["address"] = known.take(which)
    return columns
