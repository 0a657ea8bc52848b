from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from cirloc_shared.recording import Recording
from cirloc_shared.site import Receiver, ReferenceTag
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.calibration import calibrate, ranges_m
from cirloc_training.simulator import Scene, Simulator, Track, simulate

HALL = Path(__file__).parents[3] / "shared/data/hall/meander.h5"
SCENE = Scene(track=Track(bursts=600, segments=5))
DELAY_S = Simulator(SCENE).delay_s


@pytest.fixture
def path(tmp_path):
    simulate(SCENE, tmp_path / "survey.h5")
    return tmp_path / "survey.h5"


def apart_m(found_s, true_s):
    difference = (found_s - true_s) * LIGHT_M_PER_S
    return np.abs(difference - np.median(difference))


def test_reference_tags_give_the_cable_delays_and_baselines(path):
    """Tags are matched by position, so the site's own ids name the baselines."""
    tags = [ReferenceTag(70 + i, tag.position) for i, tag in enumerate(SCENE.site.reference_tags)]
    site = replace(SCENE.site, reference_tags=(*tags[::-1], ReferenceTag(99, (1.0, 1.0, 1.0))))
    with Recording(path, site) as recording:
        calibration = calibrate([recording])
    assert calibration.source == "reference tags"
    assert apart_m(calibration.offsets(site), DELAY_S).max() < 0.15
    assert set(calibration.baseline_m) == {"70", "71", "72"}
    places = np.array([tag.position for tag in tags[::-1]])
    excess = calibration.baselines(site)[:3] - ranges_m(places, site.positions)
    assert np.ptp(excess, axis=1).max() < 0.6


def test_survey_is_read_in_the_given_rows_only(path):
    with h5py.File(path, "r+") as file:
        del file["reference"]
        file["window_start"][200:, 3] -= 20
    with Recording(path) as recording:
        calibration = calibrate([recording], [np.arange(200)])
    assert calibration.source == "survey"
    assert apart_m(calibration.offsets(SCENE.site), DELAY_S).max() < 1.5


def test_receiver_that_hears_no_reference_tag_is_calibrated_by_the_survey(path):
    with h5py.File(path, "r+") as file:
        file["reference/heard"][:, 2] = False
    with Recording(path) as recording:
        assert apart_m(calibrate([recording]).offsets(SCENE.site), DELAY_S).max() < 1.0


def test_without_coordinates_the_offsets_take_up_the_flight_time(path):
    site = replace(SCENE.site, receivers=tuple(map(Receiver, SCENE.site.names)))
    with Recording(path, site) as recording:
        calibration = calibrate([recording])
        flight_s = (
            np.median(ranges_m(recording.truth(), SCENE.site.positions), axis=0) / LIGHT_M_PER_S
        )
    assert apart_m(calibration.offsets(site), DELAY_S + flight_s).mean() < 1
    assert np.isfinite(calibration.baselines(site)).all()


@pytest.mark.skipif(not HALL.exists(), reason="needs the reference data")
def test_survey_agrees_with_reference_tags_in_the_hall():
    with Recording(HALL) as recording:
        by_tags = calibrate([recording]).offsets(recording.site)
        recording.reference = None
        apart = apart_m(calibrate([recording]).offsets(recording.site), by_tags)
    assert apart.mean() < 0.4
    assert apart.max() < 1.2
