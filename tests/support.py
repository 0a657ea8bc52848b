"""Real processes for the tests."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_deploy.rehearsal.trial import Collector, run_trial
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Bursts, Fixes
from cirloc_shared.recording import Recording
from cirloc_training.evaluation.metrics import score
from cirloc_training.locate import Chain
from cirloc_training.simulator import Scene, Track
from cirloc_training.splits import held_out

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SCENE = Scene(
    receiver_count=8, track=Track(bursts=5000, area=((17, 9), (22, 14)), segments=11, tags=2)
)
HOLDOUT = "2,6"
PATIENT = ("--deadline-ms", 1000)
"""Only for comparisons that need every receiver in every position. Tests of the site use none."""
UTC_ERROR_S = 0.05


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


def replay(local, client, recording, holdout=HOLDOUT, fpgas=None, crashes=False, stop=None, **pace):
    """Play a recording through a started `LocalSite`: the `Outcome`, and the true positions.

    It sees all that the servers send, late or repeated, and checks it with `assert_once_on_time`.
    """
    fpgas = fpgas or Fpgas(local.site, local.targets())
    with (
        Recording(recording, local.site) as source,
        closing(fpgas),
        Collector(client.subscribe(late=True, keep_repeats=True)) as collector,
    ):
        takes = schedule(source, held_out(source, holdout), **{"rate_hz": 500} | pace)
        takes = played_until(stop.is_set, takes) if stop else takes
        outcome = run_trial(local.site, fpgas, takes, collector)
        assert_once_on_time(outcome, crashes)
        return outcome, source.truth()[outcome.row[outcome.burst]]


def played_until(done, takes):
    for take in takes:
        for start in range(0, len(take), 50):
            if done():
                return
            yield take[start : start + 50]


def assert_once_on_time(outcome, crashes=False):
    """No burst comes twice, except as a late one after a server's crash, and UTC is right."""
    got, again = outcome.positions, np.ones(len(outcome.burst), bool)
    again[np.unique(outcome.burst, return_index=True)[1]] = False
    assert got.late[again].all() if crashes else not again.any()
    assert np.abs(outcome.utc_error_s[~got.time_in_doubt]).max() < UTC_ERROR_S
    # A replay that is held up sends stale watermarks, which no agent can tell from a wild clock.
    assert got.time_in_doubt.mean() < 0.02


class Offline(NamedTuple):
    """What `locate` makes of a replay."""

    located: np.ndarray  # [burst sent]
    links: np.ndarray  # [burst sent], how many there are
    position: np.ndarray  # [position, 3], from just the links that the server used


def offline(bundle, recording, outcome):
    chain = Chain(Bundle.read(bundle))
    with Recording(recording, chain.manifest.site) as source:
        bursts = Bursts.concatenate([chain.encode(chunk) for _, chunk in source.chunks()])
    own, used = bursts[outcome.row[outcome.burst]], outcome.positions.used
    own = own.without(~np.take_along_axis(used, own.receiver.astype(int), axis=1))
    links = bursts.heard.sum(axis=1)[outcome.row]
    return Offline(chain.fuse(bursts).located[outcome.row], links, chain.fuse(own).position)


def assert_all_located(bundle, recording, outcome):
    """Each burst that `locate` places has a position, which is `locate`'s from the same links.

    A late one has used all the links that there are.
    """
    expected = offline(bundle, recording, outcome)
    assert expected.located.mean() > 0.9
    assert not set(np.flatnonzero(expected.located)) - set(outcome.burst)
    assert np.abs(outcome.positions.position - expected.position).max() < 0.02
    late = outcome.positions.late
    assert (outcome.positions.used.sum(axis=1) == expected.links[outcome.burst])[late].all()


@contextmanager
def replaying(local, client, recording, fpgas=None, **options):
    """`replay` in the background, for as long as the block lasts. It yields a future."""
    fpgas, stop = fpgas or Fpgas(local.site, local.targets()), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        arguments = {"fpgas": fpgas, "seconds": 10**6, "tags": 20, "stop": stop} | options
        future = pool.submit(replay, local, client, recording, **arguments)
        try:
            wait_until(lambda: fpgas.started_s or future.done(), 30, "the replay")
            yield future
        finally:
            stop.set()
    future.result()


def metrics(outcome, truth):
    got = outcome.positions
    return score(
        Fixes.without_links(
            got.position, got.radius_m, got.z_radius_m, np.zeros(len(got), np.uint8)
        ),
        truth,
    )


def assert_books_balance(client):
    """Return the servers' status, once nothing waits any more."""

    def all_books(statuses):
        agents = (each.agent for status in statuses for each in status.receivers if each.agent)
        return [each.books for each in (*statuses, *agents)]

    def settled():
        statuses = client.status()
        return None if any(books.waiting for books in all_books(statuses)) else statuses

    statuses = wait_until(settled, 45, "the open bursts to close")
    for books in all_books(statuses):
        assert books.received == books.done + sum(books.dropped.values())
    return statuses
