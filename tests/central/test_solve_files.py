"""`cirloc solve` on whole files, as people have them."""

import csv

import numpy as np
import pytest
from click.testing import CliRunner

from cirloc_central.solvers.pooled import PooledSolver
from cirloc_central.solvers.solver import Solver
from cirloc_deploy.cli import main
from tests.benchmarks.solve import HEIGHTS_M, measured_errors
from tests.range_sites import KINDS, range_site
from tests.support import DATA

ANCHORS = np.array([[0, 0, 3], [8, 0, 3], [8, 6, 3], [0, 6, 3], [4, 0, 2.5], [4, 6, 2.5]])
TAG = np.column_stack([np.random.default_rng(0).uniform(1, (7, 5), (40, 2)), np.full(40, 1.2)])
NAMES = [f"A{i}" for i in range(32)]
HEIGHT = "--height", "1.2"


def distances(tag=TAG, anchors=ANCHORS):
    return np.linalg.norm(np.array(tag)[:, None] - anchors, axis=2).round(3)


def text(header, rows):
    lines = [header, *rows]
    return "".join(",".join(map(str, line)).replace("nan", "") + "\n" for line in lines)


def anchor_text(anchors=ANCHORS, axes="xyz"):
    rows = [[name, *place[: len(axes)]] for name, place in zip(NAMES, anchors, strict=False)]
    return text(["anchor", *axes], rows)


def wide(values, suffix=""):
    return text([name + suffix for name in NAMES[: values.shape[1]]], values)


class Run:
    def __init__(self, folder, ranges, *options, anchors=None):
        (folder / "a.csv").write_text(anchors or anchor_text())
        (folder / "r.csv").write_text(ranges)
        a, r, out = (folder / name for name in ("a.csv", "r.csv", "out.csv"))
        out.unlink(missing_ok=True)
        words = ["solve", str(a), str(r), "--out", str(out), *options]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        self.said, self.refused = result.stderr, result.exit_code == 1
        assert self.refused != out.exists()
        self.rows = [] if self.refused else list(csv.DictReader(out.read_text().splitlines()))

    def column(self, name):
        return np.array([float(row[name] or "nan") for row in self.rows])

    @property
    def position(self):
        assert not self.refused, self.said
        return np.column_stack([self.column(axis) for axis in "xyz"])


@pytest.mark.parametrize(("unit", "per_m"), [("mm", 1000), ("cm", 100), ("ft", 1 / 0.3048)])
def test_a_wrong_unit_is_named_and_a_stated_one_is_used(tmp_path, unit, per_m):
    ranges, anchors = distances() * per_m, ANCHORS * per_m
    ranges[::3, 2] = 0
    assert f"give --unit {unit}" in Run(tmp_path, wide(ranges), *HEIGHT).said
    scaled = anchor_text(anchors)
    said = Run(tmp_path, wide(distances()), *HEIGHT, anchors=scaled).said
    assert f"give --anchor-unit {unit}" in said
    stated = anchor_text(anchors, [f"{axis}_{unit}" for axis in "xyz"])
    for run in (
        Run(tmp_path, wide(ranges), *HEIGHT, "--unit", unit),
        Run(tmp_path, wide(distances()), *HEIGHT, "--anchor-unit", unit, anchors=scaled),
        Run(tmp_path, wide(ranges, f" ({unit})"), *HEIGHT, anchors=stated),
    ):
        np.testing.assert_allclose(run.position, TAG, atol=0.03)


def test_millimetres_are_noticed_with_no_anchor_to_spare_and_in_both_files(tmp_path):
    ranges = (distances() * 1000).round()
    assert "give --unit" in Run(tmp_path, wide(ranges[:, :3]), *HEIGHT).said
    assert "--anchor-unit" in Run(tmp_path, wide(ranges), anchors=anchor_text(ANCHORS * 1000)).said


