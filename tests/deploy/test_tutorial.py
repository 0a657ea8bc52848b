"""The whole road: bring-up, capture, merge, training, splitting, live positions and deployment."""

import json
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

from cirloc_shared.recording import Recording
from tests.units import free_ports

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def cirs(recording):
    return [cir.tobytes() for _, chunk in recording.chunks() for cir in chunk.cir]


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
    assert len(re.findall(r"^ +[a-h] +[a-z ]+ [1-9]\d* +\d+% ", printed, re.MULTILINE)) == 8, (
        printed
    )

    with Recording(tmp_path / "crane.h5") as crane, Recording(tmp_path / "survey.h5") as survey:
        truth = dict(zip(cirs(crane), crane.truth(), strict=True))
        pairs = [
            (truth[c], at) for c, at in zip(cirs(survey), survey.truth(), strict=True) if c in truth
        ]
        held_out = survey.truth()[np.isin(survey.labels.segment, [3, 8]), :2]
    assert len(pairs) > 3800
    assert np.linalg.norm(np.subtract(*zip(*pairs, strict=True)), axis=1).mean() < 0.1
    # The replay begins with the first held-out burst, and the history has them in order.
    live = pd.read_parquet(tmp_path / "history").query("tag == 1").sort_values("time")
    turns = ((live.counter - live.counter.iloc[0]) / live.counter.diff().median()).round()
    first = turns < np.flatnonzero(np.linalg.norm(np.diff(held_out, axis=0), axis=1) > 0.5)[0]
    errors = np.linalg.norm(live[first][["x", "y"]] - held_out[turns[first].astype(int)], axis=1)
    assert len(errors) > 200
    assert errors.mean() < 0.3
    lines = (tmp_path / "positions.jsonl").read_text().splitlines()
    assert len([json.loads(line) for line in lines]) == 500
    assert len(list((tmp_path / "hosts").rglob("*.service"))) == 9
