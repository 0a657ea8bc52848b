"""Made-up positions and statuses for the tests of the outputs."""

import numpy as np

from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_shared.bundle import Manifest
from cirloc_shared.calibration import Calibration
from cirloc_shared.columns import Positions
from cirloc_shared.events import KINDS, Events
from cirloc_shared.preparation import Preparation
from cirloc_shared.site import Radio, Receiver, Site, Tag
from cirloc_shared.status import AgentStatus, Alarm, Books, ReceiverStatus, ServerStatus

MARKUP = '<img src=x> "a\\b"'
UTC_NS = 1_800_000_000_123_456_789
SITE = Site(
    Radio(1e8, 1e8, 60),
    (Receiver("a", (0, 0, 3)), Receiver("b", (30, 0, 3)), Receiver(MARKUP, (15, 20, 3))),
    tags=(Tag(1, "forklift"),),
    name="hall",
)
MANIFEST = Manifest(SITE, "huber", "solver", Preparation("timing"), Calibration(), height_m=1.5)
BOOKS = Books(100, 90, 4, {"too late": 6})
AGENT = AgentStatus(MARKUP, BOOKS, 50, {"magic": 2}, 3, 61.25, 0.02, {"127.0.0.1:1": True})
STATUS = ServerStatus(
    *("bundle", "encoder", BOOKS, 30, 1, 1234.0, 4.5, 1, {"mqtt": 7}),
    receivers=(
        ReceiverStatus("a", "ok", 200.0, 0.99, 0.04, 1.5, None),
        ReceiverStatus("b", "offline", 0.0, float("nan"), None, 0.0, None),
        ReceiverStatus(MARKUP, "ok", 200.0, 0.99, 2.5, 0.0, AGENT),
    ),
    alarms=(Alarm("receiver", "b", f"receiver {MARKUP} is offline"),),
)


def positions(tags, first=0, late=False, at=None):
    """One position for each of `tags`, whose counters run from `first`."""
    count = len(tags)
    counter = first + np.arange(count)
    place = np.random.default_rng(first).uniform(1, 19, (count, 3)) if at is None else at
    place = np.broadcast_to(place, (count, 3)).astype(np.float32)
    return Positions(
        np.array(tags, np.uint32),
        UTC_NS + counter,
        counter,
        place + np.float32(0.5),
        np.full(count, 0.25, np.float32),
        np.zeros(count, np.float32),
        place,
        np.full(count, 0.125, np.float32),
        np.tile(np.float32([3, 4, 0]), (count, 1)),
        np.tile([True, False, True], (count, 1)),
        np.full(count, late),
        np.zeros(count, bool),
    )


def events(tags, kinds, zones, first=0):
    """`kinds` and `zones` have a word for each of `tags`, and "-" is no zone."""
    time_ns = UTC_NS + first + np.arange(len(tags))
    kind = np.array([KINDS.index(word) for word in kinds.split()], np.uint8)
    zone = np.array([word.strip("-") for word in zones.split()], object)
    return Events(time_ns + 2**60, time_ns, kind, np.array(tags, np.uint32), zone)


def store(history, *parts):
    count = history.stored.handled + sum(map(len, parts))
    for part in parts:
        history.publish(part, MANIFEST)
    until(lambda: history.stored.handled == count)


def until(condition, seconds=60):
    return wait_until(condition, seconds, "the output")
