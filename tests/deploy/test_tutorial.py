"""The whole road: bring-up, recording, the first day, an edit, training and deployment."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from cirloc_training.locate import Chain
from tests.plants import scored
from tests.units import free_ports

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def cirs(recording, rows=None):
    return [cir.tobytes() for _, chunk in recording.chunks(rows) for cir in chunk.windows]


@pytest.mark.timeout(600)
def test_the_tutorial_leads_to_live_positions(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))
    addresses = sorted(set(re.findall(r"127\.0\.0\.1:\d+", script)))
    ours = dict(zip(addresses, free_ports(len(addresses)), strict=True))
    script = re.sub(r"127\.0\.0\.1:\d+", lambda found: ours[found[0]], script)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (tmp_path / "shell.txt").open("w") as log:
        options = {"cwd": tmp_path, "env": env, "stdout": log, "stderr": log}
        shell = subprocess.Popen(["bash", "-e", "-c", script], start_new_session=True, **options)
    try:
        shell.wait(550)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "shell.txt").read_text()
    assert shell.returncode == 0, printed
    assert len(re.findall(r"^ +[a-h] +[a-z ]+ \d+ +\d+% ", printed, re.MULTILINE)) == 8, printed

    assert 'tag 1: name "tag-1" -> "forklift"' in printed
    with Recording(tmp_path / "hall.h5") as hall, Recording(tmp_path / "traffic.h5") as traffic:
        truth, tag = hall.truth()[:, :2], hall.labels.tag
        ordinary = np.flatnonzero(traffic.labels.tag <= 12)
        assert len(ordinary) > 500
        assert set(cirs(traffic, ordinary)) <= set(cirs(hall))
    for name in ("first-bundle", "bundle"):
        assert scored(Chain(Bundle.read(tmp_path / name)), tmp_path / "hall.h5").cep_m < 0.5
    first, last = (pd.read_json(tmp_path / f"{n}.jsonl", lines=True) for n in ("first", "forklift"))
    assert (len(first), len(last), set(last.tag)) == (100, 30, {1})
    ways = ((truth[tag == each.tag], (each.x, each.y)) for each in first.itertuples())
    assert np.median([np.linalg.norm(way - at, axis=1).min() for way, at in ways]) < 1
    assert len(pd.read_parquet(tmp_path / "history")) >= 130
    assert len(list((tmp_path / "hosts").rglob("*.service"))) == 9