@pytest.mark.parametrize("marker", [0, -1, -200, 100, 65.535, 9999])
@pytest.mark.parametrize("epochs", [3, 40])
def test_a_constant_for_not_heard_is_like_an_empty_cell(tmp_path, marker, epochs):
    ranges = distances()[:epochs]
    ranges[::3, :2] = ranges[1::9, :4] = ranges[2::9] = np.nan
    clean = Run(tmp_path, wide(ranges).replace(",,,,,\n", "NA,,,,,\n"), *HEIGHT)
    run = Run(tmp_path, wide(np.nan_to_num(ranges, nan=marker)), *HEIGHT)
    assert f"{marker} fits no position, so its {np.isnan(ranges).sum()} cells" in run.said
    assert run.rows == clean.rows
    assert [row["reason"] for row in run.rows[:3]] == ["", *["too few receivers"] * 2]


@pytest.mark.parametrize("marker", [0, 9999])
def test_a_constant_is_found_where_too_few_ranges_remain_to_test_it(tmp_path, marker):
    ranges = distances()[:, :4]
    ranges[::4, 1] = marker
    run = Run(tmp_path, wide(ranges))
    assert np.isnan(run.column("x")).tolist() == (ranges[:, 1] == marker).tolist()


@pytest.mark.parametrize("anchors", [3, 4, 6])
@pytest.mark.parametrize("kind", ["to one anchor", "to the first arrival", "a parked tag"])
def test_values_that_repeat_with_good_reason_stay(tmp_path, kind, anchors):
    tag = np.tile(TAG[0], (40, 1)) if kind == "a parked tag" else TAG
    ranges = distances(tag)[:, :anchors]
    if kind != "a parked tag":
        ranges -= ranges[:, :1] if kind == "to one anchor" else ranges.min(axis=1, keepdims=True)
    run = Run(tmp_path, wide(ranges), *HEIGHT)
    assert not run.said
    np.testing.assert_allclose(run.position, tag, atol=0.05)


def test_a_tag_parked_in_the_middle_is_no_wrong_unit(tmp_path):
    tag = np.tile([4, 3, 1.2], (5, 1))
    ranges = distances(tag)[:, :4] + [0.03, 0, -0.04, -0.02]
    np.testing.assert_allclose(Run(tmp_path, wide(ranges), *HEIGHT).position, tag, atol=0.1)


