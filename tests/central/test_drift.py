from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.locating.drift import Drift
from cirloc_central.locating.misfit import Misfit
from cirloc_shared.bundle import Bundle
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.locate import Chain
from cirloc_training.simulator import Channel, Obstacle, Simulator
from tests.support import SCENE

PLACES = np.array([tag.position for tag in SCENE.site.reference_tags])
IDS = np.array([tag.id for tag in SCENE.site.reference_tags], np.uint32)
STRONG = replace(SCENE, channel=Channel(snr_db=54))
"""Racks hide the reference tags from receiver 3. In SCENE, its times scatter by over a metre."""


class Site:
    def __init__(self, bundle, scene=STRONG):
        self.chain, self.radio = Chain(Bundle.read(bundle)), Simulator(scene, 5)
        self.drift, self.places = Drift(self.chain.manifest), PLACES.copy()

    def run(self, updates):
        for _ in range(updates):
            seen = self.radio.measure(np.tile(self.places, (10, 1)), np.arange(30.0), echo=0.1)
            self.drift.observe(self.chain.encode(seen, np.tile(IDS, 10)))
            self.drift.update(0.0)
        return {(alarm.kind, alarm.subject) for alarm in self.drift.alarms(1.0)}


@pytest.fixture
def site(bundle):
    return Site(bundle)


def test_noise_alone_changes_nothing(bundle):
    site = Site(bundle, SCENE)
    assert site.run(40) == set()
    assert not site.drift.drift_m.any()


def test_drift_is_found_to_within_a_decimetre(site):
    drift_s = np.linspace(-10e-9, 10e-9, 8)
    site.radio.delay_s += drift_s
    assert site.run(2) == set()
    assert np.ptp(site.drift.drift_m - drift_s * LIGHT_M_PER_S) < 0.2


def test_a_replaced_receiver_is_left_out_and_then_recalibrated(site):
    site.run(8)
    site.radio.delay_s[3] += 100e-9
    site.run(2)
    assert site.drift.left_out.tolist() == [i == 3 for i in range(8)]
    assert site.run(6) == {("recalibrated", "3")}
    assert not site.drift.left_out.any()
    assert site.drift.drift_m[3] == pytest.approx(100e-9 * LIGHT_M_PER_S, abs=0.15)


def test_a_moved_reference_tag_is_reported_and_not_taken_for_drift(site):
    site.places[1, 0] += 1.0
    assert site.run(5) == {("reference tag", str(IDS[1]))}
    assert np.abs(site.drift.drift_m).max() < 0.15


@pytest.mark.parametrize("moved", [False, True])
def test_a_moved_rack_raises_an_area_alarm(bundle, moved):
    rack = Obstacle(((23, 7, 0), (24, 16, 6)))
    scene = replace(SCENE, obstacles=(rack, *SCENE.boxes[1:])) if moved else SCENE
    chain = Chain(Bundle.read(bundle))
    misfit = Misfit(chain.manifest)
    for measurements, _ in Simulator(scene, 9).chunks():
        fixes = chain(measurements)
        misfit.observe(np.ones(fixes.located.sum(), np.uint32), fixes[fixes.located])
        misfit.update()
    assert bool(list(misfit.alarms())) == moved
