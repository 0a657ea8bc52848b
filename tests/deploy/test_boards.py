"""The how-to page, with pseudo-terminals for boards."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import pandas as pd

from tests import boards
from tests.boards import BOOT, TROLLEY, VISITOR, Cable
from tests.units import free_ports

PAGE = Path(__file__).parents[2] / "docs" / "boards.md"
LONGEST_S, RATE_HZ = 200, 5


def play(cables, shell):
    """Print the room until the shell ends, and return the UTC at which the room's time is 0."""
    logs = [boards.log(name, LONGEST_S, RATE_HZ) for name in boards.PLACES]
    lines = sorted((each.time_s, i, each.line) for i, log in enumerate(logs) for each in log)
    start_s = time.time()
    for time_s, board, line in lines:
        if shell.poll() is not None:
            break
        time.sleep(max(0, start_s + time_s - time.time()))
        with suppress(BlockingIOError):  # no agent reads it yet
            cables[board].send(f"{line}\r\n" if time_s > 0.1 else f"{BOOT}\r\n")
    return start_s


def test_six_boards_lead_to_live_positions(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL))
    ports = iter(free_ports(2))
    script = re.sub(r"127\.0\.0\.1:\d+", lambda _: next(ports), script)
    script = script.replace("/dev/ttyACM", f"{tmp_path}/tty")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    boards.bursts(LONGEST_S, RATE_HZ)
    with ExitStack() as stack:
        cables = [
            stack.enter_context(closing(Cable(tmp_path / f"tty{i}").plug())) for i in range(6)
        ]
        log = stack.enter_context((tmp_path / "shell.txt").open("w"))
        options = {"cwd": tmp_path, "env": env, "stdout": log, "stderr": log}
        shell = subprocess.Popen(["bash", "-e", "-c", script], start_new_session=True, **options)
        try:
            start_s = play(cables, shell)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "shell.txt").read_text()
    assert shell.wait() == 0, printed
    assert len(re.findall(r"^ +[a-f] +[a-z ]+ [1-9]\d* +\d+% ", printed, re.MULTILINE)) == 6, (
        printed
    )
    assert json.loads(printed.splitlines()[-1])["name"] == "trolley"
    assert f"hearing tag {VISITOR}" in (tmp_path / "a.log").read_text()

    live = pd.read_json(tmp_path / "positions.jsonl", lines=True, dtype=False)
    assert set(live.address) == {TROLLEY, VISITOR}  # the site file does not list the visitor
    for address, own in live.groupby("address"):
        time_s = np.array([pd.Timestamp(each).timestamp() for each in own.time]) - start_s
        errors_m = np.linalg.norm(own[["x", "y"]] - boards.place(address, time_s)[:, :2], axis=1)
        assert np.median(errors_m) < 0.2
