"""How long questions to a week of 300 tags at 1 Hz take: python -m tests.benchmarks.history FOLDER

It writes 13 GB of made-up positions into a new folder inside FOLDER, and deletes them afterwards.
The files are what a server leaves. Before each question, the system is told to forget their bytes.
"""

import asyncio
import os
import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from cirloc_central.history import tables
from cirloc_central.history.folder import AFTER_NS, BEFORE_NS
from cirloc_central.history.names import Name
from cirloc_central.history.selection import Selection
from cirloc_central.history.worker import Worker
from tests.outputs import UTC_NS, positions
from tests.support import succeed

TAGS, FILE_S, HOUR_S = 300, 38, 3600
SITE = Path(__file__).parents[1] / "fixtures" / "release-0.1.0" / "site.toml"


def build(folder):
    rows = positions(np.tile(np.arange(TAGS), FILE_S))
    table = tables.from_positions([replace(rows, utc_ns=rows.counter * 10**9 // TAGS)])
    for number in range(7 * 24 * HOUR_S // FILE_S):
        first_ns = UTC_NS + number * FILE_S * 10**9
        time_ns = table["time"].cast("int64").to_numpy() + first_ns
        moved = table.set_column(0, tables.POSITIONS.field("time"), pa.array(time_ns, tables.TIME))
        name = Name.new("positions", number, first_ns - BEFORE_NS, first_ns + AFTER_NS["positions"])
        (folder / name.text).write_bytes(tables.parquet([moved]))
    os.sync()


def forget(folder):
    for path in folder.iterdir():
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hours(first, count, *tags):
    return Selection(*(UTC_NS + round(h * HOUR_S) * 10**9 for h in (first, first + count)), tags)


def children_cpu_s():
    ended = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return ended + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


async def measure(folder):
    worker, everywhere = Worker(), (-np.inf, np.inf)
    times = ("--from", "2027-01-18T08:00Z", "--to", "2027-01-18T09:00Z")
    export = ("history", SITE, folder, "--tag", 7, *times, "--out", folder.parent / "hour.csv")
    questions = {
        "one tag's hour, as the first question": ("positions", hours(50, 1, 7), None, {}),
        "one tag's hour": ("positions", hours(90, 1, 7), None, {}),
        "99,000 positions of all tags": ("positions", hours(100, 330 / HOUR_S), None, {}),
        "the heat of 8 hours": ("heat", hours(110, 8), 1.0, everywhere),
        "one tag's hour, by `cirloc history`": (),
    }
    for title, question in questions.items():
        forget(folder)
        cpu_s, started_s, own_s = children_cpu_s(), time.monotonic(), time.process_time()
        if question:
            result = f"{len(await worker.ask(question[0], folder, *question[1:])):,} bytes"
        else:
            result = succeed("cirloc", *export).split(": ")[-1].strip()
        took_s, own_s = time.monotonic() - started_s, time.process_time() - own_s
        cpu = f"{children_cpu_s() - cpu_s:.2f} CPU-seconds and {own_s:.3f} of the asker"
        print(f"{title}: {took_s:.2f} s, {cpu}, {result}", flush=True)
    await worker.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        (history := Path(scratch, "history")).mkdir()
        build(history)
        sizes = [path.stat().st_size for path in history.iterdir()]
        print(f"{len(sizes):,} files, {sum(sizes) / 1e9:.1f} GB, load {os.getloadavg()[0]:.1f}")
        asyncio.run(measure(history))
