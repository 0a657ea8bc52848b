"""A real server's questions, retention and erasing."""

import json
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pandas as pd
import pytest

from cirloc_central.client import Client
from cirloc_central.outputs.history import History
from cirloc_deploy.hosts.certificates import issue
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Group
from tests.outputs import positions, store
from tests.support import refusal, succeed
from tests.zones import box

OLD = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"


@pytest.fixture
def bundle(tmp_path):
    """Its tags 1 and 2 are people, and one zone covers its hall."""
    old = Bundle.read(OLD / "survey-free-bundle")
    site = replace(
        old.manifest.site,
        tags=tuple(replace(tag, group="people") for tag in old.manifest.site.tags),
        groups=(Group("people", keep_days=30),),
        zones=(box("hall", -50, -50, 100),),
    )
    (folder := tmp_path / "bundle").mkdir()
    replace(old, manifest=replace(old.manifest, site=site)).write(folder)
    return folder


def test_an_erased_tag_is_gone_from_the_history_the_map_the_zones_and_the_events(bundle, tmp_path):
    history = tmp_path / "history"
    with LocalSite(bundle, tmp_path) as local:
        client = local.start("--history", history, "--map", 0, "--deadline-ms", 500)
        url, address = local.servers[0].logged(r"the map is at (\S+)\n"), client.servers[0]

        def told():
            """The tags that each part of the server knows of."""
            parts = {"tags": "tags", "zones/hall": "tags", "events": "events"}
            opener, tags = build_opener(ProxyHandler({})), []
            for path, key in (parts | {"positions": "positions"}).items():
                with opener.open(f"{url}api/{path}") as reply:
                    tags.append({row["tag"] for row in json.load(reply)[key]})
            return tags

        to = [f"--to={name}={target}" for name, target in local.targets().items()]
        succeed("cirloc", "replay", OLD / "recording.h5", "--holdout", 2, "--rate", 100, *to)
        wait_until(lambda: told() == [{1, 2}] * 4, 60, "the answers")
        for agent in local.agents.values():  # so that nothing of the tag is still on its way
            agent.popen.terminate()
        for agent in local.agents.values():
            agent.wait()
        wait_until(lambda: client.status()[0].books.waiting == 0, 60, "the last bursts")
        before = pd.read_parquet(history)

        said = succeed("cirloc", "erase", "tag-1", address)

        assert "tag 1 is forgotten" in said and "still lists" in said and "Not erased" in said
        wait_until(lambda: told() == [{2}] * 4, 60, "the map")
        assert set(pd.read_parquet(history).counter) >= set(before.counter[before.tag == 2])
        assert "neither a tag's name" in refusal("cirloc", "erase", "nobody", address)
        first = succeed("cirloc", "watch", address, "--events", "--after", 0, "--count", 1)
        assert json.loads(first)["tag"] == 2
    assert set(pd.read_parquet(history).tag) == set(pd.read_parquet(history / "_events").tag) == {2}
    assert not [log for log in tmp_path.glob("*.log") if "Traceback" in log.read_text()]


def test_a_server_with_no_traffic_deletes_by_age_and_lets_only_admins_erase(bundle, tmp_path):
    history, tls = tmp_path / "history", tmp_path / "tls"
    with closing(History(history)) as output:
        rows = positions([1, 3, 4])
        store(output, replace(rows, utc_ns=rows.counter + time.time_ns() - 31 * 86_400 * 10**9))
    with LocalSite(bundle, tmp_path) as local:
        issue(local.site, tls, subscribers=["erp"], admins=["ops"])
        address = local.start_server("--history", history, "--tls", tls / "server").address
        subscriber = Client(address, tls=tls / "subscriber-erp")
        wait_until(lambda: subscriber.status()[0].history.keep_days, 60, "the retention")
        with pytest.raises(CirlocError, match="for admin, not for subscriber:erp"):
            subscriber.erase(4)
        assert Client(address, tls=tls / "admin-ops").erase(3)[0].positions == 1
        status = succeed("cirloc", "status", address, "--tls", tls / "subscriber-erp")
    assert "of 10 GB, 31.0 days old" in status and "group people for 30 days" in status
    assert pd.read_parquet(history).tag.tolist() == [4]
