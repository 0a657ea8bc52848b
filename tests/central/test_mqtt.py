import getpass
import json
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from cirloc_central import client
from cirloc_central.address_book import AddressBook
from cirloc_central.outputs import mqtt
from cirloc_central.outputs.mqtt import Mqtt
from cirloc_central.zones.feed import EventFeed
from cirloc_deploy.hosts.certificates import issue
from cirloc_shared.errors import CirlocError
from cirloc_shared.tag_addresses import tag_id
from tests.outputs import MANIFEST, SITE, positions, until
from tests.support import free_port, replay
from tests.zones import Archive, entries

MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")


class Broker:
    """Mosquitto with a plain port, at which `heard` listens, and one with TLS and a password."""

    def __init__(self, folder):
        self.folder, self.port, self.tls_port, self.heard = folder, free_port(), free_port(), []
        self.url = f"mqtt://127.0.0.1:{self.port}"
        issue(SITE, folder / "certs")
        (folder / "users").write_text("rtls:sesame\n")
        subprocess.run(["mosquitto_passwd", "-U", folder / "users"], check=True)
        (folder / "conf").write_text(
            f"user {getpass.getuser()}\nper_listener_settings true\nlog_dest none\n"
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\n"
            f"listener {self.tls_port} 127.0.0.1\npassword_file {folder}/users\n"
            f"certfile {folder}/certs/server/cert.pem\nkeyfile {folder}/certs/server/key.pem\n"
        )

    def start(self):
        self.process = subprocess.Popen([MOSQUITTO, "-c", self.folder / "conf"])
        until(self._listens)
        subscribed, self.client = [], Client(CallbackAPIVersion.VERSION2)
        self.client.on_message = lambda _c, _u, m: self.heard.append(
            (m.topic, json.loads(m.payload))
        )
        self.client.on_subscribe = lambda *_: subscribed.append(True)
        self.client.connect("127.0.0.1", self.port)
        self.client.subscribe("#")
        self.client.loop_start()
        until(lambda: subscribed)

    def _listens(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def stop(self):
        self.client.disconnect()
        self.process.kill()
        self.process.wait()
        self.client.loop_stop()

    def ids(self):
        return [int(message["provider_id"]) for _, message in self.heard]


@pytest.fixture
def broker(tmp_path):
    if not MOSQUITTO:
        pytest.skip("needs mosquitto")
    broker = Broker(tmp_path)
    broker.start()
    yield broker
    broker.stop()


def reach(broker, output, tag):
    until(lambda: output.publish(positions([tag], at=[1, 2, 3]), MANIFEST) or tag in broker.ids())


def test_a_tag_with_an_address_is_published_under_it(broker):
    book, address = AddressBook(MANIFEST.site), "04:02:C1:86:CF:B2:04:92"
    book.learn([address.lower()], 0)
    with closing(Mqtt(broker.url, book=book)) as output:
        until(lambda: output.publish(positions([tag_id(address)]), MANIFEST) or broker.heard)
    topic, message = broker.heard[0]
    assert (topic.rpartition("/")[2], message["provider_id"]) == (address, address)


def test_locations_follow_omlox_and_the_rate_limit(broker):
    with closing(Mqtt(broker.url, rate_hz=5)) as output:
        reach(broker, output, 1)
        start = time.monotonic()
        for step in range(100):
            output.publish(positions([7, 8], at=[step, 0, 0]), MANIFEST)
            output.publish(positions([7, 9], late=True), MANIFEST)
            time.sleep(0.01)
        newest = [99, 0, 0]
        until(lambda: [m["position"]["coordinates"] for _, m in broker.heard].count(newest) == 2)
        assert 3 <= broker.ids().count(7) <= 5 * (time.monotonic() - start) + 1
    assert 9 not in broker.ids()
    assert broker.heard[0] == (
        "/omlox/json/location_updates/pub/1",
        {
            "position": {"type": "Point", "coordinates": [1, 2, 3]},
            "source": "hall",
            "provider_type": "unknown",
            "provider_id": "1",
            "timestamp_generated": "2027-01-15T08:00:00.123Z",
            "crs": "local",
            "accuracy": 0.125,
            "speed": 5,
            "properties": {"z_assumed": True, "name": "forklift"},
        },
    )


def test_a_location_has_the_radius_of_z_and_any_doubt_about_its_time(broker):
    unsure = replace(positions([7]), z_radius_m=np.float32([0.75]), time_in_doubt=np.ones(1, bool))
    with closing(Mqtt(broker.url)) as output:
        reach(broker, output, 1)
        output.publish(unsure, MANIFEST)
        until(lambda: 7 in broker.ids())
    properties = broker.heard[broker.ids().index(7)][1]["properties"]
    assert properties == {"z_assumed": False, "z_radius_m": 0.75, "time_in_doubt": True}


@pytest.mark.faults
def test_an_outage_is_counted_and_nothing_stale_follows_it(broker, caplog):
    broker.stop()
    with closing(Mqtt(broker.url, rate_hz=20)) as output:
        for tag in (10, 20):
            until(lambda: "out of reach" in caplog.text)
            before = output.unsent
            output.publish(positions(range(100, 200)), MANIFEST)
            until(lambda: output.unsent >= before + 100)  # noqa: B023
            broker.start()
            reach(broker, output, tag)
            caplog.clear()
            broker.stop()
    assert set(broker.ids()) == {10, 20}


@pytest.mark.faults
def test_a_frozen_broker_blocks_nothing(broker, monkeypatch):
    monkeypatch.setattr(mqtt, "MAX_MESSAGES_PER_S", 20_000)  # to fill the sockets' buffers soon
    with closing(Mqtt(broker.url, rate_hz=20)) as output:
        reach(broker, output, 1)
        before, part = output.unsent, positions(np.arange(100, 1100))
        broker.process.send_signal(signal.SIGSTOP)
        until(lambda: output.publish(part, MANIFEST) or output.unsent > before + 2000, 9)
        broker.process.send_signal(signal.SIGCONT)
        reach(broker, output, 2)


@pytest.mark.faults
def test_events_reach_the_broker_after_a_run_without_it(broker, tmp_path):
    archive, heard, reader = Archive(), [], Client(CallbackAPIVersion.VERSION2)
    reader.on_subscribe = lambda *_: heard.append(None)
    reader.on_message = lambda _c, _u, m: heard.append((m.topic, m.qos, json.loads(m.payload)))
    reader.connect("127.0.0.1", broker.port)
    reader.subscribe("cirloc/events/#", qos=1)
    reader.loop_start()
    until(lambda: heard)
    heard.clear()

    def run(url, tags, meanwhile):
        feed = EventFeed(archive, time.time_ns())
        with closing(Mqtt(url)) as output:
            output.follow(feed, MANIFEST, tmp_path)
            archive.store(feed.add(entries(tags), time.time_ns(), 0))
            feed.show_stored(0)
            meanwhile()

    def bookmark_is_last():
        return int((tmp_path / "_mqtt-bookmark").read_text()) >= archive.stored_event_id

    run(broker.url, [1], lambda: until(bookmark_is_last))
    with socket.create_server(("127.0.0.1", 0)) as mute:  # a broker that never answers
        run(f"mqtt://127.0.0.1:{mute.getsockname()[1]}", range(2, 250), lambda: None)
    run(broker.url, [250], lambda: until(lambda: len(heard) >= 250))
    reader.disconnect()
    assert [event["tag"] for _, _, event in heard] == list(range(1, 251))
    first = {"event": "enter", "zone": "dock/#", "tag": 1, "name": "forklift", "source": "hall"}
    first |= {"time": "2027-01-15T08:00:00.123456Z", "id": str(archive.events.id[0])}
    assert heard[0] == ("cirloc/events/1", 1, first)


def test_tls_and_credentials(broker, tmp_path, caplog):
    url, ca = f"mqtts://rtls@localhost:{broker.tls_port}", tmp_path / "certs/server/ca.pem"
    (right := tmp_path / "right").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    (wrong := tmp_path / "wrong").write_text("barley")
    with ExitStack() as stack:
        for tag, password, authority in ((1, wrong, ca), (2, right, None), (3, right, ca)):
            output = stack.enter_context(closing(Mqtt(url, 20, password, authority)))
            output.publish(positions([tag]), MANIFEST)
        reach(broker, output, 3)
        until(lambda: "Not authorized" in caplog.text and "CERTIFICATE_VERIFY" in caplog.text)
    assert set(broker.ids()) == {3}
    assert "barley" not in caplog.text


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mqtt://me:sesame@127.0.0.1:{port}", "in a file"),
        ("mqtt://0.0.0.0:{port}", "not be encrypted"),
        ("me:sesame@localhost:{port}", "give the MQTT broker as"),
        ("mqtt://localhost:{port}sesame", "give the MQTT broker as"),
    ],
)
def test_unsafe_or_malformed_brokers_are_refused(url, message):
    with (
        socket.create_server(("127.0.0.1", 0)) as own,
        pytest.raises(CirlocError, match=message) as caught,
    ):
        Mqtt(url.format(port=own.getsockname()[1]))
    assert "sesame" not in str(caught.value)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_a_real_server_feeds_the_broker_and_prometheus(broker, local, recording):
    ports = free_port(), free_port()
    server = local.start_server("--mqtt", broker.url, "--metrics", ports[0])
    server.logged("MQTT broker at .* (is connected)")
    for name in local.site.names:
        local.start_agent(name, *["--metrics", ports[1]] * (name == "0"))
    outcome, truth = replay(local, client.Client(server.address), recording, seconds=1, tags=3)
    until(lambda: set(broker.ids()) == {1, 2, 3})
    for _, message in broker.heard:
        assert np.linalg.norm(truth - message["position"]["coordinates"], axis=1).min() < 1

    def scrape(port):
        url = f"http://127.0.0.1:{port}/metrics"
        return build_opener(ProxyHandler({})).open(url, timeout=10).read().decode()

    until(lambda: f"cirloc_server_positions_total {len(outcome.positions)}.0" in scrape(ports[0]))
    assert 'cirloc_agent_records_received_total{receiver="0"} 0.0' not in scrape(ports[1])
    for port in ports:
        subprocess.run(["promtool", "check", "metrics"], input=scrape(port), text=True, check=True)
