import numpy as np
import pytest

from cirloc_shared import geometry


@pytest.mark.parametrize("unknowns", [2, 3, 4])
def test_the_step_is_that_of_the_full_normal_equations(unknowns):
    rng = np.random.default_rng(unknowns)
    slopes, residual = rng.normal(size=(unknowns, 9)), rng.normal(size=9) + 50
    weight, damping = rng.dirichlet(np.ones(9)), rng.uniform(0.01, 0.1, unknowns)
    step = geometry.least_squares(np, slopes, residual, weight, damping)

    design = np.column_stack([*slopes, np.ones(9)])
    inverse = np.linalg.inv(design.T * weight @ design + np.diag([*damping, 0]))
    expected = inverse @ (design.T * weight) @ residual
    np.testing.assert_allclose(np.ravel(step.move), expected[:-1], atol=1e-8)
    np.testing.assert_allclose(step.variance, inverse[0, 0] + inverse[1, 1])
    hat = design @ inverse @ (design.T * weight)
    np.testing.assert_allclose(step.leverage(np, weight), np.diag(hat))


@pytest.mark.parametrize("dims", [2, 3])
def test_steps_reach_the_tag_and_ignore_an_anchor_of_no_weight(dims):
    rng = np.random.default_rng(0)
    anchors, tag = rng.uniform(0, 10, (8, 3)), rng.uniform(3, 7, (20, 3))
    range_m = np.linalg.norm(tag[:, None] - anchors, axis=2) + rng.normal(0, 100, (20, 1))
    weight, position = np.ones((20, 8)), tag + np.array([1, -1, dims - 2])
    range_m[:, 0], weight[:, 0] = 1e3, 0
    for _ in range(8):
        position, _ = geometry.gauss_newton(np, position, anchors, range_m, weight, dims)
    np.testing.assert_allclose(position, tag, atol=1e-6)
    assert np.abs(geometry.residuals(np, position, anchors, range_m, weight)[:, 1:]).max() < 1e-6
