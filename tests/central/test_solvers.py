import csv
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.optimize import least_squares

from cirloc_central.solvers import METHODS
from cirloc_central.solvers.solver import Solver, solve
from cirloc_deploy.cli import main
from cirloc_shared.errors import CirlocError
from cirloc_training.irls.simulation import paper_scenes, wide_scenes
from tests.support import DATA

EXACT = [method for method in METHODS if method != "irls-net-paper"]
SOLVERS = {method: Solver(method) for method in METHODS}


def room(anchors=8, epochs=200, flat=False, seed=0):
    """Anchors around a room, and exact ranges to tags at a height of 1 m."""
    rng, turn = np.random.default_rng(seed), np.arange(anchors) * 2 * np.pi / anchors
    z = np.full(anchors, 3.0) if flat else 0.3 + 3 * (np.arange(anchors) % 2)
    places = np.column_stack([10 * np.cos(turn), 8 * np.sin(turn), z])
    tag = np.column_stack([rng.uniform(-3.5, 3.5, (epochs, 2)), np.ones(epochs)])
    return places, np.linalg.norm(tag[:, None] - places, axis=2), tag


def errors(found, tag):
    return np.linalg.norm((found.position - tag)[:, :2], axis=1)


@pytest.mark.parametrize("method", EXACT)
@pytest.mark.parametrize(
    ("anchors", "height", "flat"),
    [
        (3, 1, True),
        (4, 1, True),
        (6, None, False),
        (8, None, True),
        (32, None, False),
        (50, 1, True),
    ],
)
def test_exact_ranges_give_the_tag(method, anchors, height, flat):
    places, ranges, tag = room(anchors, flat=flat)
    found = SOLVERS[method](places, ranges + 1234.5, height)
    assert errors(found, tag).max() < 0.03
    assert np.median(np.abs(found.position[:, 2] - 1)) < 0.25
    assert (found.anchors == min(anchors, 32)).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("change", ["order", "offset", "origin", "unheard anchors", "other epochs"])
def test_the_result_does_not_depend_on(method, change):
    rng, solver = np.random.default_rng(1), SOLVERS[method]
    scenes = wide_scenes(rng, 300, 3, 12)
    places, ranges, height = scenes.anchors_m, scenes.range_m, scenes.height_m
    before, shift = solver(places, ranges, height), np.zeros(3)
    if change == "order":
        order = rng.permutation(12)
        places, ranges = places[:, order], ranges[:, order]
    elif change == "offset":
        ranges = ranges + rng.uniform(-1e6, 1e6, (300, 1))
    elif change == "origin":
        shift = np.array([691_000, 5_334_000, 520])
    elif change == "unheard anchors":
        places = np.concatenate([rng.normal(0, 500, (300, 30, 3)), places], axis=1)
        ranges = np.hstack([np.full((300, 30), np.nan), ranges])
    else:
        rows = np.flatnonzero(before.anchors <= 6)
        before, places, ranges, height = before[rows], places[rows], ranges[rows], height[rows]
    after = solver(places + shift, ranges, height + shift[2])
    np.testing.assert_array_equal(after.refusal, before.refusal)
    np.testing.assert_allclose(after.position - shift, before.position, atol=2e-3)


def test_the_default_does_not_depend_on_the_heading():
    scenes, solver = wide_scenes(np.random.default_rng(2), 300, 4, 8), SOLVERS["irls-net"]
    turn = np.array([[0.6, 0.8, 0], [0.8, -0.6, 0], [0, 0, 1]])
    before = solver(scenes.anchors_m, scenes.range_m, scenes.height_m).position
    after = solver(scenes.anchors_m @ turn, scenes.range_m, scenes.height_m).position
    same = np.isclose(after, before @ turn, atol=0.01, equal_nan=True).all(axis=1)
    assert same.mean() > 0.97  # the others stop at the bounding box, which does not turn


