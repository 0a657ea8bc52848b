"""Zones, and made-up tracks through them."""

from dataclasses import replace

import numpy as np

from cirloc_shared.areas import Zone
from cirloc_shared.events import ENTER, KINDS, Events
from tests.outputs import MANIFEST, SITE, UTC_NS, positions


def box(name, x, y, side, **keys):
    return Zone(name, ((x, y), (x + side, y), (x + side, y + side), (x, y + side)), **keys)


def with_zones(*zones, **keys):
    return replace(MANIFEST, site=replace(SITE, zones=zones, **keys))


def track(places, start_s=0.0, tag=1, radius_m=0.5, period_s=0.1, late=False, z_radius_m=0.0):
    """One tag's positions at `places`, which are [position, 3]."""
    count = len(places)
    utc_ns = UTC_NS + np.rint((start_s + period_s * np.arange(count)) * 1e9).astype(np.int64)
    return replace(
        positions([tag] * count, late=late, at=places),
        utc_ns=utc_ns,
        tracked_radius_m=np.full(count, radius_m, np.float32),
        z_radius_m=np.full(count, z_radius_m, np.float32),
    )


def words(events):
    """Such as ["enter dock", "lost"]."""
    pairs = zip(events.kind, events.zone, strict=True) if events else ()
    return [f"{KINDS[kind]} {zone}".strip() for kind, zone in pairs]


def entries(tags):
    """These tags enter a zone. The events have no ids yet."""
    count = len(tags)
    numbers = np.zeros(count, np.int64), np.full(count, UTC_NS), np.full(count, ENTER, np.uint8)
    return Events(*numbers, np.array(tags, np.uint32), np.full(count, "dock/#", object))


class Archive:
    """A history's events, in memory."""

    def __init__(self):
        self.events, self.stored_event_id = Events.empty(), 0

    def store(self, events):
        self.events = Events.concatenate([self.events, events])
        self.stored_event_id = int(events.id[-1])

    def events_after(self, after_id, limit):
        return self.events[self.events.id > after_id][:limit]
