"""A site file is edited while real processes run."""

import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from cirloc_shared.site import Tag
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.links.first_day import first_day
from cirloc_training.simulator import Scene, Simulator, Track, simulate
from cirloc_training.simulator.scene import site_toml
from tests.support import PATIENT, played_until, refusal, succeed

TRACK = Track("roam", bursts=400, tags=20, rate_hz=0.2)
SCENE = Scene((20, 15, 5), receiver_count=6, obstacles=(), track=TRACK)
SMALLER = replace(SCENE.site, receivers=SCENE.site.receivers[:5])


@contextmanager
def playing(path, targets):
    stop = threading.Event()
    with Recording(path) as source, closing(Fpgas(source.site, targets)) as fpgas:
        fpgas.heartbeat_s = 0.03
        takes = schedule(source, np.arange(len(source)), rate_hz=60, seconds=10**6)
        thread = threading.Thread(target=fpgas.play, args=[played_until(stop.is_set, takes)])
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def a_position(client, receiver="0"):
    """Of tag 1, in which that receiver has a part."""
    with client.subscribe([1]) as positions:
        return next(each for each in positions if receiver in each.receivers)


def test_edits_keep_the_model_and_last_through_a_restart(tmp_path):
    site_file, traffic = tmp_path / "site.toml", tmp_path / "traffic.h5"

    def apply(site, command=succeed):
        site_file.write_text(site_toml(site))
        return command("cirloc", "upgrade", site_file, server.address)

    simulate(SCENE, traffic, labelled=False)
    first_day(traffic, tmp_path / "bundle")
    site_file.write_text(site_toml(SCENE.site))
    with LocalSite(site_file, tmp_path) as local:
        client, server = local.start(*PATIENT), local.servers[0]
        client.upgrade(Bundle.read(tmp_path / "bundle"))
        with playing(traffic, local.targets()):
            said = apply(replace(SMALLER, tags=(Tag(1, "Ann"), *SMALLER.tags[1:])))
            assert 'tag 1: name "tag-1" -> "Ann"' in said
            assert 'receiver "5": removed' in said
            assert a_position(client).name == "Ann"

            renamed = tuple(replace(each, name=f"r{each.name}") for each in SMALLER.receivers)
            assert "positions would stop" in apply(replace(SMALLER, receivers=renamed), refusal)

            assert "left out until" in apply(SCENE.site)
            a_position(client, "5")

            site_file.write_text(site_toml(replace(SCENE.site, tags=(Tag(1, "Bea"),))))
            server.popen.kill()
            server.wait()
            client = Client(local.start_server("--listen", server.address, *PATIENT).address)
            assert a_position(client, "5").name == "Bea"
            (status,) = client.status()
    assert "state" not in {alarm.kind for alarm in status.alarms}
    last = Bundle.read(next(tmp_path.glob(f"state/*/{status.bundle_id}"))).manifest
    error_m = (last.calibration.offsets(last.site) - Simulator(SCENE).delay_s) * LIGHT_M_PER_S
    assert error_m[5] == pytest.approx(np.median(error_m), abs=1)
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text()
