"""Replays a recording from free clocks: every counter as it was, and so at the recorded pace."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cirloc_deploy.rehearsal.replay import Fpgas, Take
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording

RUN_UP_S = 2.0
"""The beacons begin so long before the first burst, if the recording has them."""


def free_schedule(
    recording: Recording,
    rows: NDArray[np.int64],
    speed: float = 1.0,
    rate_hz: float | None = None,
    tags: int | None = None,
    seconds: float | None = None,
) -> Iterator[Take]:
    """As `schedule`. When it begins again, all receivers seem to restart."""
    time_s, reference = recording.labels.time_s, recording.reference
    if speed != 1 or rate_hz or tags:
        raise CirlocError("a recording from free clocks keeps its own pace and tags")
    if reference is None or reference.time_s is None or reference.tag is None:
        raise CirlocError(f"{recording.path} lacks the beacons' reference/tag and reference/time_s")
    if (np.diff(time_s[rows]) < 0).any():
        raise CirlocError(f"{recording.path}: free clocks need the bursts in the order of time_s")
    start_s = min(time_s[rows[0]], max(time_s[rows[0]] - RUN_UP_S, reference.time_s.min()))
    for lap in itertools.count() if seconds else [0]:
        for take in _once(recording, rows, start_s):
            take.due_s[:] += lap * (time_s[rows[-1]] - start_s + RUN_UP_S / 10) - start_s
            if len(part := take[: take.due_s.searchsorted(seconds or np.inf)]):
                yield part
            if len(part) < len(take):
                return


def _once(recording: Recording, rows: NDArray[np.int64], start_s: float) -> Iterator[Take]:
    """With `due_s` as the recording has it."""
    labels, beacons, waiting = recording.labels, recording.reference_chunks(), list[Take]()
    read_s = -np.inf
    for part, measurements in recording.chunks(rows):
        waiting.append(Take(labels.time_s[part], part, labels.tag[part], measurements))
        while read_s < (end_s := labels.time_s[part[-1]]) and (more := next(beacons, None)):
            assert more.time_s is not None and more.tag is not None
            take = Take(more.time_s, np.full(len(more.tag), -1), more.tag, more.measurements)
            waiting.append(take[more.time_s >= start_s])
            read_s = more.time_s.max()
        merged = Take.concatenate(waiting)
        order = np.argsort(merged.due_s, kind="stable")
        due = merged.due_s[order] <= end_s
        waiting = [merged[order[~due]]]
        yield merged[order[due]]


class FreeFpgas(Fpgas):
    """A watermark is counted back from the receiver's next window, or else on from its last."""

    heartbeat_s = 0.02  # a server with free clocks waits far longer for a receiver
    _windows: dict[int, tuple[NDArray[np.float64], NDArray[np.int64]]] | None = None

    def _starts(self, take: Take) -> NDArray[np.int64]:
        links = take.measurements
        self._windows = self._windows or {r: (np.zeros(1), np.zeros(1, int)) for r in self._targets}
        for receiver in self._targets:
            if (own := links.receiver == receiver).any():
                self._windows[receiver] = take.due_s[links.burst[own]], links.start[own]
        return links.start

    def _watermark(self, receiver: int, until_s: float) -> int:
        assert self._windows
        due_s, start = self._windows[receiver]
        row = min(int(due_s.searchsorted(until_s)), len(due_s) - 1)
        return int(start[row]) + round(float(until_s - due_s[row]) * self._radio.tick_rate_hz)
