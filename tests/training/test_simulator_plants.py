"""Plants: the fixed one, random ones, and those around a user's site."""

from dataclasses import replace

import numpy as np
import pytest

from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Measurements
from cirloc_shared.site import Radio, Receiver, Site
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.simulator import (
    Channel,
    Faults,
    Hardware,
    Obstacle,
    Scene,
    Simulator,
    Track,
    default_plant,
    plant_around,
    random_plant,
    rearranged,
    trolley_survey,
)
from cirloc_training.simulator.tracks import Tracks

RADIO = Scene().radio


def follow(scene, seed=0):
    return Tracks(scene, seed).at(np.arange(scene.track.bursts))


def run(scene):
    simulator = Simulator(scene)
    bursts, labels = zip(*simulator.chunks(), strict=True)
    return simulator, Measurements.concatenate(bursts), np.vstack([x.position for x in labels])


def assert_in_the_open(scene, position):
    low, high = scene.box_corners.transpose(1, 0, 2)
    assert not ((position[:, None] > low) & (position[:, None] < high)).all(axis=2).any()
    assert (position > scene.origin_m).all()
    assert (position < np.add(scene.origin_m, scene.size_m)).all()


def site_of(places, radio=RADIO, **keys):
    places = np.array(places, float).tolist()
    return Site(radio, tuple(Receiver(f"r{i}", tuple(p)) for i, p in enumerate(places)), **keys)


def test_tags_roam_round_obstacles_stop_and_face_the_way_they_go():
    scene = default_plant(12 * 3000)
    labels, heading = follow(scene)
    assert_in_the_open(scene, labels.position)
    assert (np.ptp(labels.position[:, :2], axis=0) > (42, 27)).all()
    place = labels.position.reshape(-1, 12, 3)
    velocity = np.diff(place[..., :2] @ [1, 1j], axis=0) * 10
    speed = np.abs(velocity)
    assert 1.3 < speed[:, :6].max() <= 1.5 < 2.2 < speed[:, 6:].max() <= 2.5
    assert 0.03 < (speed < 0.01).mean() < 0.3
    assert np.abs(np.diff(velocity, axis=0)).max() * 10 < 8  # m/s^2
    facing = np.cos(np.angle(velocity) - heading.reshape(-1, 12)[1:])
    assert (facing[speed > 0.5] > 0.9).mean() > 0.95
    assert 1.1 <= place[:, :6, 2].min() <= place[:, :6, 2].max() <= 1.5
    other = follow(scene, seed=1)[0].position
    assert np.allclose(other[:, 2], labels.position[:, 2])
    assert np.linalg.norm(other - labels.position, axis=1).mean() > 10


def test_tags_roam_on_a_mezzanine_and_under_it():
    slab = Obstacle(((0.0, 0.0, 3.0), (20.0, 25.0, 3.3)), 20, "wall", walkable=True)
    scene = Scene(obstacles=(slab,), track=Track("roam", tags=60, bursts=6000, rate_hz=1))
    x, _, z = follow(scene)[0].position.T
    assert set(z.round(6)) == {1.5, 4.8}
    assert x[z > 3].max() < 20 < x.max()
    assert (z[x < 20] > 3).mean() == pytest.approx(0.5, abs=0.2)


def test_a_survey_follows_lines_round_the_obstacles_with_imperfect_labels():
    scene = trolley_survey(default_plant(), 1500)
    labels, _ = follow(scene)
    assert_in_the_open(scene, labels.position)
    assert set(labels.segment) == set(range(22))
    assert set(labels.position[:, 2]) == {1.2}
    moved_m = np.linalg.norm(np.diff(labels.position, axis=0), axis=1)
    assert (moved_m <= np.diff(labels.time_s) + 1e-9).all()
    simulator, _, typed = run(scene)
    assert np.std(typed - labels.position) == pytest.approx(0.03, rel=0.1)
    assert np.std(simulator.site.positions - simulator.receiver_position) == pytest.approx(
        0.03, rel=0.35
    )


def test_all_days_of_a_plant_share_its_hardware():
    plant = default_plant()
    later = rearranged(plant)
    moved = (later.box_corners != plant.box_corners).any(axis=(1, 2))
    assert moved.sum() == 6
    assert np.allclose(np.ptp(later.box_corners, axis=1), np.ptp(plant.box_corners, axis=1))
    first, *others = (Simulator(s, i) for i, s in enumerate([plant, later, trolley_survey(plant)]))
    for other in others:
        assert np.array_equal(first.delay_s, other.delay_s)
        assert np.array_equal(first.receiver_position, other.receiver_position)


def test_a_parked_tag_keeps_its_channel():
    plant = default_plant()
    scene = replace(plant, channel=replace(plant.channel, people_share=0, tail_db=3, lost_share=0))
    position = np.array([[20.0, 12.0, 1.3]] * 2 + [[20.3, 12.0, 1.3]])
    cir = Simulator(scene).measure(position, np.arange(3.0)).cir @ [1, 1j]
    first, again, moved = np.abs(np.fft.fft(cir))
    assert np.abs(again - first).mean() < np.abs(moved - first).mean() / 3


