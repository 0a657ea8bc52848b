"""From a row for each burst and receiver, in any order, to a recording."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Cir, Columns
from cirloc_shared.errors import CirlocError
from cirloc_shared.measurements import spans
from cirloc_shared.recording import (
    MAX_REFERENCE_TAPS,
    Labels,
    Measurements,
    Reference,
    chunk_bursts,
    write_recording,
)
from cirloc_shared.site import Site
from cirloc_shared.timebase import GATE_S, unwrap

MAX_LINKS = 20_000_000
METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Links(Columns):
    """All but the taps of each row of the source."""

    row: Indices  # [link], as errors name it
    burst: Indices  # [link], the source's id
    tag: Indices  # [link]
    receiver: Indices  # [link], an index into the site's
    window_start: Indices  # [link], hardware ticks
    time_s: NDArray[np.float64]  # [link]
    position: NDArray[np.float64]  # [link, 3] in metres, or [link, 0] without labels
    segment: Indices  # [link, 1], or [link, 0] without segments


def write_links(
    source: Path, links: Links, taps: Callable[[slice], Cir], site: Site, out: Path, force: bool
) -> int:
    """Write the bursts in order of time, and return their number.

    `taps` reads [link, tap, 2] for a slice of `links`. Reference tags' bursts are set apart.
    """
    by_burst, count = _group(source, links, site)
    begin = np.cumsum(count) - count
    first = np.maximum.reduceat(by_burst, begin)
    free = site.radio.clocks == "free"
    if not free:
        _check_clock(source, links, by_burst, np.repeat(first, count), site)
    order = np.argsort(links.time_s[first], kind="stable")
    begin, count, first = begin[order], count[order], first[order]
    places = {tag.id: tag.position for tag in site.reference_tags}
    fixed = np.isin(links.tag[first], list(places))
    step = chunk_bursts(site, count.mean())

    def measurements(bursts: Indices) -> Measurements:
        link = by_burst[spans(begin[bursts], count[bursts])]
        columns = links.receiver[link].astype(np.int16), links.window_start[link]
        return Measurements(len(site.receivers), count[bursts], *columns, _gather(taps, link))

    if free and not fixed.any():
        raise CirlocError(f"{source} holds no burst of a reference tag, which free clocks need")
    sample = np.random.default_rng(0).permutation(np.flatnonzero(fixed))
    most = max(1, MAX_REFERENCE_TAPS // 2 // (count.max() * site.radio.taps))
    sample = np.sort(sample if free else sample[:most])

    def reference() -> Iterator[Reference]:
        for start in range(0, len(sample), step):
            own = links[first[part := sample[start : start + step]]]
            position = np.array([places[tag] for tag in own.tag.tolist()])
            time_s = own.time_s - links.time_s[first[0]]
            yield Reference(measurements(part), position, own.tag.astype(np.uint32), time_s)

    # The reference tags alone are enough for a survey-free bundle.
    kept = np.flatnonzero(~fixed | fixed.all())
    labelled = links.position.shape[1] and not fixed.all()

    def chunks() -> Iterator[tuple[Measurements, Labels]]:
        for start in range(0, len(kept), step):
            part = kept[start : start + step]
            own = links[first[part]]
            labels = Labels(
                own.time_s - links.time_s[first[0]],
                own.tag.astype(np.uint32),
                own.position if labelled else None,
                own.segment[:, 0] if own.segment.shape[1] else None,
            )
            yield measurements(part), labels

    return write_recording(out, site, chunks(), reference(), force)


def _group(source: Path, links: Links, site: Site) -> tuple[Indices, Indices]:
    """The indices of the links, by burst and then by receiver, and how many each burst has.

    A burst is the links with one tag and burst id. If ids come round again, as a counter's do,
    it is a run of them among the tag's rows.
    """
    for keys in ((links.burst, links.tag), (links.tag,)):
        order = np.lexsort(keys)
        new = (np.diff(links.burst[order]) != 0) | (np.diff(links.tag[order]) != 0)
        burst = np.cumsum(np.append(0, new))
        if (burst[-1] + 1) * 2 > len(links):
            raise CirlocError(
                f"{source}: its {len(links):,} rows form {burst[-1] + 1:,} bursts, too few rows "
                "for each; a burst's rows must share its id, and be adjacent if ids repeat"
            )
        key = burst * len(site.receivers) + links.receiver[order]
        within = np.argsort(key, kind="stable")
        twice = order[within[:-1][np.diff(key[within]) == 0]]
        if not len(twice):
            return order[within], np.bincount(burst)
    raise CirlocError(
        f"{source}, row {links.row[twice[0]]}: burst {links.burst[twice[0]]} has receiver "
        f"{site.names[links.receiver[twice[0]]]!r} more than once"
    )


def _check_clock(source: Path, links: Links, one: Indices, other: Indices, site: Site) -> None:
    """`one` and `other` are pairs of links of the same burst."""
    start = links.window_start
    ticks = unwrap(start[one] - start[other], 0, min(site.radio.counter_bits, 62))
    apart = np.abs(ticks) > GATE_S * site.radio.tick_rate_hz
    if apart.any():
        pair = apart.argmax()
        raise CirlocError(
            f"{source}, rows {links.row[one[pair]]} and {links.row[other[pair]]}: windows of one "
            f"burst start {abs(ticks[pair]) / site.radio.tick_rate_hz:.3g} s apart, over "
            f"{GATE_S:g} s; check the unit of the times, and that the receivers share a clock; "
            'if they do not, the site file must say clocks = "free"'
        )


def _gather(taps: Callable[[slice], Cir], indices: Indices) -> NDArray[Any]:
    """Read links that lie close together in one go, whatever order they are wanted in."""
    order = np.argsort(indices)
    runs = np.split(indices[order], np.flatnonzero(np.diff(indices[order]) > 8) + 1)
    found = np.concatenate([taps(slice(run[0], run[-1] + 1))[run - run[0]] for run in runs])
    return found[np.argsort(order)]
