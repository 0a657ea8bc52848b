"""`make soak`: twenty minutes of kills and freezes. Its name keeps it out of the ordinary run."""

import os
import random
import signal
import time

import numpy as np
import pandas as pd
import pytest

from cirloc_central.joining.order import by_tag_and_time
from cirloc_deploy.rehearsal.bench.meter import Meter
from cirloc_shared.timebase import GATE_S, TimeBase
from tests.support import assert_books_balance, offline, replaying

SECONDS = float(os.environ.get("SOAK_S", 1200))


@pytest.mark.timeout(0)
def test_nothing_is_lost_or_repeated_and_memory_stays_flat(local, recording, tmp_path):
    options, rng = ("--history", tmp_path / "history"), random.Random(0)
    client = local.start(*options)
    address, ports, sizes = client.servers[0], local.targets(), []
    with replaying(local, client, recording, rate_hz=300, crashes=True) as running:
        end_s = time.monotonic() + SECONDS
        while (left_s := end_s - time.monotonic()) > 0:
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
    outcome, _ = running.result()  # which has checked for repeats, and every position's UTC
    (status,) = assert_books_balance(client)
    local.servers[-1].popen.terminate()
    local.servers[-1].wait()

    history, expected = (
        pd.read_parquet(tmp_path / "history"),
        offline(local.bundle, recording, outcome),
    )
    stored, delivered = len(history), len(set(outcome.burst))
    middle, last = np.median(sizes[len(sizes) // 2 :][:5], axis=0), np.median(sizes[-5:], axis=0)
    print(f"\n{len(sizes)} faults; {len(outcome.row)} bursts, {expected.located.sum()} locatable,")
    print(f"{stored} in the history, {delivered} delivered, {history.late.sum()} late,")
    print(f"{history.time_in_doubt.sum()} in doubt, {len(outcome.burst) - delivered} repeated")
    print(f"UTC off by {np.abs(outcome.utc_error_s).max() * 1e3:.1f} ms at most")
    print(f"MB of server and agent: {middle} -> {last}\nlast server: {status.books}")
    assert (last < middle * 1.05).all()
    gate = TimeBase.of(local.site.radio).ticks(GATE_S)
    assert by_tag_and_time(history.tag.to_numpy(), history.counter.to_numpy(), gate)[1].all()
    # A killed agent's links are lost, and the head refuses a few bursts without them.
    assert 0.99 * expected.located.sum() < stored <= len(outcome.row)
    assert delivered > 0.97 * len(outcome.row)  # the subscriber needs a moment to find a new server
    assert np.abs(outcome.positions.position - expected.position).max() < 0.05
