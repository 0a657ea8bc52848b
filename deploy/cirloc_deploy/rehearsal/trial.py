"""Replays bursts through a running site, and pairs the positions that arrive with them."""

import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cirloc_central.client import Subscription
from cirloc_deploy.rehearsal.replay import Fpgas, Take
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site
from cirloc_shared.timebase import GATE_S, TimeBase, unwrap

UTC_ERROR_S = 0.1
"""A position's time is at least so good."""


class Collector:
    """Keeps all that a subscription delivers, from a thread of its own."""

    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self._parts: list[Positions] = []
        self._arrived_s: list[float] = []
        self._thread = threading.Thread(target=self._collect, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.subscription.close()
        self._thread.join()

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def wait_for(self, count: int, quiet_s: float = 1.5) -> None:
        """Return once there are `count` positions, or none has come for `quiet_s`."""
        since_s = time.monotonic()
        while (
            len(self) < count and time.monotonic() < max([since_s, *self._arrived_s[-1:]]) + quiet_s
        ):
            time.sleep(0.05)

    def taken(self) -> tuple[Positions, NDArray[np.float64]]:
        """The positions so far, and when each arrived on the monotonic clock."""
        parts = list(self._parts)
        if not parts:
            raise CirlocError("no position arrived")
        arrived_s = np.repeat(self._arrived_s[: len(parts)], [len(part) for part in parts])
        return Positions.concatenate(parts), arrived_s

    def _collect(self) -> None:
        for positions, _ in self.subscription.batches():
            self._arrived_s.append(time.monotonic())
            self._parts.append(positions)


@dataclass(frozen=True, slots=True)
class Outcome:
    due_s: NDArray[np.float64]  # [burst sent], on the monotonic clock
    row: NDArray[np.int64]  # [burst sent], in the recording
    positions: Positions
    burst: NDArray[np.int64]  # [position], an index into the bursts sent
    arrived_s: NDArray[np.float64]  # [position], on the monotonic clock
    utc_error_s: NDArray[np.float64]  # [position]

    @property
    def latency_s(self) -> NDArray[np.float64]:
        return self.arrived_s - self.due_s[self.burst]


def run_trial(site: Site, fpgas: Fpgas, takes: Iterable[Take], collector: Collector) -> Outcome:
    """Positions from before the trial are left out. Any other that fits no burst is an error."""
    sent = []

    def noted() -> Iterator[Take]:
        for take in takes:
            sent.append([column[take.row >= 0] for column in (take.due_s, take.row, take.tag)])
            yield take

    before = len(collector)
    collector.wait_for(before + fpgas.play(noted()))
    due_s, row, tag = (np.concatenate(column) for column in zip(*sent, strict=True))
    positions, arrived_s = collector.taken()
    since_s = positions.utc_ns * 1e-9 - time.time() + time.monotonic() - fpgas.started_s
    time_s, within_s = since_s, UTC_ERROR_S  # free clocks' site time is the server's own
    if site.radio.clocks == "shared":
        # A position's UTC tells how often the counter has wrapped since the replay began.
        base, origin = TimeBase.of(site.radio), int(fpgas.counter(np.zeros(1))[0])
        near = (since_s * base.rate_hz).astype(np.int64)
        ticks = near + unwrap(positions.counter - origin - near, 0, base.bits)
        time_s, within_s = ticks / base.rate_hz, GATE_S
    # Complex numbers sort by their real part first: here by tag, and then by time.
    sent_as, heard_as = tag + 1j * due_s, positions.tag + 1j * time_s
    order = np.argsort(sent_as)
    after = sent_as[order].searchsorted(heard_as)
    either = order[np.clip([after - 1, after], 0, len(order) - 1)]
    apart_s = np.abs(sent_as[either] - heard_as)
    burst, ours = np.choose(apart_s.argmin(axis=0), either), apart_s.min(axis=0) <= within_s
    if strays := np.count_nonzero(~ours & (time_s >= 0)):
        raise CirlocError(f"{strays} positions fit no burst that was sent")
    burst = burst[ours]
    return Outcome(
        due_s + fpgas.started_s,
        row,
        positions[ours],
        burst,
        arrived_s[ours],
        since_s[ours] - due_s[burst],
    )