@pytest.mark.parametrize("seed", range(25))
def test_a_random_plant_is_heard_from_open_places(seed):
    scene = random_plant(seed, 100)
    _, bursts, position = run(scene)
    assert scene == random_plant(seed, 100)
    assert_in_the_open(scene, position)
    assert np.median(bursts.heard.sum(axis=1)) >= 3
    assert bursts.heard.sum(axis=1).mean() < 32
    assert not bursts.cir[~bursts.heard].any()


def test_random_plants_cover_the_stated_ranges():
    scenes = [random_plant(seed) for seed in range(300)]
    bandwidth_hz = np.array([scene.radio.bandwidth_hz for scene in scenes])
    assert 0.45 < ((bandwidth_hz >= 40e6) & (bandwidth_hz <= 160e6)).mean() < 0.65
    assert 0.28 < (bandwidth_hz > 499e6).mean() < 0.45
    assert bandwidth_hz.min() < 30e6 < 900e6 < bandwidth_hz.max()
    assert min(scene.radio.taps for scene in scenes) <= 9
    assert min(scene.size_m[0] for scene in scenes) < 7
    assert max(len(scene.site.receivers) for scene in scenes) > 100
    assert any(box.walkable for scene in scenes for box in scene.boxes)
    assert any(scene.hardware.time_only_share for scene in scenes)
    for key in "dc_offset_db", "tone_db", "bits", "clip_db", "collision_share", "late_share":
        assert 0.02 < np.mean([bool(getattr(scene.faults, key)) for scene in scenes]) < 0.14


GRID = [(12 * x, 12 * y, 7) for x in range(16) for y in range(16)]
FAR = np.array([(0, 0, 5), (30, 0, 6), (30, 20, 4), (0, 20, 7)])
SITES = {
    "three": site_of([(0, 0, 3), (20, 0, 4), (10, 15, 5)]),
    "flat": site_of([(0, 0, 2), (5, 0, 2), (5, 4, 2), (0, 4, 2.4)], ceiling_m=2.4),
    "corridor": site_of([(0, 15 * y, 2.5) for y in range(5)]),
    "one place": site_of([(1, 1, 1)] * 3),
    "below zero": site_of(FAR - (50, 80, 7)),
    "map grid": site_of(FAR + np.array([6e5, 5.4e6, 310]), floor_m=310.0, ceiling_m=319.0),
    "256 receivers": site_of(GRID),
    "4096 taps": site_of(FAR, Radio(1e9, 64e9, 4096)),
    "odd bandwidth": site_of(FAR, Radio(100e6, 100e6, 8, bandwidth_hz=2e6)),
}


@pytest.mark.parametrize("name", SITES)
@pytest.mark.parametrize("seed", range(2))
def test_a_plant_fits_round_any_site(name, seed):
    site = SITES[name]
    scene = plant_around(site, seed, 20)
    simulator, bursts, position = run(scene)
    assert (simulator.site.radio, simulator.site.receivers) == (site.radio, site.receivers)
    for key in "floor_m", "ceiling_m":
        assert getattr(site, key) in (None, pytest.approx(getattr(simulator.site, key)))
    assert_in_the_open(scene, position)
    assert np.median(bursts.heard.sum(axis=1)) >= 3


def test_times_agree_with_labels_in_the_users_frame():
    site = replace(SITES["map grid"], radio=Radio(1e9, 64e9, 64))
    clean = {"channel": Channel(60), "hardware": Hardware(time_only_share=1), "faults": Faults()}
    simulator, bursts, position = run(replace(plant_around(site, 0, 200), **clean))
    ticks = bursts.window_start - bursts.window_start[:, :1]
    error_m = (ticks / 64e9 - simulator.delay_s) * LIGHT_M_PER_S
    error_m -= np.linalg.norm(position[:, None] - simulator.receiver_position, axis=2)
    error_m = error_m[bursts.heard.all(axis=1)]
    assert (np.abs(error_m[:, 1:] - error_m[:, :1]) < 0.05).mean() > 0.25


def test_links_beyond_the_range_are_not_heard():
    scene = Scene(obstacles=(), channel=Channel(lost_share=0, range_m=9))
    position = np.array([[3.0, 3.0, 2.0], [20.0, 12.5, 1.0]])
    near = np.linalg.norm(position[:, None] - scene.site.positions, axis=2) <= 9
    assert near.sum(axis=1).tolist() == [2, 0]
    assert np.array_equal(Simulator(scene).measure(position, np.zeros(2)).heard, near)
    assert not Simulator(scene).measure(position[1:], np.zeros(1)).heard.any()


def test_a_site_without_coordinates_is_refused():
    with pytest.raises(CirlocError, match="coordinates"):
        plant_around(Site(RADIO, tuple(Receiver(name) for name in "abc")), 0)
