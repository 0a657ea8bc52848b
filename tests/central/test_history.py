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
from pyarrow.dataset import dataset, field

from cirloc_central.history import folder
from cirloc_central.outputs import history
from cirloc_central.outputs.history import History
from cirloc_central.outputs.write_queue import WriteQueue
from cirloc_shared.errors import CirlocError
from tests.outputs import MANIFEST, UTC_NS, events, positions, store, until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(history, "PERIOD_S", 0.01)


def test_pandas_reads_what_was_acknowledged(tmp_path):
    live, late = positions([1, 2**32 - 1]), positions([3], 2, late=True)
    with closing(History(tmp_path / "h")) as output:
        store(output, live)
        store(output, late, replace(positions([4], 3), used=np.arange(1024)[None] < 300))
        frame = pd.read_parquet(tmp_path / "h")
    assert frame.tag.tolist() == [1, 2**32 - 1, 3, 4]
    assert frame.late.tolist() == [False, False, True, False]
    assert frame.receivers.tolist() == [2, 2, 2, 300]
    assert frame.time[0] == pd.Timestamp(UTC_NS, tz="UTC")
    assert np.array_equal(frame[["x", "y", "z"]][:2], live.position)
    assert np.array_equal(frame[["tracked_x", "tracked_y", "tracked_z"]][:2], live.tracked)
    assert (frame.tracked_radius_m[0], frame.z_radius_m[0]) == (0.125, 0)
    (path,) = (tmp_path / "h").iterdir()
    assert pq.read_schema(path).metadata[b"cirloc_history_format"] == b"2"
    assert not (path.stat().st_mode | path.parent.stat().st_mode) & 0o007


def test_a_dataset_answers_again_whatever_becomes_of_the_newest_file(tmp_path, monkeypatch):
    with closing(History(tmp_path)) as output:
        opened = []
        for step in range(12):  # files grow, and are finished
            store(output, positions(range(3000), step * 3000))
            opened.append(dataset(tmp_path))
            for count, each in enumerate(opened, 1):
                assert each.to_table()["counter"].to_pylist() == list(range(count * 3000))
    assert len(opened[3].to_table(filter=field("tag") == 7)) == 4
    assert len(list(tmp_path.iterdir())) > 1

    assert len((finished := dataset(tmp_path)).to_table()) == 36_000
    monkeypatch.setattr(folder, "UNTRIMMED_S", 1.0)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    with closing(History(tmp_path)):
        until(lambda: sum(path.stat().st_size for path in tmp_path.glob("pos*")) < 36_000 * 72)
    assert finished.to_table()["counter"].to_pylist() == list(range(36_000))


def test_events_are_read_back_by_id_after_a_restart_and_pandas_skips_them(tmp_path):
    made = events([1, 2, 1, 1, 2, 1], "enter enter leave enter lost lost", "a b a \u05d0 - -")
    for part in (made[:2], made[2:3], made[3:]):
        with closing(History(tmp_path)) as output:
            output.publish_events(part, MANIFEST)
            store(output, positions([1]))
            assert output.stored_event_id == part.id[-1]
    assert pd.read_parquet(tmp_path).tag.tolist() == [1, 1, 1]
    assert pd.read_parquet(tmp_path / "_events").event.tolist()[:3] == ["enter", "enter", "leave"]
    for _ in ("with the summary", "without"):
        with closing(History(tmp_path)) as output:
            assert output.stored_event_id == made.id[-1]
            for skip, after in enumerate([0, *made.id]):
                wanted = made[skip : skip + 3].documents({})
                assert output.events_after(after, 3).documents({}) == wanted
            assert output.last_events().id.tolist() == made.id[[1, 3, 4, 5]].tolist()
        (tmp_path / "_events" / "_last.parquet").unlink(missing_ok=True)


def test_the_limit_holds_across_restarts_and_spares_other_files(tmp_path):
    (other := tmp_path / "_notes.txt").write_text("mine")
    for run in range(2):
        with closing(History(tmp_path, 10**6)) as output:
            store(output, positions(np.arange(30_000) % 144, run * 30_000))
        assert 0.7e6 < sum(path.stat().st_size for path in tmp_path.glob("*.parquet")) <= 1e6
    counter = pd.read_parquet(tmp_path).counter
    assert counter.tolist() == list(range(counter[0], 60_000))
    assert other.read_text() == "mine"


def test_the_limit_takes_the_oldest_events_and_positions_alike_also_from_a_copy(tmp_path):
    def add(output, hours):
        for hour in hours:
            rows, first = positions([hour] * 1500), hour * 3600 * 10**9
            output.publish_events(events([hour], "lost", "-", first), MANIFEST)
            store(output, replace(rows, utc_ns=rows.utc_ns + first))

    with closing(History(tmp_path, 10**6)) as output:
        add(output, range(0, 16, 2))
    for path in (tmp_path / "_events").iterdir():
        os.utime(path, (0, 0))
    with closing(History(tmp_path, 10**6)) as output:
        add(output, range(16, 24, 2))
    hours = sorted(set(pd.read_parquet(tmp_path).tag))
    assert hours[0] > 0
    assert pd.read_parquet(tmp_path / "_events").tag.tolist() in (hours, [hours[0] - 2, *hours])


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
            output.publish_events(events([2], "enter", "a"), MANIFEST)
            assert output.stored.handled == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        until(lambda: output.stored.handled == 10_001 and not list(output.alarms()))
    assert pd.read_parquet(tmp_path).tag.tolist() == [1] + [2] * 10_000
    assert pd.read_parquet(tmp_path / "_events").tag.tolist() == [2]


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
