import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from cirloc_central.outputs import history
from cirloc_central.outputs.history import History
from cirloc_shared.errors import CirlocError
from tests.outputs import MANIFEST, UTC_NS, positions


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(history, "PERIOD_S", 0.01)


def store(output, *parts):
    written = threading.Event()
    for part in parts:
        output.publish(part, MANIFEST)
    output.after_write(written.set)
    assert written.wait(20)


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
    (path,) = (tmp_path / "h").iterdir()
    assert pq.read_schema(path).metadata[b"cirloc_history_format"] == b"1"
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
        tag, counter, utc_ns = output.recent(60)
    assert tag.tolist() == counter.tolist() == (utc_ns - UTC_NS).tolist() == [1, 2]


def test_two_servers_cannot_share_a_folder(tmp_path):
    with closing(History(tmp_path)), pytest.raises(CirlocError, match="another server"):
        History(tmp_path)


def test_a_full_disk_is_counted_and_damages_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(History(tmp_path)) as output:
        store(output, positions([1]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
        try:
            store(output, positions([2] * 10_000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert output.unsent == 10_000
        store(output, positions([3]))
    assert pd.read_parquet(tmp_path).tag.tolist() == [1, 3]


def test_a_stuck_disk_costs_bounded_memory(tmp_path):
    release, stuck = threading.Event(), threading.Event()
    with closing(History(tmp_path)) as output:
        output.after_write(lambda: (stuck.set(), release.wait(20)))
        assert stuck.wait(20)
        part = positions([1] * 1000)
        for _ in range(500):
            output.publish(part, MANIFEST)
        assert output.unsent == 500_000 - history.MAX_WAITING
        release.set()
    assert len(pd.read_parquet(tmp_path, columns=["tag"])) == history.MAX_WAITING


WRITER = """
import itertools, pathlib, sys, time
from cirloc_central.outputs import history
from tests.outputs import MANIFEST, positions
history.PERIOD_S = 0
output = history.History(pathlib.Path(sys.argv[1]))
for first in itertools.count(0, 100):
    output.publish(positions(range(100), first), MANIFEST)
    output.after_write(lambda end=first + 100: print(end, flush=True))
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
