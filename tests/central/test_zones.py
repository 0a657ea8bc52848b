from dataclasses import replace

import numpy as np
import pytest
from matplotlib.path import Path

from cirloc_central.zones import watcher as watching
from cirloc_central.zones.watcher import ZoneWatcher
from cirloc_shared.areas import Zone
from cirloc_shared.columns import Positions
from cirloc_shared.events import ENTER, Events
from cirloc_shared.site import Group, Tag
from tests.outputs import UTC_NS
from tests.zones import box, track, with_zones, words

DOCK, STORE = box("dock", 0, 0, 10), box("store", 10, 0, 10)
OUTSIDE, IN_DOCK, IN_STORE = (-5, 5, 1), (5, 5, 1), (15, 5, 1)


class Watched:
    def __init__(self, *zones, **keys):
        self.manifest, self.behind, self.shards = with_zones(*zones, **keys), False, [0, 1]
        self.watcher = ZoneWatcher(
            self.manifest, lambda: self.behind, lambda tag: np.isin(tag % 2, self.shards)
        )

    def step(self, *parts, elapsed_s=0.0):
        for part in parts:
            self.watcher.take(part)
        return self.watcher.step(self.manifest, elapsed_s)

    def see(self, *places, **keys):
        return words(self.step(track(places, **keys)))

    def wait(self, seconds):
        return [word for _ in range(seconds) for word in words(self.step(elapsed_s=1))]


def along_x(*xs):
    return [(x, 5, 1) for x in xs]


def test_a_walk_through_two_zones():
    site = Watched(STORE, DOCK)
    events = site.step(track(along_x(*np.arange(-0.9, 22, 0.2))))
    assert words(events) == ["enter dock", "leave dock", "enter store", "leave store"]
    x = -0.9 + 2 * (events.time_ns - UTC_NS) * 1e-9
    np.testing.assert_allclose(x, [0.5, 10.5, 10.5, 20.5])  # the first place beyond 0.7 radii


@pytest.mark.parametrize("radius_m", [0.05, 0.5, 3])
@pytest.mark.parametrize("side_m", [2, 50])
def test_a_tag_that_sways_on_a_border_does_not_flap(radius_m, side_m):
    site, sway_m = Watched(box("a", 0, 5 - side_m / 2, side_m)), max(0.09, 0.69 * radius_m)
    for tag, middle_m in enumerate(np.linspace(-2 * sway_m, 0.5, 8)):
        places = along_x(*middle_m + sway_m * np.sin(np.arange(200)))
        assert len(site.see(*places, tag=tag, radius_m=radius_m)) <= 1
    assert (site.watcher.zones_of(0), site.watcher.zones_of(7)) == ([], ["a"])


def test_a_zone_smaller_than_the_radius_can_be_entered_but_not_by_a_vague_track():
    site = Watched(box("a", 0, 4.5, 1))
    assert site.see((0.5, 5, 1), radius_m=5) == []
    assert site.see((0.5, 5, 1), radius_m=1.5, start_s=1) == ["enter a"]


@pytest.mark.parametrize("seed", range(3))
def test_many_odd_zones_agree_with_another_library_however_positions_are_batched(seed):
    random, zones = np.random.default_rng(seed), []
    for index in range(150):
        turns = np.linspace(0, 2 * np.pi, random.integers(4, 12), endpoint=False)
        spokes = random.uniform(2, 9, (len(turns), 1)) * np.c_[np.cos(turns), np.sin(turns)]
        corners = (random.uniform(0, 40, 2) + spokes)[:: random.choice([1, -1])]
        zones.append(Zone(str(index), tuple(map(tuple, corners))))
    places = np.c_[random.uniform(-10, 50, (600, 2)), np.ones(600)]
    seen = replace(track(places, radius_m=0), tag=random.integers(0, 20, 600, np.uint32))
    site, cuts = Watched(*zones), np.unique(random.integers(1, 600, 30))
    steps = [site.step(seen[rows]) for rows in np.split(np.arange(600), cuts)]
    events, at_once = Events.concatenate([*filter(None, steps)]), Watched(*zones).step(seen)
    for tag in range(20):
        own = events[events.tag == tag]
        assert words(own) == words(at_once[at_once.tag == tag])
        assert (np.diff(own.time_ns) >= 0).all()
        told = {zone: kind == ENTER for zone, kind in zip(own.zone, own.kind, strict=True)}
        assert set(site.watcher.zones_of(tag)) == {zone for zone in told if told[zone]}
        around = places[seen.tag == tag][-1, :2] + 0.3 * np.mgrid[-1:2, -1:2].reshape(2, -1).T
        for zone in zones:
            inside = Path(zone.polygon).contains_points(around)
            assert told.get(zone.name, False) in inside
    assert sum(site.watcher.counts().values()) > 20


def test_heights():
    site = Watched(
        box("under", 0, 0, 10, z=(0, 3.5)), box("over", 0, 0, 10, z=(3.5, 8)), ceiling_m=8
    )
    heights = [(5, 5, z) for z in (0.1, 3.7, 3.3, 3.8, 3.3, 7.9)]
    assert site.see(*heights, z_radius_m=1) == ["enter under", "leave under", "enter over"]
    assert site.see((5, 5, 3.4), tag=2) == ["enter under"]  # a known z needs no margin
    assert site.see((5, 5, 3.5), tag=3) == ["enter over"]


