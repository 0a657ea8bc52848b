from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from cirloc_deploy.cli import main
from cirloc_shared.recording import Recording
from cirloc_shared.site import Radio, Receiver, read_site
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.calibration import arrivals_m, ranges_m
from cirloc_training.simulator import Channel, Scene, Simulator, Track, random_plant, read_scene
from cirloc_training.simulator.tracks import Tracks

UWB = Radio(998.4e6, 63.8976e9, 366, 40, 4e9, 499.2e6)
EMPTY = Scene(
    obstacles=(),
    receivers=(
        Receiver("a", (4.0, 10.0, 2.0)),
        Receiver("b", (30.0, 4.0, 5.0)),
        Receiver("c", (30.0, 20.0, 6.0)),
    ),
    channel=Channel(lost_share=0),
)
TAG = np.array([[14.0, 10.0, 2.0]])
FULL = "[[obstacles]]\ncorners = [[0, 0, 0], [40, 25, 2]]\n[track]\n"


def run(*words):
    return CliRunner().invoke(main, ["simulate", *map(str, words)], catch_exceptions=False)


@pytest.mark.parametrize("radio", [Scene().radio, UWB, Radio(122.88e6, 1e12, 32)])
def test_direct_path_arrives_after_flight_time_and_cable_delay(radio):
    simulator = Simulator(Scene(radio=radio, obstacles=(), channel=Channel(snr_db=60)))
    position = np.random.default_rng(0).uniform([14, 8, 1], [15, 9, 2], (60, 3))
    arrivals = arrivals_m(
        simulator.site, simulator.measure(position, np.arange(60.0), echo=0)
    ).dense()
    excess = (
        arrivals - ranges_m(position, simulator.site.positions) - simulator.delay_s * LIGHT_M_PER_S
    )
    assert np.nanmax(np.abs(excess - np.nanmedian(excess, axis=1, keepdims=True))) < 0.1


def test_noise_and_losses_are_as_described():
    scene = replace(EMPTY, channel=Channel(snr_db=30, lost_share=0.2))
    bursts = Simulator(scene).measure(TAG.repeat(600, axis=0), np.zeros(600), echo=0)
    assert bursts.heard[:, 0].mean() == pytest.approx(0.8, abs=0.05)
    power = np.square(bursts.cir[bursts.heard[:, 0], 0].astype(float)).sum(axis=2)
    assert 10 * np.log10(power.max() / power[:, 30:].mean()) == pytest.approx(30.5, abs=1)
    assert np.ptp(bursts.window_start[bursts.heard[:, 0], 0]) > 50  # the time of transmission


def test_seed_draws_the_noise_and_site_seed_the_cables():
    first, again, other = (Simulator(EMPTY, seed) for seed in (1, 1, 2))
    cirs = [each.measure(TAG, np.zeros(1)).cir for each in (first, again, other)]
    assert np.array_equal(cirs[0], cirs[1])
    assert not np.array_equal(cirs[0], cirs[2])
    assert np.array_equal(first.delay_s, other.delay_s)
    fewer = Simulator(Scene(receiver_count=5)).delay_s
    assert np.array_equal(fewer, Simulator(Scene()).delay_s[:5])
    assert not np.allclose(first.delay_s, Simulator(replace(EMPTY, site_seed=1)).delay_s, atol=1e-9)


@pytest.mark.parametrize("kind", ["meander", "wander"])
def test_tags_cover_the_area_at_walking_pace(kind):
    scene = Scene(track=Track(kind, ((20, 15), (15, 8)), 2.0, 0.1, 11, 3000, 3))
    labels = Tracks(scene, 0).at(np.arange(3000))[0]
    assert np.allclose(labels.position.min(axis=0), [15, 8, 1.9], atol=0.05)
    assert np.allclose(labels.position.max(axis=0), [20, 15, 2.1], atol=0.05)
    assert set(labels.segment) == set(range(11))
    own = labels.tag == 2
    speed = np.linalg.norm(np.diff(labels.position[own], axis=0), axis=1) / np.diff(
        labels.time_s[own]
    )
    assert 0.5 < speed.mean() <= speed.max() < 2