@pytest.mark.parametrize("method", ["ls", "huber", "cauchy"])
def test_a_classical_solver_ends_where_scipy_finds_nothing_better(method):
    places, ranges, _ = room(epochs=20)
    ranges += np.random.default_rng(0).normal(0, 0.1, ranges.shape) + 2 * np.eye(8)[3]
    found = solve(places, ranges, 1, method, None if method == "ls" else 0.2)
    for position, own in zip(found.position, ranges, strict=True):

        def residuals(x, own=own):
            return np.linalg.norm(places - [x[0], x[1], 1], axis=1) + x[2] - own

        loss = method.replace("ls", "linear")
        best = least_squares(residuals, [*position[:2], 0], loss=loss, f_scale=0.2).x
        np.testing.assert_allclose(position[:2], best[:2], atol=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_nonsense_never_runs_off(method):
    rng, (places, _, _) = np.random.default_rng(0), room()
    ranges = rng.normal(size=(2000, 8)) * 10.0 ** rng.uniform(-3, 11, (2000, 1))
    found = SOLVERS[method](places, ranges)
    assert np.abs(found.position).max() < 20
    assert np.isfinite(found.radius_m).all()


def test_the_default_beats_the_classical_solvers_and_its_radius_holds():
    scenes = wide_scenes(np.random.default_rng(7), 4000, 4, 16)
    score = scenes.score(SOLVERS["irls-net"])
    for method in ("huber", "cauchy"):
        assert score["mae_m"] < 0.65 * scenes.score(SOLVERS[method])["mae_m"]
    assert 0.93 < score["within_radius"] < 0.97


@pytest.mark.skipif(not DATA.exists(), reason="the reference data is absent")
def test_the_default_beats_scipys_cauchy_fit_on_measured_ranges():
    gains = []
    for name, height, reference_m in [
        ("lund_acoustic", None, 0.154),
        ("lias_uwb", 0.97, 0.095),
        ("intel_ftm_80mhz", 1.4, 6.91),
        ("yu_rtt_library", 0, 1.98),
    ]:
        places, ranges, truth = (
            np.genfromtxt(DATA / "ranges" / name / file, delimiter=",")[1:, 1:]
            for file in ("anchors.csv", "ranges.csv", "truth.csv")
        )
        gains.append(reference_m / errors(solve(places, ranges, height), truth).mean())
    assert min(gains) > 1
    assert np.prod(gains) ** 0.25 > 1.4


def test_the_papers_network_beats_huber_on_the_papers_simulation():
    scenes = paper_scenes(np.random.default_rng(7), 4000)
    network, huber = (scenes.score(SOLVERS[method]) for method in ("irls-net-paper", "huber"))
    for key in ("mae_m", "ce95_m", "mae_3d_m", "ce95_3d_m"):
        assert network[key] < huber[key]


@pytest.mark.parametrize("method", METHODS)
def test_refusals_have_a_reason(method):
    places = [[0, 0, 3], [5, 5, 1], [10, 10, 3], [15, 15, 2], [0, 12, 3]]
    nan = np.nan
    ranges = [[nan] * 5, [5, 5, nan, nan, 9], [5, 5, 9, 15, nan], [5, 5, 9, 15, 9]]
    found = SOLVERS[method](places, ranges)
    assert found.reason == ["too few receivers"] * 2 + ["hopeless geometry", ""]
    assert np.isnan(found.position).all(axis=1).tolist() == [True, True, True, False]
    assert SOLVERS[method](places, ranges, 1).reason[1] == ""
    assert SOLVERS[method](np.ones((4, 3)), [1, 2, 3, 4]).reason == ["hopeless geometry"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((4, 2)), np.zeros((1, 4))), r"shape \[4, 2\]"),
        ((np.full((4, 3), np.nan), np.zeros((1, 4))), "NaN"),
        ((np.zeros((4, 3)), [1, 2, 3, np.inf]), "a range is beyond"),
        ((np.zeros((4, 3)), ["a"] * 4), "arrays of numbers"),
        ((np.zeros((4, 3)), np.zeros((1, 4)), [1, 2]), "height of shape"),
        ((np.zeros((4, 3)), np.zeros((1, 4)), 1, "newton"), "unknown method"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises(CirlocError, match=message):
        solve(*arguments)


ANCHORS = "anchor,x,y,z\nA,0,0,1\nB,8,0,1\nC,8,6,1\nD,0,6,1\nSpare,4,0,1\n"


def command(tmp_path, ranges, anchors=ANCHORS):
    (tmp_path / "a.csv").write_text(anchors)
    (tmp_path / "r.csv").write_text(ranges)
    a, r, out = (str(tmp_path / name) for name in ("a.csv", "r.csv", "out.csv"))
    return ["solve", a, r, "--out", out, "--height", "1"]


def test_solve_keeps_every_epoch_and_needs_no_tensorflow(tmp_path):
    words = command(
        tmp_path, "Ranges\nEpoch;d;C;B;A;Note\n007;7,5;7,5;7,5;7,5;lap 2\n;;;;;\n=x;1;;;2;\n"
    )
    script = (
        "import sys; sys.modules['tensorflow'] = None; from cirloc_deploy.cli import main; main()"
    )
    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert "located 1 of 2 epochs; too few receivers: 1" in result.stdout, result.stderr
    with (tmp_path / "out.csv").open() as file:
        first, second = csv.DictReader(file)
    assert (first["epoch"], first["z_is"], first["reason"]) == ("007", "assumed", "")
    np.testing.assert_allclose([float(first[axis]) for axis in "xyz"], [4, 3, 1], atol=0.01)
    assert (second["epoch"], second["x"], second["reason"]) == ("'=x", "", "too few receivers")


@pytest.mark.parametrize(
    ("ranges", "anchors", "message"),
    [
        ("epoch,A,B,Spar\n0,1,2,3\n", ANCHORS, "row 1, column 'Spar'"),
        ("epoch,A,B,C\n0,1,2,3\n1,1,far,3\n", ANCHORS, "row 3, column 'B': 'far'"),
        ("epoch,A,B,C\n0,1,2,3,4\n", ANCHORS, "row 2: has 5 cells"),
        ("epoch,A,B,C\n", ANCHORS, "no rows"),
        ("epoch,A,B,C\n0,1,2,3\n", ANCHORS + "a,1,1,1\n", "row 7, column 'anchor'"),
        ("epoch,A,B,C\n0,1,2,3\n", ANCHORS + "E,1,,1\n", "row 7, column 'y'"),
    ],
)
def test_a_mistake_in_a_file_is_named_and_nothing_is_written(tmp_path, ranges, anchors, message):
    result = CliRunner().invoke(main, command(tmp_path, ranges, anchors))
    assert result.exit_code == 1
    assert message in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "r.csv"]
