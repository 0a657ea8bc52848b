"""The survey merge: captures and a track in, a recording out."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output, scratch_folder
from cirloc_shared.recording import (
    MAX_BURSTS,
    MAX_DENSE_RECEIVERS,
    MAX_REFERENCE_TAPS,
    Labels,
    Measurements,
    Recording,
    Reference,
    write_recording,
)
from cirloc_shared.site import Site
from cirloc_shared.tag_addresses import address_of
from cirloc_training.free_clocks import open_recording
from cirloc_training.survey.captures import ALL_TIME, Captured, Captures
from cirloc_training.survey.coverage import cells, coverage_svg
from cirloc_training.survey.free_captures import FreeCaptures
from cirloc_training.survey.labelling import Labelling, label

log = logging.getLogger(__name__)

TagFilter = Callable[[NDArray[np.uint32]], NDArray[np.bool_]]

REFERENCE_BURSTS = 500
"""Of each reference tag, drawn evenly from the whole survey."""


@dataclass(frozen=True, slots=True)
class Merged:
    bursts: int
    reference_bursts: int
    heard_share: dict[str, float]  # by receiver, of all the bursts that were joined
    # The rest is of a labelled merge.
    unlabelled_bursts: int = 0  # left out: in a gap of the track, or beyond its ends
    segments: int = 0
    area_m2: float = 0.0
    offset_s: float | None = None  # what the track's clock reads, less UTC
    offset_doubt_s: float | None = None
    drift_ppm: float | None = None
    disagreement_m: float | None = None


def merge(
    site: Site,
    paths: Sequence[Path],
    out: Path,
    tag: int | None = None,
    labelling: Labelling | None = None,
    plot: Path | None = None,
    force: bool = False,
    window: range = ALL_TIME,
    keep: TagFilter | None = None,
) -> Merged:
    """Write the bursts of `tag` to the recording `out`; without `labelling`, of all by default.

    Only what arrived within `window`, in ns of UTC, is taken, and only the tags that `keep` passes.
    """
    for path in filter(None, [out, plot]):
        check_output(path, force)
    if labelling and tag is None:
        raise CirlocError("say with --tag which tag the track follows")
    free = site.radio.clocks == "free"
    captures = (FreeCaptures if free else Captures)(site, paths, window)
    out.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(out.parent) as scratch, Path(scratch, "beacons").open("w+b") as spool:
        sorter = _Sorter(captures, tag, labelling is not None, spool if free else None)
        # Labels and reference bursts depend on the whole survey, so its windows wait on disk.
        write_recording(
            path := Path(scratch, "joined.h5"), site, sorter.chunks(keep), sorter.reference()
        )
        with (open_recording if labelling else Recording)(path) as joined:
            rows = np.arange(len(joined))
            merged = Merged(len(rows), sorter.reference_bursts, sorter.shares())
            if labelling:
                rows, clock, disagreement_m = label(joined, sorter.start_ns * 1e-9, labelling)
                side_m, _, counts = cells(joined.truth()[rows])
                segment = joined.labels.segment
                merged = replace(
                    merged,
                    bursts=len(rows),
                    unlabelled_bursts=len(joined) - len(rows) + sorter.untimed,
                    segments=0 if segment is None else len(np.unique(segment[rows])),
                    area_m2=len(counts) * side_m**2,
                    offset_s=clock.offset_s,
                    offset_doubt_s=clock.doubt_s,
                    drift_ppm=clock.drift * 1e6,
                    disagreement_m=disagreement_m,
                )
            raw = Recording.chunks(joined, rows)  # free clocks keep their own counters
            chunks = ((each, _select(joined.labels, part)) for part, each in raw)
            write_recording(out, site, chunks, joined.reference_chunks(), force)
            if labelling and plot:
                with atomic(plot, force) as draft:
                    draft.write_text(coverage_svg(site, joined.truth()[rows]), encoding="utf-8")
    return merged


def _select(labels: Labels, rows: NDArray[np.int64]) -> Labels:
    position = None if labels.position is None else labels.position[rows]
    segment = None if labels.segment is None else labels.segment[rows]
    return Labels(labels.time_s[rows], labels.tag[rows], position, segment)


class _Sorter:
    """Passes on the bursts that are to be recorded, and keeps a sample of the reference tags'.

    With a `spool`, all of the reference tags' bursts are kept there, as free clocks need them.
    """

    def __init__(
        self, captures: Captures, tag: int | None, timed_only: bool, spool: BinaryIO | None
    ) -> None:
        self.start_ns = self.untimed = self.reference_bursts = self._spooled = 0
        self._spool = spool
        self._captures, self._tag, self._timed_only = captures, tag, timed_only
        site = captures.site
        self._places = {each.id: each.position for each in site.reference_tags}
        links = min(len(site.names), MAX_DENSE_RECEIVERS)
        room = MAX_REFERENCE_TAPS // 2 // (links * site.radio.taps)
        self._most = max(1, min(REFERENCE_BURSTS, room // max(1, len(self._places))))
        self._random = np.random.default_rng(0)
        self._sample: dict[int, tuple[NDArray[np.float64], Measurements]] = {}
        self._bursts = 0

    def chunks(self, keep: TagFilter | None) -> Iterator[tuple[Measurements, Labels]]:
        count, kind = 0, None
        for part in self._captures.bursts(
            None if self._tag is None else [self._tag, *self._places]
        ):
            self._bursts += len(part)
            self._draw(part)
            self._keep(part)
            wanted = np.ones(len(part), bool) if self._tag is None else part.tag == self._tag
            if keep:
                wanted &= keep(part.tag)
            if self._timed_only:
                self.untimed += int(np.sum(wanted & ~part.timed))
                wanted &= part.timed
            if not len(part := part[wanted]):
                continue
            if kind is None:
                self.start_ns, kind = int(part.utc_ns[0]), part.measurements.windows.dtype
            if not np.can_cast(part.measurements.windows.dtype, kind):
                raise CirlocError("the captures change from int16 to float taps; merge each apart")
            if (count := count + len(part)) > MAX_BURSTS:
                raise CirlocError(f"the captures hold over {MAX_BURSTS:,} bursts; merge fewer")
            time_s = (part.utc_ns - self.start_ns).astype(np.float64) * 1e-9
            yield part.measurements, Labels(time_s, part.tag)
        if not count:
            raise CirlocError(self._nothing())

    def _nothing(self) -> str:
        tags = self._captures.tags
        if self._tag is not None and not tags[self._tag]:
            seen = ", ".join(self._label(tag) for tag, _ in tags.most_common(20)) or "none"
            wanted = self._label(self._tag)
            return f"the captures hold no window of tag {wanted}; their tags are: {seen}"
        if self.untimed:
            return "the radio's clock does not keep step with UTC; check the site's tick_rate_hz"
        if self._spool:
            return (
                "no burst is in 3 receivers' captures: do they hear a reference tag, and does NTP "
                "set their hosts' clocks?"
            )
        return "no burst is in 3 receivers' captures: were they made together, on a common clock?"

    def _label(self, tag: int) -> str:
        return address_of(tag, self._captures.site.tag_addresses) or str(tag)

    def _draw(self, part: Captured) -> None:
        """Each burst gets a random key, and those with the lowest keys stay."""
        for tag in self._places.keys() & set(np.unique(part.tag).tolist()):
            rows = np.flatnonzero(part.tag == tag)
            keys = self._random.random(len(rows))
            old_keys, old = self._sample.get(tag, (keys[:0], part.measurements[:0]))
            better = keys < (old_keys[-1] if len(old_keys) == self._most else 1)
            if better.any():
                keys = np.append(old_keys, keys[better])
                kept = np.argsort(keys)[: self._most]
                both = Measurements.concatenate([old, part.measurements[rows[better]]])
                self._sample[tag] = keys[kept], both[kept]

    def _keep(self, part: Captured) -> None:
        if self._spool and len(part := part[np.isin(part.tag, list(self._places))]):
            windows, self._spooled = part.measurements, self._spooled + 1
            columns: list[NDArray[Any]] = [part.tag, part.utc_ns, windows.link_count]
            for column in columns + windows.link_columns():
                np.save(self._spool, column)

    def reference(self) -> Iterator[Reference]:
        """Read it after `chunks`."""
        for tag in self._places.keys() - self._sample.keys():
            log.warning("the captures hold no burst of reference tag %s", self._label(tag))
        if self._spool is None:
            for tag, (_, windows) in self._sample.items():
                self.reference_bursts += len(windows)
                yield Reference(windows, np.tile(self._places[tag], (len(windows), 1)))
            return
        self._spool.seek(0)
        for _ in range(self._spooled):
            tags, utc_ns, *columns = (np.load(self._spool) for _ in range(6))
            self.reference_bursts += len(tags)
            position = np.array([self._places[each] for each in tags.tolist()])
            windows = Measurements(len(self._captures.site.receivers), *columns)
            yield Reference(windows, position, tags, (utc_ns - self.start_ns) * 1e-9)

    def shares(self) -> dict[str, float]:
        captures = self._captures
        counts = list(zip(captures.site.names, captures.windows, captures.joined, strict=True))
        for name, windows, joined in counts:
            if not windows:
                log.warning("there is nothing from receiver %r", name)
            elif joined < windows / 2:
                log.warning("most windows of receiver %r match no other's: check its clock", name)
        for reason, count in captures.bad_datagrams.items():
            log.warning("left out %d datagrams with a wrong %s", count, reason)
        return {name: int(joined) / self._bursts for name, _, joined in counts}
