import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from cirloc_central.outputs import history
from cirloc_central.outputs.history import History
from cirloc_central.outputs.write_queue import WriteQueue
from cirloc_shared.errors import CirlocError
from tests.outputs import MANIFEST, UTC_NS, positions, until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(history, "PERIOD_S", 0.01)


def store(output, *parts):
    count = output.stored.handled + sum(map(len, parts))
    for part in parts:
        output.publish(part, MANIFEST)
    until(lambda: output.stored.handled == count)


def test_pandas_reads_what_was_acknowledged(tmp_path):
    live, late = positions([1, 2**32 - 1]), positions([3], 2, late=True)
    with closing(History(tmp_path / "h")) as output:
        store(output, live)
        store(output, late, replace(positions([4], 3), used=np.ones((1, 5), bool)))
        frame = pd.read_parquet(tmp_path / "h")
    assert frame.tag.tolist() == [1, 2**32 - 1, 3, 4]
    assert frame.late.tolist() == [False, False, True, False]
    assert frame.receivers.tolist() == [2, 2, 2, 5]
    assert frame.time[0] == pd.Timestamp(UTC_NS, tz="UTC")
    assert np.array_equal(frame[["x", "y", "z"]][:2], live.position)
    assert np.array_equal(frame[["tracked_x", "tracked_y", "tracked_z"]][:2], live.tracked)
    assert (frame.tracked_radius_m[0], frame.z_radius_m[0]) == (0.125, 0)
    (path,) = (tmp_path / "h").iterdir()
    assert pq.read_schema(path).metadata[b"cirloc_history_format"] == b"2"
    assert not (path.stat().st_mode | path.parent.stat().st_mode) & 0o007


def test_the_limit_holds_across_restarts_and_spares_other_files(tmp_path):
    (other := tmp_path / "_notes.txt").write_text("mine")
    for run in range(2):
        with closing(History(tmp_path, 10**6)) as output:
            store(output, positions(np.arange(30_000) % 144, run * 30_000))
        assert 0.7e6 < sum(path.stat().st_size for path in tmp_path.glob("*.parquet")) <= 1e6
    counter = pd.read_parquet(tmp_path).counter
    assert counter.tolist() == list(range(counter[0], 60_000))
    assert other.read_text() == "mine"


def test_recent_rows_are_found_after_a_restart(tmp_path):
    for run in range(3):
        with closing(History(tmp_path)) as output:
            output.publish(positions([run], run), MANIFEST)
    os.utime(min(tmp_path.iterdir()), (0, time.time() - 100))
    with closing(History(tmp_path)) as output:
        ids, forgotten_ns = output.recent(60)
    assert ids.tag.tolist() == ids.counter.tolist() == (ids.when_ns - UTC_NS).tolist() == [1, 2]
    assert forgotten_ns * 1e-9 == pytest.approx(time.time() - 100, abs=20)


def test_two_servers_cannot_share_a_folder(tmp_path):
    with closing(History(tmp_path)), pytest.raises(CirlocError, match="another server"):
        History(tmp_path)


def test_a_full_disk_raises_an_alarm_and_loses_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(History(tmp_path)) as output:
        store(output, positions([1]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
        try:
            output.publish(positions([2] * 10_000), MANIFEST)
            until(lambda: [alarm.kind for alarm in output.alarms()] == ["history"])
            assert output.stored.handled == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        until(lambda: output.stored.handled == 10_001 and not list(output.alarms()))
    assert pd.read_parquet(tmp_path).tag.tolist() == [1] + [2] * 10_000


@pytest.mark.parametrize("seed", range(10))
def test_each_position_is_written_once_or_counted_whatever_the_disk_does(seed):
    rng, queue, written, count = np.random.default_rng(seed), WriteQueue(500), [], 0

    def put():
        nonlocal count
        queue.put(positions([1] * (size := rng.integers(1, 90)), count))
        count += size

    def write(parts):
        if rng.random() < 0.3:
            put()  # the server goes on meanwhile
        if rng.random() < failing:
            raise OSError
        written.extend(counter for part in parts for counter in part.counter)

    for failing in [0.9] * 60 + [0] * 9:  # noqa: B007
        put()
        with suppress(OSError):
            queue.flush(write, 50)
        handled, lost_ns = queue.stored
        unwritten = set(range(handled)) - set(written)
        assert all(UTC_NS + each <= lost_ns for each in unwritten)
    assert written == sorted(set(written))
    assert 0 < queue.given_up == queue.stored.handled - len(written)


WRITER = """
import itertools, pathlib, sys, time
from cirloc_central.outputs import history
from tests.outputs import MANIFEST, positions
history.PERIOD_S = 0
output = history.History(pathlib.Path(sys.argv[1]))
for first in itertools.count(0, 100):
    output.publish(positions(range(100), first), MANIFEST)
    print(output.stored.handled, flush=True)
    time.sleep(0.001)
"""


@pytest.mark.faults
def test_a_kill_loses_nothing_that_was_acknowledged(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as writer:
        acknowledged = next(end for end in map(int, writer.stdout) if end > 20_000)
        writer.send_signal(signal.SIGKILL)
    counter = pd.read_parquet(tmp_path).counter.tolist()
    assert len(counter) >= acknowledged
    assert counter == list(range(len(counter)))
