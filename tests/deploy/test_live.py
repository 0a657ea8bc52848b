"""Real agents and a real server, on a good day."""

import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import grpc
import h5py
import numpy as np
import pandas as pd
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from cirloc_central.client import Client
from cirloc_central.serving.subscribers import MAX_SUBSCRIBERS
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_deploy.rehearsal.trial import Collector
from cirloc_edge.agent import Agent
from cirloc_edge.encoder import Encoder
from cirloc_edge.sources import Reading
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import IngestStub, LocationsStub
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_training.locate import Chain
from cirloc_training.simulator.scene import site_toml
from tests.support import (
    HOLDOUT,
    SCENE,
    assert_all_located,
    assert_books_balance,
    refusal,
    replay,
    succeed,
)


def test_live_positions_equal_those_of_locate_with_a_receiver_missing(local, recording, tmp_path):
    with h5py.File(deaf := shutil.copy(recording, tmp_path), "r+") as file:
        file["heard"][:, 0] = False
    succeed("cirloc", "locate", local.bundle, deaf, "--out", tmp_path / "offline.csv")
    table = pd.read_csv(tmp_path / "offline.csv", index_col="burst")
    client = Client(local.start_server().address)
    for name in local.site.names[1:]:
        local.start_agent(name, "--backlog-s", 2)  # the missing one is awaited for as long

    outcome, _ = replay(local, client, recording, seconds=6, rate_hz=150)

    assert_all_located(local.bundle, deaf, outcome)
    got, expected = outcome.positions, table.loc[outcome.row[outcome.burst]]
    whole = got.used.sum(axis=1) == expected.receivers  # the others met their deadline first
    assert whole.sum() > 100
    assert np.abs(got.position - expected[list("xyz")])[whole].max(axis=None) < 0.01
    assert not got.used[:, 0].any()
    (status,) = assert_books_balance(client)
    assert status.books.done == got.used.sum()
    assert status.receivers[0].state == "offline"


