"""`cirloc train` on ordinary traffic, and on one area after another."""

from dataclasses import replace

import numpy as np
import pytest

from cirloc_deploy.split import split_model
from cirloc_shared.bundle import Bundle
from cirloc_training import fit
from cirloc_training.links import shipped, teaching
from cirloc_training.links.checks import Scores, covered_share
from cirloc_training.links.first_day import first_day
from cirloc_training.locate import Chain
from cirloc_training.settings import Settings
from cirloc_training.simulator import simulate, trolley_survey
from cirloc_training.train import train
from tests.plants import PLANT, scored, traffic, walks, with_track
from tests.support import succeed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("self-teaching")
    traffic(folder / "traffic.h5", with_track(PLANT, bursts=10_000, tags=24, rate_hz=5))
    first_day(folder / "traffic.h5", folder / "first-day")
    walks(folder / "walks.h5")
    return folder


@pytest.fixture(scope="module")
def first(folder):
    return Chain(Bundle.read(folder / "first-day"))


def test_traffic_alone_improves_on_the_first_day_and_says_so_honestly(folder, first):
    model = train([folder / "traffic.h5"], folder / "model", Settings(steps=750))
    report = split_model(folder / "model", folder / "bundle")
    metrics = scored(Chain(Bundle.read(folder / "bundle")), folder / "walks.h5")
    assert (model.card.steps, report.surveyed) == (750, False)
    assert metrics.mae_m < 0.93 * scored(first, folder / "walks.h5").mae_m
    assert metrics.located >= 0.995 and metrics.radius_coverage >= 0.92
    assert model.manifest.accuracy_m["traffic"] == pytest.approx(metrics.mae_m, rel=1 / 3)


def test_parked_tags_leave_the_model_as_it_was(folder, first, tmp_path):
    parked = traffic(tmp_path / "parked.h5", with_track(PLANT, speed_m_per_s=0.001, tags=4))
    said = succeed("cirloc", "train", parked, "--out", tmp_path / "model")
    assert "kept the shipped model" in said
    split_model(tmp_path / "model", tmp_path / "bundle")
    after = scored(Chain(Bundle.read(tmp_path / "bundle")), folder / "walks.h5")
    assert after.mae_m < 1.1 * scored(first, folder / "walks.h5").mae_m


def test_one_aisle_does_not_cover_the_floor_and_roaming_tags_do():
    receivers, along = PLANT.site.positions, np.linspace(2, 43, 500)
    aisle = np.column_stack([along, np.full(500, 15), np.ones(500)])
    everywhere = np.random.default_rng(0).uniform((1, 1, 1), (44, 29, 1), (500, 3))
    assert covered_share(receivers, aisle) < 0.35 < 0.9 < covered_share(receivers, everywhere)


def test_a_model_must_be_better_by_every_check_that_there_is():
    earlier = Scores(0.3, 1.0, 0.4)
    assert Scores(0.2, 0.9, 0.5).beat(earlier) and Scores(None, 0.9, None).beat(earlier)
    assert Scores(None, 1.02, None, 0.9).beat(earlier)
    assert not Scores(None, 1.5, None, 0.01).beat(earlier)
    assert not Scores(0.2, 1.1, 0.3).beat(earlier) and not Scores(0.3, None, None).beat(earlier)


def test_a_run_resumes_between_rounds_and_a_worse_result_is_dropped(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(teaching, "ROUND_STEPS", 1)  # the traffic's size then sets it, to about 100
    monkeypatch.setattr(Scores, "beat", lambda *_: False)
    monkeypatch.setattr(fit, "CHECKPOINT_S", -1)
    monkeypatch.setattr(fit, "CHECKPOINT_SHARE", 1e9)
    batches, mixed_batch = [], teaching.mixed_batch

    def counted(*args):
        batches.append(mixed_batch(*args))
        if len(batches) == 115:
            raise KeyboardInterrupt
        return batches[-1]

    monkeypatch.setattr(teaching, "mixed_batch", counted)
    with pytest.raises(KeyboardInterrupt):
        train([folder / "traffic.h5"], tmp_path / "model", Settings(steps=115))
    model = train([folder / "traffic.h5"], tmp_path / "model", Settings(steps=115))
    assert 115 < len(batches) < 140
    assert np.allclose(batches[-1]["truth"], batches[114]["truth"], atol=1e-3)
    assert (model.card.steps, model.card.planned_steps) == (0, 115)
    weights = model.network.named_weights()
    with np.load(shipped.FOLDER / shipped.WEIGHTS) as before:
        assert all(np.array_equal(weights[name], before[name]) for name in before)


def test_a_survey_of_one_area_after_another_leaves_no_place_blind(folder, first, tmp_path):
    def survey(name, area):
        scene = trolley_survey(PLANT, bursts=2500)
        simulate(replace(scene, track=replace(scene.track, area=area, segments=7)), name)
        return name

    def west(truth):
        return truth[:, 0] < 15

    def east(truth):
        return truth[:, 0] > 30

    west_path = survey(tmp_path / "west.h5", ((1, 1), (14, 29)))
    one = train([west_path], tmp_path / "one", Settings(steps=400))
    east_path = survey(tmp_path / "east.h5", ((31, 1), (44, 29)))
    two = train([east_path], tmp_path / "two", Settings(steps=400, start_from=tmp_path / "one"))

    def error_m(locator, keep):
        metrics = scored(locator, folder / "walks.h5", keep)
        assert metrics.located >= 0.99 and metrics.z_radius_coverage > 0.85
        return metrics.mae_m

    assert error_m(one, west) < error_m(first, west)
    assert error_m(one, east) < 1.05 * error_m(first, east)
    assert error_m(two, east) < error_m(one, east)
    assert error_m(two, west) < 1.05 * error_m(one, west)
