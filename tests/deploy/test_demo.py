import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cirloc_deploy.rehearsal.processes import wait_until
from tests.support import DATA, succeed

WARSAW = DATA / "warsaw" / "apartment.h5"


@pytest.mark.skipif(not WARSAW.exists(), reason="the reference data is absent")
def test_measured_cirs_go_through_the_whole_chain():
    result = json.loads(succeed("cirloc", "demo", WARSAW, "--holdout", "3", "--json"))
    assert result["positions"] >= 0.99 * result["bursts_sent"] > 100
    assert result["mae_m"] < 0.3


def test_even_a_killed_demo_leaves_no_process(recording, bundle, tmp_path):
    words = [Path(sys.executable).with_name("cirloc"), "demo", recording, "--bundle", bundle]
    with subprocess.Popen(words, stderr=subprocess.PIPE, env={"TMPDIR": tmp_path}) as demo:
        next(line for line in demo.stderr if b"replaying" in line)
        children = psutil.Process(demo.pid).children()
        demo.kill()
    assert len(children) == 9

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, children)), 15, "the children to end")
