"""The whole benchmark."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from cirloc_central.client import Client
from cirloc_deploy.rehearsal import demo
from cirloc_deploy.rehearsal.bench import site
from cirloc_deploy.rehearsal.bench.central import Load, locatable
from cirloc_deploy.rehearsal.bench.edge import measure_edge
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_training.simulator import simulate

log = logging.getLogger(__name__)


@contextmanager
def subject(given: tuple[Path, Path] | None) -> Iterator[tuple[Path, Recording, Path]]:
    """A bundle, a recording from its site, and a scratch folder; by default the demo's."""
    with tempfile.TemporaryDirectory(prefix="cirloc-bench-") as scratch:
        folder = Path(scratch)
        if given is None:
            simulate(demo.SCENE, source := folder / "hall.h5", 0)
            given = demo.quick_bundle(source, "long-slices", folder), source
        with Recording(given[1], Bundle.read(given[0]).manifest.site) as recording:
            if recording.site.radio.clocks == "free":
                raise CirlocError("the bench plays a shared clock; this bundle's clocks are free")
            yield given[0], recording, folder


def bench(
    path: Path, recording: Recording, folder: Path, rate_hz: float, tags: int, seconds: float
) -> dict[str, float]:
    """The server runs for `seconds`; the agent and the whole site for a third of that each."""
    bundle = Bundle.read(path)
    pool = locatable(bundle, recording)
    log.info("one agent at %s windows a second", f"{rate_hz:,.0f}")
    with LocalSite(path, folder) as local:
        client = Client(local.start_server().address)
        edge = measure_edge(local, client, recording, rate_hz, tags, seconds / 3)
    log.info("the server at %s bursts a second", f"{rate_hz:,.0f}")
    with LocalSite(path, folder) as local:
        central = Load(bundle, pool, rate_hz, tags).measure(local.start_server(), seconds)
    log.info("the whole site at %d bursts a second", site.RATE_HZ)
    with LocalSite(path, folder) as local:
        latency = site.measure_site(local, recording, tags, seconds / 3)
    return asdict(edge) | asdict(central) | latency
