import numpy as np
import pytest
from scipy.optimize import least_squares

from cirloc_shared.columns import TOO_FEW, UNLIKE_SURVEY, Fixes
from cirloc_training.calibration import ranges_m
from cirloc_training.evaluation.classical import inflection_taps, levenberg_marquardt
from cirloc_training.evaluation.filters import kalman_filter, median_filter
from cirloc_training.evaluation.metrics import errors_m, score
from cirloc_training.ranges import Ranges
from cirloc_training.simulator import Scene

RECEIVERS = Scene(receiver_count=7).site.positions


def fixes_at(position, radius_m=1.0):
    count = len(position)
    return Fixes.without_links(
        np.float32(position),
        np.full(count, radius_m, np.float32),
        np.zeros(count, np.float32),
        np.zeros(count, np.uint8),
    )


def measured(position, sigma_m, seed=0):
    random = np.random.default_rng(seed)
    exact = ranges_m(position, RECEIVERS) + random.uniform(-50, 50, (len(position), 1))
    return exact + random.normal(0, sigma_m, exact.shape)


@pytest.mark.parametrize("echo", [0, 2])
def test_inflection_point_is_the_first_edges_steepest(echo):
    """sinc(x) is steepest at x = -0.6626, also before a stronger echo."""
    peak = np.linspace(12, 13, 17)[:, None]
    taps = np.sinc(0.5 * (np.arange(90) - peak)) + 1j * echo * np.exp(
        -((np.arange(90) - 30) ** 2) / 4
    )
    found = inflection_taps(np.stack([taps.real, taps.imag], axis=2).astype(np.float32))
    assert np.allclose(found, peak[:, 0] - 0.6626 / 0.5, atol=0.08)


@pytest.mark.parametrize("height_m", [1.5, None])
def test_levenberg_marquardt_recovers_exact_positions(height_m):
    position = np.random.default_rng(1).uniform([5, 5, 1.5], [35, 20, 1.5], (50, 3))
    range_m = measured(position, 0)
    range_m[::2, 0] = range_m[0, 2:] = np.nan
    fixes = levenberg_marquardt(Ranges.from_dense(range_m), RECEIVERS, height_m)
    assert fixes.refusal[0] == TOO_FEW
    assert np.allclose(fixes.position[1:], position[1:], atol=0.01)


@pytest.mark.parametrize("height_m", [1.5, None])
def test_levenberg_marquardt_does_not_run_off_after_late_arrivals(height_m):
    rng = np.random.default_rng(2)
    range_m = measured(rng.uniform([0, 0, 1.5], [40, 25, 1.5], (300, 3)), 0)
    range_m *= rng.uniform(1, 2, range_m.shape)
    position = levenberg_marquardt(Ranges.from_dense(range_m), RECEIVERS, height_m).position
    assert (position >= RECEIVERS.min(axis=0) - 5.001).all()
    assert (position <= RECEIVERS.max(axis=0) + 5.001).all()


def test_levenberg_marquardt_keeps_the_best_reference_as_scipy_finds_it():
    range_m = measured(np.tile([17.0, 9.0, 1.5], (4, 1)), 1.0)
    for row, found in zip(
        range_m,
        levenberg_marquardt(Ranges.from_dense(range_m), RECEIVERS, 1.5).position,
        strict=True,
    ):

        def tdoa(xy, reference, row=row):
            residual = row - np.linalg.norm(RECEIVERS - [*xy, 1.5], axis=1)
            return residual - residual[reference]

        fits = [least_squares(tdoa, [20, 12], method="lm", args=(i,)) for i in range(7)]
        assert np.allclose(found[:2], min(fits, key=lambda fit: fit.cost).x, atol=0.002)


@pytest.mark.parametrize("height_m", [1.5, None])
def test_kalman_filter_follows_accelerating_tags_through_outliers_and_a_gap(height_m):
    time_s, tag = np.arange(1200) / 200, np.arange(1200, dtype=np.uint32) % 2
    position = np.column_stack([10 + 0.4 * time_s**2, 8 + 9 * tag, np.full(1200, 1.5)])
    position[800:, 1] += 4  # both reappear elsewhere
    range_m, time_s = measured(position, 0.5), time_s + 5 * (time_s >= 4)
    single = score(
        levenberg_marquardt(Ranges.from_dense(range_m), RECEIVERS, height_m), position
    ).mae_m
    range_m[5::7, 3] += 12
    range_m[100, 1:] = np.nan
    fixes = kalman_filter(Ranges.from_dense(range_m), tag, time_s, RECEIVERS, height_m, 0.5)
    assert np.flatnonzero(~fixes.located).tolist() == [100]
    assert score(fixes, position).mae_m < single / 2.5


def test_median_filter_removes_spikes_within_each_tag():
    time_s, tag = np.arange(60) / 50, np.arange(60, dtype=np.uint32) % 2
    truth = np.column_stack([time_s, 20.0 * tag, np.zeros(60)])
    fixes = fixes_at(truth)
    fixes.position[[10, 31], 1] += 8
    fixes.position[40], fixes.refusal[40] = np.nan, UNLIKE_SURVEY
    errors = errors_m(median_filter(fixes, tag, time_s, 5), truth)
    assert np.isnan(errors[40])
    assert np.nanmax(errors) < 1e-6


def test_metrics_follow_their_definitions():
    position = np.array([[0.3, 0.4, 2], [0, 0.1, 2], [0.9, 0, 2], [3, 4, 2], [np.nan] * 3])
    fixes = fixes_at(position, 0.2)
    fixes.refusal[4] = TOO_FEW
    m = score(fixes, np.zeros((5, 3)))
    found = m.located, m.mae_m, m.cep_m, m.ce95_m, m.z_mae_m, m.radius_coverage, m.confident_wrong
    assert found == pytest.approx((0.8, 1.625, 0.7, 4.385, 2, 0.25, 0.2))
    assert score(fixes[4:], np.zeros((1, 3))).mae_m is None
