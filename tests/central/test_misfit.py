"""The alarm for a changed hall: on made-up links, and with a head that gives none."""

from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.locating.link_map import (
    RECEIVER_STEP,
    draw_link_map,
    poorness,
    read_link_map,
    square_of,
)
from cirloc_central.locating.misfit import Misfit
from cirloc_shared.errors import CirlocError
from tests.made_up_fixes import MANIFEST, SITE, fixes_from, range_errors, roaming

RACK = (2, (4, 4), (16, 14))  # the receiver that is shadowed, and the shadow's corners
OTHER_RACK = (7, (26, 16), (38, 28))


def traffic(seed, shadows=(RACK,), tags=12, worn=0, speed=1.2):
    """Five minutes of tags and their fixes. A wearer shadows the third of the receivers behind."""
    tag, time_s, truth = roaming(tags, 3, 900 * tags, speed, seed)
    fixes = fixes_from(truth, range_errors(truth, 0.2), 0.2)
    behind = (np.arange(12) + time_s[:, None] // 7 + 5 * tag[:, None]) % 12 < 4
    early_m = np.where(behind & (tag[:, None] <= worn), np.float32(0.6), fixes.links.early_m)
    for receiver, low, high in shadows:
        early_m[((truth[:, :2] > low) & (truth[:, :2] < high)).all(axis=1), receiver] = 1.5
    return tag, replace(fixes, links=replace(fixes.links, early_m=early_m))


def watching(tag, fixes):
    return Misfit(replace(MANIFEST, link_map=draw_link_map(MANIFEST, tag, fixes)))


def alarms_during(misfit, tag, fixes, working=1.0):
    """All that were raised at any time."""
    raised = set()
    for rows in np.array_split(np.arange(len(tag)), 40):
        for part in np.array_split(rows, 2):
            misfit.observe(tag[part], fixes[part])
        misfit.update(working)
        raised |= set(misfit.alarms())
    return raised


def place(alarm):
    return [float(part.split()[2]) for part in alarm.subject.split(",")]


@pytest.mark.parametrize(("shadows", "where"), [((), RACK), ((RACK, OTHER_RACK), OTHER_RACK)])
def test_a_rack_that_goes_or_comes_raises_one_alarm_until_it_is_undone(shadows, where):
    misfit = watching(*traffic(0, worn=6))
    assert not alarms_during(misfit, *traffic(1, worn=6))
    (alarm,) = alarms_during(misfit, *traffic(2, shadows, worn=6))
    assert alarm.kind == "area"
    assert np.all(np.clip(place(alarm), *where[1:]) == place(alarm))
    assert alarm.subject in alarm.message
    assert "cirloc train traffic.h5 --from MODEL" in alarm.message
    for seed in (3, 4):
        alarms_during(misfit, *traffic(seed, worn=6))
    assert not list(misfit.alarms())


def test_worn_tags_raise_no_alarm_after_a_survey_with_one_bare_tag():
    tag, fixes = traffic(0)
    misfit = watching(np.ones_like(tag), fixes)
    assert not alarms_during(misfit, *traffic(1, tags=24, worn=24))
    assert alarms_during(misfit, *traffic(2, (), tags=24, worn=24))


@pytest.mark.parametrize("others", [0, 11])
@pytest.mark.parametrize("speed", [0, 3])
def test_one_odd_tag_raises_no_alarm(speed, others):
    tag, fixes = traffic(1, speed=speed)
    fixes.links.early_m[tag == 1, ::2] = 5
    kept = tag <= 1 + others
    assert not alarms_during(watching(*traffic(0)), tag[kept], fixes[kept])


def test_tags_above_the_racks_raise_no_alarm_and_stay_off_the_map():
    tag, fixes = traffic(1, ())
    fixes.position[:, 2] += 4
    assert not alarms_during(watching(*traffic(0)), tag, fixes)
    assert not draw_link_map(MANIFEST, tag, fixes)


def test_receivers_that_are_down_raise_no_alarm():
    tag, fixes = traffic(1)
    fixes.links.weight[:, [2, 3, 8]] = fixes.links.residual_m[:, [2, 3, 8]] = 0
    assert not alarms_during(watching(*traffic(0)), tag, fixes, working=0.75)
    assert not alarms_during(watching(*traffic(0)), *traffic(1, ()), working=0.0)


def test_a_head_without_links_is_judged_by_its_radius():
    tag, _, truth = roaming(12, 3, 10_000)
    fixes = fixes_from(truth, range_errors(truth, 0.2), 0.2, links=False)
    usual_m = float(np.median(fixes.radius_m))
    survey = tuple((x, y, usual_m) for x in range(1, 40, 2) for y in range(1, 30, 2))
    misfit = Misfit(replace(MANIFEST, survey_radius_m=survey))
    assert not alarms_during(misfit, tag, fixes)
    fixes.radius_m[(truth[:, :2] < 12).all(axis=1)] *= 4
    assert not alarms_during(Misfit(MANIFEST), tag, fixes)
    (alarm,) = alarms_during(misfit, tag, fixes)
    assert max(place(alarm)) < 12


@pytest.mark.parametrize("seed", range(3))
def test_a_link_map_reads_back_by_receiver_name(seed):
    random = np.random.default_rng(seed)
    _, fixes = traffic(seed, tags=1)
    fixes.position[:, :2] = random.uniform(-1, 1, (900, 2)) * (300, 5) - 1000 * seed
    fixes.position[:, 2] = MANIFEST.usual_height_m
    fixes = fixes[np.unique(square_of(fixes.position), return_index=True)[1]]
    fixes.links.weight[random.random(fixes.links.weight.shape) < 0.3] = 0
    thrice = fixes[np.arange(len(fixes)).repeat(3)]
    link_map = draw_link_map(MANIFEST, np.ones(len(thrice), np.uint32), thrice)
    link, poor = read_link_map(SITE.names[::-1], link_map | {"gone": ("0 0 1",)})
    square, slot = np.nonzero(fixes.links.weight[:, ::-1])
    assert (link == square_of(fixes.position)[square] * RECEIVER_STEP + slot).all()
    assert np.abs(poor - poorness(fixes.links)[square, 11 - slot]).max() < 0.056


@pytest.mark.parametrize("row", ["", "1 2", "1 2 3x", "1e9 0 1", "9999999 0 1"])
def test_a_damaged_link_map_is_refused(row):
    with pytest.raises(CirlocError, match=r"link_map\.0 has the row"):
        read_link_map(SITE.names, {"0": (row,)})
