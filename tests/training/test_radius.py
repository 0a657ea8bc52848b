"""The default model on bursts that are unlike its survey."""

from dataclasses import replace

import numpy as np
import pytest

from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import TOO_FEW
from cirloc_shared.recording import Measurements, Recording
from cirloc_shared.site import Radio
from cirloc_training.evaluation.metrics import errors_m, score
from cirloc_training.links.first_day import first_day
from cirloc_training.locate import Chain
from cirloc_training.simulator import Antennas, Simulator, Track
from cirloc_training.splits import held_out
from tests.plants import PLANT, scored, traffic, walks
from tests.support import HOLDOUT, SCENE
from tests.surveys import changed

MOST_WRONG = 0.005
"""Of 900 spoiled bursts. No two trainings are alike, and the worst burst may come near to wrong."""


@pytest.fixture(scope="module")
def chain(bundle):
    return Chain(Bundle.read(bundle))


@pytest.fixture(scope="module")
def held(recording):
    with Recording(recording) as source:
        rows = held_out(source, HOLDOUT)
        return Measurements.concatenate([c for _, c in source.chunks(rows)]), source.truth()[rows]


def one_receiver(bursts):
    """[burst, receiver], true for each receiver in turn."""
    count, receivers = bursts.heard.shape
    return np.arange(count)[:, None] % receivers == np.arange(receivers)


def test_held_out_bursts_lie_within_their_radius(chain, held):
    """The radius is meant for any tag, so it holds nearly all bursts of the survey's own."""
    metrics = score(chain(held[0]), held[1])
    assert metrics.located >= 0.99
    assert metrics.mae_m < 0.25
    assert metrics.radius_coverage > 0.92
    assert metrics.radius_m < 2 * metrics.ce95_m


def test_the_radius_is_neither_narrow_nor_wide_for_tags_that_are_worn_or_carried(chain):
    track = Track("roam", SCENE.track.area, 1.4, 0.6, bursts=1200, tags=60, rate_hz=0.2)
    antennas = Antennas(tag_pattern_db=2, tilt_deg=10, tag_power_db=2)
    scene = replace(SCENE, antennas=antennas, track=replace(track, worn_share=0.5))
    bursts, labels = zip(*Simulator(scene, 1).chunks(), strict=True)
    fixes = chain(Measurements.concatenate(bursts))
    error_m = errors_m(fixes, np.concatenate([each.position for each in labels]))
    assert fixes.located.mean() > 0.99
    assert 0.65 < np.nanquantile(error_m / fixes.radius_m, 0.95) < 1.2


def test_the_radius_is_neither_narrow_nor_wide_for_uwb(tmp_path):
    scene = replace(PLANT, radio=Radio(998.4e6, 63.8976e9, 32, 40, 6489.6e6, 499.2e6))
    first_day(traffic(tmp_path / "traffic.h5", scene), tmp_path / "bundle")
    metrics = scored(Chain(Bundle.read(tmp_path / "bundle")), walks(tmp_path / "walks.h5", scene))
    assert 0.92 < metrics.radius_coverage < 0.985
    assert metrics.confident_wrong <= MOST_WRONG


def test_a_tag_outside_the_area_is_not_confidently_wrong(chain):
    rng = np.random.default_rng(0)
    truth = rng.uniform((11, 3, 1.5), (28, 20, 1.5), (2000, 3))
    fixes = chain(Simulator(SCENE, 1).measure(truth, np.arange(2000.0)))
    assert score(fixes, truth).confident_wrong <= 0.001
    assert fixes.located.mean() > 0.995


def test_noise_is_refused(chain, held):
    noise = np.random.default_rng(0).normal(size=held[0].cir.shape).astype(np.float32)
    assert (chain(changed(held[0], cir=noise)).refusal == TOO_FEW).mean() > 0.995


@pytest.mark.parametrize("ticks", [-10, -1, 1, 3, 500])
def test_a_receiver_with_wrong_timing_is_not_believed(chain, held, ticks):
    bursts, truth = held
    late = changed(bursts, window_start=bursts.window_start + ticks * one_receiver(bursts))
    metrics = score(chain(late), truth)
    assert metrics.confident_wrong <= MOST_WRONG
    assert metrics.located > 0.5


def test_wrong_times_at_all_receivers_widen_the_radius(chain, held):
    bursts, truth = held
    ticks = np.random.default_rng(0).integers(-8, 9, bursts.heard.shape)
    metrics = score(chain(changed(bursts, window_start=bursts.window_start + ticks)), truth)
    assert metrics.confident_wrong < 0.03


@pytest.mark.parametrize("level", [0.1, 0.3, 0.6])
def test_clipped_windows_are_not_confidently_wrong(chain, held, level):
    bursts, truth = held
    limit = level * np.abs(bursts.cir).max(axis=(2, 3), keepdims=True)
    clipped = changed(bursts, cir=bursts.cir.clip(-limit, limit).astype(np.float32))
    assert (score(chain(clipped), truth).confident_wrong or 0) <= MOST_WRONG


def test_a_tags_power_changes_no_position(chain, held):
    quieter = chain(changed(held[0], cir=held[0].cir * np.float32(10**-0.5)))
    assert np.nanmean(np.abs(quieter.position - chain(held[0]).position)) < 0.01


def test_a_receivers_gain_costs_little(chain, held):
    bursts, truth = held
    gain = np.where(one_receiver(bursts), np.float32(10**-0.5), np.float32(1))
    quieter = chain(changed(bursts, cir=bursts.cir * gain[..., None, None]))
    assert score(quieter, truth).mae_m < 1.15 * score(chain(bursts), truth).mae_m
