import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_deploy.rehearsal.replay import Fpgas
from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from tests.faults.proxy import Proxy
from tests.support import (
    assert_all_located,
    assert_books_balance,
    metrics,
    offline,
    replay,
    replaying,
)

pytestmark = pytest.mark.faults
WRONG_CLOCK = "import time; time.time_ns = lambda: 10**18; time.time = lambda: 1e9"


def live_positions(client):
    """Of the running server; none while it is not yet up."""
    with suppress(CirlocError):
        (status,) = client.status()
        return status.positions - status.late_positions
    return 0


def states(client):
    return [receiver.state for receiver in client.status()[0].receivers]


def all_are_used(outcome, since_s):
    """Whether each receiver is in most positions of the bursts that were sent after `since_s`."""
    return outcome.positions.used[outcome.due_s[outcome.burst] > since_s].mean(axis=0).min() > 0.5


def test_the_history_holds_every_burst_of_an_outage_once(local, recording, tmp_path):
    options = ("--history", tmp_path / "history")
    client = local.start(*options)
    first = local.servers[0]
    with replaying(local, client, recording, rate_hz=300, crashes=True) as running:
        time.sleep(2.5)
        first.popen.kill()
        killed_s = time.monotonic()
        time.sleep(6)
        assert local.start_server("--listen", first.address, *options).address == first.address
        back_s = time.monotonic()
        wait_until(lambda: live_positions(client) > 600, 30, "live positions")
    outcome, _ = running.result()
    (status,) = assert_books_balance(client)
    local.servers[1].popen.terminate()
    local.servers[1].wait()

    assert (outcome.due_s[outcome.burst[~outcome.positions.late]] > back_s).any()
    locatable = offline(local.bundle, recording, outcome).located
    history = pd.read_parquet(tmp_path / "history")
    since_s = (history.time - history.time.min()).dt.total_seconds()
    assert history.sort_values("counter").groupby("tag").counter.diff().min() > 1e7  # 0.2 ms
    assert locatable.sum() <= len(history) <= len(locatable)
    assert since_s.max() == pytest.approx(np.ptp(outcome.due_s[locatable]), abs=0.1)
    in_outage = (outcome.due_s > killed_s) & (outcome.due_s < back_s - 0.1) & locatable
    assert history.late.sum() >= status.late_positions >= in_outage.sum()


def test_a_stall_of_most_streams_loses_nothing(local, recording):
    client = Client(server := local.start_server().address)
    with closing(Proxy(server)) as proxy:
        for index, name in enumerate(local.site.names):
            local.start_agent(name, "--central", proxy.address if index >= 2 else server)
        with replaying(local, client, recording, rate_hz=200) as running:
            for seconds in (1.2, 3.5):  # the second outlasts the keepalive
                time.sleep(1.5)
                with proxy.stalled():
                    time.sleep(seconds)
            time.sleep(2)
        outcome, _ = running.result()
    assert_all_located(local.bundle, recording, outcome)
    assert outcome.positions.late.sum() > 3 * 200


def test_a_frozen_server_is_late_with_the_right_times(local, recording):
    client = local.start()
    with replaying(local, client, recording, rate_hz=200) as running:
        time.sleep(1.5)
        local.servers[0].popen.send_signal(signal.SIGSTOP)
        time.sleep(1.4)
        local.servers[0].popen.send_signal(signal.SIGCONT)
        time.sleep(1)
    outcome, _ = running.result()
    assert outcome.positions.late.any()
    assert_all_located(local.bundle, recording, outcome)