def test_groups():
    tags = (Tag(1, group="people"), Tag(2, group="carts"))
    site = Watched(DOCK, replace(DOCK, name="danger", groups=("people",)), tags=tags)
    assert site.see(IN_DOCK) == ["enter dock", "enter danger"]
    assert site.see(IN_DOCK, tag=2) == site.see(IN_DOCK, tag=3) == ["enter dock"]
    assert site.watcher.counts() == {"dock": 3, "danger": 1}
    site.manifest = with_zones(*site.manifest.site.zones, tags=(Tag(2, group="people"),))
    assert site.see(IN_DOCK, start_s=1) == ["leave danger"]
    assert site.see(IN_DOCK, start_s=1, tag=2) == ["enter danger"]


def test_edited_zones():
    site = Watched(DOCK, replace(DOCK, name="gone"), replace(DOCK, name="moved"))
    site.see(IN_DOCK)
    site.manifest = with_zones(replace(STORE, name="moved"), replace(DOCK, name="new"), DOCK)
    assert words(site.step()) == ["leave gone"]
    assert site.see(IN_DOCK, start_s=1) == ["leave moved", "enter new"]
    site.manifest = with_zones()
    assert words(site.step()) == ["leave new", "leave dock"]


def test_a_lost_tag_stays_in_its_zone_until_it_is_found_elsewhere():
    site = Watched(DOCK)
    site.see(IN_DOCK, IN_DOCK)
    assert site.wait(10) == []
    assert site.wait(30) == ["lost"]
    assert site.watcher.occupants("dock") == [(1, True)]
    assert site.see(OUTSIDE, start_s=40) == ["found", "leave dock"]
    assert site.wait(11) == ["lost"]  # one long gap does not make it a slow tag


def test_slow_tags_and_groups_get_more_time():
    site = Watched(tags=(Tag(2, group="quick"),), groups=(Group("quick", lost_after_s=2),))
    site.see(IN_DOCK, IN_DOCK, period_s=30)
    site.see(IN_DOCK, IN_DOCK, period_s=30, tag=2)
    assert [site.wait(seconds) for seconds in (2, 1, 132, 1)] == [[], ["lost"], [], ["lost"]]


def test_no_tag_is_lost_by_a_frozen_server_or_with_a_shard_that_has_moved():
    site = Watched(DOCK)
    site.see(IN_DOCK)
    assert site.step(elapsed_s=100) is None
    site.shards = [0]
    assert site.wait(100) == []
    assert site.watcher.occupants("dock") == []
    site.shards = [0, 1]
    assert [site.wait(10), site.wait(1)] == [[], ["lost"]]


def late(place, start_s):
    """Three seconds of single bursts, with an outlier."""
    places = np.tile(place, (30, 1))
    places[20] = OUTSIDE
    return track(places, start_s, late=True)


def test_an_outage_is_judged_in_the_order_of_time():
    site = Watched(DOCK, STORE)
    site.see(OUTSIDE, OUTSIDE)
    site.behind = True
    assert site.see(OUTSIDE, OUTSIDE, start_s=6.2) == []
    assert site.see(IN_DOCK, tag=2, late=True) == ["enter dock"]  # other tags go on
    assert site.see(IN_STORE, tag=2, start_s=0.1) == ["leave dock", "enter store"]
    assert words(site.step(late(IN_DOCK, 0.2))) == ["enter dock"]
    assert words(site.step(late(IN_STORE, 3.2))) == ["leave dock", "enter store"]
    site.behind = False
    assert words(site.step()) == ["leave store"]
    assert site.step(late(IN_DOCK, 0.2)) is None  # old news


def test_late_positions_are_not_waited_for_without_end(monkeypatch):
    site = Watched(DOCK)
    site.behind = True
    assert site.see(IN_DOCK) == site.wait(9) == []
    assert site.wait(1) == ["enter dock"]
    assert site.see(OUTSIDE, start_s=20) == []
    trickle = [track([OUTSIDE], second, tag=2, late=True) for second in range(30)]
    assert [words(site.step(part, elapsed_s=1)) for part in trickle] == [[]] * 29 + [["leave dock"]]
    monkeypatch.setattr(watching, "MOST_WAITING", 2)
    assert site.see(IN_DOCK, IN_DOCK, start_s=900) == ["enter dock"]


def test_a_clock_that_is_set_back_blinds_no_zone():
    site = Watched(DOCK)
    site.see(OUTSIDE, start_s=3600)
    assert site.see(IN_DOCK) == ["enter dock"]


def test_a_restart_goes_on_from_the_history():
    before = Watched(DOCK, replace(DOCK, name="gone"))
    tracks = [track([IN_DOCK], tag=tag) for tag in (1, 2)]
    stored = [before.step(*tracks)]
    for second in range(1, 12):
        stored.append(before.step(track([IN_DOCK], second), elapsed_s=1))
    recent = Positions.concatenate([track([OUTSIDE], 11, tag=3), track([IN_DOCK], 11)])

    site = Watched(DOCK)
    site.watcher.recall_tags(recent.tag, recent.utc_ns)
    site.watcher.recall_events(Events.concatenate([*filter(None, stored)]))
    assert words(site.step()) == ["leave gone"] * 2
    assert site.watcher.occupants("dock") == [(1, False), (2, True)]
    assert site.see(OUTSIDE, start_s=10, late=True) == []
    assert site.see(IN_DOCK, start_s=20) == []
    assert site.see(IN_DOCK, start_s=20, tag=2) == ["found"]
    assert site.wait(11) == ["lost"]  # tag 3; the others have shown that they can be slow


def test_a_forgotten_tag_leaves_no_trace():
    site = Watched(DOCK)
    site.see(IN_DOCK)
    site.watcher.take(track([OUTSIDE], 0.1))
    site.watcher.forget(1)
    assert site.watcher.occupants("dock") == site.wait(20) == []
    assert site.see(IN_DOCK, start_s=30) == ["enter dock"]
