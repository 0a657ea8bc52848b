"""Three servers behind a real HAProxy, started just as `cirloc deploy` describes them."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest

from cirloc_central.client import Client
from cirloc_central.joining.order import by_tag_and_time
from cirloc_deploy.hosts.certificates import issue
from cirloc_deploy.hosts.deployment import Settings, deploy
from cirloc_deploy.rehearsal import replay
from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_deploy.rehearsal.trial import Collector, run_trial
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.site import read_site
from cirloc_shared.timebase import GATE_S, TimeBase
from cirloc_training.calibration import calibrate
from cirloc_training.simulator import Scene, Track, simulate
from cirloc_training.simulator.scene import site_toml
from tests.outputs import MANIFEST
from tests.support import assert_books_balance, assert_once_on_time
from tests.units import command_of, free_ports

pytestmark = [
    pytest.mark.faults,
    pytest.mark.skipif(not Path("/usr/sbin/haproxy").exists(), reason="needs haproxy"),
]
SCENE = Scene(receiver_count=5, obstacles=(), track=Track(bursts=1000, tags=1))
SHARDS, LOSSES_APART_S = 3, 1.5


class Plant:
    def __init__(self, folder, secure):
        ports = free_ports(2 * SHARDS + len(SCENE.site.names))
        self.shards, self.servers, listens = (
            ports[:SHARDS],
            ports[SHARDS : 2 * SHARDS],
            ports[2 * SHARDS :],
        )
        receivers = [
            replace(r, listen=at, host="127.0.0.1")
            for r, at in zip(SCENE.site.receivers, listens, strict=True)
        ]
        servers = "".join(f'[[servers]]\naddress = "{address}"\n' for address in self.servers)
        text = site_toml(replace(SCENE.site, receivers=tuple(receivers)))
        (folder / "site.toml").write_text(f'proxy = "{ports[0]}"\n{text}{servers}')
        self.site, self.recording = read_site(folder / "site.toml"), folder / "hall.h5"
        simulate(SCENE, self.recording)
        with Recording(self.recording) as recording:
            manifest = replace(MANIFEST, site=self.site, calibration=calibrate([recording]))
        (folder / "bundle").mkdir()
        Bundle(manifest, {}).write(folder / "bundle")
        issue(self.site, folder / "certs", subscribers=["test"])
        self.tls = folder / "certs/subscriber-test" if secure else None
        settings = Settings(folder / "certs" if secure else None, prefix=Path(sys.prefix))
        (self.units,) = deploy(
            folder / "site.toml", folder / "bundle", folder / "out", settings
        ).values()
        self.folder, self.running = folder, {}

    def start(self, unit):
        words, variables = command_of(self.folder / "out/127.0.0.1", unit)
        env = os.environ | variables
        with (self.folder / f"{unit}.log").open("ab") as log:
            options = {"env": env, "stdout": log, "stderr": log, "start_new_session": True}
            self.running[unit] = subprocess.Popen(words, **options)

    def agents_at(self, server):
        try:
            (status,) = Client(server, tls=self.tls).status()
        except CirlocError:
            return 0
        return sum(receiver.state != "offline" for receiver in status.receivers)

    def close(self):
        for process in self.running.values():
            process.kill()
            process.wait()


def wait_for_every_shard(collector):
    """Until each has live positions from all receivers again, of bursts that are yet to be sent."""
    since_ns = time.time_ns() + 500_000_000

    def all_are_back():
        got = collector.taken()[0]
        new = got.tag[~got.late & (got.utc_ns > since_ns) & got.used.all(axis=1)]
        return np.bincount(new % SHARDS, minlength=SHARDS).min() > 100

    wait_until(lambda: len(collector) and all_are_back(), 40, "live positions of every shard")


@pytest.mark.parametrize("secure", [True, False], ids=["tls", "plain"])
def test_a_shard_is_back_after_a_kill_a_return_or_a_freeze(tmp_path, secure, monkeypatch):
    for name in ("HEARTBEAT_S", "LEAST_GAP_S"):  # fewer batches, so that two cores carry it all
        monkeypatch.setattr(replay, name, 0.04)
    with ExitStack() as stack:
        plant = stack.enter_context(closing(Plant(tmp_path, secure)))
        for unit in plant.units:
            plant.start(unit)
        for server in plant.servers:
            wait_until(lambda at=server: plant.agents_at(at) == 5, 60, "the agents")
        time.sleep(1.5)  # until HAProxy has seen every server up
        source = stack.enter_context(Recording(plant.recording, plant.site))
        targets = {r.name: Address.parse(r.listen) for r in plant.site.receivers}
        fpgas = stack.enter_context(closing(Fpgas(plant.site, targets)))
        subscription = Client(*plant.shards, tls=plant.tls).subscribe(late=True)
        collector = stack.enter_context(Collector(subscription))
        direct = Client(*plant.servers, tls=plant.tls).subscribe(late=True, keep_repeats=True)
        unfiltered = stack.enter_context(Collector(direct))
        pool, done = stack.enter_context(ThreadPoolExecutor(1)), []
        stack.callback(done.append, True)
        takes = schedule(source, np.arange(150), rate_hz=300, tags=30, seconds=280)
        takes = takewhile(lambda _: not done, takes)
        trial = pool.submit(run_trial, plant.site, fpgas, takes, collector)
        wait_for_every_shard(collector)
        if secure:
            plant.running["cirloc-server-0.service"].kill()
            plant.running["cirloc-server-0.service"].wait()
            wait_for_every_shard(collector)
            plant.start("cirloc-server-0.service")
            wait_until(lambda: plant.agents_at(plant.servers[0]) == 5, 30, "the return")
            wait_for_every_shard(collector)
        plant.running["cirloc-server-1.service"].send_signal(signal.SIGSTOP)
        wait_for_every_shard(collector)
        plant.running["cirloc-server-1.service"].send_signal(signal.SIGCONT)
        wait_until(lambda: subscription.gaps >= (4 if secure else 2), 30, "the shard to return")
        wait_for_every_shard(collector)
        done.append(True)
        outcome = trial.result()
        assert_books_balance(Client(*plant.servers, tls=plant.tls))

    assert_once_on_time(outcome)  # as the client merges them; the servers repeat only as late
    sent = unfiltered.taken()[0]
    sent = sent[~sent.late]
    assert by_tag_and_time(sent.tag, sent.counter, TimeBase.of(SCENE.radio).ticks(GATE_S))[1].all()
    live, breaks = ~outcome.positions.late, 0
    for shard in range(SHARDS):
        arrived_s = outcome.arrived_s[live & (outcome.positions.tag % SHARDS == shard)]
        waits_s = np.diff([outcome.due_s[0], *arrived_s, outcome.due_s[-1]])
        missing = np.isin(np.arange(len(outcome.row)), outcome.burst, invert=True)
        missing_s = outcome.due_s[missing & ((np.arange(len(missing)) + 1) % SHARDS == shard)]
        breaks += np.sum(np.diff(missing_s, prepend=-np.inf) > LOSSES_APART_S)
        print(f"shard {shard}: waits {np.sort(waits_s)[-4:].round(2)} s, lost {len(missing_s)}")
    assert breaks <= subscription.gaps
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text()
