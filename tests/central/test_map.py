import base64
import http.client
import socket
import ssl
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.outputs import map as live_map
from cirloc_central.outputs import map_stream
from cirloc_central.outputs.map import LiveMap
from cirloc_deploy.hosts.certificates import issue
from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Group
from tests.outputs import MANIFEST, SITE, STATUS, positions, until

ANY_PORT = Address("127.0.0.1", 0)
SHOWN = (lambda: MANIFEST, lambda: STATUS)


def get(output, path="/", context=None, **headers):
    kind = http.client.HTTPSConnection if context else http.client.HTTPConnection
    options = {"context": context} if context else {}
    connection = kind("127.0.0.1", output.address.port, timeout=10, **options)
    connection.request("GET", path, headers={"Connection": "close", **headers})
    return connection.getresponse()


@pytest.fixture
def output():
    with closing(LiveMap(ANY_PORT, *SHOWN)) as output:
        yield output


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
        LiveMap(ANY_PORT, *SHOWN, tls, password)
    password.write_text("a long enough phrase\n")
    for given in ({}, {"tls": tls}, {"password_file": password}):
        with pytest.raises(CirlocError, match="--insecure"):
            LiveMap(Address("0.0.0.0", 0), *SHOWN, **given)
    context = ssl.create_default_context(cafile=tls / "ca.pem")
    with closing(LiveMap(ANY_PORT, *SHOWN, tls, password)) as output:
        for path in ("/", "/events", "/static/main.js"):
            assert get(output, path, context).status == 401
            for pair, status in ((b"me:wrong", 401), (b"me:a long enough phrase", 200)):
                credential = "Basic " + base64.b64encode(pair).decode()
                assert get(output, path, context, Authorization=credential).status == status
        with pytest.raises(CirlocError, match="cannot serve the map"):
            LiveMap(output.address, *SHOWN)


def test_viewers_are_limited_and_stuck_ones_are_dropped(output, monkeypatch):
    monkeypatch.setattr(map_stream, "MAX_VIEWERS", 1)
    monkeypatch.setattr(map_stream, "STUCK_S", 0.2)
    with get(output, "/events"):
        assert get(output, "/events").status == 503
        part = positions(range(map_stream.MAX_DRAWN))
        until(lambda: output.publish(part, MANIFEST) or get(output, "/events").status == 200)


def test_places_are_limited_in_number_and_in_age(monkeypatch):
    monkeypatch.setattr(map_stream, "MAX_KEPT", 3)
    monkeypatch.setattr(map_stream, "MAX_DRAWN", 2)
    manifests = [MANIFEST]
    output = LiveMap(ANY_PORT, lambda: manifests[-1], lambda: STATUS)
    with closing(output), get(output, "/events") as stream:

        def drawn():
            while stream.readline() != b"event: tags\n":
                assert not stream.isclosed()
            return np.frombuffer(base64.b64decode(stream.readline()[6:]))[::7].tolist()

        output.publish(positions([1]), MANIFEST)
        until(lambda: drawn() == [1])
        output.publish(positions([2, 3, 4]), MANIFEST)
        until(lambda: drawn() == [2, 3])
        brief = replace(SITE, groups=(Group("people", keep_days=1e-9),))
        manifests.append(replace(MANIFEST, site=brief))
        until(lambda: drawn() == [])
