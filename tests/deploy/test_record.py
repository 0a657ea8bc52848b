"""`cirloc record` on free clocks, with two shards and TLS. The tutorial has it on a wired site."""

import threading
from contextlib import closing

import numpy as np
import pytest

from cirloc_central.client import Client
from cirloc_deploy.hosts.certificates import issue
from cirloc_deploy.rehearsal.free_replay import FreeFpgas, free_schedule
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.site import Radio
from cirloc_training.simulator import Scene, Track, simulate
from cirloc_training.simulator.scene import site_toml
from cirloc_training.survey.merge import merge
from tests.support import played_until, succeed

UWB = Radio(998.4e6, 63.8976e9, 32, 40, 6489.6e6, 499.2e6, "free")
TRACK = Track("roam", bursts=400, tags=2, rate_hz=5)
SCENE = Scene((20, 15, 5), UWB, receiver_count=4, obstacles=(), track=TRACK)


def links(recording):
    """Each window's bytes, by which it is known, and its burst, tag, receiver and counter."""
    for rows, chunk in recording.chunks():
        burst = rows[chunk.burst]
        facts = zip(burst, recording.labels.tag[burst], chunk.receiver, chunk.start, strict=True)
        yield from zip((window.tobytes() for window in chunk.windows), facts, strict=True)


def test_an_admin_records_every_shards_tags_through_one_server(tmp_path):
    site_file, sent, captures, tls = (tmp_path / n for n in ("site.toml", "a.h5", "raw", "tls"))
    simulate(SCENE, sent, labelled=False)
    site_file.write_text(site_toml(SCENE.site))
    issue(SCENE.site, tls, subscribers=["erp"], admins=["ops"])
    with LocalSite(site_file, tmp_path) as local, Recording(sent) as source:
        servers = [local.start_server("--tls", tls / "server") for _ in range(2)]
        first, second = (server.address for server in servers)
        admin, request = Client(first, tls=tls / "admin-ops"), pb.RecordRequest(bytes_per_s=1e6)
        with pytest.raises(CirlocError, match="0 are connected"):
            list(admin.record(request))
        for name in SCENE.site.names:
            shards = ("--central", first, "--central", second)
            local.start_agent(name, *shards, "--tls", tls / f"agent-{name}")
        wait_until(lambda: all(r.agent for r in admin.status()[0].receivers), 60, "the agents")
        with pytest.raises(CirlocError, match="for admin, not for subscriber:erp"):
            list(Client(first, tls=tls / "subscriber-erp").record(request))

        request.seconds = 600
        with closing(abandoned := admin.record(request)):
            next(abandoned)
            with pytest.raises(CirlocError, match="another recording"):
                list(admin.record(request))
            local.agents["0"].logged("(recording for 600 s)")
        local.agents["0"].logged("(no longer wanted)")

        stop = threading.Event()
        takes = free_schedule(source, np.arange(len(source)), seconds=10**6)
        with closing(FreeFpgas(source.site, local.targets())) as fpgas:
            thread = threading.Thread(target=fpgas.play, args=[played_until(stop.is_set, takes)])
            thread.start()
            try:
                options = ("--captures", "--tag=tag-1", "--tls", tls / "admin-ops")
                succeed("cirloc", "record", first, "--seconds=4", "--out", captures, *options)
            finally:
                stop.set()
                thread.join()
        truth = dict(links(source))

    merge(SCENE.site, [captures], out := tmp_path / "out.h5")
    assert not (out.stat().st_mode | captures.stat().st_mode) & 0o007
    with Recording(out) as recording:
        assert {1, 2} <= set(recording.labels.tag)
        assert len(recording.reference.position)
        pairs = [(got, truth[key]) for key, got in links(recording) if got[1] in (1, 2)]
    assert all(got[1:] == true[1:] for got, true in pairs)
    assert len({(got[0], true[0]) for got, true in pairs}) == len({got[0] for got, _ in pairs})
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text()