def test_command_simulates_the_users_hall_and_writes_its_site_file(tmp_path):
    hall, out, site = (tmp_path / name for name in ("hall.toml", "out.h5", "site.toml"))
    hall.write_text(
        'name = "Halle \\"Süd\\""\nsize_m = [12, 8, 3]\nreceiver_count = 5\n'
        "[[obstacles]]\ncorners = [[1, 2, 0], [2, 3, 2]]\n[track]\nbursts = 9999\n",
        encoding="utf-8",
    )
    assert run(hall, "--out", out, "--site-out", site, "--bursts", 50, "--taps", 40).exit_code == 0
    with Recording(out) as recording:
        assert recording.site == read_site(site)
        assert (len(recording), len(recording.site.receivers), recording.site.radio.taps) == (
            50,
            5,
            40,
        )
        assert recording.site.name == 'Halle "Süd"'
    assert "--force" in run(hall, "--out", out).output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size = [1, 2, 3]", "did you mean size_m"),
        ("[track]\nheight_m = 9", "track.height_m: 9 to 9 m is not between"),
        ("[track]\narea = [[1, 1], [50, 9]]", "track.area: (50.0, 9.0, 0.0) is outside"),
        ("[faults]\nbits = 1", "faults.bits: must be from 3 to 16"),
        ("[hardware]\nlead_taps = 60", "hardware.lead_taps: must be under radio.taps"),
        ('[hardware]\npulse = "square"', "hardware.pulse: expected 'windowed' or"),
        (FULL + 'kind = "roam"', "track.area: the obstacles leave the tags no room"),
        (FULL + 'kind = "trolley"', "track.area: the obstacles leave the tags no room"),
        (
            "[radio]\nsample_rate_hz = 1e8\ntick_rate_hz = 1e13\ntaps = 8\n"
            "[track]\nrate_hz = 0.01\ntags = 1",
            "track: would last 3e+06 s",
        ),
        ("[track]\nbursts = 0", "track.bursts: 0 is not from 1"),
        ("[[obstacles]]\ncorners = [[1, 2, 0], [1, 3, 2]]", "obstacles[0].corners"),
        ("".join(f'[[receivers]]\nname = "{n}"\n' for n in "abc"), "receivers[0].position"),
    ],
)
def test_mistake_is_reported_with_its_key(tmp_path, text, message):
    (tmp_path / "hall.toml").write_text(text)
    result = run(tmp_path / "hall.toml", "--out", tmp_path / "out.h5")
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "out.h5").exists()


def test_the_plants_recordings_are_of_one_site(tmp_path):
    days = {
        "traffic": ["--unlabelled", "--site-out", tmp_path / "site.toml"],
        "survey": ["--survey"],
        "later": ["--rearranged", "--seed", 1],
    }
    for name, words in days.items():
        assert run("--plant", "--bursts", 60, "--out", tmp_path / name, *words).exit_code == 0
    site = read_site(tmp_path / "site.toml")
    assert site.z_range_m == (0, 9)
    with Recording(tmp_path / "traffic") as traffic:
        assert (traffic.site, traffic.labels.position) == (site, None)
        assert len(set(traffic.labels.tag)) == 12
    with Recording(tmp_path / "survey", site) as survey:
        assert survey.truth()[:, 2] == pytest.approx(1.2, abs=0.15)
    with Recording(tmp_path / "later") as later:
        assert later.site.receivers == site.receivers
        assert later.site.obstacles != site.obstacles


def test_a_random_site_takes_the_options(tmp_path):
    words = ("--bursts", 24, "--taps", 8, "--out", tmp_path / "out.h5")
    assert "only one of" in run("--random-site", 0, "--plant", *words).output
    assert run("--random-site", 0, *words).exit_code == 0
    with Recording(tmp_path / "out.h5") as recording:
        assert recording.site.receivers == random_plant(0).receivers
        assert recording.site.radio.taps == 8
        assert recording.labels.time_s[12] == pytest.approx(0.1)


def test_the_manuals_hall_file_has_every_key_with_its_default(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "simulate.md").read_text(encoding="utf-8")
    text = manual.split("```toml")[1].split("```")[0]
    (tmp_path / "hall.toml").write_text(text, encoding="utf-8")
    scene, default = read_scene(tmp_path / "hall.toml"), Scene()
    assert np.allclose(scene.area, default.area)
    assert replace(scene.track, area=None) == default.track
    for name in "radio", "channel", "antennas", "hardware", "faults":
        assert getattr(scene, name) == getattr(default, name)
    for table in scene.channel, scene.antennas, scene.hardware, scene.faults, scene.track:
        assert all(f"{field.name} = " in text for field in fields(table))
