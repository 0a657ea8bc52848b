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
from playwright.sync_api import sync_playwright

from cirloc_deploy.cli import main
from cirloc_shared.recording import Recording
from cirloc_training.simulator import Scene, Track, simulate
from tests.support import HOLDOUT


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
    assert "z is assumed to be 1.50 m" in result.stdout
    table = pd.read_csv(tmp_path / "p.csv")
    assert table.burst.tolist() == np.flatnonzero(np.isin(labels.segment, [2, 6])).tolist()
    errors = np.hypot(*(table[["x", "y"]].to_numpy() - labels.position[table.burst, :2]).T)
    found = evaluate(bundle, recording, "--holdout", HOLDOUT)
    assert found["mae_m"] == pytest.approx(np.nanmean(errors), abs=1e-3)
    assert found["mae_m"] < 0.5
    assert (found["bursts"], found["trained_on_bursts"]) == (len(table), 0)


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
    assert table.x.isna().equals(table.reason.notna())
    assert set(table.z_is.dropna()) == {"assumed"}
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
        ([bundle, recording, "--median", 4], "must be odd"),
        ([bundle, recording, "--median", 5, "--sample", 9], "need every burst"),
        ([bundle, recording, "--report", recording, "--force"], "the recording itself"),
    ]:
        result = cirloc("evaluate", *words)
        assert result.exit_code == 1
        assert message in result.stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_report_draws_in_a_browser_from_one_file(bundle, recording, tmp_path):
    named, report = shutil.copytree(bundle, tmp_path / "<i>R&D"), tmp_path / "report.html"
    options = ["--holdout", HOLDOUT, "--sample", 300, "--baseline", "lm", "--report", report]
    found = evaluate(named, recording, *options)
    assert list(found["mae_by_lost_m"]) == ["0", "1", "2", "3", "4"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(report.as_uri())
        assert page.locator("td").all_inner_texts()[:2] == [str(named), f"{found['mae_m']:.3f}"]
        lines = [line.bounding_box()["width"] for line in page.locator("polyline").all()]
        assert len(lines) == 5
        assert min(lines) > 50
        assert page.get_by_label("floor plan").first.locator("circle").count() == 8
    assert events == [report.as_uri()]
