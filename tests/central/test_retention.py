import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cirloc_central.outputs import history
from cirloc_central.outputs.history import History
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Group, Tag
from tests.outputs import MANIFEST, SITE, UTC_NS, events, positions, store, until

DAY_NS = 86_400 * 10**9
PERSON, TRUCK, OTHER = 0xC0FFEE01, 2, 3
KEPT = replace(
    SITE,
    tags=(Tag(PERSON, group="people"), Tag(TRUCK, group="trucks")),
    groups=(Group("people", keep_days=2), Group("trucks", keep_days=10)),
)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(history, "PERIOD_S", 0.01)


def fill(output, *ages_days, tags=(PERSON, TRUCK, OTHER)):
    """A position and an event of each tag at each age. The position's counter is that age."""
    for days in ages_days:
        first = time.time_ns() - days * DAY_NS - UTC_NS
        count = len(tags)
        output.publish_events(events(tags, "enter " * count, "a " * count, first), MANIFEST)
        rows = positions(tags)
        store(output, replace(rows, utc_ns=rows.utc_ns + first, counter=np.full(count, days)))


def ages(folder):
    return pd.read_parquet(folder).groupby("tag").counter.agg(list).to_dict()


def swept(output, site):
    output.site = site
    keep_days = {group.name: group.keep_days for group in site.groups}
    until(lambda: output.status.keep_days == keep_days and output.status.held_days)
    output.erase(999).result(30)  # it takes its turn after the sweep


def test_each_group_is_kept_for_its_own_age_and_other_tags_for_good(tmp_path):
    with closing(History(tmp_path)) as output:
        fill(output, 400, 11, 3, 1)
        swept(output, SITE)
        assert len(pd.read_parquet(tmp_path)) == 12
        assert output.status.held_days == pytest.approx(400, abs=0.1)
        swept(output, KEPT)
        assert not list(output.alarms())
    assert ages(tmp_path) == {PERSON: [1], TRUCK: [3, 1], OTHER: [400, 11, 3, 1]}
    counts = pd.read_parquet(tmp_path / "_events").tag.value_counts().to_dict()
    assert counts == {PERSON: 1, TRUCK: 2, OTHER: 4}


def test_a_tag_that_leaves_the_site_file_keeps_its_age(tmp_path):
    with closing(History(tmp_path)) as output:
        fill(output, 1)
        swept(output, KEPT)
    with closing(History(tmp_path)) as output:
        fill(output, 11)
        swept(output, replace(KEPT, tags=(Tag(TRUCK, "no longer in a group"),)))
    assert ages(tmp_path) == {PERSON: [1], TRUCK: [1, 11], OTHER: [1, 11]}


def test_rows_go_as_they_come_of_age_also_from_the_newest_file(tmp_path):
    with closing(History(tmp_path)) as output:
        output.site = replace(KEPT, groups=(Group("people", keep_days=0.5 / 86_400),))
        fill(output, 0)
        until(lambda: len(output.events_after(0, 9)) == 2 and PERSON not in ages(tmp_path))
        fill(output, 0, tags=[OTHER])
    assert ages(tmp_path) == {TRUCK: [0], OTHER: [0, 0]}


def test_the_alarm_comes_before_the_size_limit_takes_a_promised_row(tmp_path):
    with closing(History(tmp_path, 10**6)) as output:
        fill(output, 9, 8, tags=[TRUCK] * 1000)
        swept(output, KEPT)
        assert output.status.room_days > 30 and not list(output.alarms())
        fill(output, *[0] * 7, tags=[TRUCK] * 1100)
        (alarm,) = until(lambda: list(output.alarms()))
        assert (alarm.kind, alarm.subject) == ("retention", "trucks")
    assert len(pd.read_parquet(tmp_path)) == 9700


def test_no_byte_of_an_erased_tag_stays_and_the_others_stay_whole(tmp_path):
    def traces():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return [path for path in files if PERSON.to_bytes(4, "little") in path.read_bytes()]

    with closing(History(tmp_path)) as output:
        fill(output, 5, 4)
    with closing(History(tmp_path)) as output:
        fill(output, 0, 0)
        before = pd.read_parquet(tmp_path)
        assert traces()
        output.forget(PERSON)
        assert output.erase(PERSON).result(30) == {"positions": 4, "events": 4}
        others = before[before.tag != PERSON].reset_index(drop=True)
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path), others)
        fill(output, 1)  # from a backlog
    assert not traces()
    assert ages(tmp_path) == {TRUCK: [5, 4, 0, 0, 1], OTHER: [5, 4, 0, 0, 1]}


def test_a_damaged_file_is_named_and_the_rest_is_erased(tmp_path):
    with closing(History(tmp_path)) as output:
        fill(output, 5, 4, 1)
        (damaged := min(tmp_path.glob("pos*"))).write_bytes(b"PAR1")
        with pytest.raises(CirlocError, match=damaged.name):
            output.erase(TRUCK).result(30)
        output.site = KEPT
        assert damaged.name in until(lambda: list(output.alarms()))[0].message
    damaged.unlink()
    assert ages(tmp_path) == {PERSON: [1], OTHER: [4, 1]}