def test_a_full_disk_raises_an_alarm_and_holds_back_acknowledgements(local, recording, tmp_path):
    def acknowledged():
        return sum(each.agent.books.done for each in client.status()[0].receivers)

    client, limit = local.start("--history", tmp_path / "history"), resource.RLIMIT_FSIZE
    pid, unlimited = local.servers[0].popen.pid, resource.RLIM_INFINITY
    resource.prlimit(pid, limit, (3000, unlimited))  # room for the log, but for no history file
    outcome, _ = replay(local, client, recording)
    wait_until(lambda: "history" in {a.kind for a in client.status()[0].alarms}, 10, "the alarm")
    time.sleep(1.5)  # for health reports
    assert acknowledged() < 0.02 * outcome.positions.used.sum()  # a reference tag may come first
    resource.prlimit(pid, limit, (unlimited, unlimited))
    wait_until(lambda: acknowledged() == client.status()[0].books.received, 20, "acknowledgements")
    assert "history" not in {alarm.kind for alarm in client.status()[0].alarms}
    assert len(pd.read_parquet(tmp_path / "history")) == len(outcome.burst)


def test_three_agents_fail_and_rejoin(local, recording, other_bundle, monkeypatch, tmp_path):
    client = local.start()
    ports = local.targets()
    with replaying(local, client, recording, rate_hz=200) as running:
        time.sleep(1)
        local.agents["0"].popen.kill()
        local.agents["3"].popen.kill()
        local.agents["6"].popen.send_signal(signal.SIGSTOP)
        wait_until(lambda: states(client).count("offline") == 3, 30, "the failures to show")
        before = live_positions(client)
        wait_until(lambda: live_positions(client) > before + 300, 30, "live positions without them")
        local.agents["6"].popen.send_signal(signal.SIGCONT)
        local.start_agent("0", "--listen", ports["0"], bundle=other_bundle)
        with monkeypatch.context() as patch:  # a board that boots in 2001
            (tmp_path / "sitecustomize.py").write_text(WRONG_CLOCK)
            patch.setenv("PYTHONPATH", str(tmp_path))
            local.start_agent("3", "--listen", ports["3"])
        wait_until(lambda: set(states(client)) == {"ok"}, 30, "the agents to rejoin")
        rejoined_s = time.monotonic()
        time.sleep(1)
    outcome, truth = running.result()
    assert all_are_used(outcome, rejoined_s)
    assert metrics(outcome, truth).confident_wrong <= 0.001
    assert_books_balance(client)


def test_half_the_receivers_down_raises_their_alarms_and_no_other(local, recording):
    client, names = Client(local.start_server().address), local.site.names
    for name in names[::2]:
        local.start_agent(name)
    with replaying(local, client, recording, holdout=None):
        wait_until(lambda: client.status()[0].positions > 4000, 60, "most of the survey")
        alarms = {(alarm.kind, alarm.subject) for alarm in client.status()[0].alarms}
    alarms.discard(("overload", "server"))  # that one is about the test's host
    assert alarms == {("offline", name) for name in names[1::2]}


def test_a_second_agent_for_one_receiver_is_kept_out(local, recording):
    client = local.start()
    fpgas = Fpgas(local.site, local.targets())
    local.start_agent("2").logged("(another agent already speaks)")
    outcome, _ = replay(local, client, recording, fpgas=fpgas)
    assert outcome.positions.used[:, 2].mean() > 0.5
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
        with replaying(local, client, recording, fpgas, rate_hz=200) as running:
            drop("meta l4proto tcp numgen random mod 100 < 10 drop")
            time.sleep(2)
            drop("meta l4proto tcp drop")
            wait_until(lambda: states(client)[:3] == ["offline"] * 3, 20, "the partition to show")
            shell("nft flush ruleset", inside)
            wait_until(lambda: set(states(client)) == {"ok"}, 20, "the agents to rejoin")
            rejoined_s = time.monotonic()
            time.sleep(1)
        outcome, truth = running.result()
        assert_all_located(local.bundle, recording, outcome)
        live = outcome.positions[~outcome.positions.late]
        assert np.sum(~live.used[:, :3].any(axis=1)) > 50  # they went on through the partition
        assert all_are_used(outcome, rejoined_s)
        assert metrics(outcome, truth).confident_wrong <= 0.001
        assert_books_balance(client)
    finally:
        for agent in far:
            agent.kill()
            agent.wait()
        shell(f"ip link delete {space} || true; ip netns delete {space}")
