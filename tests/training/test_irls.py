import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from cirloc_central.solvers.solver import Solver
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_training.irls.simulation import paper_scenes
from cirloc_training.irls.survey_free import survey_free
from cirloc_training.locate import Chain
from cirloc_training.splits import held_out
from tests.support import DATA, PATIENT, SCENE, replay


@pytest.mark.parametrize(
    ("observation", "environment", "share", "low", "high"),
    [(True, False, 0.5, -0.06, 0.11), (False, True, 0.1, -2.15, 2.15)],
)
def test_the_papers_errors_follow_its_equations(observation, environment, share, low, high):
    scenes = paper_scenes(np.random.default_rng(0), 5000, observation, environment)
    error = scenes.range_m - np.linalg.norm(scenes.anchors_m - scenes.tag_m[:, None], axis=2)
    assert np.mean(error != 0) == pytest.approx(share, abs=0.01)
    assert (error.min(), error.max()) == pytest.approx((low, high), abs=0.01)


@pytest.mark.parametrize("paper", [False, True])
def test_training_writes_a_network_that_has_learned(tmp_path, paper):
    from cirloc_training.irls.train import Recipe, train_solver

    recipe = Recipe(paper, steps=150, blocks=1)
    scores = train_solver(recipe, tmp_path / "net.tflite")
    scenes = paper_scenes(np.random.default_rng(0), 1000)
    guess = np.linalg.norm((scenes.tag_m - scenes.anchors_m.mean(axis=1))[:, :2], axis=1).mean()
    assert scenes.score(Solver(weights=tmp_path / "net.tflite"))["mae_m"] < 0.5 * guess
    assert set(scores) == {"network", "ls", "huber", "cauchy"}


def edited(recording, tmp_path, edit):
    with h5py.File(shutil.copy(recording, tmp_path / "edited.h5"), "r+") as file:
        edit(file)
    return tmp_path / "edited.h5"


def test_a_survey_free_bundle_needs_no_labels_or_tensorflow_and_runs_live(recording, tmp_path):
    unlabelled, bundle = (
        edited(recording, tmp_path, lambda file: file.pop("position")),
        tmp_path / "b",
    )
    script = (
        "import sys; sys.modules['tensorflow'] = None; from cirloc_deploy.cli import main; main()"
    )
    words = ["survey-free", unlabelled, "--out", bundle, "--method", "irls-net"]
    words += ["--height", str(SCENE.track.height_m)]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    with LocalSite(bundle, tmp_path) as local:
        outcome, truth = replay(local, local.start(*PATIENT), recording, holdout="2")
    assert len(truth) == len(outcome.row)
    error = np.linalg.norm(outcome.positions.position - truth, axis=1)
    assert error.mean() < 0.8
    assert np.mean(error <= outcome.positions.radius_m) > 0.9


def move_a_receiver(file):
    site = json.loads(file.attrs["site"])
    site["receivers"][1]["position"][0] += 8
    file.attrs["site"] = json.dumps(site)


def deafen_a_receiver(file):
    file["reference/heard"][:, 2] = False


def clip_a_receiver(file):
    file["reference/cir"][:, 2] = (1e3 * file["reference/cir"][:, 2]).clip(-2047, 2047)


def silence_a_receiver(file):
    file["reference/cir"][:, 2] = np.sign(file["reference/cir"][:, 2])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file: file.pop("reference"), "no bursts of reference tags"),
        (deafen_a_receiver, "no reference tag is heard by receiver"),
        (clip_a_receiver, "clipped at receiver 2.*lower the receiver's gain"),
        (silence_a_receiver, "receiver 2 hold no signal"),
        (move_a_receiver, "disagrees with the others"),
    ],
)
def test_a_site_that_cannot_be_calibrated_is_refused(recording, tmp_path, edit, message):
    with pytest.raises(CirlocError, match=message):
        survey_free(edited(recording, tmp_path, edit), tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.skipif(not DATA.exists(), reason="the reference data is absent")
def test_the_survey_free_error_on_the_meander_is_under_a_metre(tmp_path):
    survey_free(DATA / "hall" / "meander.h5", tmp_path / "bundle", height_m=2.5)
    with Recording(DATA / "hall" / "meander.h5") as meander:
        rows = held_out(meander, "2,14,26")
        fixes = Chain(Bundle.read(tmp_path / "bundle")).over(meander, rows)
        assert np.linalg.norm(fixes.position - meander.truth()[rows], axis=1).mean() < 1.0
