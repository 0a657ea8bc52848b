from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import resample_poly

from cirloc_shared.recording import Measurements
from cirloc_training.centralized.image import correlation_image
from cirloc_training.centralized.table import DESIGNS
from cirloc_training.evaluation.evaluate import evaluate
from cirloc_training.settings import Settings
from cirloc_training.simulator import Scene, Track, simulate
from cirloc_training.train import train
from tests.support import refusal

RADIO = Scene().radio
TAP_S = 1 / RADIO.sample_rate_hz
TABLE_3 = {
    "googlenet": 6_894_976,
    "g-re": 7_422_336,
    "g-re-nop": 8_778_112,
    "smallnet": 2_113_664,
    "smallnet-re": 11_938_944,
    "vgg-16": 39_883_904,
    "vgg-19": 45_192_320,
    "alexnet": 34_535_104,
}


def burst(starts, heard=(True,) * 5):
    cir = np.random.default_rng(0).normal(0, 100, (1, 5, 60, 2)).astype(np.float32)
    return Measurements.from_dense(cir, 10**15 + np.array([starts]), np.array([heard]))


def test_image_equals_resampling_by_a_hundred_shifting_and_decimating():
    measurements = burst([0, -7, 0, 12, 3])
    offsets = np.array([0, 0.25, 0, -0.37, 4.9])
    image = correlation_image(measurements, RADIO, offsets * TAP_S)[0]
    # The windows start at 0, -7.25, 0, 12.37 and -1.9 taps, of which the median is 0.
    columns, hundredths = [30, 22, 30, 42, 28], [0, 75, 0, 37, 10]
    padded = np.pad(measurements.cir[0], [(0, 0), (1, 0), (0, 0)])
    fine = resample_poly(padded, 100, 1, axis=1, window=("kaiser", 5.0))
    size = np.abs(
        [row[100 - shift :: 100][:60] for row, shift in zip(fine, hundredths, strict=True)]
    )
    size -= size.min(axis=(0, 1))
    expected = np.zeros((5, 120, 2))
    for row, column, values in zip(expected, columns, size / size.max(axis=(0, 1)), strict=True):
        row[column : column + 60] = values
    assert np.allclose(image, expected, atol=1e-3)


def test_ablations_keep_only_the_timing_or_only_the_cirs():
    heard, none = (True, True, True, True, False), np.zeros(5)
    timing = correlation_image(burst([0, 0, -40, 900, 5], heard), RADIO, none, "timing")[0, ..., 0]
    assert timing.sum(axis=1).tolist() == [60, 60, 50, 0, 0]
    assert timing[0, 30:90].all()
    early, late = (
        correlation_image(burst([0, t, 0, 0, 0], heard), RADIO, none, "stacked") for t in (0, 9)
    )
    assert early.shape == (1, 5, 60, 2)
    assert np.array_equal(early, late)
    assert (early[0, :4].min(), early.max(), early[0, 4].any()) == (0, 1, False)


@pytest.mark.parametrize("kind", ["padded", "timing", "stacked"])
def test_burst_that_nobody_heard_is_blank(kind):
    assert not correlation_image(burst([0] * 5, (False,) * 5), RADIO, np.zeros(5), kind).any()


@pytest.mark.parametrize("name", TABLE_3)
def test_network_has_the_papers_number_of_weights(name):
    import keras

    from cirloc_training.centralized.networks import build

    with keras.StatelessScope(initialize_variables=False):  # shapes alone, and no memory
        network = build(DESIGNS[name].blocks, (12, 120, 2), 2)
    weights = sum(np.prod(kernel.shape) for kernel in network.weights if kernel.ndim > 1)
    assert weights == pytest.approx(TABLE_3[name], abs=2e6 if name == "alexnet" else 0)
    assert network.output_shape == (None, 3 if name.startswith("g") else 1, 2)


def test_smallnet_learns_and_cannot_be_split(tmp_path):
    recording, model = tmp_path / "survey.h5", tmp_path / "model"
    radio = replace(RADIO, taps=32)
    simulate(Scene(radio=radio, receiver_count=4, track=Track(bursts=1500, segments=7)), recording)
    train([recording], model, Settings("smallnet", holdout="random", steps=150))
    evaluation = evaluate([model], recording, "random")
    guess_m = np.linalg.norm(evaluation.truth - evaluation.truth.mean(axis=0), axis=1).mean()
    assert evaluation.results[0].metrics.mae_m < guess_m / 2
    assert "cannot be cut" in refusal("split-model", model, "--out", tmp_path / "bundle")
