import re
import shutil
import socket
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from cirloc_central.joining.locator import REASONS
from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from cirloc_shared.metrics import MetricsServer, render
from tests.outputs import AGENT, STATUS


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
@pytest.mark.parametrize("status", [AGENT, STATUS])
def test_promtool_accepts_the_metrics(status):
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=render(status), text=True, capture_output=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_a_silent_scraper_holds_up_no_other():
    with closing(MetricsServer(Address("127.0.0.1", 0), lambda: STATUS)) as server:
        with socket.create_connection(server.server_address):
            url = f"http://{server.address}/metrics"
            lines = build_opener(ProxyHandler({})).open(url, timeout=3).read().decode().splitlines()
        with pytest.raises(CirlocError, match="cannot serve metrics"):
            MetricsServer(server.address, lambda: STATUS)
    assert 'cirloc_server_records_dropped_total{reason="too late"} 6.0' in lines
    assert 'cirloc_server_receiver_up{receiver="b"} 0.0' in lines
    assert "cirloc_server_latency_p99_seconds 0.0045" in lines
    assert r'cirloc_server_receiver_level_db{receiver="<img src=x> \"a\\b\""} 61.25' in lines


@pytest.mark.parametrize(("role", "status"), [("edge", AGENT), ("central", STATUS)])
def test_every_reason_for_a_drop_has_a_series_before_the_first_drop(role, status):
    source = "".join(map(Path.read_text, (Path(__file__).parents[2] / role).rglob("*.py")))
    reasons = set(re.findall(r'(?:dropped\[|bad\[|_drop\()"([a-z ]+)"', source))
    assert len(reasons) > 5
    reasons |= set(filter(None, REASONS if role == "central" else ()))
    assert reasons <= set(re.findall(r'reason="([a-z ]+)"} 0.0', render(status)))
