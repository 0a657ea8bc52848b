"""Events for an MQTT broker, with QoS 1."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from paho.mqtt.client import Client

from cirloc_central.zones.feed import EventFeed
from cirloc_shared.errors import CirlocError
from cirloc_shared.events import Events

log = logging.getLogger(__name__)

BOOKMARK = "_mqtt-bookmark"
"""In the history's folder: the id up to which the broker has acknowledged all events."""
PERIOD_S, SAVE_S = 0.025, 1.0
IN_FLIGHT = 100


class MqttEvents:
    """Reads the feed as any subscriber does, as fast as the broker acknowledges.

    `client` is one of its own, so that events never queue behind positions. It sends again what
    a broken connection left unacknowledged. `messages` gives each event's topic and text.
    """

    def __init__(
        self,
        client: Client,
        feed: EventFeed,
        messages: Callable[[Events], Iterable[tuple[str, str]]],
        history_folder: Path | None,
    ) -> None:
        self._client, self._feed, self._messages = client, feed, messages
        self._bookmark = history_folder / BOOKMARK if history_folder else None
        self._saved, self._saved_s = 0, 0.0
        self._after = self._first_place()
        self._save()
        self._acknowledged, self._stop = threading.Semaphore(0), threading.Event()
        client.on_publish = lambda *_: self._acknowledged.release()
        client.max_inflight_messages_set(IN_FLIGHT)
        self._thread = threading.Thread(target=self._run, name="mqtt events", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop.wait(PERIOD_S):
            if self._after < self._feed.through and self._client.is_connected():
                self._send_page()
            if time.monotonic() > self._saved_s + SAVE_S:
                self._save()
        self._save()

    def _send_page(self) -> None:
        events, through, gap = self._feed.read(self._after)
        if gap:
            log.warning("the MQTT broker was away for so long that it has missed events")
        for start in range(0, len(events), IN_FLIGHT):
            if not self._deliver(events[start : start + IN_FLIGHT]):
                return
        self._after = through

    def _deliver(self, events: Events) -> bool:
        """Wait for the broker to have them all, unless the server stops first."""
        for topic, text in self._messages(events):
            self._client.publish(topic, text, qos=1)
        for _ in range(len(events)):
            while not self._acknowledged.acquire(timeout=0.2):
                if self._stop.is_set():
                    return False
        self._after = int(events.id[-1])
        return True

    def _first_place(self) -> int:
        if self._bookmark is None or not self._bookmark.exists():
            return self._feed.through
        try:
            return self._feed.start([int(self._bookmark.read_text())])
        except (CirlocError, OSError, ValueError) as error:
            log.warning("%s is damaged, so MQTT gets all stored events: %s", self._bookmark, error)
            return self._feed.start([0])

    def _save(self) -> None:
        self._saved_s = time.monotonic()
        if self._bookmark and self._saved != self._after:
            # The history has an alarm for its disk, and an old bookmark loses nothing.
            with suppress(OSError):
                (draft := self._bookmark.with_suffix(".draft")).write_text(f"{self._after}\n")
                draft.replace(self._bookmark)
                self._saved = self._after
