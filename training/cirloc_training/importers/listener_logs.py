"""Logs of Decawave's `listener` firmware, one for each receiver, as a recording."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import listener, tag_addresses
from cirloc_shared.errors import CirlocError
from cirloc_shared.listener import COUNTER_BITS, TICK_RATE_HZ, Frames
from cirloc_shared.site import Site
from cirloc_shared.timebase import unwrap
from cirloc_training.importers.frame_matching import Run, Seconds, common_times
from cirloc_training.importers.links import Indices, Links, write_links

log = logging.getLogger(__name__)

MAX_BYTES = 300 << 20
"""Of all logs together, which are held in memory."""
BLOCK_BYTES = 4 << 20
MAX_RUNS, LEAST_RUN_FRAMES = 512, 20
SLIP_S, LONGEST_GAP_S = 0.05, 300.0
"""A board has restarted where its two clocks slip by more than the first, or after such a gap."""
SAME_FRAME_S = 0.01
MIN_RECEIVERS = 3


def import_listener(logs: Sequence[tuple[str, Path]], out: Path, site: Site, force: bool) -> int:
    """`logs` are receivers' names and files. Return the number of bursts."""
    owners = [site.index(name) for name, _ in logs]
    if len(set(owners)) < MIN_RECEIVERS:
        raise CirlocError(f"give the logs of {MIN_RECEIVERS} receivers or more")
    if sum(path.stat().st_size for _, path in logs) > MAX_BYTES:
        raise CirlocError(f"the logs are over {MAX_BYTES >> 20} MB together; import less at a time")
    parts = [_read(path, site) for _, path in logs]
    frames = Frames.concatenate(parts)
    _check_addresses(frames, site)
    file = np.repeat(np.arange(len(logs)), [len(part) for part in parts])
    content = np.unique(frames.content, return_inverse=True)[1]
    time_s = _times(frames, file, content)
    for index, (_, path) in enumerate(logs):
        untied = np.isnan(time_s[file == index])
        if untied.all():
            raise CirlocError(
                f"{path} cannot be matched with the other logs. They must be made at the same "
                "time, and share some seconds of two tags or more that number their frames"
            )
        if untied.any():
            log.warning("%s: left out %d frames that match no other log's", path, untied.sum())
    receiver = np.array(owners)[file]
    rows, burst = _bursts(time_s, content, receiver)
    windows, nothing = frames.windows[rows], np.empty((len(rows), 0), np.int64)
    links = Links(
        rows - np.searchsorted(file, file[rows]) + 1,
        burst,
        windows.tag.astype(np.int64),
        receiver[rows],
        windows.window_start,
        time_s[rows],
        nothing.astype(float),
        nothing,
    )
    return write_links(Path("the logs"), links, windows.cir.__getitem__, site, out, force)


def _read(path: Path, site: Site) -> Frames:
    parser, parts, skipped = listener.Parser(site.radio), [], Counter[str]()
    with path.open(encoding="latin-1") as file:
        while lines := file.readlines(BLOCK_BYTES):
            frames, counts = parser.parse(lines)
            parts.append(frames)
            skipped += counts
    report = "; ".join(f"{count:,} {listener.REASONS[key]}" for key, count in skipped.items())
    if not sum(map(len, parts)):
        raise CirlocError(
            f"{path} has no usable line of Decawave's listener, in ASCII or UTF-8. "
            f"It holds {report or 'nothing'}"
        )
    if skipped:
        log.warning("%s: skipped %s", path, report)
    return Frames.concatenate(parts)


def _check_addresses(frames: Frames, site: Site) -> None:
    owners = site.tag_addresses
    for address in sorted(set(frames.address)):
        if (owner := owners.setdefault(tag := tag_addresses.tag_id(address), address)) != address:
            raise CirlocError(
                f"tags {owner} and {address} both have the id {tag}; give one another address"
            )


def _times(frames: Frames, file: Indices, content: Indices) -> Seconds:
    """[frame], on one axis for all logs; NaN where that is not known."""
    found = list(_runs(frames, file))
    if len(found) > MAX_RUNS + file.max() + 1:
        raise CirlocError(f"the boards' clocks start anew over {MAX_RUNS} times in these logs")
    runs = [Run(own_s, content[rows], frames.windows.tag[rows]) for rows, own_s in found]
    time_s = np.full(len(frames), np.nan)
    for index, common_s in common_times(runs).items() if runs else ():
        time_s[found[index][0]] = common_s
    return time_s


def _runs(frames: Frames, file: Indices) -> Iterator[tuple[Indices, Seconds]]:
    """The rows of each stretch through which a board's clock ran on, and their times on it."""

    def steps(rows: Indices) -> tuple[Indices, NDArray[np.bool_]]:
        """Ticks from each row to the next, and where that is a restart. `utime` counts wraps."""
        rough_s = np.diff(frames.utime_us[rows]) % 2**32 * 1e-6
        rough = np.rint(rough_s * TICK_RATE_HZ).astype(np.int64)
        slip = unwrap(np.diff(frames.windows.window_start[rows]) - rough, 0, COUNTER_BITS)
        broken = (np.abs(slip) > SLIP_S * TICK_RATE_HZ) | (rough_s > LONGEST_GAP_S)
        return rough + slip, broken | (np.diff(file[rows]) != 0)

    # A line that has lost a digit of a time fits neither of its neighbours.
    broken = np.pad(steps(np.arange(len(frames)))[1], 1, constant_values=True)
    rows = np.flatnonzero(~(broken[:-1] & broken[1:]))
    ticks, broken = steps(rows)
    time_s = np.cumsum(np.append(0, ticks * ~broken)) / TICK_RATE_HZ
    for part in np.split(np.arange(len(rows)), np.flatnonzero(broken) + 1):
        if len(part) >= LEAST_RUN_FRAMES:
            yield rows[part], time_s[part]


def _bursts(time_s: Seconds, content: Indices, receiver: Indices) -> tuple[Indices, Indices]:
    """The frames that two receivers or more heard, each once, and the number of each's burst."""
    rows = np.lexsort((time_s, content))
    rows = rows[~np.isnan(time_s[rows])]
    new = (np.diff(content[rows]) != 0) | (np.diff(time_s[rows]) > SAME_FRAME_S)
    burst = np.cumsum(np.append(0, new))
    once = np.unique(burst * (receiver.max() + 1) + receiver[rows], return_index=True)[1]
    once = once[np.bincount(burst[once])[burst[once]] > 1]
    return rows[once], burst[once]
