"""`python -m tests.benchmarks.commands`: what each command costs, on small and large inputs."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.bench.central import Load
from cirloc_deploy.rehearsal.bench.traffic import Pool
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from tests.support import free_port

SIZES = (4000, 400_000)  # bursts; the usual survey has 40,000


def start(*words):
    command = [Path(sys.executable).with_name(words[0]), *map(str, words[1:])]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def report(label, process):
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, label
    cpu_s = usage.ru_utime + usage.ru_stime
    # The peak memory counts that of this process at the fork, about 100 MB.
    print(f"{label:40} {cpu_s:7.2f} CPU-s {usage.ru_maxrss / 1e3:7.0f} MB", flush=True)


def main(folder):
    report("cirloc --help", start("cirloc", "--help"))
    for bursts in SIZES:
        source, model, bundle = (folder / f"{bursts}.{kind}" for kind in ("h5", "model", "bundle"))
        for words in (
            ("cirloc", "simulate", "--bursts", bursts, "--out", source),
            ("cirloc", "train", source, "--steps", 1000, "--out", model),
            ("split-model", model, "--out", bundle),
            ("cirloc", "locate", bundle, source, "--out", folder / f"{bursts}.csv"),
            ("cirloc", "evaluate", bundle, source),
            (
                "cirloc",
                "replay",
                source,
                "--rate",
                50_000,
                "--tags",
                144,
                "--to",
                f"0={free_port()}",
            ),
        ):
            report(f"{words[words[0] == 'cirloc']}, {bursts:,} bursts", start(*words))
    with LocalSite(bundle, folder) as local, Recording(source) as recording:
        began_s = time.monotonic()
        local.start_server().logged("(listening)")
        print(f"central-server is ready in {time.monotonic() - began_s:.2f} s")
        began_s = time.monotonic()
        local.start_agent("0").logged("(connected to)")
        print(f"edge-agent is connected in {time.monotonic() - began_s:.2f} s")
        loaded = Bundle.read(bundle)
        pool = Pool.of(loaded, recording)
        for count in SIZES:
            server = local.start_server()
            watch = start("cirloc", "watch", server.address, "--count", count)
            wait_until(lambda s=server: Client(s.address).status()[0].subscribers, 10, "watch")
            Load(loaded, pool, 40_000, 144).measure(server, 1.1 * count / 40_000)
            report(f"watch, {count:,} positions", watch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
