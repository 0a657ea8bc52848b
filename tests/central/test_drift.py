import itertools

import h5py
import numpy as np
import pytest

from cirloc_central.locating.drift import Drift
from cirloc_shared.bundle import Manifest
from cirloc_shared.calibration import Calibration, receiver_effects
from cirloc_shared.columns import Bursts
from cirloc_shared.preparation import Preparation
from cirloc_shared.recording import Recording
from cirloc_shared.site import Radio, Receiver, ReferenceTag, Site
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase
from tests.support import DATA

RADIO, RECEIVERS = Radio(1e8, 1e8, 60), 8


def drift_for(radio, baseline_m):
    """`baseline_m` is [tag, receiver]; the tags' ids count from 0."""
    names = [str(r) for r in range(baseline_m.shape[1])]
    tags = tuple(ReferenceTag(k, (0, 0, 0)) for k in range(len(baseline_m)))
    tables = {str(k): dict(zip(names, row, strict=True)) for k, row in enumerate(baseline_m)}
    site = Site(radio, tuple(map(Receiver, names)), tags)
    return Drift(Manifest(site, "", "solver", Preparation(), Calibration("survey", {}, tables)))


def bursts_of(tag, t_cir, heard):
    return Bursts.from_dense(np.uint32(tag), t_cir, np.empty((*heard.shape, 0)), heard)


class Hall:
    """Made-up arrivals: `late_m` is what each path has changed by since the survey."""

    def __init__(self, tags=3, period_s=0.05):
        self.rng, self.period_s, self.now_s = np.random.default_rng(tags), period_s, 0.0
        self.baseline_m = self.rng.uniform(5, 40, (tags, RECEIVERS))
        self.drift, self.late_m = drift_for(RADIO, self.baseline_m), np.zeros((tags, RECEIVERS))
        self.sending, self.ever_left_out = np.arange(tags), set()

    def run(self, seconds):
        """The alarms that were raised at any time."""
        raised = set()
        for _ in range(round(2 * seconds)):
            blinks = int((self.now_s + 0.5) / self.period_s) - int(self.now_s / self.period_s)
            tag, self.now_s = np.tile(self.sending, blinks), self.now_s + 0.5
            noise_m = self.rng.normal(0, 0.03, (len(tag), RECEIVERS))
            metres = (self.baseline_m + self.late_m)[tag] + noise_m
            t_cir = np.int64(metres / LIGHT_M_PER_S * TimeBase.of(RADIO).rate_hz)
            t_cir += self.rng.integers(0, 2**40, (len(tag), 1))
            self.drift.observe(bursts_of(tag, t_cir, self.rng.random(t_cir.shape) < 0.95))
            self.drift.update(self.now_s)
            raised |= {(alarm.kind, alarm.subject) for alarm in self.drift.alarms(self.now_s)}
            self.ever_left_out |= set(np.flatnonzero(self.drift.left_out).tolist())
        return raised

    def assert_untouched(self, seconds):
        assert self.run(seconds) == self.ever_left_out == set()
        assert not self.drift.drift_m.any()


@pytest.mark.parametrize(("tags", "period_s"), [(1, 0.05), (2, 1), (4, 2)])
def test_noise_alone_changes_nothing(tags, period_s):
    Hall(tags, period_s).assert_untouched(100)


@pytest.mark.parametrize("tags", [2, 3, 4])
def test_sudden_drift_is_found_to_within_a_decimetre(tags):
    hall, drift_m = Hall(tags), np.linspace(-3, 3, RECEIVERS)
    hall.late_m += drift_m
    assert hall.run(3) == set()
    assert np.ptp(hall.drift.drift_m - drift_m) < 0.2


@pytest.mark.parametrize(("tags", "blocked"), [(1, 0), (2, 1), (3, 2), (4, 2), (4, 3)])
def test_blocked_paths_change_nothing_and_slow_drift_is_still_followed(tags, blocked):
    hall = Hall(tags)
    hall.late_m[:blocked, 2] = [2.5, 1.7, 4][:blocked]
    hall.late_m[0, 5] = 2.5
    hall.assert_untouched(30)
    for _ in range(40):
        hall.late_m[:, 2] -= 0.02
        assert hall.run(1) == set()
    assert hall.drift.drift_m == pytest.approx(-0.8 * (np.arange(RECEIVERS) == 2), abs=0.12)


