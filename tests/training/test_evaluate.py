"""`cirloc locate` and `cirloc evaluate`, on the suite's trained model and bundle."""

import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from cirloc_central.locating.fusion import Fuser
from cirloc_deploy.cli import main
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Fixes
from cirloc_shared.recording import Recording
from cirloc_training.evaluation.metrics import score
from cirloc_training.locate import Chain
from cirloc_training.simulator import Scene, Track, simulate
from tests.support import HOLDOUT

TRACKED = ["tracked_x", "tracked_y", "tracked_z", "tracked_radius_m"]


def cirloc(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def evaluate(*words):
    result = cirloc("evaluate", *words, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def labels(recording):
    with Recording(recording) as opened:
        return opened.labels


def test_locate_and_evaluate_agree(bundle, recording, labels, tmp_path):
    result = cirloc("locate", bundle, recording, "--out", tmp_path / "p.csv", "--holdout", HOLDOUT)
    assert "916 of 916 bursts located" in result.stdout
    table = pd.read_csv(tmp_path / "p.csv")
    assert table.burst.tolist() == np.flatnonzero(np.isin(labels.segment, [2, 6])).tolist()
    errors = np.hypot(*(table[["x", "y"]].to_numpy() - labels.position[table.burst, :2]).T)
    found = evaluate(bundle, recording, "--holdout", HOLDOUT)
    assert found["mae_m"] == pytest.approx(np.nanmean(errors), abs=1e-3)
    assert found["mae_m"] < 0.5
    assert (found["bursts"], found["trained_on_bursts"]) == (len(table), 0)


def located(bundle, recording, tmp_path):
    cirloc("locate", bundle, recording, "--out", tmp_path / "p.csv", "--force")
    return pd.read_csv(tmp_path / "p.csv")


def with_rows(recording, rows, path):
    """A copy of the recording that has these of its rows."""
    with h5py.File(shutil.copy(recording, path), "r+") as file:
        for key in ("cir", "window_start", "heard", "time_s", "tag", "position", "segment"):
            file[key] = file.pop(key)[...][rows]
    return path


def test_evaluate_scores_the_tracks_that_locate_writes(bundle, recording, labels, tmp_path):
    table = located(bundle, recording, tmp_path)
    scored = (labels.time_s >= labels.time_s.min() + 2) & table.x.notna()
    miss = (table[TRACKED[:3]].to_numpy() - labels.position)[scored]
    errors = np.hypot(*miss[:, :2].T)
    found = evaluate(bundle, recording, "--skip-s", 2)
    tracked = found["tracked"]
    assert tracked == found["methods"][0]["tracked"]
    assert tracked["bursts"] * tracked["located"] == pytest.approx(scored.sum())
    assert tracked["bursts"] == found["bursts"] < len(table)
    assert tracked["mae_m"] == pytest.approx(errors.mean(), abs=1e-4)
    assert tracked["z_mae_m"] == pytest.approx(np.abs(miss[:, 2]).mean(), abs=1e-4)
    within = errors <= table.tracked_radius_m[scored]
    assert tracked["radius_coverage"] == pytest.approx(within.mean(), abs=0.002)
    assert tracked["mae_m"] != found["mae_m"]
    assert f"{bundle}, tracked" in cirloc("evaluate", bundle, recording).stdout
    sampled = evaluate(bundle, recording, "--skip-s", 2, "--sample", len(table))
    assert (sampled["bursts"], sampled["tracked"]) == (found["bursts"], None)


def test_tracks_do_not_look_ahead(bundle, recording, tmp_path):
    whole = located(bundle, recording, tmp_path)
    start = located(bundle, with_rows(recording, np.arange(700), tmp_path / "r.h5"), tmp_path)
    pd.testing.assert_frame_equal(start[TRACKED], whole[TRACKED][:700], atol=0.005)


def test_the_order_of_the_rows_changes_no_track(bundle, recording, tmp_path):
    in_order = located(bundle, recording, tmp_path)
    rows = np.random.default_rng(0).permutation(len(in_order))
    shuffled = with_rows(recording, rows, tmp_path / "r.h5")
    table = located(bundle, shuffled, tmp_path)
    assert table.pop("burst").tolist() == list(range(len(rows)))
    expected = in_order.iloc[rows].drop(columns="burst").reset_index(drop=True)
    # Even a single burst's position can differ by millimetres with its place in a batch.
    pd.testing.assert_frame_equal(table, expected, atol=0.02)
    first, second = (evaluate(bundle, path, "--skip-s", 2) for path in (recording, shuffled))
    assert first["tracked"]["mae_m"] == pytest.approx(second["tracked"]["mae_m"], abs=1e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["p.csv", "r.h5"]


def test_a_recording_in_which_nothing_is_located_has_no_tracks(bundle, recording, tmp_path):
    with h5py.File(deaf := with_rows(recording, np.arange(9), tmp_path / "r.h5"), "r+") as file:
        file["heard"][:, 2:] = False
    assert located(bundle, deaf, tmp_path)[TRACKED].isna().all(axis=None)
    assert evaluate(bundle, deaf)["tracked"]["located"] == 0


def test_the_head_gets_each_bursts_tag(bundle, recording, labels, tmp_path, monkeypatch):
    fuse, got = Fuser.__call__, []
    monkeypatch.setattr(Fuser, "__call__", lambda *args: got.append(args[1].tag) or fuse(*args))
    chain = Chain(Bundle.read(bundle))
    with Recording(recording, chain.manifest.site) as opened:
        for run in (
            lambda: chain.over(opened),
            lambda: located(bundle, recording, tmp_path),
            lambda: evaluate(bundle, recording, "--sample", len(opened)),
        ):
            got.clear()
            run()
            assert np.array_equal(np.concatenate(got)[-len(opened) :], labels.tag)


def test_the_vertical_bound_is_scored_only_where_there_is_one():
    truth = np.zeros((6, 3))
    position = np.float32([[0, 0, z] for z in (0.5, -2, 1, 3, 1, np.nan)])
    z_radius_m, refusal = np.float32([1, 1, 4, 0, np.nan, np.nan]), np.uint8([0, 0, 0, 0, 0, 1])
    metrics = score(
        Fixes.without_links(position, np.ones(6, np.float32), z_radius_m, refusal), truth
    )
    assert (metrics.z_mae_m, metrics.z_radius_m, metrics.z_radius_coverage) == (1.5, 1, 2 / 3)


def test_refused_bursts_keep_their_rows_and_no_labels_are_needed(
    bundle, recording, labels, tmp_path
):
    with h5py.File(shutil.copy(recording, tmp_path / "r.h5"), "r+") as file:
        del file["position"]
        file["heard"][5, 2:] = file["heard"][:, 0] = False
        file["cir"][7] = 0
    cirloc("locate", bundle, tmp_path / "r.h5", "--out", tmp_path / "p.csv")
    table = pd.read_csv(tmp_path / "p.csv")
    assert table.burst.tolist() == list(range(len(labels.tag)))
    assert table.reason[[5, 7]].tolist() == ["too few receivers"] * 2
    for column in ("x", "z_radius_m", *TRACKED):
        assert table[column].isna().equals(table.reason.notna())
    assert set(table.z_is.dropna()) == {"estimated"}
    assert "unlabelled" in cirloc("evaluate", bundle, tmp_path / "r.h5").stderr


def test_bundles_and_baselines_need_neither_tensorflow_nor_scipy(bundle, recording):
    barred = "import sys; sys.modules.update(tensorflow=None, keras=None, scipy=None)"
    code = f"{barred}; from cirloc_deploy.cli import main; main()"
    words = ["evaluate", bundle, recording, "--baseline", "lm", "--sample", "50"]
    result = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert result.stdout.startswith("50 bursts"), result.stderr


def test_methods_stand_side_by_side(model, bundle, recording):
    options = ["--holdout", HOLDOUT, "--baseline", "lm", "--baseline", "ekf", "--median", 9]
    found = evaluate(model, bundle, recording, *options)
    whole, _, split, median, lm, trimmed, ekf = (method["mae_m"] for method in found["methods"])
    assert found["mae_m"] == whole == pytest.approx(split, rel=0.1)
    assert [i for i, method in enumerate(found["methods"]) if method["tracked"]] == [0, 2]
    assert median < split < ekf < trimmed <= lm


def test_it_says_which_bursts_the_model_trained_on(bundle, recording, labels):
    found, held = evaluate(bundle, recording), np.isin(labels.segment, [2, 6]).sum()
    assert found["trained_on_bursts"] == len(labels.tag) - held
    assert found["unseen"]["bursts"] == held
    assert "trained on" in cirloc("evaluate", bundle, recording, "--holdout", 3).stdout


def test_losing_receivers_costs_accuracy(bundle, recording):
    none, three = (evaluate(bundle, recording, "--holdout", HOLDOUT, "--lost", n) for n in (0, 3))
    assert three["mae_m"] > 1.1 * none["mae_m"]


def test_mistakes_are_explained(bundle, recording, tmp_path):
    simulate(Scene(size_m=(30, 20, 8), track=Track(bursts=3)), tmp_path / "other.h5")
    for words, message in [
        ([recording], "nothing to evaluate"),
        ([recording, recording], "neither a model nor a bundle"),
        ([bundle, tmp_path / "other.h5"], "another site"),
        ([bundle, recording, "--lost", 6], "fewer than 3 of the 8"),
        ([bundle, recording, "--skip-s", 1e6], "leaves no burst to score"),
        ([bundle, recording, "--skip-s", "nan"], "leaves no burst to score"),
        ([bundle, recording, "--median", 4], "must be odd"),
        ([bundle, recording, "--median", 5, "--sample", 9], "need every burst"),
        ([bundle, recording, "--report", recording, "--force"], "the recording itself"),
    ]:
        result = cirloc("evaluate", *words)
        assert result.exit_code == 1
        assert message in result.stderr


def test_a_report_has_the_figures_and_a_chart_of_each_kind(bundle, recording, tmp_path):
    report = tmp_path / "report.html"
    found = evaluate(
        bundle, recording, "--holdout", HOLDOUT, "--baseline", "lm", "--report", report
    )
    assert list(found["mae_by_lost_m"]) == ["0", "1", "2", "3", "4"]
    page = report.read_text(encoding="utf-8")
    assert f">{found['mae_m']:.3f}</td>" in page
    assert page.count("<svg") == 2 + 4  # a map of the bundle, its tracks, and both rows of lm
