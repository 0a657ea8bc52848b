"""`python -m tests.benchmarks.compare [BUNDLE RECORDING]`: other designs, and the options."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import psutil

from cirloc_central.client import Client
from cirloc_central.locating.fusion import Fuser
from cirloc_deploy.hosts.certificates import issue
from cirloc_deploy.rehearsal.bench.central import Load
from cirloc_deploy.rehearsal.bench.edge import measure_edge
from cirloc_deploy.rehearsal.bench.run import subject
from cirloc_deploy.rehearsal.bench.traffic import Pool
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_edge.encoder import Encoder
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.channels import Security
from cirloc_shared.litert import Runner
from tests.benchmarks.naive import RECORD
from tests.central.test_mqtt import Broker
from tests.support import free_port

RATE_HZ, TAGS, SECONDS = 50_000, 144, 8


def show(name, value):
    print(f"{name:48} {value:12,.1f}", flush=True)


def per_cpu_s(work, items):
    work()
    start, rounds = time.process_time(), 0
    while (spent := time.process_time() - start) < 1:
        work()
        rounds += 1
    return rounds * items / spent


def limits(bundle, chunk, pool):
    manifest, cir = bundle.manifest, chunk.windows[:512]
    encoder, fuse, bursts = (
        Encoder(bundle, manifest.site.names[0]),
        Fuser(bundle),
        pool.bursts[:512],
    )
    prepare = manifest.preparation.preparer(manifest.site.radio)
    show("preparation alone, CIRs a CPU-second", per_cpu_s(lambda: prepare(cir), len(cir)))
    show("preparation and encoder alone, CIRs", per_cpu_s(lambda: encoder.encode(cir), len(cir)))
    show("the head alone, positions", per_cpu_s(lambda: fuse(bursts), len(bursts)))


@contextmanager
def naive(*words):
    """Yields a function that gives the CPU time that the process has used since it was ready."""
    command = [sys.executable, "-m", "tests.benchmarks.naive", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            times = psutil.Process(process.pid).cpu_times
            start = sum(times()[:2])
            yield lambda: sum(times()[:2]) - start
        finally:
            process.kill()


def one_at_a_time(path, recording, pool):
    site, port, udp = recording.site, free_port(), free_port()
    with naive("central", path, port), naive("edge", path, udp, port) as cpu_s:
        with closing(Fpgas(site, {site.names[0]: Address("127.0.0.1", udp)})) as fpgas:
            sent = fpgas.play(schedule(recording, np.arange(len(recording)), 1, 2500, TAGS, 4))
        show("one at a time, CIRs", sent / cpu_s())

    dense = pool.bursts.dense(len(site.names))
    whole = dense[dense.heard.all(axis=1)][:2000]
    with naive("central", path, port) as cpu_s, grpc.insecure_channel(f"127.0.0.1:{port}") as link:

        def records(r):
            for i in range(len(whole)):
                yield RECORD.pack(r, i, whole.t_cir[i, r]) + whole.latents[i, r].tobytes()

        calls = [
            link.stream_unary("/naive/Send").future(records(r)) for r in range(len(site.names))
        ]
        positions = link.unary_stream("/naive/Watch")(b"")
        for _ in range(len(whole)):
            next(positions)
        show("one at a time, positions", len(whole) / cpu_s())
        del calls


def centralized(site, chunk):
    """The weights are random, which costs the same. Nothing is received, joined or published."""
    from cirloc_deploy.splitting.conversion import _convert
    from cirloc_training.centralized.image import correlation_image, image_shape
    from cirloc_training.centralized.networks import build
    from cirloc_training.centralized.table import DESIGNS

    shape = image_shape(site.radio, len(site.names), "padded")
    network = build(DESIGNS["smallnet"].blocks, shape, 2)
    content = _convert("SmallNet", lambda x: {"xy": network(x["image"])}, {"image": shape}, None)
    run, some, offset_s = Runner(content, "SmallNet"), chunk[:128], np.zeros(len(site.names))
    rate = per_cpu_s(lambda: run(image=correlation_image(some, site.radio, offset_s)), len(some))
    show("correlation image and SmallNet, positions", rate)


def view(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}events") as events:
        while events.readline():
            pass


def options(path, bundle, recording, pool, folder):
    site, tls = recording.site, folder / "tls"
    issue(site, tls, subscribers=["bench"])
    identities = {name: Security(tls / f"agent-{name}") for name in site.names}
    identities[""] = Security(tls / "subscriber-bench")
    broker = Broker(folder)
    broker.start()
    try:
        for name, words in {
            "nothing on": (),
            "TLS": ("--tls", tls / "server"),
            "history": ("--history", folder / "history"),
            "MQTT": ("--mqtt", broker.url),
            "map, one viewer": ("--map", 0),
        }.items():
            with LocalSite(path, folder) as local:
                server = local.start_server(*words)
                if "--map" in words:
                    threading.Thread(target=view, args=[server.logged(r"map is at (\S+)")]).start()
                load = Load(bundle, pool, RATE_HZ, TAGS, identities if name == "TLS" else None)
                print(f"{name}: {load.measure(server, SECONDS)}", flush=True)
    finally:
        broker.stop()
    with LocalSite(path, folder) as local:
        client = Client(local.start_server("--tls", tls / "server").address, tls=identities[""].tls)
        own = ("--tls", identities[site.names[0]].tls)
        print("TLS:", measure_edge(local, client, recording, RATE_HZ, TAGS, SECONDS, *own))


def main(given):
    with subject(given) as (path, recording, folder):
        bundle = Bundle.read(path)
        pool, chunk = Pool.of(bundle, recording), next(recording.chunks())[1]
        limits(bundle, chunk, pool)
        one_at_a_time(path, recording, pool)
        options(path, bundle, recording, pool, folder)
        centralized(recording.site, chunk)


if __name__ == "__main__":
    main(tuple(map(Path, sys.argv[1:])) or None)