def test_a_dead_anchors_zeros_are_no_reference(tmp_path):
    ranges = distances()
    ranges[:, 0] = 0
    run = Run(tmp_path, wide(ranges), *HEIGHT)
    assert set(run.column("anchors")) == {5}
    np.testing.assert_allclose(run.position, TAG, atol=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_poor_ranges_are_neither_a_wrong_unit_nor_a_constant(tmp_path, kind):
    site = range_site(kind, 100)
    ranges = (site.range_m - np.nanmin(site.range_m, axis=1, keepdims=True)).round(2)
    assert not Run(tmp_path, wide(ranges), *HEIGHT, anchors=anchor_text(site.anchors_m)).said


@pytest.mark.parametrize("options", [(), ("--height", "0")])
def test_anchors_without_z_lie_in_the_tags_plane(tmp_path, options):
    flat = [1, 1, 0]
    ranges = wide(distances(TAG * flat, ANCHORS * flat))
    run = Run(tmp_path, ranges, *options, anchors=anchor_text(axes="xy"))
    np.testing.assert_allclose(run.position, TAG * flat, atol=0.03)


def test_a_tag_may_be_above_level_anchors(tmp_path):
    floor = ANCHORS * [1, 1, 0] + [0, 0, 0.1]
    ranges, anchors = wide(distances(TAG, floor)), anchor_text(floor)
    assert "--above" in Run(tmp_path, ranges, anchors=anchors).said
    for options in (["--above"], ["--above", *HEIGHT]):
        run = Run(tmp_path, ranges, *options, anchors=anchors)
        assert np.median(np.abs(run.position - TAG), axis=0).max() < 0.05


def test_a_time_column_is_copied(tmp_path):
    rows = [[f"{i / 10:.2f}", *ranges] for i, ranges in enumerate(distances())]
    run = Run(tmp_path, text(["Time S", *NAMES[:6]], rows), *HEIGHT)
    assert (run.rows[3]["epoch"], run.rows[3]["time_s"]) == ("3", "0.30")
    np.testing.assert_allclose(run.position, TAG, atol=0.03)


@pytest.mark.parametrize("order", ["by time", "by anchor", "in turn"])
def test_a_row_for_each_range_gives_the_same_positions(tmp_path, order):
    ranges = distances()
    ranges[::5, 0] = ranges[::7, 5] = np.nan
    rows = [
        [
            epoch // 2 + anchor / 100 * (order == "in turn"),
            "pq"[epoch % 2],
            NAMES[anchor],
            value,
            -80,
        ]
        for (epoch, anchor), value in np.ndenumerate(ranges)
        if not np.isnan(value)
    ]
    expected = Run(tmp_path, wide(ranges), *HEIGHT)
    rows[1][1] = "P"
    if order == "by anchor":
        rows.sort(key=lambda row: row[2])
    run = Run(tmp_path, text(["time", "tag", "anchor", "range", "rssi"], rows), *HEIGHT)
    epoch = [2 * int(float(row["time"])) + "pq".index(row["tag"].lower()) for row in run.rows]
    assert sorted(epoch) == list(range(40))
    np.testing.assert_allclose(run.position, expected.position[epoch], atol=0.001)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ("DIST,3,AN0,A0,0,0,3,3.4,AN1,A1,8,0,3,5.6,AN2,A2,8,6,3,7.7\n" * 2, "has no header"),
        ("5.1,4.2,3.3,6.4\n5.2,4.1,3.4,6.3\n", "has no header"),
        ("anchor,range\nA0,5\n", "needs a column 'epoch' or 'time'"),
        ("epoch,anchor,range\n1,A0,5\n1,A9x,5\n", "row 3, column 'anchor': 'A9x' is unknown"),
        ("epoch,anchor,range\n1,A0,5\n1,A0,6\n", "several tags need a column 'tag'"),
        ("epoch,anchor,range\n1,A0,5\n,A1,6\n", "row 3, column 'epoch': '' is empty"),
    ],
)
def test_a_layout_that_cannot_be_read_is_named(tmp_path, ranges, message):
    assert message in Run(tmp_path, ranges).said


def test_a_tag_outside_a_small_array_stays_outside(tmp_path):
    square = np.array([[0, 0, 1.2], [1, 0, 1.2], [1, 1, 1.2], [0, 1, 1.2]])
    tag = np.array([[3.5, 2, 1.2], [-2, 4, 1.2], [5, -2, 1.2], [12, 5, 1.2]])
    run = Run(tmp_path, wide(distances(tag, square)), *HEIGHT, anchors=anchor_text(square))
    error = np.linalg.norm(run.position - tag, axis=1)
    assert error[:3].max() < 0.3
    assert (error < run.column("radius_m")).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_file_errs_no_more_than_scipys_cauchy_fit_and_its_radius_holds(kind):
    site = range_site(kind, 100, epochs=80)
    found = PooledSolver(Solver(), site.anchors_m, site.range_m, 1.2)(site.range_m)
    error = site.errors_m(found.position)
    reference = site.errors_m(site.scipy_cauchy(1 if kind == "wi-fi office" else 0.1))
    assert error.mean() < 1.05 * reference.mean()
    assert np.mean(error < found.radius_m) > 0.9
    if kind != "small array":
        alone = Solver()(site.anchors_m, site.range_m, 1.2)
        assert np.median(found.radius_m / alone.radius_m) < 1.25


@pytest.mark.skipif(not DATA.exists(), reason="the reference data is absent")
def test_the_radius_holds_on_measured_uwb_and_wifi_ranges(tmp_path):
    within, scipy_m = [], {"lias_uwb": 0.095, "intel_ftm_80mhz": 6.91, "yu_rtt_library": 1.98}
    for name, reference_m in scipy_m.items():
        error, radius = measured_errors(DATA / "ranges" / name, HEIGHTS_M[name], tmp_path / "o.csv")
        assert error.mean() < reference_m
        within.append(np.mean(error <= radius))
    assert min(within) > 0.9
    assert 0.93 < np.mean(within) < 0.98
