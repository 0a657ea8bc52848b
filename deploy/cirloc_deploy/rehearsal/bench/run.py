"""The whole benchmark."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from cirloc_central.client import Client
from cirloc_deploy.rehearsal import demo
from cirloc_deploy.rehearsal.bench import site
from cirloc_deploy.rehearsal.bench.central import CentralFigures, Load
from cirloc_deploy.rehearsal.bench.edge import EdgeFigures, measure_edge
from cirloc_deploy.rehearsal.bench.traffic import Pool
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.timebase import GATE_S
from cirloc_training.links.first_day import first_day
from cirloc_training.links.site_calibration import BURSTS_A_RECEIVER, LEAST_BURSTS
from cirloc_training.simulator import grid_plant, simulate

log = logging.getLogger(__name__)

HALL_RECEIVERS = 12
RATE_STEP, MOST_TRIALS = 1.3, 6
"""The highest rate is sought in so many runs, each so many times as fast or as slow as the last."""
TRIAL_SHARE = 1 / 15
"""Of the server's run, each of them lasts so long."""
SUSTAINED_P99_MS = 250.0
"""A server that is slower is building a queue, and would not last."""


@contextmanager
def subject(
    given: tuple[Path, Path] | None, receivers: int = HALL_RECEIVERS
) -> Iterator[tuple[Path, Recording, Path]]:
    """A bundle, a recording from its site, and a scratch folder. By default they are simulated."""
    with tempfile.TemporaryDirectory(prefix="cirloc-bench-") as scratch:
        folder, source = Path(scratch), Path(scratch, "site.h5")
        if given is None and receivers == HALL_RECEIVERS:
            simulate(demo.SCENE, source, 0)
            given = demo.quick_bundle(source, "long-slices", folder), source
        elif given is None:
            log.info("simulating a plant of %d receivers", receivers)
            bursts = max(LEAST_BURSTS, BURSTS_A_RECEIVER * receivers)
            simulate(grid_plant(receivers, bursts), source, 0)
            first_day(source, folder / "bundle")
            given = folder / "bundle", source
        with Recording(given[1], Bundle.read(given[0]).manifest.site) as recording:
            if recording.site.radio.clocks == "free":
                raise CirlocError("the bench plays a shared clock; this bundle's clocks are free")
            yield given[0], recording, folder


def bench(
    path: Path, recording: Recording, folder: Path, rate_hz: float, tags: int, seconds: float
) -> dict[str, float | None]:
    """The server runs for `seconds`; the agent and the whole site for a third of that each."""
    bundle = Bundle.read(path)
    pool, most_hz = Pool.of(bundle, recording), tags / (1.1 * GATE_S)

    def edge(rate_hz: float, seconds: float) -> EdgeFigures:
        log.info("one agent at %s windows a second", f"{rate_hz:,.0f}")
        with LocalSite(path, folder) as local:
            client = Client(local.start_server().address)
            return measure_edge(local, client, recording, rate_hz, tags, seconds)

    def central(rate_hz: float, seconds: float) -> CentralFigures:
        log.info("the server at %s bursts a second", f"{rate_hz:,.0f}")
        with LocalSite(path, folder) as local:
            return Load(bundle, pool, rate_hz, tags).measure(local.start_server(), seconds)

    def edge_sustains(rate_hz: float) -> bool:
        return rate_hz <= most_hz and not edge(rate_hz, trial_s).edge_lost

    def central_sustains(rate_hz: float) -> bool:
        return rate_hz <= most_hz and _kept_up(central(rate_hz, trial_s))

    at_edge, at_centre = edge(rate_hz, seconds / 3), central(rate_hz, seconds)
    whole = site.SiteFigures()
    if len(recording.site.names) <= site.MOST_AGENTS:
        log.info("the whole site, with no tag and at %d bursts a second", site.RATE_HZ)
        with LocalSite(path, folder) as local:
            whole = site.measure_site(local, recording, tags, seconds / 3)
    trial_s, trials = max(1, seconds * TRIAL_SHARE), min(MOST_TRIALS, round(seconds / 6))
    sustained = {
        "edge_sustained_per_s": highest_rate(edge_sustains, rate_hz, not at_edge.edge_lost, trials),
        "central_sustained_per_s": highest_rate(
            central_sustains, rate_hz, _kept_up(at_centre), trials
        ),
    }
    return asdict(at_edge) | asdict(at_centre) | asdict(whole) | sustained


def _kept_up(figures: CentralFigures) -> bool:
    return not figures.central_lost and figures.central_p99_ms <= SUSTAINED_P99_MS


def highest_rate(
    sustains: Callable[[float], bool], rate_hz: float, sustained: bool, trials: int
) -> float | None:
    """Go up from a rate that was `sustained`, or else down. None if no rate was."""
    for _ in range(trials):
        if not sustained:
            sustained = sustains(rate_hz := rate_hz / RATE_STEP)
            if sustained:
                break
        elif sustains(rate_hz * RATE_STEP):
            rate_hz *= RATE_STEP
        else:
            break
    return rate_hz if sustained else None