def test_people_who_step_into_paths_change_nothing():
    hall = Hall(4)
    for _ in range(60):
        shadowed = hall.rng.random(hall.late_m.shape) < 0.05
        hall.late_m = shadowed * hall.rng.uniform(0.3, 4, shadowed.shape)
        hall.assert_untouched(1.5)
    hall.late_m[:] = 0
    hall.late_m[:, 0] = [2, 3, 4, 5]  # someone stands at the antenna
    hall.assert_untouched(10)


@pytest.mark.parametrize(("period_s", "back_s"), [(0.05, 4), (2, 20)])
def test_a_replaced_receiver_is_left_out_and_then_recalibrated(period_s, back_s):
    hall = Hall(3, period_s)
    hall.run(20)
    hall.late_m[:, 3] += 30
    assert hall.run(back_s) == {("recalibrated", "3")}
    assert hall.ever_left_out == {3} and not hall.drift.left_out.any()
    assert hall.drift.drift_m[3] == pytest.approx(30, abs=0.15)


def test_a_moved_antenna_is_left_out():
    hall = Hall()
    hall.late_m[:, 4] = [3, -2, 0.2]
    assert hall.run(2) == {("residual", "4")}
    assert np.flatnonzero(hall.drift.left_out).tolist() == [4]


def test_a_moved_reference_tag_is_reported_and_not_taken_for_drift():
    hall = Hall()
    hall.late_m[1] = np.linspace(-1, 1, RECEIVERS)
    assert hall.run(7) == {("reference tag", "1")}
    assert not hall.drift.drift_m.any()


def test_reference_tags_that_are_slow_or_silent_raise_an_alarm():
    assert Hall(2, 10).run(35) == {("reference tag", "0"), ("reference tag", "1")}
    hall = Hall()
    hall.run(5)
    hall.sending, hall.late_m[:, 0] = np.array([0, 2]), 1.0
    assert hall.run(3) == set()
    assert hall.drift.drift_m[0] == pytest.approx(1, abs=0.1)
    assert hall.run(15) == {("reference tag", "1")}


def arrivals(name):
    path = DATA / "plant" / f"{name}.h5"
    with Recording(path) as recording, h5py.File(path) as file:
        radio, group = recording.site.radio, {k: v[:] for k, v in file["reference"].items()}
    shape = group["heard"].shape
    prepared = Preparation("timing").preparer(radio)(np.concatenate(group["cir"]))
    taps = np.where(prepared.usable, prepared.shift_taps, 0).reshape(shape)
    t_cir = TimeBase.of(radio).counter(group["window_start"], taps)
    tag = np.unique(group["tag"], return_inverse=True)[1]
    return radio, tag, t_cir, group["heard"] & prepared.usable.reshape(shape), group["time_s"]


@pytest.mark.skipif(not (DATA / "plant").exists(), reason="needs the reference data")
@pytest.mark.parametrize("name", ["traffic", "later-traffic"])
@pytest.mark.parametrize("speed", [1, 30])
def test_the_multipath_of_a_plant_is_left_alone(name, speed):
    radio, tag, t_cir, heard, _ = arrivals("survey")
    metres = TimeBase.of(radio).relative_m(t_cir, heard, np.zeros(heard.shape[1]))
    baseline_m = np.array(
        [receiver_effects(np.where(heard, metres, np.nan)[tag == k]) for k in range(4)]
    )
    drift, (_, tag, t_cir, heard, time_s) = drift_for(radio, baseline_m), arrivals(name)
    for start_s, end_s in itertools.pairwise(np.arange(0, time_s.max(), 0.5 * speed)):
        rows = (start_s <= time_s) & (time_s < end_s)
        drift.observe(bursts_of(tag[rows], t_cir[rows], heard[rows]))
        drift.update(end_s / speed)
        assert not (
            list(drift.alarms(end_s / speed)) or drift.left_out.any() or drift.drift_m.any()
        )
    assert np.isfinite(drift.residual_m).all()
