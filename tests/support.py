"""Real processes for the tests."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_deploy.rehearsal.trial import Collector, run_trial
from cirloc_shared.columns import Fixes
from cirloc_shared.recording import Recording
from cirloc_training.evaluation.metrics import score
from cirloc_training.simulator import Scene, Track
from cirloc_training.splits import held_out

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SCENE = Scene(
    receiver_count=8, track=Track(bursts=5000, area=((17, 9), (22, 14)), segments=11, tags=2)
)
HOLDOUT = "2,6"
PATIENT = ("--deadline-ms", 1000)
"""For tests that count positions: on a busy machine, an agent may be held up for a while."""


def run(command, *args, **options):
    """Run an installed command to its end."""
    words = [Path(sys.executable).with_name(command), *args]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)


def succeed(command, *args, **options):
    result = run(command, *args, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(command, *args, **options):
    """The message with which a command turns down bad input."""
    result = run(command, *args, timeout=60, **options)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def replay(local, client, recording, holdout=HOLDOUT, fpgas=None, late=False, **pace):
    """Play a recording through a started `LocalSite`: the `Outcome`, and the true positions."""
    fpgas = fpgas or Fpgas(local.site, local.targets())
    with (
        Recording(recording, local.site) as source,
        closing(fpgas),
        Collector(client.subscribe(late=late)) as collector,
    ):
        takes = schedule(source, held_out(source, holdout), **{"rate_hz": 500} | pace)
        outcome = run_trial(local.site, fpgas, takes, collector)
        return outcome, source.truth()[outcome.row[outcome.burst]]


@contextmanager
def replaying(local, client, recording, seconds, fpgas=None, **options):
    """`replay` in the background. It yields a future once the first burst is on its way."""
    fpgas = fpgas or Fpgas(local.site, local.targets())
    with ThreadPoolExecutor(1) as pool:
        arguments = {"fpgas": fpgas, "seconds": seconds, "tags": 20} | options
        future = pool.submit(replay, local, client, recording, **arguments)
        wait_until(lambda: fpgas.started_s or future.done(), 30, "the replay")
        yield future
    future.result()


def metrics(outcome, truth):
    got = outcome.positions
    return score(
        Fixes.without_links(
            got.position, got.radius_m, got.z_radius_m, np.zeros(len(got), np.uint8)
        ),
        truth,
    )


def longest_gap_s(outcome):
    """The longest time for which no live position arrived."""
    return np.diff(outcome.arrived_s[~outcome.positions.late]).max()


def assert_books_balance(client):
    """Return the servers' status, once nothing waits any more."""

    def settled():
        statuses = client.status()
        return statuses if all(status.books.waiting == 0 for status in statuses) else None

    statuses = wait_until(settled, 15, "the joins to empty")
    for status in statuses:
        agents = [receiver.agent.books for receiver in status.receivers if receiver.agent]
        for books in (status.books, *agents):
            assert books.received == books.done + books.waiting + sum(books.dropped.values())
    return statuses
