import asyncio
import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import quote

import numpy as np
import psutil
import pytest

from cirloc_central.address_book import AddressBook
from cirloc_central.history import answers, worker
from cirloc_central.history.limits import MAX_WAITING
from cirloc_central.history.selection import Selection
from cirloc_central.outputs.api import Api
from cirloc_central.outputs.history import History
from cirloc_central.outputs.map import LiveMap
from cirloc_central.zones.watcher import ZoneWatcher
from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Tag
from tests.outputs import STATUS, events, store, until
from tests.zones import box, track, with_zones

PASSWORD, NAME, ZONE = "a long password", "fork/lift {א}+1", "dock/3 ?"
MANIFEST = with_zones(box(ZONE, 0, 0, 10), tags=(Tag(1, NAME, group="trucks"),))
TAG_URL, ZONE_URL = f"/api/tags/{quote(NAME, '')}", f"/api/zones/{quote(ZONE, '')}"
TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}


def get(live_map, path, password=PASSWORD):
    """The status, and the JSON if there is any."""
    with closing(HTTPConnection("127.0.0.1", live_map.address.port, timeout=60)) as connection:
        pair = base64.b64encode(f"me:{password}".encode()).decode()
        connection.request("GET", path, headers={"Authorization": f"Basic {pair}"})
        reply = connection.getresponse()
        is_json = reply.headers.get_content_type() == "application/json"
        return reply.status, json.load(reply) if is_json else None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("api") / "history"


@pytest.fixture(scope="module")
def server(folder):
    """Tag 1 stands in the zone for 20 s, and tag 2 outside it."""
    (password := folder.with_name("password")).write_text(PASSWORD)
    zones, book = ZoneWatcher(MANIFEST), AddressBook(MANIFEST.site)
    api = Api(lambda: MANIFEST.site, book, zones, folder)
    with ExitStack() as stack:
        history = stack.enter_context(closing(History(folder)))
        options = {"password_file": password, "api": api}
        live_map = LiveMap(Address("127.0.0.1", 0), lambda: MANIFEST, lambda: STATUS, **options)
        stack.callback(live_map.close)
        tracks = [
            track(np.tile([x, 5, 1], (20, 1)), tag=tag, period_s=1) for tag, x in [(1, 5), (2, 25)]
        ]
        for part in tracks:
            live_map.publish(part, MANIFEST)
            zones.take(part)
        zones.step(MANIFEST, 0)
        history.publish_events(events([1, 2, 1], "enter lost leave", "a - a"), MANIFEST)
        store(history, *tracks)
        until(lambda: get(live_map, "/api/tags/2")[0] == 200)
        yield live_map


def fits(value, schema):
    if schema["type"] == "array":
        return len(value) > 0 and all(fits(item, schema["items"]) for item in value)
    if schema["type"] == "object":
        known = schema.get("properties")
        return not known or (
            value.keys() == known.keys() and all(fits(value[key], known[key]) for key in known)
        )
    return type(value) in map(TYPES.get, np.atleast_1d(schema["type"]))


