"""A whole quiet site: from a burst's first datagram to its position at a subscriber."""

import time
from contextlib import closing

import numpy as np

from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_deploy.rehearsal.trial import Collector, run_trial
from cirloc_shared.recording import Recording

RATE_HZ = 200
WARM_UP_S = 1.0


class _Timed(Fpgas):
    def __init__(self, local: LocalSite) -> None:
        super().__init__(local.site, local.targets())
        self.sent_s: list[float] = []

    def transmit(self, receiver: int, datagrams: list[bytes]) -> None:
        if receiver == 0:
            self.sent_s.append(time.monotonic())
        super().transmit(receiver, datagrams)


def measure_site(
    local: LocalSite, recording: Recording, tags: int, seconds: float
) -> dict[str, float]:
    client = local.start()
    takes = schedule(recording, np.arange(len(recording)), 1, RATE_HZ, tags, WARM_UP_S + seconds)
    # Read beforehand, and without the reference tags' bursts, which would come on top.
    bursts = [take[take.row >= 0] for take in takes]
    with closing(_Timed(local)) as fpgas, Collector(client.subscribe()) as collector:
        outcome = run_trial(local.site, fpgas, bursts, collector)
    sent_s, due_s = np.array(fpgas.sent_s), outcome.due_s[outcome.burst]
    latency_s = outcome.arrived_s - sent_s[sent_s.searchsorted(due_s)]
    median, p99 = np.percentile(latency_s[due_s > fpgas.started_s + WARM_UP_S], [50, 99]) * 1e3
    return {"site_median_ms": float(median), "site_p99_ms": float(p99)}
