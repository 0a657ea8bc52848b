import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_deploy.rehearsal.replay import Fpgas
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from cirloc_training.locate import Chain
from tests.support import PATIENT, assert_books_balance, longest_gap_s, metrics, replay, replaying

pytestmark = pytest.mark.faults
WRONG_CLOCK = "import time; time.time_ns = lambda: 10**18; time.time = lambda: 1e9"


def states(client):
    return [receiver.state for receiver in client.status()[0].receivers]


def test_the_history_holds_every_burst_of_an_outage_once(local, recording, tmp_path):
    options = ("--history", tmp_path / "history", *PATIENT)
    client = local.start(*options)
    first = local.servers[0]
    with replaying(local, client, recording, 19, rate_hz=2000, late=True) as running:
        time.sleep(2.5)
        first.popen.kill()
        killed_s = time.monotonic()
        time.sleep(10)
        assert local.start_server("--listen", first.address, *options).address == first.address
        back_s = time.monotonic()
    outcome, _ = running.result()
    (status,) = assert_books_balance(client)
    local.servers[1].popen.terminate()
    local.servers[1].wait()

    live_s = outcome.arrived_s[~outcome.positions.late]
    assert live_s[live_s > back_s].min() < back_s + 2
    assert (
        np.median(outcome.latency_s[~outcome.positions.late & (outcome.arrived_s > back_s)]) < 0.1
    )
    assert len(set(outcome.burst)) == len(outcome.burst)
    with Recording(recording) as source:
        locatable = Chain(Bundle.read(local.bundle)).over(source).located[outcome.row]
    history = pd.read_parquet(tmp_path / "history")
    assert history.sort_values("counter").groupby("tag").counter.diff().min() > 1e7  # 0.2 ms
    assert len(history) >= 0.998 * locatable.sum()
    in_outage = (outcome.due_s > killed_s) & (outcome.due_s < back_s) & locatable
    assert history.late.sum() == status.late_positions >= in_outage.sum()


def test_three_agents_fail_and_rejoin(local, recording, other_bundle, monkeypatch, tmp_path):
    client = local.start()
    ports = local.targets()
    with replaying(local, client, recording, 9, rate_hz=200) as running:
        time.sleep(1)
        local.agents["0"].popen.kill()
        local.agents["3"].popen.kill()
        local.agents["6"].popen.send_signal(signal.SIGSTOP)
        failed_s = time.monotonic()
        time.sleep(4)
        local.agents["6"].popen.send_signal(signal.SIGCONT)
        local.start_agent("0", "--listen", ports["0"], bundle=other_bundle)
        with monkeypatch.context() as patch:  # a board that boots in 2001
            (tmp_path / "sitecustomize.py").write_text(WRONG_CLOCK)
            patch.setenv("PYTHONPATH", str(tmp_path))
            local.start_agent("3", "--listen", ports["3"])
        wait_until(lambda: set(states(client)) == {"ok"}, 10, "the agents to rejoin")
    outcome, truth = running.result()
    meanwhile = (outcome.arrived_s > failed_s) & (outcome.arrived_s < failed_s + 4)
    assert meanwhile.sum() > 0.8 * 4 * 200
    assert np.median(outcome.latency_s[meanwhile]) < 0.02  # no burst waits for the deadline
    assert outcome.positions.used[-100:].mean(axis=0).min() > 0.5
    assert metrics(outcome, truth).confident_wrong <= 0.001
    assert_books_balance(client)


def test_a_second_agent_for_one_receiver_is_kept_out(local, recording):
    client = local.start(*PATIENT)
    fpgas = Fpgas(local.site, local.targets())
    local.start_agent("2").logged("(another agent already speaks)")
    outcome, _ = replay(local, client, recording, fpgas=fpgas)
    assert outcome.positions.used[:, 2].mean() > 0.9
    assert "refused agent" in {alarm.kind for alarm in assert_books_balance(client)[0].alarms}


@pytest.mark.skipif(os.geteuid() or not shutil.which("nft"), reason="needs root and nftables")
def test_loss_and_a_partition_between_network_namespaces(local, recording):
    space, here, there = f"cirloc{os.getpid()}", "198.51.100.1", "198.51.100.2"
    inside = ["ip", "netns", "exec", space]

    def shell(command, prefix=()):
        subprocess.run([*prefix, "sh", "-ec", command], check=True)

    def drop(rule):
        chain = f"chain c {{ type filter hook output priority 0; {rule}; }}"
        shell(f"nft flush ruleset; nft 'table inet t {{ {chain}; }}'", inside)

    shell(f"ip netns add {space}")
    far = []
    try:
        shell(f"ip link add {space} type veth peer eth0 netns {space}")
        shell(f"ip address add {here}/30 dev {space}; ip link set {space} up")
        shell(f"ip address add {there}/30 dev eth0; ip link set eth0 up", inside)
        server = local.start_server("--listen", f"{here}:0", "--insecure")
        client = Client(server.address, insecure=True)
        for name in local.site.names[3:]:
            local.start_agent(name, "--insecure")
        targets = local.targets() | {str(i): Address(there, 47000 + i) for i in range(3)}
        for name in local.site.names[:3]:
            words = [Path(sys.executable).with_name("edge-agent"), local.bundle, "--insecure"]
            words += ["--receiver", name, "--listen", targets[name], "--fpga", here]
            far.append(subprocess.Popen([*inside, *map(str, words), f"--central={server.address}"]))
        wait_until(lambda: "offline" not in states(client), 30, "the far agents")
        fpgas = Fpgas(local.site, targets)
        with replaying(local, client, recording, 12, fpgas, rate_hz=200) as running:
            drop("meta l4proto tcp numgen random mod 100 < 10 drop")
            time.sleep(2)
            drop("meta l4proto tcp drop")
            wait_until(lambda: states(client)[:3] == ["offline"] * 3, 6, "the partition to show")
            shell("nft flush ruleset", inside)
            wait_until(lambda: set(states(client)) == {"ok"}, 6, "the agents to rejoin")
        outcome, truth = running.result()
        assert longest_gap_s(outcome) < 0.5
        assert np.median(outcome.latency_s) < 0.02
        assert outcome.positions.used[-100:].mean(axis=0).min() > 0.5
        assert metrics(outcome, truth).confident_wrong <= 0.001
        assert_books_balance(client)
    finally:
        for agent in far:
            agent.kill()
            agent.wait()
        shell(f"ip link delete {space} || true; ip netns delete {space}")