def test_the_commands_work_together_and_stop_cleanly(local, recording):
    client = local.start()
    address, targets = str(local.servers[0].address), local.targets()
    cirloc = Path(sys.executable).with_name("cirloc")
    words = [cirloc, "watch", address, "--tag", "tag-2", "--count", "50", "--late"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as watch:
        wait_until(lambda: client.status()[0].subscribers, 20, "cirloc watch")
        with socket.socket(type=socket.SOCK_DGRAM) as stray:
            stray.sendto(b"this is not a datagram of ours", targets["0"].resolve()[1])
        to = [f"--to={name}={target}" for name, target in targets.items()]
        succeed("cirloc", "replay", recording, "--holdout", HOLDOUT, "--rate", 500, *to)
        lines = [json.loads(line) for line in watch.communicate(timeout=20)[0].splitlines()]
    assert len(lines) == 50
    assert {(line["tag"], line["name"], line["z_assumed"]) for line in lines} == {
        (2, "tag-2", False)
    }
    assert all(line["z_radius_m"] > 0 < line["tracked_radius_m"] for line in lines)
    assert all(16 < line["x"] < 23 and len(line["receivers"]) >= 3 for line in lines)
    assert client.status()[0].receivers[0].agent.bad_datagrams == {"magic": 1}
    assert "records received" in succeed("cirloc", "status", address)
    assert "neither a tag's name" in refusal("cirloc", "watch", address, "--tag", "nobody")
    for process in (local.agents["0"], local.servers[0], local.agents["1"]):
        process.popen.terminate()
        assert process.wait() == 0


def test_health_reflection_idle_streams_and_many_subscribers(local):
    address = local.start_server().address
    local.start_agent("0").logged("(connected to)")
    with grpc.insecure_channel(str(address)) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        assert "cirloc.v1.Locations" in ProtoReflectionDescriptorDatabase(channel).get_services()
        with Collector(Client(address).subscribe()) as idle:
            stub = LocationsStub(channel)
            calls = [stub.Subscribe(pb.Subscription()) for _ in range(MAX_SUBSCRIBERS - 1)]
            assert all(next(call).legend.receivers for call in calls)
            with pytest.raises(CirlocError, match="256 subscribers"):
                Client(address).subscribe()
            time.sleep(5)  # gRPC's defaults would end a stream after three idle pings
            assert idle.subscription.gaps == 0
        with pytest.raises(grpc.RpcError, match="protocol 99"):
            next(IngestStub(channel).Stream(iter([pb.Up(hello=pb.Hello(protocol=99))])))
    assert "disconnected" not in local.servers[0].log.read_text()


def test_another_source_plugs_into_an_agent(local, recording):
    bundle, client = Bundle.read(local.bundle), Client(local.start_server().address)
    with Recording(recording) as source:
        _, chunk = next(source.chunks(np.arange(30)))

    class Once:
        def __init__(self, index):
            rows = chunk.heard[:, index], index
            tag = np.arange(30, dtype=np.uint32)[rows[0]]
            self.readings = [Reading(Windows(tag, chunk.window_start[rows], chunk.cir[rows]), None)]

        def read(self, timeout_s):
            return self.readings.pop() if go.wait(timeout_s) and self.readings else time.sleep(0.01)

    go = threading.Event()
    agents = [Agent(bundle, name, client.servers) for name in local.site.names]
    for index, agent in enumerate(agents):
        threading.Thread(target=agent.run, args=[Once(index)], daemon=True).start()
    wait_until(lambda: all(all(a.status().connected.values()) for a in agents), 20, "the agents")
    with client.subscribe(late=True) as subscription:
        go.set()
        first = next(iter(subscription))
    for agent in agents:
        agent.stop()
    chunk = chunk.only(np.isin(local.site.names, first.receivers)[chunk.receiver])
    assert first.position == pytest.approx(Chain(bundle)(chunk).position[first.tag], abs=0.01)
    assert not first.z_assumed and first.z_radius_m > 0 < first.tracked_radius_m


def test_an_agent_answers_while_its_encoder_is_busy(local, recording, monkeypatch):
    with Recording(recording) as source:
        cir = next(source.chunks())[1].cir[:1, 0]
    reading = Reading(Windows(np.ones(1, np.uint32), np.zeros(1, np.int64), cir), 0)
    agent = Agent(Bundle.read(local.bundle), "0", [address := local.start_server().address])
    busy, done, encode = threading.Event(), threading.Event(), Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda *a: (busy.set(), done.wait(), encode(*a))[-1])
    source = SimpleNamespace(read=lambda _: reading)
    threading.Thread(target=agent.run, args=[source], daemon=True).start()
    try:
        assert busy.wait(20)
        wait_until(lambda: Client(address).status()[0].receivers[0].agent, 20, "a health report")
    finally:
        agent.stop()
        done.set()


def test_bring_up_from_the_site_file_exposes_swapped_antennas(recording, tmp_path):
    (site_file := tmp_path / "site.toml").write_text(site_toml(SCENE.site))
    with LocalSite(site_file, tmp_path) as local, Recording(recording) as source:
        client, targets = local.start(), local.targets()
        targets["1"], targets["5"] = targets["5"], targets["1"]
        del targets["7"]
        Fpgas(local.site, targets).play(schedule(source, np.arange(500), rate_hz=100))
        wait_until(lambda: client.status()[0].books.dropped.get("no model", 0) > 2500, 30, "most")
        time.sleep(0.6)  # for the next look at the reference tags
        receivers = {receiver.name: receiver for receiver in client.status()[0].receivers}
    assert receivers.pop("7").state == "silent"
    assert {name for name, each in receivers.items() if (each.residual_m or 0) > 1.5} == {"1", "5"}
    assert all(each.records_per_s > 0 and each.agent.level_db > 0 for each in receivers.values())


def test_bad_starts_get_one_clear_message(local, bundle, tmp_path):
    taken, udp = local.start_server().address, local.start_agent("0").address
    assert "in use" in refusal("central-server", bundle, "--listen", taken)
    assert "in use" in refusal("edge-agent", bundle, "--receiver", "1", "--listen", udp)
    assert "unknown receiver 'x'" in refusal("edge-agent", bundle, "--receiver", "x")
    assert "mutual TLS" in refusal("central-server", bundle, "--listen", "0.0.0.0:0")
    assert "HOST:PORT" in refusal("central-server", bundle, env={"CIRLOC_LISTEN": "nonsense"})
    damaged = shutil.copytree(bundle, tmp_path / "damaged")
    (damaged / "head.tflite").write_bytes(b"cut")
    assert "head.tflite does not match" in refusal("central-server", damaged)
