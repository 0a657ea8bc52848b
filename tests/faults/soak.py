"""`make soak`: twenty minutes of random kills. Its name keeps it out of the ordinary run."""

import os
import random
import signal
import time

import numpy as np
import pytest

from cirloc_deploy.rehearsal.bench.meter import Meter
from tests.support import assert_books_balance, metrics, replaying

SECONDS = float(os.environ.get("SOAK_S", 1200))


@pytest.mark.timeout(0)
def test_memory_stays_flat(local, recording, tmp_path):
    options, rng = ("--history", tmp_path / "history"), random.Random(0)
    client = local.start(*options)
    address, ports, sizes = client.servers[0], local.targets(), []
    with replaying(local, client, recording, rate_hz=300, crashes=True) as running:
        end_s = time.monotonic() + SECONDS
        while (left_s := end_s - time.monotonic()) > 20:
            # Agent 0 is never killed, nor the server after the first quarter: a leak would show.
            name = rng.choice(local.site.names[1:] + ("",) * 2 * (left_s > 0.75 * SECONDS))
            victim = local.agents[name] if name else local.servers[-1]
            freeze = rng.random() < 0.4
            victim.popen.send_signal(signal.SIGSTOP if freeze else signal.SIGKILL)
            time.sleep(rng.uniform(0.1, 5))
            if freeze:
                victim.popen.send_signal(signal.SIGCONT)
            elif name:
                local.start_agent(name, "--listen", ports[name])
            else:
                local.start_server("--listen", address, *options)
            time.sleep(rng.uniform(3, 8))
            sizes.append([Meter(each).rss_mb() for each in (local.servers[-1], local.agents["0"])])
    outcome, truth = running.result()
    middle, last = np.median(sizes[len(sizes) // 2 :][:5], axis=0), np.median(sizes[-5:], axis=0)
    share = len(outcome.burst) / len(outcome.row)
    print(f"\n{len(sizes)} faults, {share:.2%} delivered; server, agent MB: {middle} -> {last}")
    assert (last < middle * 1.05).all()
    assert len(set(outcome.burst)) == len(outcome.burst)
    assert share > 0.97
    assert metrics(outcome, truth).confident_wrong <= 0.001
    assert_books_balance(client)