def test_every_route_needs_the_password_and_answers_as_described(server):
    paths = get(server, "/api/openapi.json")[1]["paths"]
    assert len(paths) == 10
    for path, operations in paths.items():
        url = path.format(tag=quote(NAME, ""), zone=quote(ZONE, ""))
        assert get(server, url, "another password") == (401, None)
        described = operations["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        assert fits(get(server, url)[1], described), url


def test_where_a_tag_is_and_who_is_in_a_zone(server):
    place = get(server, TAG_URL)[1]
    assert place == get(server, "/api/tags/1")[1]
    assert (place["x"], place["zones"], place["group"]) == (5, [ZONE], "trucks")
    assert place["time"] == "2027-01-15T08:00:19.123456Z"
    assert get(server, ZONE_URL)[1]["tags"] == [{"tag": 1, "name": NAME, "lost": False}]
    pages = [get(server, f"/api/tags?limit=1{more}")[1] for more in ("", "&after=1")]
    assert [(page["tags"][0]["tag"], page["more"]) for page in pages] == [(1, True), (2, False)]


def test_paths_and_events_between_two_times(server):
    times = "from=2027-01-15T09:00:05+01:00&to=2027-01-15T08:00:15Z"
    path = get(server, f"{TAG_URL}/path?{times}")[1]["positions"]
    assert [(int(row["time"][17:19]), row["name"]) for row in path] == [
        (second, NAME) for second in range(5, 15)
    ]
    thin = get(server, f"/api/positions?{times}&step_s=5")[1]["positions"]
    assert [(row["time"][17:19], row["tag"]) for row in thin] == [
        (second, tag) for second in ("09", "14") for tag in (1, 2)
    ]
    assert get(server, "/api/heat?tag=2&cell_m=2")[1]["cells"] == [{"x": 25, "y": 5, "seconds": 19}]

    def kinds(query):
        answer = get(server, f"/api/events?{query}")[1]
        return [event["event"] for event in answer["events"]], answer["more"]

    first = get(server, "/api/events")[1]["events"][0]["id"]
    assert kinds("limit=2") == (["enter", "lost"], True)
    assert kinds("limit=2&newest=true") == (["lost", "leave"], True)
    assert kinds(f"zone=a&after={first}") == (["leave"], False)
    assert kinds(times) == ([], False)


@pytest.mark.parametrize(
    ("url", "status", "problem"),
    [
        ("/api/tags/nobody", 404, "neither a tag's name"),
        ("/api/tags/3", 404, "no position"),
        ("/api/zones/nowhere", 404, "no zone"),
        ("/api/events?form=1", 400, "unknown parameter 'form'"),
        ("/api/events?tag=1&tag=2", 400, "twice"),
        ("/api/events?from=2027-01-15", 400, "no time zone"),
        ("/api/events?from=9999-01-01T00:00Z", 400, "before"),
        ("/api/events?limit=1e9", 400, "from 1 to 10000"),
        ("/api/heat?cell_m=nan", 400, "cell_m"),
        ("/api/positions?step_s=0", 400, "step_s"),
    ],
)
def test_a_wrong_question_is_told_why(server, url, status, problem):
    found, answer = get(server, url)
    assert (found, problem in answer["error"]) == (status, True)


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_READ_BYTES"])
def test_too_large_a_question_is_refused(server, folder, limit, monkeypatch):
    monkeypatch.setattr(answers, limit, 30)
    with pytest.raises(CirlocError, match="shorter"):
        answers.positions(folder, Selection(), None, {})


def test_a_stuck_reader_of_the_history_holds_up_nothing_else_and_is_replaced(server, monkeypatch):
    def reader():
        assert get(server, "/api/history")[0] == 200
        mine = (
            p for p in psutil.process_iter(["ppid", "cmdline"]) if p.info["ppid"] == os.getpid()
        )
        return next(p for p in mine if worker.__name__ in (p.info["cmdline"] or ()))

    (stuck := reader()).send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(MAX_WAITING + 2) as pool:
        asked = [pool.submit(get, server, "/api/history") for _ in range(MAX_WAITING + 2)]
        assert next(as_completed(asked)).result()[0] == 429
        assert get(server, TAG_URL)[0] == 200
        stuck.kill()
    assert sorted(each.result()[0] for each in asked) == [200] * MAX_WAITING + [429, 503]

    (stuck := reader()).send_signal(signal.SIGSTOP)
    monkeypatch.setattr(worker, "MAX_QUERY_S", 0.1)
    assert "took over" in get(server, "/api/history")[1]["error"]
    assert not stuck.is_running()


def test_the_server_can_stop_in_the_middle_of_a_question(tmp_path):
    async def stop_meanwhile():
        reader = worker.Worker()
        asked = asyncio.create_task(reader.ask("span", tmp_path))
        while not reader._reading.locked():
            await asyncio.sleep(0)
        await reader.close()
        return (await asyncio.gather(asked, return_exceptions=True))[0]

    assert isinstance(asyncio.run(stop_meanwhile()), EOFError | bytes)  # it may just have answered
