"""`python -m tests.benchmarks.shapes`: the agent and the server at sites of other shapes."""

import tempfile
from dataclasses import replace
from pathlib import Path

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.bench.central import Load
from cirloc_deploy.rehearsal.bench.edge import measure_edge
from cirloc_deploy.rehearsal.bench.traffic import Pool
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from cirloc_shared.site import Radio
from cirloc_training.simulator import simulate
from tests.support import SCENE, succeed

UWB = Radio(1e9, 64e9, 366, carrier_hz=4e9, bandwidth_hz=500e6)
SECONDS = 5
# The site, and then what is measured there: the role, bursts a second, tags, bytes a datagram.
SHAPES = {
    "12 receivers": (
        {"receiver_count": 12},
        [
            *(
                (role, 50_000, tags, 1472)
                for tags in (144, 1, 10_000)
                for role in ("edge", "central")
            ),
            ("edge", 50_000, 144, 1),
        ],
    ),
    "4 receivers": ({"receiver_count": 4}, [("central", 50_000, 144, 0)]),
    "48 receivers": ({"receiver_count": 48}, [("central", 12_500, 144, 0)]),
    "366 taps": ({"receiver_count": 6, "radio": UWB}, [("edge", 25_000, 144, 1500)]),
}


def main(folder):
    source, path = folder / "site.h5", folder / "bundle"
    for name, (changes, runs) in SHAPES.items():
        source.unlink(missing_ok=True)
        simulate(replace(SCENE, **changes), source, 0)
        succeed("cirloc", "survey-free", source, "--out", path, "--force")
        for role, rate_hz, tags, size in runs:
            with LocalSite(path, folder) as local, Recording(source) as recording:
                server, bundle = local.start_server(), Bundle.read(path)
                if role == "edge":
                    setting = (Client(server.address), recording, rate_hz, tags, SECONDS)
                    figures = measure_edge(local, *setting, datagram_bytes=size)
                else:
                    load = Load(bundle, Pool.of(bundle, recording), rate_hz, tags)
                    figures = load.measure(server, SECONDS)
            print(f"{name}, {rate_hz}/s, {tags} tags, {size} B: {figures}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
