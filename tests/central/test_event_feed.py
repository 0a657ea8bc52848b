import numpy as np
import pytest

from cirloc_central.zones import feed as feeds
from cirloc_central.zones.feed import EventFeed
from cirloc_shared.errors import CirlocError
from tests.outputs import UTC_NS
from tests.zones import Archive, entries

SECOND_NS = 10**9


def read_on(feed, after):
    """All that there is: the ids, where to go on, and whether there was a gap."""
    ids, gap = [], False
    while after < feed.through:
        page = feed.read(after)
        ids, after, gap = ids + page.events.id.tolist(), page.through, gap or page.gap
    return ids, after, gap


@pytest.mark.parametrize("seed", range(20))
def test_a_reader_gets_each_stored_event_once_through_crashes_and_clock_steps(seed, monkeypatch):
    monkeypatch.setattr(feeds, "PAGE_EVENTS", 7)
    monkeypatch.setattr(feeds, "MOST_RECENT", 100)
    random, archive, utc_ns = np.random.default_rng(seed), Archive(), UTC_NS
    feed, unstored, got = EventFeed(archive, utc_ns), [], []
    archive.store(first := feed.add(entries([0]), utc_ns, 0))
    after = int(first.id[0])
    for action in random.choice(["add", "store", "read", "crash"], 300, p=[0.5, 0.3, 0.15, 0.05]):
        if action == "add":
            utc_ns += int(random.integers(-SECOND_NS, 2 * SECOND_NS))
            unstored.append(feed.add(entries(range(random.integers(1, 12))), utc_ns, 0))
        elif action == "store" and unstored:
            archive.store(unstored.pop(0))
        elif action == "read":
            ids, after, gap = read_on(feed, after)
            got += ids
            assert not gap
        elif action == "crash":
            utc_ns += 10 * SECOND_NS
            feed, unstored = EventFeed(archive, utc_ns), []
            after = feed.start([after])
        feed.show_stored(0)
    assert got + read_on(feed, after)[0] == archive.events.id[1:].tolist()
    assert (np.diff(archive.events.id) > 0).all()


def test_a_stuck_disk_holds_events_back_for_seconds_only():
    feed = EventFeed(Archive(), UTC_NS)
    start, events = feed.start([]), feed.add(entries([1]), UTC_NS, 0)
    assert not feed.show_stored(2 * SECOND_NS)
    assert feed.show_stored(3 * SECOND_NS)
    assert read_on(feed, start)[0] == events.id.tolist()


def test_without_a_history_a_reader_is_told_of_what_it_may_have_missed():
    feed = EventFeed(None, UTC_NS)
    start, events = feed.start([]), feed.add(entries([1, 2, 3]), UTC_NS, 0)
    feed.show_stored(0)
    feed.forget(2)
    assert read_on(feed, start) == (events.id[::2].tolist(), events.id[-1], False)
    restarted = EventFeed(None, UTC_NS + SECOND_NS)
    assert read_on(restarted, restarted.start([int(events.id[-1])]))[2]
    with pytest.raises(CirlocError, match="not yet given out"):
        feed.start([int(events.id[-1]) + 2**40])
