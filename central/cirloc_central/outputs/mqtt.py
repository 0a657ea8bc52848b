"""Tracked positions as omlox Location messages, and events, for an MQTT broker."""

import json
import logging
import math
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from cirloc_central.address_book import AddressBook
from cirloc_central.outputs.inbox import Inbox, Latest
from cirloc_central.outputs.mqtt_events import MqttEvents
from cirloc_central.outputs.password import read_password
from cirloc_central.zones.feed import EventFeed
from cirloc_shared.address import Address
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.events import Events
from cirloc_shared.hosts import is_host
from cirloc_shared.site import Site

log = logging.getLogger(__name__)

TOPIC = "/omlox/json/location_updates/pub/"
EVENT_TOPIC = "cirloc/events/"
DEFAULT_RATE_HZ = 1.0
MAX_RATE_HZ = 20.0
PERIOD_S = 0.025
MAX_MESSAGES_PER_S = 3000
"""Over all tags. Each message costs the server some Python, which the fusion has to wait for."""
STUCK_S = 1.0
MAX_WAITING = 100_000
UWB_BANDWIDTH_HZ = 499e6


class Mqtt:
    """Publishes each tag's newest position, at most `rate_hz` times a second.

    `url` is `mqtts://[USER@]HOST[:PORT]`, or `mqtt://` for no TLS, which off loopback needs
    `insecure`. No position is queued for a broker that is away: a stale one would mislead.
    """

    name = "mqtt"

    def __init__(
        self,
        url: str,
        rate_hz: float = DEFAULT_RATE_HZ,
        password_file: Path | None = None,
        ca_file: Path | None = None,
        insecure: bool = False,
        book: AddressBook | None = None,
    ) -> None:
        if not 0 < rate_hz <= MAX_RATE_HZ:
            raise CirlocError(f"the MQTT rate must be above 0 and at most {MAX_RATE_HZ:g} a second")
        self._new_client = partial(_client, url, password_file, ca_file, insecure)
        self._client, self._broker = self._new_client()
        self._clients: list[Client] = []
        self._events: MqttEvents | None = None
        self._interval_s, self._book = 1 / rate_hz, book
        self._inbox = Inbox(MAX_WAITING)
        self._site: Site | None = None
        self._undelivered, self._erased = 0, deque[int]()
        self._problem: str | None = None
        self._stop = threading.Event()
        self._client.on_connect = lambda _c, _u, _f, reason, _p: self._report(
            f"refused the connection: {reason}" if reason.is_failure else ""
        )
        self._client.on_disconnect = lambda *_: self._report(self._problem or "hung up")
        self._client.on_connect_fail = lambda *_: self._report(f"is out of reach: {_cause()}")
        self._connect(self._client)
        self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        self._thread.start()

    @property
    def unsent(self) -> int:
        """Messages that were due and could not be sent. The rate limit loses nothing."""
        return self._inbox.overflow + self._undelivered

    def publish(self, positions: Positions, manifest: Manifest) -> None:
        self._site = manifest.site
        self._inbox.put(positions)

    def follow(self, feed: EventFeed, manifest: Manifest, history_folder: Path | None) -> None:
        """Send the events of `feed` too."""
        self._site, (client, _) = manifest.site, self._new_client()
        self._events = MqttEvents(client, feed, self._event_messages, history_folder)
        self._connect(client)

    def publish_events(self, events: Events, manifest: Manifest) -> None:
        """They are sent once the feed shows them."""
        self._site = manifest.site

    def forget(self, tag: int) -> None:
        """No message is retained, so there is nothing to take back from the broker."""
        self._erased.append(tag)

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        if self._events:
            self._events.close()
        for client in self._clients:
            client.disconnect()
            # This waits for the client's thread, which a stuck broker can hold for many seconds.
            closing = threading.Thread(target=client.loop_stop, daemon=True)
            closing.start()
            closing.join(0.5)

    def _connect(self, client: Client) -> None:
        client.reconnect_delay_set(1, 2)
        client.connect_async(self._broker.host, self._broker.port, keepalive=10)
        client.loop_start()
        self._clients.append(client)

    def _event_messages(self, events: Events) -> Iterator[tuple[str, str]]:
        site, addresses = self._site, self._book.addresses if self._book else {}
        assert site
        for event in events.documents(site.tag_names):
            topic = f"{EVENT_TOPIC}{addresses.get(event['tag'], event['tag'])}"
            yield topic, json.dumps(event | {"source": site.name})

    def _report(self, problem: str) -> None:
        if problem != self._problem and not self._stop.is_set():
            level = logging.WARNING if problem else logging.INFO
            log.log(level, "the MQTT broker at %s %s", self._broker, problem or "is connected")
        self._problem = problem

    def _run(self) -> None:
        held, quiet, quiet_until_s = Latest.empty(), np.empty(0, np.uint32), np.empty(0)
        random, drained_s = np.random.default_rng(0), time.monotonic()
        while not self._stop.wait(PERIOD_S):
            now_s = time.monotonic()
            if not self._client.want_write():
                drained_s = now_s
            if parts := self._inbox.take():
                held = held.updated(parts, now_s)
            while self._erased:
                held = held[held.tag != self._erased.popleft()]
            if not len(held) or self._site is None:
                continue
            still = quiet_until_s > now_s
            quiet, quiet_until_s = quiet[still], quiet_until_s[still]
            rows = np.flatnonzero(~np.isin(held.tag, quiet))
            # With more tags than the cap allows, chance gives each its turn.
            rows = random.permutation(rows)[: round(MAX_MESSAGES_PER_S * PERIOD_S)]
            due, held = held[rows], held[np.delete(np.arange(len(held)), rows)]
            quiet = np.append(quiet, due.tag)
            quiet_until_s = np.append(quiet_until_s, np.full(len(due), now_s + self._interval_s))
            if not self._client.is_connected() or now_s - drained_s > STUCK_S:
                self._undelivered += len(due)
            elif len(due):
                addresses = self._book.addresses if self._book else {}
                for tag, message in locations(due, self._site, addresses):
                    self._undelivered += bool(self._client.publish(f"{TOPIC}{tag}", message).rc)


