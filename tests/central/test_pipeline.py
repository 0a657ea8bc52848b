"""What the watchers of a bundle are told, and the alarm for tags that get no position."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from cirloc_central.locating import pipeline as module
from cirloc_central.locating.pipeline import Pipeline
from cirloc_central.locating.unlocated import MOST_NAMED
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Bursts
from cirloc_shared.site import ReferenceTag, Tag
from tests.virtual import stand_ins
from tests.virtual.plan import LONG_WRAP

REFERENCE = 900


@pytest.fixture
def pipeline():
    plain = stand_ins.bundle(LONG_WRAP, 12, 0)
    tags = {"tags": (Tag(1, "forklift"),), "reference_tags": (ReferenceTag(REFERENCE, (0, 0, 0)),)}
    manifest = replace(plain.manifest, site=replace(plain.manifest.site, **tags))
    with stand_ins.installed():
        module.Misfit = Mock(return_value=Mock(alarms=tuple))
        yield Pipeline(Bundle(manifest, plain.files))


def bursts(tags, receivers):
    heard = np.arange(12) < np.reshape(receivers, (-1, 1)).repeat(
        len(tags) // np.size(receivers), 0
    )
    latents = np.zeros((*heard.shape, 4), np.float32)
    latents[..., stand_ins.RECEIVER] = np.arange(12)
    cable = stand_ins.CABLE_TICKS << 9
    return Bursts.from_dense(np.uint32(tags), heard * np.arange(12) * cable, latents, heard)


def named(pipeline):
    return [alarm.subject for alarm in pipeline.alarms(0) if alarm.kind == "not located"]


def test_tags_that_are_never_located_are_named_until_they_are_or_leave(pipeline):
    rng = np.random.default_rng(0)
    for second in range(100):
        now_and_then = 2 if rng.random() < 0.2 else 8
        pipeline.locate(bursts([1, 2, 3, REFERENCE], [2, 2, now_and_then, 2]), 1.0)
        pipeline.update(1.0, second)
        assert named(pipeline) == (["forklift", "2"] if second >= 5 else [])
    assert "forklift is heard but not located: too few" in next(pipeline.alarms(0)).message
    pipeline.locate(bursts([1], 8), None)
    pipeline.update(1.0, 100)
    assert named(pipeline) == ["2"]
    pipeline.update(1.0, 160)
    assert named(pipeline) == []


def test_the_alarm_for_a_flood_of_tags_is_short(pipeline):
    for second in range(7):
        pipeline.locate(bursts(np.arange(1000, 21_000), 1), 1.0)
        pipeline.update(1.0, second)
    assert named(pipeline)[MOST_NAMED:] == ["more tags"]


@pytest.mark.parametrize(("working", "judged"), [(1.0, True), (11 / 12, True), (0.5, False)])
def test_the_hall_is_judged_only_while_most_receivers_work(pipeline, working, judged):
    misfit = module.Misfit.return_value
    pipeline.locate(bursts([1], round(12 * working)), working)
    pipeline.update(working, 0)
    assert misfit.observe.called == judged
    misfit.update.assert_called_once_with(working * judged)
