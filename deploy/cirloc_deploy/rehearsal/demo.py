"""The whole chain on one machine: make a bundle, start a site, and locate tags live."""

import logging
import tempfile
import webbrowser
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cirloc_deploy.rehearsal.free_replay import FreeFpgas, free_schedule
from cirloc_deploy.rehearsal.processes import LocalSite, run
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_deploy.rehearsal.trial import Collector, run_trial
from cirloc_shared.columns import Fixes
from cirloc_shared.recording import Recording
from cirloc_training.evaluation.metrics import score
from cirloc_training.links.first_day import first_day
from cirloc_training.simulator import Scene, Track, default_plant, simulate
from cirloc_training.splits import held_out, split

log = logging.getLogger(__name__)

SCENE = Scene(track=Track(bursts=12_000))
"""A laboratory's hall, on which the bench trains its bundle."""
FIRST_DAY_BURSTS, REPLAYED_BURSTS = 1200, 1800  # 10 and 15 seconds of the plant
DEFAULT_HOLDOUT = "long-slices"
TRAINING = ("--steps", 800)
RATE_HZ, ONE_PASS_S = (100, 2000), 15
DEADLINE_MS = 500
"""A dozen agents, the server and the replay share this machine, so any of them may be held up."""


@dataclass(frozen=True, slots=True)
class Result:
    bursts_sent: int
    positions: int
    mae_m: float | None
    cep_m: float | None
    ce95_m: float | None
    latency_median_ms: float | None
    simulated: bool


def quick_bundle(recording: Path, holdout: str, folder: Path) -> Path:
    """Train the default model on a short schedule, and split it."""
    run(
        "cirloc",
        "train",
        recording.resolve(),
        "--out",
        folder / "model",
        "--holdout",
        holdout,
        *TRAINING,
    )
    run("split-model", folder / "model", "--out", folder / "bundle")
    return folder / "bundle"


def _first_day_bundle(folder: Path) -> Path:
    log.info("making a bundle from ten seconds of their traffic, with no survey")
    simulate(default_plant(FIRST_DAY_BURSTS), folder / "first-day.h5", labelled=False)
    first_day(folder / "first-day.h5", folder / "bundle")
    return folder / "bundle"


def demo(
    source: Path | None,
    holdout: str | None,
    bundle: Path | None,
    seconds: float | None,
    browse: bool,
) -> Result:
    with tempfile.TemporaryDirectory(prefix="cirloc-demo-") as scratch:
        folder = Path(scratch)
        if source is None:
            log.info("simulating a plant in which twelve tags roam")
            simulate(default_plant(REPLAYED_BURSTS), path := folder / "later.h5", seed=1)
            bundle = bundle or _first_day_bundle(folder)
        else:
            with Recording(path := source) as recording:
                split(recording, holdout or DEFAULT_HOLDOUT)  # its mistakes show before any work
            bundle = bundle or quick_bundle(path, holdout or DEFAULT_HOLDOUT, folder)
        with LocalSite(bundle, folder) as local, Recording(path, local.site) as recording:
            rows = held_out(recording, holdout or (DEFAULT_HOLDOUT if source else None))
            truth = recording.truth()
            log.info("starting the server and %d agents", len(local.site.names))
            client = local.start("--map", "0", "--deadline-ms", DEADLINE_MS)
            url = local.servers[0].logged(r"the map is at (\S+)")
            log.info("replaying %s new bursts; the live map is at %s", f"{len(rows):,}", url)
            if browse:
                webbrowser.open(url)
            rate_hz = float(np.clip(len(rows) / ONE_PASS_S, *RATE_HZ))
            takes = schedule(recording, rows, rate_hz=rate_hz if source else None, seconds=seconds)
            if free := local.site.radio.clocks == "free":
                takes = free_schedule(recording, rows, seconds=seconds)
            fpgas = (FreeFpgas if free else Fpgas)(local.site, local.targets())
            with closing(fpgas), Collector(client.subscribe()) as collector:
                outcome = run_trial(local.site, fpgas, takes, collector)
    got = outcome.positions
    fixes = Fixes.without_links(
        got.position, got.radius_m, got.z_radius_m, np.zeros(len(got), np.uint8)
    )
    # On free clocks, only its time tells which burst a position is of.
    paired = ~(got.time_in_doubt & free)
    errors = score(fixes[paired], truth[outcome.row[outcome.burst[paired]]])
    latency_ms = float(np.median(outcome.latency_s)) * 1e3 if len(got) else None
    figures = (errors.mae_m, errors.cep_m, errors.ce95_m, latency_ms)
    return Result(len(outcome.row), len(got), *figures, source is None)
