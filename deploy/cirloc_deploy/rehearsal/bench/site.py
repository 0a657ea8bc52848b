"""A whole site of real agents and a server: what it costs with no tag, and with a few."""

import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from cirloc_deploy.rehearsal.bench.meter import Meter
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_deploy.rehearsal.trial import Collector, run_trial
from cirloc_shared.recording import Recording

RATE_HZ = 200
WARM_UP_S = 1.0
MOST_AGENTS = 16
"""A larger site's agents would only measure their crowding on this machine."""


@dataclass(frozen=True, slots=True)
class SiteFigures:
    site_median_ms: float | None = None  # from when a burst was due
    site_p99_ms: float | None = None
    site_cores: float | None = None  # of all the agents and the server
    site_quiet_cores: float | None = None  # the same with heartbeats alone


def measure_site(local: LocalSite, recording: Recording, tags: int, seconds: float) -> SiteFigures:
    client, rows = local.start(), np.arange(len(recording))
    takes = list(schedule(recording, rows, 1, RATE_HZ, tags, WARM_UP_S + seconds))
    processes = [*local.servers, *local.agents.values()]
    with closing(Fpgas(local.site, local.targets())) as fpgas:
        fpgas.idle(WARM_UP_S)
        meter = Meter(*processes)
        fpgas.idle(seconds / 2)
        quiet_cores, meter = meter.cpu_s() / (seconds / 2), Meter(*processes)
        with Collector(client.subscribe()) as collector:
            outcome = run_trial(local.site, fpgas, takes, collector)
            cores = meter.cpu_s() / min(time.monotonic() - fpgas.started_s, WARM_UP_S + seconds)
    warm = outcome.due_s[outcome.burst] > fpgas.started_s + WARM_UP_S
    median_ms, p99_ms = np.percentile(outcome.latency_s[warm] * 1e3, [50, 99]).tolist()
    return SiteFigures(median_ms, p99_ms, cores, quiet_cores)
