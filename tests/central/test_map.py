import base64
import http.client
import shutil
import socket
import ssl
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from cirloc_central.address_book import AddressBook
from cirloc_central.outputs import map as live_map
from cirloc_central.outputs.map import LiveMap
from cirloc_deploy.hosts.certificates import issue
from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from tests.outputs import MANIFEST, MARKUP, SITE, STATUS, positions, until

ANY_PORT = Address("127.0.0.1", 0)
# Where the canvas has tag 7's colour at full strength, as a mean in pixels.
FIND_TAG = """() => {
  const canvas = document.getElementById("floor");
  const { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  const words = new Uint32Array(data.buffer), found = [];
  for (let i = -1; (i = words.indexOf(0xfff0c94c, i + 1)) >= 0; ) found.push(i);
  const mean = (f) => found.reduce((sum, i) => sum + f(i), 0) / found.length;
  return found.length ? [mean((i) => i % width) / width, mean((i) => i / width) / height] : null;
}"""

NOTE_LABELS = """() => {
  window.labels = new Set();
  document.querySelector("canvas").getContext("2d").fillText = (text) => labels.add(text);
}"""


def get(output, path="/", context=None, **headers):
    kind = http.client.HTTPSConnection if context else http.client.HTTPConnection
    options = {"context": context} if context else {}
    connection = kind("127.0.0.1", output.address.port, timeout=10, **options)
    connection.request("GET", path, headers={"Connection": "close", **headers})
    return connection.getresponse()


@pytest.fixture
def book():
    return AddressBook(SITE)


@pytest.fixture
def output(book):
    with closing(LiveMap(ANY_PORT, MANIFEST, lambda: STATUS, book=book)) as output:
        yield output


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_site_and_follows_the_server(output, book):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        problems, urls = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(output.url)
        expect(page.locator("#link")).to_have_text("live")
        expect(page.locator("#up")).to_have_text("2 of 3")
        expect(page.locator("#alarms")).to_have_text(f"receiver {MARKUP} is offline")
        cells = [MARKUP, "ok", "200", "99", "61.3", "2.0", "5", "2.50", "0.0"]
        expect(page.locator("#receivers tr:last-child td")).to_have_text(cells)

        def shown_at(place):
            output.publish(positions([7], at=place), MANIFEST)
            output.publish(positions([7], at=[0, 0, 0], late=True), MANIFEST)
            return page.evaluate(FIND_TAG) or [0, 0]

        until(lambda: np.allclose(shown_at([15, 10, 1]), 0.5, atol=0.01))
        page.evaluate(NOTE_LABELS)
        page.locator("canvas").hover()
        output.publish(replace(positions([7], at=[15, 10, 1]), z_radius_m=np.ones(1)), MANIFEST)
        label = "7  (15.00, 10.00, 1.00) ± 0.13 m, z ± 1.00 m"
        until(lambda: page.evaluate("(text) => labels.has(text)", label))
        book.learn(["0x0007"], 0)
        until(lambda: page.evaluate("(text) => labels.has(text)", f"0x000{label}"))
        until(lambda: (at := shown_at([25, 18, 1]))[0] > 0.7 and 0 < at[1] < 0.3)
        output.publish(positions(range(144)), replace(MANIFEST, site=replace(SITE, name="new")))
        expect(page.locator("#tags")).to_have_text("144")
        expect(page.locator("#site")).to_have_text("new")
        output.close()
        expect(page.locator("#link")).to_have_text("no connection")
        with closing(LiveMap(output.address, MANIFEST, lambda: STATUS)):
            expect(page.locator("#link")).to_have_text("live", timeout=15_000)
    assert not problems
    assert all(url.startswith(output.url) for url in urls)


def test_other_origins_cannot_read_a_local_map(output):
    assert get(output, "/events", Host=f"localhost:{output.address.port}").status == 200
    assert get(output, "/events", Host="elsewhere.invalid").status == 403
    assert get(output, "/events", Origin="http://elsewhere.invalid").status == 403
    assert get(output, "/static/../outputs/map.py").status in (403, 404)


def test_idle_connections_are_limited(output, monkeypatch):
    monkeypatch.setattr(live_map, "MAX_CONNECTIONS", 2)
    with ExitStack() as stack:
        address = ("127.0.0.1", output.address.port)
        idle = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(3)]
        assert idle[-1].recv(1) == b""


def test_tls_and_a_password(tmp_path):
    issue(SITE, tmp_path / "certs")
    tls, password = tmp_path / "certs/server", tmp_path / "password"
    password.write_text("short\n")
    with pytest.raises(CirlocError, match="under 12"):
        LiveMap(ANY_PORT, MANIFEST, lambda: STATUS, tls, password)
    password.write_text("a long enough phrase\n")
    for given in ({}, {"tls": tls}, {"password_file": password}):
        with pytest.raises(CirlocError, match="--insecure"):
            LiveMap(Address("0.0.0.0", 0), MANIFEST, lambda: STATUS, **given)
    context = ssl.create_default_context(cafile=tls / "ca.pem")
    with closing(LiveMap(ANY_PORT, MANIFEST, lambda: STATUS, tls, password)) as output:
        for path in ("/", "/events", "/static/main.js"):
            assert get(output, path, context).status == 401
            for pair, status in ((b"me:wrong", 401), (b"me:a long enough phrase", 200)):
                credential = "Basic " + base64.b64encode(pair).decode()
                assert get(output, path, context, Authorization=credential).status == status
        with pytest.raises(CirlocError, match="cannot serve the map"):
            LiveMap(output.address, MANIFEST, lambda: STATUS)


def test_viewers_are_limited_and_stuck_ones_are_dropped(output, monkeypatch):
    monkeypatch.setattr(live_map, "MAX_VIEWERS", 2)
    monkeypatch.setattr(live_map, "MAX_TAGS", 50_000)  # to fill the socket's buffer soon
    monkeypatch.setattr(live_map, "STUCK_S", 1.0)
    part = positions(range(50_000))
    with ExitStack() as stack:
        _stuck, reader = (stack.enter_context(get(output, "/events")) for _ in range(2))
        assert get(output, "/events").status == 503

        def has_room():
            output.publish(part, MANIFEST)
            while not reader.readline().startswith(b"event: tags"):
                assert not reader.isclosed()
            assert reader.readline().startswith(b"data: ")
            return get(output, "/events").status == 200

        until(has_room)
        assert reader.readline()