def locations(latest: Latest, site: Site, addresses: dict[int, str]) -> Iterator[tuple[str, str]]:
    """Each tag's address or else its id, and its omlox Location as JSON."""
    names = site.tag_names
    uwb = (site.radio.bandwidth_hz or site.radio.sample_rate_hz / 2) >= UWB_BANDWIDTH_HZ
    stamps = np.datetime_as_string(latest.utc_ns.astype("datetime64[ns]"), "ms", "UTC")
    speed = np.linalg.norm(latest.velocity, axis=1)
    numbers = np.column_stack([latest.tracked, latest.radius_m, speed, latest.z_radius_m])
    flags = (latest.z_radius_m == 0, latest.time_in_doubt)
    columns = (latest.tag, stamps, numbers.astype(float).round(3), *flags)
    for tag, stamp, row, z_assumed, in_doubt in zip(*(c.tolist() for c in columns), strict=True):
        location: dict[str, Any] = {
            "position": {"type": "Point", "coordinates": row[:3]},
            "source": site.name,
            "provider_type": "uwb" if uwb else "unknown",
            "provider_id": addresses.get(tag) or str(tag),
            "timestamp_generated": stamp,
            "crs": "local",
            **{k: v for k, v in (("accuracy", row[3]), ("speed", row[4])) if math.isfinite(v)},
            "properties": {"z_assumed": z_assumed},
        }
        if not z_assumed and math.isfinite(row[5]):
            location["properties"]["z_radius_m"] = row[5]
        if in_doubt:
            location["properties"]["time_in_doubt"] = True
        if tag in names:
            location["properties"]["name"] = names[tag]
        yield location["provider_id"], json.dumps(location)


def _cause() -> str:
    """paho calls back from inside its `except` block, and passes nothing on."""
    return str(sys.exception() or "no connection")


def _client(
    url: str, password_file: Path | None, ca_file: Path | None, insecure: bool
) -> tuple[Client, Address]:
    # No message repeats the URL, in case it holds a password.
    try:
        parts = urlsplit(url)
        host, tls = parts.hostname or "", parts.scheme == "mqtts"
        port = parts.port or (8883 if tls else 1883)
        good = parts.scheme in ("mqtt", "mqtts") and is_host(host) and parts.path in ("", "/")
    except ValueError:
        good = False
    if not good:
        raise CirlocError("give the MQTT broker as mqtts://[USER@]HOST[:PORT], or mqtt://...")
    if parts.password is not None:
        raise CirlocError("other users can see a password in the MQTT URL; give it in a file")
    if not (tls or insecure or Address(host, port).is_loopback):
        raise CirlocError(f"MQTT to {host} would not be encrypted; use mqtts://, or --insecure")
    if ca_file and not tls:
        raise CirlocError("an MQTT authority is given, but mqtt:// has no TLS; use mqtts://")
    if password_file and not parts.username:
        raise CirlocError("an MQTT password needs a user's name: mqtts://USER@HOST")
    client = Client(CallbackAPIVersion.VERSION2)
    if parts.username:
        password = read_password(password_file).decode(errors="replace") if password_file else None
        client.username_pw_set(unquote(parts.username), password)
    if tls:
        try:
            client.tls_set_context(ssl.create_default_context(cafile=ca_file))
        except OSError as error:
            raise CirlocError(f"cannot read the MQTT authority {ca_file}: {error}") from error
    return client, Address(host, port)
